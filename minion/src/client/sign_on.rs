//! Opens a session with one master.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use brine_outbox::DeliveryError;
use brine_runtime::key_file;
use brine_transport::{Address, CallError, Credentials, Incoming, LinkError, Session};
use brine_wire::link::sign_on::{Hello, Port, SignOnError};
use brine_wire::types::rotation::{KeyChange, KeyDigest};
use brine_wire::{
    Admission, InstanceId, MasterIdentity, MinionClaim, MinionId, ToMaster, ToMinion,
};

use super::Masters;
use super::trust::{SessionKey, Trust};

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

/// Why a sign-on failed or a session ended.
#[derive(Debug, thiserror::Error)]
pub(crate) enum SessionError {
    #[error(transparent)]
    Link(#[from] LinkError),
    /// The master already has another daemon with this minion's id and key.
    #[error("{0}")]
    Duplicate(String),
    #[error(transparent)]
    Other(#[from] anyhow::Error),
}

impl SessionError {
    /// Whether the error is typical of a master that is stopping or starting.
    pub(crate) fn is_restart(&self) -> bool {
        matches!(self, Self::Link(LinkError::Closed | LinkError::SignOn(SignOnError::NotReady)))
    }
}

impl From<DeliveryError> for SessionError {
    fn from(error: DeliveryError) -> Self {
        match error {
            DeliveryError::Call(CallError::Link(error)) => Self::Link(error),
            error => Self::Other(error.into()),
        }
    }
}

static HAS_SIGNED_ON: AtomicBool = AtomicBool::new(false);

/// Whether a master has admitted this one-shot call.
pub(crate) fn has_signed_on() -> bool {
    HAS_SIGNED_ON.load(Ordering::Relaxed)
}

impl Connector {
    /// Generates the minion's key if it has none. `instance` is `None` for a one-shot call.
    pub(crate) fn new(masters: &Masters, instance: Option<InstanceId>) -> Result<Self> {
        let key = key_file::load_or_generate(&key_file::minion_key_path(&masters.paths.pki))?;
        let claim = MinionClaim { id: masters.minion.clone(), instance };
        Ok(Self {
            id: masters.minion.clone(),
            fingerprint: key.public().fingerprint(),
            credentials: Credentials::new(Port::Minions, key, claim, masters.heartbeat),
            trust: Trust::new(masters.fingerprints.clone(), masters.paths.pki.join("masters")),
        })
    }

    /// Signs on. While the key is not accepted, calls `on_pending` with the reason and keeps the
    /// session open, unless that returns an error.
    pub(crate) async fn sign_on(
        &self,
        address: &Address,
        mut on_pending: impl FnMut(String) -> Result<()>,
    ) -> Result<Link, SessionError> {
        for _ in 1..MAX_ATTEMPTS {
            match self.try_sign_on(address, |_| Ok(()), &mut on_pending).await {
                Err(error) if error.is_restart() => tokio::time::sleep(RETRY_DELAY).await,
                outcome => {
                    HAS_SIGNED_ON.fetch_or(outcome.is_ok(), Ordering::Relaxed);
                    return outcome.map(|(link, _)| link);
                }
            }
        }
        self.try_sign_on(address, |_| Ok(()), on_pending).await.map(|(link, _)| link)
    }

    /// Makes one sign-on attempt. `accept_master` can reject the master before the minion reveals
    /// its identity.
    pub(crate) async fn try_sign_on(
        &self,
        address: &Address,
        mut accept_master: impl FnMut(&MasterIdentity) -> Result<(), String>,
        mut on_pending: impl FnMut(String) -> Result<()>,
    ) -> Result<(Link, SessionKey), SessionError> {
        let mut trusted = Some(self.trust.trusted_keys(address));
        let (mut link, mut key) = loop {
            let error = match self.handshake(address, trusted.as_deref(), &mut accept_master).await
            {
                Ok(done) => break done,
                Err(error) => error,
            };
            let now = self.trust.trusted_keys(address);
            trusted = match (&error, trusted) {
                // Release 0.1.0 rejects a list of keys with this error.
                (SessionError::Link(LinkError::SignOn(SignOnError::WrongPort)), Some(_)) => None,
                // Another sign-on has learned of a key rotation in the meantime.
                (SessionError::Link(LinkError::Untrusted(_)), Some(requested))
                    if requested != now =>
                {
                    Some(now)
                }
                _ => return Err(error),
            };
        };
        let Self { id, fingerprint, .. } = self;
        let key_pattern = key_file::quote_id(id.as_str());
        loop {
            let Incoming { message, responder } = tokio::select! {
                biased;
                why = key.replaced() => return Err(why.into()),
                incoming = link.session.receive() => incoming?,
            };
            let admission = match message {
                ToMinion::Admission(admission) => admission,
                ToMinion::KeyChange(change) => {
                    responder.finish::<KeyChange>(key.apply_change(change));
                    continue;
                }
                _ => {
                    return Err(
                        anyhow!("it sent a message before it had admitted this minion").into()
                    );
                }
            };
            on_pending(match admission {
                Admission::Accepted => return Ok((link, key)),
                Admission::Refused(why) => {
                    return Err(anyhow!("it refused the sign-on: {why}").into());
                }
                Admission::Duplicate(why) | Admission::Contested(why) => {
                    return Err(SessionError::Duplicate(why));
                }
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
                    "it has denied this minion's key, {fingerprint}, because it has a different key for {id}; if this is \
                     the real {id}, run there: brine-key -a {key_pattern} --include-denied"
                ),
            })?;
        }
    }

    async fn handshake(
        &self,
        address: &Address,
        trusted: Option<&[KeyDigest]>,
        accept_master: impl FnOnce(&MasterIdentity) -> Result<(), String>,
    ) -> Result<(Link, SessionKey), SessionError> {
        let (connection, mut session_key) = (brine_transport::dial(address).await?, None);
        let verify = |key, hello: &Hello<MasterIdentity>| {
            let verified = self.trust.verify(address, key, hello);
            session_key = Some(verified.map_err(|error| format!("{error:#}"))?);
            accept_master(&hello.who)
        };
        let (remote, session) =
            self.credentials.initiate_trusting(connection, trusted, verify).await?;
        let link = Link { address: address.clone(), master: remote.who, session };
        Ok((link, session_key.context("its key was not checked")?))
    }
}
