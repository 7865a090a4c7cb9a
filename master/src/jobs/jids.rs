//! Gives out jids, which exist before their jobs do, so that the audit log can name them.

use std::sync::{Arc, Mutex};

use brine_runtime::clock::Timestamp;
use brine_runtime::locked::Locked;
use brine_wire::minion::jobs::Jid;

use crate::cluster::membership::Cluster;

/// Jids are microsecond timestamps. Each member uses its own remainder modulo this, so jids never
/// collide.
const STRIDE: u64 = 64;

#[derive(Clone)]
pub(super) struct Jids {
    cluster: Cluster,
    /// The first jid of this process, and the last of this master.
    given: Arc<Mutex<(Option<Jid>, Jid)>>,
}

impl Jids {
    pub(super) fn new(cluster: &Cluster) -> Self {
        Self { cluster: cluster.clone(), given: Arc::new(Mutex::new((None, Jid(0)))) }
    }

    pub(super) fn next(&self) -> Jid {
        let member_index = self
            .cluster
            .with_view(|view| view.member_list()?.members.keys().position(|it| *it == view.store));
        let (first, last) = &mut *self.given.locked();
        let earliest = Timestamp::now().0.max(last.0 + 1);
        *last =
            Jid(member_index
                .map_or(earliest, |index| earliest.next_multiple_of(STRIDE) + index as u64));
        first.get_or_insert(*last);
        *last
    }

    /// Makes every later jid higher than this stored one, even if the clock was set back.
    pub(super) fn advance_to(&self, jid: Jid) {
        let (_, last) = &mut *self.given.locked();
        *last = jid.max(*last);
    }

    pub(super) fn is_of_this_process(&self, jid: Jid) -> bool {
        self.given.locked().0.is_some_and(|first| jid >= first)
    }
}
