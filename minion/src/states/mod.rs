//! State runs on this host: the `state.*` functions, the engine's [`Runtime`](brine_states::Runtime)
//! and the state modules.

mod functions;
mod lock;
mod marker;
mod modules;
mod python;
pub(crate) mod resources;
mod runtime;
pub(crate) mod sync;
mod table;

pub(crate) use functions::{options, run_command};
pub(crate) use lock::{activity, current_run};
pub(crate) use marker::RunMarker;
pub(crate) use table::declared_states;
