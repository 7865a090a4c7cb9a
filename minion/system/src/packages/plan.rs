//! Plans the steps that install a set of requested packages.

use std::path::Path;

use anyhow::{Result, ensure};
use brine_runtime::url::redact;

use super::{
    AvailableVersion, Candidate, Inventory, Options, PackageManager, PackageName, PackageSpec,
    Step, VersionSpec,
};
use crate::filesystem::TemporaryDirectory;

/// Downloads a URL to a file.
pub type Fetch<'a> = &'a dyn Fn(&str, &Path) -> Result<()>;

/// The steps needed to satisfy some package specs.
#[derive(Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// The packages whose requested version no repository has, each with the reason.
    pub unavailable: Vec<(PackageName, String)>,
    /// Keeps the steps' downloaded files alive.
    downloads: Vec<TemporaryDirectory>,
}

impl Plan {
    /// `refresh` is called before the package lists are read, and only if they are needed. If a
    /// package exists only for a foreign architecture, that is added to its spec's name.
    pub fn new(
        specs: &mut [PackageSpec],
        (packages, inventory): (&dyn PackageManager, &Inventory),
        options: &Options,
        fetch: Fetch<'_>,
        refresh: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        let installed = |name: &str| inventory.version(name).filter(|_| !options.reinstall);
        let installed_version = |spec: &PackageSpec| installed(&spec.name);
        let is_met = |spec: &PackageSpec| {
            installed_version(spec).is_some_and(|it| spec.version.matches(it, packages))
        };
        let (mut plan, mut unresolved) = (Self::default(), Vec::new());
        for spec in specs.iter_mut().filter(|spec| !is_met(spec)) {
            match &spec.version {
                VersionSpec::FromFile(url) => {
                    spec.name = plan.add_file(&spec.name, url, &installed, packages, fetch)?
                }
                _ => unresolved.push(spec),
            }
        }
        if unresolved.is_empty() && plan.steps.is_empty() {
            return Ok(plan);
        }
        refresh()?;
        let names = Vec::from_iter(unresolved.iter().map(|spec| &*spec.name));
        let (candidates, empty) =
            (packages.candidates(&names, options.fromrepo.as_ref())?, Candidate::default());
        for spec in unresolved {
            let candidate = candidates.get(&*spec.name).unwrap_or(&empty);
            if !candidate.name.is_empty() {
                spec.name = candidate.name.clone().try_into()?;
            }
            let chosen = spec.choose(candidate, packages);
            let is_current = matches!(spec.version, VersionSpec::Latest)
                && installed_version(spec).is_some_and(|installed_version| {
                    chosen.as_ref().is_none_or(|it| packages.compare(installed_version, it).is_ge())
                });
            let name = spec.name.clone();
            match chosen {
                _ if is_current || is_met(spec) => {}
                Some(version) => plan.steps.push(Step { name, version, file: None }),
                None => plan.unavailable.push((name, why_unavailable(candidate))),
            }
        }
        Ok(plan)
    }

    /// Downloads a package file, and adds a step unless that version is installed. Returns the
    /// package's inventory name.
    fn add_file<'a>(
        &mut self,
        name: &PackageName,
        url: &str,
        installed: &dyn Fn(&str) -> Option<&'a str>,
        packages: &dyn PackageManager,
        fetch: Fetch<'_>,
    ) -> Result<PackageName> {
        let directory = TemporaryDirectory::new()?;
        let file = directory.path().join("package.deb");
        fetch(url, &file)?;
        let (actual_name, version) = packages.inspect(&file)?;
        ensure!(
            actual_name == **name || actual_name.split(':').next() == Some(name),
            "{} holds the package {actual_name}, and not {name}",
            redact(url)
        );
        let name = PackageName::try_from(actual_name)?;
        if installed(&name) != Some(&version) {
            self.steps.push(Step { name: name.clone(), version, file: Some(file) });
            self.downloads.push(directory);
        }
        Ok(name)
    }

    pub fn ensure_all_available(&self) -> Result<()> {
        let lines =
            Vec::from_iter(self.unavailable.iter().map(|(name, why)| format!("{name}: {why}")));
        ensure!(lines.is_empty(), "nothing was installed. {}", lines.join("; "));
        Ok(())
    }
}

fn why_unavailable(candidate: &Candidate) -> String {
    if candidate.versions.is_empty() {
        return "no repository has a package of that name".into();
    }
    let shown =
        candidate.versions.iter().map(|AvailableVersion { version, priority }| match priority {
            1.. => version.clone(),
            _ => format!("{version} (pinned at {priority})"),
        });
    format!("no version matches; available: {}", Vec::from_iter(shown).join(", "))
}
