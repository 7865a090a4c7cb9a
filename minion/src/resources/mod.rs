//! Functions on resources. The inventory answers `grains.*`; the rest goes to whatever reaches the
//! resources of the type. Nothing here runs a function on the minion's own host.

mod driver;
mod listed;
pub(crate) mod selection;
mod ssh;

use std::collections::BTreeMap;
use std::sync::Arc;

use brine_common::live::Live;
use brine_wire::register::Functions;
use brine_wire::value::Map;
use brine_wire::{Call, Record, ResourceType};
use tokio::sync::mpsc;

use self::driver::Driver;
pub(crate) use self::ssh::Ssh;
use crate::config::Config;
use crate::functions::{Remote, Return};
use crate::sources::Source;

const PING: &str = "test.ping";

/// One resource, as its source gave it.
pub(crate) struct Resource {
    /// What its answer is sent under.
    pub(crate) index: u32,
    pub(crate) id: String,
    pub(crate) packed: Vec<u8>,
}

impl Resource {
    fn grains(&self, rtype: &ResourceType) -> Map {
        Record { id: &self.id, packed: &self.packed }.grains(rtype)
    }
}

/// The resources that got no answer do not have the function.
#[derive(Debug)]
pub(crate) struct Lacking;

type Answers = mpsc::Sender<(u32, Return)>;

/// The way to the resources of each type. All jobs share it, and so share its limits.
#[derive(Clone)]
pub(crate) struct Resources(Live<BTreeMap<ResourceType, Arc<Way>>>);

enum Way {
    /// Only what the inventory lists is known of them.
    Inventory,
    Driver(Driver),
    Ssh(Ssh),
}

impl Resources {
    /// Needs a runtime. No program is started before a function needs it.
    pub(crate) fn new(config: &Config) -> Self {
        let resources = Self(Live::default());
        config.sources.get().iter().for_each(|(rtype, source)| resources.set(rtype, Some(source)));
        resources
    }

    /// Changes the way to one type. The jobs that are running keep the old one.
    pub(crate) fn set(&self, rtype: &ResourceType, source: Option<&Source>) {
        let way = match source.and_then(Source::driver) {
            Some(settings) => Way::Driver(Driver::new(rtype.clone(), settings.clone())),
            None => source.and_then(Source::ssh).cloned().map_or(Way::Inventory, Way::Ssh),
        };
        let mut ways = BTreeMap::clone(&self.0.get());
        ways.insert(rtype.clone(), Arc::new(way));
        self.0.replace(ways);
    }

    /// Runs a function on resources of one type, and sends one answer for each as it comes, or none
    /// if the type lacks the function. Dropping the future starts no more of them. The parts of one
    /// job share one `call`.
    pub(crate) async fn run(
        &self,
        rtype: &ResourceType,
        call: Arc<Call>,
        resources: Vec<Resource>,
        answers: Answers,
    ) -> Result<(), Lacking> {
        let way = self.0.get().get(rtype).cloned();
        match way.as_deref() {
            Some(Way::Driver(driver)) if !is_of_grains(&call) => {
                driver.run(call, resources, answers).await
            }
            Some(Way::Ssh(ssh)) if !is_of_grains(&call) => ssh.run(&call, resources, answers).await,
            _ => listed::run(rtype, &call, resources, answers).await,
        }
    }
}

fn is_of_grains(call: &Call) -> bool {
    call.function.starts_with("grains.")
}

/// All the functions of a source's type, if they are known without asking a driver.
pub(crate) fn functions(source: &Source) -> Option<Functions> {
    let own = match source.driver() {
        Some(driver) => driver.functions.as_ref()?.iter().map(String::as_str).collect(),
        None if source.ssh().is_some() => Remote::functions().chain([PING]).collect(),
        None => vec![PING],
    };
    Functions::new(own.into_iter().chain(listed::GRAIN_FUNCTIONS))
}
