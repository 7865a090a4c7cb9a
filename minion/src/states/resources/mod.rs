//! States on resources.
//!
//! `dispatch` picks the resources that get a call, and gives each a context of its own. A `run`
//! compiles on the minion, with a `runtime` that cannot act on the minion's host. The minion then
//! passes each state to the `driver`, or the whole run to the agent on a `host`, whose questions
//! get `answers` within its `grants`.

mod answers;
mod dispatch;
mod driver;
mod grants;
mod host;
mod run;
mod runtime;

pub(crate) use dispatch::{Targets, dispatch};
pub(crate) use run::apply_as_agent;
pub(super) use run::run_command;
