//! The arguments of `pip install` and `pip uninstall`. A URL that may have a password never goes on
//! the command line.

use std::collections::BTreeMap;
use std::os::unix::fs::fchown;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::config::OneOrMany;
use brine_runtime::python;
use brine_runtime::url::without_credentials;
use brine_wire::value::Value;
use serde::Deserialize;
use tempfile::NamedTempFile;

use super::{Pip, Requirement, Requirements, Version};
use crate::Exec;
use crate::argument_types::{CommaList, Unsupported};
use crate::command::{CommandOutput, SystemCommand, user};
use crate::filesystem::temporary_file;
use crate::packages::Fetch;

/// The arguments of the function `pip.install`, in Salt's order, and then those that only the state
/// has. The unsupported ones are options that pip has dropped.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Install {
    pub pkgs: Requirements,
    pub requirements: CommaList,
    pub bin_env: Option<PathBuf>,
    pub use_wheel: Unsupported,
    pub no_use_wheel: Unsupported,
    pub log: Option<String>,
    pub proxy: CommaList,
    pub timeout: Option<u32>,
    pub editable: CommaList,
    pub find_links: CommaList,
    pub index_url: Option<String>,
    pub extra_index_url: OneOrMany<String>,
    pub no_index: bool,
    pub mirrors: Unsupported,
    pub build: Unsupported,
    pub target: Option<PathBuf>,
    pub download: Unsupported,
    pub download_cache: Option<String>,
    pub source: Option<String>,
    pub upgrade: bool,
    pub force_reinstall: bool,
    pub ignore_installed: bool,
    pub exists_action: Option<String>,
    pub no_deps: bool,
    pub no_install: Unsupported,
    pub no_download: Unsupported,
    pub global_options: CommaList,
    pub install_options: CommaList,
    pub user: Option<String>,
    pub cwd: Option<PathBuf>,
    pub pre_releases: bool,
    pub cert: Option<String>,
    pub allow_all_external: Unsupported,
    pub allow_external: Unsupported,
    pub allow_unverified: Unsupported,
    pub process_dependency_links: Unsupported,
    pub saltenv: Option<String>,
    pub env_vars: BTreeMap<String, String>,
    /// It only decides how Salt logs the output.
    pub use_vt: bool,
    pub trusted_host: CommaList,
    pub no_cache_dir: bool,
    pub extra_args: OneOrMany<Value>,
    pub cache_dir: Option<String>,
    pub no_binary: CommaList,
    /// The check is always off.
    pub disable_version_check: bool,
    pub env: OneOrMany<BTreeMap<String, String>>,
    pub name: Option<String>,
    pub pip_bin: Option<PathBuf>,
    pub runas: Option<String>,
}

impl Install {
    pub fn check(&self) -> Result<()> {
        ensure!(
            !self.no_index || self.index_url.is_none() && self.extra_index_url.0.is_empty(),
            "`no_index` cannot be used with `index_url` or `extra_index_url`"
        );
        ensure!(
            self.exists_action
                .as_ref()
                .is_none_or(|it| ["s", "i", "w", "b", "a"].contains(&&*it.to_lowercase())),
            "`exists_action` must be s, i, w, b or a"
        );
        ensure!(
            self.target.as_ref().is_none_or(|it| it.is_absolute()),
            "`target` must be an absolute path"
        );
        ensure!(
            !self.editable.0.iter().any(|it| it.contains(char::is_control)),
            "`editable` must be one line"
        );
        extra_words(&self.extra_args).map(drop)
    }

    pub fn pip<'a>(&'a self, ctx: &'a dyn Exec) -> Result<Pip<'a>> {
        let bin_env = self.bin_env.as_deref().or(self.pip_bin.as_deref());
        let user = self.user.as_deref().or(self.runas.as_deref());
        let variables = self.env.0.iter().chain([&self.env_vars]).flat_map(BTreeMap::clone);
        Ok(Pip::new(ctx, bin_env, user, self.cwd.as_deref())?.with_environment(variables))
    }

    /// Adds the options that say where to look for packages.
    fn with_index(&self, mut command: SystemCommand) -> SystemCommand {
        for (option, values) in [
            ("index-url", self.index_url.as_slice()),
            ("extra-index-url", &self.extra_index_url.0),
            ("find-links", &self.find_links.0),
            ("proxy", &self.proxy.0),
            ("trusted-host", &self.trusted_host.0),
            ("cert", self.cert.as_slice()),
        ] {
            command = with_urls(command, option, values);
        }
        let flags = [
            ("--no-index", self.no_index),
            ("--pre", self.pre_releases),
            ("--no-cache-dir", self.no_cache_dir),
        ];
        let command = command.args(flags.iter().filter(|it| it.1).map(|it| it.0));
        command.args(self.timeout.filter(|it| *it > 0).map(|it| format!("--timeout={it}")))
    }

    /// Installs `packages`, `requirements` and `editable`. A failure of pip is not an error.
    pub fn run(
        &self,
        pip: &Pip<'_>,
        packages: &[Requirement],
        fetch: Fetch<'_>,
    ) -> Result<CommandOutput> {
        let mut command = self.with_index(pip.command("install"));
        let target = self.target.as_ref().map(|it| it.to_string_lossy().into_owned());
        let exists_action = self.exists_action.as_ref().map(|it| it.to_lowercase());
        for (option, values) in [
            ("log", self.log.as_slice()),
            ("target", target.as_slice()),
            ("cache-dir", self.download_cache.as_slice()),
            ("cache-dir", self.cache_dir.as_slice()),
            ("src", self.source.as_slice()),
            ("exists-action", exists_action.as_slice()),
            ("no-binary", &self.no_binary.0),
            ("global-option", &self.global_options.0),
            ("install-option", &self.install_options.0),
        ] {
            command = command.args(values.iter().map(|value| format!("--{option}={value}")));
        }
        let flags = [
            // In a target, pip would otherwise keep the old code and record the new version.
            ("--upgrade", self.upgrade || target.is_some() && !packages.is_empty()),
            ("--force-reinstall", self.force_reinstall),
            ("--ignore-installed", self.ignore_installed),
            ("--no-deps", self.no_deps),
        ];
        command = command.args(flags.iter().filter(|it| it.1).map(|it| it.0));
        let (mut files, mut copies) = pip.requirement_files(&self.requirements, fetch)?;
        let editable = self.editable.0.iter().map(|it| format!("--editable={it}"));
        let (mut secret, editable): (Vec<_>, Vec<_>) =
            editable.partition(|it| may_have_password(it));
        let (more, plain): (Vec<_>, Vec<_>) =
            packages.iter().map(|it| it.text.clone()).partition(|it| may_have_password(it));
        secret.extend(more);
        if !secret.is_empty() {
            let file = pip.private_file(&|path| Ok(std::fs::write(path, secret.join("\n"))?))?;
            files.push(format!("--requirement={}", file.path().display()));
            copies.push(file);
        }
        pip.run(
            command
                .args(files)
                .args(editable)
                .args(extra_words(&self.extra_args)?)
                .arg("--")
                .args(plain),
        )
    }

    /// The versions that the index has of a package, oldest first. It needs pip 21.2.
    pub fn available_versions(&self, pip: &Pip<'_>, name: &str) -> Result<Vec<(Version, String)>> {
        let output =
            pip.run(self.with_index(pip.command("index").arg("versions")).args(["--", name]))?;
        if !output.stderr.contains("No matching distribution") {
            super::ensure_success(&output)?;
        }
        let line = output.stdout.lines().find_map(|it| it.strip_prefix("Available versions: "));
        let names = line.unwrap_or_default().split(", ");
        let mut versions =
            Vec::from_iter(names.filter_map(|it| Some((Version::parse(it)?, it.to_owned()))));
        versions.sort();
        Ok(versions)
    }
}

/// The arguments of the function `pip.uninstall`, in Salt's order, and then the state's own.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Uninstall {
    pub pkgs: Requirements,
    pub requirements: CommaList,
    pub bin_env: Option<PathBuf>,
    pub log: Option<String>,
    pub proxy: CommaList,
    pub timeout: Option<u32>,
    pub user: Option<String>,
    pub cwd: Option<PathBuf>,
    pub saltenv: Option<String>,
    /// It only decides how Salt logs the output.
    pub use_vt: bool,
    pub extra_args: OneOrMany<Value>,
    pub name: Option<String>,
    pub runas: Option<String>,
}

impl Uninstall {
    pub fn pip<'a>(&'a self, ctx: &'a dyn Exec) -> Result<Pip<'a>> {
        let user = self.user.as_deref().or(self.runas.as_deref());
        Pip::new(ctx, self.bin_env.as_deref(), user, self.cwd.as_deref())
    }

    /// Removes `packages` and `requirements`. A failure of pip is not an error.
    pub fn run(
        &self,
        pip: &Pip<'_>,
        packages: &[Requirement],
        fetch: Fetch<'_>,
    ) -> Result<CommandOutput> {
        let (files, _copies) = pip.requirement_files(&self.requirements, fetch)?;
        let names = packages.iter().map(|it| {
            it.name.as_deref().with_context(|| format!("{} is not a package's name", it.redacted()))
        });
        let command = with_urls(pip.command("uninstall").arg("--yes"), "proxy", &self.proxy.0)
            .args(self.log.iter().map(|it| format!("--log={it}")))
            .args(self.timeout.map(|it| format!("--timeout={it}")))
            .args(files)
            .args(extra_words(&self.extra_args)?);
        pip.run(command.arg("--").args(names.collect::<Result<Vec<_>>>()?))
    }
}

impl Pip<'_> {
    /// The options that name these requirements files, and the copies that some of them refer to.
    fn requirement_files(
        &self,
        addresses: &CommaList,
        fetch: Fetch<'_>,
    ) -> Result<(Vec<String>, Vec<NamedTempFile>)> {
        let (mut options, mut copies) = (Vec::new(), Vec::new());
        for address in &addresses.0 {
            if address.starts_with("salt://") || may_have_password(address) {
                let copy = self.private_file(&|path| fetch(address, path))?;
                options.push(format!("--requirement={}", copy.path().display()));
                copies.push(copy);
            } else {
                options.push(format!("--requirement={address}"));
            }
        }
        Ok((options, copies))
    }

    /// A temporary file that only pip's user can read.
    fn private_file(&self, fill: &dyn Fn(&Path) -> Result<()>) -> Result<NamedTempFile> {
        let file = temporary_file(&std::env::temp_dir(), ".txt")?;
        fill(file.path())?;
        if let Some(name) = self.user {
            fchown(file.as_file(), Some(user(name)?.uid.as_raw()), None)
                .with_context(|| format!("cannot give a requirements file to {name}"))?;
        }
        Ok(file)
    }
}

/// Whether `text` has a URL with credentials or a query.
fn may_have_password(text: &str) -> bool {
    let text = text.split('#').next().unwrap_or_default();
    without_credentials(text) != text
}

fn with_urls(command: SystemCommand, option: &str, urls: &[String]) -> SystemCommand {
    match urls.iter().any(|url| url.contains(['@', '?'])) {
        true => command
            .env(&format!("PIP_{}", option.to_uppercase().replace('-', "_")), &urls.join(" ")),
        false => command
            .args(urls.iter().filter(|url| !url.is_empty()).map(|url| format!("--{option}={url}"))),
    }
}

/// Each of `extra_args` is a word, or maps an option to its value.
fn extra_words(extra_args: &OneOrMany<Value>) -> Result<Vec<String>> {
    let mut words = Vec::new();
    for argument in &extra_args.0 {
        match argument {
            Value::Object(map) if !map.values().any(|it| it.is_array() || it.is_object()) => {
                words.extend(
                    map.iter()
                        .flat_map(|(option, value)| [option.to_string(), python::text(value)]),
                );
            }
            Value::Object(_) | Value::Array(_) => {
                bail!("each of `extra_args` must be a word, or an option with its value")
            }
            Value::Null => {}
            word => words.push(python::text(word)),
        }
    }
    Ok(words)
}
