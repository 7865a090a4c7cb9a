//! Asks the hosts for their core grains, and remembers them for when a host cannot be reached.
//!
//! A reading of the roster waits only briefly. An answer that comes later is counted, which shows
//! in the source's stamp and has it read again.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use brine_common::locked::Locked;
use brine_common::service::Complaint;
use brine_common::stored::{self, Format};
use brine_wire::value::Map;

use super::{Ssh, connection, facts};
use crate::functions::Program;
use crate::sources::roster::{Hosts, SshHost};

const FORMAT: Format = Format::SSH_GRAINS;

/// How long the service's reading waits for hosts.
const PATIENCE: Duration = Duration::from_secs(3);

type Grains = Map;

pub(super) struct Survey {
    file: PathBuf,
    state: Mutex<State>,
    answered: Condvar,
}

/// Why a roster is read.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Purpose {
    /// For the service's inventory: every host is asked, and what is known is stored.
    #[default]
    Inventory,
    /// For one call that needs grains: hosts whose grains are not stored are asked and waited for.
    CallWithGrains,
    /// For one call that needs only ids: no host is asked.
    Call,
}

/// Hosts are known by the names of their connections.
#[derive(Default)]
struct State {
    purpose: Purpose,
    /// The hosts of the last reading.
    hosts: Option<Hosts>,
    grains: HashMap<String, Grains>,
    asking: HashSet<String>,
    complaints: HashMap<String, Complaint>,
    is_reading: bool,
    is_unsaved: bool,
    late_answers: u64,
    /// How many of them the last reading had.
    late_answers_read: u64,
}

impl Survey {
    pub(super) fn new(folder: &Path, roster: &Path) -> Self {
        let name = blake3::hash(roster.as_os_str().as_encoded_bytes()).to_hex();
        Self { file: folder.join(&name[..32]), state: Mutex::default(), answered: Condvar::new() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.locked()
    }

    /// The hosts can give it all again, so a fault is only warned of.
    fn load(&self) -> HashMap<String, Grains> {
        let stored = FORMAT.load(&self.file).inspect_err(|why| tracing::warn!("{why:#}"));
        stored.ok().flatten().unwrap_or_default()
    }

    fn save(&self, grains: &HashMap<String, Grains>) {
        let folder = self.file.parent().unwrap_or(&self.file);
        if let Err(why) = stored::private_dir(folder).and_then(|()| FORMAT.save(&self.file, grains))
        {
            tracing::warn!("the core grains of ssh hosts will not outlast a restart: {why:#}");
        }
    }

    fn note(&self, host: &SshHost, answer: Result<Grains>) {
        let (name, mut state) = (connection::name(host), self.state());
        state.asking.remove(&name);
        match answer {
            Ok(grains) => {
                state.complaints.remove(&name);
                if state.grains.get(&name) != Some(&grains) {
                    state.grains.insert(name, grains);
                    state.is_unsaved = true;
                    state.late_answers += u64::from(!state.is_reading);
                }
            }
            Err(why) => {
                let complaint = state.complaints.entry(name).or_default();
                complaint.warn(format!("cannot get the core grains of {}: {why:#}", host.id));
            }
        }
        self.answered.notify_all();
    }
}

impl Ssh {
    pub(crate) fn set_purpose(&self, purpose: Purpose) {
        self.0.survey.state().purpose = purpose;
    }

    pub(crate) fn late_answers(&self) -> u64 {
        self.0.survey.state().late_answers
    }

    /// As the host last gave them. One that never has, has none.
    pub(crate) fn core_grains(&self, host: &SshHost) -> Grains {
        self.0.survey.state().grains.get(&connection::name(host)).cloned().unwrap_or_default()
    }

    /// It blocks, and needs a runtime that another thread drives.
    pub(crate) fn survey(&self, hosts: &Hosts) {
        let survey = &self.0.survey;
        let stored = { survey.state().hosts.is_none() }.then(|| survey.load());
        let named: HashMap<_, _> =
            hosts.values().map(|host| (connection::name(host), host)).collect();
        let mut connections = self.0.connections.locked();
        connections.retain(|name, _| named.contains_key(name));
        drop(connections);

        let mut state = survey.state();
        state.grains.extend(stored.into_iter().flatten());
        state.grains.retain(|name, _| named.contains_key(name));
        state.complaints.retain(|name, _| named.contains_key(name));
        let is_same =
            state.hosts.replace(hosts.clone()).is_some_and(|last| Arc::ptr_eq(&last, hosts));
        // A reading that late answers have caused asks nobody again.
        let is_follow_up = is_same && state.late_answers > state.late_answers_read;
        for (name, host) in named {
            let is_wanted = match state.purpose {
                Purpose::Inventory => !is_follow_up,
                Purpose::CallWithGrains => !state.grains.contains_key(&name),
                Purpose::Call => false,
            };
            if is_wanted && state.asking.insert(name) {
                tokio::spawn(self.clone().ask_for_grains(host.clone()));
            }
        }

        state.is_reading = true;
        let patience = match state.purpose {
            Purpose::Inventory if is_follow_up => Duration::ZERO,
            Purpose::Inventory => PATIENCE,
            Purpose::CallWithGrains | Purpose::Call => Duration::MAX,
        };
        let waited = survey.answered.wait_timeout_while(state, patience, |s| !s.asking.is_empty());
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        (state.is_reading, state.late_answers_read) = (false, state.late_answers);
        if std::mem::take(&mut state.is_unsaved) && state.purpose == Purpose::Inventory {
            let grains = state.grains.clone();
            drop(state);
            survey.save(&grains);
        }
    }

    async fn ask_for_grains(self, host: Arc<SshHost>) {
        let output = self.ask(&host, Program::script(facts::SCRIPT, &[])).await;
        self.0.survey.note(&host, output.and_then(|output| facts::grains(&output)));
    }
}
