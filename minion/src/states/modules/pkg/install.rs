//! The `pkg.installed`, `pkg.latest` and `pkg.downloaded` states.

use std::path::Path;

use anyhow::{Result, ensure};
use brine_runtime::python;
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::filesystem::TemporaryDirectory;
use brine_system::packages::{
    InstallStatus, Inventory, Kind, Options, PackageItem, PackageManager, PackageSpec, Plan,
    VersionSpec, debconf, packages, query,
};
use brine_wire::value::Value;
use serde::Deserialize;

use super::{EXTRA, fetch, list, refresh, report, test_outcome, with_ignored};
use crate::exec::BlockingContext;
use crate::states::table::{Context, states};

states!(Install<false>, Install<true>, Downloaded);

with_options! {
    struct Arguments {
        name: String,
        version: Option<String>,
        pkgs: Option<Vec<PackageItem>>,
        sources: Option<Vec<PackageItem>>,
        refresh: Option<bool>,
        #[serde(default)]
        reinstall: bool,
        #[serde(default)]
        allow_updates: bool,
        #[serde(default)]
        only_upgrade: bool,
        hold: Option<bool>,
        ignore_epoch: Option<bool>,
        normalize: Option<bool>,
        verify_ssl: Option<bool>,
        debconf: Option<String>,
        #[serde(default)]
        pkg_verify: Value,
    }
}

impl Arguments {
    fn check(&self, latest: bool) -> Result<()> {
        ensure!(!python::is_true(&self.pkg_verify), "the argument `pkg_verify` is not supported");
        ensure!(!latest || self.sources.is_none(), "`sources` is for pkg.installed");
        self.specs(latest).map(drop)
    }

    fn all_options(&self) -> Options {
        let Self { reinstall, only_upgrade, ignore_epoch, normalize, verify_ssl, .. } = *self;
        let hold = self.hold == Some(true);
        Options {
            reinstall,
            only_upgrade,
            ignore_epoch,
            normalize,
            verify_ssl,
            hold,
            ..self.options()
        }
    }

    fn specs(&self, latest: bool) -> Result<Vec<PackageSpec>> {
        let Self { name, version, pkgs, sources, .. } = self;
        let mut specs =
            PackageSpec::all(Some(name), version.as_deref(), pkgs.as_deref(), sources.as_deref())?;
        for PackageSpec { version, .. } in &mut specs {
            if latest {
                *version = VersionSpec::Latest;
            } else if self.allow_updates {
                version.allow_updates();
            }
        }
        Ok(specs)
    }

    /// Whether `version`, or a version in `pkgs`, has no effect.
    fn ignores_version(&self, latest: bool) -> Result<bool> {
        let has_list = self.pkgs.is_some() || self.sources.is_some();
        let is_named = |spec: &PackageSpec| matches!(spec.version, VersionSpec::Constraints(_));
        Ok(has_list && self.version.as_ref().is_some_and(|it| it != "latest")
            || latest && self.specs(false)?.iter().any(is_named))
    }

    /// Plans how to get the specs that `inventory` does not have.
    fn plan(
        &self,
        context: &Context<'_>,
        specs: &mut [PackageSpec],
        system: (&dyn PackageManager, &Inventory),
        options: &Options,
    ) -> Result<Plan> {
        let fetch = |url: &str, file: &Path| match url.starts_with("salt://") {
            true => fetch(context, url, file),
            false => options.download(context.host, url, file),
        };
        Plan::new(specs, system, options, &fetch, || {
            refresh(context, self.refresh, options).map(drop)
        })
    }

    fn install(&self, context: &Context<'_>, latest: bool) -> Result<Outcome> {
        let (packages, options) = (packages(context.host)?, self.all_options());
        let inventory = packages.inventory()?;
        let mut specs = packages.canonical_specs(self.specs(latest)?, &inventory, &options)?;
        let plan = self.plan(context, &mut specs, (&*packages, &inventory), &options)?;
        packages.check_holds(&plan.steps, &inventory, &options)?;
        let outcome = if plan.is_empty() {
            Outcome::unchanged(match latest {
                true => "All specified packages are up to date",
                false => "All specified packages are already installed",
            })
        } else if context.test {
            test_outcome(&plan, &inventory, "installed")
        } else {
            plan.ensure_all_available()?;
            if let Some(url) = self.debconf.as_ref().filter(|_| packages.kind() == Kind::Apt) {
                let directory = TemporaryDirectory::new()?;
                let file = directory.path().join("selections");
                fetch(context, url, &file)?;
                debconf::set_file(context.host, &file)?;
            }
            let names =
                list(plan.steps.iter().map(|step| format!("{}={}", step.name, step.version)));
            report(packages.install_all(&plan.steps, &options)?, format!("Installed: {names}"))
        };
        let outcome =
            with_ignored(outcome, self.ignores_version(latest)?.then_some("version").as_slice());
        match self.hold {
            Some(held) if outcome.result != Some(false) => {
                hold(outcome, &specs, held, (&*packages, &inventory), context.test)
            }
            _ => Ok(outcome),
        }
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Install<const LATEST: bool>(Arguments);

impl<const LATEST: bool> State<BlockingContext> for Install<LATEST> {
    const NAME: &'static str = if LATEST { "pkg.latest" } else { "pkg.installed" };
    const HELP: &'static str = match LATEST {
        true => "Installs packages, and upgrades them whenever there is a newer version.",
        false => "Installs packages that are missing, or are not at the version that is named.",
    };
    const EXTRA: ExtraArguments = EXTRA;
    const REACT: Option<fn(Self, &Context<'_>) -> Result<Outcome>> = Some(Self::apply);

    fn check(&self) -> Result<()> {
        self.0.check(LATEST)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        self.0.install(context, LATEST)
    }
}

/// Holds or releases packages. `before` is the inventory before the installation, which itself
/// holds the packages that it installs.
fn hold(
    mut outcome: Outcome,
    specs: &[PackageSpec],
    held: bool,
    (packages, before): (&dyn PackageManager, &Inventory),
    test: bool,
) -> Result<Outcome> {
    let inventory = packages.inventory()?;
    let names = specs.iter().map(|spec| &*spec.name);
    let pending = Vec::from_iter(names.clone().filter(|name| inventory.is_held(name) != held));
    let names =
        Vec::from_iter(names.filter(|it| pending.contains(it) || before.is_held(it) != held));
    if names.is_empty() {
        return Ok(outcome);
    }
    let done = if held { "held" } else { "released" };
    if test {
        outcome.result = None;
    } else if let Err(error) = packages.hold(&pending, held) {
        return Ok(Outcome::failed(format!("{error:#}")).with_changes(outcome.changes));
    }
    outcome.comment +=
        &format!("\n{} {done}: {}", if test { "To be" } else { "Now" }, list(&names));
    for name in names {
        outcome.changes.entry(name).or_insert(packages.hold_change(held));
    }
    Ok(outcome)
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Downloaded(Arguments);

impl State<BlockingContext> for Downloaded {
    const NAME: &str = "pkg.downloaded";
    const HELP: &str =
        "Downloads packages into the package manager's cache, without installing them.";
    const EXTRA: ExtraArguments = EXTRA;

    fn check(&self) -> Result<()> {
        ensure!(self.0.sources.is_none(), "`sources` is for pkg.installed");
        self.0.check(false)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let packages = packages(context.host)?;
        let options = Options { reinstall: false, hold: false, ..self.0.all_options() };
        let mut specs =
            packages.canonical_specs(self.0.specs(false)?, &packages.inventory()?, &options)?;
        let _lock = (!context.test).then(|| packages.lock()).transpose()?;
        let before = query::downloaded(&*packages);
        let plan = self.0.plan(context, &mut specs, (&*packages, &before), &options)?;
        if plan.is_empty() {
            return Ok(Outcome::unchanged("All specified packages are already downloaded"));
        } else if context.test {
            return Ok(test_outcome(&plan, &before, "downloaded"));
        }
        plan.ensure_all_available()?;
        // Without `reinstall`, apt does not download a version that is installed.
        let result = packages
            .install(&plan.steps, &Options { downloadonly: true, reinstall: true, ..options });
        let after = query::downloaded(&*packages);
        let result = result.and_then(|()| {
            let missing = plan.steps.iter().filter(|step| !after.has(&step.name, &step.version));
            let missing = list(missing.map(|step| &step.name));
            ensure!(
                missing.is_empty(),
                "{missing}: not in the cache, which has nothing from a local repository"
            );
            Ok(())
        });
        let comment = format!("Downloaded: {}", list(plan.steps.iter().map(|step| &step.name)));
        Ok(Outcome::from_result(result, comment, before.changes(&after, InstallStatus::Installed)))
    }
}
