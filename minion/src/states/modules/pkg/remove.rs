//! The `pkg.removed` and `pkg.purged` states.

use anyhow::{Result, ensure};
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::packages::{
    Environment, Options, PackageItem, PackageSpec, VersionSpec, packages,
};
use brine_wire::value::{Map, json};
use serde::Deserialize;

use super::{EXTRA, list, report};
use crate::exec::BlockingContext;
use crate::states::table::{Context, states};

states!(Remove<false>, Remove<true>);

#[derive(Deserialize)]
struct Remove<const PURGE: bool> {
    name: String,
    version: Option<String>,
    pkgs: Option<Vec<PackageItem>>,
    normalize: Option<bool>,
    ignore_epoch: Option<bool>,
    #[serde(default)]
    env: Environment,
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
    const EXTRA: ExtraArguments = EXTRA;
    const REACT: Option<fn(Self, &Context<'_>) -> Result<Outcome>> = Some(Self::apply);

    fn check(&self) -> Result<()> {
        ensure!(
            self.pkgs.is_none() || self.version.is_none(),
            "`version` goes with `name`; in `pkgs`, write `- NAME: VERSION`"
        );
        let is_latest = |spec: &PackageSpec| matches!(spec.version, VersionSpec::Latest);
        ensure!(!self.specs()?.iter().any(is_latest), "the `version` cannot be `latest`");
        Ok(())
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let specs = self.specs()?;
        let Self { normalize, ignore_epoch, env, .. } = self;
        remove(
            context,
            specs,
            PURGE,
            &Options { normalize, ignore_epoch, env, ..Options::default() },
        )
    }
}

impl<const PURGE: bool> Remove<PURGE> {
    fn specs(&self) -> Result<Vec<PackageSpec>> {
        PackageSpec::all(Some(&self.name), self.version.as_deref(), self.pkgs.as_deref(), None)
    }
}

fn remove(
    context: &Context<'_>,
    specs: Vec<PackageSpec>,
    purge: bool,
    options: &Options,
) -> Result<Outcome> {
    let packages = packages(context.host)?;
    let inventory = packages.inventory()?;
    let specs = packages.canonical_specs(specs, &inventory, options)?;
    let steps = packages.removals(&specs, &inventory, purge)?;
    let done = if purge { "purged" } else { "removed" };
    let predicted =
        Map::from_iter(steps.iter().map(|it| (&*it.name, json!({"old": "", "new": done}))));
    let names = list(predicted.keys());
    Ok(if steps.is_empty() {
        Outcome::unchanged("All specified packages are already absent")
    } else if context.test {
        Outcome::would_change(format!("These packages would be {done}: {names}"), predicted)
    } else {
        report(
            packages.uninstall(&steps, purge, options)?,
            format!("These packages were {done}: {names}"),
        )
    })
}
