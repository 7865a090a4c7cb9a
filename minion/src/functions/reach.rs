//! How a function reaches the masters: by the service's links, or by signing on for one call.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use brine_common::service::blocking;
use brine_common::transport::{Address, Sender};
use brine_wire::ToMaster;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::{Host, Origin, Process, Return};
use crate::inventory::Registrar;
use crate::link::{self, Caller, Link, LinkState};

/// How long the service waits for the master whose job it is running, and for any other.
const PATIENCE_WITH_ASKER: Duration = Duration::from_secs(30);
const PATIENCE: Duration = Duration::from_secs(5);

/// How long the minion's own work waits for a link, since it begins before there is one.
const SIGNING_ON: Duration = Duration::from_secs(10);

pub(super) const NO_MASTER: &str = "the minion is not connected to any master";

/// A session with one master.
#[derive(Clone)]
pub(super) struct Way {
    pub(super) sender: Sender<ToMaster>,
    /// Only the service has one.
    pub(super) registrar: Option<Registrar>,
    patience: Duration,
    /// A session that was made for one call lasts as long as the way to it.
    _link: Option<Arc<Link>>,
}

/// How an errand at one master ended. An error names the master.
pub(super) struct Visit<T> {
    pub(super) is_asker: bool,
    pub(super) outcome: Result<T>,
}

impl Way {
    fn owning(link: Link, patience: Duration) -> Self {
        let sender = link.session.sender.clone();
        Self { sender, registrar: None, patience, _link: Some(Arc::new(link)) }
    }

    /// Runs an errand on a session that ends with it, unless the errand keeps the way.
    async fn run_once<F: Future>(
        link: Link,
        patience: Duration,
        errand: impl Fn(Self) -> F,
    ) -> F::Output {
        let way = Self::owning(link, patience);
        errand(way.clone()).await
    }

    /// Gives up on a master that is silent.
    pub(super) async fn wait<T>(
        &self,
        answer: impl Future<Output = Result<T, impl Into<anyhow::Error>>>,
    ) -> Result<T> {
        within(self.patience, answer).await
    }
}

impl Host {
    pub(crate) fn is_local(&self) -> bool {
        matches!(self.process, Process::OneShot { local: true, .. })
    }

    /// For a function that would have the service speak to a master.
    pub(super) async fn ask_service_unless_local(&self) -> Result<Option<Return>> {
        if self.is_local() { Ok(None) } else { self.ask_service().await }
    }

    /// Runs an errand at every master at once. The service leaves out those that it has no link to.
    pub(super) async fn visit_masters<T, F>(
        &self,
        errand: impl Fn(Way) -> F + Clone + Send + 'static,
    ) -> Result<JoinSet<Visit<T>>>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let mut visits = JoinSet::new();
        match self.process {
            Process::OneShot { local: true, .. } => {}
            Process::OneShot { timeout: patience, .. } if self.config.masters.one_at_a_time() => {
                let signed_on = |link| std::future::ready(Ok(link));
                for (address, link) in link::visit(&self.config, patience, signed_on).await? {
                    let errand = errand.clone();
                    visits.spawn(visit(address, false, async move {
                        Way::run_once(link?, patience, errand).await
                    }));
                }
            }
            Process::OneShot { timeout: patience, .. } => {
                let addresses = self.config.masters.addresses.clone();
                self.call_on(addresses, patience, errand, &mut visits).await?;
            }
            Process::Service(ref minion) => {
                for (address, link) in minion.links.connected() {
                    let is_asker = self.asker().is_some_and(|asker| asker.same(&link.sender));
                    let patience = if is_asker { PATIENCE_WITH_ASKER } else { PATIENCE };
                    let way = Way {
                        sender: link.sender,
                        registrar: Some(link.registrar),
                        patience,
                        _link: None,
                    };
                    visits.spawn(visit(address, is_asker, errand(way)));
                }
            }
        }
        Ok(visits)
    }

    /// As [`visit_masters`](Self::visit_masters), but it tries every address, even under failover.
    pub(super) async fn visit_every_address<T, F>(
        &self,
        errand: impl Fn(Way) -> F + Clone + Send + 'static,
    ) -> Result<JoinSet<Visit<T>>>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let mut addresses = self.config.masters.addresses.clone();
        let (mut visits, patience) = match &self.process {
            Process::OneShot { local: true, .. } => return Ok(JoinSet::new()),
            Process::OneShot { timeout, .. } => (JoinSet::new(), *timeout),
            Process::Service(minion) => {
                addresses
                    .retain(|address| matches!(minion.links.state(address), LinkState::Down(_)));
                (self.visit_masters(errand.clone()).await?, PATIENCE)
            }
        };
        self.call_on(addresses, patience, errand, &mut visits).await?;
        Ok(visits)
    }

    /// Runs an errand at every master, and waits for all. It must go well at the master whose job
    /// this is, or for `brine-call` at any one. Another's failure is a warning.
    pub(super) async fn tell_masters<F>(
        &self,
        errand: impl Fn(Way) -> F + Clone + Send + 'static,
    ) -> Result<()>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let mut visits = self.visit_masters(errand).await?.join_all().await;
        let needed = match self.origin {
            Origin::Job(_) => Some(
                (visits.iter().position(|visit| visit.is_asker))
                    .context("the link to the master that sent the job was lost")?,
            ),
            Origin::Call if !self.is_local() => {
                ensure!(!visits.is_empty(), NO_MASTER);
                Some(visits.iter().position(|visit| visit.outcome.is_ok()).unwrap_or(0))
            }
            Origin::Call | Origin::Schedule | Origin::Itself => None,
        };
        let outcome = needed.map_or(Ok(()), |place| visits.remove(place).outcome);
        for error in visits.into_iter().filter_map(|visit| visit.outcome.err()) {
            tracing::warn!("{error:#}");
        }
        outcome
    }

    /// Puts a question to the master whose job this is, or else takes the first answer of any.
    /// Within a state run, it is the master that the run began with.
    pub(super) async fn ask_a_master<T, F>(
        &self,
        question: impl Fn(Way) -> F + Clone + Send + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        if let Some(way) = &self.way {
            return question(Way::clone(way)).await;
        }
        if let (Process::Service(minion), Origin::Itself) = (&self.process, &self.origin) {
            let _ = timeout(SIGNING_ON, minion.links.wait_for_any()).await;
        }
        if let Some(sender) = self.asker().filter(|asker| !asker.is_closed()).cloned() {
            return question(Way {
                sender,
                registrar: None,
                patience: PATIENCE_WITH_ASKER,
                _link: None,
            })
            .await;
        }
        let (mut visits, mut failure) = (self.visit_masters(question).await?, anyhow!(NO_MASTER));
        while let Some(visit) = visits.join_next().await {
            match visit?.outcome {
                Ok(answer) => return Ok(answer),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// Signs on to each address for the errand alone.
    async fn call_on<T, F>(
        &self,
        addresses: Vec<Address>,
        patience: Duration,
        errand: impl Fn(Way) -> F + Clone + Send + 'static,
        visits: &mut JoinSet<Visit<T>>,
    ) -> Result<()>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let config = self.config.clone();
        let caller = blocking(move || Caller::new(&config, None)).await?;
        for address in addresses {
            let (caller, errand, name) = (caller.clone(), errand.clone(), address.clone());
            visits.spawn(visit(name, false, async move {
                let sign_on = caller.sign_on(&address, |why| bail!(why));
                Way::run_once(within(patience, sign_on).await?, patience, errand).await
            }));
        }
        Ok(())
    }

    fn asker(&self) -> Option<&Sender<ToMaster>> {
        match &self.origin {
            Origin::Job(sender) => Some(sender),
            Origin::Call | Origin::Schedule | Origin::Itself => None,
        }
    }
}

async fn visit<T>(
    address: Address,
    is_asker: bool,
    errand: impl Future<Output = Result<T>>,
) -> Visit<T> {
    Visit { is_asker, outcome: errand.await.with_context(|| format!("the master at {address}")) }
}

pub(super) async fn within<T>(
    patience: Duration,
    answer: impl Future<Output = Result<T, impl Into<anyhow::Error>>>,
) -> Result<T> {
    let silent = |_| anyhow!("it did not answer in {} s", patience.as_secs_f64());
    timeout(patience, answer).await.map_err(silent)?.map_err(Into::into)
}
