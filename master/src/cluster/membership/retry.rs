//! Retries failed replication from a peer while leaving the link up for other components. A full
//! disk on either side therefore does not affect quorum, jobs or presence.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use brine_runtime::locked::Locked;

use super::Peer;

const MIN_DELAY: Duration = Duration::from_millis(20);
const MAX_DELAY: Duration = Duration::from_secs(1);

/// The active warnings. Each disappears when its `Retry` is reset or dropped.
static WARNINGS: Mutex<Vec<Weak<str>>> = Mutex::new(Vec::new());

/// Tracks a run of consecutive failures.
#[derive(Default)]
pub(crate) struct Retry {
    failing_since: Option<Instant>,
    warning: Option<Arc<str>>,
}

impl Retry {
    /// Failures are reported only after this long, because members learn of a new member list at
    /// slightly different times.
    pub(crate) const GRACE: Duration = Duration::from_secs(3);

    /// Records a failure, and sleeps until it is time to retry.
    pub(crate) async fn back_off(
        &mut self,
        what: impl Display,
        peer: &Peer,
        error: &anyhow::Error,
    ) {
        let lasted = self.failing_since.get_or_insert_with(Instant::now).elapsed();
        if lasted > Self::GRACE {
            self.warn(format!("cannot copy {what} from {}: {error:#}", peer.member));
        }
        tokio::time::sleep(lasted.clamp(MIN_DELAY, MAX_DELAY)).await;
    }

    pub(crate) fn reset(&mut self) {
        *self = Self::default();
    }

    /// The warnings of all failures that have outlasted the grace period.
    pub(crate) fn active_warnings() -> BTreeSet<String> {
        WARNINGS.locked().iter().filter_map(|it| Some(it.upgrade()?.to_string())).collect()
    }

    fn warn(&mut self, text: String) {
        if self.warning.as_deref() != Some(&text) {
            tracing::warn!("{text}");
            let mut all = WARNINGS.locked();
            all.retain(|it| it.strong_count() > 0);
            all.push(Arc::downgrade(self.warning.insert(text.into())));
        }
    }
}
