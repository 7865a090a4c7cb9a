//! Decides whether a caller that has signed on is let in, and keeps it waiting until it is.

use std::time::Duration;

use brine_common::transport::{Connection, Credentials, Incoming, LinkError, Remote, Session};
use brine_wire::events::tag_part;
use brine_wire::relay::Challenge;
use brine_wire::value::json;
use brine_wire::{
    Admission, Epoch, InstanceId, MasterIdentity, MinionClaim, MinionId, ToMaster, ToMinion,
};
use tokio::sync::watch;

use super::SessionSettings;
use super::key_listeners::Listening;
use super::roster::{Conflict, Seat, Service};
use crate::cluster::View;
use crate::keys::{self, Standing};
use crate::service::Master;
use crate::vitals;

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
    _listening: Option<Listening>,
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
    settings: &SessionSettings,
    master: &Master,
) -> Result<Admitted, LinkError> {
    let (remote, mut session): (Remote<MinionClaim>, MinionSession) =
        credentials.answer(connection).await?;
    let id = remote.who.id.clone();
    let listening = remote.who.service.map(|_| {
        let known = credentials.key_version().filter(|_| remote.follows_rotations);
        master.roster.key_listeners().add(id.clone(), session.sender.clone(), known)
    });
    // It was not yet listed when the others were told of a new key, so it must sign on again.
    if credentials.key_version() != Some(master.cluster.look(View::key_version)) {
        return Err(LinkError::Dropped);
    }
    let fire = |act: &str| {
        if act == "accept" { &vitals::SIGN_ONS } else { &vitals::SIGN_ONS_UNACCEPTED }.add(1);
        if settings.auth_events {
            let (result, key) = (matches!(act, "accept" | "pend"), remote.key.to_string());
            let body = json!({"result": result, "act": act, "id": remote.who.id, "pub": key});
            master.events.publish("salt/auth".into(), body);
        }
    };
    let mut standing = match keys::present(id.clone(), remote.key, master).await {
        Ok(standing) => standing,
        Err(why) => return refuse(session, Admission::Refused(format!("{why:#}"))).await,
    };
    let epoch = await_acceptance(&mut session, &mut standing, fire).await?;

    let let_in = || {
        fire("accept");
        session.sender.admit();
        session.sender.notify(Admission::Accepted);
    };
    let mut seat = None;
    if let Some(instance) = remote.who.service {
        let (address, release) = (remote.address.clone(), remote.release.clone());
        let service = Service { instance, address, release, sender: session.sender.clone() };
        if let Some(conflict) = master.roster.challenge(&id, &service).await {
            return refuse(session, Admission::Duplicate(conflict)).await;
        }
        match master.roster.seat(&id, service, let_in).await {
            Ok((taken, conflict)) => {
                seat = Some(taken);
                master.registry.attach(&id, epoch, session.sender.clone());
                if let Some(conflict) = conflict {
                    report(&conflict, master);
                }
            }
            Err(conflict) => {
                report(&conflict, master);
                return refuse(session, Admission::Duplicate(conflict.to_string())).await;
            }
        }
    } else {
        let_in();
    }
    let service = remote.who.service;
    Ok(Admitted { id, epoch, service, session, standing, _seat: seat, _listening: listening })
}

/// A caller that is not accepted stays connected, so that it is in the moment that it is.
async fn await_acceptance(
    session: &mut MinionSession,
    standing: &mut watch::Receiver<Standing>,
    fire: impl Fn(&str),
) -> Result<Epoch, LinkError> {
    loop {
        let (admission, act) = match *standing.borrow_and_update() {
            Standing::Accepted(epoch) => return Ok(epoch),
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

/// Answers a peer that another service with the id of one here has come to.
pub(crate) async fn defend(challenge: Challenge, master: &Master) -> Option<String> {
    let conflict = master.roster.defend(challenge).await?;
    report(&conflict, master);
    Some(conflict.to_string())
}

/// Tells the operator and the service that is kept, once for each rival.
fn report(conflict: &Conflict, master: &Master) {
    let Conflict { id, kept, refused, is_new: true } = conflict else { return };
    tracing::warn!("{conflict}");
    let body = json!({"id": id, "kept": kept.address, "refused": refused});
    master.events.publish(format!("brine/minion/{}/conflict", tag_part(id)), body);
    kept.sender.notify(Admission::Contested(conflict.to_string()));
}

async fn refuse(mut session: MinionSession, refusal: Admission) -> Result<Admitted, LinkError> {
    session.sender.notify(refusal);
    let _ = tokio::time::timeout(LAST_WORD, session.receive()).await;
    Err(LinkError::Dropped)
}
