//! Runs the commands of apt and dpkg that need their locks.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use brine_common::url::without_credentials;
use nix::unistd::Uid;

use crate::functions::{Tool, Work};
use crate::system::services::systemd_is_booted;

/// How long another program, such as the daily upgrade, may keep the locks.
const LOCK_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// What apt and dpkg say when another program has a lock.
const LOCKED: [&str; 2] = ["Could not get lock", "locked by another process"];

const NO_QUESTIONS: [(&str, &str); 4] = [
    ("DEBIAN_FRONTEND", "noninteractive"),
    ("APT_LISTBUGS_FRONTEND", "none"),
    ("APT_LISTCHANGES_FRONTEND", "none"),
    ("UCF_FORCE_CONFFOLD", "1"),
];

/// Otherwise a name with a `.` or `+` that apt does not know is tried as a regular expression.
pub(super) const NO_REGEXES: &str = "-oAPT::Cmd::Pattern-Only=true";

/// Holds each package that a line of `$BRINE_HOLDS` describes.
const HOLD_HOOK: &str = "dpkg-query -Wf '${Package}:${Architecture}\\n\
    ${Package}:${Architecture} ${db:Status-Status} ${Version}\\n' \
    | grep -Fx -e \"$BRINE_HOLDS\" | sed 's/ .*//; s/$/ hold/' | dpkg --set-selections";

pub(super) struct Output {
    pub(super) stdout: String,
    pub(super) stderr: String,
}

/// A dpkg that is killed leaves packages broken. So apt gets a session and a cgroup of its own,
/// and outlives both a job that is stopped and a minion that a package restarts.
///
/// dpkg releases the hold of a package that it installs. apt itself sets `holds` afterwards, while
/// it still has the lock. Each is `NAME:ARCH`, or `NAME:ARCH installed VERSION` for a package that
/// is held only if it is in that state by then.
pub(super) fn apt_get(words: &[String], holds: &[String]) -> Tool {
    let mut tool = match systemd_is_booted() && Uid::effective().is_root() {
        true => Tool::new("systemd-run").args(["--scope", "--quiet", "--", "setsid"]),
        false => Tool::new("setsid"),
    };
    tool = NO_QUESTIONS.iter().fold(tool, |tool, (name, value)| tool.env(name, value));
    // The scripts go by the environment, since systemd-run may expand a `$` in an argument.
    tool = tool.env("BRINE_DETACHED", include_str!("detached.sh"));
    tool = tool.args(["--wait", "sh", "-c", "eval \"`printenv BRINE_DETACHED`\"", "sh"]);
    tool = tool.args(["apt-get", "-q", "-y", NO_REGEXES]);
    tool = tool.env("BRINE_HOLDS", &holds.join("\n")).env("BRINE_HOLD_HOOK", HOLD_HOOK);
    if !holds.is_empty() {
        tool = tool.arg("-oDPkg::Post-Invoke::=printenv BRINE_HOLD_HOOK | sh");
    }
    tool.args(words)
}

/// Runs what `command` gives, and again while another program has a lock. Errors call it `name`.
pub(super) fn when_unlocked(
    work: &Work,
    name: &str,
    command: impl Fn() -> Result<Tool>,
) -> Result<Output> {
    let began = Instant::now();
    loop {
        let ran = work.run(command()?)?;
        if ran.succeeded() {
            return Ok(Output { stdout: ran.stdout, stderr: ran.stderr });
        }
        if !LOCKED.iter().any(|it| ran.stderr.contains(it)) || began.elapsed() > LOCK_TIMEOUT {
            // Unmet dependencies and the words of a package's scripts are in the output.
            let lines = Vec::from_iter(ran.stdout.lines());
            let end = lines[lines.len().saturating_sub(15)..].join("\n");
            bail!("{name} failed:\n{}", without_credentials(&format!("{end}\n{}", ran.stderr)));
        }
        work.sleep(Duration::from_secs(1))?;
    }
}
