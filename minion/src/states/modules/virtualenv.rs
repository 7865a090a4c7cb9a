//! The `virtualenv.managed` state.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use brine_runtime::config::OneOrMany;
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::Exec;
use brine_system::argument_types::{CommaList, Unsupported};
use brine_system::command::SystemCommand;
use brine_system::filesystem::AbsolutePath;
use brine_system::pip::{Install, Requirements, Virtualenv, ensure_success};
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use super::{pip, pkg};
use crate::exec::BlockingContext;
use crate::states::table::{Context, states};

states!(Managed, Manage);

#[derive(Deserialize)]
struct Managed {
    name: AbsolutePath,
    venv_bin: Option<String>,
    #[serde(default)]
    requirements: CommaList,
    #[serde(default)]
    system_site_packages: bool,
    /// The virtualenv program has had no such option since version 1.10, and Salt leaves it out.
    #[serde(default, rename = "distribute")]
    _distribute: bool,
    #[serde(default, rename = "use_wheel")]
    _use_wheel: Unsupported,
    #[serde(default)]
    clear: bool,
    python: Option<String>,
    #[serde(default)]
    extra_search_dir: CommaList,
    never_download: Option<bool>,
    prompt: Option<String>,
    user: Option<String>,
    cwd: Option<PathBuf>,
    index_url: Option<String>,
    #[serde(default)]
    extra_index_url: OneOrMany<String>,
    #[serde(default)]
    pre_releases: bool,
    #[serde(default)]
    no_deps: bool,
    #[serde(default, rename = "pip_download")]
    _pip_download: Unsupported,
    pip_download_cache: Option<String>,
    pip_exists_action: Option<String>,
    #[serde(default)]
    pip_ignore_installed: bool,
    #[serde(default)]
    proxy: CommaList,
    /// It only decides how Salt logs the output.
    #[serde(default, rename = "use_vt")]
    _use_vt: bool,
    #[serde(default)]
    env_vars: BTreeMap<String, String>,
    #[serde(default, rename = "no_use_wheel")]
    _no_use_wheel: Unsupported,
    #[serde(default)]
    pip_upgrade: bool,
    #[serde(default)]
    pip_pkgs: Requirements,
    #[serde(default)]
    pip_no_cache_dir: bool,
    pip_cache_dir: Option<String>,
    #[serde(default, rename = "process_dependency_links")]
    _process_dependency_links: Unsupported,
    #[serde(default)]
    no_binary: CommaList,
    // Salt passes the rest on, to `pip.install` and `cmd.run_all`.
    #[serde(default)]
    find_links: CommaList,
    #[serde(default)]
    no_index: bool,
    #[serde(default)]
    trusted_host: CommaList,
    cert: Option<String>,
    timeout: Option<u32>,
    log: Option<String>,
    #[serde(default)]
    editable: CommaList,
    #[serde(default)]
    force_reinstall: bool,
    #[serde(default)]
    extra_args: OneOrMany<Value>,
    #[serde(default)]
    env: OneOrMany<BTreeMap<String, String>>,
    runas: Option<String>,
}

impl State<BlockingContext> for Managed {
    const NAME: &str = "virtualenv.managed";
    const HELP: &str =
        "Creates a Python virtual environment, and installs `pip_pkgs` and `requirements` in it.";
    const EXTRA: ExtraArguments = pip::COMMAND_ARGUMENTS;

    fn check(&self) -> Result<()> {
        self.install().check()
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (name, install) = (&self.name, self.install());
        let exists = name.join("bin/python").exists();
        let action = if exists { "cleared" } else { "created" };
        if context.test && (!exists || self.clear) {
            return Ok(Outcome::would_change(format!("Virtualenv {name} would be {action}"), ()));
        }
        let mut changes = Map::new();
        if exists && !self.clear {
            if context.test && !install.pkgs.0.is_empty() && !has_packages(&install, context)? {
                return Ok(Outcome::would_change(
                    format!("Packages would be installed in {name}"),
                    (),
                ));
            }
            let result = if context.test {
                Ok(())
            } else {
                install_packages(&install, context, &mut changes)
            };
            return Ok(Outcome::from_result(result, format!("Virtualenv {name} exists"), changes));
        }
        let result = self
            .create(&install, exists, context, &mut changes)
            .and_then(|()| install_packages(&install, context, &mut changes));
        Ok(Outcome::from_result(result, format!("Virtualenv {name} was {action}"), changes))
    }
}

impl Managed {
    fn install(&self) -> Install {
        Install {
            pkgs: self.pip_pkgs.clone(),
            requirements: self.requirements.clone(),
            bin_env: Some(self.name.to_path_buf()),
            log: self.log.clone(),
            proxy: self.proxy.clone(),
            timeout: self.timeout,
            editable: self.editable.clone(),
            find_links: self.find_links.clone(),
            index_url: self.index_url.clone(),
            extra_index_url: self.extra_index_url.clone(),
            no_index: self.no_index,
            download_cache: self.pip_download_cache.clone(),
            upgrade: self.pip_upgrade,
            force_reinstall: self.force_reinstall,
            ignore_installed: self.pip_ignore_installed,
            exists_action: self.pip_exists_action.clone(),
            no_deps: self.no_deps,
            user: self.user.clone().or(self.runas.clone()),
            cwd: self.cwd.clone(),
            pre_releases: self.pre_releases,
            cert: self.cert.clone(),
            env_vars: self.env_vars.clone(),
            trusted_host: self.trusted_host.clone(),
            no_cache_dir: self.pip_no_cache_dir,
            extra_args: self.extra_args.clone(),
            cache_dir: self.pip_cache_dir.clone(),
            no_binary: self.no_binary.clone(),
            env: self.env.clone(),
            ..Install::default()
        }
    }

    fn create(
        &self,
        install: &Install,
        exists: bool,
        context: &Context<'_>,
        changes: &mut Map,
    ) -> Result<()> {
        let (host, user) = (context.host, install.user.as_deref());
        let version = || {
            let python = SystemCommand::new(&self.name.join("bin/python").to_string_lossy());
            // Python 2 prints its version on standard error.
            host.run(python.arg("-V").runas(user)).map(|output| output.stdout + &output.stderr)
        };
        // An environment may be cleared because its pip no longer works.
        let frozen = || install.pip(host).and_then(|pip| pip.freeze()).unwrap_or_default();
        let old = exists.then(|| (frozen(), version().unwrap_or_default()));
        let configured = host.call_with("config.get", ["venv_bin".into()], [])?.value;
        let virtualenv = Virtualenv {
            venv_bin: self.venv_bin.as_deref().or(configured.as_str()),
            python: self.python.as_deref(),
            system_site_packages: self.system_site_packages,
            clear: self.clear,
            extra_search_dirs: &self.extra_search_dir.0,
            never_download: self.never_download,
            prompt: self.prompt.as_deref(),
            user,
            environment: self.env.0.iter().flat_map(BTreeMap::clone).collect(),
            ..Virtualenv::default()
        };
        let output = virtualenv.create(host, &self.name)?;
        if let Some((packages, version)) = old {
            changes.extend([("cleared_packages", packages.into()), ("old", version.into())]);
        }
        ensure!(
            output.succeeded(),
            "cannot create the virtualenv: {}\n{}",
            output.stdout,
            output.stderr
        );
        changes.insert("new", version()?.into());
        Ok(())
    }
}

/// Whether every one of `pip_pkgs` is installed. One that has no name might be.
fn has_packages(install: &Install, context: &Context<'_>) -> Result<bool> {
    let pip = install.pip(context.host)?;
    let are_in =
        |packages| install.pkgs.0.iter().all(|it| it.name.is_none() || it.is_met_by(&packages));
    Ok(are_in(pip.quick_list()) || are_in(pip.list()?))
}

fn install_packages(install: &Install, context: &Context<'_>, changes: &mut Map) -> Result<()> {
    let (pip, packages) = (install.pip(context.host)?, &install.pkgs.0);
    let only_pip_knows = !install.requirements.0.is_empty()
        || !install.editable.0.is_empty()
        || !packages.is_empty() && (install.upgrade || install.force_reinstall || install.ignore_installed)
        // Extras, as in `name[extra]`, do not show in the list of packages.
        || packages.iter().any(|it| it.name.is_none() || it.redacted().contains(['[', '@', '/']));
    if !only_pip_knows && has_packages(install, context)? {
        return Ok(());
    }
    let before = pip.freeze()?;
    let output = install.run(&pip, packages, &|url, file| pkg::fetch(context, url, file))?;
    let after = pip.freeze()?;
    let only_in = |one: &[String], other: &[String]| {
        let lines = Vec::from_iter(one.iter().filter(|line| !other.contains(line)).cloned());
        if lines.is_empty() { Value::from("") } else { lines.into() }
    };
    if before != after {
        changes.insert(
            "packages",
            json!({"new": only_in(&after, &before), "old": only_in(&before, &after)}),
        );
    }
    ensure_success(&output)
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Manage(Managed);

impl State<BlockingContext> for Manage {
    const NAME: &str = "virtualenv.manage";
    const HELP: &str = "Another name for virtualenv.managed.";
    const EXTRA: ExtraArguments = Managed::EXTRA;

    fn check(&self) -> Result<()> {
        self.0.check()
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        self.0.apply(context)
    }
}
