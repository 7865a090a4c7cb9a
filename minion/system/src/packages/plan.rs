//! Plans the steps that install a set of requested packages.

use std::path::Path;

use anyhow::{Result, ensure};
use brine_runtime::url::redact;

use super::{
    AvailableVersion, Candidate, Inventory, Kind, Options, PackageManager, PackageName,
    PackageSpec, Step, VersionSpec,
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
    /// package exists only for a foreign architecture, that is added to its spec's name. A
    /// capability is replaced with the package that provides it.
    pub fn new(
        specs: &mut [PackageSpec],
        (packages, inventory): (&dyn PackageManager, &Inventory),
        options: &Options,
        fetch: Fetch<'_>,
        refresh: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        let installed =
            |name: &str| if options.reinstall { &[][..] } else { inventory.versions(name) };
        let installed_version = |spec: &PackageSpec| installed(&spec.name).last();
        let is_met = |spec: &PackageSpec| {
            installed(&spec.name).iter().any(|it| spec.version.matches(it, packages))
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
        let (mut candidates, empty) = (packages.candidates(&names, options)?, Candidate::default());
        for spec in unresolved {
            if !candidates.contains_key(&*spec.name)
                && let Some(provider) = packages.provider(&spec.name, options)?
            {
                candidates.extend(packages.candidates(&[&provider], options)?);
                spec.name = provider;
            }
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

    pub fn of(steps: Vec<Step>) -> Self {
        Self { steps, ..Self::default() }
    }

    /// Downloads a package file, and adds a step unless that version is installed. Returns the
    /// package's inventory name.
    fn add_file<'a>(
        &mut self,
        name: &PackageName,
        url: &str,
        installed: &dyn Fn(&str) -> &'a [String],
        packages: &dyn PackageManager,
        fetch: Fetch<'_>,
    ) -> Result<PackageName> {
        let directory = TemporaryDirectory::new()?;
        let is_apt = packages.kind() == Kind::Apt;
        let file = directory.path().join(if is_apt { "package.deb" } else { "package.rpm" });
        fetch(url, &file)?;
        let (actual_name, version) = packages.inspect(&file)?;
        let without_architecture = actual_name.rsplit_once(if is_apt { ':' } else { '.' });
        ensure!(
            actual_name == **name || without_architecture.is_some_and(|it| *it.0 == **name),
            "{} holds the package {actual_name}, and not {name}",
            redact(url)
        );
        let name = PackageName::try_from(actual_name)?;
        if !installed(&name).contains(&version) {
            self.steps.push(Step { name: name.clone(), version, file: Some(file) });
            self.downloads.push(directory);
        }
        Ok(name)
    }

    /// Whether every spec is already met.
    pub fn is_empty(&self) -> bool {
        self.steps.is_empty() && self.unavailable.is_empty()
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
