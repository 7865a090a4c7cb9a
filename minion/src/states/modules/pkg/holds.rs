//! The `pkg.held` and `pkg.unheld` states.

use anyhow::{Result, ensure};
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::packages::{
    Kind, Options, PackageItem, PackageManager, PackageSpec, VersionSpec, packages,
};
use brine_wire::value::Map;
use serde::Deserialize;

use super::{EXTRA, list};
use crate::exec::BlockingContext;
use crate::states::table::{Context, states};

states!(Held, Unheld);

#[derive(Deserialize)]
struct Held {
    name: String,
    version: Option<String>,
    pkgs: Option<Vec<PackageItem>>,
    #[serde(default)]
    replace: bool,
}

impl Held {
    fn specs(&self) -> Result<Vec<PackageSpec>> {
        PackageSpec::all(Some(&self.name), self.version.as_deref(), self.pkgs.as_deref(), None)
    }
}

impl State<BlockingContext> for Held {
    const NAME: &str = "pkg.held";
    const HELP: &str = "Holds packages at their installed versions. `replace` releases all others.";
    const EXTRA: ExtraArguments = EXTRA;

    fn check(&self) -> Result<()> {
        self.specs().map(drop)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let packages = packages(context.host)?;
        let inventory = packages.inventory()?;
        let specs = packages.canonical_specs(self.specs()?, &inventory, &Options::default())?;
        let mut warnings = Vec::new();
        for PackageSpec { name, version } in &specs {
            if matches!(version, VersionSpec::Constraints(_))
                && !inventory.versions(name).iter().any(|it| version.matches(it, &*packages))
            {
                // Salt gives zypper a lock on that version, which would not keep the installed one.
                let problem = format!("{name} is not installed at that `version`");
                ensure!(context.test || packages.kind() != Kind::Zypper, "{problem}");
                warnings.push(format!("{problem}, and is held as it is."));
            }
        }
        let names = Vec::from_iter(specs.iter().map(|spec| &*spec.name));
        let mut others = inventory.held();
        others
            .retain(|it| self.replace && !names.iter().any(|name| packages.share_a_hold(name, it)));
        let missing = Vec::from_iter(names.into_iter().filter(|name| !inventory.is_held(name)));
        Ok(Outcome { warnings, ..change(context, &*packages, &missing, &others) })
    }
}

#[derive(Deserialize)]
struct Unheld {
    name: String,
    version: Option<String>,
    pkgs: Option<Vec<PackageItem>>,
    #[serde(default)]
    all: bool,
}

impl Unheld {
    /// With `all`, the name is only the state's id.
    fn specs(&self) -> Result<Vec<PackageSpec>> {
        let pkgs = if self.all { Some(&[][..]) } else { self.pkgs.as_deref() };
        PackageSpec::all(Some(&self.name), self.version.as_deref(), pkgs, None)
    }
}

impl State<BlockingContext> for Unheld {
    const NAME: &str = "pkg.unheld";
    const HELP: &str = "Releases held packages, or with `all` every one.";
    const EXTRA: ExtraArguments = EXTRA;

    fn check(&self) -> Result<()> {
        self.specs().map(drop)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let packages = packages(context.host)?;
        let inventory = packages.inventory()?;
        let specs = packages.canonical_specs(self.specs()?, &inventory, &Options::default())?;
        let mut names = inventory.held();
        names.retain(|name| self.all || specs.iter().any(|spec| *spec.name == **name));
        Ok(change(context, &*packages, &[], &names))
    }
}

fn change(
    context: &Context<'_>,
    packages: &dyn PackageManager,
    hold: &[&str],
    release: &[&str],
) -> Outcome {
    let (mut changes, mut lines) = (Map::new(), Vec::new());
    for (names, held, done) in [(hold, true, "held"), (release, false, "released")] {
        if names.is_empty() {
            continue;
        }
        if !context.test
            && let Err(error) = packages.hold(names, held)
        {
            return Outcome::failed(format!("{error:#}")).with_changes(changes);
        }
        lines.push(format!(
            "{} {done}: {}",
            if context.test { "To be" } else { "Now" },
            list(names)
        ));
        changes.extend(names.iter().map(|name| match context.test {
            true => (*name, packages.hold_change(held)),
            false => (*name, packages.hold_report(name, held, true)),
        }));
    }
    match lines.join("\n") {
        comment if comment.is_empty() => Outcome::unchanged("The holds are already as specified"),
        comment if context.test => Outcome::would_change(comment, changes),
        comment => Outcome::changed(comment, changes),
    }
}
