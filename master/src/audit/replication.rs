//! Copies the audit logs of peers, and serves their reads.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use brine_runtime::daemon::blocking;
use brine_runtime::locked::Locked;
use brine_transport::CallError;
use brine_wire::peer::audit::{AuditBatch, AuditCursor, ReadAudit};
use tokio::time::{sleep, timeout};

use super::Audit;
use super::writer::Command;
use crate::cluster::membership::{Peer, Retry};

/// The pause between reads, so that a busy peer's entries share commits.
const READ_INTERVAL: Duration = Duration::from_millis(20);

/// How long a listing waits for the latest entries of a peer.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(1);

/// A cursor that passed only known entries is saved each time it passes a multiple of this.
const CURSOR_SAVE_STEP: u64 = 4096;

impl Audit {
    pub(crate) async fn read_for_peer(&self, read: ReadAudit) -> Result<AuditBatch> {
        let mut status = self.0.status.clone();
        loop {
            status.mark_unchanged();
            let store = self.0.store.clone();
            let batch = blocking(move || store.read_batch(read.after)).await?;
            if !batch.entries.is_empty() || !read.follow {
                return Ok(batch);
            }
            status.changed().await?;
        }
    }

    /// Copies a peer's entries until the link fails.
    pub(crate) async fn replicate_from(&self, peer: &Peer) -> Result<Infallible> {
        let mut retry = Retry::default();
        loop {
            let Err(error) = self.copy_from(peer, true).await else {
                retry.reset();
                sleep(READ_INTERVAL).await;
                continue;
            };
            match error.downcast_ref::<CallError>() {
                // Its release has no audit log. An upgrade restarts the link.
                Some(CallError::Unsupported) => return std::future::pending().await,
                Some(CallError::Link(_)) => return Err(error),
                _ => retry.back_off("the audit log", peer, &error).await,
            }
        }
    }

    /// Makes the log current for a listing. Returns a warning if it may lack a member's entries.
    /// Only a reader who sees strangers ends the counting of their repeats early.
    pub(crate) async fn catch_up(&self, sees_strangers: bool) -> Option<String> {
        let copy = |peer: Peer| async move {
            timeout(CATCH_UP_TIMEOUT, self.copy_from(&peer, false)).await?
        };
        let written = self.commit(Command { flushes: sees_strangers, ..Command::default() });
        let (_, (_, absent)) = tokio::join!(written, self.0.cluster.broadcast(copy));
        (!absent.is_empty()).then(|| {
            format!("the latest entries of {absent} may be missing: no answer, or no audit log")
        })
    }

    /// Copies up to the end of a peer's log. With `follow`, it first waits for an entry.
    async fn copy_from(&self, peer: &Peer, follow: bool) -> Result<()> {
        let member = peer.member.to_string();
        let known = self.0.cursors.locked().get(&member).copied();
        let (store, name) = (self.0.store.clone(), member.clone());
        let mut after = match known {
            Some(cursor) => Some(cursor),
            None => blocking(move || store.cursor(&name)).await?,
        };
        loop {
            let AuditBatch { entries, until, more } =
                peer.sender.call(ReadAudit { after, follow }).await?;
            let Some(until) = until else { return Ok(()) };
            let store = self.0.store.clone();
            let copies = blocking(move || store.missing(entries)).await?;
            let step = |cursor: AuditCursor| cursor.seq / CURSOR_SAVE_STEP;
            if !copies.is_empty() || after.map_or(0, step) != step(until) {
                let cursor = Some((member.clone(), until));
                self.commit(Command { copies, cursor, ..Command::default() }).await?;
            }
            self.0.cursors.locked().insert(member.clone(), until);
            after = Some(until);
            if !more {
                return Ok(());
            }
        }
    }
}
