//! Functions on resources.

use std::sync::Arc;

use brine_wire::register::Functions;
use brine_wire::{Call, ResourceType};
use tokio::sync::mpsc;

use crate::config::Config;
use crate::functions::Return;
use crate::sources::Source;

/// One resource, as its source gave it. `brine_wire::Record` reads the grains.
pub(crate) struct Resource {
    /// What its answer is sent under.
    pub(crate) index: u32,
    pub(crate) id: String,
    pub(crate) packed: Vec<u8>,
}

/// The type does not have the function.
#[derive(Debug)]
pub(crate) struct Lacking;

#[derive(Clone)]
pub(crate) struct Resources;

impl Resources {
    pub(crate) fn new(_config: &Config) -> Self {
        Self
    }

    /// Runs a function on resources of one type, and sends one answer for each as it comes, or none
    /// if the type lacks the function. Dropping the future starts no more of them.
    pub(crate) async fn run(
        &self,
        _rtype: &ResourceType,
        call: Arc<Call>,
        resources: Vec<Resource>,
        answers: mpsc::Sender<(u32, Return)>,
    ) -> Result<(), Lacking> {
        if call.function != "test.ping" {
            return Err(Lacking);
        }
        for resource in resources {
            let _ = answers.send((resource.index, Return::ok(true))).await;
        }
        Ok(())
    }
}

/// All the functions of a source's type, if they are known without asking a driver.
pub(crate) fn functions(_source: &Source) -> Option<Functions> {
    None
}
