//! `pkg.installed`, `latest`, `removed` and `purged`

use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use crate::states::{Context, Outcome, State, StateFunction};
use crate::system::download::{download, save};
use crate::system::packages::{
    Effect, Inventory, Listed, Options, Packages, Plan, Presence, Refreshed, Release, Version,
    Wish, packages,
};

pub(super) const STATES: &[StateFunction] = &[
    StateFunction::of::<Install<false>>(),
    StateFunction::of::<Install<true>>(),
    StateFunction::of::<Remove<false>>(),
    StateFunction::of::<Remove<true>>(),
];

/// The mark of a run that has fetched the lists of packages.
pub(super) const REFRESHED: &str = "pkg.refresh_db";

/// Fetches the lists if `wanted` says so, or else if this run has not tried to. Test mode never does.
pub(super) fn refresh(
    context: &Context<'_>,
    wanted: Option<bool>,
    valid: Duration,
) -> Result<Refreshed> {
    if context.test || wanted == Some(false) || !(context.mark(REFRESHED) || wanted == Some(true)) {
        return Ok(Refreshed::default());
    }
    packages(context.work)?.refresh(valid)
}

/// Puts what a URL names into a file. A `salt://` file comes from the run's own commit.
pub(super) fn fetch(context: &Context<'_>, url: &str, file: &Path) -> Result<()> {
    if !url.starts_with("salt://") {
        return download(context.work, url, file);
    }
    save(&context.file(url)?.with_context(|| format!("there is no file {url}"))?, file)
}

#[derive(Deserialize)]
struct Install<const LATEST: bool> {
    name: String,
    version: Option<String>,
    pkgs: Option<Vec<Listed>>,
    sources: Option<Vec<Listed>>,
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

impl<const LATEST: bool> State for Install<LATEST> {
    const NAME: &'static str = if LATEST { "pkg.latest" } else { "pkg.installed" };
    const HELP: &'static str = match LATEST {
        true => "Installs packages, and upgrades them whenever there is a newer version.",
        false => "Installs packages that are missing, or are not at the version that is named.",
    };

    fn check(&self) -> Result<()> {
        ensure!(self.ignore_epoch != Some(false), "`ignore_epoch` cannot be false; name the epoch");
        self.wishes().map(drop)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let packages = packages(context.work)?;
        let inventory = packages.inventory()?;
        let mut wishes = packages.canonical_wishes(self.wishes()?, &inventory)?;
        wishes.retain(|wish| !self.only_upgrade || inventory.version(&wish.name).is_some());
        let options = Options {
            fromrepo: self.fromrepo.clone(),
            skip_verify: self.skip_verify,
            install_recommends: self.install_recommends,
            force_conf_new: self.force_conf_new,
            reinstall: self.reinstall,
            hold: self.hold == Some(true),
        };
        let fetch = |url: &str, file: &Path| fetch(context, url, file);
        let valid = Duration::from_secs(self.cache_valid_time);
        let refresh = || refresh(context, self.refresh, valid).map(drop);
        let plan = Plan::new(&mut wishes, (&*packages, &inventory), &options, &fetch, refresh)?;
        for step in plan.steps.iter().filter(|_| self.update_holds == Some(false)) {
            let name = &step.name;
            ensure!(!inventory.is_held(name), "{name} is held, and `update_holds` is false");
        }
        let outcome = if plan.steps.is_empty() && plan.lacking.is_empty() {
            Outcome::unchanged(match LATEST {
                true => "All specified packages are up to date",
                false => "All specified packages are already installed",
            })
        } else if context.test {
            foresee(&plan, &inventory)
        } else {
            plan.ensure_whole()?;
            let names =
                list(plan.steps.iter().map(|step| format!("{}={}", step.name, step.version)));
            report(packages.install_all(&plan.steps, &options)?, format!("Installed: {names}"))
        };
        match self.hold {
            Some(held) if outcome.result != Some(false) => {
                hold(outcome, &wishes, held, (&*packages, &inventory), context.test)
            }
            _ => Ok(outcome),
        }
    }
}

impl<const LATEST: bool> Install<LATEST> {
    fn wishes(&self) -> Result<Vec<Wish>> {
        let Self { name, version, pkgs, sources, .. } = self;
        let mut wishes =
            Wish::all(Some(name), version.as_deref(), pkgs.as_deref(), sources.as_deref())?;
        for Wish { version, .. } in &mut wishes {
            if LATEST {
                ensure!(
                    matches!(version, Version::Any | Version::Latest),
                    "a `version` and `sources` are for pkg.installed"
                );
                *version = Version::Latest;
            } else if self.allow_updates {
                version.allow_updates();
            }
        }
        Ok(wishes)
    }
}

/// A package that the lists lack is no failure yet: a real run would fetch them, perhaps from a
/// repository that it has added.
fn foresee(plan: &Plan, inventory: &Inventory) -> Outcome {
    let known = plan.steps.iter().map(|step| (&step.name, step.version.as_str()));
    let all = known.chain(plan.lacking.iter().map(|(name, _)| (name, "installed")));
    let changes = Map::from_iter(all.map(|(name, new)| {
        (name.to_string(), json!({"old": inventory.version(name).unwrap_or(""), "new": new}))
    }));
    let mut comment = format!("These packages would be installed: {}", list(changes.keys()));
    for (name, why) in &plan.lacking {
        comment += &format!("\n{name}: by the lists as they are now, {why}");
    }
    Outcome::would(comment, changes)
}

/// `before` is from before the installation, which holds the packages that it brings.
fn hold(
    mut outcome: Outcome,
    wishes: &[Wish],
    held: bool,
    (packages, before): (&dyn Packages, &Inventory),
    test: bool,
) -> Result<Outcome> {
    let inventory = packages.inventory()?;
    let names = wishes.iter().map(|wish| &*wish.name);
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
        return Ok(Outcome::failed(format!("{error:#}")).with(outcome.changes));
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
    pkgs: Option<Vec<Listed>>,
    /// Removing needs no lists.
    #[serde(rename = "refresh")]
    _refresh: Option<bool>,
}

impl<const PURGE: bool> State for Remove<PURGE> {
    const NAME: &'static str = if PURGE { "pkg.purged" } else { "pkg.removed" };
    const HELP: &'static str = match PURGE {
        true => "Removes packages with their settings.",
        false => "Removes packages, and leaves their settings.",
    };

    fn check(&self) -> Result<()> {
        let is_latest = |wish: &Wish| matches!(wish.version, Version::Latest);
        ensure!(!self.wishes()?.iter().any(is_latest), "the `version` cannot be `latest`");
        Ok(())
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let packages = packages(context.work)?;
        let inventory = packages.inventory()?;
        let is_meant = |wish: &Wish| {
            let had = inventory.0.get(&*wish.name);
            had.is_some_and(|had| wish.version.admits(&had.version, &*packages))
        };
        let meant =
            packages.canonical_wishes(self.wishes()?, &inventory)?.into_iter().filter(is_meant);
        let names = inventory.removable(meant.map(|wish| wish.name).collect(), PURGE);
        for name in &names {
            let is_residue =
                inventory.0.get(&**name).is_some_and(|it| it.presence == Presence::Residue);
            ensure!(
                is_residue || !inventory.is_held(name),
                "{name} is held; release it first, with `hold: False` in pkg.installed"
            );
        }
        let done = if PURGE { "purged" } else { "removed" };
        Ok(if names.is_empty() {
            Outcome::unchanged("All specified packages are already absent")
        } else if context.test {
            let changes = names.iter().map(|it| (it.to_string(), json!({"old": "", "new": done})));
            let comment = format!("These packages would be {done}: {}", list(&names));
            Outcome::would(comment, Value::from_iter(changes))
        } else {
            let comment = format!("These packages were {done}: {}", list(&names));
            report(packages.uninstall(&names, PURGE)?, comment)
        })
    }
}

impl<const PURGE: bool> Remove<PURGE> {
    fn wishes(&self) -> Result<Vec<Wish>> {
        Wish::all(Some(&self.name), self.version.as_deref(), self.pkgs.as_deref(), None)
    }
}

fn report(Effect { changes, ended }: Effect, success: String) -> Outcome {
    Outcome::after(ended, success, changes)
}

fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", ")
}
