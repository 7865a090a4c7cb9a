//! Confirmation of keys after a restore. A backup may be missing later revocations, so a restored
//! master admits no minions and shares no keys until it has synced from a peer or the operator
//! confirms the keys.

use std::time::Duration;

use anyhow::{Result, anyhow};
use brine_access::Principal;
use tokio::time::{sleep, timeout};

use super::Keys;
use super::writer::Change;
use crate::audit::{Entry, Kind};
use crate::cluster::membership::{Cluster, View};

pub(crate) const UNCONFIRMED: &str = "this master was restored, and admits no minion until its keys \
    are confirmed: delete those that were revoked since, and run brine-key --confirm-restore";

/// How long a caller waits for confirmation. A member is confirmed shortly after it catches up.
const GRACE: Duration = Duration::from_secs(1);

impl Keys {
    pub(crate) fn is_confirmed(&self) -> bool {
        *self.is_confirmed.borrow()
    }

    pub(crate) async fn wait_until_confirmed(&self) {
        // `self` holds the sender, so the channel stays open.
        let _ = self.is_confirmed.subscribe().wait_for(|it| *it).await;
    }

    pub(crate) async fn check_confirmed(&self) -> Result<()> {
        timeout(GRACE, self.wait_until_confirmed()).await.map_err(|_| anyhow!(UNCONFIRMED))
    }

    pub(crate) async fn confirm_as(&self, principal: &Principal) -> Result<()> {
        self.audit.record(Entry::new(principal.into(), Kind::Key, "key.confirm_restore")).await?;
        self.confirm().await
    }

    async fn confirm(&self) -> Result<()> {
        self.change(Change::Confirm).await?;
        self.is_confirmed.send_replace(true);
        tracing::info!("the restored keys are confirmed, and minions are admitted");
        Ok(())
    }

    pub(crate) async fn confirm_from_peers(self, cluster: Cluster) {
        if !self.is_confirmed() {
            tracing::warn!("{UNCONFIRMED}");
        }
        while !self.is_confirmed() {
            cluster.wait_for(|view| View::has_synced_from_peer(view).then_some(())).await;
            if !self.is_confirmed() && self.confirm().await.is_err() {
                sleep(GRACE).await;
            }
        }
    }
}
