//! Requested packages and their version constraints.

use std::cmp::Ordering;

use anyhow::{Context, Result, bail, ensure};
use brine_matchers::Pattern;
use brine_runtime::python;
use brine_wire::value::Value;
use serde::Deserialize;

use super::{
    AvailableVersion, Candidate, InstallStatus, Inventory, Options, PackageManager, PackageName,
    Step,
};
use crate::check_characters;

/// A member of `pkgs` or `sources`: a name, `NAME=VERSION`, or a map from a name to its version or its URL.
#[derive(Clone, Deserialize)]
#[serde(try_from = "Value")]
pub struct PackageItem(PackageName, Option<String>);

impl PackageItem {
    /// `version` applies if the item names none.
    pub fn spec(&self, version: Option<&str>) -> Result<PackageSpec> {
        let version = VersionSpec::parse(self.1.as_deref().or(version))?;
        Ok(PackageSpec { name: self.0.clone(), version })
    }

    fn parse(text: &str) -> Result<Self> {
        let (name, version) = text.split_once('=').map_or((text, None), |it| (it.0, Some(it.1)));
        Ok(Self(name.to_owned().try_into()?, version.map(str::to_owned)))
    }
}

impl TryFrom<Value> for PackageItem {
    type Error = anyhow::Error;

    fn try_from(member: Value) -> Result<Self> {
        let Value::Object(map) = member else {
            return Self::parse(&python::text(&member));
        };
        let only = map.iter().next().filter(|_| map.len() == 1);
        let (name, value) = only.context("expected a name, or a map with one name")?;
        Ok(Self(name.to_string().try_into()?, (!value.is_null()).then(|| python::text(value))))
    }
}

pub enum VersionSpec {
    Any,
    Latest,
    /// A version that meets all the constraints.
    Constraints(Vec<Constraint>),
    /// The version of the package file at a URL.
    FromFile(String),
}

pub struct Constraint {
    /// The accepted results of comparing a version with `version`.
    allowed: &'static [Ordering],
    version: String,
    ignore_epoch: Option<bool>,
}

impl VersionSpec {
    fn parse(text: Option<&str>) -> Result<Self> {
        Ok(match text.map(str::trim) {
            None | Some("") => Self::Any,
            Some("latest") => Self::Latest,
            Some(text) => {
                Self::Constraints(text.split(',').map(Constraint::parse).collect::<Result<_>>()?)
            }
        })
    }

    /// Relaxes an exact version to also accept newer ones.
    pub fn allow_updates(&mut self) {
        if let Self::Constraints(constraints) = self
            && let [only] = &mut constraints[..]
            && only.allowed == [Ordering::Equal]
        {
            only.allowed = &[Ordering::Equal, Ordering::Greater];
        }
    }

    /// Whether this names exactly one version, not a range or a glob.
    fn is_exact(&self) -> bool {
        matches!(self, Self::Constraints(constraints) if constraints.iter().any(|constraint| {
            constraint.allowed == [Ordering::Equal] && !constraint.version.contains(['*', '?'])
        }))
    }

    /// Whether `version` matches. Always false if the answer depends on a repository or a package
    /// file.
    pub fn matches(&self, version: &str, packages: &dyn PackageManager) -> bool {
        match self {
            Self::Any => true,
            Self::Constraints(constraints) => {
                constraints.iter().all(|constraint| constraint.matches(version, packages))
            }
            Self::Latest | Self::FromFile(_) => false,
        }
    }
}

impl Constraint {
    fn parse(text: &str) -> Result<Self> {
        use Ordering::{Equal, Greater, Less};
        let text = text.trim();
        let version = text.trim_start_matches(['<', '>', '=', '!']);
        let allowed: &[_] = match &text[..text.len() - version.len()] {
            "" | "=" | "==" => &[Equal],
            "!=" => &[Less, Greater],
            "<" => &[Less],
            "<=" => &[Less, Equal],
            ">" => &[Greater],
            ">=" => &[Equal, Greater],
            other => bail!("`{other}` is not a version comparison operator"),
        };
        check_characters(version.trim(), "a version", "+-.:~*?_^")?;
        Ok(Self { allowed, version: version.trim().into(), ignore_epoch: None })
    }

    fn matches(&self, version: &str, packages: &dyn PackageManager) -> bool {
        let is_range =
            self.allowed.contains(&Ordering::Less) != self.allowed.contains(&Ordering::Greater);
        let ignore_epoch = self.ignore_epoch.unwrap_or(!is_range && !self.version.contains(':'));
        let [version, wanted] = [version, &self.version].map(|it| match it.split_once(':') {
            Some((_epoch, rest)) if ignore_epoch => rest,
            _ => it,
        });
        let order = match Pattern::glob(wanted).matches(version) {
            Ok(true) => Ordering::Equal,
            _ => packages.compare(version, wanted),
        };
        self.allowed.contains(&order)
    }
}

pub struct PackageSpec {
    pub name: PackageName,
    pub version: VersionSpec,
}

impl PackageSpec {
    /// Builds the specs from a call's arguments. `name`, which may be comma-separated, is used only
    /// if there is no list. `version` applies to a list only if it is `latest`.
    pub fn all(
        name: Option<&str>,
        version: Option<&str>,
        pkgs: Option<&[PackageItem]>,
        sources: Option<&[PackageItem]>,
    ) -> Result<Vec<Self>> {
        let from_file = |PackageItem(name, url): &PackageItem| {
            let url = url.clone().with_context(|| format!("`sources` has no URL for {name}"))?;
            Ok(Self { name: name.clone(), version: VersionSpec::FromFile(url) })
        };
        match (pkgs, sources) {
            (None, None) => {
                let name = name.context("one of `name` and `pkgs` is needed")?;
                name.split(',').map(|name| PackageItem::parse(name)?.spec(version)).collect()
            }
            (Some(_), Some(_)) => bail!("only one of `pkgs` and `sources` can be given"),
            (Some(pkgs), _) => {
                pkgs.iter().map(|it| it.spec(version.filter(|it| *it == "latest"))).collect()
            }
            (_, Some(sources)) => sources.iter().map(from_file).collect(),
        }
    }

    /// Picks the matching version that the package manager would prefer. Only an exact version
    /// overrides a pin that forbids it.
    pub(super) fn choose(
        &self,
        candidate: &Candidate,
        packages: &dyn PackageManager,
    ) -> Option<String> {
        let VersionSpec::Constraints(_) = self.version else { return candidate.preferred.clone() };
        let is_match = |version: &&String| self.version.matches(version, packages);
        let is_allowed = |it: &&AvailableVersion| it.priority > 0 || self.version.is_exact();
        let allowed =
            candidate.versions.iter().filter(is_allowed).filter(|it| is_match(&&it.version));
        let best = allowed.max_by(|a, b| {
            a.priority.cmp(&b.priority).then_with(|| packages.compare(&a.version, &b.version))
        });
        candidate.preferred.as_ref().filter(is_match).or(best.map(|it| &it.version)).cloned()
    }
}

impl dyn PackageManager + '_ {
    /// Replaces each spec's name with its inventory name, and applies the options that change what
    /// a spec matches.
    pub fn canonical_specs(
        &self,
        mut specs: Vec<PackageSpec>,
        inventory: &Inventory,
        options: &Options,
    ) -> Result<Vec<PackageSpec>> {
        for PackageSpec { name, version } in &mut specs {
            if options.normalize != Some(false) {
                *name = self.canonical(name.clone(), inventory)?;
            }
            if options.resolve_capabilities
                && inventory.version(name).is_none()
                && let Some(provider) = self.installed_provider(name)?
            {
                *name = provider;
            }
            if let VersionSpec::Constraints(constraints) = version {
                constraints.iter_mut().for_each(|it| it.ignore_epoch = options.ignore_epoch);
            }
        }
        specs.retain(|spec| !options.only_upgrade || inventory.version(&spec.name).is_some());
        Ok(specs)
    }

    /// The versions that a removal of `specs` would affect. Fails if one is held.
    pub fn removals(
        &self,
        specs: &[PackageSpec],
        now: &Inventory,
        purge: bool,
    ) -> Result<Vec<Step>> {
        let mut steps = Vec::new();
        for PackageSpec { name, version: wanted } in specs {
            let Some(package) = now.0.get(&**name) else { continue };
            let has_files = match package.install_status {
                InstallStatus::Installed | InstallStatus::Broken => true,
                InstallStatus::ConfigFiles if purge => false,
                InstallStatus::ConfigFiles | InstallStatus::Absent => continue,
            };
            for version in package.versions.iter().filter(|it| wanted.matches(it, self)) {
                ensure!(
                    !has_files || !package.held,
                    "{name} is held; release it first, with pkg.unheld"
                );
                steps.push(Step { name: name.clone(), version: version.clone(), file: None });
            }
        }
        Ok(steps)
    }
}
