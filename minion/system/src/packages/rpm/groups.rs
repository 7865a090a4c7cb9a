//! The package groups of dnf and yum.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use brine_wire::value::{Map, Value};

use super::dnf::{Dnf, Generation};
use crate::packages::{Options, PackageManager, PackageSpec, Plan, VersionSpec};

const MEMBER_TYPES: [&str; 4] = ["mandatory", "optional", "default", "conditional"];

#[derive(Default)]
pub struct Group {
    pub title: Option<String>,
    pub id: Option<String>,
    pub description: String,
    /// The members of an environment are groups.
    pub is_environment: bool,
    /// The members of each of the four types.
    pub members: BTreeMap<&'static str, BTreeSet<String>>,
}

impl Group {
    /// dnf 4 and yum print a heading and indent the members below it. dnf 5 prints `HEADING : FIRST`,
    /// and begins each further line with a colon.
    fn parse(text: &str) -> Self {
        let members = MEMBER_TYPES.map(|it| (it, BTreeSet::new())).into();
        let (mut group, mut section) = (Self { members, ..Self::default() }, None);
        for line in text.lines() {
            let (heading, value) = line.split_once(':').unwrap_or(("", line));
            let (heading, value) = (heading.trim().to_lowercase(), value.trim());
            if !heading.is_empty() {
                let (first, second) = heading.split_once(' ').unwrap_or_default();
                let is_list = ["packages", "groups"].contains(&second);
                let first = if first == "required" { "mandatory" } else { first };
                section = MEMBER_TYPES.into_iter().find(|it| is_list && *it == first);
                group.is_environment |= second == "groups";
            }
            match heading.as_str() {
                "group" | "environment group" | "name" => group.title = Some(value.into()),
                "group-id" | "environment-id" | "id" => group.id = Some(value.into()),
                "description" => group.description = value.into(),
                _ => {}
            }
            // yum marks a member with `+`, `-` or `=` to say how it was installed.
            let member = value.trim_start_matches(['+', '-', '=']);
            if let Some(section) = section.filter(|_| !member.is_empty()) {
                group.members.entry(section).or_default().insert(member.into());
            }
        }
        group
    }

    /// Plans to install the mandatory packages, the default ones except `skip`, and `include`.
    pub fn plan(
        &self,
        packages: &dyn PackageManager,
        skip: &[String],
        include: &[String],
        options: &Options,
    ) -> Result<Plan> {
        let (mandatory, default) = (&self.members["mandatory"], &self.members["default"]);
        for name in skip {
            ensure!(
                !mandatory.contains(name),
                "{name} is mandatory in the group, and cannot be skipped"
            );
        }
        let required = BTreeSet::from_iter(mandatory.iter().chain(include));
        let names = default.iter().filter(|it| !skip.contains(it) && !required.contains(it));
        let spec = |name: &String| {
            Ok(PackageSpec { name: name.clone().try_into()?, version: VersionSpec::Any })
        };
        let specs = names.chain(required.iter().copied()).map(spec).collect::<Result<_>>()?;
        // A group can still list a package that another has replaced.
        let (inventory, options) =
            (packages.inventory()?, Options { resolve_capabilities: true, ..options.clone() });
        let mut specs = packages.canonical_specs(specs, &inventory, &options)?;
        let mut plan =
            Plan::new(&mut specs, (packages, &inventory), &options, &|_, _| Ok(()), || Ok(()))?;
        // Some default packages exist only for other architectures.
        plan.unavailable.retain(|(name, _)| required.contains(&name.to_string()));
        packages.check_holds(&plan.steps, &inventory, &options)?;
        Ok(plan)
    }
}

impl Dnf<'_> {
    pub fn check_group_name(name: &str) -> Result<()> {
        ensure!(
            !name.is_empty() && !name.starts_with('-') && !name.contains(['*', '?', '[', '\n']),
            "{name:?} is not the name of a group"
        );
        Ok(())
    }

    /// With `expand`, the members of an environment are the packages of its groups. Those of an
    /// optional group are optional.
    pub fn group(&self, name: &str, expand: bool, options: &Options) -> Result<Group> {
        Self::check_group_name(name)?;
        let mut group = Group::parse(&self.query(&["group", "info", name], options)?.stdout);
        if group.title.is_none() && self.generation == Generation::Dnf5 {
            group = Group::parse(&self.query(&["environment", "info", name], options)?.stdout);
        }
        ensure!(group.title.is_some(), "no repository has the group {name:?}");
        if !expand || !group.is_environment {
            return Ok(group);
        }
        let groups = std::mem::replace(&mut group.members, Group::parse("").members);
        for (outer, names) in groups {
            for name in names {
                for (inner, packages) in self.group(&name, false, options)?.members {
                    let kind = if outer == "optional" { outer } else { inner };
                    group.members.entry(kind).or_default().extend(packages);
                }
            }
        }
        Ok(group)
    }

    /// The return of `pkg.group_list`.
    pub fn groups(&self) -> Result<Map> {
        const SECTIONS: [(&str, &str); 4] = [
            ("installed", "Installed Groups:"),
            ("available", "Available Groups:"),
            ("installed environments", "Installed Environment Groups:"),
            ("available environments", "Available Environment Groups:"),
        ];
        let hidden = if self.generation == Generation::Yum { "hidden" } else { "--hidden" };
        let printed = self.query(&["group", "list", hidden], &Options::default())?.stdout;
        let members = |key: &str, heading: &str| -> Value {
            if self.generation == Generation::Dnf5 {
                // A row is `ID NAME INSTALLED`.
                let has = |line: &&str| match key {
                    "installed" => line.ends_with(" yes"),
                    _ => key == "available" && line.ends_with(" no"),
                };
                return printed.lines().filter(has).filter_map(|it| it.split(' ').next()).collect();
            }
            let lines = printed.lines().skip_while(|line| *line != heading).skip(1);
            lines.take_while(|line| line.starts_with(' ')).map(str::trim).collect()
        };
        let mut lists = Map::from_iter(SECTIONS.map(|(key, heading)| (key, members(key, heading))));
        lists.insert("available languages", Map::new().into());
        Ok(lists)
    }
}
