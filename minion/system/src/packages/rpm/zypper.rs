//! zypper, whose queries are read from its XML output.

use std::path::Path;

use anyhow::{Context, Result};
use brine_runtime::url::without_credentials;
use brine_versions::rpm as version;
use brine_wire::value::Value;

use super::frontend::{Action, Available, Frontend};
use super::repo_file::read_text;
use crate::Exec;
use crate::command::{CommandOutput, SystemCommand};
use crate::packages::run::run_retrying_on_lock;
use crate::packages::{Options, RefreshResult, Upgrade};

const NO_REPOSITORIES: i32 = 6;
const NOT_FOUND: i32 = 104;
const REPOSITORY_SKIPPED: i32 = 106;

/// Success, with the news that there are patches, or that the host or zypper needs a restart. The
/// last is a success only with `ignore_repo_failure`.
const SUCCESSES: [i32; 5] = [100, 101, 102, 103, REPOSITORY_SKIPPED];

/// What a search calls the repository of a package that is only installed.
const SYSTEM: &str = "(System Packages)";

pub(super) struct Zypper<'a>(pub(super) &'a dyn Exec);

impl Zypper<'_> {
    fn run(&self, words: &[&str], accepted: &[i32], options: &Options) -> Result<CommandOutput> {
        let command =
            || Ok(SystemCommand::new("zypper").args(global_flags(options)).args(words.to_vec()));
        run_retrying_on_lock(self.0, "zypper", accepted, &command)
    }

    /// Runs a command on the lists as they are, in the repositories of `fromrepo`.
    fn query(&self, command: &str, targets: &[&str], options: &Options) -> Result<String> {
        let mut words = Vec::from_iter(["--no-refresh"].into_iter().chain(command.split(' ')));
        words.extend(repositories(options).flat_map(|alias| ["--repo", alias]));
        words.extend(targets);
        let accepted = [NO_REPOSITORIES, NOT_FOUND, REPOSITORY_SKIPPED];
        Ok(self.run(&words, &accepted, options)?.stdout)
    }
}

/// Fetches one repository's lists, and trusts the key that signs them.
pub(super) fn import_keys(ctx: &dyn Exec, alias: &str) -> Result<()> {
    let options = Options { gpgautoimport: true, ..Options::default() };
    Zypper(ctx).run(&["refresh", "--force", alias], &[], &options).map(drop)
}

fn global_flags(options: &Options) -> Vec<String> {
    let mut flags = vec!["--non-interactive".to_owned()];
    flags.extend(options.skip_verify.then(|| "--no-gpg-checks".into()));
    flags.extend(options.gpgautoimport.then(|| "--gpg-auto-import-keys".into()));
    flags
}

fn repositories(options: &Options) -> impl Iterator<Item = &str> {
    options.only_repository().into_iter().flat_map(|it| it.split(','))
}

/// The packages among the XML elements named `tag`. Their names and versions have no characters
/// that XML escapes.
fn packages(xml: &str, tag: &str) -> Vec<Available> {
    let package = |element: &str| {
        let attributes = element.strip_prefix(tag).filter(|it| it.starts_with(' '))?;
        let get = |name| attributes.split(&format!(" {name}=\"")).nth(1)?.split('"').next();
        let is_package = get("kind").or(get("type")) == Some("package");
        (is_package && get("repository") != Some(SYSTEM)).then_some(())?;
        Some(Available::new(get("name")?, get("arch")?, get("edition")?))
    };
    xml.split('<').filter_map(package).collect()
}

/// The values of a field in text with one `NAME: VALUE` on each line.
fn field<'a>(text: &'a str, name: &'a str) -> impl Iterator<Item = &'a str> {
    let fields = text.lines().filter_map(|line| line.split_once(':'));
    fields.filter(move |it| it.0.trim_end() == name).map(|it| it.1.trim())
}

impl Frontend for Zypper<'_> {
    fn program(&self) -> &'static str {
        "zypper"
    }

    fn locked(&self) -> Result<Vec<String>> {
        let text = read_text(Path::new("/etc/zypp/locks"))?.replace('\r', "");
        // A lock on some versions or on one repository still lets the package change.
        let is_hold = |lock: &&str| {
            field(lock, "type").all(|it| it == "package")
                && field(lock, "version").all(|it| !it.contains(['<', '>', '!']))
                && field(lock, "repo").next().is_none()
        };
        let names = text.split("\n\n").filter(is_hold).flat_map(|it| field(it, "solvable_name"));
        Ok(names.map(str::to_owned).collect())
    }

    fn lock_arguments(&self, lock: bool) -> Result<&'static str> {
        Ok(if lock { "--non-interactive addlock" } else { "--non-interactive removelock" })
    }

    fn available(&self, names: &[&str], options: &Options) -> Result<Vec<Available>> {
        let search = "--xmlout search --details --match-exact --type package";
        let mut all = packages(&self.query(search, names, options)?, "solvable");
        // The choice among versions depends on the repositories' priorities and on the vendor of
        // the installed one, and `info` describes the version that zypper chooses.
        if all
            .iter()
            .any(|one| all.iter().any(|it| it.name == one.name && it.version != one.version))
        {
            let info = self.query("info --type package", names, options)?;
            for (name, chosen) in field(&info, "Name").zip(field(&info, "Version")) {
                let chosen = version::canonical(chosen);
                all.iter_mut()
                    .filter(|it| it.name == name && it.version == chosen)
                    .for_each(|it| it.priority = 2);
            }
        }
        Ok(all)
    }

    fn providers(&self, capability: &str, options: &Options) -> Result<Vec<String>> {
        let search = "--xmlout search --details --match-exact --provides --type package";
        let mut all = packages(&self.query(search, &[capability], options)?, "solvable");
        if all.iter().any(|it| it.name != all[0].name) {
            let trial = "--xmlout install --dry-run --auto-agree-with-licenses --capability";
            let chosen = packages(&self.query(trial, &[capability], options)?, "solvable");
            let is_chosen = |one: &Available| chosen.iter().any(|it| it.name == one.name);
            if let Some(index) = all.iter().position(is_chosen) {
                all = vec![all.swap_remove(index)];
            }
        }
        Ok(all.into_iter().map(|it| it.name).collect())
    }

    fn upgrades(&self, _: &Upgrade, options: &Options) -> Result<Vec<Available>> {
        Ok(packages(&self.query("--xmlout list-updates", &[], options)?, "update"))
    }

    fn refresh(&self, options: &Options) -> Result<RefreshResult> {
        // Status 4 is for a repository that could not be fetched.
        let accepted: &[i32] =
            if options.ignore_repo_failure { &[NO_REPOSITORIES, 4] } else { &[NO_REPOSITORIES] };
        let output = self.run(&["refresh"], accepted, options);
        let output = output.context("cannot refresh the package lists")?;
        let repository = |line: &str| {
            let is_fetched = line.starts_with("Building repository");
            let name = line.split('\'').nth(1)?.to_owned();
            (is_fetched || line.ends_with("is up to date.")).then_some((name, is_fetched))
        };
        Ok(RefreshResult {
            summary: Value::from_iter(output.stdout.lines().filter_map(repository)),
            warnings: without_credentials(&output.stderr),
            is_partial: output.function_retcode == 4,
        })
    }

    fn arguments(&self, action: &Action<'_>, options: &Options) -> Vec<String> {
        let (command, restriction) = match action {
            Action::Install => ("install --name", "--from"),
            Action::Downgrade => ("install --name --oldpackage", "--from"),
            Action::Reinstall => ("install --name --force", "--from"),
            Action::Upgrade(Upgrade { dist_upgrade: false, .. }) => ("update", "--repo"),
            Action::Upgrade(Upgrade { novendorchange: false, .. }) => ("dist-upgrade", "--from"),
            Action::Upgrade(_) => ("dist-upgrade --no-allow-vendor-change", "--from"),
            Action::Remove => ("remove --name", ""),
        };
        let mut words = Vec::from_iter(["--no-refresh"].into_iter().chain(command.split(' ')));
        if !matches!(action, Action::Remove) {
            words.push("--auto-agree-with-licenses");
            words.extend(repositories(options).flat_map(|alias| [restriction, alias]));
            words.extend(options.no_recommends.then_some("--no-recommends"));
            words.extend(options.downloadonly.then_some("--download-only"));
        }
        global_flags(options).into_iter().chain(words.into_iter().map(str::to_owned)).collect()
    }

    fn target(&self, name: &str, architecture: Option<&str>, version: &str) -> String {
        match architecture {
            Some(architecture) => format!("{name}.{architecture}={version}"),
            None => format!("{name}={version}"),
        }
    }

    fn successes(&self, options: &Options) -> &'static [i32] {
        if options.ignore_repo_failure { &SUCCESSES } else { &SUCCESSES[..4] }
    }
}
