//! The context of a function call: the process it runs in (the daemon or a one-shot call), and who
//! requested it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use brine_outbox::Outbox;
use brine_python::Kind;
use brine_runtime::daemon::blocking;
use brine_runtime::function::{FunctionFuture, Registry, Return};
use brine_runtime::ipc::Replies;
use brine_states::StateTable;
use brine_system::command::Environment;
use brine_wire::Call;
use brine_wire::minion::jobs::{Jid, JobContext, JobMeta, PartId};
use brine_wire::minion::reactions::{Dedup, SenderId};

use super::python::Python;
use super::resource::{ResourceSide, runs_on_minion};
use super::{BlockingContext, ExecSettings, PillarCache, RunSnapshot};
use crate::client::{CallOrigin, Links, MasterClient, MasterSession, Sessions};
use crate::resources::inventory::Inventories;

pub(crate) type HostRegistry = Registry<CallContext, Return>;
pub(crate) type HostStates = StateTable<BlockingContext>;

#[derive(Clone)]
pub(crate) struct CallContext {
    pub(crate) settings: Arc<ExecSettings>,
    pub(crate) functions: HostRegistry,
    pub(crate) states: HostStates,
    pub(crate) process: Process,
    pub(crate) origin: CallOrigin,
    /// The job that this call belongs to.
    pub(crate) jid: Option<Jid>,
    /// That job's target and user.
    pub(crate) job_meta: Option<Arc<JobMeta>>,
    /// If that job is a reaction, the sender of the event that triggered it.
    pub(crate) caused_by: Option<SenderId>,
    /// The part that is being run, if files and pillar come from its job's commits.
    pub(crate) pinned_part: Option<PartId>,
    /// The variables that the job's commands start with.
    pub(crate) job_variables: BTreeMap<String, String>,
    /// The snapshot of the enclosing state run, if any.
    pub(crate) snapshot: Option<Arc<RunSnapshot>>,
    /// The variables that the commands of this call inherit.
    pub(crate) environment: Environment,
    /// The Python of the enclosing job or state run. See [`python`](Self::python).
    pub(crate) python: Option<Python>,
    /// Set if the call is for a resource.
    pub(crate) resource: Option<Arc<ResourceSide>>,
    /// If set, all queries go to this master.
    pub(super) session: Option<Arc<MasterSession>>,
    /// The call that is being run.
    call: Arc<Call>,
}

#[derive(Clone)]
pub(crate) enum Process {
    Daemon(DaemonHandles),
    OneShot {
        /// `--local`: no master may be contacted.
        local: bool,
        /// `--timeout`: how long to wait for an unresponsive master.
        timeout: Duration,
    },
}

/// The daemon's components that functions use. A one-shot call does without them.
#[derive(Clone)]
pub(crate) struct DaemonHandles {
    pub(crate) inventories: Inventories,
    pub(crate) links: Links,
    pub(crate) outbox: Outbox,
    pub(crate) pillar: PillarCache,
}

impl CallContext {
    /// The context of a `brine-call` in this process.
    pub(crate) fn new(
        settings: Arc<ExecSettings>,
        functions: HostRegistry,
        states: HostStates,
        process: Process,
    ) -> Self {
        let (origin, (jid, caused_by, snapshot, session, call)) =
            (CallOrigin::Call, Default::default());
        Self {
            settings,
            functions,
            states,
            process,
            origin,
            jid,
            job_meta: None,
            caused_by,
            pinned_part: None,
            job_variables: BTreeMap::new(),
            snapshot,
            environment: Environment::default(),
            python: None,
            resource: None,
            session,
            call,
        }
    }

    /// The context of another call in this process, outside any job or state run.
    pub(crate) fn for_origin(&self, origin: CallOrigin) -> Self {
        let Self { settings, functions, states, process, resource, .. } = self.clone();
        Self { origin, resource, ..Self::new(settings, functions, states, process) }
    }

    /// Gives the call the commits and variables of an orchestration's job.
    pub(crate) fn in_run(self, part: PartId, context: Option<&JobContext>) -> Self {
        let Some(JobContext { has_commits, variables, .. }) = context else { return self };
        Self { pinned_part: has_commits.then_some(part), job_variables: variables.clone(), ..self }
    }

    /// Marks the call as a reaction, so that its events count towards the limit on chains of reactions.
    pub(crate) fn in_reaction(mut self, reaction: Option<Dedup>) -> Self {
        if let Process::Daemon(DaemonHandles { outbox, .. }) = &mut self.process {
            *outbox = outbox.clone().with_reaction_depth(reaction.map(|it| it.depth));
        }
        Self { caused_by: reaction.map(|it| it.sender), ..self }
    }

    /// Starts a function. On error, nothing has run. Only the future can tell whether Python has a
    /// function.
    pub(crate) fn start(&self, call: &Call) -> Result<FunctionFuture<Return>> {
        self.settings.disabled.check(&call.function)?;
        let ctx = Self { python: Some(self.python()), ..self.clone() };
        if ctx.is_surely_builtin(Kind::Modules, &call.function) {
            return ctx.start_builtin(call);
        }
        let call = call.clone();
        Ok(Box::pin(ctx.blocking(move |ctx| ctx.call(&call))))
    }

    /// Binds a built-in function's arguments and starts it, even if a custom one overrides it.
    pub(crate) fn start_builtin(&self, call: &Call) -> Result<FunctionFuture<Return>> {
        self.settings.disabled.check(&call.function)?;
        ensure!(
            self.managed().is_none() || runs_on_minion(call),
            "{} would act on the managing minion",
            call.function
        );
        let withheld = self.python.as_ref().and_then(Python::withheld);
        let Some(call) = withheld.map_or_else(|| Some(call.clone()), |it| it.allowed(call)) else {
            return Ok(Box::pin(async { Ok(Return::ok("")) }));
        };
        let call = Arc::new(call);
        self.functions.start(&call, Self { call: call.clone(), ..self.clone() })
    }

    /// The name of the function that is being run.
    pub(crate) fn function_name(&self) -> &str {
        &self.call.function
    }

    pub(crate) fn is_local(&self) -> bool {
        matches!(self.process, Process::OneShot { local: true, .. })
    }

    /// Whether this call is made by a module in `_grains`.
    pub(super) fn is_collecting_grains(&self) -> bool {
        self.python.as_ref().is_some_and(Python::is_collecting_grains)
    }

    /// Whether pillar and files come from local directories.
    pub(super) fn has_local_files(&self) -> bool {
        self.is_local() || self.settings.pillar.is_local()
    }

    /// The client for this call's requests to masters.
    pub(crate) fn client(&self) -> MasterClient {
        let sessions = match &self.process {
            Process::OneShot { local: true, .. } => Sessions::None,
            Process::OneShot { timeout, .. } => Sessions::OnDemand(*timeout),
            Process::Daemon(daemon) => Sessions::Daemon(daemon.links.clone()),
        };
        MasterClient {
            masters: self.settings.masters.clone(),
            sessions,
            origin: self.origin.clone(),
            pinned: self.session.clone(),
            pinned_part: self.pinned_part,
        }
    }

    pub(crate) fn in_job(self, jid: Jid, meta: &JobMeta) -> Self {
        Self { jid: Some(jid), job_meta: Some(Arc::new(meta.clone())), ..self }
    }

    /// Forwards a one-shot call to the local daemon, for functions that need the daemon's state.
    /// Returns `None` if this is the daemon, or if no daemon is running.
    pub(crate) async fn forward_to_daemon(&self) -> Result<Option<Return>> {
        self.call_daemon(self.call.clone()).await
    }

    /// Forwards the call to the daemon, except with `--local`, since the daemon would contact a
    /// master.
    pub(crate) async fn forward_to_daemon_unless_local(&self) -> Result<Option<Return>> {
        if self.is_local() { Ok(None) } else { self.forward_to_daemon().await }
    }

    /// Like [`forward_to_daemon`](Self::forward_to_daemon), for an arbitrary call.
    pub(crate) async fn call_daemon(&self, call: Arc<Call>) -> Result<Option<Return>> {
        let Process::OneShot { .. } = self.process else { return Ok(None) };
        let settings = self.settings.clone();
        blocking(move || {
            let replies =
                Replies::request_if_running("brine-minion", &settings.paths.sockets, &call)?;
            replies.map(Replies::only_item).transpose()
        })
        .await
    }
}
