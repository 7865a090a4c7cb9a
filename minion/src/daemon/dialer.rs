//! The daemon's connection to one address: signs on, serves the session, and reports failures.

use std::time::{Duration, Instant};

use anyhow::Result;
use brine_runtime::daemon::WarnOnce;
use brine_transport::{Address, Backoff, LinkError};
use brine_wire::{MasterIdentity, StoreId};
use tokio::time::{sleep, timeout};

use super::minion::Minion;
use super::serve::serve;
use crate::client::{Connected, Connector, Link, Reservation, SessionError, SessionKey};
use crate::resources::inventory::InventorySync;

/// A session that lasted this long was stable, so the reconnect backoff resets when it ends.
pub(super) const STABLE_AFTER: Duration = Duration::from_secs(1);

/// How often to retry an alias of a connected master, in case it now points to a different master.
const ALIAS_RECHECK_INTERVAL: Duration = Duration::from_secs(60);

/// How long a closed connection or a "not ready" reply is tolerated without a warning. The first
/// limit is for clusters, whose members restart one at a time, and the second for single masters.
const CLUSTER_RESTART_GRACE: Duration = Duration::from_secs(10);
const RESTART_GRACE: Duration = Duration::from_secs(2);

pub(super) struct Dialer {
    pub(super) address: Address,
    connector: Connector,
    minion: Minion,
    backoff: Backoff,
    warn_once: WarnOnce,
    /// Whether the last session was with a member of a cluster.
    is_cluster: bool,
    /// When the last session ended, or the dialer was created.
    disconnected_since: Instant,
}

/// A link that holds the reservation for the daemon's only session with its master.
pub(super) struct ReservedLink {
    link: Link,
    key: SessionKey,
    /// Declared last, so that the session is dropped before another can begin.
    reservation: Reservation,
}

/// Why an attempt failed or a session ended.
#[derive(PartialEq)]
pub(super) enum DialFailure {
    /// Another address already has a session with this master.
    Alias(StoreId),
    /// The master already has another daemon with this minion's id and key.
    Duplicate,
    Failed,
}

impl DialFailure {
    fn from_error(error: &SessionError) -> Self {
        if matches!(error, SessionError::Duplicate(_)) { Self::Duplicate } else { Self::Failed }
    }
}

impl ReservedLink {
    pub(super) fn store(&self) -> StoreId {
        self.link.master.store
    }
}

impl Dialer {
    pub(super) fn new(address: Address, connector: &Connector, minion: &Minion) -> Self {
        let (backoff, warn_once) = Default::default();
        let (connector, minion) = (connector.clone(), minion.clone());
        Self {
            address,
            connector,
            minion,
            backoff,
            warn_once,
            is_cluster: false,
            disconnected_since: Instant::now(),
        }
    }

    /// Makes one attempt. While the key is not accepted, it stays connected and calls `on_pending`.
    pub(super) async fn dial(
        &mut self,
        mut on_pending: impl FnMut(),
    ) -> Result<ReservedLink, DialFailure> {
        let Self { address, connector, minion: Minion { links, outbox, .. }, warn_once, .. } = self;
        let mut report = |why: String, is_transient| {
            let line = format!("waiting for the master at {address}: {why}");
            if is_transient {
                tracing::debug!("{line}")
            } else {
                warn_once.warn(line)
            }
            links.record_failure(address, why);
        };
        let (mut reservation, mut alias_of) = (None, None);
        let reserve = |master: &MasterIdentity| match links.reserve(address, master) {
            Ok(reserved) => {
                reservation = Some(reserved);
                Ok(())
            }
            Err((first, member)) if member != master.member => Err(format!(
                "it has a copy of the data directory of master {member} at {first}, so the two cannot \
                 be told apart; start one of them with an empty one"
            )),
            Err((first, _)) => {
                alias_of = Some(master.clone());
                Err(format!("it is the master at {first}"))
            }
        };
        let wait = |why| {
            report(why, false);
            on_pending();
            Ok(())
        };
        match (connector.try_sign_on(address, reserve, wait).await, reservation, alias_of) {
            (Ok((link, key)), Some(reservation), _) => Ok(ReservedLink { link, key, reservation }),
            (Err(why), _, Some(master)) => {
                tracing::debug!("{address} gets no session of its own: {why}");
                if let Err(error) = outbox.record_alias(address, &master).await {
                    tracing::warn!("events stay queued for {address}: {error:#}");
                }
                Err(DialFailure::Alias(master.store))
            }
            (Err(error), ..) => {
                let is_down = matches!(error, SessionError::Link(LinkError::Refused));
                let is_transient = match self.is_cluster {
                    true => {
                        (is_down || error.is_restart())
                            && self.disconnected_since.elapsed() < CLUSTER_RESTART_GRACE
                    }
                    false => {
                        error.is_restart() && self.disconnected_since.elapsed() < RESTART_GRACE
                    }
                };
                report(format!("{error:#}"), is_transient);
                Err(DialFailure::from_error(&error))
            }
            (Ok(_), None, _) => Err(DialFailure::Failed),
        }
    }

    pub(super) async fn wait_before_retry(&mut self, after: &DialFailure) {
        match *after {
            DialFailure::Alias(store) => {
                let _ = timeout(ALIAS_RECHECK_INTERVAL, self.minion.links.wait_for_release(store))
                    .await;
            }
            DialFailure::Duplicate | DialFailure::Failed => sleep(self.backoff.next_wait()).await,
        }
    }

    /// Serves a session until it ends.
    pub(super) async fn run_session(
        &mut self,
        ReservedLink { reservation, link, key }: ReservedLink,
    ) -> DialFailure {
        let Self { address, minion, .. } = self;
        tracing::info!("signed on to master {} at {address}", link.master.member);
        self.warn_once.clear();
        let (began, sender) = (Instant::now(), link.session.sender.clone());
        let inventory_sync = InventorySync::new(
            &minion.inventories,
            sender.clone(),
            address,
            link.master.bootstrap_id,
        );
        reservation.connect(Connected { sender, inventory_sync: inventory_sync.clone() });
        self.is_cluster = link.master.bootstrap_id.is_some();
        let Err(error) = serve(link, key, minion, inventory_sync).await;
        let line = format!("lost the master at {address}: {error:#}");
        if self.is_cluster && error.is_restart() {
            tracing::info!("{line}")
        } else {
            tracing::warn!("{line}")
        }
        self.disconnected_since = Instant::now();
        minion.links.record_failure(address, format!("{error:#}"));
        if began.elapsed() > STABLE_AFTER {
            self.backoff = Backoff::default();
        }
        DialFailure::from_error(&error)
    }
}
