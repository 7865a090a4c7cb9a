//! The `pkg` states, and what they share.

/// Declares a state's arguments: its own, and those that make its [`Options`].
macro_rules! with_options {
    (struct $name:ident { $($own:tt)* }) => {
        with_options! {
            $name { $($own)* }
            fromrepo: Option<brine_system::packages::Release>,
            repo: Option<brine_system::packages::Release>,
            skip_verify: bool,
            update_holds: Option<bool>,
            env: brine_system::packages::Environment,
            cache_valid_time: u64,
            install_recommends: Option<bool>,
            force_conf_new: bool,
            force_yes: bool,
            resolve_capabilities: bool,
            enablerepo: brine_runtime::config::OneOrMany<brine_system::packages::Release>,
            disablerepo: brine_runtime::config::OneOrMany<brine_system::packages::Release>,
            disableexcludes: Option<brine_system::packages::Release>,
            setopt: brine_runtime::config::OneOrMany<brine_system::packages::Setting>,
            no_recommends: bool,
            ignore_repo_failure: bool,
            gpgautoimport: bool,
        }
    };
    ($name:ident { $($own:tt)* } $($field:ident: $type:ty,)*) => {
        #[derive(serde::Deserialize)]
        struct $name {
            $($own)*
            $(#[serde(default)] $field: $type,)*
        }

        impl $name {
            fn options(&self) -> brine_system::packages::Options {
                brine_system::packages::Options { $($field: Clone::clone(&self.$field),)* ..Default::default() }
            }
        }
    };
}

mod holds;
mod install;
mod remove;
mod upgrade;

use std::path::Path;
use std::sync::Mutex;

use anyhow::{Context as _, Result};
use brine_runtime::locked::Locked;
use brine_states::{ExtraArguments, Outcome};
use brine_system::download::{download, save};
use brine_system::packages::{ActionResult, Inventory, Options, Plan, RefreshResult, packages};
use brine_wire::value::{Map, json};

use crate::states::table::Context;

/// The states ignore an unknown argument, except those that change what Salt does.
const EXTRA: ExtraArguments = ExtraArguments::IgnoredExcept(&[
    "advisory",
    "advisory_ids",
    "attr",
    "beacon",
    "branch",
    "cve",
    "diff_attr",
    "download_only",
    "downloadonly",
    "dryrun",
    "includes",
    "root",
    "sec-severity",
    "skip-broken",
    "split_arch",
    "timeout",
]);

/// The once-per-run flag for refreshing the package lists.
pub(super) const REFRESHED: &str = "pkg.refresh_db";

/// Refreshes the package lists if `wanted` is true, or if it is unset and this run has not tried
/// yet. Test mode never refreshes.
pub(super) fn refresh(
    context: &Context<'_>,
    wanted: Option<bool>,
    options: &Options,
) -> Result<RefreshResult> {
    static REFRESHING: Mutex<()> = Mutex::new(());

    if context.test || wanted == Some(false) {
        return Ok(RefreshResult::default());
    }
    // A parallel state that finds the flag set must not read the lists before they have arrived.
    let _refreshing = REFRESHING.locked();
    if !(context.set_once(REFRESHED) || wanted == Some(true)) {
        return Ok(RefreshResult::default());
    }
    packages(context.host)?.refresh(options)
}

/// Downloads a URL to a file. A `salt://` file comes from the run's pinned commit.
pub(super) fn fetch(context: &Context<'_>, url: &str, file: &Path) -> Result<()> {
    if !url.starts_with("salt://") {
        return download(context.host, url, file);
    }
    save(&context.file(url)?.with_context(|| format!("there is no file {url}"))?, file)
}

/// Adds a warning for each argument that has no effect on this host, or beside the others.
pub(super) fn with_ignored(mut outcome: Outcome, arguments: &[impl AsRef<str>]) -> Outcome {
    let warning = |it: &str| format!("The argument `{it}` has no effect here, and was ignored.");
    outcome.warnings.extend(arguments.iter().map(|it| warning(it.as_ref())));
    outcome
}

/// The outcome in test mode. A package missing from the lists is not yet a failure: a real run
/// would refresh them, perhaps after adding a repository.
fn test_outcome(plan: &Plan, inventory: &Inventory, done: &str) -> Outcome {
    let known = plan.steps.iter().map(|step| (&step.name, step.version.as_str()));
    let all = known.chain(plan.unavailable.iter().map(|(name, _)| (name, done)));
    let changes = Map::from_iter(all.map(|(name, new)| {
        (name.to_string(), json!({"old": inventory.versions(name).join(","), "new": new}))
    }));
    let mut comment = format!("These packages would be {done}: {}", list(changes.keys()));
    for (name, why) in &plan.unavailable {
        comment += &format!("\n{name}: according to the current package lists, {why}");
    }
    Outcome::would_change(comment, changes)
}

fn report(ActionResult { changes, result }: ActionResult, success: String) -> Outcome {
    Outcome::from_result(result, success, changes)
}

fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", ")
}
