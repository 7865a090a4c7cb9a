//! dnf 4 and 5, and yum 3, which have nearly the same commands.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use brine_runtime::process::which;
use brine_runtime::url::without_credentials;

use super::frontend::{Action, Available, Frontend};
use super::repo_file::{RepoFile, read_text};
use super::repos::RpmRepos;
use crate::Exec;
use crate::command::{CommandOutput, SystemCommand};
use crate::packages::run::run_retrying_on_lock;
use crate::packages::{Kind, Options, RefreshResult, Upgrade};

/// The status of `check-update` when there are upgrades.
const HAS_UPGRADES: i32 = 100;

/// How the programs say that a query has no answer, which they treat as an error.
const NO_ANSWERS: [&str; 4] =
    ["no matching packages", "no matches found", "no enabled repo", "no repositories"];

/// A repository's priority by default. Lower is preferred.
const DEFAULT_PRIORITY: i32 = 99;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Generation {
    Yum,
    Dnf4,
    Dnf5,
}

pub struct Dnf<'a> {
    ctx: &'a dyn Exec,
    pub(super) generation: Generation,
}

impl<'a> Dnf<'a> {
    pub fn new(ctx: &'a dyn Exec) -> Result<Self> {
        ensure!(Kind::of_host()? == Kind::Dnf, "only dnf and yum have package groups");
        let generation = match which("dnf".as_ref()) {
            Some(path) if path.canonicalize()?.ends_with("dnf5") => Generation::Dnf5,
            Some(_) => Generation::Dnf4,
            None => Generation::Yum,
        };
        Ok(Self { ctx, generation })
    }

    /// Runs a command that installs nothing. No answer gives empty output.
    pub(super) fn query(&self, words: &[&str], options: &Options) -> Result<CommandOutput> {
        let program = self.program();
        let command = || {
            let command = SystemCommand::new(program).args(["--quiet", "--color=never"]);
            Ok(command.args(words.to_vec()).args(self.repository_flags(options)))
        };
        let output = run_retrying_on_lock(self.ctx, program, &[1, HAS_UPGRADES], &command)?;
        let printed = format!("{}\n{}", output.stdout, output.stderr);
        ensure!(
            output.function_retcode != 1
                || NO_ANSWERS.iter().any(|it| printed.to_lowercase().contains(it)),
            "{program} failed:\n{}",
            without_credentials(printed.trim())
        );
        Ok(output)
    }

    fn repository_flags(&self, options: &Options) -> Vec<String> {
        let mut flags = Vec::new();
        if let Some(only) = options.only_repository() {
            flags.extend(["--disablerepo=*".into(), format!("--enablerepo={only}")]);
        } else {
            flags.extend(options.disablerepo.0.iter().map(|it| format!("--disablerepo={it}")));
            flags.extend(options.enablerepo.0.iter().map(|it| format!("--enablerepo={it}")));
        }
        flags.extend(options.disableexcludes.as_ref().map(|it| match self.generation {
            Generation::Dnf5 => format!("--setopt=disable_excludes={it}"),
            _ => format!("--disableexcludes={it}"),
        }));
        for setting in options.setopt.0.iter().flat_map(|it| it.split(',')) {
            // A piece without `=` continues a value that is a list.
            match flags.last_mut() {
                Some(flag) if !setting.contains('=') => *flag += &format!(",{setting}"),
                _ => flags.push(format!("--setopt={}", setting.trim())),
            }
        }
        flags.extend(options.skip_verify.then(|| "--nogpgcheck".into()));
        flags
    }

    /// The file of the locks, or `None` if the versionlock plugin is not installed or not enabled.
    fn lock_file(&self) -> Result<Option<PathBuf>> {
        let settings = match self.generation {
            Generation::Dnf5 => return Ok(Some("/etc/dnf/versionlock.toml".into())),
            Generation::Dnf4 => "/etc/dnf/plugins/versionlock.conf",
            Generation::Yum => "/etc/yum/pluginconf.d/versionlock.conf",
        };
        let settings = RepoFile::new(&read_text(Path::new(settings))?);
        let is_off = settings.get("main", "enabled").is_some_and(|it| it == "0");
        Ok(settings.get("main", "locklist").filter(|_| !is_off).map(PathBuf::from))
    }
}

fn upgrade_flags(upgrade: &Upgrade) -> Vec<String> {
    let mut flags = Vec::from_iter(upgrade.exclude.0.iter().map(|it| format!("--exclude={it}")));
    flags.extend(upgrade.security.then(|| "--security".into()));
    flags.extend(upgrade.bugfix.then(|| "--bugfix".into()));
    flags.extend(upgrade.obsoletes.map(|it| format!("--setopt=obsoletes={}", u8::from(it))));
    flags
}

/// Parses rows of `NAME.ARCH VERSION REPOSITORY`, and returns each with its repository. A long row
/// is wrapped, and headings and messages of plugins are among them.
fn rows(listing: &str) -> Vec<(Available, &str)> {
    let words = Vec::from_iter(listing.split_whitespace());
    let mut rows = Vec::new();
    let mut rest = &words[..];
    while let [package, version, repository, ..] = *rest {
        let is_version = version.contains('-') && version.contains(|it: char| it.is_ascii_digit());
        match package.rsplit_once('.').filter(|it| is_version && !it.1.is_empty()) {
            Some((name, architecture)) => {
                rows.push((Available::new(name, architecture, version), repository));
                rest = &rest[3..];
            }
            None => rest = &rest[1..],
        }
    }
    rows
}

/// The package of a lock, which dnf writes as `NAME-EPOCH:VERSION-RELEASE.*` and yum as
/// `EPOCH:NAME-VERSION-RELEASE.*`. One that begins with `!` excludes a version instead.
fn package_name(line: &str) -> Option<&str> {
    let line = Some(line.trim()).filter(|it| !it.starts_with(['#', '!']))?;
    let line = match line.split_once(':') {
        Some((epoch, rest)) if epoch.parse::<u32>().is_ok() => rest,
        _ => line,
    };
    line.rsplitn(3, '-').nth(2)
}

impl Frontend for Dnf<'_> {
    fn program(&self) -> &'static str {
        if self.generation == Generation::Yum { "yum" } else { "dnf" }
    }

    fn locked(&self) -> Result<Vec<String>> {
        let Some(path) = self.lock_file()? else { return Ok(Vec::new()) };
        let text = read_text(&path)?;
        if self.generation != Generation::Dnf5 {
            return Ok(text.lines().filter_map(package_name).map(str::to_owned).collect());
        }
        let name = |line: &str| {
            let value = line.trim().strip_prefix("name")?.trim_start().strip_prefix('=')?;
            value.split(['"', '\'']).nth(1).map(str::to_owned)
        };
        let locks = text.split("[[packages]]").filter(|entry| !entry.contains("\"!=\""));
        Ok(locks.filter_map(|entry| entry.lines().find_map(name)).collect())
    }

    fn lock_arguments(&self, lock: bool) -> Result<&'static str> {
        let plugin = match self.generation {
            Generation::Yum => "yum-plugin-versionlock",
            _ => "python3-dnf-plugin-versionlock",
        };
        self.lock_file()?.with_context(|| format!("holds need {plugin}, installed and enabled"))?;
        Ok(if lock { "-q -y versionlock add" } else { "-q -y versionlock delete" })
    }

    fn available(&self, names: &[&str], options: &Options) -> Result<Vec<Available>> {
        let is_yum = self.generation == Generation::Yum;
        let list = ["list", "--showduplicates", if is_yum { "available" } else { "--available" }];
        let listing = self.query(&[&list, names].concat(), options)?.stdout;
        // yum's plugin for priorities hides the packages that it would not choose.
        let repos = if is_yum { Vec::new() } else { RpmRepos::new(self.ctx, Kind::Dnf)?.list()? };
        let ranked = |(row, id): (Available, &str)| {
            let repo = repos.iter().find(|repo| repo.id == id);
            let priority = repo.and_then(|repo| repo.get("priority")?.parse::<i32>().ok());
            let priority = priority.unwrap_or(DEFAULT_PRIORITY).max(0);
            Available { priority: (i32::MAX - priority).max(1), ..row }
        };
        Ok(rows(&listing).into_iter().map(ranked).collect())
    }

    fn providers(&self, capability: &str, options: &Options) -> Result<Vec<String>> {
        // Each match begins with `[EPOCH:]NAME-VERSION-RELEASE.ARCH : SUMMARY`.
        let printed = self.query(&["provides", capability], options)?.stdout;
        let name = |line| package_name(str::split_once(line, " : ")?.0).map(str::to_owned);
        Ok(printed.lines().filter_map(name).filter(|it| !it.contains(' ')).collect())
    }

    fn upgrades(&self, upgrade: &Upgrade, options: &Options) -> Result<Vec<Available>> {
        let flags = upgrade_flags(upgrade);
        let words = ["check-update"].into_iter().chain(flags.iter().map(String::as_str));
        let listing = self.query(&Vec::from_iter(words), options)?.stdout;
        // The last section pairs each new package with the installed one that it replaces.
        let (upgrades, obsoleting) = listing.split_once("Obsoleting").unwrap_or((&listing, ""));
        let obsoleting = obsoleting.lines().filter(|line| !line.starts_with(' '));
        let listing = Vec::from_iter(upgrades.lines().chain(obsoleting));
        let listing = listing.into_iter().filter(|line| !line.starts_with("Security:"));
        Ok(rows(&Vec::from_iter(listing).join("\n")).into_iter().map(|(row, _)| row).collect())
    }

    fn refresh(&self, options: &Options) -> Result<RefreshResult> {
        self.query(&["clean", "expire-cache"], options)?;
        // `-y` imports the configured key of a repository whose metadata is signed.
        let checked = self.query(&["-y", "check-update"], options);
        let checked = checked.context("cannot refresh the package lists")?;
        Ok(RefreshResult {
            summary: (checked.function_retcode == HAS_UPGRADES).then_some(true).into(),
            warnings: without_credentials(&checked.stderr),
            is_partial: false,
        })
    }

    fn arguments(&self, action: &Action<'_>, options: &Options) -> Vec<String> {
        let command = match action {
            Action::Downgrade if self.generation == Generation::Yum => "downgrade",
            Action::Install | Action::Downgrade => "install",
            Action::Reinstall => "reinstall",
            Action::Remove => "remove",
            Action::Upgrade(Upgrade { minimal: true, .. }) => "upgrade-minimal",
            Action::Upgrade(_) => "upgrade",
        };
        let mut arguments = vec!["-y".to_owned(), command.into()];
        arguments.extend(self.repository_flags(options));
        arguments.extend(options.downloadonly.then(|| "--downloadonly".into()));
        if let Action::Upgrade(upgrade) = action {
            arguments.extend(upgrade_flags(upgrade));
        }
        arguments
    }

    /// yum accepts an epoch only together with an architecture, so this has none.
    fn target(&self, name: &str, architecture: Option<&str>, version: &str) -> String {
        let version = version.split_once(':').map_or(version, |it| it.1);
        match architecture {
            Some(architecture) => format!("{name}-{version}.{architecture}"),
            None => format!("{name}-{version}"),
        }
    }

    fn successes(&self, _: &Options) -> &'static [i32] {
        &[]
    }
}
