//! Keeps every member's tokens the same, without a quorum.
//!
//! A change is sent to the reachable members before its request is answered. Each member also
//! follows every peer's records, copies included, which brings it what it missed.

use std::convert::Infallible;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Result, bail};
use brine_runtime::ipc::Unavailable;
use brine_transport::CallError;
use brine_wire::peer::tokens::{ReadTokens, StoreTokens, TokenBatch, TokenRecord};
use tokio::time::timeout;

use super::Tokens;
use crate::cluster::membership::{CatchingUp, Peer, Retry, View};

/// How long a request waits for a linked peer that does not answer.
pub(super) const PEER_TIMEOUT: Duration = Duration::from_secs(2);

impl Tokens {
    /// Answers a peer.
    pub(crate) async fn serve(&self, ReadTokens { after, wait }: ReadTokens) -> Result<TokenBatch> {
        let mut table = self.0.table.subscribe();
        let table = table.wait_for(|table| !wait || table.has_changes_after(after)).await?;
        Ok(table.batch_after(after))
    }

    /// Copies a peer's records until the link fails.
    pub(crate) async fn replicate_from(
        &self,
        peer: &Peer,
        mut catching_up: CatchingUp,
    ) -> Result<Infallible> {
        let (mut read, mut retry) = (ReadTokens { after: 0, wait: false }, Retry::default());
        let mark_synced = || self.0.synced.send_if_modified(|peers| peers.insert(peer.store));
        loop {
            let TokenBatch { records, through, more } = match peer.sender.call(read).await {
                Ok(batch) => batch,
                Err(CallError::Unsupported) => break,
                Err(error @ CallError::Link(_)) => return Err(error.into()),
                Err(error) => {
                    retry.back_off("the tokens", peer, &error.into()).await;
                    continue;
                }
            };
            let saved = self.merge(records).await;
            read = ReadTokens { after: through, wait: !more };
            if !more {
                mark_synced();
                catching_up.done();
            }
            match saved {
                Ok(()) => retry.reset(),
                // The records are in effect all the same. The next round writes them again.
                Err(error) => {
                    read.wait = false;
                    retry.back_off("the tokens", peer, &error).await;
                }
            }
        }
        mark_synced();
        drop(catching_up);
        std::future::pending().await
    }

    /// Fails unless this master knows what was revoked while it was down, as far as any reachable
    /// peer can tell it. Only the first calls after a start wait.
    pub(crate) async fn check_current(&self) -> Result<()> {
        let cluster = &self.0.cluster;
        if !cluster.with_view(View::is_serving) {
            bail!(Unavailable("this master is not a serving member of its cluster".into()));
        }
        if self.0.is_current.load(Ordering::Relaxed) {
            return Ok(());
        }
        let dialled = cluster.wait_for(|view| view.has_dialled_all().then_some(()));
        let _ = timeout(PEER_TIMEOUT, dialled).await;
        let mut synced = self.0.synced.subscribe();
        for (member, store) in cluster.with_view(View::others) {
            let copied = async { synced.wait_for(|peers| peers.contains(&store)).await.is_ok() };
            if cluster.peer(store).is_some() && timeout(PEER_TIMEOUT, copied).await.is_err() {
                bail!(Unavailable(format!("this master is still copying tokens from {member}")));
            }
        }
        self.0.is_current.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Puts records into effect here and on the other members. Returns the comma-separated ids of
    /// the members that did not confirm it.
    pub(super) async fn publish(&self, records: Vec<TokenRecord>) -> Result<String> {
        let send = |peer: Peer| {
            let message = StoreTokens(records.clone());
            async move { Ok(timeout(PEER_TIMEOUT, peer.sender.call(message)).await??) }
        };
        let (saved, (_, absent)) =
            tokio::join!(self.merge(records.clone()), self.0.cluster.broadcast(send));
        saved.map(|()| absent)
    }
}
