//! Requests from functions to masters, over the daemon's links or over a session opened for one
//! call.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use brine_runtime::daemon::blocking;
use brine_transport::{Address, CallError, Sender};
use brine_wire::ToMaster;
use brine_wire::minion::jobs::PartId;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::{Connector, Link, LinkState, Links, Masters, with_masters};
use crate::resources::inventory::InventorySync;

/// The daemon's request timeouts: for the master that sent the current job, and for any other.
const JOB_ORIGIN_TIMEOUT: Duration = Duration::from_secs(30);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// How long an internal call waits for a link, since it can start before the first sign-on.
const SIGN_ON_WAIT: Duration = Duration::from_secs(10);

pub(crate) const NO_MASTER: &str = "the minion is not connected to any master";

/// A session with one master.
#[derive(Clone)]
pub(crate) struct MasterSession {
    pub(crate) sender: Sender<ToMaster>,
    /// Only set in the daemon.
    pub(crate) inventory_sync: Option<InventorySync>,
    time_limit: Duration,
    /// Keeps a session that was opened for one call alive.
    _link: Option<Arc<Link>>,
}

/// The outcome of a request to one master. An error includes the master's address.
pub(crate) struct MasterOutcome<T> {
    address: Address,
    pub(crate) is_job_origin: bool,
    pub(crate) outcome: Result<T>,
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
    pub(crate) async fn wait<T>(
        &self,
        response: impl Future<Output = Result<T, impl Into<anyhow::Error>>>,
    ) -> Result<T> {
        with_timeout(self.time_limit, response).await
    }
}

/// Who requested the call.
#[derive(Clone)]
pub(crate) enum CallOrigin {
    /// `brine-call`.
    Call,
    /// A master's job, with the session that delivered it.
    Job(Sender<ToMaster>),
    /// The schedule or `startup_states`. As with a job, a user wrote the call and may read its
    /// return.
    Schedule,
    /// The minion itself, for example when it updates the mine.
    Internal,
}

/// Where a call's sessions come from.
pub(crate) enum Sessions {
    /// `--local`: no master may be contacted.
    None,
    /// A one-shot call signs on for each request, and waits this long for an unresponsive master.
    OnDemand(Duration),
    Daemon(Links),
}

/// Sends the requests of one call.
pub(crate) struct MasterClient {
    pub(crate) masters: Arc<Masters>,
    pub(crate) sessions: Sessions,
    pub(crate) origin: CallOrigin,
    /// If set, [`request_any`](Self::request_any) uses this session.
    pub(crate) pinned: Option<Arc<MasterSession>>,
    /// If set, files and pillar come from the commits of this part's job.
    pub(crate) pinned_part: Option<PartId>,
}

/// Explains an older master's answer to a request for a job's commits.
pub(super) fn explain_unpinned(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref::<CallError>() {
        Some(CallError::Unsupported) => {
            anyhow!("it is of an older release, which cannot serve the commits of a run")
        }
        _ => error,
    }
}

/// Why no master gave a result.
#[derive(Debug, thiserror::Error)]
pub(crate) enum RequestError {
    /// The last master to respond reported a failure of its own.
    #[error(transparent)]
    Rejected(anyhow::Error),
    #[error(transparent)]
    Failed(#[from] anyhow::Error),
}

impl MasterClient {
    /// Sends a request to all masters concurrently. The daemon skips masters that it is not
    /// connected to.
    pub(crate) async fn request_all<T, F>(
        &self,
        request: impl Fn(MasterSession) -> F + Clone + Send + 'static,
    ) -> Result<JoinSet<MasterOutcome<T>>>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let mut requests = JoinSet::new();
        match self.sessions {
            Sessions::None => {}
            Sessions::OnDemand(time_limit) if self.masters.uses_failover() => {
                let signed_on = |link| std::future::ready(Ok(link));
                for (address, link) in with_masters(&self.masters, time_limit, signed_on).await? {
                    let request = request.clone();
                    requests.spawn(labeled(address, false, async move {
                        MasterSession::run_once(link?, time_limit, request).await
                    }));
                }
            }
            Sessions::OnDemand(time_limit) => {
                let addresses = self.masters.addresses.clone();
                self.spawn_with_new_sessions(addresses, time_limit, request, &mut requests).await?;
            }
            Sessions::Daemon(ref links) => {
                for (address, link) in links.connected() {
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
    pub(crate) async fn request_every_address<T, F>(
        &self,
        request: impl Fn(MasterSession) -> F + Clone + Send + 'static,
    ) -> Result<JoinSet<MasterOutcome<T>>>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let mut addresses = self.masters.addresses.clone();
        let (mut requests, time_limit) = match &self.sessions {
            Sessions::None => return Ok(JoinSet::new()),
            Sessions::OnDemand(timeout) => (JoinSet::new(), *timeout),
            Sessions::Daemon(links) => {
                addresses.retain(|address| matches!(links.state(address), LinkState::Down(_)));
                (self.request_all(request.clone()).await?, REQUEST_TIMEOUT)
            }
        };
        self.spawn_with_new_sessions(addresses, time_limit, request, &mut requests).await?;
        Ok(requests)
    }

    /// Sends a request to all masters and waits for them. It must succeed on the master that sent
    /// the job, or for `brine-call` on at least one. Other failures are logged as warnings.
    pub(crate) async fn update_masters<F>(
        &self,
        request: impl Fn(MasterSession) -> F + Clone + Send + 'static,
    ) -> Result<()>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let mut requests = self.request_all(request).await?.join_all().await;
        let needed = match self.origin {
            CallOrigin::Job(_) => Some(
                (requests.iter().position(|reply| reply.is_job_origin))
                    .context("the link to the master that sent the job was lost")?,
            ),
            CallOrigin::Call if !matches!(self.sessions, Sessions::None) => {
                ensure!(!requests.is_empty(), NO_MASTER);
                Some(requests.iter().position(|reply| reply.outcome.is_ok()).unwrap_or(0))
            }
            CallOrigin::Call | CallOrigin::Schedule | CallOrigin::Internal => None,
        };
        let outcome = needed.map_or(Ok(()), |index| requests.remove(index).outcome);
        for error in requests.into_iter().filter_map(|reply| reply.outcome.err()) {
            tracing::warn!("{error:#}");
        }
        outcome
    }

    /// Sends a request to the master that sent the job, or else to all masters, taking the first
    /// success. A state run always uses the master it started with.
    pub(crate) async fn request_any<T, F>(
        &self,
        request: impl Fn(MasterSession) -> F + Clone + Send + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let request = move |session| {
            let response = request(session);
            async { response.await.map(Ok) }
        };
        Ok(self.request_any_or_rejection(request).await?)
    }

    /// Like [`request_any`](Self::request_any), for a request whose inner error is a master's rejection.
    pub(super) async fn request_any_or_rejection<T, F>(
        &self,
        request: impl Fn(MasterSession) -> F + Clone + Send + 'static,
    ) -> Result<T, RequestError>
    where
        T: Send + 'static,
        F: Future<Output = Result<Result<T>>> + Send + 'static,
    {
        if let Some(session) = &self.pinned {
            return request(MasterSession::clone(session)).await?.map_err(RequestError::Rejected);
        }
        if let (Sessions::Daemon(links), CallOrigin::Internal) = (&self.sessions, &self.origin) {
            let _ = timeout(SIGN_ON_WAIT, links.wait_for_any()).await;
        }
        if let Some(sender) =
            self.job_sender().filter(|job_sender| !job_sender.is_closed()).cloned()
        {
            let session = MasterSession {
                sender,
                inventory_sync: None,
                time_limit: JOB_ORIGIN_TIMEOUT,
                _link: None,
            };
            return request(session).await?.map_err(RequestError::Rejected);
        }
        let mut requests = self.request_all(request).await?;
        let mut failure = RequestError::Failed(anyhow!(NO_MASTER));
        while let Some(reply) = requests.join_next().await {
            let MasterOutcome { address, outcome, .. } = reply.map_err(anyhow::Error::from)?;
            failure = match outcome {
                Ok(Ok(response)) => return Ok(response),
                Ok(Err(why)) => RequestError::Rejected(why.context(label(&address))),
                Err(error) => RequestError::Failed(error),
            };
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
        let masters = self.masters.clone();
        let connector = blocking(move || Connector::new(&masters, None)).await?;
        for address in addresses {
            let (connector, request, name) = (connector.clone(), request.clone(), address.clone());
            requests.spawn(labeled(name, false, async move {
                let sign_on = connector.sign_on(&address, |why| bail!(why));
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
            CallOrigin::Job(sender) => Some(sender),
            CallOrigin::Call | CallOrigin::Schedule | CallOrigin::Internal => None,
        }
    }
}

async fn labeled<T>(
    address: Address,
    is_job_origin: bool,
    request: impl Future<Output = Result<T>>,
) -> MasterOutcome<T> {
    let outcome = request.await.with_context(|| label(&address));
    MasterOutcome { address, is_job_origin, outcome }
}

fn label(address: &Address) -> String {
    format!("the master at {address}")
}

pub(crate) async fn with_timeout<T>(
    time_limit: Duration,
    response: impl Future<Output = Result<T, impl Into<anyhow::Error>>>,
) -> Result<T> {
    let timed_out = |_| anyhow!("it did not answer in {} s", time_limit.as_secs_f64());
    timeout(time_limit, response).await.map_err(timed_out)?.map_err(Into::into)
}
