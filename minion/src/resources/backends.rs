//! Runs functions on resources. `grains.*` is answered from the inventory, and other functions go
//! to the type's driver or to ssh. Nothing here runs a function on the minion's own host.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use brine_runtime::reloadable::Reloadable;
use brine_system::command::RemoteCommand;
use brine_wire::minion::register::Functions;
use brine_wire::{Call, ResourceType};

use super::builtin;
use super::driver::Driver;
use super::resource::{PING, Resource, ReturnSender, Unsupported, is_grains_call};
use super::sources::{Source, Sources};
use super::ssh::Ssh;

/// The backend of each resource type. All jobs share the backends and their concurrency limits.
#[derive(Clone)]
pub(crate) struct Backends(Reloadable<BTreeMap<ResourceType, Arc<Backend>>>);

enum Backend {
    /// No driver or ssh: only the inventory's data is available.
    Inventory,
    Driver(Driver),
    Ssh(Ssh),
}

impl Backends {
    /// Must be called within a Tokio runtime. A driver is not started until a function needs it.
    pub(crate) fn new(sources: &Sources) -> Self {
        let backends = Self(Reloadable::default());
        sources.iter().for_each(|(rtype, source)| backends.set(rtype, Some(source)));
        backends
    }

    /// Replaces one type's backend. Running jobs keep the old one.
    pub(crate) fn set(&self, rtype: &ResourceType, source: Option<&Source>) {
        let backend = match source.and_then(Source::driver) {
            Some(settings) => Backend::Driver(Driver::new(rtype.clone(), settings.clone())),
            None => source.and_then(Source::ssh).cloned().map_or(Backend::Inventory, Backend::Ssh),
        };
        let mut backends = BTreeMap::clone(&self.0.get());
        backends.insert(rtype.clone(), Arc::new(backend));
        self.0.replace(backends);
    }

    /// Whether running the call needs the resources' grains.
    pub(crate) fn needs_grains(&self, rtype: &ResourceType, call: &Call) -> bool {
        call.function != PING
            || !matches!(self.0.get().get(rtype).map(|it| &**it), Some(Backend::Inventory))
    }

    /// Runs a function on resources of one type, and sends each resource's return as it arrives.
    /// Sends none if the type does not support the function. Dropping the future stops further
    /// resources from starting. All parts of a job must share one `call`.
    pub(crate) async fn run(
        &self,
        rtype: &ResourceType,
        call: Arc<Call>,
        resources: Vec<Resource>,
        returns: ReturnSender,
    ) -> Result<(), Unsupported> {
        let backend = self.0.get().get(rtype).cloned();
        match backend.as_deref() {
            Some(Backend::Driver(driver)) if !is_grains_call(&call) => {
                driver.run(call, resources, returns).await
            }
            Some(Backend::Ssh(ssh)) if !is_grains_call(&call) => {
                ssh.run(&call, resources, returns).await
            }
            _ => builtin::run(rtype, &call, resources, returns).await,
        }
    }
}

/// The functions that a source's type supports, or `None` if only its driver knows.
pub(crate) fn functions(source: &Source) -> Option<Functions> {
    let names = match source.driver() {
        Some(driver) => driver.functions.as_ref()?.iter().map(String::as_str).collect(),
        None if source.ssh().is_some() => RemoteCommand::functions().chain([PING]).collect(),
        None => vec![PING],
    };
    Functions::new(names.into_iter().chain(builtin::GRAIN_FUNCTIONS))
}
