//! Builds and checks an invocation from a state's arguments.

use std::path::Path;

use anyhow::{Result, ensure};
use brine_runtime::arguments::bind_named;
use brine_wire::value::Map;

use super::{Invocation, user};

impl Invocation {
    /// `options` are keyword arguments of `cmd.run_all`.
    pub fn with_options(cmd: &str, options: &Map) -> Result<Self> {
        let mut all = options.clone();
        all.insert("cmd", cmd.into());
        Ok(bind_named("the command", &all)?)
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
        Ok(Self { cmd, words: Some(words), ..self })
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
            cwd.is_none_or(|cwd| cwd.is_absolute() || cwd.as_os_str().is_empty()),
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
