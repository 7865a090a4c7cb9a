//! Salt's presence events.

use crate::service::Master;

brine_common::settings! {
    pub(crate) struct PresenceSettings {}
}

/// Runs for ever.
pub(crate) async fn announce_presence(_settings: PresenceSettings, _master: Master) {
    std::future::pending().await
}
