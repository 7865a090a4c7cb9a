//! Decides whether a caller that has signed on is let in, and keeps it waiting until it is.

use std::time::Duration;

use brine_common::transport::{Connection, Credentials, Incoming, LinkError, Remote, Session};
use brine_wire::{
    Admission, Epoch, InstanceId, MasterIdentity, MinionClaim, MinionId, ToMaster, ToMinion,
};
use serde_json::json;
use tokio::sync::watch;

use super::roster::{Seat, Service};
use crate::keys::Standing;
use crate::service::Master;

/// How long a refusal has to reach its caller before the connection is closed.
const LAST_WORD: Duration = Duration::from_secs(2);

type MinionSession = Session<ToMinion, ToMaster>;

/// The session of a minion whose key is accepted. Only [`admit`] makes one.
pub(super) struct Admitted {
    id: MinionId,
    epoch: Epoch,
    /// Absent for a one-shot call.
    service: Option<InstanceId>,
    session: MinionSession,
    standing: watch::Receiver<Standing>,
    _seat: Option<Seat>,
}

impl Admitted {
    pub(super) fn id(&self) -> &MinionId {
        &self.id
    }

    pub(super) fn epoch(&self) -> Epoch {
        self.epoch
    }

    pub(super) fn service(&self) -> Option<InstanceId> {
        self.service
    }

    /// The next request. It fails as soon as the key's standing changes, with requests still queued.
    pub(super) async fn receive(&mut self) -> Result<Incoming<ToMaster>, LinkError> {
        tokio::select! {
            biased;
            _ = self.standing.changed() => Err(LinkError::Dropped),
            incoming = self.session.receive() => incoming,
        }
    }
}

pub(super) async fn admit(
    connection: Connection,
    credentials: &Credentials<MasterIdentity>,
    master: &Master,
) -> Result<Admitted, LinkError> {
    let (remote, mut session): (Remote<MinionClaim>, MinionSession) =
        credentials.answer(connection).await?;
    let id = remote.who.id.clone();
    let mut standing = match master.keys.present(id.clone(), remote.key).await {
        Ok(standing) => standing,
        Err(why) => return refuse(session, why.to_string()).await,
    };
    let epoch = await_acceptance(&mut session, &mut standing, &remote, master).await?;

    let service = remote.who.service.map(|instance| Service {
        instance,
        address: remote.address.clone(),
        release: remote.release.clone(),
        sender: session.sender.clone(),
    });
    if let Some(service) = &service
        && let Some(rival) = master.roster.rival(&id, service).await
    {
        let (first, second) = (rival.address, &service.address);
        let why = format!(
            "two services, at {first} and at {second}, have the id and key of minion {id}; the first is kept"
        );
        tracing::warn!("{why}");
        return refuse(session, why).await;
    }
    session.sender.admit();
    session.sender.notify(Admission::Accepted);
    let seat = service.map(|service| {
        master.registry.attach(&id, epoch, service.sender.clone());
        master.roster.seat(&id, service)
    });
    Ok(Admitted { id, epoch, service: remote.who.service, session, standing, _seat: seat })
}

/// A caller that is not accepted stays connected, so that it is in the moment that it is.
async fn await_acceptance(
    session: &mut MinionSession,
    standing: &mut watch::Receiver<Standing>,
    remote: &Remote<MinionClaim>,
    master: &Master,
) -> Result<Epoch, LinkError> {
    let fire = |act: &str| {
        let result = matches!(act, "accept" | "pend");
        let body = json!({"result": result, "act": act, "id": remote.who.id, "pub": remote.key.to_string()});
        master.events.publish("salt/auth".into(), body);
    };
    loop {
        let (admission, act) = match *standing.borrow_and_update() {
            Standing::Accepted(epoch) => {
                fire("accept");
                return Ok(epoch);
            }
            Standing::Pending => (Admission::Pending, "pend"),
            Standing::Rejected => (Admission::Rejected, "reject"),
            Standing::Denied => (Admission::Denied, "denied"),
            Standing::Unknown => return Err(LinkError::Dropped),
        };
        fire(act);
        session.sender.notify(admission);
        tokio::select! {
            changed = standing.changed() => changed.map_err(|_| LinkError::Dropped)?,
            incoming = session.receive() => return incoming.and(Err(LinkError::Flooded)),
        }
    }
}

async fn refuse(mut session: MinionSession, why: String) -> Result<Admitted, LinkError> {
    session.sender.notify(Admission::Refused(why));
    let _ = tokio::time::timeout(LAST_WORD, session.receive()).await;
    Err(LinkError::Dropped)
}
