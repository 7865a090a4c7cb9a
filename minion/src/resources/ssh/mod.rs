//! Runs functions on the hosts of a roster, using the system's OpenSSH client.
//!
//! A `connection` logs in once and is shared. Each `session` on it feeds a `script` to the host's
//! `/bin/sh`, and `admission` retries while the server is busy. The `grains_cache` fetches each
//! host's core grains the same way. For anything else, `deploy` copies one of the `builds` to the
//! host and starts it as an `agent`.

mod admission;
mod agent;
mod builds;
mod connection;
mod core_grains;
mod deploy;
mod grains_cache;
mod script;
mod session;

use std::collections::HashMap;
use std::fmt;
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use admission::{Admission, LastLogins};
use anyhow::{Context, Result, ensure};
use brine_runtime::arguments::bind;
use brine_runtime::config::Paths;
use brine_runtime::daemon::blocking;
use brine_runtime::function::Return;
use brine_runtime::locked::Locked;
use brine_system::command::{Exit, ProcessSpec, Program, RemoteCommand};
use brine_wire::Call;
use brine_wire::minion::resource_states::is_in_agent_module;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;

use self::builds::Builds;
use self::connection::{Connection, SshDirs};
use self::script::Script;
use self::session::{Session, timeout_message};
use super::builtin::NoArgs;
use super::readers::roster::{Roster, SshHost};
use super::resource::{PING, Resource, ReturnSender, Unsupported};
use grains_cache::GrainsCache;

pub(crate) use agent::{Agent, Reply};
pub(crate) use grains_cache::ReadPurpose;

/// The ssh backend of one roster. Discovery and all jobs share it and its concurrency limits.
#[derive(Clone)]
pub(crate) struct Ssh(Arc<SshInner>);

struct SshInner {
    roster: Roster,
    dirs: SshDirs,
    connections: Mutex<HashMap<String, Arc<Connection>>>,
    logins: LastLogins,
    concurrency: NonZeroU16,
    slots: Arc<Semaphore>,
    /// Separate slots for hosts that were unreachable last time, so that they do not delay the
    /// others.
    suspect_slots: Arc<Semaphore>,
    grains_cache: GrainsCache,
    builds: Builds,
    /// `extra_filerefs`: what every host's run may read.
    extra_files: Vec<String>,
}

/// What a session holds while it is open.
struct Permits {
    _slots: [OwnedSemaphorePermit; 2],
    _admission: Admission,
}

enum Operation {
    Ping,
    Command(Box<RemoteCommand>),
}

impl Ssh {
    pub(crate) fn new(
        roster: Roster,
        paths: &Paths,
        concurrency: NonZeroU16,
        builds: Option<PathBuf>,
        extra_files: Vec<String>,
    ) -> Self {
        let dirs = SshDirs::new(paths);
        Self(Arc::new(SshInner {
            grains_cache: GrainsCache::new(&dirs.data, roster.path()),
            roster,
            dirs,
            connections: Mutex::default(),
            logins: LastLogins::default(),
            concurrency,
            slots: Arc::new(Semaphore::new(concurrency.get().into())),
            suspect_slots: Arc::new(Semaphore::new(concurrency.get().into())),
            builds: Builds::new(builds),
            extra_files,
        }))
    }

    pub(crate) fn roster(&self) -> &Roster {
        &self.0.roster
    }

    pub(super) fn concurrency(&self) -> NonZeroU16 {
        self.0.concurrency
    }

    pub(crate) fn extra_files(&self) -> &[String] {
        &self.0.extra_files
    }

    /// Whether the function is one that only the agent has.
    pub(crate) fn needs_agent(function: &str) -> bool {
        is_in_agent_module(function) && RemoteCommand::functions().all(|name| name != function)
    }

    pub(super) async fn run(
        &self,
        call: &Call,
        resources: Vec<Resource>,
        returns: ReturnSender,
    ) -> Result<(), Unsupported> {
        let operation = match call.function.as_str() {
            PING => bind(call)
                .map(|NoArgs {}| Operation::Ping)
                .map_err(|why| Return::failure(why.to_string())),
            _ => RemoteCommand::bind(call)
                .ok_or(Unsupported)?
                .map(|remote| Operation::Command(remote.into())),
        };
        let (operation, ssh) = (operation.map(Arc::new), self.clone());
        let hosts = blocking(move || ssh.roster().hosts()).await.map_err(failure);
        let mut running = JoinSet::new();
        for Resource { index, id, .. } in resources {
            let work = operation.clone().and_then(|operation| {
                let host = hosts.as_ref().map_err(Clone::clone)?.get(&id).cloned();
                Ok((operation, host.ok_or_else(|| failure("the roster no longer has this host"))?))
            });
            let (ssh, returns) = (self.clone(), returns.clone());
            running.spawn(async move {
                let answer = match work {
                    Ok((operation, host)) => {
                        ssh.run_operation(operation, &host).await.unwrap_or_else(failure)
                    }
                    Err(refusal) => refusal,
                };
                let _ = returns.send((index, answer)).await;
            });
        }
        running.join_all().await;
        Ok(())
    }

    async fn run_operation(&self, operation: Arc<Operation>, host: &SshHost) -> Result<Return> {
        let Operation::Command(remote) = &*operation else {
            return self.run_internal(host, Program::default()).await.map(|_| Return::ok(true));
        };
        Ok(remote.build_return(self.spec(host, &remote.spec).await?))
    }

    /// Runs one of Brine's own scripts under the host's timeout, and returns its output.
    async fn run_internal(&self, host: &SshHost, program: Program) -> Result<Vec<u8>> {
        let spec = ProcessSpec { program, timeout: Some(host.timeout), ..ProcessSpec::default() };
        let Exit { status, output: [output, _], .. } = self.spec(host, &spec).await?;
        let status = status.with_context(|| timeout_message(host))?;
        ensure!(status == 0, "the host's /bin/sh exited with status {status}");
        Ok(output)
    }

    async fn spec(&self, host: &SshHost, spec: &ProcessSpec) -> Result<Exit> {
        let script = Script::new(spec, host.sudo.as_deref())?;
        let (session, _permits) = self.open(host, &script).await?;
        session.run(&script, spec.timeout).await
    }

    async fn open(&self, host: &SshHost, script: &Script) -> Result<(Session, Permits)> {
        let connection = self.connection(host);
        let session_slot = connection.session_slots.clone().acquire_owned().await?;
        let SshInner { dirs, logins, slots, suspect_slots, .. } = &*self.0;
        // A call that waits for a busy server holds no slot, so other hosts can proceed.
        let open = || async {
            let is_suspect = connection.is_suspect.load(Ordering::Relaxed);
            let slot = if is_suspect { suspect_slots } else { slots }
                .clone()
                .acquire_owned()
                .await
                .map_err(anyhow::Error::from)?;
            Ok((connection.open(dirs, logins, host, script).await?, slot))
        };
        let retire = || connection.retire(dirs, host);
        let opened = connection.admission_queue.open_with_retries(host, logins, open, retire).await;
        connection.is_suspect.store(opened.is_err(), Ordering::Relaxed);
        let ((session, slot), admission) = opened?;
        Ok((session, Permits { _slots: [session_slot, slot], _admission: admission }))
    }

    fn connection(&self, host: &SshHost) -> Arc<Connection> {
        let mut connections = self.0.connections.locked();
        let entry = connections.entry(connection::name(host));
        entry
            .or_insert_with_key(|name| Arc::new(Connection::new(name.clone(), &self.0.dirs)))
            .clone()
    }
}

impl fmt::Debug for Ssh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Ssh({})", self.roster())
    }
}

fn failure(why: impl fmt::Display) -> Return {
    Return::failure(format!("ERROR: {why:#}"))
}
