//! Execution functions that run on the minion's own host, with one file per module.

mod beacons;
mod blocking_context;
mod cmd;
mod config;
mod context;
mod cp;
mod cron;
mod disk;
mod doctor;
mod environ;
mod event;
mod file;
mod git;
mod grains;
mod group;
mod jobs;
mod log;
mod masters;
mod matching;
mod mine;
mod network;
mod pillar;
mod pkg;
mod plan;
mod refresh;
mod request;
mod restrictions;
mod schedule;
mod service;
mod slsutil;
mod snapshot;
mod state;
mod status;
mod sys;
mod tasks;
mod test;
mod user;

use anyhow::Result;
pub(crate) use blocking_context::{Blocking, BlockingContext, BlockingFunction};
use brine_runtime::function::{FunctionDef, FunctionFuture, Table};
use brine_wire::Call;
use brine_wire::value::Value;
pub(crate) use cmd::{
    Exit, ProcessSpec, Program, RemoteCommand, Script, SystemCommand, leave_commands_running,
    split_words, which,
};
pub(crate) use context::{CallContext, Origin, Process};
pub(crate) use cp::Url;
pub(crate) use doctor::{DOCTOR, Finding};
pub(crate) use matching::resolve_pillar_terms;
pub(crate) use mine::{MineSettings, mine_errors, run_mine_updates, sync_mine};
pub(crate) use pillar::{PillarCache, PillarSettings, fetch_first_pillar, sync_pillar};
pub(crate) use restrictions::check_allowed;
use serde::{Deserialize, Serialize};
pub(crate) use snapshot::{NoPillar, RunSnapshot};

const FUNCTIONS: Table<CallContext, Return> = Table(&[
    beacons::FUNCTIONS,
    cmd::FUNCTIONS,
    config::FUNCTIONS,
    cp::FUNCTIONS,
    cron::FUNCTIONS,
    disk::FUNCTIONS,
    doctor::FUNCTIONS,
    environ::FUNCTIONS,
    event::FUNCTIONS,
    file::changes::FUNCTIONS,
    file::edits::FUNCTIONS,
    file::edits::SHARED_WITH_STATES,
    file::queries::FUNCTIONS,
    git::FUNCTIONS,
    grains::FUNCTIONS,
    group::FUNCTIONS,
    jobs::FUNCTIONS,
    log::FUNCTIONS,
    masters::FUNCTIONS,
    matching::FUNCTIONS,
    mine::FUNCTIONS,
    network::FUNCTIONS,
    pillar::FUNCTIONS,
    pkg::FUNCTIONS,
    plan::FUNCTIONS,
    refresh::FUNCTIONS,
    schedule::FUNCTIONS,
    service::FUNCTIONS,
    slsutil::FUNCTIONS,
    state::FUNCTIONS,
    status::FUNCTIONS,
    sys::FUNCTIONS,
    test::FUNCTIONS,
    user::FUNCTIONS,
]);

pub(crate) type HostFunction = FunctionDef<CallContext, Return>;

/// A function's result. A nonzero `retcode` is a failure.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Return {
    pub(crate) value: Value,
    pub(crate) retcode: i32,
}

impl Return {
    pub(crate) fn ok(value: impl Into<Value>) -> Self {
        Self { value: value.into(), retcode: 0 }
    }

    pub(crate) fn failure(text: String) -> Self {
        Self { value: text.into(), retcode: 1 }
    }
}

/// Runs a function and masks the secrets in its return. Dropping the future cancels the function
/// and anything it started.
pub(crate) async fn run(call: Call, ctx: CallContext) -> Return {
    if let Err(error) = check_allowed(&call, &ctx).await {
        return Return::failure(format!("ERROR: {error:#}"));
    }
    let mut outcome = match start(&call, ctx.clone()) {
        Ok(running) => {
            running.await.unwrap_or_else(|error| Return::failure(format!("ERROR: {error:#}")))
        }
        Err(error) => Return::failure(format!("{error:#}")),
    };
    pillar::mask_secrets(&mut outcome.value, &call, &ctx).await;
    outcome
}

pub(crate) fn all() -> impl Iterator<Item = &'static HostFunction> {
    FUNCTIONS.entries()
}

/// Looks up a function. The error suggests a similar name.
pub(crate) fn find(name: &str) -> Result<&'static HostFunction> {
    FUNCTIONS.find(name)
}

/// Binds the arguments and starts the function. On error, nothing has run.
fn start(call: &Call, ctx: CallContext) -> Result<FunctionFuture<Return>> {
    FUNCTIONS.start(call, ctx.for_call(call))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use brine_runtime::function::MINION_MODULES;

    #[test]
    fn masters_know_the_modules_that_a_minion_has() {
        let modules = super::all().filter_map(|function| function.name.split('.').next());
        assert_eq!(BTreeSet::from_iter(modules), MINION_MODULES.into());
    }
}
