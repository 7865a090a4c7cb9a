//! The package manager for Red Hat, SUSE and their derivatives. `rpm` reads what is installed, and
//! dnf, yum or zypper changes it.

mod dnf;
mod frontend;
mod groups;
mod repo_file;
mod repo_settings;
mod repos;
mod zypper;

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, bail};
use brine_versions::rpm as version;

use super::run::{detached, run_retrying_on_lock, with_script};
use super::{
    AvailableVersion, Candidate, InstallStatus, Inventory, Kind, Options, Package, PackageManager,
    PackageName, RefreshResult, Step, Upgrade,
};
use crate::Exec;
use crate::command::SystemCommand;
use frontend::{Action, Available, Frontend};

pub use dnf::Dnf;
pub use groups::Group;
pub use repo_settings::{RepoSettings, boolean};
pub use repos::{Repo, RepoId, RpmRepos};

const FORMAT: &str = "%{NAME} %{ARCH} %|EPOCH?{%{EPOCH}:}|%{VERSION}-%{RELEASE}\n";

/// The architectures that can be installed beside a host's own.
const MULTILIB: [&str; 7] = ["i386", "i486", "i586", "i686", "athlon", "ppc", "s390"];

/// zypper's prefix for a pattern, which is a package that provides `pattern() = NAME`.
const PATTERN: &str = "pattern:";

pub(super) struct Rpm<'a> {
    ctx: &'a dyn Exec,
    kind: Kind,
    frontend: Box<dyn Frontend + 'a>,
    /// The output of `uname -m`.
    machine: String,
}

impl<'a> Rpm<'a> {
    pub(super) fn new(ctx: &'a dyn Exec, kind: Kind) -> Result<Self> {
        let frontend: Box<dyn Frontend> = match kind {
            Kind::Zypper => Box::new(zypper::Zypper(ctx)),
            _ => Box::new(Dnf::new(ctx)?),
        };
        let machine = nix::sys::utsname::uname()?.machine().to_string_lossy().into_owned();
        Ok(Self { ctx, kind, frontend, machine })
    }

    fn is_native(&self, architecture: &str) -> bool {
        let both = [architecture, &self.machine];
        architecture == "noarch"
            || architecture.starts_with(&self.machine)
            || both.iter().all(|it| it.starts_with('i') && it.ends_with("86"))
            || both.iter().all(|it| it.starts_with("armv"))
    }

    /// A package's inventory name, which includes the architecture only if that is foreign.
    fn name(&self, package: &str, architecture: &str) -> String {
        match self.is_native(architecture) {
            true => package.into(),
            false => format!("{package}.{architecture}"),
        }
    }

    /// Parses a line of [`FORMAT`]. A signing key is listed like a package, with no architecture.
    fn parse(&self, line: &str) -> Option<(String, Available)> {
        let [package, architecture, version] = Vec::from_iter(line.split(' '))[..] else {
            return None;
        };
        let found = Available::new(package, architecture, version);
        (package != "gpg-pubkey").then(|| (self.name(package, architecture), found))
    }

    fn pattern<'n>(&self, name: &'n str) -> Option<&'n str> {
        name.strip_prefix(PATTERN).filter(|_| self.kind == Kind::Zypper)
    }

    /// The lines that `format` gives for the installed packages that provide a capability.
    fn what_provides(&self, capability: &str, format: &str) -> Result<String> {
        let query = ["--query", "--queryformat", format, "--whatprovides", "--", capability];
        let output = self.ctx.run(SystemCommand::new("rpm").args(query))?;
        Ok(if output.succeeded() { output.stdout } else { String::new() })
    }

    /// Runs an action. The locks of `locked` are lifted during it, and `unlocked` are locked after
    /// it.
    fn run(
        &self,
        action: &Action<'_>,
        targets: &[String],
        [locked, unlocked]: [&[&str]; 2],
        options: &Options,
    ) -> Result<()> {
        let program = self.frontend.program();
        let command = || {
            let mut command = detached(options);
            if !locked.is_empty() || !unlocked.is_empty() {
                let lock =
                    |it| anyhow::Ok(format!("{program} {}", self.frontend.lock_arguments(it)?));
                command = with_script(command, "BRINE_RELOCK", include_str!("relock.sh"))
                    .env("BRINE_LOCK", &lock(true)?)
                    .env("BRINE_UNLOCK", &lock(false)?)
                    .env("BRINE_LOCKED", &locked.join(" "))
                    .env("BRINE_UNLOCKED", &unlocked.join(" "));
            }
            Ok(command.arg(program).args(self.frontend.arguments(action, options)).args(targets))
        };
        run_retrying_on_lock(self.ctx, program, self.frontend.successes(options), &command)
            .map(drop)
    }

    fn install_as(
        &self,
        action: &Action<'_>,
        steps: &[&Step],
        inventory: &Inventory,
        options: &Options,
    ) -> Result<()> {
        if steps.is_empty() {
            return Ok(());
        }
        let (mut targets, mut locked, mut unlocked) = (Vec::new(), Vec::new(), Vec::new());
        for Step { name, version, file } in steps {
            let (package, architecture) = split(name);
            // dnf lets a foreign copy satisfy a target that has no architecture.
            let mut others =
                inventory.0.keys().map(String::as_str).chain(steps.iter().map(|it| &*it.name));
            let is_multilib =
                others.any(|it| matches!(split(it), (other, Some(_)) if other == package));
            let architecture = architecture.or(is_multilib.then_some(self.machine.as_str()));
            targets.push(match file {
                Some(file) => file.to_string_lossy().into_owned(),
                None => self.frontend.target(package, architecture, version),
            });
            if inventory.is_held(name) {
                locked.push(package);
            } else if options.hold {
                unlocked.push(package);
            }
        }
        self.run(action, &targets, [&locked, &unlocked], options)
    }
}

/// Splits an inventory name into the package and its foreign architecture.
fn split(name: &str) -> (&str, Option<&str>) {
    match name.rsplit_once('.') {
        Some((package, architecture)) if MULTILIB.contains(&architecture) => {
            (package, Some(architecture))
        }
        _ => (name, None),
    }
}

impl PackageManager for Rpm<'_> {
    fn kind(&self) -> Kind {
        self.kind
    }

    fn ctx(&self) -> &dyn Exec {
        self.ctx
    }

    fn inventory(&self) -> Result<Inventory> {
        let query = ["--query", "--all", "--nodigest", "--nosignature", "--queryformat", FORMAT];
        let printed = self.ctx.output(SystemCommand::new("rpm").args(query))?;
        let mut packages = BTreeMap::new();
        for (name, found) in printed.lines().filter_map(|line| self.parse(line)) {
            let new = || Package::without_versions(&found.architecture, InstallStatus::Installed);
            let versions = &mut packages.entry(name).or_insert_with(new).versions;
            versions.push(found.version);
            versions.sort_by(|one, other| version::compare_loosely(one, other));
        }
        // A lock with a glob is not a hold on one package, and is left to the program.
        let mut locked = self.frontend.locked()?;
        locked.retain(|name| PackageName::try_from(name.clone()).is_ok());
        for name in &locked {
            let absent = || Package::without_versions("", InstallStatus::Absent);
            packages.entry(name.clone()).or_insert_with(absent);
        }
        for (name, package) in &mut packages {
            package.held = locked.iter().any(|it| it == split(name).0);
        }
        Ok(Inventory(packages))
    }

    fn canonical(&self, name: PackageName, inventory: &Inventory) -> Result<PackageName> {
        if let Some(pattern) = self.pattern(&name) {
            let format = "[%{=NAME} %{PROVIDENAME} %{PROVIDEVERSION}\n]";
            let (all, end) =
                (self.what_provides("pattern()", format)?, format!(" pattern() {pattern}"));
            let package = all.lines().find_map(|line| line.strip_suffix(&end));
            return package.map_or(Ok(name), |it| it.to_owned().try_into());
        }
        match name.rsplit_once('.') {
            Some((package, end)) if self.is_native(end) && !inventory.0.contains_key(&*name) => {
                package.to_owned().try_into()
            }
            _ => Ok(name),
        }
    }

    fn compare(&self, one: &str, other: &str) -> Ordering {
        version::compare_loosely(one, other)
    }

    fn candidates(&self, names: &[&str], options: &Options) -> Result<BTreeMap<String, Candidate>> {
        let packages = names.iter().filter(|it| self.pattern(it).is_none()).map(|it| split(it).0);
        let (packages, mut candidates) = (Vec::from_iter(packages), BTreeMap::new());
        if packages.is_empty() {
            return Ok(candidates);
        }
        let mut all = self.frontend.available(&packages, options)?;
        all.sort_by(|a, b| b.priority.cmp(&a.priority).then(self.compare(&b.version, &a.version)));
        for Available { name, architecture, version, priority } in all {
            let name = self.name(&name, &architecture);
            if !names.contains(&name.as_str()) {
                continue;
            }
            let first = Candidate { name, preferred: Some(version.clone()), versions: Vec::new() };
            let versions = &mut candidates.entry(first.name.clone()).or_insert(first).versions;
            if versions.iter().all(|it| it.version != version) {
                versions.push(AvailableVersion { version, priority });
            }
        }
        Ok(candidates)
    }

    fn installed_provider(&self, capability: &PackageName) -> Result<Option<PackageName>> {
        let all = self.what_provides(capability, FORMAT)?;
        all.lines().find_map(|line| self.parse(line)).map(|(name, _)| name.try_into()).transpose()
    }

    fn provider(&self, name: &PackageName, options: &Options) -> Result<Option<PackageName>> {
        let capability = match self.pattern(name) {
            Some(pattern) => format!("pattern()={pattern}"),
            None if options.resolve_capabilities => name.to_string(),
            None => return Ok(None),
        };
        let mut providers = self.frontend.providers(&capability, options)?;
        providers.sort();
        providers.dedup();
        if providers.len() > 1 {
            bail!("several packages provide {name}; name one of {}", providers.join(", "));
        }
        providers.pop().map(PackageName::try_from).transpose()
    }

    fn inspect(&self, file: &Path) -> Result<(String, String)> {
        // Without `--nomanifest`, rpm reads a file that is no package as a list of files and URLs.
        let query = ["--query", "--nosignature", "--nomanifest", "--queryformat", FORMAT];
        let query = SystemCommand::new("rpm").args(query).args(["--package", "--"]);
        let printed = self.ctx.output(query.arg(file.to_string_lossy()))?;
        match self.parse(&printed) {
            Some((name, found)) => Ok((name, found.version)),
            None => bail!("rpm describes the package as {printed:?}"),
        }
    }

    fn refresh(&self, options: &Options) -> Result<RefreshResult> {
        self.frontend.refresh(options)
    }

    fn install(&self, steps: &[Step], options: &Options) -> Result<()> {
        let inventory = self.inventory()?;
        let (again, new): (Vec<_>, Vec<_>) =
            steps.iter().partition(|step| inventory.has(&step.name, &step.version));
        let (older, newer): (Vec<&Step>, Vec<&Step>) = new.iter().partition(|step| {
            inventory.version(&step.name).is_some_and(|it| self.compare(&step.version, it).is_lt())
        });
        // Versions that depend on each other need one transaction, but yum has no command for both.
        if self.frontend.program() == "yum" {
            self.install_as(&Action::Downgrade, &older, &inventory, options)?;
            self.install_as(&Action::Install, &newer, &inventory, options)?;
        } else {
            let action = if older.is_empty() { Action::Install } else { Action::Downgrade };
            self.install_as(&action, &new, &inventory, options)?;
        }
        self.install_as(&Action::Reinstall, &again, &inventory, options)
    }

    fn remove(&self, steps: &[Step], _purge: bool, options: &Options) -> Result<()> {
        let inventory = self.inventory()?;
        // Without the architecture, the programs would remove a library's foreign copy too.
        let target = |Step { name, version, .. }: &Step| {
            let architecture = inventory.0.get(&**name).map(|it| it.architecture.as_str());
            self.frontend.target(split(name).0, architecture, version)
        };
        self.run(&Action::Remove, &Vec::from_iter(steps.iter().map(target)), [&[], &[]], options)?;
        let now = self.inventory()?;
        match steps.iter().find(|step| now.has(&step.name, &step.version)) {
            Some(Step { name, version, .. }) => bail!("{name} {version} is still installed"),
            None => Ok(()),
        }
    }

    fn upgrades(&self, upgrade: &Upgrade, options: &Options) -> Result<Vec<Step>> {
        let step = |Available { name, architecture, version, .. }| {
            Ok(Step { name: self.name(&name, &architecture).try_into()?, version, file: None })
        };
        let all = self.frontend.upgrades(upgrade, options)?;
        all.into_iter().filter(|it| it.architecture != "src").map(step).collect()
    }

    fn upgrade(&self, upgrade: &Upgrade, options: &Options) -> Result<()> {
        self.run(&Action::Upgrade(upgrade), &[], [&[], &[]], options)
    }

    fn share_a_hold(&self, one: &str, other: &str) -> bool {
        split(one).0 == split(other).0
    }

    fn set_holds(&self, names: &[&str], held: bool) -> Result<()> {
        let (program, arguments) = (self.frontend.program(), self.frontend.lock_arguments(held)?);
        let words = || arguments.split(' ').chain(names.iter().map(|name| split(name).0));
        let command = || Ok(SystemCommand::new(program).args(words()));
        run_retrying_on_lock(self.ctx, program, &[], &command).map(drop)
    }
}
