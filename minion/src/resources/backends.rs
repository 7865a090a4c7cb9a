//! Runs functions on resources. `grains.*` is answered from the inventory, and other functions go
//! to the type's driver or to ssh. Nothing here runs a function on the minion's own host.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use brine_runtime::reloadable::Reloadable;
use brine_system::command::RemoteCommand;
use brine_wire::minion::register::Functions;
use brine_wire::minion::resource_states::{HAS_AGENT, HAS_STATES};
use brine_wire::{Call, ResourceType};
use tokio::sync::Semaphore;

use super::builtin;
use super::driver::Driver;
use super::resource::{PING, Resource, ReturnSender, Unsupported, is_grains_call};
use super::sources::{Source, Sources};
use super::ssh::Ssh;

const INVENTORY_THREADS: u16 = 8;

/// Well below the size of the pool of blocking threads, which the whole minion shares.
const MAX_THREADS: u16 = 128;

/// The backend of each resource type. All jobs share the backends and their concurrency limits.
#[derive(Clone)]
pub(crate) struct Backends(Reloadable<BTreeMap<ResourceType, Arc<Backend>>>);

pub(crate) struct Backend {
    pub(crate) kind: BackendKind,
    /// Limits the calls that take a thread for each resource, such as state runs.
    pub(crate) threads: Arc<Semaphore>,
}

pub(crate) enum BackendKind {
    /// No driver or ssh: only the inventory's data is available.
    Inventory,
    Driver(Driver),
    Ssh(Ssh),
}

impl Backend {
    fn new(kind: BackendKind) -> Self {
        let threads = match &kind {
            BackendKind::Inventory => INVENTORY_THREADS,
            BackendKind::Driver(driver) => driver.settings.concurrency.get(),
            // Hosts that were unreachable last time have as many slots again.
            BackendKind::Ssh(ssh) => ssh.concurrency().get().saturating_mul(2),
        };
        Self { kind, threads: Arc::new(Semaphore::new(threads.min(MAX_THREADS).into())) }
    }

    /// Whether the minion runs `state.*` for these resources.
    pub(crate) fn has_states(&self) -> bool {
        !matches!(&self.kind, BackendKind::Driver(driver) if !driver.settings.has_states())
    }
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
            Some(settings) => BackendKind::Driver(Driver::new(rtype.clone(), settings.clone())),
            None => source
                .and_then(Source::ssh)
                .cloned()
                .map_or(BackendKind::Inventory, BackendKind::Ssh),
        };
        let mut backends = BTreeMap::clone(&self.0.get());
        backends.insert(rtype.clone(), Arc::new(Backend::new(backend)));
        self.0.replace(backends);
    }

    pub(crate) fn get(&self, rtype: &ResourceType) -> Option<Arc<Backend>> {
        self.0.get().get(rtype).cloned()
    }

    /// Whether running the call needs the resources' grains.
    pub(crate) fn needs_grains(&self, rtype: &ResourceType, call: &Call) -> bool {
        call.function != PING
            || !self.get(rtype).is_some_and(|it| matches!(it.kind, BackendKind::Inventory))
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
        let backend = self.get(rtype);
        match backend.as_ref().map(|backend| &backend.kind) {
            Some(BackendKind::Driver(driver)) if !is_grains_call(&call) => {
                driver.run(call, resources, returns).await
            }
            Some(BackendKind::Ssh(ssh)) if !is_grains_call(&call) => {
                ssh.run(&call, resources, returns).await
            }
            _ => builtin::run(rtype, &call, resources, returns).await,
        }
    }
}

/// The functions that a source's type supports, or `None` if only its driver knows.
pub(crate) fn functions(source: &Source) -> Option<Functions> {
    let has_states = source.driver().is_none_or(|driver| driver.has_states());
    let names = match source.driver() {
        Some(driver) => driver.functions.as_ref()?.iter().map(String::as_str).collect(),
        None if source.ssh().is_some() => {
            RemoteCommand::functions().chain([PING, HAS_AGENT]).collect()
        }
        None => vec![PING],
    };
    Functions::new(
        names.into_iter().chain(builtin::GRAIN_FUNCTIONS).chain(has_states.then_some(HAS_STATES)),
    )
}
