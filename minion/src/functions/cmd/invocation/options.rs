//! Commands and scripts whose options are the arguments of a state.

use std::path::Path;

use anyhow::{Result, ensure};
use brine_common::arguments::bind_named;
use brine_wire::value::Map;

use super::{Errors, Invocation, Ran, user};
use crate::functions::Work;
use crate::functions::cmd::logged;

impl Invocation {
    pub(in crate::functions::cmd) fn with_options(cmd: &str, options: &Map) -> Result<Self> {
        let mut all = options.clone();
        all.insert("cmd", cmd.into());
        Ok(bind_named("the command", &all)?)
    }

    pub(in crate::functions::cmd) fn of_script(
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
        Ok(Self { cmd, words: Some(words), ..self })
    }
}

impl Work {
    /// Runs a line in a shell. `options` are keywords of `cmd.run_all`. It is an error only if the
    /// shell cannot be started.
    pub(crate) fn shell(&self, line: &str, options: &Map) -> Result<Ran> {
        let invocation = logged(Invocation::with_options(line, options)?, &self.host);
        self.wait(invocation.run(true, Errors::Apart))
    }

    /// Refuses the options with which no command could run on any host.
    pub(crate) fn check_shell_options(options: &Map) -> Result<()> {
        let invocation = Invocation::with_options("", options)?;
        let (timeout, cwd) = (invocation.timeout()?, invocation.cwd.as_deref());
        invocation.successes().and(invocation.umask())?;
        ensure!(
            !invocation.bg || timeout.is_none() && invocation.stdin.is_none(),
            "`bg` cannot be used with `timeout` or `stdin`"
        );
        ensure!(
            cwd.is_none_or(|cwd| cwd.is_absolute() || cwd.as_os_str().is_empty()),
            "`cwd` must be an absolute path"
        );
        Ok(())
    }

    /// Whether the host has the directory, the shell and the user that the options name.
    pub(crate) fn meets_shell_options(&self, options: &Map) -> bool {
        Invocation::with_options("", options).is_ok_and(|it| {
            let runas = it.runas.as_deref().filter(|name| !name.is_empty());
            it.folder(None).is_ok() && it.shell().is_ok() && runas.is_none_or(|it| user(it).is_ok())
        })
    }
}
