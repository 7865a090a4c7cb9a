//! The `pip` states.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use brine_runtime::accounts;
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::command::CommandOutput;
use brine_system::pip::{
    Install, Packages, Pip, Requirement, Uninstall, Version, ensure_success, packages_in,
};
use brine_wire::value::Map;
use serde::Deserialize;

use super::pkg;
use crate::exec::BlockingContext;
use crate::states::table::{Context, states};

states!(Installed, Removed, UpToDate);

/// Salt passes the arguments that it does not know to `cmd.run_all`, which acts on these.
pub(super) const COMMAND_ARGUMENTS: ExtraArguments = ExtraArguments::IgnoredExcept(&[
    "bg",
    "clean_env",
    "group",
    "prepend_path",
    "stdin",
    "success_retcodes",
    "success_stderr",
    "success_stdout",
    "template",
    "umask",
]);

#[derive(Deserialize)]
#[serde(transparent)]
struct Installed(Install);

impl State<BlockingContext> for Installed {
    const NAME: &str = "pip.installed";
    const HELP: &str = "Installs the Python package `name`, or else `pkgs`, `requirements` or `editable`. \
        `bin_env` is a virtualenv, a Python or a pip, and defaults to python3.";
    const EXTRA: ExtraArguments = COMMAND_ARGUMENTS;

    fn check(&self) -> Result<()> {
        self.0.check().and(self.wanted()).map(drop)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (install, wanted) = (&self.0, self.wanted()?);
        if !wanted.is_empty() && lists_nothing(context) {
            return Ok(Outcome::unchanged("`pkgs` is empty"));
        }
        let fetch = |url: &str, file: &Path| pkg::fetch(context, url, file);
        if wanted.is_empty() {
            if context.test {
                return Ok(Outcome::would_change(
                    "pip would process `requirements` and `editable`",
                    (),
                ));
            }
            return install_unlisted(install, &install.pip(context.host)?, &fetch);
        }
        let would_install = |packages: &[Requirement]| {
            Outcome::would_change(
                format!("Python packages would be installed: {}", names(packages)),
                (),
            )
        };
        // In test mode, earlier states may not have added the environment or the user yet.
        let pip = match install.pip(context.host) {
            Err(_) if context.test => return Ok(would_install(&wanted)),
            pip => pip?,
        };
        let reinstalls = install.force_reinstall || install.ignore_installed;
        let list =
            || install.target.as_deref().map_or_else(|| pip.list(), |it| Ok(packages_in(it)));
        let mut before = if install.target.is_none() { pip.quick_list() } else { Packages::new() };
        if !wanted.iter().all(|it| it.is_met_by(&before)) {
            before = match list() {
                Err(_) if context.test => return Ok(would_install(&wanted)),
                listed => listed?,
            };
        }
        let is_pending = |it: &&Requirement| {
            let may_upgrade = || !context.test || has_upgrade(install, &pip, it, &before);
            reinstalls || !it.is_met_by(&before) || install.upgrade && may_upgrade()
        };
        let pending = Vec::from_iter(wanted.iter().filter(is_pending).cloned());
        let unchanged = Outcome::unchanged("All specified packages are already installed");
        if pending.is_empty() {
            return Ok(unchanged);
        } else if context.test {
            return Ok(would_install(&pending));
        }
        let output = install.run(&pip, &pending, &fetch)?;
        let changes = changes(install, &pending, [&before, &list()?], &output);
        let result =
            ensure_success(&output).with_context(|| format!("cannot install {}", names(&pending)));
        if result.is_ok() && changes.is_empty() {
            return Ok(unchanged);
        }
        Ok(Outcome::from_result(result, "All packages were successfully installed".into(), changes))
    }
}

impl Installed {
    /// The packages to install. As in Salt there are none with `requirements` or `editable`.
    fn wanted(&self) -> Result<Vec<Requirement>> {
        let Install { pkgs, requirements, editable, name, .. } = &self.0;
        Ok(match &pkgs.0[..] {
            _ if !requirements.0.is_empty() || !editable.0.is_empty() => Vec::new(),
            [] => vec![Requirement::parse(name.as_deref().unwrap_or_default())?],
            packages => packages.to_vec(),
        })
    }
}

/// Whether `pkgs` is an empty list and the name is only the state's id. Anyone can publish a package
/// with that name.
fn lists_nothing(context: &Context<'_>) -> bool {
    let chunk = context.chunk;
    chunk.name == chunk.id && chunk.arguments["pkgs"].as_array().is_some_and(Vec::is_empty)
}

const INSTALLED: &str = "Successfully installed ";

fn changes(
    install: &Install,
    pending: &[Requirement],
    [before, after]: [&Packages; 2],
    output: &CommandOutput,
) -> Map {
    let mut changes = Map::new();
    // pip always installs into a target, and with `--quiet` it does not say what it did.
    let has_installed = install.target.is_none() && says_installed(&output.stdout);
    let has_reinstalled =
        (install.force_reinstall || install.ignore_installed) && output.succeeded();
    for package in pending {
        match (&package.name, package.version_in(after)) {
            (Some(name), Some(new))
                if has_reinstalled || package.version_in(before) != Some(new) =>
            {
                changes.insert(format!("{name}=={new}"), "Installed".into());
            }
            (None, _) if has_installed || after != before => {
                changes.insert(format!("{}==???", package.redacted()), "Installed".into());
            }
            _ => {}
        }
    }
    // pip may have installed only dependencies, or into a directory that it does not list.
    if changes.is_empty() && has_installed {
        let packages = output
            .stdout
            .lines()
            .filter_map(|it| it.strip_prefix(INSTALLED))
            .flat_map(str::split_whitespace);
        let pairs = packages.filter_map(|package| package.rsplit_once('-'));
        changes.extend(
            pairs.map(|(name, version)| (format!("{name}=={version}"), "Installed".into())),
        );
    }
    changes
}

fn says_installed(output: &str) -> bool {
    output.lines().any(|line| line.starts_with(INSTALLED))
}

fn names(packages: &[Requirement]) -> String {
    Vec::from_iter(packages.iter().map(Requirement::redacted)).join(", ")
}

/// Whether the index has a later version that is allowed. It may, if pip is too old to say.
fn has_upgrade(
    install: &Install,
    pip: &Pip<'_>,
    package: &Requirement,
    installed: &Packages,
) -> bool {
    let current = package.version_in(installed).and_then(|it| Version::parse(it));
    let Ok(versions) = install.available_versions(pip, package.name.as_deref().unwrap_or_default())
    else {
        return true;
    };
    versions.iter().any(|(version, text)| Some(version) > current.as_ref() && package.allows(text))
}

/// Installs `requirements` and `editable`, whose packages only pip knows.
fn install_unlisted(
    install: &Install,
    pip: &Pip<'_>,
    fetch: &dyn Fn(&str, &Path) -> Result<()>,
) -> Result<Outcome> {
    let snapshot = || match &install.target {
        Some(target) => {
            Ok(packages_in(target).into_iter().map(|(name, version)| name + &version).collect())
        }
        None => pip.freeze(),
    };
    let before = snapshot()?;
    let output = install.run(pip, &[], fetch)?;
    // pip installs an editable package again in every run, as it does anything into a target.
    let always_installs = install.target.is_some() || output.stdout.contains("Obtaining ");
    let is_forced = install.force_reinstall || install.ignore_installed;
    let has_changed =
        snapshot()? != before || says_installed(&output.stdout) && (is_forced || !always_installs);
    let given = [("requirements", &install.requirements), ("editable", &install.editable)];
    let changed = given.into_iter().filter(|(_, list)| has_changed && !list.0.is_empty());
    let changes = Map::from_iter(changed.map(|(key, _)| (key, true.into())));
    let comment = if has_changed {
        "Requirements were installed"
    } else {
        "Requirements were already installed"
    };
    Ok(Outcome::from_result(ensure_success(&output), comment.into(), changes))
}

/// In test mode, whether an earlier state has yet to add the environment or the user.
fn is_missing(bin_env: Option<&Path>, user: Option<&str>, context: &Context<'_>) -> bool {
    let lacks_user = || user.is_some_and(|name| matches!(accounts::user(name), Ok(None)));
    context.test && (bin_env.is_some_and(|it| it.is_absolute() && !it.exists()) || lacks_user())
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Removed(Uninstall);

impl State<BlockingContext> for Removed {
    const NAME: &str = "pip.removed";
    const HELP: &str =
        "Removes the Python package `name`, or else `pkgs`, and with it those in `requirements`.";

    fn check(&self) -> Result<()> {
        self.unwanted().map(drop)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (uninstall, mut unwanted) = (&self.0, self.unwanted()?);
        if lists_nothing(context) {
            return Ok(Outcome::unchanged("`pkgs` is empty"));
        }
        let absent = Outcome::unchanged("Package is not installed");
        if is_missing(uninstall.bin_env.as_deref(), uninstall.user.as_deref(), context) {
            return Ok(absent);
        }
        let pip = uninstall.pip(context.host)?;
        let before = pip.list()?;
        unwanted.retain(|package| package.is_met_by(&before));
        if unwanted.is_empty() {
            return Ok(absent);
        } else if context.test {
            return Ok(Outcome::would_change(format!("{} would be removed", names(&unwanted)), ()));
        }
        let output = uninstall.run(&pip, &unwanted, &|url, file| pkg::fetch(context, url, file))?;
        let after = pip.list()?;
        let (kept, removed): (Vec<_>, Vec<_>) =
            unwanted.into_iter().partition(|it| it.is_met_by(&after));
        // pip succeeds when it declines to remove a package that is outside its environment.
        let result = ensure_success(&output).and_then(|()| {
            ensure!(kept.is_empty(), "{} is still installed: {}", names(&kept), output.stdout);
            Ok(())
        });
        let changes = Map::from_iter(removed.iter().map(|it| (it.redacted(), "Removed".into())));
        Ok(Outcome::from_result(result, "Package was successfully removed".into(), changes))
    }
}

impl Removed {
    fn unwanted(&self) -> Result<Vec<Requirement>> {
        Ok(match &self.0.pkgs.0[..] {
            [] => vec![Requirement::parse(self.0.name.as_deref().unwrap_or_default())?],
            packages => packages.to_vec(),
        })
    }
}

#[derive(Deserialize)]
struct UpToDate {
    #[serde(rename = "name")]
    _name: String,
    bin_env: Option<PathBuf>,
    user: Option<String>,
    cwd: Option<PathBuf>,
    /// It only decides how Salt logs the output.
    #[serde(default, rename = "use_vt")]
    _use_vt: bool,
    runas: Option<String>,
}

impl State<BlockingContext> for UpToDate {
    const NAME: &str = "pip.uptodate";
    const HELP: &str = "Upgrades every outdated Python package.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (bin_env, user) =
            (self.bin_env.as_deref(), self.user.as_deref().or(self.runas.as_deref()));
        let would_upgrade = Outcome::would_change("The outdated packages would be upgraded", ());
        if is_missing(bin_env, user, context) {
            return Ok(would_upgrade);
        }
        let pip = Pip::new(context.host, bin_env, user, self.cwd.as_deref())?;
        let outdated = pip.upgrades()?;
        if outdated.is_empty() {
            return Ok(Outcome::unchanged("Every package is up-to-date"));
        } else if context.test {
            return Ok(would_upgrade);
        }
        let (changes, errors) = pip.upgrade(outdated.into_keys())?;
        let outcome = if errors.is_empty() {
            Outcome::unchanged("The outdated packages were upgraded")
        } else {
            Outcome::failed(errors.join("\n"))
        };
        Ok(outcome.with_changes(changes))
    }
}
