//! Events that each master logs by itself about one and the same change.

use std::time::Duration;

use brine_common::clock::Timestamp;
use brine_wire::reactions::{LONGEST_DELAY, ReactionKey};
use brine_wire::value::Value;

use super::EventLog;

impl EventLog {
    /// While `is_joining` holds, this master finds changes that its cluster has long since announced.
    pub(crate) fn mark_as_history_while(
        &self,
        is_joining: impl Fn() -> bool + Send + Sync + 'static,
    ) {
        self.0.is_joining.get_or_init(|| Box::new(is_joining));
    }

    /// As [`publish`](Self::publish). Events with the same tag, `time` and `change` cause one reaction
    /// among all masters. One whose time is too long ago for that causes none.
    pub(crate) fn publish_shared(&self, tag: String, mut data: Value, time: u64, change: &str) {
        let key = ReactionKey::first_at(Duration::from_micros(time)).and(time.to_le_bytes());
        data["reaction_key"] = key.and(&tag).and(change).to_string().into();
        let is_joining = self.0.is_joining.get().is_some_and(|is_joining| is_joining());
        if is_joining || Timestamp::now().since(Timestamp(time)) > LONGEST_DELAY {
            data["history"] = true.into();
        }
        self.publish(tag, data);
    }
}
