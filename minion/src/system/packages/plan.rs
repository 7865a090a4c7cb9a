//! The steps that would bring the packages that somebody asks for.

use std::path::Path;

use anyhow::{Result, ensure};
use brine_common::url::shown;

use super::{
    Inventory, Offer, OfferedVersion, Options, PackageName, Packages, Step, Version, Wish,
};
use crate::filesystem::TemporaryDirectory;

/// Puts what a URL names into a file.
pub(crate) type Fetch<'a> = &'a dyn Fn(&str, &Path) -> Result<()>;

/// What it takes to fulfil some wishes.
#[derive(Default)]
pub(crate) struct Plan {
    pub(crate) steps: Vec<Step>,
    /// The packages that no repository has as they are wished for, each with the reason.
    pub(crate) lacking: Vec<(PackageName, String)>,
    /// Holds the files of the steps.
    downloads: Vec<TemporaryDirectory>,
}

impl Plan {
    /// `refresh` is called before the repositories' lists are read, if they are needed at all.
    /// A wish for a package that exists only for a foreign architecture gets that in its name.
    pub(crate) fn new(
        wishes: &mut [Wish],
        (packages, inventory): (&dyn Packages, &Inventory),
        options: &Options,
        fetch: Fetch<'_>,
        refresh: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        let installed = |name: &str| inventory.version(name).filter(|_| !options.reinstall);
        let had = |wish: &Wish| installed(&wish.name);
        let is_met = |wish: &Wish| had(wish).is_some_and(|it| wish.version.admits(it, packages));
        let (mut plan, mut open) = (Self::default(), Vec::new());
        for wish in wishes.iter_mut().filter(|wish| !is_met(wish)) {
            match &wish.version {
                Version::OfFile(url) => {
                    wish.name = plan.add_file(&wish.name, url, &installed, packages, fetch)?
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
            let offer = offers.get(&*wish.name).unwrap_or(&nothing);
            if !offer.name.is_empty() {
                wish.name = offer.name.clone().try_into()?;
            }
            let chosen = wish.choose(offer, packages);
            let is_current = matches!(wish.version, Version::Latest)
                && had(wish).is_some_and(|had| {
                    chosen.as_ref().is_none_or(|it| packages.compare(had, it).is_ge())
                });
            let name = wish.name.clone();
            match chosen {
                _ if is_current || is_met(wish) => {}
                Some(version) => plan.steps.push(Step { name, version, file: None }),
                None => plan.lacking.push((name, why_lacking(offer))),
            }
        }
        Ok(plan)
    }

    /// Returns the name that the inventory has for the package in the file.
    fn add_file<'a>(
        &mut self,
        name: &PackageName,
        url: &str,
        installed: &dyn Fn(&str) -> Option<&'a str>,
        packages: &dyn Packages,
        fetch: Fetch<'_>,
    ) -> Result<PackageName> {
        let folder = TemporaryDirectory::new()?;
        let file = folder.path().join("package.deb");
        fetch(url, &file)?;
        let (inside, version) = packages.inspect(&file)?;
        ensure!(
            inside == **name || inside.split(':').next() == Some(name),
            "{} holds the package {inside}, and not {name}",
            shown(url)
        );
        let name = PackageName::try_from(inside)?;
        if installed(&name) != Some(&version) {
            self.steps.push(Step { name: name.clone(), version, file: Some(file) });
            self.downloads.push(folder);
        }
        Ok(name)
    }

    pub(crate) fn ensure_whole(&self) -> Result<()> {
        let lines = Vec::from_iter(self.lacking.iter().map(|(name, why)| format!("{name}: {why}")));
        ensure!(lines.is_empty(), "nothing was installed. {}", lines.join("; "));
        Ok(())
    }
}

fn why_lacking(offer: &Offer) -> String {
    if offer.versions.is_empty() {
        return "no repository has a package of that name".into();
    }
    let shown = offer.versions.iter().map(|OfferedVersion { version, priority }| match priority {
        1.. => version.clone(),
        _ => format!("{version} (pinned at {priority})"),
    });
    format!("no version fits, of {}", Vec::from_iter(shown).join(", "))
}
