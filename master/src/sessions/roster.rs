//! The minion services that are connected to this master.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use brine_common::transport::Sender;
use brine_wire::{InstanceId, MinionId, Probe, ToMinion};

/// How long a service has to show that it is alive when another claims its place.
const PROBE_LIMIT: Duration = Duration::from_secs(2);

/// One session of a minion's service.
#[derive(Clone)]
pub(super) struct Service {
    pub(super) instance: InstanceId,
    pub(super) address: String,
    pub(super) release: String,
    pub(super) sender: Sender<ToMinion>,
}

/// A service has several sessions while an old one has not yet timed out, or if it knows this
/// master by two names. The newest is the one that is used.
#[derive(Clone, Default)]
pub(crate) struct Roster(Arc<Mutex<HashMap<MinionId, Vec<Service>>>>);

impl Roster {
    /// The way to a minion's service, if it is connected.
    pub(crate) fn sender(&self, id: &MinionId) -> Option<Sender<ToMinion>> {
        self.newest(id).map(|service| service.sender)
    }

    /// The release that a connected minion's service runs.
    pub(crate) fn release(&self, id: &MinionId) -> Option<String> {
        self.newest(id).map(|service| service.release)
    }

    /// Another live service under the same id, such as a cloned machine. One that only seems to be
    /// there, as after a power cut, is put out.
    pub(super) async fn rival(&self, id: &MinionId, newcomer: &Service) -> Option<Service> {
        while let Some(seated) =
            self.newest(id).filter(|seated| seated.instance != newcomer.instance)
        {
            if let Ok(Ok(())) =
                tokio::time::timeout(PROBE_LIMIT, seated.sender.call(Probe {})).await
            {
                return Some(seated);
            }
            seated.sender.close();
        }
        None
    }

    /// Lists the session until the seat is dropped.
    pub(super) fn seat(&self, id: &MinionId, service: Service) -> Seat {
        let seat = Seat { roster: self.clone(), id: id.clone(), sender: service.sender.clone() };
        let mut services = self.lock();
        let sessions = services.entry(id.clone()).or_default();
        // Two services that came at one moment have each found no rival. The loser comes again.
        sessions
            .iter()
            .filter(|other| other.instance != service.instance)
            .for_each(|other| other.sender.close());
        sessions.push(service);
        seat
    }

    fn newest(&self, id: &MinionId) -> Option<Service> {
        self.lock().get(id)?.iter().rfind(|service| !service.sender.is_closed()).cloned()
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<MinionId, Vec<Service>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) struct Seat {
    roster: Roster,
    id: MinionId,
    sender: Sender<ToMinion>,
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut services = self.roster.lock();
        let Some(sessions) = services.get_mut(&self.id) else { return };
        sessions.retain(|service| !service.sender.same(&self.sender));
        if sessions.is_empty() {
            services.remove(&self.id);
        }
    }
}
