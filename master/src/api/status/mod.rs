//! The master's status. [`MasterStatus`] combines the counters with a snapshot of each component.
//! It is formatted for `prometheus`, or as a `screen` for people.

mod prometheus;
mod screen;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::sync::{LazyLock, Mutex};

use anyhow::Result;
use brine_runtime::clock::Timestamp;
use brine_runtime::daemon::blocking;
use brine_runtime::locked::Locked;
use brine_runtime::storage::DiskSpace;
use brine_runtime::{database, writes};
use brine_wire::{MemberId, ResourceType};
use serde::Serialize;

use super::Master;
use super::cluster::status::{self as cluster_status, PeerStatus};
use crate::cluster::membership::{self, Retry};
use crate::content::git::RemoteStatus;
use crate::metrics;
use crate::minions::keys::UNCONFIRMED;
use crate::minions::rotation;

static STARTED: LazyLock<Timestamp> = LazyLock::new(Timestamp::now);
static API: Mutex<Option<ApiStatus>> = Mutex::new(None);

/// The result of `brine-run status`. Counters start at zero when the master starts.
#[derive(Serialize)]
pub(crate) struct MasterStatus {
    id: MemberId,
    version: &'static str,
    /// In seconds.
    uptime: u64,
    ready: bool,
    /// Problems that need an operator's attention.
    problems: Vec<String>,
    cluster: ClusterStats,
    minions: MinionStats,
    resources: ResourceStats,
    queries: QueryStats,
    jobs: JobStats,
    runs: RunStats,
    events: EventStats,
    audit: AuditStats,
    /// Keyed by purpose, then by remote.
    git: BTreeMap<&'static str, BTreeMap<String, RemoteStatus>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    api: Option<ApiStatus>,
    process: ProcessStats,
}

#[derive(Clone, Serialize)]
struct ApiStatus {
    url: String,
    /// The certificate's SHA-256, unless TLS is off.
    fingerprint: Option<String>,
}

#[derive(Serialize)]
struct ClusterStats {
    planned: usize,
    has_quorum: bool,
    leader: Option<MemberId>,
    peers: BTreeMap<MemberId, PeerStatus>,
}

#[derive(Serialize)]
struct MinionStats {
    accepted: usize,
    pending: usize,
    /// How many minion daemons have a session with this master.
    sessions: usize,
    /// All connections, including one-shot calls and clients that are not admitted.
    connections: u64,
    room: u64,
    sign_ons: u64,
    sign_ons_unaccepted: u64,
}

#[derive(Default, Serialize)]
struct ResourceStats {
    by_type: BTreeMap<ResourceType, u64>,
    /// How many scopes have a registration in progress. `failing` counts those with an error.
    registering: u64,
    failing: u64,
    registrations: u64,
    registrations_failed: u64,
    chunks: u64,
}

#[derive(Serialize)]
struct QueryStats {
    count: u64,
    seconds: f64,
}

#[derive(Serialize)]
struct JobStats {
    started: u64,
    open: u64,
    succeeded: u64,
    failed: u64,
}

#[derive(Serialize)]
struct RunStats {
    started: u64,
    /// The unfinished runs that this master executes.
    open: u64,
    succeeded: u64,
    /// Including those that were cancelled.
    failed: u64,
    taken_over: u64,
}

#[derive(Serialize)]
struct EventStats {
    /// The `seq` of the latest event.
    logged: u64,
    reactor_lag: Option<u64>,
}

#[derive(Serialize)]
struct AuditStats {
    /// How many entries this master has written, without its copies of others'.
    entries: u64,
    refusals: u64,
    bytes: u64,
}

#[derive(Serialize)]
struct ProcessStats {
    resident_bytes: Option<u64>,
    disk_free_bytes: Option<u64>,
    writes_failed: u64,
    reload_failed: bool,
}

pub(crate) fn record_start_time() {
    LazyLock::force(&STARTED);
}

pub(crate) fn record_api(url: String, fingerprint: Option<String>) {
    *API.locked() = Some(ApiStatus { url, fingerprint });
}

/// In seconds.
pub(crate) fn uptime() -> u64 {
    Timestamp::now().since(*STARTED).as_secs()
}

/// Why minions should be sent to another master, or `None` if this one is ready. Loss of quorum is
/// not a reason: it may affect every master, and jobs and events need no quorum.
pub(crate) fn not_ready_reason(master: &Master) -> Option<String> {
    let report = membership::report(&master.cluster);
    match report.serving {
        true => local_problems(master).into_iter().next(),
        false => Some(report.problem.unwrap_or_else(|| "it does not admit minions yet".into())),
    }
}

/// Problems that stop this master from admitting minions or storing what they send.
fn local_problems(master: &Master) -> Vec<String> {
    let unconfirmed = (!master.keys.is_confirmed()).then(|| UNCONFIRMED.to_owned());
    let others =
        [writes::latest_failure(), master.registry.index().problem()].into_iter().flatten();
    unconfirmed.into_iter().chain(database::problems()).chain(others).collect()
}

impl MasterStatus {
    /// Collects the status, waiting up to three seconds for the peers.
    pub(crate) async fn of(master: &Master) -> Result<Self> {
        let (report, not_ready_reason) =
            (membership::report(&master.cluster), not_ready_reason(master));
        let peers = match report.planned {
            1 => BTreeMap::new(),
            _ => cluster_status::status(master).await?.peers,
        };
        let (paths, api) = (master.paths.clone(), API.locked().clone());
        let mut status = Self {
            id: master.cluster.with_view(|view| view.member.clone()),
            version: brine_runtime::RELEASE,
            uptime: uptime(),
            api,
            ready: not_ready_reason.is_none(),
            problems: report.problem.into_iter().chain(local_problems(master)).collect(),
            cluster: ClusterStats {
                planned: report.planned,
                has_quorum: report.ready,
                leader: report.leader,
                peers,
            },
            minions: MinionStats {
                accepted: master.keys.accepted().len(),
                pending: master.keys.pending().await,
                sessions: master.connections.count(),
                connections: metrics::CONNECTIONS.get(),
                room: metrics::CONNECTION_LIMIT.get(),
                sign_ons: metrics::SIGN_ONS.get(),
                sign_ons_unaccepted: metrics::SIGN_ONS_UNACCEPTED.get(),
            },
            resources: ResourceStats::of(master).await,
            queries: QueryStats {
                count: metrics::QUERIES.get(),
                seconds: metrics::QUERY_MICROS.get() as f64 / 1e6,
            },
            jobs: JobStats {
                started: metrics::JOBS.get(),
                open: metrics::JOBS_OPEN.get(),
                succeeded: metrics::RETURNS.get(),
                failed: metrics::RETURNS_FAILED.get(),
            },
            runs: RunStats {
                started: metrics::RUNS.get(),
                open: master.runs.count() as u64,
                succeeded: metrics::RUNS_SUCCEEDED.get(),
                failed: metrics::RUNS_FAILED.get(),
                taken_over: metrics::RUNS_TAKEN_OVER.get(),
            },
            events: EventStats { logged: master.events.end(), reactor_lag: master.reactor.lag() },
            audit: AuditStats {
                entries: metrics::AUDIT_ENTRIES.get(),
                refusals: metrics::AUDIT_REFUSALS.get(),
                bytes: metrics::AUDIT_BYTES.get(),
            },
            git: [("pillar", master.git.pillar.status()), ("files", master.git.files.status())]
                .into(),
            process: blocking(move || ProcessStats::of(&paths.data)).await,
        };
        let conflicts = master.conflicts.report().await;
        status.problems.extend(conflicts.problem());
        for (rtype, count) in &mut status.resources.by_type {
            *count = count.saturating_sub(conflicts.duplicates.get(rtype).copied().unwrap_or(0));
        }
        status.problems.extend(master.registry.quota_problem().await);
        status.problems.extend(master.cluster.with_view(membership::other_cluster_problems));
        status.problems.extend(rotation::problems(
            &master.cluster,
            &master.connections,
            &master.keys,
        ));
        status.problems.extend(master.raft.problems());
        status.problems.extend(status.derived_problems());
        status.problems.extend(master.jobs.problem().into_iter().chain(master.mine.problem()));
        status.problems.extend(master.audit.problems());
        status.problems.extend(master.runs.problems());
        let open = master.jobs.open_reactions().borrow().clone();
        status.problems.extend(master.reactor.backlog(&open, master.keys.accepted().iter()));
        Ok(status)
    }

    fn derived_problems(&self) -> Vec<String> {
        let peers = self.cluster.peers.iter();
        let peers =
            peers.filter_map(|(id, it)| Some(format!("master {id}: {}", it.problem.as_ref()?)));
        let remotes = self.git.values().flatten();
        // One remote may serve both files and pillar.
        let remotes = BTreeSet::from_iter(
            remotes.filter_map(|(name, it)| Some(format!("{name}: {}", it.error.as_ref()?))),
        );
        let (failing, MinionStats { connections, room, .. }) =
            (self.resources.failing, &self.minions);
        let others = [
            (failing > 0)
                .then(|| format!("{failing} inventories have an error; see resource.status")),
            (connections >= room)
                .then(|| "the limit on open files has no room for more minions".into()),
            self.process.reload_failed.then(|| "the last reload failed; see the log".into()),
        ];
        peers
            .chain(Retry::active_warnings())
            .chain(remotes)
            .chain(others.into_iter().flatten())
            .collect()
    }
}

impl ResourceStats {
    async fn of(master: &Master) -> Self {
        let mut resources = Self {
            registrations: metrics::REGISTRATIONS.get(),
            registrations_failed: metrics::REGISTRATIONS_FAILED.get(),
            chunks: metrics::CHUNKS.get(),
            ..Self::default()
        };
        for (scope, status) in master.registry.status().await {
            resources.registering += u64::from(status.is_registering());
            resources.failing += u64::from(status.last_error.is_some());
            if !scope.rtype.is_minion() && status.count > 0 {
                *resources.by_type.entry(scope.rtype).or_default() += status.count;
            }
        }
        resources
    }

    fn total(&self) -> u64 {
        self.by_type.values().sum()
    }
}

impl ProcessStats {
    fn of(data: &std::path::Path) -> Self {
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        let resident = status.lines().find_map(|line| {
            line.strip_prefix("VmRSS:")?.strip_suffix("kB")?.trim().parse::<u64>().ok()
        });
        Self {
            resident_bytes: resident.map(|kib| kib << 10),
            disk_free_bytes: DiskSpace::of(data).ok().map(DiskSpace::available_bytes),
            writes_failed: writes::failure_count(),
            reload_failed: metrics::RELOAD_FAILED.get() > 0,
        }
    }
}
