//! Requested packages and their version constraints.

use std::cmp::Ordering;

use anyhow::{Context, Result, bail};
use brine_matchers::Pattern;
use brine_runtime::python;
use brine_wire::value::Value;
use serde::Deserialize;

use super::{AvailableVersion, Candidate, Inventory, PackageManager, PackageName};
use crate::check_characters;

/// A member of `pkgs` or `sources`: a name, or a map from a name to its version or its URL.
#[derive(Clone, Deserialize)]
#[serde(try_from = "Value")]
pub struct PackageItem(PackageName, Option<String>);

impl TryFrom<Value> for PackageItem {
    type Error = anyhow::Error;

    fn try_from(member: Value) -> Result<Self> {
        let Value::Object(map) = member else {
            return Ok(Self(python::text(&member).try_into()?, None));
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
        check_characters(version.trim(), "a version", "+-.:~*?")?;
        Ok(Self { allowed, version: version.trim().into() })
    }

    fn matches(&self, version: &str, packages: &dyn PackageManager) -> bool {
        let is_range =
            self.allowed.contains(&Ordering::Less) != self.allowed.contains(&Ordering::Greater);
        let version = match version.split_once(':') {
            Some((_epoch, rest)) if !is_range && !self.version.contains(':') => rest,
            _ => version,
        };
        let order = match Pattern::glob(&self.version).matches(version) {
            Ok(true) => Ordering::Equal,
            _ => packages.compare(version, &self.version),
        };
        self.allowed.contains(&order)
    }
}

pub struct PackageSpec {
    pub name: PackageName,
    pub version: VersionSpec,
}

impl PackageSpec {
    /// Builds the specs from a call's arguments. `name` is used only if there is no list.
    pub fn all(
        name: Option<&str>,
        version: Option<&str>,
        pkgs: Option<&[PackageItem]>,
        sources: Option<&[PackageItem]>,
    ) -> Result<Vec<Self>> {
        let spec = |name, version| Ok(Self { name, version: VersionSpec::parse(version)? });
        let from_file = |PackageItem(name, url): &PackageItem| {
            let url = url.clone().with_context(|| format!("`sources` has no URL for {name}"))?;
            Ok(Self { name: name.clone(), version: VersionSpec::FromFile(url) })
        };
        match (pkgs, sources) {
            (None, None) => {
                let name = name.context("one of `name` and `pkgs` is needed")?;
                Ok(vec![spec(name.to_owned().try_into()?, version)?])
            }
            (Some(_), Some(_)) => bail!("only one of `pkgs` and `sources` can be given"),
            _ if version.is_some_and(|it| it != "latest" || pkgs.is_none()) => {
                bail!("`version` goes with `name`; in `pkgs`, write `- NAME: VERSION`")
            }
            (Some(pkgs), _) => pkgs
                .iter()
                .map(|PackageItem(name, it)| spec(name.clone(), it.as_deref().or(version)))
                .collect(),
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
    /// Replaces each spec's name with its inventory name.
    pub fn canonical_specs(
        &self,
        specs: Vec<PackageSpec>,
        inventory: &Inventory,
    ) -> Result<Vec<PackageSpec>> {
        let canonical =
            |it: PackageSpec| Ok(PackageSpec { name: self.canonical(it.name, inventory)?, ..it });
        specs.into_iter().map(canonical).collect()
    }
}
