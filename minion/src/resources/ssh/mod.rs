//! The hosts of a roster, reached with the system's OpenSSH client.
//!
//! A `connection` signs on once and is shared. Each `session` over it gives a `script` to the host's
//! `/bin/sh`, and waits if the server is `busy`. A `survey` asks every host for its core grains in the
//! same way.

mod busy;
mod connection;
mod facts;
mod script;
mod session;
mod survey;

use std::collections::HashMap;
use std::fmt;
use std::num::NonZeroU16;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use brine_common::arguments::bind;
use brine_common::config::Paths;
use brine_common::locked::Locked;
use brine_common::service::blocking;
use brine_wire::Call;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use self::busy::Logins;
use self::connection::{Connection, Folders};
use self::script::Script;
pub(super) use self::survey::Purpose;
use self::survey::Survey;
use super::listed::Nothing;
use super::{Answers, Lacking, PING, Resource};
use crate::functions::{Exit, Launch, Program, Remote, Return};
use crate::sources::roster::{Roster, SshHost};

/// One roster's hosts. Its discovery and all jobs share it, and so share its limits.
#[derive(Clone)]
pub(crate) struct Ssh(Arc<Shared>);

struct Shared {
    roster: Roster,
    folders: Folders,
    connections: Mutex<HashMap<String, Arc<Connection>>>,
    logins: Logins,
    slots: Semaphore,
    /// For hosts that could not be reached the last time, so that they hold up no others.
    doubtful_slots: Semaphore,
    survey: Survey,
}

enum Errand {
    Ping,
    Command(Box<Remote>),
}

impl Ssh {
    pub(crate) fn new(roster: Roster, paths: &Paths, concurrency: NonZeroU16) -> Self {
        let folders = Folders::new(paths);
        Self(Arc::new(Shared {
            survey: Survey::new(&folders.data, roster.path()),
            roster,
            folders,
            connections: Mutex::default(),
            logins: Logins::default(),
            slots: Semaphore::new(concurrency.get().into()),
            doubtful_slots: Semaphore::new(concurrency.get().into()),
        }))
    }

    pub(crate) fn roster(&self) -> &Roster {
        &self.0.roster
    }

    pub(super) async fn run(
        &self,
        call: &Call,
        resources: Vec<Resource>,
        answers: Answers,
    ) -> Result<(), Lacking> {
        let errand = match call.function.as_str() {
            PING => bind(call)
                .map(|Nothing {}| Errand::Ping)
                .map_err(|why| Return::failure(why.to_string())),
            _ => Remote::bind(call).ok_or(Lacking)?.map(|remote| Errand::Command(remote.into())),
        };
        let (errand, ssh) = (errand.map(Arc::new), self.clone());
        let hosts = blocking(move || ssh.roster().hosts()).await.map_err(failure);
        let mut running = JoinSet::new();
        for Resource { index, id, .. } in resources {
            let work = errand.clone().and_then(|errand| {
                let host = hosts.as_ref().map_err(Clone::clone)?.get(&id).cloned();
                Ok((errand, host.ok_or_else(|| failure("the roster no longer has this host"))?))
            });
            let (ssh, answers) = (self.clone(), answers.clone());
            running.spawn(async move {
                let answer = match work {
                    Ok((errand, host)) => ssh.serve(errand, &host).await.unwrap_or_else(failure),
                    Err(refusal) => refusal,
                };
                let _ = answers.send((index, answer)).await;
            });
        }
        running.join_all().await;
        Ok(())
    }

    async fn serve(&self, errand: Arc<Errand>, host: &SshHost) -> Result<Return> {
        let Errand::Command(remote) = &*errand else {
            return self.ask(host, Program::default()).await.map(|_| Return::ok(true));
        };
        Ok(remote.judge(self.launch(host, &remote.launch).await?))
    }

    /// The output of a program of Brine's own, which has the host's time limit.
    async fn ask(&self, host: &SshHost, program: Program) -> Result<Vec<u8>> {
        let launch = Launch { program, timeout: Some(host.timeout), ..Launch::default() };
        let Exit { status, output: [output, _], .. } = self.launch(host, &launch).await?;
        let status = status.with_context(|| connection::silence(host))?;
        ensure!(status == 0, "the host's /bin/sh exited with status {status}");
        Ok(output)
    }

    async fn launch(&self, host: &SshHost, launch: &Launch) -> Result<Exit> {
        let connection = self.connection(host);
        let _turn = connection.turns.acquire().await?;
        let script = Script::new(launch, host.sudo.as_deref())?;
        let Shared { folders, logins, slots, doubtful_slots, .. } = &*self.0;
        // A call that waits for a busy server holds no slot, so other hosts go ahead.
        let open = || async {
            let is_doubtful = connection.is_doubtful.load(Ordering::Relaxed);
            let slot = if is_doubtful { doubtful_slots } else { slots }.acquire().await?;
            Ok((connection.open(folders, logins, host, &script).await?, slot))
        };
        let retire = || connection.retire(folders, host);
        let opened = connection.waiting.until_admitted(host, logins, open, retire).await;
        connection.is_doubtful.store(opened.is_err(), Ordering::Relaxed);
        let ((session, _slot), _admission) = opened?;
        session.run(&script, launch.timeout).await
    }

    fn connection(&self, host: &SshHost) -> Arc<Connection> {
        let mut connections = self.0.connections.locked();
        let entry = connections.entry(connection::name(host));
        entry
            .or_insert_with_key(|name| Arc::new(Connection::new(name.clone(), &self.0.folders)))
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
