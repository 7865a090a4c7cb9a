//! The `pkg.installed`, `pkg.latest`, `pkg.removed` and `pkg.purged` states.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use brine_states::{Outcome, State};
use brine_system::download::{download, save};
use brine_system::packages::{
    ActionResult, InstallStatus, Inventory, Options, PackageItem, PackageManager, PackageSpec,
    Plan, RefreshResult, Release, VersionSpec, packages,
};
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use crate::exec::BlockingContext;
use crate::states::table::{Context, states};

states!(Install<false>, Install<true>, Remove<false>, Remove<true>);

/// The once-per-run flag for refreshing the package lists.
pub(super) const REFRESHED: &str = "pkg.refresh_db";

/// Refreshes the package lists if `wanted` is true, or if it is unset and this run has not tried
/// yet. Test mode never refreshes.
pub(super) fn refresh(
    context: &Context<'_>,
    wanted: Option<bool>,
    max_age: Duration,
) -> Result<RefreshResult> {
    if context.test
        || wanted == Some(false)
        || !(context.set_once(REFRESHED) || wanted == Some(true))
    {
        return Ok(RefreshResult::default());
    }
    packages(context.host)?.refresh(max_age)
}

/// Downloads a URL to a file. A `salt://` file comes from the run's pinned commit.
pub(super) fn fetch(context: &Context<'_>, url: &str, file: &Path) -> Result<()> {
    if !url.starts_with("salt://") {
        return download(context.host, url, file);
    }
    save(&context.file(url)?.with_context(|| format!("there is no file {url}"))?, file)
}

#[derive(Deserialize)]
struct Install<const LATEST: bool> {
    name: String,
    version: Option<String>,
    pkgs: Option<Vec<PackageItem>>,
    sources: Option<Vec<PackageItem>>,
    refresh: Option<bool>,
    #[serde(default)]
    cache_valid_time: u64,
    fromrepo: Option<Release>,
    #[serde(default)]
    skip_verify: bool,
    install_recommends: Option<bool>,
    #[serde(default)]
    force_conf_new: bool,
    #[serde(default)]
    reinstall: bool,
    #[serde(default)]
    allow_updates: bool,
    #[serde(default)]
    only_upgrade: bool,
    hold: Option<bool>,
    update_holds: Option<bool>,
    /// A version that names no epoch matches any.
    ignore_epoch: Option<bool>,
}

impl<const LATEST: bool> State<BlockingContext> for Install<LATEST> {
    const NAME: &'static str = if LATEST { "pkg.latest" } else { "pkg.installed" };
    const HELP: &'static str = match LATEST {
        true => "Installs packages, and upgrades them whenever there is a newer version.",
        false => "Installs packages that are missing, or are not at the version that is named.",
    };

    fn check(&self) -> Result<()> {
        ensure!(self.ignore_epoch != Some(false), "`ignore_epoch` cannot be false; name the epoch");
        self.specs().map(drop)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let packages = packages(context.host)?;
        let inventory = packages.inventory()?;
        let mut specs = packages.canonical_specs(self.specs()?, &inventory)?;
        specs.retain(|spec| !self.only_upgrade || inventory.version(&spec.name).is_some());
        let options = Options {
            fromrepo: self.fromrepo.clone(),
            skip_verify: self.skip_verify,
            install_recommends: self.install_recommends,
            force_conf_new: self.force_conf_new,
            reinstall: self.reinstall,
            hold: self.hold == Some(true),
        };
        let fetch = |url: &str, file: &Path| fetch(context, url, file);
        let max_age = Duration::from_secs(self.cache_valid_time);
        let refresh = || refresh(context, self.refresh, max_age).map(drop);
        let plan = Plan::new(&mut specs, (&*packages, &inventory), &options, &fetch, refresh)?;
        for step in plan.steps.iter().filter(|_| self.update_holds == Some(false)) {
            let name = &step.name;
            ensure!(!inventory.is_held(name), "{name} is held, and `update_holds` is false");
        }
        let outcome = if plan.steps.is_empty() && plan.unavailable.is_empty() {
            Outcome::unchanged(match LATEST {
                true => "All specified packages are up to date",
                false => "All specified packages are already installed",
            })
        } else if context.test {
            test_outcome(&plan, &inventory)
        } else {
            plan.ensure_all_available()?;
            let names =
                list(plan.steps.iter().map(|step| format!("{}={}", step.name, step.version)));
            report(packages.install_all(&plan.steps, &options)?, format!("Installed: {names}"))
        };
        match self.hold {
            Some(held) if outcome.result != Some(false) => {
                hold(outcome, &specs, held, (&*packages, &inventory), context.test)
            }
            _ => Ok(outcome),
        }
    }
}

impl<const LATEST: bool> Install<LATEST> {
    fn specs(&self) -> Result<Vec<PackageSpec>> {
        let Self { name, version, pkgs, sources, .. } = self;
        let mut specs =
            PackageSpec::all(Some(name), version.as_deref(), pkgs.as_deref(), sources.as_deref())?;
        for PackageSpec { version, .. } in &mut specs {
            if LATEST {
                ensure!(
                    matches!(version, VersionSpec::Any | VersionSpec::Latest),
                    "a `version` and `sources` are for pkg.installed"
                );
                *version = VersionSpec::Latest;
            } else if self.allow_updates {
                version.allow_updates();
            }
        }
        Ok(specs)
    }
}

/// The outcome in test mode. A package missing from the lists is not yet a failure: a real run
/// would refresh them, perhaps after adding a repository.
fn test_outcome(plan: &Plan, inventory: &Inventory) -> Outcome {
    let known = plan.steps.iter().map(|step| (&step.name, step.version.as_str()));
    let all = known.chain(plan.unavailable.iter().map(|(name, _)| (name, "installed")));
    let changes = Map::from_iter(all.map(|(name, new)| {
        (name.to_string(), json!({"old": inventory.version(name).unwrap_or(""), "new": new}))
    }));
    let mut comment = format!("These packages would be installed: {}", list(changes.keys()));
    for (name, why) in &plan.unavailable {
        comment += &format!("\n{name}: according to the current package lists, {why}");
    }
    Outcome::would_change(comment, changes)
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
    let (old, new, done) =
        if held { ("install", "hold", "held") } else { ("hold", "install", "released") };
    if test {
        outcome.result = None;
    } else if let Err(error) = packages.hold(&pending, held) {
        return Ok(Outcome::failed(format!("{error:#}")).with_changes(outcome.changes));
    }
    outcome.comment +=
        &format!("\n{} {done}: {}", if test { "To be" } else { "Now" }, list(&names));
    for name in names {
        outcome.changes.entry(name).or_insert(json!({"old": old, "new": new}));
    }
    Ok(outcome)
}

#[derive(Deserialize)]
struct Remove<const PURGE: bool> {
    name: String,
    version: Option<String>,
    pkgs: Option<Vec<PackageItem>>,
    /// Ignored: removal does not need the package lists.
    #[serde(rename = "refresh")]
    _refresh: Option<bool>,
}

impl<const PURGE: bool> State<BlockingContext> for Remove<PURGE> {
    const NAME: &'static str = if PURGE { "pkg.purged" } else { "pkg.removed" };
    const HELP: &'static str = match PURGE {
        true => "Removes packages with their configuration files.",
        false => "Removes packages, and leaves their configuration files.",
    };

    fn check(&self) -> Result<()> {
        let is_latest = |spec: &PackageSpec| matches!(spec.version, VersionSpec::Latest);
        ensure!(!self.specs()?.iter().any(is_latest), "the `version` cannot be `latest`");
        Ok(())
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let packages = packages(context.host)?;
        let inventory = packages.inventory()?;
        let is_match = |spec: &PackageSpec| {
            let installed = inventory.0.get(&*spec.name);
            installed.is_some_and(|installed| spec.version.matches(&installed.version, &*packages))
        };
        let matching =
            packages.canonical_specs(self.specs()?, &inventory)?.into_iter().filter(is_match);
        let names = inventory.removable(matching.map(|spec| spec.name).collect(), PURGE);
        for name in &names {
            let is_config_only = inventory
                .0
                .get(&**name)
                .is_some_and(|it| it.install_status == InstallStatus::ConfigFiles);
            ensure!(
                is_config_only || !inventory.is_held(name),
                "{name} is held; release it first, with `hold: False` in pkg.installed"
            );
        }
        let done = if PURGE { "purged" } else { "removed" };
        Ok(if names.is_empty() {
            Outcome::unchanged("All specified packages are already absent")
        } else if context.test {
            let changes = names.iter().map(|it| (it.to_string(), json!({"old": "", "new": done})));
            let comment = format!("These packages would be {done}: {}", list(&names));
            Outcome::would_change(comment, Value::from_iter(changes))
        } else {
            let comment = format!("These packages were {done}: {}", list(&names));
            report(packages.uninstall(&names, PURGE)?, comment)
        })
    }
}

impl<const PURGE: bool> Remove<PURGE> {
    fn specs(&self) -> Result<Vec<PackageSpec>> {
        PackageSpec::all(Some(&self.name), self.version.as_deref(), self.pkgs.as_deref(), None)
    }
}

fn report(ActionResult { changes, result }: ActionResult, success: String) -> Outcome {
    Outcome::from_result(result, success, changes)
}

fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", ")
}
