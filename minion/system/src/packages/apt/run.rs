//! Runs the apt and dpkg commands that need their locks.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use brine_runtime::url::without_credentials;
use nix::unistd::Uid;

use crate::Exec;
use crate::command::SystemCommand;
use crate::services::systemd_is_booted;

/// How long to wait for another program, such as the daily upgrade, to release the locks.
const LOCK_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// The errors that apt and dpkg print when another program holds a lock.
const LOCK_ERRORS: [&str; 2] = ["Could not get lock", "locked by another process"];

const NONINTERACTIVE_ENV: [(&str, &str); 4] = [
    ("DEBIAN_FRONTEND", "noninteractive"),
    ("APT_LISTBUGS_FRONTEND", "none"),
    ("APT_LISTCHANGES_FRONTEND", "none"),
    ("UCF_FORCE_CONFFOLD", "1"),
];

/// Stops apt from treating an unknown name that contains `.` or `+` as a regular expression.
pub(super) const NO_REGEXES: &str = "-oAPT::Cmd::Pattern-Only=true";

/// A shell hook that holds each package matching a line of `$BRINE_HOLDS`.
const HOLD_HOOK: &str = "dpkg-query -Wf '${Package}:${Architecture}\\n\
    ${Package}:${Architecture} ${db:Status-Status} ${Version}\\n' \
    | grep -Fx -e \"$BRINE_HOLDS\" | sed 's/ .*//; s/$/ hold/' | dpkg --set-selections";

pub(super) struct Output {
    pub(super) stdout: String,
    pub(super) stderr: String,
}

/// Builds an `apt-get` command. Killing dpkg leaves packages broken, so apt gets its own session
/// and cgroup, and outlives a stopped job or a minion that a package restarts.
///
/// dpkg releases the hold on a package that it installs, so apt sets `holds` afterwards, while it
/// still has the lock. Each is `NAME:ARCH`, or `NAME:ARCH installed VERSION` to hold a package only
/// if it has reached that state.
pub(super) fn apt_get(args: &[String], holds: &[String]) -> SystemCommand {
    let mut command = match systemd_is_booted() && Uid::effective().is_root() {
        true => SystemCommand::new("systemd-run").args(["--scope", "--quiet", "--", "setsid"]),
        false => SystemCommand::new("setsid"),
    };
    command =
        NONINTERACTIVE_ENV.iter().fold(command, |command, (name, value)| command.env(name, value));
    // Pass the scripts in the environment, because systemd-run may expand a `$` in an argument.
    command = command.env("BRINE_DETACHED", include_str!("detached.sh"));
    command = command.args(["--wait", "sh", "-c", "eval \"`printenv BRINE_DETACHED`\"", "sh"]);
    command = command.args(["apt-get", "-q", "-y", NO_REGEXES]);
    command = command.env("BRINE_HOLDS", &holds.join("\n")).env("BRINE_HOLD_HOOK", HOLD_HOOK);
    if !holds.is_empty() {
        command = command.arg("-oDPkg::Post-Invoke::=printenv BRINE_HOLD_HOOK | sh");
    }
    command.args(args)
}

/// Runs the command that `command` builds, and retries while another program holds a lock. `name`
/// identifies it in errors.
pub(super) fn run_retrying_on_lock(
    ctx: &dyn Exec,
    name: &str,
    command: impl Fn() -> Result<SystemCommand>,
) -> Result<Output> {
    let started = Instant::now();
    loop {
        let output = ctx.run(command()?)?;
        if output.succeeded() {
            return Ok(Output { stdout: output.stdout, stderr: output.stderr });
        }
        if !LOCK_ERRORS.iter().any(|it| output.stderr.contains(it))
            || started.elapsed() > LOCK_TIMEOUT
        {
            // Unmet dependencies and the output of package scripts go to stdout, so include its
            // last lines.
            let lines = Vec::from_iter(output.stdout.lines());
            let end = lines[lines.len().saturating_sub(15)..].join("\n");
            bail!("{name} failed:\n{}", without_credentials(&format!("{end}\n{}", output.stderr)));
        }
        ctx.sleep(Duration::from_secs(1))?;
    }
}
