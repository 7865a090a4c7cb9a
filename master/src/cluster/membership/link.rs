//! Authenticates a link between two masters: a sign-on, then a proof of the cluster secret in each
//! direction.
//!
//! The dialling side proves first, so an unauthenticated client gets nothing to guess the secret
//! against.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use brine_transport::{
    Address, Connection, Credentials, Incoming, KeyOffer, LinkError, Remote, Sender, Session,
};
use brine_wire::link::sign_on::{Hello, Port};
use brine_wire::peer::messages::{Proof, Prove, Side, ToFollower, ToPeer};
use brine_wire::types::rotation::KeyVersion;
use brine_wire::{KeyPair, MasterIdentity};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::PeerConfig;

/// The heartbeat interval of outgoing peer links.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(2);

const PROOF_TIMEOUT: Duration = Duration::from_secs(10);

const WRONG_SECRET: &str = "it has another cluster_secret";

pub(super) type OutboundSession = Session<ToPeer, ToFollower>;
pub(super) type InboundSession = Session<ToFollower, ToPeer>;

#[derive(Debug, thiserror::Error)]
pub(super) enum DialError {
    /// The connection or the sign-on failed.
    #[error(transparent)]
    Link(#[from] LinkError),
    /// The sign-on succeeded, but the two masters did not accept each other as peers.
    #[error(transparent)]
    Refused(anyhow::Error),
}

/// The settings and credentials for dialling peers and accepting their connections.
pub(super) struct PeerAuth {
    pub(super) peer_config: PeerConfig,
    identity: MasterIdentity,
    credentials: Credentials<MasterIdentity>,
    /// Notified when a peer connects to us, so that failed links are retried early.
    pub(super) peer_appeared: Notify,
}

impl PeerAuth {
    pub(super) fn new(peer_config: PeerConfig, identity: MasterIdentity, key: KeyPair) -> Self {
        let credentials = Credentials::new(Port::Peers, key, identity.clone(), HEARTBEAT);
        Self { peer_config, identity, credentials, peer_appeared: Notify::new() }
    }

    /// Returns `None` if the address is this master's own.
    pub(super) async fn dial(
        &self,
        address: &Address,
    ) -> Result<Option<(Remote<MasterIdentity>, OutboundSession)>, DialError> {
        let connection = brine_transport::dial(address).await?;
        let (remote, session): (Remote<MasterIdentity>, OutboundSession) =
            self.credentials.initiate(connection, |_| Ok(())).await?;
        if remote.who == self.identity {
            return Ok(None);
        }
        self.exchange_proofs(&remote, &session.sender).await.map_err(DialError::Refused)?;
        Ok(Some((remote, session)))
    }

    async fn exchange_proofs(
        &self,
        remote: &Remote<MasterIdentity>,
        sender: &Sender<ToPeer>,
    ) -> Result<()> {
        self.check(&remote.who)?;
        let proofs = Prove(self.proofs(remote, Side::Follower).collect());
        let proof = timeout(PROOF_TIMEOUT, sender.call(proofs)).await;
        let proof = proof.context("it did not answer in time")??;
        ensure!(self.proofs(remote, Side::Followed).any(|own| own == proof), WRONG_SECRET);
        Ok(())
    }

    /// Whether the master at `address` proves that it has the key `own` and names a newer one. This
    /// needs no cluster secret, so it works for a member that was removed before the secret
    /// changed.
    pub(super) async fn has_replaced_key(&self, address: &Address, own: KeyVersion) -> bool {
        let Ok(connection) = brine_transport::dial(address).await else { return false };
        let mut is_replaced = false;
        let inspect = |key, hello: &Hello<MasterIdentity>| {
            is_replaced =
                key == own.current && hello.key.is_some_and(|it| it.first == own.first && it > own);
            Err(String::new())
        };
        let asked = [own.current.digest()];
        let ended: Result<(_, OutboundSession), _> =
            self.credentials.initiate_trusting(connection, Some(&asked), inspect).await;
        drop(ended);
        is_replaced
    }

    pub(super) async fn accept(
        &self,
        connection: Connection,
        master_keys: Arc<[KeyOffer]>,
    ) -> Result<(Remote<MasterIdentity>, InboundSession)> {
        let credentials = self.credentials.clone().with_offers(master_keys);
        let (remote, mut session): (Remote<MasterIdentity>, InboundSession) =
            credentials.respond(connection).await?;
        let Incoming { message: ToPeer::Prove(Prove(received)), responder } =
            timeout(PROOF_TIMEOUT, session.receive()).await??
        else {
            bail!("it sent a request before it proved the secret");
        };
        let pairs = self.proofs(&remote, Side::Follower).zip(self.proofs(&remote, Side::Followed));
        let shared = pairs.into_iter().find(|(expected, _)| received.contains(expected));
        match shared.context(WRONG_SECRET).and_then(|it| self.check(&remote.who).map(|()| it)) {
            Ok((_, proof)) => {
                session.sender.admit();
                responder.reply::<Prove>(&proof);
                self.peer_appeared.notify_waiters();
                Ok((remote, session))
            }
            Err(why) => {
                responder.fail(&why);
                // The caller closes the link once it has read the reason.
                let _ = timeout(PROOF_TIMEOUT, session.receive()).await;
                let (member, address) = (remote.who.member, remote.address);
                Err(why.context(format!("master {member} at {address} is refused")))
            }
        }
    }

    fn check(&self, peer: &MasterIdentity) -> Result<()> {
        let own = &self.identity;
        let name = peer.cluster.as_ref().map_or("none", |id| id.as_str());
        ensure!(peer.cluster == own.cluster, "it has another cluster_id: {name}");
        ensure!(
            peer.member != own.member,
            "it has this master's id, {}; give each its own",
            own.member
        );
        ensure!(peer.store != own.store, "it has a copy of this master's data directory; empty it");
        Ok(())
    }

    fn proofs(&self, remote: &Remote<MasterIdentity>, side: Side) -> impl Iterator<Item = Proof> {
        let secrets = self.peer_config.secrets.iter();
        secrets.map(move |secret| Proof::new(secret.expose(), &remote.transcript, side))
    }
}
