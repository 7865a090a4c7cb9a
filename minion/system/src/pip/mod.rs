//! Runs pip, and creates the virtual environments that it installs into.

mod install;
mod requirement;
mod site_packages;
mod version;
mod virtualenv;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use brine_runtime::process::{is_program, which};
use brine_runtime::url::without_credentials;
use brine_wire::value::{Map, Value, json, text};

use crate::Exec;
use crate::command::{CommandOutput, SystemCommand};

pub use install::{Install, Uninstall};
pub use requirement::{Requirement, Requirements, normalize};
pub use site_packages::packages_in;
pub use version::Version;
pub use virtualenv::Virtualenv;

/// Maps normalized names to versions.
pub type Packages = BTreeMap<String, String>;

/// The pip of one Python environment, run as one user.
pub struct Pip<'a> {
    ctx: &'a dyn Exec,
    /// Python, or pip itself.
    program: PathBuf,
    user: Option<&'a str>,
    cwd: Option<&'a Path>,
    environment: Vec<(String, String)>,
}

impl<'a> Pip<'a> {
    /// `bin_env` is a virtual environment, a Python or a pip. The default is the host's Python.
    pub fn new(
        ctx: &'a dyn Exec,
        bin_env: Option<&Path>,
        user: Option<&'a str>,
        cwd: Option<&'a Path>,
    ) -> Result<Self> {
        let program = match bin_env.filter(|path| !path.as_os_str().is_empty()) {
            None => which("python3".as_ref()).context("python3 is not installed")?,
            Some(directory) if directory.is_absolute() && directory.is_dir() => {
                let pythons = ["python", "bin/python", "bin/python3"].map(|it| directory.join(it));
                let python = pythons.into_iter().find(|path| is_program(path));
                python.with_context(|| format!("{} has no Python", directory.display()))?
            }
            Some(program) => which(program).with_context(|| {
                format!("{} is not a virtualenv or a program", program.display())
            })?,
        };
        let environment = [("PIP_DISABLE_PIP_VERSION_CHECK", "1"), ("PIP_NO_INPUT", "1")];
        let mut environment =
            Vec::from(environment.map(|(name, value)| (name.into(), value.into())));
        let directory = bin_env.filter(|path| path.is_dir());
        environment.extend(directory.map(|it| ("VIRTUAL_ENV".into(), it.to_string_lossy().into())));
        Ok(Self { ctx, program, user: user.filter(|name| !name.is_empty()), cwd, environment })
    }

    pub fn with_environment(
        mut self,
        variables: impl IntoIterator<Item = (String, String)>,
    ) -> Self {
        self.environment.extend(variables);
        self
    }

    fn command(&self, subcommand: &str) -> SystemCommand {
        let name = self.program.file_name().unwrap_or_default().to_string_lossy();
        let is_python = name.contains("python") || name.starts_with("pypy");
        let mut command = SystemCommand::new(&self.program.to_string_lossy()).runas(self.user);
        for (name, value) in &self.environment {
            command = command.env(name, value);
        }
        // `python -m` imports from the working directory, which would otherwise be a home.
        let command = command.cwd(self.cwd.unwrap_or("/".as_ref()));
        command.args(["-m", "pip"].into_iter().filter(|_| is_python)).arg(subcommand)
    }

    /// Runs pip. Its output has no credentials.
    fn run(&self, command: SystemCommand) -> Result<CommandOutput> {
        let output = self.ctx.run(command)?;
        let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| without_credentials(it));
        Ok(CommandOutput { stdout, stderr, ..output })
    }

    fn output(&self, command: SystemCommand) -> Result<String> {
        let output = self.run(command)?;
        ensure_success(&output).map(|()| output.stdout)
    }

    pub fn version(&self) -> Result<String> {
        let output = self.output(self.command("--version"))?;
        output.split(' ').nth(1).map(Into::into).context("pip names no version")
    }

    fn table(&self, options: &[&str]) -> Result<Vec<Value>> {
        let output =
            self.output(self.command("list").arg("--format=json").args(options.iter().copied()))?;
        let table = output.lines().find_map(|line| text::parse(line).ok()?.as_array().cloned());
        table.context("the output of `pip list` is not JSON")
    }

    pub fn list(&self) -> Result<Packages> {
        let table = self.table(&[])?;
        Ok(table
            .iter()
            .map(|row| (normalize(field(row, "name")), field(row, "version").into()))
            .collect())
    }

    /// Unlike [`list`](Self::list), this has the commit of a package that is from version control.
    pub fn freeze(&self) -> Result<Vec<String>> {
        Ok(self.output(self.command("freeze").arg("--all"))?.lines().map(Into::into).collect())
    }

    /// Maps each outdated package to its latest version and that version's kind of file.
    pub fn upgrades(&self) -> Result<BTreeMap<String, String>> {
        let latest = |row: &Value| {
            format!("{} [{}]", field(row, "latest_version"), field(row, "latest_filetype"))
        };
        Ok(self
            .table(&["--outdated"])?
            .iter()
            .map(|row| (field(row, "name").into(), latest(row)))
            .collect())
    }

    /// Upgrades these packages one by one, so that a failure does not hold back the others. Returns
    /// the old and new versions, and the errors.
    pub fn upgrade(&self, names: impl IntoIterator<Item = String>) -> Result<(Map, Vec<String>)> {
        let (old, mut errors) = (self.list()?, Vec::new());
        for name in names {
            let output = self.run(self.command("install").args(["--upgrade", "--", &name]))?;
            errors.extend(ensure_success(&output).err().map(|error| error.to_string()));
        }
        let new = self.list()?;
        let changed = old.keys().chain(new.keys()).filter(|name| old.get(*name) != new.get(*name));
        let version =
            |packages: &Packages, name: &String| packages.get(name).cloned().unwrap_or_default();
        let changes = changed
            .map(|it| (it.clone(), json!({"old": version(&old, it), "new": version(&new, it)})));
        Ok((changes.collect(), errors))
    }
}

fn field<'a>(row: &'a Value, name: &str) -> &'a str {
    row[name].as_str().unwrap_or_default()
}

/// Turns a failure of pip into an error that has its output.
pub fn ensure_success(output: &CommandOutput) -> Result<()> {
    let CommandOutput { function_retcode, stdout, stderr, .. } = output;
    ensure!(
        output.succeeded(),
        "pip failed with status {function_retcode}: {}",
        [&**stdout, stderr].join("\n").trim()
    );
    Ok(())
}
