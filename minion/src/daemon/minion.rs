//! The handles that the daemon's links and its shutdown share.

use brine_outbox::Outbox;

use crate::client::Links;
use crate::exec::CallContext;
use crate::jobs::Jobs;
use crate::resources::Backends;
use crate::resources::inventory::Inventories;

#[derive(Clone)]
pub(super) struct Minion {
    /// The context of the daemon's own calls.
    pub(super) ctx: CallContext,
    pub(super) inventories: Inventories,
    pub(super) outbox: Outbox,
    pub(super) jobs: Jobs,
    pub(super) links: Links,
    pub(super) backends: Backends,
}
