//! Which resources a top file selects. It reaches them only through `T@`.

use std::collections::BTreeSet;

use anyhow::Result;
use brine_matchers::{Entity, Nodegroups, Target, TargetKind, TargetSpec};
use brine_runtime::{text, yaml};
use brine_wire::minion::resource_states::{StateCall, is_in_agent_module};

use crate::references::possible_files;
use crate::top::DEFAULT_MATCHER;
use crate::tree::{Tree, TreePath};

/// Whether one target of a top file selects the resource. A malformed target is an error only if it
/// has a `T@` with the resource's type.
pub fn selects(
    matcher: &str,
    target: &str,
    nodegroups: &Nodegroups,
    resource: &Entity<'_>,
) -> Result<bool> {
    let kind = match matcher {
        DEFAULT_MATCHER => TargetKind::Compound,
        "nodegroup" => TargetKind::Nodegroup,
        _ => return Ok(false),
    };
    match Target::parse(&TargetSpec::new(kind, target), nodegroups) {
        Ok(target) => Ok(target.matches_in_top(resource)? == Some(true)),
        Err(error) if target.contains(&format!("T@{}", resource.rtype)) => Err(error.into()),
        Err(_) => Ok(false),
    }
}

/// Ends the warning that a job has skipped some resources of one type.
pub fn skip_reason(function: &str) -> String {
    match StateCall::is_name(function) {
        true => format!(
            "which gets {function} only if the target, or for a highstate a top file, names it"
        ),
        false => format!("which does not have {function}{}", naming_hint(function)),
    }
}

/// Ends a message that resources lack a function, if naming a roster's host would reach it.
pub fn naming_hint(function: &str) -> &'static str {
    // The usual functions of `cmd` need no agent, and so no name.
    match is_in_agent_module(function) && !function.starts_with("cmd.") {
        true => "; a roster's host gets it only if the target names it by id or with T@",
        false => "",
    }
}

/// The targets in the text of top files that could select a resource. They rule resources out
/// without a pillar and a rendering for each, which a million resources could not afford.
#[derive(Default)]
pub struct TopTargets {
    targets: Vec<Target>,
    /// A template computes the type after a `T@`.
    has_computed_type: bool,
}

impl TopTargets {
    /// Reads one environment's top file, and the files that it includes.
    pub fn read(tree: &dyn Tree, top: &TreePath, nodegroups: &Nodegroups) -> Result<Self> {
        let mut found = Self::default();
        let (mut unread, mut seen) = (vec![top.clone()], BTreeSet::from([top.clone()]));
        while let Some(path) = unread.pop() {
            let bytes = match tree.read(&path) {
                Err(error) if path == *top => return Err(error),
                other => other.ok().flatten(),
            };
            let Some(source) = bytes.and_then(|bytes| text::decode(&bytes).ok()) else { continue };
            let lines = source.lines().map(str::trim).filter(|line| !line.starts_with('#'));
            lines.for_each(|line| found.add_line(line, nodegroups));
            if source.contains("nodegroup") {
                found.add_groups_in(&source, nodegroups);
            }
            let included = possible_files(&source, &[&path]);
            unread.extend(included.into_iter().filter(|file| seen.insert(file.clone())));
        }
        Ok(found)
    }

    pub fn extend(&mut self, other: Self) {
        self.targets.extend(other.targets);
        self.has_computed_type |= other.has_computed_type;
    }

    /// A target that matches at least what the top files select, unless that could be anything.
    pub fn union(&self) -> Option<Target> {
        let typed = self.targets.iter().filter(|target| target.has_type_term());
        (!self.has_computed_type).then(|| Target::Or(typed.cloned().collect()))
    }

    /// False if no top file can select the resource.
    pub fn may_select(&self, resource: &Entity<'_>) -> bool {
        self.has_computed_type
            || self.targets.iter().any(|it| !matches!(it.matches_in_top(resource), Ok(Some(false))))
    }

    fn add_line(&mut self, line: &str, nodegroups: &Nodegroups) {
        if !line.contains("T@") && !line.contains("N@") {
            return;
        }
        if let Some(target) = written_target(line, nodegroups) {
            return self.targets.push(target);
        }
        self.add_groups_in(line, nodegroups);
        for rest in line.split("T@").skip(1) {
            let end = rest.find(|c: char| c.is_whitespace() || "'\":,){%".contains(c));
            let (name, after) = rest.split_at(end.unwrap_or(rest.len()));
            match parse(TargetKind::Compound, &format!("T@{name}"), nodegroups) {
                Some(target) if !after.starts_with(['{', '%']) => self.targets.push(target),
                _ => self.has_computed_type = true,
            }
        }
    }

    fn add_groups_in(&mut self, text: &str, nodegroups: &Nodegroups) {
        let names = nodegroups.names().filter(|name| text.contains(name));
        self.targets.extend(names.filter_map(|it| parse(TargetKind::Nodegroup, it, nodegroups)));
    }
}

/// The target of a line that is one YAML key, without Jinja.
fn written_target(line: &str, nodegroups: &Nodegroups) -> Option<Target> {
    let entry = (!line.contains('{')).then(|| yaml::load(line).ok())??;
    let key = entry.as_object()?.keys().next()?;
    parse(TargetKind::Compound, key.contains('@').then_some(key.as_str())?, nodegroups)
}

fn parse(kind: TargetKind, text: &str, nodegroups: &Nodegroups) -> Option<Target> {
    Target::parse(&TargetSpec::new(kind, text), nodegroups).ok()
}
