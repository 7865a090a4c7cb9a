//! What a part does when it cannot copy from a peer: it tries again, and leaves the link up for the
//! other parts. So a full disk on either side costs no quorum, job or presence.

use std::fmt::Display;
use std::time::{Duration, Instant};

use brine_common::service::Complaint;

use super::Peer;

const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// A run of failures.
#[derive(Default)]
pub(crate) struct Trouble {
    began: Option<Instant>,
    complaint: Complaint,
}

impl Trouble {
    /// A failure counts once it has lasted this long. Members hear of a new roll moments apart.
    pub(crate) const GRACE: Duration = Duration::from_secs(3);

    /// Returns when it is time to try again.
    pub(crate) async fn bear(&mut self, what: impl Display, peer: &Peer, error: &anyhow::Error) {
        let lasted = self.began.get_or_insert_with(Instant::now).elapsed();
        if lasted > Self::GRACE {
            self.complaint.warn(format!("cannot copy {what} from {}: {error:#}", peer.member));
        }
        tokio::time::sleep(lasted.clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
    }

    pub(crate) fn end(&mut self) {
        *self = Self::default();
    }
}
