//! The state engine: applies a tree of SLS files to a target, such as a minion or a resource, which
//! it accesses through a [`Runtime`].
//!
//! A `command` reads the runtime's pillar and files through a `loader`. The `top` file selects SLS
//! files, which `compile` turns into a plan without side effects. `run` executes the plan step by
//! step, and calls the runtime's [`StateFunction`]s.

mod check;
mod command;
mod compile;
mod compiled_run;
mod context;
mod disabled;
mod error;
mod loader;
mod options;
mod read_only;
mod report;
mod run;
mod runtime;
mod state;
mod table;
mod test_states;
pub mod time_zone;
mod top;
mod url;
mod verdict;
mod withheld;

pub use command::{Selection, StateCommand, compile, execute};
pub use compile::Chunk;
pub use compiled_run::CompiledRun;
pub use context::Context;
pub use disabled::DISABLED_GRAIN;
pub use error::StateError;
pub use options::{Options, StateSettings};
pub use report::ReportOptions;
pub use run::{has_slot, is_engine_argument, sources};
pub use runtime::{ImportFailure, Origin, Runtime, ThreadGuard};
pub use state::{ExtraArguments, Outcome, State, StateDef, StateFunction};
pub use table::StateTable;
pub use test_states::test_states;
pub use url::Url;
pub use verdict::conclude_check;
pub use withheld::{Withheld, is_read_only};
