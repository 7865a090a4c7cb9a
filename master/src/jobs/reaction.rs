//! Handles the reactor's request for a job, from resolving the target until the job is durable.

use std::time::{Duration, Instant};

use anyhow::Result;
use brine_access::{Principal, Rights};
use brine_matchers::{TargetKind, TargetSpec};
use brine_runtime::ipc::ReplySink;
use brine_wire::{ResourceType, Scope};
use tokio::time::sleep;

use super::Jobs;
use super::plan::{JobRequest, Plan};
use crate::audit::Unwritable;
use crate::query::fleet::{Resolver, TargetQuery};
use crate::query::targeting::Resolved;

const GRAINS_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The delay before resubmitting a job that could not be stored.
const RESUBMIT_DELAY: Duration = Duration::from_secs(1);

#[derive(Debug, Clone)]
pub(crate) struct ReactionJob {
    pub(crate) target: TargetSpec,
    pub(crate) request: JobRequest,
    /// The minion that sent the event, or that it is about.
    pub(crate) minion: Option<String>,
    /// Until when to wait for that minion's first grains, if the target needs them.
    pub(crate) grains_deadline: Instant,
}

impl ReactionJob {
    async fn resolve(&self, resolver: &Resolver) -> Result<Resolved> {
        // A query's result does not show whether it needed the grains.
        while self.target.kind == TargetKind::Query
            && Instant::now() < self.grains_deadline
            && self.lacks_grains(resolver)
        {
            sleep(GRAINS_POLL_INTERVAL).await;
        }
        loop {
            let query = TargetQuery::evaluate_deterministic(&self.target, resolver).await?;
            let resolved = query.including_hidden().resolve_deterministic().await?;
            let mut undecided = resolved.undecided().iter();
            let is_early = undecided.any(|minion| Some(minion.as_str()) == self.minion.as_deref());
            if !is_early || Instant::now() >= self.grains_deadline {
                return Ok(resolved);
            }
            sleep(GRAINS_POLL_INTERVAL).await;
        }
    }

    /// Whether the event's minion is accepted, and has yet to send its grains.
    fn lacks_grains(&self, resolver: &Resolver) -> bool {
        let accepted = resolver.keys.accepted();
        self.minion.as_deref().and_then(|id| accepted.get(id)).is_some_and(|minion| {
            let scope = Scope { minion: minion.clone(), rtype: ResourceType::minion() };
            resolver.sync_digest.version(&scope).is_none()
        })
    }
}

impl Jobs {
    /// Starts a reaction's job. Sends one `()` once the job is submitted, which fixes its order
    /// among other jobs, and returns once it is durable.
    pub(crate) async fn run_reaction(
        &self,
        (principal, rights): (&Principal, &Rights),
        job: ReactionJob,
        resolver: &Resolver,
        sink: ReplySink,
    ) -> Result<()> {
        let resolver = &resolver.limited_to(rights);
        let resolved =
            resolver.admit(rights, &job.request.call, job.resolve(resolver).await?).await?;
        let plan = self.prepare(principal, job.request, resolved).await?;
        let stored = self.submit_with_retry(plan);
        sink.send(()).await?;
        stored.await;
        Ok(())
    }

    /// Like [`submit`](Self::submit), but retries until the job is stored.
    fn submit_with_retry(&self, mut plan: Plan) -> impl Future<Output = ()> {
        let jid = self.new_jid();
        let mut attempt = self.submit_as(jid, plan.clone());
        async move {
            while let Err(error) = attempt.await {
                if !error.is::<Unwritable>() {
                    plan.entry = None;
                }
                sleep(RESUBMIT_DELAY).await;
                attempt = self.submit_as(jid, plan.clone());
            }
        }
    }
}
