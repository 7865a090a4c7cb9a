//! How the reactor makes requests of its own master.

use anyhow::Result;
use brine_access::Principal;
use brine_wire::Call;
use brine_wire::minion::jobs::Jid;
use brine_wire::value::Value;
use futures_util::future::BoxFuture;

use crate::automation::wheel::WheelCall;
use crate::jobs::ReactionJob;

/// Completes once a submitted job is durable. It must be polled for a failed write to be retried.
pub(crate) type JobStored = BoxFuture<'static, ()>;

/// Runs reactions through the master's API, which is a higher layer.
pub(crate) trait ApiClient: Send + Sync {
    /// Submits a job without waiting for the disk, so that jobs start in call order and share
    /// fsyncs.
    fn job(&self, principal: Principal, job: ReactionJob) -> BoxFuture<'_, Result<JobStored>>;

    /// Returns a runner's reply as one value. A reply of more than `max_bytes`, or any reply if
    /// that is `None`, is replaced with `VALUE_TRIMMED`. A reaction gives the jid, and then
    /// publishes the event itself.
    fn runner(
        &self,
        principal: Principal,
        call_and_jid: (Call, Option<Jid>),
        max_bytes: Option<usize>,
    ) -> BoxFuture<'_, Result<Value>>;

    /// Runs a wheel function, which publishes its own events.
    fn wheel(&self, principal: Principal, call: WheelCall) -> BoxFuture<'_, Result<Value>>;
}

/// Says whether there is a runner with this name.
pub(crate) type RunnerExists = fn(&str) -> bool;
