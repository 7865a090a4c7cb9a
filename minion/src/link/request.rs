//! Requests from a one-shot call to its masters.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use brine_runtime::daemon::blocking;
use brine_transport::Address;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use super::connect_race::ConnectRace;
use super::failover::MasterOrder;
use super::sign_on::is_restart;
use super::{Connector, Link};
use crate::config::Config;

/// Runs `work` against every master, or under failover against one after another until it succeeds.
/// Returns the outcome for each master that responded or timed out. Takes at most `timeout`,
/// including DNS lookups.
pub(crate) async fn with_masters<T, Work>(
    config: &Config,
    timeout: Duration,
    work: impl Fn(Link) -> Work + Clone + Send + 'static,
) -> Result<Vec<(Address, Result<T>)>>
where
    T: Send + 'static,
    Work: Future<Output = Result<T>> + Send + 'static,
{
    let connector = Connector::new(config, None)?;
    let limit = Deadline { timeout, deadline: Instant::now() + timeout };
    if let Some(failover) = config.masters.failover {
        return Ok(
            with_first_available(failover.order_for_call(config)?, connector, limit, work).await
        );
    }
    let requests = config.masters.addresses.iter().cloned().enumerate().map(|(index, address)| {
        let request = limit.request(connector.clone(), address.clone(), work.clone());
        async move { (index, (address, request.await)) }
    });
    let mut outcomes = requests.collect::<JoinSet<_>>().join_all().await;
    outcomes.sort_by_key(|(index, _)| *index);
    Ok(outcomes.into_iter().map(|(_, outcome)| outcome).collect())
}

async fn with_first_available<T, Work: Future<Output = Result<T>>>(
    MasterOrder { order, selection }: MasterOrder,
    connector: Connector,
    limit: Deadline,
    work: impl Fn(Link) -> Work,
) -> Vec<(Address, Result<T>)> {
    let (first, mut outcomes) = (order.first().cloned(), Vec::new());
    let mut race = ConnectRace::new(order, limit.timeout, move |address, _| {
        let connector = connector.clone();
        async move { (limit.sign_on(&connector, &address).await, address) }
    });
    while let Some((link, address)) = race.next().await {
        let outcome = match link {
            Ok(link) => limit.run(work(link)).await,
            Err(error) => Err(error),
        };
        let succeeded = outcome.is_ok();
        outcomes.push((address.clone(), outcome));
        if succeeded {
            if let Some(selection) = selection.filter(|_| first.as_ref() != Some(&address)) {
                blocking(move || selection.save(Some(&address))).await;
            }
            break;
        }
    }
    outcomes
}

/// The time limit on a call's requests to its masters.
#[derive(Clone, Copy)]
struct Deadline {
    timeout: Duration,
    deadline: Instant,
}

impl Deadline {
    async fn run<T>(self, step: impl Future<Output = Result<T>>) -> Result<T> {
        let timed_out = |_| Err(anyhow!("it did not answer within {:?} (--timeout)", self.timeout));
        timeout_at(self.deadline, step).await.unwrap_or_else(timed_out)
    }

    /// Signs on and runs `work`. Retries once if a cluster member restarts meanwhile, since the
    /// address may then reach another member.
    async fn request<T, Work: Future<Output = Result<T>>>(
        self,
        connector: Connector,
        address: Address,
        work: impl Fn(Link) -> Work,
    ) -> Result<T> {
        let link = self.sign_on(&connector, &address).await?;
        let is_member = link.master.founding.is_some();
        match self.run(work(link)).await {
            Err(error) if is_member && is_restart(&error) => {}
            outcome => return outcome,
        }
        let link = self.sign_on(&connector, &address).await?;
        self.run(work(link)).await
    }

    async fn sign_on(self, connector: &Connector, address: &Address) -> Result<Link> {
        self.run(connector.sign_on(address, |why| bail!(why))).await
    }
}
