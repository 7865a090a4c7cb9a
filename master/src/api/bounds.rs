//! Bounds what one request can hold, and how many one user can have under way.

use std::time::Duration;

use brine_access::{Principal, Rights, Via};
use brine_runtime::cli::UsageError;
use brine_runtime::ipc::OverLimit;
use brine_wire::value::Value;
use brine_wire::{Call, limits};

use super::request::Request;
use super::slots::{Slot, Slots};
use super::typed::Typed;
use crate::jobs::{JobOptions, JobRequest};

const MAX_WAIT: Duration = Duration::from_secs(u32::MAX as u64);

/// A compound call has each argument in a list, and a keyword also in a map.
const MAX_DEPTH: usize = limits::DEPTH + 2;

/// A quarter of the runtime's blocking threads.
static QUERIES: Slots = Slots::new(128, "runners and queries under way");

/// A runner or a query may hold a blocking thread for as long as its client reads slowly, so one user
/// could otherwise take all that the master has.
pub(super) fn take_slot(
    principal: &Principal,
    rights: &Rights,
    request: &Request,
) -> Result<Option<Slot>, OverLimit> {
    let may_block = match request {
        Request::Typed(request) => !matches!(request, Typed::FollowReturns(_)),
        _ => matches!(request, Request::Run { .. } | Request::RunWithJid(..) | Request::Preview(_)),
    };
    let has_client = matches!(principal.via, Via::Socket | Via::Http | Via::Console);
    let counts = may_block && has_client && !rights.is_full();
    counts.then(|| QUERIES.take(principal.who.account())).transpose()
}

/// Refuses what no command would send. Any user can write a request by hand, and these values would
/// overflow a clock, or be stored in a form that nobody can read back.
pub(super) fn check(request: &Request) -> Result<(), UsageError> {
    match request {
        Request::Job { request, .. } => job(request),
        Request::Run { call, .. } | Request::RunAsync(call) | Request::RunWithJid(call, _) => {
            arguments(call)
        }
        Request::StartRun(call) => arguments(call),
        Request::Rollout { call, options, .. } => arguments(call).and(nesting(options.values())),
        // A step's arguments come from its user's `pillar=`, or from a slot.
        Request::Targets(targets) => arguments(&targets.call),
        Request::KeyedJob(keyed) => arguments(&keyed.call),
        Request::Wheel(wheel) => arguments(&wheel.call),
        _ => Ok(()),
    }
}

fn job(request: &JobRequest) -> Result<(), UsageError> {
    let JobOptions { timeout, queue, batch_wait, .. } = request.options;
    if timeout.max(batch_wait).max(queue.unwrap_or_default()) > MAX_WAIT {
        return Err(UsageError(format!("a job waits at most {} seconds", MAX_WAIT.as_secs())));
    }
    if request.batch.is_some_and(|size| !size.is_valid()) {
        return Err(UsageError("a batch has at least one target, and at most 100%".into()));
    }
    arguments(&request.call)
}

fn arguments(call: &Call) -> Result<(), UsageError> {
    let all = call.args.iter().chain(call.kwargs.iter().map(|(_, argument)| argument));
    nesting(all.map(|argument| &argument.value))
}

fn nesting<'a>(mut values: impl Iterator<Item = &'a Value>) -> Result<(), UsageError> {
    match values.any(|value| value.depth() > MAX_DEPTH) {
        true => Err(UsageError(format!("an argument is nested more than {} deep", limits::DEPTH))),
        false => Ok(()),
    }
}
