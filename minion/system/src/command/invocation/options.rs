//! Builds, adjusts and checks an invocation before it runs.

use std::path::Path;

use anyhow::{Result, ensure};
use brine_runtime::arguments::bind_named;
use brine_wire::value::Map;

use super::{CommandLine, Invocation, user};
use crate::command::Environment;

impl Invocation {
    /// `options` are keyword arguments of `cmd.run_all`.
    pub fn with_options(cmd: &str, options: &Map) -> Result<Self> {
        let mut all = options.clone();
        all.insert("cmd", cmd.into());
        Ok(bind_named("the command", &all)?)
    }

    /// Sets the variables that the command inherits.
    pub fn inheriting(self, environment: &Environment) -> Self {
        Self { inherited: environment.clone(), ..self }
    }

    pub fn with_line(self, line: String) -> Self {
        Self { cmd: line.into(), ..self }
    }

    /// Replaces the command with a program and its arguments.
    pub fn with_program(self, program: String, arguments: Vec<String>) -> Self {
        Self { cmd: CommandLine::program(program, arguments), ..self }
    }

    pub fn in_background(self) -> Self {
        Self { bg: true, ..self }
    }

    pub fn is_template(&self) -> bool {
        self.template.is_some()
    }

    /// Renders the command and `cwd`, if they are templates. `render` gets each text and `saltenv`.
    /// The result may contain pillar data, so it is not logged by default.
    pub fn rendered(
        mut self,
        render: &dyn Fn(&str, Option<&str>) -> Result<String>,
    ) -> Result<Self> {
        if self.template.take().is_none() {
            return Ok(self);
        }
        let saltenv = self.saltenv.as_deref();
        let CommandLine { text, arguments } = &mut self.cmd;
        for word in [text].into_iter().chain(arguments.iter_mut().flatten()) {
            *word = render(word, saltenv)?;
        }
        if let Some(cwd) = &mut self.cwd {
            *cwd = render(&cwd.to_string_lossy(), saltenv)?.into();
        }
        Ok(self.quiet_by_default())
    }

    pub(crate) fn for_script(
        self,
        script: &Path,
        needs_shell: bool,
        mut words: Vec<String>,
    ) -> Result<Self> {
        let mut cmd = script.to_string_lossy().into_owned();
        if needs_shell {
            words.insert(0, cmd);
            cmd = self.shell()?.to_string_lossy().into_owned();
        }
        Ok(self.with_program(cmd, words))
    }

    /// Rejects options that would be invalid on any host.
    pub fn check_options(options: &Map) -> Result<()> {
        let invocation = Self::with_options("", options)?;
        let (timeout, cwd) = (invocation.timeout()?, invocation.cwd.as_deref());
        invocation.success_codes().and(invocation.umask())?;
        ensure!(
            !invocation.bg || timeout.is_none() && invocation.stdin.is_none(),
            "`bg` cannot be used with `timeout` or `stdin`"
        );
        ensure!(
            invocation.is_template()
                || cwd.is_none_or(|cwd| cwd.is_absolute() || cwd.as_os_str().is_empty()),
            "`cwd` must be an absolute path"
        );
        Ok(())
    }

    /// Whether the directory, shell and user named in `options` exist on this host.
    pub fn can_satisfy_options(options: &Map) -> bool {
        Self::with_options("", options).is_ok_and(|it| {
            let runas = it.runas.as_deref().filter(|name| !name.is_empty());
            it.working_dir(None).is_ok()
                && it.shell().is_ok()
                && runas.is_none_or(|it| user(it).is_ok())
        })
    }
}
