//! Opens a session with one master.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use brine_runtime::key_file;
use brine_transport::{Address, CallError, Credentials, Incoming, LinkError, Session};
use brine_wire::link::sign_on::{Hello, Port, SignOnError};
use brine_wire::types::rotation::{KeyChange, KeyDigest};
use brine_wire::{
    Admission, InstanceId, MasterIdentity, MinionClaim, MinionId, ToMaster, ToMinion,
};

use super::trust::{SessionKey, Trust};
use crate::config::Config;

/// A load balancer may send each attempt to a different member, so a call retries before giving up.
const MAX_ATTEMPTS: u32 = 8;
const RETRY_DELAY: Duration = Duration::from_millis(20);

/// The identity and trust settings that this minion signs on with.
#[derive(Debug, Clone)]
pub(crate) struct Connector {
    id: MinionId,
    pub(super) fingerprint: String,
    credentials: Credentials<MinionClaim>,
    trust: Trust,
}

/// A session with a master that has accepted this minion's key.
pub(crate) struct Link {
    pub(crate) address: Address,
    pub(crate) master: MasterIdentity,
    pub(crate) session: Session<ToMaster, ToMinion>,
}

/// The master already has another daemon with this minion's id and key.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Duplicate(pub(super) String);

impl Connector {
    /// Generates the minion's key if it has none. `instance` is `None` for a one-shot call.
    pub(crate) fn new(config: &Config, instance: Option<InstanceId>) -> Result<Self> {
        let key = key_file::load_or_generate(&config.paths.pki.join("minion.key"))?;
        let claim = MinionClaim { id: config.id.clone(), service: instance };
        Ok(Self {
            id: config.id.clone(),
            fingerprint: key.public().fingerprint(),
            credentials: Credentials::new(Port::Minions, key, claim, config.masters.heartbeat),
            trust: Trust::new(
                config.masters.fingerprints.clone(),
                config.paths.pki.join("masters"),
            ),
        })
    }

    /// Signs on. While the key is not accepted, calls `on_pending` with the reason and keeps the
    /// session open, unless that returns an error.
    pub(crate) async fn sign_on(
        &self,
        address: &Address,
        mut on_pending: impl FnMut(String) -> Result<()>,
    ) -> Result<Link> {
        for _ in 1..MAX_ATTEMPTS {
            match self.sign_on_if(address, |_| Ok(()), &mut on_pending).await {
                Err(error) if is_restart(&error) => tokio::time::sleep(RETRY_DELAY).await,
                outcome => return outcome.map(|(link, _)| link),
            }
        }
        self.sign_on_if(address, |_| Ok(()), on_pending).await.map(|(link, _)| link)
    }

    /// Makes one sign-on attempt. `accept_master` can reject the master before the minion reveals
    /// its identity.
    pub(super) async fn sign_on_if(
        &self,
        address: &Address,
        mut accept_master: impl FnMut(&MasterIdentity) -> Result<(), String>,
        mut on_pending: impl FnMut(String) -> Result<()>,
    ) -> Result<(Link, SessionKey)> {
        let mut trusted = Some(self.trust.trusted_at(address));
        let (mut link, mut key) = loop {
            let error = match self.handshake(address, trusted.as_deref(), &mut accept_master).await
            {
                Ok(done) => break done,
                Err(error) => error,
            };
            let now = self.trust.trusted_at(address);
            trusted = match (error.downcast_ref(), trusted) {
                // Release 0.1.0 rejects a list of keys with this error.
                (Some(LinkError::SignOn(SignOnError::WrongPort)), Some(_)) => None,
                // Another sign-on has learned of a key rotation in the meantime.
                (Some(LinkError::Untrusted(_)), Some(requested)) if requested != now => Some(now),
                _ => return Err(error),
            };
        };
        let Self { id, fingerprint, .. } = self;
        let key_pattern = key_file::quote_id(id.as_str());
        loop {
            let Incoming { message, responder } = tokio::select! {
                biased;
                why = key.replaced() => return Err(why),
                incoming = link.session.receive() => incoming?,
            };
            let admission = match message {
                ToMinion::Admission(admission) => admission,
                ToMinion::KeyChange(change) => {
                    responder.finish::<KeyChange>(key.change(change));
                    continue;
                }
                _ => bail!("it sent a message before it had admitted this minion"),
            };
            on_pending(match admission {
                Admission::Accepted => return Ok((link, key)),
                Admission::Refused(why) => bail!("it refused the sign-on: {why}"),
                Admission::Duplicate(why) | Admission::Contested(why) => bail!(Duplicate(why)),
                Admission::Pending => {
                    format!(
                        "it has not yet accepted this minion's key, {fingerprint}; run there: brine-key -a {key_pattern}"
                    )
                }
                Admission::Rejected => {
                    format!(
                        "it has rejected the key of {id}; to undo that, run there: brine-key -a {key_pattern} --include-rejected"
                    )
                }
                Admission::Denied => format!(
                    "it has denied this minion's key, {fingerprint}, because it knows {id} by another; if this is \
                     the true {id}, run there: brine-key -a {key_pattern} --include-denied"
                ),
            })?;
        }
    }

    async fn handshake(
        &self,
        address: &Address,
        trusted: Option<&[KeyDigest]>,
        accept_master: impl FnOnce(&MasterIdentity) -> Result<(), String>,
    ) -> Result<(Link, SessionKey)> {
        let (connection, mut session_key) = (brine_transport::dial(address).await?, None);
        let verify = |key, hello: &Hello<MasterIdentity>| {
            let verified = self.trust.verify(address, key, hello);
            session_key = Some(verified.map_err(|error| format!("{error:#}"))?);
            accept_master(&hello.who)
        };
        let (remote, session) = self.credentials.call_if(connection, trusted, verify).await?;
        let link = Link { address: address.clone(), master: remote.who, session };
        Ok((link, session_key.context("its key was not checked")?))
    }
}

/// Whether the error is typical of a master that is stopping or starting.
pub(super) fn is_restart(error: &anyhow::Error) -> bool {
    let from_call = || match error.downcast_ref()? {
        CallError::Link(error) => Some(error),
        _ => None,
    };
    matches!(
        error.downcast_ref().or_else(from_call),
        Some(LinkError::Closed | LinkError::SignOn(SignOnError::NotReady))
    )
}
