//! Handles a client's job request, from resolving the target to streaming the last outcome.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use brine_access::{Principal, Rights};
use brine_matchers::{Target, TargetKind, TargetSpec, Term, Test};
use brine_runtime::daemon::blocking;
use brine_runtime::ipc::{NotFound, ReplySink, TooLarge};
use brine_sls::top_resources::naming_hint;
use brine_wire::minion::jobs::Jid;
use brine_wire::minion::resource_states::StateCall;
use brine_wire::{Scope, codec};
use serde::{Deserialize, Serialize};

use super::calls::is_only_for_minions;
use super::cancel::{Ticket, job_to_kill};
use super::idempotency::Submission;
use super::plan::{self, JobRequest, Plan};
use super::resource_states::StateRule;
use super::{JobHeader, JobViewer, Jobs, MAX_CALL_BYTES, Outcome};
use crate::audit::{Entry, Kind};
use crate::query::fleet::{Resolver, TargetQuery, abbreviated_list};
use crate::query::targeting::Resolved;

/// What the master streams to `brine` about its job.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Progress {
    Started(Jid, Box<JobHeader>),
    Outcomes(Vec<Outcome>),
}

#[derive(Debug, thiserror::Error)]
#[error(
    "No minions matched the target, nor any resource, so nothing was run. `brine --explain` shows why."
)]
pub(crate) struct NoTargets;

impl Jobs {
    /// Starts a job. If there is a ticket, streams outcomes until every target has one.
    pub(crate) async fn run(
        &self,
        (principal, rights): (&Principal, &Rights),
        spec: &TargetSpec,
        request: JobRequest,
        ticket: Option<Ticket>,
        resolver: &Resolver,
        sink: ReplySink,
    ) -> Result<()> {
        if let Some(key) = request.idempotency
            && let Some(jid) = self.started_with(key).await?
        {
            return self.repeat_start(jid, &sink).await;
        }
        let resolver = &resolver.limited_to(rights);
        let query = TargetQuery::evaluate(spec, resolver).await?.including_hidden();
        let listed = listed_ids(&query.target);
        let resolved = resolver.admit(rights, &request.call, query.resolve(&sink).await?).await?;
        if let Some(jid) = job_to_kill(&request.call) {
            let viewer = JobViewer::new(principal, rights, resolver, self);
            let cancel = async {
                viewer.check_cancel(jid).await?;
                // This comes before the job, and so before the job's own entry.
                let entry = Entry::new(principal.into(), Kind::Request, "jobs.cancel");
                self.audit.record(entry.jid(jid)).await?;
                self.cancel(jid).await
            };
            if let Err(error) = cancel.await {
                sink.warn(format!("job {jid} may still start on further targets: {error:#}"))
                    .await?;
            }
        }
        let (resolved, unselected) = remove_selected(listed, resolved).await?;
        let unknown = unknown_among(unselected, resolver).await?;
        if !unknown.is_empty() {
            let ids = abbreviated_list(unknown.iter().map(|id| format!("{id:?}")));
            sink.warn(format!("these listed ids are neither a minion nor a resource: {ids}"))
                .await?;
        }
        let mut plan = self.prepare(principal, request, resolved).await?;
        (plan.header.unknown, plan.ticket) = (unknown, ticket);
        let header = plan.header.clone();
        let (jid, pin) = match self.submit_once(plan).await? {
            Submission::New(job) => job,
            Submission::Earlier(jid) => return self.repeat_start(jid, &sink).await,
        };
        sink.send(Progress::Started(jid, header.clone().into())).await?;
        if ticket.is_some() {
            self.stream_outcomes((jid, pin), header, &sink).await
        } else {
            Ok(())
        }
    }

    /// Plans a job. Fails if the request is too large or there are no targets.
    pub(super) async fn prepare(
        &self,
        principal: &Principal,
        request: JobRequest,
        resolved: Resolved,
    ) -> Result<Plan> {
        check_size(&request)?;
        let Self { sync_digest, connections, epochs, .. } = self.clone();
        let states =
            StateRule::new(&request.call, &resolved, &sync_digest, &self.top_files).await?;
        let mut plan = blocking(move || {
            let function = request.call.function.clone();
            let is_only_for_minions = is_only_for_minions(&request.call);
            let has_function = |scope: &Scope| match is_only_for_minions {
                true => Some(scope.rtype.is_minion()),
                false => sync_digest.has_function(scope, &function),
            };
            let is_connected = |id: &_| connections.instance(id).is_some();
            let states = states.with_grains(&resolved);
            plan::plan(request, &resolved, &states, has_function, |id| epochs.of(id), is_connected)
        })
        .await?;
        plan.attribute_to(principal);
        // Spares are only in this master's memory.
        if plan.header.batch.is_some() && !plan.header.has_spares && self.can_be_taken_over() {
            plan.term = Some(0);
        }
        let function = &plan.header.call.function;
        let why = match plan.header.skipped.values().sum::<u64>() {
            _ if plan.header.targets > 0 => return Ok(plan),
            0 => bail!(NoTargets),
            _ if StateCall::of(&plan.header.call).is_some() => format!(
                "only resources match, and they get {function} only if the target names them by \
                 id or with T@"
            ),
            1 => format!("the resource that matches does not have {function}"),
            skipped => format!("the {skipped} resources that match do not have {function}"),
        };
        bail!(NotFound(format!("nothing was run: {why}{}", naming_hint(function))))
    }
}

pub(super) fn check_size(job: &impl Serialize) -> Result<()> {
    let bytes = codec::encode(job).len();
    ensure!(
        bytes <= MAX_CALL_BYTES,
        TooLarge(format!(
            "the job's target and arguments have {bytes} bytes, and the limit is 3 MiB"
        ))
    );
    Ok(())
}

/// The ids that the target lists explicitly, except under a `not`.
pub(super) fn listed_ids(target: &Target) -> BTreeSet<String> {
    match target {
        Target::Term(Term { text, test: Test::Ids(ids) })
            if ids.len() > 1 || text.starts_with("L@") =>
        {
            ids.keys().filter(|id| !id.is_empty()).cloned().collect()
        }
        Target::And(parts) | Target::Or(parts) => parts.iter().flat_map(listed_ids).collect(),
        Target::Term(_) | Target::Not(_) => BTreeSet::new(),
    }
}

/// Filters `ids` to those that do not exist. An unselected id may exist but be excluded by another
/// term.
pub(super) async fn unknown_among(
    ids: BTreeSet<String>,
    resolver: &Resolver,
) -> Result<BTreeSet<String>> {
    if ids.is_empty() {
        return Ok(ids);
    }
    let list = TargetSpec::new(TargetKind::List, Vec::from_iter(ids.iter().cloned()).join(","));
    let existing = TargetQuery::new(&list, resolver)?.resolve_deterministic().await?;
    Ok(remove_selected(ids, existing).await?.1)
}

pub(super) async fn remove_selected(
    mut ids: BTreeSet<String>,
    resolved: Resolved,
) -> Result<(Resolved, BTreeSet<String>)> {
    if ids.is_empty() {
        return Ok((resolved, ids));
    }
    blocking(move || {
        for entity in resolved.iter() {
            ids.remove(&entity?.id);
        }
        Ok((resolved, ids))
    })
    .await
}
