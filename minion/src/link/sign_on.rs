//! One attempt to get a session with one master.

use std::time::Duration;

use anyhow::{Result, bail};
use brine_common::key_file;
use brine_common::transport::{self, Address, CallError, Credentials, LinkError, Session};
use brine_wire::sign_on::{Port, SignOnError};
use brine_wire::{
    Admission, InstanceId, MasterIdentity, MinionClaim, MinionId, ToMaster, ToMinion,
};

use super::trust::Trust;
use crate::config::Config;

/// A load balancer gives each try to another member, so a call makes several before it gives up.
const TRIES: u32 = 8;
const BETWEEN_TRIES: Duration = Duration::from_millis(20);

/// This minion, as it presents itself to masters.
#[derive(Debug, Clone)]
pub(crate) struct Caller {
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

/// The master keeps another service with this minion's id and key.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Duplicate(pub(super) String);

impl Caller {
    /// Makes the minion's key if it has none. `service` is absent for a one-shot call.
    pub(crate) fn new(config: &Config, service: Option<InstanceId>) -> Result<Self> {
        let key = key_file::own(&config.paths.pki.join("minion.key"))?;
        let claim = MinionClaim { id: config.id.clone(), service };
        Ok(Self {
            id: config.id.clone(),
            fingerprint: key.public().fingerprint(),
            credentials: Credentials::new(Port::Minions, key, claim, config.masters.heartbeat),
            trust: Trust {
                fingerprints: config.masters.fingerprints.clone(),
                pins: config.paths.pki.join("masters"),
            },
        })
    }

    /// Signs on. While the key is not accepted, `wait` is told why and the session is kept, unless
    /// it returns an error.
    pub(crate) async fn sign_on(
        &self,
        address: &Address,
        mut wait: impl FnMut(String) -> Result<()>,
    ) -> Result<Link> {
        for _ in 1..TRIES {
            match self.sign_on_if(address, |_| Ok(()), &mut wait).await {
                Err(error) if is_restart(&error) => tokio::time::sleep(BETWEEN_TRIES).await,
                outcome => return outcome,
            }
        }
        self.sign_on_if(address, |_| Ok(()), wait).await
    }

    /// One try of [`sign_on`](Self::sign_on). `wanted` is shown the master before that learns who calls.
    pub(super) async fn sign_on_if(
        &self,
        address: &Address,
        wanted: impl FnOnce(&MasterIdentity) -> Result<(), String>,
        mut wait: impl FnMut(String) -> Result<()>,
    ) -> Result<Link> {
        let connection = transport::dial(address).await?;
        let judge =
            |key, who: &MasterIdentity| self.trust.judge(address, key).and_then(|()| wanted(who));
        let (remote, mut session) = self.credentials.call_if(connection, judge).await?;
        let Self { id, fingerprint, .. } = self;
        let word = key_file::match_for(id.as_str());
        loop {
            let ToMinion::Admission(admission) = session.receive().await?.message else {
                bail!("it spoke before it had admitted this minion");
            };
            wait(match admission {
                Admission::Accepted => {
                    return Ok(Link { address: address.clone(), master: remote.who, session });
                }
                Admission::Refused(why) => bail!("it refused the sign-on: {why}"),
                Admission::Duplicate(why) | Admission::Contested(why) => bail!(Duplicate(why)),
                Admission::Pending => {
                    format!(
                        "it has not yet accepted this minion's key, {fingerprint}; run there: brine-key -a {word}"
                    )
                }
                Admission::Rejected => {
                    format!(
                        "it has rejected the key of {id}; to undo that, run there: brine-key -a {word} --include-rejected"
                    )
                }
                Admission::Denied => format!(
                    "it has denied this minion's key, {fingerprint}, because it knows {id} by another; if this is \
                     the true {id}, run there: brine-key -a {word} --include-denied"
                ),
            })?;
        }
    }
}

/// Whether a failure is what a master that is stopping or starting causes.
pub(super) fn is_restart(error: &anyhow::Error) -> bool {
    let of_call = || match error.downcast_ref()? {
        CallError::Link(error) => Some(error),
        _ => None,
    };
    matches!(
        error.downcast_ref().or_else(of_call),
        Some(LinkError::Closed | LinkError::SignOn(SignOnError::NotReady))
    )
}
