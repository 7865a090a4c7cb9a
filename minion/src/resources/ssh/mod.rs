//! Runs functions on the hosts of a roster, using the system's OpenSSH client.
//!
//! A `connection` logs in once and is shared. Each `session` on it feeds a `script` to the host's
//! `/bin/sh`, and `admission` retries while the server is busy. The `grains_cache` fetches each
//! host's core grains the same way.

mod admission;
mod connection;
mod core_grains;
mod grains_cache;
mod script;
mod session;

use std::collections::HashMap;
use std::fmt;
use std::num::NonZeroU16;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use admission::LastLogins;
use anyhow::{Context, Result, ensure};
use brine_runtime::arguments::bind;
use brine_runtime::config::Paths;
use brine_runtime::daemon::blocking;
use brine_runtime::function::Return;
use brine_runtime::locked::Locked;
use brine_system::command::{Exit, ProcessSpec, Program, RemoteCommand};
use brine_wire::Call;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use self::connection::{Connection, SshDirs};
use self::script::Script;
use super::builtin::NoArgs;
use super::readers::roster::{Roster, SshHost};
use super::resource::{PING, Resource, ReturnSender, Unsupported};
use grains_cache::GrainsCache;

pub(crate) use grains_cache::ReadPurpose;

/// The ssh backend of one roster. Discovery and all jobs share it and its concurrency limits.
#[derive(Clone)]
pub(crate) struct Ssh(Arc<SshInner>);

struct SshInner {
    roster: Roster,
    dirs: SshDirs,
    connections: Mutex<HashMap<String, Arc<Connection>>>,
    logins: LastLogins,
    slots: Semaphore,
    /// Separate slots for hosts that were unreachable last time, so that they do not delay the
    /// others.
    suspect_slots: Semaphore,
    grains_cache: GrainsCache,
}

enum Operation {
    Ping,
    Command(Box<RemoteCommand>),
}

impl Ssh {
    pub(crate) fn new(roster: Roster, paths: &Paths, concurrency: NonZeroU16) -> Self {
        let dirs = SshDirs::new(paths);
        Self(Arc::new(SshInner {
            grains_cache: GrainsCache::new(&dirs.data, roster.path()),
            roster,
            dirs,
            connections: Mutex::default(),
            logins: LastLogins::default(),
            slots: Semaphore::new(concurrency.get().into()),
            suspect_slots: Semaphore::new(concurrency.get().into()),
        }))
    }

    pub(crate) fn roster(&self) -> &Roster {
        &self.0.roster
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
        let status = status.with_context(|| connection::timeout_message(host))?;
        ensure!(status == 0, "the host's /bin/sh exited with status {status}");
        Ok(output)
    }

    async fn spec(&self, host: &SshHost, spec: &ProcessSpec) -> Result<Exit> {
        let connection = self.connection(host);
        let _session_slot = connection.session_slots.acquire().await?;
        let script = Script::new(spec, host.sudo.as_deref())?;
        let SshInner { dirs, logins, slots, suspect_slots, .. } = &*self.0;
        // A call that waits for a busy server holds no slot, so other hosts can proceed.
        let open = || async {
            let is_suspect = connection.is_suspect.load(Ordering::Relaxed);
            let slot = if is_suspect { suspect_slots } else { slots }
                .acquire()
                .await
                .map_err(anyhow::Error::from)?;
            Ok((connection.open(dirs, logins, host, &script).await?, slot))
        };
        let retire = || connection.retire(dirs, host);
        let opened = connection.admission_queue.open_with_retries(host, logins, open, retire).await;
        connection.is_suspect.store(opened.is_err(), Ordering::Relaxed);
        let ((session, _slot), _admission) = opened?;
        session.run(&script, spec.timeout).await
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
