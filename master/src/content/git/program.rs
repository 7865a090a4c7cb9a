//! Runs the `git` program, so that the user's SSH and credential settings work.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use brine_runtime::git_login::{Login, https_only};
use brine_runtime::storage;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::AsyncReadExt;
use tokio::process::Command;
use tokio::time::timeout;

use super::settings::Remote;

/// Disables background maintenance and hooks, and makes fetched data durable.
const CONFIG: &[&str] = &[
    "gc.auto=0",
    "maintenance.auto=false",
    "fetch.unpackLimit=1",
    "fetch.writeCommitGraph=false",
    "core.fsync=all",
    "core.hooksPath=/dev/null",
];

/// Passes the passphrase to ssh through the environment, which other users cannot read.
const ASK_PASS: &str = r#"#!/bin/sh
case $1 in *passphrase*) printf '%s\n' "$BRINE_GIT_PASSPHRASE" ;; *) exit 1 ;; esac
"#;

/// Environment variables that would point git at another repository's files.
const NOT_INHERITED: &[&str] = &[
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_COMMON_DIR",
    "GIT_DEFAULT_HASH",
    "GIT_INDEX_FILE",
    "GIT_NAMESPACE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_WORK_TREE",
];

const MAX_STDOUT_BYTES: usize = 64 << 20;
const MAX_STDERR_BYTES: usize = 4 << 10;

pub(super) struct GitCommand<'a> {
    pub(super) remote: &'a Remote,
    pub(super) mirror_dir: &'a Path,
    /// How long git may run without producing output.
    pub(super) stall_timeout: Duration,
}

/// Kills git's process group on drop.
struct ProcessGroupGuard(Pid);

impl Drop for ProcessGroupGuard {
    fn drop(&mut self) {
        let _ = killpg(self.0, Signal::SIGKILL);
    }
}

impl GitCommand<'_> {
    /// Runs git and returns its stdout.
    pub(super) async fn run(&self, repository: &Path, arguments: &[&str]) -> Result<String> {
        let mut child = self.command(repository, arguments)?.spawn().context("cannot run git")?;
        let group = child.id().map(|id| ProcessGroupGuard(Pid::from_raw(id as i32)));
        let (mut out, mut err) = (child.stdout.take(), child.stderr.take());
        let (mut output, mut stderr) = (Vec::new(), Vec::new());
        while out.is_some() || err.is_some() {
            let read = async {
                tokio::select! {
                    Some(read) = async { Some(out.as_mut()?.read_buf(&mut output).await) } => out.take_if(|_| !matches!(read, Ok(1..))).map(drop),
                    Some(read) = async { Some(err.as_mut()?.read_buf(&mut stderr).await) } => err.take_if(|_| !matches!(read, Ok(1..))).map(drop),
                }
            };
            if timeout(self.stall_timeout, read).await.is_err() {
                bail!(
                    "git was silent for {} s (git_fetch_timeout)",
                    self.stall_timeout.as_secs_f64()
                );
            }
            anyhow::ensure!(
                output.len() <= MAX_STDOUT_BYTES,
                "the remote has too many branches and tags"
            );
            stderr.drain(..stderr.len().saturating_sub(MAX_STDERR_BYTES));
        }
        let status =
            timeout(self.stall_timeout, child.wait()).await.context("git did not exit")??;
        // git has been reaped, so its pid may be reused and must not be killed.
        std::mem::forget(group);
        if !status.success() {
            bail!(
                "{}",
                self.remote.redact(
                    &summarize_stderr(&stderr).unwrap_or(format!("git ended with {status}"))
                )
            );
        }
        Ok(String::from_utf8_lossy(&output).into_owned())
    }

    fn command(&self, repository: &Path, arguments: &[&str]) -> Result<Command> {
        let mut git = Command::new("git");
        git.current_dir(self.mirror_dir)
            .env("GIT_DIR", repository)
            .env("GIT_TERMINAL_PROMPT", "0")
            .env("LC_ALL", "C");
        git.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        NOT_INHERITED.iter().for_each(|name| _ = git.env_remove(name));
        git.args(CONFIG.iter().flat_map(|setting| ["-c", setting]));

        let Remote { login, key, passphrase, ssl_verify, .. } = self.remote;
        let (url, login_in_url) = self.remote.split_url()?;
        git.args(https_only(&url).into_iter().flat_map(|setting| ["-c", setting]));
        let scope = login_in_url.as_ref().map(|_| url.as_str());
        let configured = login.as_ref().map(|(user, password)| Login::new(user, password.expose()));
        if let Some(login) = login_in_url.or(configured.transpose()?) {
            git.args(Login::settings(scope).iter().flat_map(|setting| ["-c", setting]));
            git.envs(login.environment());
        }
        if let Some(key) = key {
            let ssh = std::env::var("GIT_SSH_COMMAND").unwrap_or_else(|_| "ssh".into());
            git.env(
                "GIT_SSH_COMMAND",
                format!(r#"{ssh} -o IdentitiesOnly=yes -i "$BRINE_GIT_KEY""#),
            );
            git.env("BRINE_GIT_KEY", key);
        }
        if let Some(passphrase) = passphrase {
            let script = self.mirror_dir.join("askpass");
            storage::create(&script, ASK_PASS.as_bytes())?;
            std::fs::set_permissions(&script, std::fs::Permissions::from_mode(0o700))?;
            git.env("SSH_ASKPASS", script).env("SSH_ASKPASS_REQUIRE", "force");
            // OpenSSH before 8.4 runs the script only if `DISPLAY` is set.
            git.env("DISPLAY", std::env::var_os("DISPLAY").unwrap_or("none".into()));
            git.env("BRINE_GIT_PASSPHRASE", passphrase.expose());
        }
        if !ssl_verify {
            git.args(["-c", "http.sslVerify=false"]);
        }
        detach(git.args(arguments));
        Ok(git)
    }
}

/// Starts git in a new session, so that ssh has no terminal to prompt on. Also kills git if the
/// master dies, since it would race with the next master's fetches.
#[allow(unsafe_code)]
fn detach(git: &mut Command) {
    let set_up = || {
        nix::unistd::setsid()?;
        Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)
    };
    // SAFETY: the closure makes two system calls, and neither allocates or takes a lock.
    unsafe { git.pre_exec(set_up) };
}

/// Returns the last lines of git's stderr, without progress output and hints.
fn summarize_stderr(stderr: &[u8]) -> Option<String> {
    let is_relevant = |line: &&str| {
        !line.is_empty()
            && !line.contains("% (")
            && !["Please make sure", "and the repository", "hint:"]
                .iter()
                .any(|it| line.starts_with(it))
    };
    let text = String::from_utf8_lossy(stderr);
    let lines = Vec::from_iter(text.split(['\r', '\n']).map(str::trim).filter(is_relevant));
    (!lines.is_empty()).then(|| lines[lines.len().saturating_sub(3)..].join("; "))
}
