//! Requests from functions to masters, over the daemon's links or over a session opened for one
//! call.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use brine_runtime::daemon::blocking;
use brine_transport::{Address, Sender};
use brine_wire::ToMaster;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::{CallContext, Origin, Process, Return};
use crate::inventory::InventorySync;
use crate::link::{self, Connector, Link, LinkState};

/// The daemon's request timeouts: for the master that sent the current job, and for any other.
const JOB_ORIGIN_TIMEOUT: Duration = Duration::from_secs(30);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// How long an internal call waits for a link, since it can start before the first sign-on.
const SIGN_ON_WAIT: Duration = Duration::from_secs(10);

pub(super) const NO_MASTER: &str = "the minion is not connected to any master";

/// A session with one master.
#[derive(Clone)]
pub(super) struct MasterSession {
    pub(super) sender: Sender<ToMaster>,
    /// Only set in the daemon.
    pub(super) inventory_sync: Option<InventorySync>,
    time_limit: Duration,
    /// Keeps a session that was opened for one call alive.
    _link: Option<Arc<Link>>,
}

/// The outcome of a request to one master. An error includes the master's address.
pub(super) struct MasterOutcome<T> {
    pub(super) is_job_origin: bool,
    pub(super) outcome: Result<T>,
}

impl MasterSession {
    fn from_link(link: Link, time_limit: Duration) -> Self {
        let sender = link.session.sender.clone();
        Self { sender, inventory_sync: None, time_limit, _link: Some(Arc::new(link)) }
    }

    /// Runs a request on `link`. The session closes afterwards, unless the request keeps a clone of
    /// it.
    async fn run_once<F: Future>(
        link: Link,
        time_limit: Duration,
        request: impl Fn(Self) -> F,
    ) -> F::Output {
        let session = Self::from_link(link, time_limit);
        request(session.clone()).await
    }

    /// Awaits a response, subject to this session's timeout.
    pub(super) async fn wait<T>(
        &self,
        response: impl Future<Output = Result<T, impl Into<anyhow::Error>>>,
    ) -> Result<T> {
        with_timeout(self.time_limit, response).await
    }
}

impl CallContext {
    pub(crate) fn is_local(&self) -> bool {
        matches!(self.process, Process::OneShot { local: true, .. })
    }

    /// Forwards the call to the daemon, except with `--local`, since the daemon would contact a
    /// master.
    pub(super) async fn forward_to_daemon_unless_local(&self) -> Result<Option<Return>> {
        if self.is_local() { Ok(None) } else { self.forward_to_daemon().await }
    }

    /// Sends a request to all masters concurrently. The daemon skips masters that it is not
    /// connected to.
    pub(super) async fn request_all<T, F>(
        &self,
        request: impl Fn(MasterSession) -> F + Clone + Send + 'static,
    ) -> Result<JoinSet<MasterOutcome<T>>>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let mut requests = JoinSet::new();
        match self.process {
            Process::OneShot { local: true, .. } => {}
            Process::OneShot { timeout: time_limit, .. } if self.config.masters.one_at_a_time() => {
                let signed_on = |link| std::future::ready(Ok(link));
                for (address, link) in
                    link::with_masters(&self.config, time_limit, signed_on).await?
                {
                    let request = request.clone();
                    requests.spawn(labeled(address, false, async move {
                        MasterSession::run_once(link?, time_limit, request).await
                    }));
                }
            }
            Process::OneShot { timeout: time_limit, .. } => {
                let addresses = self.config.masters.addresses.clone();
                self.spawn_with_new_sessions(addresses, time_limit, request, &mut requests).await?;
            }
            Process::Daemon(ref minion) => {
                for (address, link) in minion.links.connected() {
                    let is_job_origin = self
                        .job_sender()
                        .is_some_and(|job_sender| job_sender.is_same_session(&link.sender));
                    let time_limit =
                        if is_job_origin { JOB_ORIGIN_TIMEOUT } else { REQUEST_TIMEOUT };
                    let session = MasterSession {
                        sender: link.sender,
                        inventory_sync: Some(link.inventory_sync),
                        time_limit,
                        _link: None,
                    };
                    requests.spawn(labeled(address, is_job_origin, request(session)));
                }
            }
        }
        Ok(requests)
    }

    /// Like [`request_all`](Self::request_all), but tries every address, even under failover.
    pub(super) async fn request_every_address<T, F>(
        &self,
        request: impl Fn(MasterSession) -> F + Clone + Send + 'static,
    ) -> Result<JoinSet<MasterOutcome<T>>>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let mut addresses = self.config.masters.addresses.clone();
        let (mut requests, time_limit) = match &self.process {
            Process::OneShot { local: true, .. } => return Ok(JoinSet::new()),
            Process::OneShot { timeout, .. } => (JoinSet::new(), *timeout),
            Process::Daemon(minion) => {
                addresses
                    .retain(|address| matches!(minion.links.state(address), LinkState::Down(_)));
                (self.request_all(request.clone()).await?, REQUEST_TIMEOUT)
            }
        };
        self.spawn_with_new_sessions(addresses, time_limit, request, &mut requests).await?;
        Ok(requests)
    }

    /// Sends a request to all masters and waits for them. It must succeed on the master that sent
    /// the job, or for `brine-call` on at least one. Other failures are logged as warnings.
    pub(super) async fn update_masters<F>(
        &self,
        request: impl Fn(MasterSession) -> F + Clone + Send + 'static,
    ) -> Result<()>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let mut requests = self.request_all(request).await?.join_all().await;
        let needed = match self.origin {
            Origin::Job(_) => Some(
                (requests.iter().position(|reply| reply.is_job_origin))
                    .context("the link to the master that sent the job was lost")?,
            ),
            Origin::Call if !self.is_local() => {
                ensure!(!requests.is_empty(), NO_MASTER);
                Some(requests.iter().position(|reply| reply.outcome.is_ok()).unwrap_or(0))
            }
            Origin::Call | Origin::Schedule | Origin::Internal => None,
        };
        let outcome = needed.map_or(Ok(()), |index| requests.remove(index).outcome);
        for error in requests.into_iter().filter_map(|reply| reply.outcome.err()) {
            tracing::warn!("{error:#}");
        }
        outcome
    }

    /// Sends a request to the master that sent the job, or else to all masters, taking the first
    /// success. A state run always uses the master it started with.
    pub(super) async fn request_any<T, F>(
        &self,
        request: impl Fn(MasterSession) -> F + Clone + Send + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        if let Some(session) = &self.session {
            return request(MasterSession::clone(session)).await;
        }
        if let (Process::Daemon(minion), Origin::Internal) = (&self.process, &self.origin) {
            let _ = timeout(SIGN_ON_WAIT, minion.links.wait_for_any()).await;
        }
        if let Some(sender) =
            self.job_sender().filter(|job_sender| !job_sender.is_closed()).cloned()
        {
            return request(MasterSession {
                sender,
                inventory_sync: None,
                time_limit: JOB_ORIGIN_TIMEOUT,
                _link: None,
            })
            .await;
        }
        let (mut requests, mut failure) = (self.request_all(request).await?, anyhow!(NO_MASTER));
        while let Some(reply) = requests.join_next().await {
            match reply?.outcome {
                Ok(response) => return Ok(response),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// Opens a temporary session with each address and runs the request on it.
    async fn spawn_with_new_sessions<T, F>(
        &self,
        addresses: Vec<Address>,
        time_limit: Duration,
        request: impl Fn(MasterSession) -> F + Clone + Send + 'static,
        requests: &mut JoinSet<MasterOutcome<T>>,
    ) -> Result<()>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let config = self.config.clone();
        let caller = blocking(move || Connector::new(&config, None)).await?;
        for address in addresses {
            let (caller, request, name) = (caller.clone(), request.clone(), address.clone());
            requests.spawn(labeled(name, false, async move {
                let sign_on = caller.sign_on(&address, |why| bail!(why));
                MasterSession::run_once(
                    with_timeout(time_limit, sign_on).await?,
                    time_limit,
                    request,
                )
                .await
            }));
        }
        Ok(())
    }

    fn job_sender(&self) -> Option<&Sender<ToMaster>> {
        match &self.origin {
            Origin::Job(sender) => Some(sender),
            Origin::Call | Origin::Schedule | Origin::Internal => None,
        }
    }
}

async fn labeled<T>(
    address: Address,
    is_job_origin: bool,
    request: impl Future<Output = Result<T>>,
) -> MasterOutcome<T> {
    MasterOutcome {
        is_job_origin,
        outcome: request.await.with_context(|| format!("the master at {address}")),
    }
}

pub(super) async fn with_timeout<T>(
    time_limit: Duration,
    response: impl Future<Output = Result<T, impl Into<anyhow::Error>>>,
) -> Result<T> {
    let timed_out = |_| anyhow!("it did not answer in {} s", time_limit.as_secs_f64());
    timeout(time_limit, response).await.map_err(timed_out)?.map_err(Into::into)
}
