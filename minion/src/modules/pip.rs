//! `pip.*` and `virtualenv.*`

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use brine_runtime::config::OneOrMany;
use brine_runtime::function::{Function, Return};
use brine_system::Exec;
use brine_system::argument_types::{CommaList, Unsupported};
use brine_system::command::{CommandOutput, SystemCommand};
use brine_system::filesystem::AbsolutePath;
use brine_system::pip::{Install, Pip, Uninstall, Virtualenv, normalize};
use brine_wire::value::json;
use serde::Deserialize;

use crate::exec::{CallContext, functions};

functions! {
    impl InstallFunction, UninstallFunction;

    /// Returns the installed packages whose names begin with `prefix`, with their versions.
    "pip.list"(
        ctx,
        prefix: Option<String>,
        bin_env: Option<PathBuf>,
        user: Option<String>,
        cwd: Option<PathBuf>,
        #[serde(default)] env_vars: BTreeMap<String, String>,
    ) {
        let mut packages = pip(ctx, &bin_env, &user, &cwd)?.with_environment(env_vars).list()?;
        let prefix = normalize(&prefix.unwrap_or_default());
        packages.retain(|name, _| name.starts_with(&prefix));
        Ok(packages)
    }

    /// Returns the installed packages as the lines of a requirements file.
    "pip.freeze"(
        ctx,
        bin_env: Option<PathBuf>,
        user: Option<String>,
        cwd: Option<PathBuf>,
        #[serde(default, rename = "use_vt")] _use_vt: bool,
        #[serde(default)] env_vars: BTreeMap<String, String>,
    ) {
        pip(ctx, &bin_env, &user, &cwd)?.with_environment(env_vars).freeze()
    }

    /// Returns pip's version.
    "pip.version"(ctx, bin_env: Option<PathBuf>, cwd: Option<PathBuf>, user: Option<String>) {
        pip(ctx, &bin_env, &user, &cwd)?.version()
    }

    /// Returns whether a package is installed.
    "pip.is_installed"(ctx, pkgname: String, bin_env: Option<PathBuf>, user: Option<String>, cwd: Option<PathBuf>) {
        Ok(pip(ctx, &bin_env, &user, &cwd)?.list()?.contains_key(&normalize(&pkgname)))
    }

    /// Returns the outdated packages, with their latest versions.
    "pip.list_upgrades"(ctx, bin_env: Option<PathBuf>, user: Option<String>, cwd: Option<PathBuf>) {
        pip(ctx, &bin_env, &user, &cwd)?.upgrades()
    }

    /// Returns whether a package is outdated.
    "pip.upgrade_available"(ctx, pkg: String, bin_env: Option<PathBuf>, user: Option<String>, cwd: Option<PathBuf>) {
        Ok(pip(ctx, &bin_env, &user, &cwd)?.upgrades()?.keys().any(|it| normalize(it) == normalize(&pkg)))
    }

    /// Upgrades every outdated package.
    "pip.upgrade"(
        ctx,
        bin_env: Option<PathBuf>,
        user: Option<String>,
        cwd: Option<PathBuf>,
        #[serde(default, rename = "use_vt")] _use_vt: bool,
    ) -> Return {
        let pip = pip(ctx, &bin_env, &user, &cwd)?;
        let (changes, errors) = pip.upgrade(pip.upgrades()?.into_keys())?;
        let value = json!({"changes": changes, "result": errors.is_empty(), "comment": errors.join("\n")});
        Ok(Return { value, retcode: i32::from(!errors.is_empty()) })
    }

    /// Returns the versions that the index has of a package, oldest first. It needs pip 21.2.
    "pip.list_all_versions"(
        ctx,
        pkg: String,
        bin_env: Option<PathBuf>,
        #[serde(default)] include_alpha: bool,
        #[serde(default)] include_beta: bool,
        #[serde(default)] include_rc: bool,
        user: Option<String>,
        cwd: Option<PathBuf>,
        index_url: Option<String>,
        #[serde(default)] extra_index_url: OneOrMany<String>,
    ) {
        let pre_releases = include_alpha || include_beta || include_rc;
        let index = Install { bin_env, user, cwd, index_url, extra_index_url, pre_releases, ..Install::default() };
        let versions = index.available_versions(&index.pip(ctx)?, &pkg)?.into_iter();
        let wanted = versions.filter(|(it, _)| it.is_among(include_alpha, include_beta, include_rc));
        Ok(Some(Vec::from_iter(wanted.map(|(_, text)| text))).filter(|it| !it.is_empty()))
    }

    /// Creates a virtual environment, and returns the program's status and output.
    "virtualenv.create"(
        ctx,
        path: AbsolutePath,
        venv_bin: Option<String>,
        #[serde(default)] system_site_packages: bool,
        #[serde(default, rename = "distribute")] _distribute: Unsupported,
        #[serde(default)] clear: bool,
        python: Option<String>,
        #[serde(default)] extra_search_dir: CommaList,
        never_download: Option<bool>,
        prompt: Option<String>,
        #[serde(default, rename = "pip")] _pip: bool,
        symlinks: Option<bool>,
        upgrade: Option<bool>,
        user: Option<String>,
        #[serde(default, rename = "use_vt")] _use_vt: bool,
        #[serde(rename = "saltenv")] _saltenv: Option<String>,
        #[serde(default)] env: OneOrMany<BTreeMap<String, String>>,
    ) -> Return {
        let configured = ctx.call_with("config.get", ["venv_bin".into()], [])?.value;
        let virtualenv = Virtualenv {
            venv_bin: venv_bin.as_deref().or(configured.as_str()),
            python: python.as_deref(),
            system_site_packages,
            clear,
            extra_search_dirs: &extra_search_dir.0,
            never_download,
            prompt: prompt.as_deref(),
            symlinks: symlinks == Some(true),
            upgrade: upgrade == Some(true),
            user: user.as_deref(),
            environment: env.0.into_iter().flatten().collect(),
        };
        virtualenv.create(ctx, &path).map(report)
    }

    /// Returns the directory of a virtual environment's packages.
    "virtualenv.get_site_packages"(ctx, venv: AbsolutePath) {
        let python = SystemCommand::new(&venv.join("bin/python").to_string_lossy());
        ctx.output(python.cwd("/").args(["-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]))
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct InstallFunction(Box<Install>);

impl Function<CallContext, Return> for InstallFunction {
    const NAME: &str = "pip.install";
    const HELP: &str = "Installs Python packages, and returns pip's status and output. `bin_env` is \
        a virtualenv, a Python or a pip, and defaults to python3.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let Self(install) = self;
        ctx.blocking(move |ctx| {
            install.check()?;
            if install.pkgs.0.is_empty()
                && install.requirements.0.is_empty()
                && install.editable.0.is_empty()
            {
                return Ok(Return::ok(json!({"retcode": 0, "stdout": "No packages to install."})));
            }
            let fetch = |url: &str, file: &Path| ctx.download(url, install.saltenv.clone(), file);
            install.run(&install.pip(ctx)?, &install.pkgs.0, &fetch).map(report)
        })
        .await
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct UninstallFunction(Uninstall);

impl Function<CallContext, Return> for UninstallFunction {
    const NAME: &str = "pip.uninstall";
    const HELP: &str = "Removes Python packages, and returns pip's status and output.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let Self(uninstall) = self;
        ctx.blocking(move |ctx| {
            let fetch = |url: &str, file: &Path| ctx.download(url, uninstall.saltenv.clone(), file);
            uninstall.run(&uninstall.pip(ctx)?, &uninstall.pkgs.0, &fetch).map(report)
        })
        .await
    }
}

fn pip<'a>(
    ctx: &'a dyn Exec,
    bin_env: &Option<PathBuf>,
    user: &'a Option<String>,
    cwd: &'a Option<PathBuf>,
) -> Result<Pip<'a>> {
    Pip::new(ctx, bin_env.as_deref(), user.as_deref(), cwd.as_deref())
}

fn report(output: CommandOutput) -> Return {
    Return { value: output.report(), retcode: output.function_retcode }
}
