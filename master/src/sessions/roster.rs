//! The minion services that are connected to this master, one for each id.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use brine_common::transport::Sender;
use brine_wire::{Admission, InstanceId, MinionId, Probe, ToMinion};
use tokio::sync::Notify;
use tokio::time::timeout;

/// How long a service has to show that it is alive when another claims its place.
const PROBE_LIMIT: Duration = Duration::from_secs(2);

/// How many of a service's rivals are remembered, so that their retries are not reported again.
const RIVALS: usize = 256;

/// One session of a minion's service.
#[derive(Clone)]
pub(super) struct Service {
    pub(super) instance: InstanceId,
    pub(super) address: String,
    pub(super) release: String,
    pub(super) sender: Sender<ToMinion>,
}

/// Two live services have one id and key, as when a machine was cloned.
pub(super) struct Conflict {
    pub(super) id: MinionId,
    pub(super) kept: Service,
    /// The other's address.
    pub(super) refused: String,
    /// Whether these two meet for the first time.
    pub(super) is_new: bool,
}

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, kept: Service { address: kept, .. }, refused, .. } = self;
        write!(
            f,
            "two services have the id and key of minion {id}: the one at {kept} runs its jobs, and \
             the one at {refused} is turned away; give one of them another id and a new key"
        )
    }
}

#[derive(Clone, Default)]
pub(crate) struct Roster {
    seats: Arc<Mutex<HashMap<MinionId, Occupant>>>,
    changed: Arc<Notify>,
}

struct Occupant {
    service: Service,
    rivals: VecDeque<InstanceId>,
}

impl Roster {
    /// The way to a minion's service, if it is connected.
    pub(crate) fn sender(&self, id: &MinionId) -> Option<Sender<ToMinion>> {
        self.service(id).map(|service| service.sender)
    }

    /// The release that a connected minion's service runs.
    pub(crate) fn release(&self, id: &MinionId) -> Option<String> {
        self.service(id).map(|service| service.release)
    }

    pub(super) fn present(&self) -> BTreeSet<MinionId> {
        self.lock().keys().cloned().collect()
    }

    /// Waits until a seat has been taken or left since this last returned. It is for one task.
    pub(super) async fn changed(&self) {
        self.changed.notified().await;
    }

    /// Lists the session until the seat is dropped. `let_in` runs just before anyone can find it.
    ///
    /// A service has one session with a master, so an occupant that answers is another process,
    /// even with the same instance id, as in a machine that was cloned while it ran. The earlier
    /// of the two is kept. One that only seems to be there, as after a power cut, is put out.
    pub(super) async fn seat(
        &self,
        id: &MinionId,
        newcomer: Service,
        let_in: impl FnOnce(),
    ) -> Result<(Seat, Option<Conflict>), Conflict> {
        loop {
            let (probed, mut is_alive) = (self.service(id), false);
            if let Some(Service { sender, .. }) = &probed {
                is_alive = matches!(timeout(PROBE_LIMIT, sender.call(Probe {})).await, Ok(Ok(())));
            }
            let mut seats = self.lock();
            let mut heir = Occupant { service: newcomer.clone(), rivals: VecDeque::new() };
            let mut conflict = None;
            if let Some(occupant) = seats.get_mut(id).filter(|it| !it.service.sender.is_closed()) {
                if !probed.is_some_and(|probed| probed.sender.same(&occupant.service.sender)) {
                    continue;
                }
                if is_alive {
                    if occupant.service.instance <= newcomer.instance {
                        return Err(occupant.prevail_over(id, &newcomer));
                    }
                    let conflict = conflict.insert(heir.prevail_over(id, &occupant.service));
                    occupant.service.sender.notify(Admission::Duplicate(conflict.to_string()));
                }
                occupant.service.sender.close();
            }
            let_in();
            seats.insert(id.clone(), heir);
            self.changed.notify_one();
            return Ok((
                Seat { roster: self.clone(), id: id.clone(), sender: newcomer.sender },
                conflict,
            ));
        }
    }

    fn service(&self, id: &MinionId) -> Option<Service> {
        Some(self.lock().get(id)?.service.clone()).filter(|service| !service.sender.is_closed())
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<MinionId, Occupant>> {
        self.seats.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Occupant {
    fn prevail_over(&mut self, id: &MinionId, rival: &Service) -> Conflict {
        let is_new = !self.rivals.contains(&rival.instance);
        if is_new {
            self.rivals.truncate(RIVALS - 1);
            self.rivals.push_front(rival.instance);
        }
        Conflict {
            id: id.clone(),
            kept: self.service.clone(),
            refused: rival.address.clone(),
            is_new,
        }
    }
}

pub(super) struct Seat {
    roster: Roster,
    id: MinionId,
    sender: Sender<ToMinion>,
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut seats = self.roster.lock();
        if seats.get(&self.id).is_some_and(|it| it.service.sender.same(&self.sender)) {
            seats.remove(&self.id);
            self.roster.changed.notify_one();
        }
    }
}
