//! The package manager for Debian and its derivatives, using `apt-get`, `apt-cache` and `dpkg`.

mod policy;
mod run;

use std::cell::OnceCell;
use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::url::without_credentials;
use brine_wire::value::{Value, json};

use super::run::run_retrying_on_lock;
use super::sources::RepoEntry;
use super::{
    Candidate, InstallStatus, Inventory, Kind, Options, Package, PackageManager, PackageName,
    RefreshResult, Step, Upgrade,
};
use crate::Exec;
use crate::command::{CommandOutput, SystemCommand};
use crate::filesystem::TemporaryDirectory;
use run::{NO_REGEXES, apt_get, default_release, flags};

pub struct Apt<'a> {
    ctx: &'a dyn Exec,
    architecture: OnceCell<String>,
}

impl<'a> Apt<'a> {
    pub fn new(ctx: &'a dyn Exec) -> Self {
        Self { ctx, architecture: OnceCell::new() }
    }

    /// Refreshes the lists of one repository and keeps the others. Returns the warnings.
    pub fn refresh_only(&self, repository: &RepoEntry) -> Result<String> {
        let directory = TemporaryDirectory::new()?;
        let list = directory.path().join("sources.list");
        std::fs::write(&list, format!("{repository}\n")).context("cannot copy apt's sources")?;
        let printed = self.apt_get(
            &[
                "update".into(),
                "--no-list-cleanup".into(),
                format!("-oDir::Etc::sourcelist={}", list.display()),
                "-oDir::Etc::sourceparts=/dev/null".into(),
                "-oDir::Cache::pkgcache=".into(),
                "-oDir::Cache::srcpkgcache=".into(),
            ],
            &Options::default(),
        )?;
        Ok(without_credentials(&printed.stderr))
    }

    /// The packages that were installed as dependencies, and that nothing needs any more.
    pub fn unneeded(&self) -> Result<Vec<String>> {
        let printed = self.simulate(&["autoremove".into()])?;
        let names =
            printed.lines().filter_map(|line| line.strip_prefix("Remv ")?.split(' ').next());
        let mut names = Vec::from_iter(names.map(str::to_owned));
        names.sort();
        Ok(names)
    }

    /// Removes the [`unneeded`](Self::unneeded) packages.
    pub fn autoremove(&self, purge: bool) -> Result<()> {
        let mut args = vec!["autoremove".to_owned()];
        args.extend(purge.then(|| "--purge".into()));
        self.apt_get(&args, &Options::default()).map(drop)
    }

    fn simulate(&self, args: &[String]) -> Result<String> {
        self.ctx.output(SystemCommand::new("apt-get").arg("--simulate").args(args))
    }

    fn native_architecture(&self) -> Result<&str> {
        if let Some(native) = self.architecture.get() {
            return Ok(native);
        }
        let native = self.ctx.output(SystemCommand::new("dpkg").arg("--print-architecture"))?;
        Ok(self.architecture.get_or_init(|| native))
    }

    /// A package's inventory name, which includes the architecture only if that is foreign.
    fn name(&self, package: &str, architecture: &str) -> Result<String> {
        let is_native = ["all", "", self.native_architecture()?].contains(&architecture);
        Ok(if is_native { package.into() } else { format!("{package}:{architecture}") })
    }

    /// The `NAME:ARCH` forms that dpkg may use for a package. A new version can switch between
    /// them.
    fn qualified(&self, name: &str) -> Result<Vec<String>> {
        Ok(match name.contains(':') {
            true => vec![name.into()],
            false => vec![format!("{name}:{}", self.native_architecture()?), format!("{name}:all")],
        })
    }

    fn has_lists(&self) -> Result<bool> {
        let lists = SystemCommand::new("apt-get").args(["indextargets", "Identifier: Packages"]);
        Ok(!self.ctx.output(lists)?.is_empty())
    }

    fn apt_get(&self, args: &[String], options: &Options) -> Result<CommandOutput> {
        run_retrying_on_lock(self.ctx, "apt-get", &[], &|| Ok(apt_get(args, &[], options)))
    }

    /// Builds the install command from the current inventory, which another apt may be changing.
    fn install_command(&self, steps: &[Step], options: &Options) -> Result<SystemCommand> {
        let inventory = self.inventory()?;
        let mut args = flags(options);
        let is_downgrade = |step: &Step| {
            let installed = inventory.0.get(&*step.name).and_then(|it| it.versions.last());
            installed.is_some_and(|installed| self.compare(&step.version, installed).is_lt())
        };
        args.extend(steps.iter().any(is_downgrade).then(|| "--allow-downgrades".into()));
        let is_held = |step: &Step| inventory.is_held(&step.name);
        args.extend(steps.iter().any(is_held).then(|| "--allow-change-held-packages".into()));
        args.extend(["install".into(), "--".into()]);
        // Appending the version keeps apt from reading the end of a name such as `g++` as an
        // install or remove suffix.
        args.extend(steps.iter().map(|Step { name, version, file }| match file {
            Some(file) => file.to_string_lossy().into_owned(),
            None => format!("{name}={version}"),
        }));
        let mut holds = Vec::new();
        for step in steps {
            let names = self.qualified(&step.name)?;
            if is_held(step) {
                holds.extend(names);
            } else if options.hold {
                holds.extend(names.iter().map(|it| format!("{it} installed {}", step.version)));
            }
        }
        Ok(apt_get(&args, &holds, options))
    }
}

fn upgrade_arguments(upgrade: &Upgrade, options: &Options) -> Vec<String> {
    let mut args = flags(options);
    args.extend(upgrade.allow_downgrades.then(|| "--allow-downgrades".into()));
    args.push(if upgrade.dist_upgrade { "dist-upgrade" } else { "upgrade" }.into());
    args
}

impl PackageManager for Apt<'_> {
    fn kind(&self) -> Kind {
        Kind::Apt
    }

    fn ctx(&self) -> &dyn Exec {
        self.ctx
    }

    fn inventory(&self) -> Result<Inventory> {
        let format = "${Version} ${Architecture} ${Package} ${Status}\n";
        // The pattern also lists packages that are held but not installed. Status 1 means no match.
        let output =
            self.ctx.run(SystemCommand::new("dpkg-query").args(["-W", "-f", format, "*"]))?;
        ensure!([0, 1].contains(&output.function_retcode), "dpkg-query failed: {}", output.stderr);
        let mut packages = BTreeMap::new();
        for line in output.stdout.lines() {
            let fields = Vec::from_iter(line.split(' '));
            let [version, architecture, package, wanted, _, status] = fields[..] else { continue };
            let install_status = match status {
                "not-installed" if wanted == "hold" => InstallStatus::Absent,
                "not-installed" => continue,
                "installed" | "triggers-awaited" | "triggers-pending" => InstallStatus::Installed,
                "config-files" => InstallStatus::ConfigFiles,
                _ => InstallStatus::Broken,
            };
            let name = self.name(package, architecture)?;
            let (versions, architecture) = (vec![version.into()], architecture.into());
            packages.insert(
                name,
                Package { versions, architecture, install_status, held: wanted == "hold" },
            );
        }
        Ok(Inventory(packages))
    }

    fn canonical(&self, name: PackageName, inventory: &Inventory) -> Result<PackageName> {
        if let Some((package, architecture)) = name.split_once(':') {
            return self.name(package, architecture)?.try_into();
        }
        let is_foreign_copy = |it: &String| it.split_once(':').is_some_and(|it| *it.0 == *name);
        // Without package lists apt knows no native packages, and would resolve any name to the
        // foreign one.
        if !inventory.0.contains_key(&*name)
            && inventory.0.keys().any(is_foreign_copy)
            && self.has_lists()?
            && let Some(candidate) = self.candidates(&[&name], &Options::default())?.remove(&*name)
        {
            return candidate.name.try_into();
        }
        Ok(name)
    }

    fn compare(&self, one: &str, other: &str) -> Ordering {
        brine_versions::debian::compare(one, other)
    }

    fn candidates(&self, names: &[&str], options: &Options) -> Result<BTreeMap<String, Candidate>> {
        if names.is_empty() {
            return Ok(BTreeMap::new());
        }
        let policy = SystemCommand::new("apt-cache").arg(NO_REGEXES).args(default_release(options));
        let text = self.ctx.output(policy.args(["policy", "--"]).args(names.iter().copied()))?;
        let candidates = policy::parse(&text);
        let candidate = |name: &&str| {
            let is_foreign =
                |it: &&Candidate| it.name.split_once(':').is_some_and(|it| it.0 == *name);
            let exact = candidates.iter().find(|it| it.name == *name);
            Some((name.to_string(), exact.or_else(|| candidates.iter().find(is_foreign))?.clone()))
        };
        Ok(names.iter().filter_map(candidate).collect())
    }

    fn inspect(&self, file: &Path) -> Result<(String, String)> {
        let format = "--showformat=${Package} ${Architecture} ${Version}";
        let show = SystemCommand::new("dpkg-deb")
            .args([format, "--show", "--"])
            .arg(file.to_string_lossy());
        let printed = self.ctx.output(show)?;
        let [package, architecture, version] = Vec::from_iter(printed.split(' '))[..] else {
            bail!("dpkg-deb describes the package as {printed:?}");
        };
        Ok((self.name(package, architecture)?, version.into()))
    }

    fn refresh(&self, options: &Options) -> Result<RefreshResult> {
        let max_age = Duration::from_secs(options.cache_valid_time);
        let fetched = Path::new("/var/lib/apt/lists").metadata().and_then(|it| it.modified());
        if fetched.is_ok_and(|time| time.elapsed().is_ok_and(|age| age < max_age)) {
            return Ok(RefreshResult { summary: json!({}), ..RefreshResult::default() });
        }
        let printed = self
            .apt_get(&["update".into()], options)
            .context("cannot refresh the package lists")?;
        let source = |line: &str| {
            let (mark, source) = line.split_once(' ')?;
            let outcome = match mark.split_once(':')?.0 {
                "Get" => Value::Bool(true),
                "Hit" => Value::Null,
                "Ign" | "Err" => Value::Bool(false),
                _ => return None,
            };
            Some((without_credentials(source.split(" [").next()?), outcome))
        };
        Ok(RefreshResult {
            summary: printed.stdout.lines().filter_map(source).collect(),
            warnings: without_credentials(&printed.stderr),
            is_partial: printed.stdout.lines().any(|line| line.starts_with("Err:")),
        })
    }

    fn install(&self, steps: &[Step], options: &Options) -> Result<()> {
        run_retrying_on_lock(self.ctx, "apt-get", &[], &|| self.install_command(steps, options))
            .map(drop)
    }

    fn remove(&self, steps: &[Step], purge: bool, options: &Options) -> Result<()> {
        let mut args = vec![if purge { "purge" } else { "remove" }.to_owned(), "--".into()];
        args.extend(steps.iter().map(|step| step.name.to_string()));
        self.apt_get(&args, options).map(drop)
    }

    fn upgrades(&self, upgrade: &Upgrade, options: &Options) -> Result<Vec<Step>> {
        let options = Options { downloadonly: false, ..options.clone() };
        let printed = self.simulate(&upgrade_arguments(upgrade, &options))?;
        // The lines are `Inst NAME [OLD] (NEW ORIGINS [ARCH])`.
        let step = |line: &str| {
            let (name, rest) = line.strip_prefix("Inst ")?.split_once(' ')?;
            let (version, _) = rest.split_once('(')?.1.split_once(' ')?;
            Some(Step {
                name: name.to_owned().try_into().ok()?,
                version: version.into(),
                file: None,
            })
        };
        Ok(printed.lines().filter_map(step).collect())
    }

    fn upgrade(&self, upgrade: &Upgrade, options: &Options) -> Result<()> {
        self.apt_get(&upgrade_arguments(upgrade, options), options).map(drop)
    }

    fn set_holds(&self, names: &[&str], held: bool) -> Result<()> {
        let inventory = self.inventory()?;
        let (mut lines, mut unknown) = (String::new(), Vec::new());
        let selection = if held { "hold" } else { "install" };
        for name in names {
            match inventory.0.get(*name) {
                // dpkg refuses a bare name where the package is installed for two architectures.
                Some(Package { architecture, .. })
                    if !name.contains(':') && !architecture.is_empty() =>
                {
                    lines += &format!("{name}:{architecture} {selection}\n");
                }
                Some(_) => lines += &format!("{name} {selection}\n"),
                None => unknown.push(*name),
            }
        }
        // dpkg ignores a package that it has never seen, and apt-mark introduces it.
        if held && !unknown.is_empty() {
            let mark = || SystemCommand::new("apt-mark").args([NO_REGEXES, "hold", "--"]);
            run_retrying_on_lock(self.ctx, "apt-mark", &[], &|| Ok(mark().args(unknown.clone())))?;
        }
        let command = || Ok(SystemCommand::new("dpkg").arg("--set-selections").stdin(&lines));
        run_retrying_on_lock(self.ctx, "dpkg", &[], &command).map(drop)
    }
}
