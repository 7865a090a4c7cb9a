//! What a part does when it cannot copy from a peer: it tries again, and leaves the link up for the
//! other parts. So a full disk on either side costs no quorum, job or presence.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use brine_common::locked::Locked;

use super::Peer;

const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// The complaints that have been made. Each is withdrawn when its trouble ends or is dropped.
static COMPLAINTS: Mutex<Vec<Weak<str>>> = Mutex::new(Vec::new());

/// A run of failures.
#[derive(Default)]
pub(crate) struct Trouble {
    began: Option<Instant>,
    complaint: Option<Arc<str>>,
}

impl Trouble {
    /// A failure counts once it has lasted this long. Members hear of a new roll moments apart.
    pub(crate) const GRACE: Duration = Duration::from_secs(3);

    /// Returns when it is time to try again.
    pub(crate) async fn bear(&mut self, what: impl Display, peer: &Peer, error: &anyhow::Error) {
        let lasted = self.began.get_or_insert_with(Instant::now).elapsed();
        if lasted > Self::GRACE {
            self.complain(format!("cannot copy {what} from {}: {error:#}", peer.member));
        }
        tokio::time::sleep(lasted.clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
    }

    pub(crate) fn end(&mut self) {
        *self = Self::default();
    }

    /// What is wrong in each that has outlasted its grace.
    pub(crate) fn lasting() -> BTreeSet<String> {
        COMPLAINTS.locked().iter().filter_map(|it| Some(it.upgrade()?.to_string())).collect()
    }

    fn complain(&mut self, text: String) {
        if self.complaint.as_deref() != Some(&text) {
            tracing::warn!("{text}");
            let mut all = COMPLAINTS.locked();
            all.retain(|it| it.strong_count() > 0);
            all.push(Arc::downgrade(self.complaint.insert(text.into())));
        }
    }
}
