//! What all backends share: the resources that they are given, and the channel for their returns.

use brine_runtime::function::Return;
use brine_wire::value::Map;
use brine_wire::{Call, Record, ResourceType};
use tokio::sync::mpsc;

pub(super) const PING: &str = "test.ping";

/// One resource, as read from its source.
#[derive(Clone)]
pub(crate) struct Resource {
    /// Identifies this resource's return to the caller.
    pub(crate) index: u32,
    pub(crate) id: String,
    pub(crate) packed: Vec<u8>,
}

impl Resource {
    pub(crate) fn grains(&self, rtype: &ResourceType) -> Map {
        Record { id: &self.id, packed: &self.packed }.grains(rtype)
    }
}

/// The function is not supported by the resources that got no return.
#[derive(Debug)]
pub(crate) struct Unsupported;

pub(crate) type ReturnSender = mpsc::Sender<(u32, Return)>;

pub(super) fn is_grains_call(call: &Call) -> bool {
    call.function.starts_with("grains.")
}
