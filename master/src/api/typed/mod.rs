//! Requests that read the inventory and jobs as typed data, for `/v1` and the console. The runners
//! that show the same as text use this code too.

mod changes;
pub(super) mod jobs;
mod page;
pub(super) mod resources;
pub(super) mod sql;

use anyhow::Result;
use brine_access::{Principal, Rights};
use brine_matchers::TargetSpec;
use brine_runtime::clock::Timestamp;
use brine_runtime::ipc::ReplySink;
use brine_wire::minion::jobs::Jid;
use brine_wire::{MinionId, ResourceType};

pub(crate) use self::changes::{Change, ChangeBatch};
pub(crate) use self::jobs::{Job, Return};
pub(crate) use self::page::{PAGE_BYTES, Page, Paging};
pub(crate) use self::resources::{Count, Resource};
pub(crate) use self::sql::{RowBatch, Table};
use super::Master;
pub(crate) use super::change_reader::ChangeQuery;
use super::request::Request;
use crate::audit::{Entry, Kind};
use crate::jobs::JobViewer;

/// Each variant documents the items of its reply.
#[derive(Debug)]
pub(crate) enum Typed {
    /// One [`Page`] of [`Resource`]s, with all their grains or those at the paths in `fields`.
    Resources { target: TargetSpec, fields: Option<Vec<String>>, paging: Paging },
    /// One [`Resource`].
    Resource { rtype: ResourceType, id: String, minion: Option<MinionId> },
    /// Lists of [`Count`]s, by a grain or else by type.
    Counts { target: TargetSpec, by: Option<String> },
    /// At least one [`RowBatch`].
    Query { sql: String, at: Option<Timestamp> },
    /// One list of [`Table`]s.
    Schema,
    /// One [`ChangeBatch`], with at most this many changes.
    Changes(ChangeQuery, usize),
    /// [`ChangeBatch`]es without end. The first is empty, and comes at once.
    FollowChanges(ChangeQuery),
    /// One [`Job`].
    Job(Jid),
    /// One [`Page`] of [`Return`]s.
    Returns(Jid, Paging),
    /// Lists of [`Return`]s, until each target has been in one. The first comes at once.
    FollowReturns(Jid),
}

impl Typed {
    /// The request in the audit log, under the name of the runner that shows the same.
    pub(super) fn entry(&self, principal: &Principal) -> Entry {
        let named = |fun| Entry::new(principal.into(), Kind::Request, fun);
        match self {
            Self::Resources { target, .. } => named("resource.list").target(&target.text),
            Self::Resource { rtype, id, .. } => {
                named("resource.show_grains").target(&format!("{rtype}:{id}"))
            }
            Self::Counts { target, .. } => named("resource.count").target(&target.text),
            Self::Query { sql, .. } => named("resource.query").detail(sql),
            Self::Schema => named("resource.schema"),
            Self::Changes(..) | Self::FollowChanges(_) => named("resource.changes"),
            Self::Job(jid) => named("jobs.list_job").detail(jid),
            Self::Returns(jid, _) | Self::FollowReturns(jid) => {
                named("jobs.lookup_jid").detail(jid)
            }
        }
    }
}

impl From<Typed> for Request {
    fn from(request: Typed) -> Self {
        Self::Typed(request)
    }
}

/// Every answer is limited to what `rights` let the principal see.
pub(super) async fn execute(
    master: &Master,
    (principal, rights): (&Principal, &Rights),
    request: Typed,
    sink: ReplySink,
) -> Result<()> {
    master.audit.record(request.entry(principal).read_only()).await?;
    let resolver = &master.resolver.limited_to(rights);
    let viewer = || JobViewer::new(principal, rights, &master.resolver, &master.jobs);
    match request {
        Typed::Resources { target, fields, paging } => {
            resources::list(&target, fields, paging, resolver, sink).await
        }
        Typed::Resource { rtype, id, minion } => {
            sink.send(resources::get(rtype, id, minion, resolver).await?).await
        }
        Typed::Counts { target, by } => resources::count(&target, by, resolver, sink).await,
        Typed::Query { sql, at } => sql::query(&sql, at, resolver, sink).await,
        Typed::Schema => {
            resolver.warn_if_no_reach(&sink).await?;
            sink.send(sql::schema(resolver).await?).await
        }
        Typed::Changes(query, limit) => {
            changes::send(query, Some(limit), (master, resolver, principal), sink).await
        }
        Typed::FollowChanges(query) => {
            changes::send(query, None, (master, resolver, principal), sink).await
        }
        Typed::Job(jid) => sink.send(jobs::describe(jid, &viewer()).await?).await,
        Typed::Returns(jid, paging) => jobs::list_returns(jid, paging, &viewer(), sink).await,
        Typed::FollowReturns(jid) => jobs::follow_returns(jid, &viewer(), &master.jobs, sink).await,
    }
}
