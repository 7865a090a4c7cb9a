//! The packages and versions that somebody asks for.

use std::cmp::Ordering;

use anyhow::{Context, Result, bail};
use brine_common::python;
use brine_common::target::Pattern;
use brine_wire::value::Value;
use serde::Deserialize;

use super::{Inventory, Offer, OfferedVersion, PackageName, Packages};
use crate::system::spelled;

/// A member of `pkgs` or `sources`: a name, or a map from a name to its version or its URL.
#[derive(Clone, Deserialize)]
#[serde(try_from = "Value")]
pub(crate) struct Listed(PackageName, Option<String>);

impl TryFrom<Value> for Listed {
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

pub(crate) enum Version {
    Any,
    Latest,
    /// All of them hold.
    Within(Vec<Bound>),
    /// That of the package at a URL.
    OfFile(String),
}

pub(crate) struct Bound {
    /// How a version may compare with `version`.
    allowed: &'static [Ordering],
    version: String,
}

impl Version {
    fn parse(text: Option<&str>) -> Result<Self> {
        Ok(match text.map(str::trim) {
            None | Some("") => Self::Any,
            Some("latest") => Self::Latest,
            Some(text) => Self::Within(text.split(',').map(Bound::parse).collect::<Result<_>>()?),
        })
    }

    /// Lets a version that is newer than the one named stay.
    pub(crate) fn allow_updates(&mut self) {
        if let Self::Within(bounds) = self
            && let [only] = &mut bounds[..]
            && only.allowed == [Ordering::Equal]
        {
            only.allowed = &[Ordering::Equal, Ordering::Greater];
        }
    }

    /// Whether it names one version, and no range or glob.
    fn is_exact(&self) -> bool {
        matches!(self, Self::Within(bounds) if bounds.iter().any(|bound| {
            bound.allowed == [Ordering::Equal] && !bound.version.contains(['*', '?'])
        }))
    }

    /// Whether it holds for `version`, as far as that can be told without a repository or a file.
    pub(crate) fn admits(&self, version: &str, packages: &dyn Packages) -> bool {
        match self {
            Self::Any => true,
            Self::Within(bounds) => bounds.iter().all(|bound| bound.admits(version, packages)),
            Self::Latest | Self::OfFile(_) => false,
        }
    }
}

impl Bound {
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
            other => bail!("`{other}` does not compare versions"),
        };
        spelled(version.trim(), "a version", "+-.:~*?")?;
        Ok(Self { allowed, version: version.trim().into() })
    }

    fn admits(&self, version: &str, packages: &dyn Packages) -> bool {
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

pub(crate) struct Wish {
    pub(crate) name: PackageName,
    pub(crate) version: Version,
}

impl Wish {
    /// `name` and `version` count only where there is no list.
    pub(crate) fn all(
        name: Option<&str>,
        version: Option<&str>,
        pkgs: Option<&[Listed]>,
        sources: Option<&[Listed]>,
    ) -> Result<Vec<Self>> {
        let wish = |name, version| Ok(Self { name, version: Version::parse(version)? });
        let from_file = |Listed(name, url): &Listed| {
            let url = url.clone().with_context(|| format!("`sources` has no URL for {name}"))?;
            Ok(Self { name: name.clone(), version: Version::OfFile(url) })
        };
        match (pkgs, sources) {
            (None, None) => {
                let name = name.context("one of `name` and `pkgs` is needed")?;
                Ok(vec![wish(name.to_owned().try_into()?, version)?])
            }
            (Some(_), Some(_)) => bail!("only one of `pkgs` and `sources` can be given"),
            _ if version.is_some_and(|it| it != "latest" || pkgs.is_none()) => {
                bail!("`version` goes with `name`; in `pkgs`, write `- NAME: VERSION`")
            }
            (Some(pkgs), _) => pkgs
                .iter()
                .map(|Listed(name, it)| wish(name.clone(), it.as_deref().or(version)))
                .collect(),
            (_, Some(sources)) => sources.iter().map(from_file).collect(),
        }
    }

    /// The version that the package manager would choose of those that fit. Only an exact version
    /// overrides a pin that forbids it.
    pub(super) fn choose(&self, offer: &Offer, packages: &dyn Packages) -> Option<String> {
        let Version::Within(_) = self.version else { return offer.candidate.clone() };
        let fits = |version: &&String| self.version.admits(version, packages);
        let is_allowed = |it: &&OfferedVersion| it.priority > 0 || self.version.is_exact();
        let allowed = offer.versions.iter().filter(is_allowed).filter(|it| fits(&&it.version));
        let best = allowed.max_by(|a, b| {
            a.priority.cmp(&b.priority).then_with(|| packages.compare(&a.version, &b.version))
        });
        offer.candidate.as_ref().filter(fits).or(best.map(|it| &it.version)).cloned()
    }
}

impl dyn Packages + '_ {
    /// Gives each wish the name that the inventory would have for it.
    pub(crate) fn canonical_wishes(
        &self,
        wishes: Vec<Wish>,
        inventory: &Inventory,
    ) -> Result<Vec<Wish>> {
        let canonical = |it: Wish| Ok(Wish { name: self.canonical(it.name, inventory)?, ..it });
        wishes.into_iter().map(canonical).collect()
    }
}
