//! Fetches the core grains of ssh hosts, and caches them for when a host is unreachable.
//!
//! A read of the roster waits only briefly. A later answer increments a counter in the source's
//! fingerprint, which triggers another read.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use brine_runtime::daemon::WarnOnce;
use brine_runtime::locked::Locked;
use brine_runtime::storage::{self, Format};
use brine_system::command::Program;
use brine_wire::value::Map;

use super::{Ssh, connection, core_grains};
use crate::resources::readers::roster::{Hosts, SshHost};

const FORMAT: Format = Format::SSH_GRAINS;

/// How long the daemon's read of a roster waits for hosts.
const FETCH_TIMEOUT: Duration = Duration::from_secs(3);

type Grains = Map;

pub(super) struct GrainsCache {
    file: PathBuf,
    state: Mutex<CacheState>,
    answered: Condvar,
}

/// Why a roster is read.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum ReadPurpose {
    /// For the daemon's inventory: every host is queried, and the results are saved.
    #[default]
    Inventory,
    /// For a one-shot call that needs grains: waits for the hosts whose grains are not cached.
    CallWithGrains,
    /// For a one-shot call that needs only ids: no host is queried.
    Call,
}

/// The maps and the set are keyed by connection name.
#[derive(Default)]
struct CacheState {
    purpose: ReadPurpose,
    /// The hosts of the last read.
    hosts: Option<Hosts>,
    grains: HashMap<String, Grains>,
    fetching: HashSet<String>,
    warnings: HashMap<String, WarnOnce>,
    is_reading: bool,
    is_dirty: bool,
    late_answers: u64,
    /// The value of `late_answers` at the end of the last read.
    late_answers_read: u64,
}

impl GrainsCache {
    pub(super) fn new(dir: &Path, roster: &Path) -> Self {
        let name = blake3::hash(roster.as_os_str().as_encoded_bytes()).to_hex();
        Self { file: dir.join(&name[..32]), state: Mutex::default(), answered: Condvar::new() }
    }

    fn state(&self) -> MutexGuard<'_, CacheState> {
        self.state.locked()
    }

    /// Loads the cache file. A failure is only a warning, since the grains can be fetched again.
    fn load(&self) -> HashMap<String, Grains> {
        let stored = FORMAT.load(&self.file).inspect_err(|why| tracing::warn!("{why:#}"));
        stored.ok().flatten().unwrap_or_default()
    }

    fn save(&self, grains: &HashMap<String, Grains>) {
        let dir = self.file.parent().unwrap_or(&self.file);
        if let Err(why) = storage::private_dir(dir).and_then(|()| FORMAT.save(&self.file, grains)) {
            tracing::warn!("the core grains of ssh hosts will not survive a restart: {why:#}");
        }
    }

    fn record(&self, host: &SshHost, answer: Result<Grains>) {
        let (name, mut state) = (connection::name(host), self.state());
        state.fetching.remove(&name);
        match answer {
            Ok(grains) => {
                state.warnings.remove(&name);
                if state.grains.get(&name) != Some(&grains) {
                    state.grains.insert(name, grains);
                    state.is_dirty = true;
                    state.late_answers += u64::from(!state.is_reading);
                }
            }
            Err(why) => {
                let warn_once = state.warnings.entry(name).or_default();
                warn_once.warn(format!("cannot get the core grains of {}: {why:#}", host.id));
            }
        }
        self.answered.notify_all();
    }
}

impl Ssh {
    pub(crate) fn set_purpose(&self, purpose: ReadPurpose) {
        self.0.grains_cache.state().purpose = purpose;
    }

    pub(crate) fn late_answers(&self) -> u64 {
        self.0.grains_cache.state().late_answers
    }

    /// The host's cached grains, which are empty if it has never answered.
    pub(crate) fn core_grains(&self, host: &SshHost) -> Grains {
        self.0.grains_cache.state().grains.get(&connection::name(host)).cloned().unwrap_or_default()
    }

    /// Fetches the hosts' grains as the current [`ReadPurpose`] requires. Blocks, and needs a Tokio
    /// runtime that another thread is driving.
    pub(crate) fn refresh_grains(&self, hosts: &Hosts) {
        let cache = &self.0.grains_cache;
        let stored = { cache.state().hosts.is_none() }.then(|| cache.load());
        let by_name: HashMap<_, _> =
            hosts.values().map(|host| (connection::name(host), host)).collect();
        let mut connections = self.0.connections.locked();
        connections.retain(|name, _| by_name.contains_key(name));
        drop(connections);

        let mut state = cache.state();
        state.grains.extend(stored.into_iter().flatten());
        state.grains.retain(|name, _| by_name.contains_key(name));
        state.warnings.retain(|name, _| by_name.contains_key(name));
        let is_same =
            state.hosts.replace(hosts.clone()).is_some_and(|last| Arc::ptr_eq(&last, hosts));
        // A read that was triggered by late answers does not query the hosts again.
        let is_follow_up = is_same && state.late_answers > state.late_answers_read;
        for (name, host) in by_name {
            let is_wanted = match state.purpose {
                ReadPurpose::Inventory => !is_follow_up,
                ReadPurpose::CallWithGrains => !state.grains.contains_key(&name),
                ReadPurpose::Call => false,
            };
            if is_wanted && state.fetching.insert(name) {
                tokio::spawn(self.clone().fetch_grains(host.clone()));
            }
        }

        state.is_reading = true;
        let timeout = match state.purpose {
            ReadPurpose::Inventory if is_follow_up => Duration::ZERO,
            ReadPurpose::Inventory => FETCH_TIMEOUT,
            ReadPurpose::CallWithGrains | ReadPurpose::Call => Duration::MAX,
        };
        let waited = cache.answered.wait_timeout_while(state, timeout, |s| !s.fetching.is_empty());
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        (state.is_reading, state.late_answers_read) = (false, state.late_answers);
        if std::mem::take(&mut state.is_dirty) && state.purpose == ReadPurpose::Inventory {
            let grains = state.grains.clone();
            drop(state);
            cache.save(&grains);
        }
    }

    async fn fetch_grains(self, host: Arc<SshHost>) {
        let output = self.run_internal(&host, Program::script(core_grains::SCRIPT, &[])).await;
        self.0.grains_cache.record(&host, output.and_then(|output| core_grains::grains(&output)));
    }
}
