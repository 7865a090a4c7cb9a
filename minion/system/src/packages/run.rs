//! Runs the commands of a package manager that need its locks.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use brine_runtime::url::without_credentials;
use nix::unistd::Uid;

use super::Options;
use crate::Exec;
use crate::command::{CommandOutput, SystemCommand};
use crate::services::systemd_is_booted;

/// How long to wait for another program, such as the daily upgrade, to release the locks.
const LOCK_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// The errors that apt, dpkg, zypper and dnf 5 print when another program holds a lock. yum and
/// older versions of dnf wait by themselves.
const LOCK_ERRORS: [&str; 4] = [
    "Could not get lock",
    "locked by another process",
    "System management is locked",
    "Failed to obtain rpm transaction lock",
];

/// Begins a command whose further arguments are a program and its own. Killing dpkg or rpm leaves
/// packages broken, so the program gets its own session and cgroup, and outlives a stopped job or a
/// minion that a package restarts.
pub(super) fn detached(options: &Options) -> SystemCommand {
    let command = match systemd_is_booted() && Uid::effective().is_root() {
        true => SystemCommand::new("systemd-run").args(["--scope", "--quiet", "--", "setsid"]),
        false => SystemCommand::new("setsid"),
    };
    let variables = options.env.0.iter().flatten();
    let command = variables.fold(command, |command, (name, value)| command.env(name, value));
    with_script(command.arg("--wait"), "BRINE_DETACHED", include_str!("detached.sh"))
}

/// Appends a shell that runs `script` on the arguments that follow. The script is passed in
/// `variable`, because systemd-run may expand a `$` in an argument.
pub(super) fn with_script(command: SystemCommand, variable: &str, script: &str) -> SystemCommand {
    command.env(variable, script).args([
        "sh",
        "-c",
        &format!("eval \"`printenv {variable}`\""),
        "sh",
    ])
}

/// Runs the command that `command` builds, and retries while another program holds a lock. `name`
/// identifies it in errors, and `accepted` are the exit statuses besides 0 that are no failure.
pub(super) fn run_retrying_on_lock(
    ctx: &dyn Exec,
    name: &str,
    accepted: &[i32],
    command: &dyn Fn() -> Result<SystemCommand>,
) -> Result<CommandOutput> {
    let started = Instant::now();
    loop {
        let output = ctx.run(command()?)?;
        if output.succeeded() || accepted.contains(&output.function_retcode) {
            return Ok(output);
        }
        // zypper's XML output includes its errors.
        let is_locked = |it: &&str| output.stderr.contains(it) || is_xml_with(&output.stdout, it);
        if !LOCK_ERRORS.iter().any(is_locked) || started.elapsed() > LOCK_TIMEOUT {
            // Unmet dependencies and the output of package scripts go to stdout, so include its
            // last lines.
            let lines = Vec::from_iter(output.stdout.lines());
            let end = lines[lines.len().saturating_sub(15)..].join("\n");
            bail!("{name} failed:\n{}", without_credentials(&format!("{end}\n{}", output.stderr)));
        }
        ctx.sleep(Duration::from_secs(1))?;
    }
}

fn is_xml_with(output: &str, text: &str) -> bool {
    output.starts_with("<?xml") && output.contains(text)
}
