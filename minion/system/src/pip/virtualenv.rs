//! Creates a virtual environment, with the virtualenv program or with Python's venv module.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use brine_runtime::process::which;

use crate::Exec;
use crate::command::{CommandOutput, SystemCommand};
use crate::filesystem::{PathAt, SymlinkMode};

#[derive(Default)]
pub struct Virtualenv<'a> {
    /// virtualenv, pyvenv, a Python, or `venv`. The default is virtualenv if it is installed.
    pub venv_bin: Option<&'a str>,
    pub python: Option<&'a str>,
    pub system_site_packages: bool,
    pub clear: bool,
    pub extra_search_dirs: &'a [String],
    pub never_download: Option<bool>,
    pub prompt: Option<&'a str>,
    pub symlinks: bool,
    pub upgrade: bool,
    pub user: Option<&'a str>,
    pub environment: Vec<(String, String)>,
}

impl Virtualenv<'_> {
    /// A failure of the program is not an error. It leaves nothing that looks like an environment.
    pub fn create(&self, ctx: &dyn Exec, path: &Path) -> Result<CommandOutput> {
        let python = path.join("bin/python");
        // `--clear` would empty any directory.
        let is_environment =
            ["pyvenv.cfg", "bin/activate"].iter().any(|it| path.join(it).is_file());
        let new = [path, &python].into_iter().find(|path| path.symlink_metadata().is_err());
        let mut command = self.command()?.runas(self.user).cwd("/");
        for (name, value) in &self.environment {
            command = command.env(name, value);
        }
        let command = command
            .args((self.clear && is_environment).then_some("--clear"))
            .args(self.system_site_packages.then_some("--system-site-packages"))
            .args(self.prompt.map(|prompt| format!("--prompt={prompt}")))
            .arg(path.to_string_lossy());
        let output = ctx.run(command);
        if !output.as_ref().is_ok_and(CommandOutput::succeeded) {
            let leftover = new.unwrap_or(&python);
            if let Some(path_at) = PathAt::find(leftover, SymlinkMode::NoFollow)?
                .filter(|_| new.is_some() || self.clear && is_environment)
            {
                path_at.remove()?;
            }
        }
        output
    }

    fn command(&self) -> Result<SystemCommand> {
        let default = if which("virtualenv".as_ref()).is_some() { "virtualenv" } else { "venv" };
        let program = self.venv_bin.filter(|it| !it.is_empty()).unwrap_or(default);
        let python = self.python.map(str::trim).filter(|it| !it.is_empty());
        let python = python
            .map(|it| which(it.as_ref()).with_context(|| format!("{it} is not installed")))
            .transpose()?;
        let python = python.as_ref().map(|path| path.to_string_lossy());
        let name = program.rsplit('/').next().unwrap_or(program);
        let is_python = ["python", "pypy"]
            .contains(&name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.'));
        if !is_python && !name.contains("venv") {
            ensure!(
                !self.symlinks && !self.upgrade,
                "{program} does not support `symlinks` or `upgrade`"
            );
            return Ok(SystemCommand::new(program)
                .args(python.map(|python| format!("--python={python}")))
                .args(self.extra_search_dirs.iter().map(|it| format!("--extra-search-dir={it}")))
                .args(
                    self.never_download
                        .map(|never| if never { "--never-download" } else { "--download" }),
                ));
        }
        ensure!(self.extra_search_dirs.is_empty(), "{program} does not support `extra_search_dir`");
        ensure!(
            self.never_download != Some(false),
            "{program} never downloads, so `never_download` cannot be false"
        );
        ensure!(
            python.is_none() || program == "venv",
            "`python` cannot be used with the `venv_bin` {program}"
        );
        let command = match program {
            "venv" => {
                SystemCommand::new(python.as_deref().unwrap_or("python3")).args(["-m", "venv"])
            }
            _ if is_python => SystemCommand::new(program).args(["-m", "venv"]),
            _ => SystemCommand::new(program),
        };
        Ok(command
            .args(self.symlinks.then_some("--symlinks"))
            .args(self.upgrade.then_some("--upgrade")))
    }
}
