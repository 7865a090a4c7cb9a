//! The packages and versions that somebody asks for, and the steps that would bring them.

use std::cmp::Ordering;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use brine_common::python;
use brine_common::target::Pattern;
use brine_wire::value::Value;
use serde::Deserialize;
use tempfile::TempDir;

use super::{Inventory, Offer, Options, PackageName, Packages, Step};
use crate::system::{spelled, without_credentials};

/// Puts what a URL names into a file.
pub(crate) type Fetch<'a> = &'a dyn Fn(&str, &Path) -> Result<()>;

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

    fn choose(&self, offer: &Offer, packages: &dyn Packages) -> Option<String> {
        let Version::Within(_) = self.version else { return offer.candidate.clone() };
        let fits = |version: &&String| self.version.admits(version, packages);
        let newest = || offer.versions.iter().filter(fits).max_by(|a, b| packages.compare(a, b));
        offer.candidate.as_ref().filter(fits).or_else(newest).cloned()
    }
}

/// What it takes to fulfil some wishes.
#[derive(Default)]
pub(crate) struct Plan {
    pub(crate) steps: Vec<Step>,
    /// The packages that no repository has as they are wished for, each with the reason.
    pub(crate) lacking: Vec<(PackageName, String)>,
    /// Holds the files of the steps.
    downloads: Vec<TempDir>,
}

impl Plan {
    /// `refresh` is called before the repositories' lists are read, if they are needed at all.
    pub(crate) fn new(
        wishes: &[Wish],
        (packages, inventory): (&dyn Packages, &Inventory),
        options: &Options,
        fetch: Fetch<'_>,
        refresh: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        let had = |wish: &Wish| inventory.version(&wish.name).filter(|_| !options.reinstall);
        let is_met = |wish: &Wish| had(wish).is_some_and(|it| wish.version.admits(it, packages));
        let (mut plan, mut open) = (Self::default(), Vec::new());
        for wish in wishes.iter().filter(|wish| !is_met(wish)) {
            match &wish.version {
                Version::OfFile(url) => {
                    plan.add_file(&wish.name, url, had(wish), packages, fetch)?
                }
                _ => open.push(wish),
            }
        }
        if open.is_empty() && plan.steps.is_empty() {
            return Ok(plan);
        }
        refresh()?;
        let names = Vec::from_iter(open.iter().map(|wish| &*wish.name));
        let (offers, nothing) =
            (packages.offers(&names, options.fromrepo.as_ref())?, Offer::default());
        for wish in open {
            let (name, offer) = (wish.name.clone(), offers.get(&*wish.name).unwrap_or(&nothing));
            let is_current = |version: &str| {
                matches!(wish.version, Version::Latest)
                    && had(wish).is_some_and(|had| packages.compare(had, version).is_ge())
            };
            match wish.choose(offer, packages) {
                Some(version) if is_current(&version) => {}
                Some(version) => plan.steps.push(Step { name, version, file: None }),
                None if offer.versions.is_empty() => {
                    plan.lacking.push((name, "no repository has a package of that name".into()));
                }
                None => {
                    let versions = offer.versions.join(", ");
                    plan.lacking.push((name, format!("no version fits, of {versions}")));
                }
            }
        }
        Ok(plan)
    }

    fn add_file(
        &mut self,
        name: &PackageName,
        url: &str,
        had: Option<&str>,
        packages: &dyn Packages,
        fetch: Fetch<'_>,
    ) -> Result<()> {
        let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
        let file = folder.path().join("package.deb");
        fetch(url, &file)?;
        let (inside, version) = packages.inspect(&file)?;
        let url = without_credentials(url);
        ensure!(inside == **name, "{url} holds the package {inside}, and not {name}");
        if had != Some(&version) {
            self.steps.push(Step { name: name.clone(), version, file: Some(file) });
            self.downloads.push(folder);
        }
        Ok(())
    }

    pub(crate) fn ensure_whole(&self) -> Result<()> {
        let lines = Vec::from_iter(self.lacking.iter().map(|(name, why)| format!("{name}: {why}")));
        ensure!(lines.is_empty(), "nothing was installed. {}", lines.join("; "));
        Ok(())
    }
}

impl dyn Packages + '_ {
    /// Gives each wish the name that the inventory would have for it.
    pub(crate) fn canonical_wishes(&self, wishes: Vec<Wish>) -> Result<Vec<Wish>> {
        wishes.into_iter().map(|it| Ok(Wish { name: self.canonical(it.name)?, ..it })).collect()
    }
}
