//! Retries when an ssh server is at its `MaxSessions` or `MaxStartups` limit. Nothing has run when
//! it refuses, so retrying is safe.

use std::collections::HashMap;
use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result};
use brine_runtime::locked::Locked;
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::resources::readers::roster::SshHost;

const MIN_BACKOFF: Duration = Duration::from_millis(40);
const MAX_BACKOFF: Duration = Duration::from_secs(2);

/// How long sessions may be refused, with no call running, before the connection is replaced.
const REPLACE_AFTER: Duration = Duration::from_secs(5);

/// Why a session could not be opened.
#[derive(Debug, thiserror::Error)]
pub(super) enum OpenError {
    #[error("the server refuses to open a session, even on a new connection; see its MaxSessions")]
    Sessions,
    /// Holds the error message from `ssh`.
    #[error("the server keeps closing new connections, as it does at its MaxStartups: {0}")]
    Startups(String),
    /// The server is not busy, so a retry would not help.
    #[error(transparent)]
    Other(#[from] Error),
}

/// When a connection to each address last succeeded.
#[derive(Default)]
pub(super) struct LastLogins(Mutex<HashMap<String, Instant>>);

/// The calls waiting for a session on one host. They retry one at a time, in arrival order.
pub(super) struct AdmissionQueue {
    queue: tokio::sync::Mutex<()>,
    session_ended: Arc<Notify>,
    last_admission: Mutex<Option<Instant>>,
    /// Every session on the connection, in any process, holds a shared lock on this file.
    lock_file: PathBuf,
}

/// A guard that is held for the duration of a session.
pub(super) struct Admission {
    _lock: File,
    session_ended: Arc<Notify>,
}

/// Converts a connection failure to `Startups` if the server closed the connection immediately.
pub(super) fn classify_error(failure: Error, host: &SshHost) -> OpenError {
    let text = failure.to_string();
    let mentions = |phrases: &[&str]| phrases.iter().any(|phrase| text.contains(phrase));
    let is_at_start = mentions(&["kex_exchange_identification", "banner exchange"]);
    // Newer clients do not say at which step the connection closed. A password may already have
    // been tried, and retrying could lock the account.
    let may_be_at_start =
        host.password.is_none() && mentions(&["Connection closed by", "Connection reset by"]);
    // These show a different cause, such as a failed jump host or proxy.
    let is_other_failure =
        mentions(&["open failed", "Permission denied", "verification failed", "connect to host"]);
    match (is_at_start || may_be_at_start) && !is_other_failure {
        true => OpenError::Startups(text),
        false => failure.into(),
    }
}

impl LastLogins {
    pub(super) fn record(&self, host: &SshHost) {
        self.0.locked().insert(host.address.clone(), Instant::now());
    }

    fn last(&self, host: &SshHost) -> Option<Instant> {
        self.0.locked().get(&host.address).copied()
    }
}

impl AdmissionQueue {
    pub(super) fn new(lock_file: PathBuf) -> Self {
        Self {
            queue: Default::default(),
            session_ended: Arc::default(),
            last_admission: Mutex::default(),
            lock_file,
        }
    }

    /// Calls `open` until the server is not busy. Gives up after the host's `timeout` passes
    /// without progress, which is a running command or another successful login.
    ///
    /// Commands started by killed processes keep their sessions, and there is no signal when they
    /// end. So before giving up on a session, this calls `retire` and tries a new connection.
    pub(super) async fn open_with_retries<
        T,
        F: Future<Output = Result<T, OpenError>>,
        R: Future<Output = ()>,
    >(
        &self,
        host: &SshHost,
        logins: &LastLogins,
        open: impl Fn() -> F,
        retire: impl Fn() -> R,
    ) -> Result<(T, Admission)> {
        drop(self.queue.lock().await);
        let (mut queue_guard, mut last_progress, mut wait) = (None, None, MIN_BACKOFF);
        let mut is_replaced = false;
        loop {
            let error = match open().await {
                Ok(opened) => return Ok((opened, self.admit()?)),
                Err(error) => error,
            };
            let progress = match error {
                OpenError::Sessions => {
                    self.open_lock_file()?.try_lock().is_err().then(Instant::now)
                }
                OpenError::Startups(_) => logins.last(host),
                OpenError::Other(error) => return Err(error),
            };
            last_progress = last_progress.or(Some(Instant::now())).max(progress);
            is_replaced &= progress.is_none();
            let waited = last_progress.map_or(Duration::ZERO, |time| time.elapsed());
            let is_session_refused = matches!(error, OpenError::Sessions);
            if is_session_refused && !is_replaced && waited >= REPLACE_AFTER.min(host.timeout) {
                retire().await;
                is_replaced = true;
                continue;
            }
            if waited >= host.timeout {
                return Err(error.into());
            }
            if queue_guard.is_none() {
                queue_guard = Some(self.queue.lock().await);
                last_progress = last_progress.max(*self.last_admission.locked());
            }
            // Poll too, since there is no notification when another process's session ends.
            let pause = wait.mul_f64(0.5 + fastrand::f64() / 2.0);
            wait = match timeout(pause, self.session_ended.notified()).await {
                Ok(()) => MIN_BACKOFF,
                Err(_) => MAX_BACKOFF.min(wait * 2),
            };
        }
    }

    /// Takes the shared lock. This barely blocks, as the exclusive lock is only held for an
    /// instant.
    fn admit(&self) -> Result<Admission> {
        let lock = self.open_lock_file()?;
        lock.lock_shared().with_context(|| format!("cannot lock {}", self.lock_file.display()))?;
        *self.last_admission.locked() = Some(Instant::now());
        Ok(Admission { _lock: lock, session_ended: self.session_ended.clone() })
    }

    fn open_lock_file(&self) -> Result<File> {
        File::create(&self.lock_file)
            .with_context(|| format!("cannot open {}", self.lock_file.display()))
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.session_ended.notify_one();
    }
}
