//! Events that every master logs independently about the same change.

use std::time::Duration;

use brine_runtime::clock::Timestamp;
use brine_wire::minion::reactions::{MAX_EVENT_AGE, ReactionKey};
use brine_wire::value::Value;

use super::EventLog;

impl EventLog {
    /// Marks these events as history while `is_joining` returns true, because a joining master
    /// discovers changes that the cluster announced long ago.
    pub(crate) fn mark_as_history_while(
        &self,
        is_joining: impl Fn() -> bool + Send + Sync + 'static,
    ) {
        self.0.is_joining.get_or_init(|| Box::new(is_joining));
    }

    /// Like [`publish`](Self::publish), but events with the same tag, `time` and `change` trigger
    /// only one reaction across all masters. An event too old to deduplicate triggers none.
    pub(crate) fn publish_shared(&self, tag: String, mut data: Value, time: u64, change: &str) {
        let key = ReactionKey::first_at(Duration::from_micros(time)).derive(time.to_le_bytes());
        data["reaction_key"] = key.derive(&tag).derive(change).to_string().into();
        let is_joining = self.0.is_joining.get().is_some_and(|is_joining| is_joining());
        if is_joining || Timestamp::now().since(Timestamp(time)) > MAX_EVENT_AGE {
            data["history"] = true.into();
        }
        self.publish(tag, data);
    }
}
