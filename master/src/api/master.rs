//! The handles to all components of a running master.

use std::sync::Arc;

use brine_access::Policy;
use brine_matchers::Nodegroups;
use brine_orchestration::OrchestrationSettings;
use brine_runtime::config::Paths;
use brine_runtime::reloadable::Reloadable;
use brine_signin::Authenticator;

use super::events::EventTail;
use super::wheel::PublicSettings;
use crate::audit::Audit;
use crate::automation::plans::Planner;
use crate::automation::reactor::Reactor;
use crate::automation::runs::Runs;
use crate::cluster::banks::Banks;
use crate::cluster::membership::{Cluster, SyncDigest};
use crate::cluster::raft::RaftHandle;
use crate::content::files::Files;
use crate::content::git::Git;
use crate::content::pillar::Pillars;
use crate::content::python::MasterPython;
use crate::events::EventLog;
use crate::inventory::history::History;
use crate::inventory::registry::Registry;
use crate::jobs::Jobs;
use crate::mine::Mine;
use crate::minions::keys::Keys;
use crate::minions::sessions::Connections;
use crate::query::fleet::{ConflictMonitor, Resolver};
use crate::query::targeting::Collectors;
use crate::tokens::Tokens;

/// Only `api` and `server` use this. A component takes the handles that it needs.
#[derive(Clone)]
pub(crate) struct Master {
    pub(crate) paths: Arc<Paths>,
    pub(crate) nodegroups: Reloadable<Nodegroups>,
    pub(crate) policy: Reloadable<Policy>,
    pub(crate) authenticator: Arc<Authenticator>,
    pub(crate) tokens: Tokens,
    pub(crate) public_settings: Reloadable<PublicSettings>,
    pub(crate) collectors: Reloadable<Collectors>,
    pub(crate) resolver: Resolver,
    pub(crate) conflicts: ConflictMonitor,
    pub(crate) pillars: Pillars,
    pub(crate) files: Files,
    pub(crate) orchestration: OrchestrationSettings,
    /// The id whose pillar an orchestration gets.
    pub(crate) orchestration_id: Arc<str>,
    pub(crate) python: MasterPython,
    pub(crate) git: Git,
    pub(crate) keys: Keys,
    pub(crate) connections: Connections,
    pub(crate) registry: Registry,
    pub(crate) history: History,
    pub(crate) events: EventLog,
    pub(crate) event_tail: EventTail,
    pub(crate) audit: Audit,
    pub(crate) cluster: Cluster,
    pub(crate) raft: RaftHandle,
    pub(crate) sync_digest: SyncDigest,
    pub(crate) banks: Banks,
    pub(crate) jobs: Jobs,
    pub(crate) mine: Mine,
    pub(crate) planner: Planner,
    pub(crate) reactor: Reactor,
    pub(crate) runs: Runs,
}
