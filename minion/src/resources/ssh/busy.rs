//! Waiting for a server that is at its `MaxSessions` or `MaxStartups`. Nothing has run when it refuses,
//! so asking again is safe.

use std::collections::HashMap;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result};
use brine_common::locked::Locked;
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::sources::roster::SshHost;

const SHORTEST_WAIT: Duration = Duration::from_millis(40);
const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// How long sessions are refused, with no call running, before the connection is replaced.
const REPLACE_AFTER: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub(super) enum Busy {
    #[error("the server opens no session, even on a new connection; see its MaxSessions")]
    Sessions,
    /// With what `ssh` said.
    #[error("the server keeps closing new connections, as it does at its MaxStartups: {0}")]
    Startups(String),
}

/// When a connection to each address last succeeded.
#[derive(Default)]
pub(super) struct Logins(Mutex<HashMap<String, Instant>>);

/// The calls that wait for one host. They ask again one at a time, in the order of their coming.
pub(super) struct Waiting {
    queue: tokio::sync::Mutex<()>,
    session_ended: Notify,
    last_admission: Mutex<Option<Instant>>,
    /// Every session on the connection, of any process, holds a shared lock on this file.
    lock_file: PathBuf,
}

/// Lasts as long as a session.
pub(super) struct Admission<'a> {
    _lock: File,
    waiting: &'a Waiting,
}

/// Makes the failure of a connection [`Busy`] if the server closed it at once.
pub(super) fn recognize(failure: Error, host: &SshHost) -> Error {
    let text = failure.to_string();
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| text.contains(phrase));
    let is_at_start = says(&["kex_exchange_identification", "banner exchange"]);
    // Newer clients do not say at which step. A password may have been tried by then, and more
    // tries could lock the account.
    let may_be_at_start =
        host.password.is_none() && says(&["Connection closed by", "Connection reset by"]);
    // A jump host or a proxy has failed.
    let is_elsewhere =
        says(&["open failed", "Permission denied", "verification failed", "connect to host"]);
    match (is_at_start || may_be_at_start) && !is_elsewhere {
        true => Busy::Startups(text).into(),
        false => failure,
    }
}

impl Logins {
    pub(super) fn note(&self, host: &SshHost) {
        self.0.locked().insert(host.address.clone(), Instant::now());
    }

    fn last(&self, host: &SshHost) -> Option<Instant> {
        self.0.locked().get(&host.address).copied()
    }
}

impl Waiting {
    pub(super) fn new(lock_file: PathBuf) -> Self {
        Self {
            queue: Default::default(),
            session_ended: Notify::new(),
            last_admission: Mutex::default(),
            lock_file,
        }
    }

    /// Calls `open` until the server is not busy. It gives up once the host's `timeout` has passed
    /// with no sign that its turn will come: no command running, or no other connection admitted.
    ///
    /// The commands of killed processes keep their sessions, and nothing tells when they end. So
    /// before it gives up on a session, it calls `retire` and tries a new connection.
    pub(super) async fn until_admitted<T, F: Future<Output = Result<T>>, R: Future<Output = ()>>(
        &self,
        host: &SshHost,
        logins: &Logins,
        open: impl Fn() -> F,
        retire: impl Fn() -> R,
    ) -> Result<(T, Admission<'_>)> {
        drop(self.queue.lock().await);
        let (mut place, mut last_sign, mut wait) = (None, None, SHORTEST_WAIT);
        let mut is_replaced = false;
        loop {
            let error = match open().await {
                Ok(opened) => return Ok((opened, self.admit()?)),
                Err(error) => error,
            };
            let sign = match error.downcast_ref() {
                Some(Busy::Sessions) => {
                    self.open_lock_file()?.try_lock().is_err().then(Instant::now)
                }
                Some(Busy::Startups(_)) => logins.last(host),
                None => return Err(error),
            };
            last_sign = last_sign.or(Some(Instant::now())).max(sign);
            is_replaced &= sign.is_none();
            let waited = last_sign.map_or(Duration::ZERO, |time| time.elapsed());
            let lacks_session = matches!(error.downcast_ref(), Some(Busy::Sessions));
            if lacks_session && !is_replaced && waited >= REPLACE_AFTER.min(host.timeout) {
                retire().await;
                is_replaced = true;
                continue;
            }
            if waited >= host.timeout {
                return Err(error);
            }
            if place.is_none() {
                place = Some(self.queue.lock().await);
                last_sign = last_sign.max(*self.last_admission.locked());
            }
            // The sessions of other processes end without notice.
            let pause = wait.mul_f64(0.5 + fastrand::f64() / 2.0);
            wait = match timeout(pause, self.session_ended.notified()).await {
                Ok(()) => SHORTEST_WAIT,
                Err(_) => LONGEST_WAIT.min(wait * 2),
            };
        }
    }

    /// An exclusive lock is only ever held for an instant.
    fn admit(&self) -> Result<Admission<'_>> {
        let lock = self.open_lock_file()?;
        lock.lock_shared().with_context(|| format!("cannot lock {}", self.lock_file.display()))?;
        *self.last_admission.locked() = Some(Instant::now());
        Ok(Admission { _lock: lock, waiting: self })
    }

    fn open_lock_file(&self) -> Result<File> {
        File::create(&self.lock_file)
            .with_context(|| format!("cannot open {}", self.lock_file.display()))
    }
}

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        self.waiting.session_ended.notify_one();
    }
}
