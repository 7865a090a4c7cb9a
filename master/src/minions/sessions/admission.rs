//! Decides whether a minion that has signed on is admitted, and keeps it waiting while its key is
//! not accepted.

use std::time::Duration;

use brine_transport::{Connection, Credentials, Incoming, LinkError, Remote, Session};
use brine_wire::minion::events::escape_tag_part;
use brine_wire::peer::relay::CheckDuplicate;
use brine_wire::value::json;
use brine_wire::{
    Admission, Epoch, InstanceId, MasterIdentity, MinionClaim, MinionId, ToMaster, ToMinion,
};
use tokio::sync::watch;

use super::connections::{Conflict, ConnectionGuard, MinionDaemon};
use super::key_listeners::KeyListenerGuard;
use super::{Connections, Sessions};
use crate::cluster::membership::View;
use crate::events::EventLog;
use crate::metrics;
use crate::minions::keys::KeyStatus;

/// How long a refusal has to reach the minion before the connection is closed.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(2);

type MinionSession = Session<ToMinion, ToMaster>;

/// The session of a minion whose key is accepted. Only [`admit`] creates one.
pub(crate) struct Admitted {
    id: MinionId,
    epoch: Epoch,
    /// The minion daemon's instance id. `None` for a one-shot call.
    daemon: Option<InstanceId>,
    session: MinionSession,
    status: watch::Receiver<KeyStatus>,
    _connection: Option<ConnectionGuard>,
    _key_listener: Option<KeyListenerGuard>,
}

impl Admitted {
    pub(crate) fn id(&self) -> &MinionId {
        &self.id
    }

    pub(crate) fn epoch(&self) -> Epoch {
        self.epoch
    }

    pub(crate) fn daemon(&self) -> Option<InstanceId> {
        self.daemon
    }

    /// Receives the next request. Fails as soon as the key's status changes, even if requests are
    /// queued.
    pub(super) async fn receive(&mut self) -> Result<Incoming<ToMaster>, LinkError> {
        tokio::select! {
            biased;
            _ = self.status.changed() => Err(LinkError::Dropped),
            incoming = self.session.receive() => incoming,
        }
    }
}

pub(super) async fn admit(
    connection: Connection,
    credentials: &Credentials<MasterIdentity>,
    Sessions { settings, cluster, raft, keys, connections, registry, events }: &Sessions,
) -> Result<Admitted, LinkError> {
    let (remote, mut session): (Remote<MinionClaim>, MinionSession) =
        credentials.respond(connection).await?;
    let id = remote.who.id.clone();
    let key_listener = remote.who.instance.map(|_| {
        let known = credentials.key_version().filter(|_| remote.follows_rotations);
        connections.key_listeners().add(id.clone(), session.sender.clone(), known)
    });
    // The master key changed before this session was registered for announcements, so it must sign
    // on again.
    if credentials.key_version() != Some(cluster.with_view(View::key_version)) {
        return Err(LinkError::Dropped);
    }
    let fire = |act: &str| {
        if act == "accept" { &metrics::SIGN_ONS } else { &metrics::SIGN_ONS_UNACCEPTED }.inc();
        if settings.auth_events {
            let (result, key) = (matches!(act, "accept" | "pend"), remote.key.to_string());
            let body = json!({"result": result, "act": act, "id": remote.who.id, "pub": key});
            events.publish("salt/auth".into(), body);
        }
    };
    let mut status = match keys
        .present(id.clone(), (remote.key, remote.address.as_str()), cluster, raft)
        .await
    {
        Ok(status) => status,
        Err(why) => return refuse(session, Admission::Refused(format!("{why:#}"))).await,
    };
    let epoch = tokio::select! {
        epoch = await_acceptance(&mut session, &mut status, fire) => epoch?,
        never = keys.retry_acceptance(&id, remote.key, raft) => match never {},
    };

    let on_admit = || {
        fire("accept");
        session.sender.admit();
        session.sender.notify(Admission::Accepted);
    };
    let mut guard = None;
    if let Some(instance) = remote.who.instance {
        let (address, release) = (remote.address.clone(), remote.release.clone());
        let daemon = MinionDaemon { instance, address, release, sender: session.sender.clone() };
        if let Some(conflict) = connections.challenge(&id, &daemon).await {
            return refuse(session, Admission::Duplicate(conflict)).await;
        }
        match connections.register(&id, daemon, on_admit).await {
            Ok((taken, conflict)) => {
                guard = Some(taken);
                registry.attach(&id, epoch, session.sender.clone());
                if let Some(conflict) = conflict {
                    report_conflict(&conflict, events);
                }
            }
            Err(conflict) => {
                report_conflict(&conflict, events);
                return refuse(session, Admission::Duplicate(conflict.to_string())).await;
            }
        }
    } else {
        on_admit();
    }
    let daemon = remote.who.instance;
    Ok(Admitted {
        id,
        epoch,
        daemon,
        session,
        status,
        _connection: guard,
        _key_listener: key_listener,
    })
}

/// A minion that is not accepted stays connected, so that it is admitted as soon as its key is
/// accepted.
async fn await_acceptance(
    session: &mut MinionSession,
    status: &mut watch::Receiver<KeyStatus>,
    fire: impl Fn(&str),
) -> Result<Epoch, LinkError> {
    loop {
        let (admission, act) = match *status.borrow_and_update() {
            KeyStatus::Accepted(epoch) => return Ok(epoch),
            KeyStatus::Pending => (Admission::Pending, "pend"),
            KeyStatus::Rejected => (Admission::Rejected, "reject"),
            KeyStatus::Denied => (Admission::Denied, "denied"),
            KeyStatus::Unknown => return Err(LinkError::Dropped),
        };
        fire(act);
        session.sender.notify(admission);
        tokio::select! {
            changed = status.changed() => changed.map_err(|_| LinkError::Dropped)?,
            incoming = session.receive() => return incoming.and(Err(LinkError::Flooded)),
        }
    }
}

/// Handles a peer's challenge: a second daemon with the id of a local one has connected there.
/// Returns the conflict if the local one wins.
pub(crate) async fn handle_challenge(
    challenge: CheckDuplicate,
    connections: &Connections,
    events: &EventLog,
) -> Option<String> {
    let conflict = connections.handle_challenge(challenge).await?;
    report_conflict(&conflict, events);
    Some(conflict.to_string())
}

/// Reports a conflict to the operator and to the daemon that is kept, once per duplicate.
fn report_conflict(conflict: &Conflict, events: &EventLog) {
    let Conflict { id, kept, refused, is_new: true } = conflict else { return };
    tracing::warn!("{conflict}");
    let body = json!({"id": id, "kept": kept.address, "refused": refused});
    events.publish(format!("brine/minion/{}/conflict", escape_tag_part(id)), body);
    kept.sender.notify(Admission::Contested(conflict.to_string()));
}

async fn refuse(mut session: MinionSession, refusal: Admission) -> Result<Admitted, LinkError> {
    session.sender.notify(refusal);
    let _ = tokio::time::timeout(REFUSAL_TIMEOUT, session.receive()).await;
    Err(LinkError::Dropped)
}
