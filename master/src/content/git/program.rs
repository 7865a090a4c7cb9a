//! Runs the `git` program, so that the user's SSH and credential settings work.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use brine_runtime::git_login::{Login, https_only};
use brine_runtime::process::{Capture, CaptureError, Isolation, Limits, Output, Session};
use brine_runtime::storage;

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

impl GitCommand<'_> {
    /// Runs git and returns its stdout.
    pub(super) async fn run(&self, repository: &Path, arguments: &[&str]) -> Result<String> {
        // In a new session, ssh has no terminal to prompt on. git dies with the master, since it
        // would race with the next master's fetches.
        let session = Isolation::Session(Session { dies_with_parent: true, ..Session::default() });
        let limits = Limits {
            timeout: None,
            stall_timeout: Some(self.stall_timeout),
            max_bytes: MAX_STDOUT_BYTES,
            stderr_tail: Some(MAX_STDERR_BYTES),
            includes_descendants: true,
        };
        let command = self.command(repository, arguments)?;
        let run = async { Capture::start(command, session, None, false)?.finish(&limits).await };
        let Output { status, stdout, stderr } = run.await.map_err(|error| match error {
            CaptureError::Spawn { source, .. } | CaptureError::Io(source) => {
                anyhow!(source).context("cannot run git")
            }
            CaptureError::Stalled => anyhow!(
                "git was silent for {} s (git_fetch_timeout)",
                self.stall_timeout.as_secs_f64()
            ),
            CaptureError::TooMuchOutput => anyhow!("the remote has too many branches and tags"),
        })?;
        let status = status.context("git did not exit")?;
        if !status.success() {
            bail!(
                "{}",
                self.remote.redact(
                    &summarize_stderr(&stderr).unwrap_or(format!("git ended with {status}"))
                )
            );
        }
        Ok(String::from_utf8_lossy(&stdout).into_owned())
    }

    fn command(&self, repository: &Path, arguments: &[&str]) -> Result<Command> {
        let mut git = Command::new("git");
        git.current_dir(self.mirror_dir)
            .env("GIT_DIR", repository)
            .env("GIT_TERMINAL_PROMPT", "0")
            .env("LC_ALL", "C");
        NOT_INHERITED.iter().for_each(|name| _ = git.env_remove(name));
        git.args(CONFIG.iter().flat_map(|setting| ["-c", setting]));

        let Remote { login, key, passphrase, ssl_verify, .. } = self.remote;
        let (url, login_in_url) = self.remote.split_url()?;
        git.args(https_only(&url).into_iter().flat_map(|setting| ["-c", setting]));
        let configured = login.as_ref().map(|(user, password)| Login::new(user, password.expose()));
        let chosen = match (login_in_url, configured.transpose()?) {
            (Some(login), _) if login.has_password() => {
                Some((login, Vec::from(Login::settings(Some(&url)))))
            }
            (_, Some(login)) => Some((login, Login::settings(None).into())),
            // A user alone is a token, unless git's own credential helpers have its password.
            (Some(login), None) => {
                let [_, helper] = Login::settings(Some(&url));
                git.envs([login.user_variable(&url)]);
                Some((login, vec![helper]))
            }
            (None, None) => None,
        };
        if let Some((login, settings)) = chosen {
            git.args(settings.iter().flat_map(|setting| ["-c", setting]));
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
        git.args(arguments);
        Ok(git)
    }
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
