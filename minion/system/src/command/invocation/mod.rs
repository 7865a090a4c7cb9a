//! The arguments common to all `cmd.*` functions, and how they are applied.

pub(super) mod chroot;
mod command_line;
mod options;
pub(super) mod output;
pub(super) mod remote;
pub(super) mod system_command;

use std::collections::BTreeMap;
use std::env;
use std::ffi::CString;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::config::{OneOrMany, Secret};
use brine_runtime::daemon::blocking;
use brine_runtime::process::{
    Capture, CaptureError, Child, Identity, Isolation, Limits, SYSTEM_PATH, Session, is_program,
};
use brine_runtime::{accounts, python};
use brine_wire::minion::jobs::RETURN_BYTES;
use brine_wire::value::Value;
use nix::sys::stat::Mode;
use nix::unistd::{Gid, Uid, User, getgrouplist};
use serde::Deserialize;

use super::{Environment, words};
use command_line::CommandLine;
use output::{CommandOutput, Encoding};
use remote::Exit;

pub const TOO_MUCH_OUTPUT: &str = "the command was stopped, since its output exceeded the limit of \
    64 MiB on a return; send the output to a file";

/// Locale variables that are set to `C`, so that output can be parsed whatever the host's language.
const LOCALE: &str = "LANGUAGE LC_ADDRESS LC_COLLATE LC_CTYPE LC_IDENTIFICATION LC_MEASUREMENT \
    LC_MESSAGES LC_MONETARY LC_NAME LC_NUMERIC LC_PAPER LC_TELEPHONE LC_TIME";

/// The fields up to `output_loglevel` are in the order of Salt's `cmd.run`.
#[derive(Default, Deserialize)]
pub struct Invocation {
    cmd: CommandLine,
    #[serde(skip)]
    dies_with_parent: bool,
    #[serde(skip)]
    inherited: Environment,
    cwd: Option<PathBuf>,
    stdin: Option<String>,
    runas: Option<String>,
    group: Option<String>,
    shell: Option<PathBuf>,
    python_shell: Option<bool>,
    env: Option<OneOrMany<BTreeMap<String, Value>>>,
    #[serde(default)]
    clean_env: bool,
    /// The language of `cmd` and `cwd`, until [`Invocation::rendered`] has rendered them.
    template: Option<Language>,
    rstrip: Option<bool>,
    umask: Option<String>,
    output_encoding: Option<Encoding>,
    output_loglevel: Option<LogLevel>,
    #[serde(default)]
    hide_output: bool,
    timeout: Option<f64>,
    reset_system_locale: Option<bool>,
    #[serde(default)]
    ignore_retcode: bool,
    /// The environment from which a template imports.
    saltenv: Option<String>,
    #[serde(default)]
    use_vt: bool,
    redirect_stderr: Option<bool>,
    #[serde(default)]
    bg: bool,
    /// Ignored: only Windows needs a password for `runas`.
    #[serde(rename = "password")]
    _password: Option<Secret>,
    #[serde(default)]
    raise_err: bool,
    prepend_path: Option<String>,
    #[serde(default)]
    stdin_raw_newlines: bool,
    success_retcodes: Option<OneOrMany<String>>,
    success_stdout: Option<OneOrMany<String>>,
    success_stderr: Option<OneOrMany<String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Language {
    Jinja,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum LogLevel {
    Quiet,
    #[serde(alias = "all", alias = "garbage")]
    Trace,
    #[default]
    Debug,
    Info,
    Warning,
    #[serde(alias = "critical")]
    Error,
}

/// Where standard error goes, unless `redirect_stderr` overrides it.
#[derive(PartialEq)]
pub enum Stderr {
    Merged,
    Separate,
}

impl Invocation {
    pub fn new(cmd: String) -> Self {
        Self { cmd: cmd.into(), ..Self::default() }
    }

    /// Turns logging off unless `output_loglevel` is set. For commands that may contain pillar
    /// data, which must not be logged.
    pub fn quiet_by_default(self) -> Self {
        Self { output_loglevel: self.output_loglevel.or(Some(LogLevel::Quiet)), ..self }
    }

    /// Runs the command. `shell` and `stderr_mode` are defaults that its arguments can override.
    pub async fn run(self, shell: bool, stderr_mode: Stderr) -> Result<CommandOutput> {
        let (timeout, success_codes) = (self.timeout()?, self.success_codes()?);
        // User and directory lookups can block on the network.
        let this = Arc::new(self);
        let invocation = this.clone();
        let prepare = move || invocation.prepare(shell);
        let (command, setup) = blocking(prepare).await?;
        if this.bg {
            ensure!(
                timeout.is_none() && this.stdin.is_none(),
                "`bg` cannot be used with `timeout` or `stdin`"
            );
            let pid = blocking(move || detach(command, setup)).await?;
            return Ok(CommandOutput { pid, ..CommandOutput::default() });
        }
        let merge = this.redirect_stderr.unwrap_or(stderr_mode == Stderr::Merged);
        let input = match &this.stdin {
            Some(text) if !this.stdin_raw_newlines => Some(text.replace("\\n", "\n")),
            other => other.clone(),
        };
        let capture = if this.use_vt { Capture::start_on_terminals } else { Capture::start };
        let start = move || capture(command, Isolation::Session(setup), input, merge);
        // The parent-death signal fires when the spawning thread exits, and pool threads exit when
        // idle.
        let child = if this.dies_with_parent { start() } else { blocking(start).await }?;
        let (pid, limits) =
            (child.pid(), Limits { timeout, max_bytes: RETURN_BYTES, ..Limits::default() });
        let output = match child.finish(&limits).await {
            Err(CaptureError::TooMuchOutput) => bail!(TOO_MUCH_OUTPUT),
            output => output?,
        };
        let status = output.status.and_then(|status| status.code().or(status.signal().map(|n| -n)));
        let exit = Exit { pid, status, output: [output.stdout, output.stderr] };
        let raises = this.raise_err;
        let output = blocking(move || this.build_output(exit, &success_codes)).await;
        ensure!(
            !raises || output.succeeded(),
            "the command failed with status {}: {}",
            output.function_retcode,
            if output.stderr.is_empty() { &output.stdout } else { &output.stderr }
        );
        Ok(output)
    }

    fn timeout(&self) -> Result<Option<Duration>> {
        let seconds = self.timeout.filter(|seconds| *seconds != 0.0);
        let timeout = seconds.map(Duration::try_from_secs_f64).transpose();
        timeout.ok().context("`timeout` must be a number of seconds, 0 or more")
    }

    fn success_codes(&self) -> Result<Vec<i32>> {
        let codes = list_items(&self.success_retcodes).into_iter().map(str::parse);
        codes.collect::<Result<_, _>>().ok().context("`success_retcodes` must be whole numbers")
    }

    fn prepare(&self, shell_by_default: bool) -> Result<(Command, Session)> {
        let user = self.runas.as_deref().filter(|name| !name.is_empty()).map(user).transpose()?;
        let mut command = if let Some(words) = &self.cmd.arguments {
            let mut command = Command::new(&self.cmd.text);
            command.args(words);
            command
        } else if self.python_shell.unwrap_or(shell_by_default) {
            let mut command = Command::new(self.shell()?);
            command.arg("-c").arg(&self.cmd.text);
            command
        } else {
            let words = words::split(&self.cmd.text)?;
            let (program, arguments) = words.split_first().context("the command is empty")?;
            let mut command = Command::new(program);
            command.args(arguments);
            command
        };
        command.current_dir(self.working_dir(user.as_ref())?);
        self.set_environment(&mut command, user.as_ref())?;
        Ok((
            command,
            Session {
                identity: self.identity(user)?,
                umask: self.umask()?,
                dies_with_parent: self.dies_with_parent,
            },
        ))
    }

    fn shell(&self) -> Result<PathBuf> {
        let Some(shell) = self.shell.clone() else {
            let env_shell = env::var_os("SHELL").map(PathBuf::from);
            // A system account's shell rejects every command.
            let is_shell = |path: &PathBuf| {
                is_program(path) && !path.ends_with("nologin") && !path.ends_with("false")
            };
            return Ok(env_shell.filter(is_shell).unwrap_or("/bin/sh".into()));
        };
        ensure!(is_program(&shell), "the shell {} is not the path of a program", shell.display());
        Ok(shell)
    }

    fn working_dir(&self, user: Option<&User>) -> Result<PathBuf> {
        let Some(cwd) = self.cwd.clone().filter(|cwd| !cwd.as_os_str().is_empty()) else {
            let home = user.map(|user| user.dir.clone()).or_else(env::home_dir);
            return Ok(home.filter(|home| home.join(".").is_dir()).unwrap_or("/".into()));
        };
        ensure!(
            cwd.is_absolute() && cwd.is_dir(),
            "`cwd` must be the absolute path of a directory, and {} is not",
            cwd.display()
        );
        Ok(cwd)
    }

    fn set_environment(&self, command: &mut Command, user: Option<&User>) -> Result<()> {
        if self.clean_env {
            command.env_clear();
        } else {
            self.inherited.apply(command);
        }
        // Otherwise systemd would treat the command's notifications as the minion's.
        command.env_remove("NOTIFY_SOCKET");
        if self.reset_system_locale.unwrap_or(true) {
            command.envs(LOCALE.split(' ').map(|name| (name, "C")));
        }
        if let Some(User { name, dir, shell, .. }) = user {
            command.env("USER", name).env("LOGNAME", name).env("HOME", dir).env("SHELL", shell);
        }
        let mut path = self.inherited.get("PATH").filter(|_| !self.clean_env);
        for (name, value) in self.env.iter().flat_map(|OneOrMany(maps)| maps).flatten() {
            ensure!(!name.is_empty() && !name.contains('='), "`env` cannot have the name {name:?}");
            let value = if value.is_null() { String::new() } else { python::text(value) };
            command.env(name, &value);
            if name == "PATH" {
                path = Some(value.into());
            }
        }
        if let Some(first) = self.prepend_path.as_ref().filter(|first| !first.is_empty()) {
            let parts = [first.into(), path.unwrap_or(SYSTEM_PATH.into())];
            command.env("PATH", parts.join(":".as_ref()));
        }
        Ok(())
    }

    /// Returns `None` if the command runs with the minion's own user and group.
    fn identity(&self, user: Option<User>) -> Result<Option<Identity>> {
        let group = self.group.as_deref().filter(|name| !name.is_empty()).map(group).transpose()?;
        let own_uid = Uid::effective();
        let uid = user.as_ref().map_or(own_uid, |user| user.uid);
        let Some(gid) = group.or(user.as_ref().map(|user| user.gid)) else { return Ok(None) };
        if !own_uid.is_root() {
            ensure!(
                uid == own_uid && group.is_none_or(|gid| gid == Gid::effective()),
                "`runas` and `group` need a minion that runs as root, and this one has uid {own_uid}"
            );
            return Ok(None);
        }
        let groups = match user {
            Some(user) => getgrouplist(&CString::new(user.name)?, user.gid),
            None => nix::unistd::getgroups(),
        };
        Ok(Some(Identity { uid, gid, groups: groups.context("cannot list the user's groups")? }))
    }

    fn umask(&self) -> Result<Option<Mode>> {
        let Some(text) = &self.umask else { return Ok(None) };
        match u32::from_str_radix(text, 8) {
            Ok(bits @ ..=0o777) => Ok(Some(Mode::from_bits_truncate(bits))),
            _ => bail!("`umask` must be an octal number such as 022, and {text:?} is not"),
        }
    }
}

/// The items of a list, or of a single comma-separated string.
fn list_items(list: &Option<OneOrMany<String>>) -> Vec<&str> {
    match list.as_ref().map_or(&[][..], |OneOrMany(all)| all) {
        [one] => one.split(',').map(str::trim).filter(|part| !part.is_empty()).collect(),
        many => many.iter().map(String::as_str).collect(),
    }
}

pub(crate) fn user(name: &str) -> Result<User> {
    accounts::user(name)?.with_context(|| format!("there is no user {name:?}"))
}

fn group(name: &str) -> Result<Gid> {
    Ok(accounts::group(name)?.with_context(|| format!("there is no group {name:?}"))?.gid)
}

/// Runs a program without a shell and returns its stdout. A failure is ignored if there was output,
/// since `df` fails when a single mount does.
pub async fn output_of(cmd: String) -> Result<String> {
    let result = Invocation::new(cmd.clone()).run(false, Stderr::Separate).await?;
    ensure!(
        result.function_retcode == 0 || !result.stdout.is_empty(),
        "`{cmd}` failed: {}",
        result.stderr
    );
    Ok(result.stdout)
}

/// Spawns a background command and returns its pid.
fn detach(mut command: Command, session: Session) -> Result<u32> {
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    let program = command.get_program().to_owned();
    let child = Child::spawn(command, Isolation::Session(session));
    Ok(child.with_context(|| format!("cannot run {program:?}"))?.detach())
}
