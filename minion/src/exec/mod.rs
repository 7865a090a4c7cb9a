//! Runs execution functions: their registry, and the context through which they reach the grains,
//! the pillar, files, commands and the masters.

pub(crate) mod arguments;
mod blocking_context;
pub(crate) mod command;
pub(crate) mod config_option;
mod context;
mod disabled;
mod dispatch;
pub(crate) mod environment;
mod files;
pub(crate) mod grains;
pub(crate) mod opts;
pub(crate) mod pillar;
pub(crate) mod python;
pub(crate) mod registry;
pub(crate) mod resource;
pub(crate) mod restrictions;
mod settings;
mod snapshot;
mod template;

pub(crate) use blocking_context::BlockingContext;
pub(crate) use context::{CallContext, DaemonHandles, HostRegistry, HostStates, Process};
pub(crate) use disabled::DisabledModules;
pub(crate) use dispatch::{CompoundSettings, run};
pub(crate) use pillar::{PILLAR_FAILURE, PillarCache};
pub(crate) use python::Catalog;
pub(crate) use registry::{HostFunction, functions};
pub(crate) use settings::ExecSettings;
pub(crate) use snapshot::{RunInputs, RunRequest, RunSnapshot, SnapshotError};
