//! How a one-shot call reaches its masters.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use brine_common::service::blocking;
use brine_common::transport::Address;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use super::failover::Itinerary;
use super::sign_on::is_restart;
use super::tour::Tour;
use super::{Caller, Link};
use crate::config::Config;

/// Does `work` with every master, or under failover with one after another until it succeeds, and
/// says how it went with each that answered or ran out of time. It takes `timeout` at most, name
/// look-ups included.
pub(crate) async fn visit<T, Work>(
    config: &Config,
    timeout: Duration,
    work: impl Fn(Link) -> Work + Clone + Send + 'static,
) -> Result<Vec<(Address, Result<T>)>>
where
    T: Send + 'static,
    Work: Future<Output = Result<T>> + Send + 'static,
{
    let caller = Caller::new(config, None)?;
    let limit = Limit { timeout, deadline: Instant::now() + timeout };
    if let Some(failover) = config.masters.failover {
        return Ok(visit_in_turn(failover.follow(config)?, caller, limit, work).await);
    }
    let visits = config.masters.addresses.iter().cloned().enumerate().map(|(place, address)| {
        let attend = limit.attend(caller.clone(), address.clone(), work.clone());
        async move { (place, (address, attend.await)) }
    });
    let mut outcomes = visits.collect::<JoinSet<_>>().join_all().await;
    outcomes.sort_by_key(|(place, _)| *place);
    Ok(outcomes.into_iter().map(|(_, outcome)| outcome).collect())
}

async fn visit_in_turn<T, Work: Future<Output = Result<T>>>(
    Itinerary { order, choice }: Itinerary,
    caller: Caller,
    limit: Limit,
    work: impl Fn(Link) -> Work,
) -> Vec<(Address, Result<T>)> {
    let (usual, mut outcomes) = (order.first().cloned(), Vec::new());
    let mut tour = Tour::new(order, limit.timeout, move |address, _| {
        let caller = caller.clone();
        async move { (limit.sign_on(&caller, &address).await, address) }
    });
    while let Some((link, address)) = tour.next().await {
        let outcome = match link {
            Ok(link) => limit.on(work(link)).await,
            Err(error) => Err(error),
        };
        let served = outcome.is_ok();
        outcomes.push((address.clone(), outcome));
        if served {
            if let Some(choice) = choice.filter(|_| usual.as_ref() != Some(&address)) {
                blocking(move || choice.save(Some(&address))).await;
            }
            break;
        }
    }
    outcomes
}

/// The time that a call has for its masters.
#[derive(Clone, Copy)]
struct Limit {
    timeout: Duration,
    deadline: Instant,
}

impl Limit {
    async fn on<T>(self, step: impl Future<Output = Result<T>>) -> Result<T> {
        let silent = |_| Err(anyhow!("it did not answer within {:?} (--timeout)", self.timeout));
        timeout_at(self.deadline, step).await.unwrap_or_else(silent)
    }

    /// If a member of a cluster goes away meanwhile, the address may lead to another.
    async fn attend<T, Work: Future<Output = Result<T>>>(
        self,
        caller: Caller,
        address: Address,
        work: impl Fn(Link) -> Work,
    ) -> Result<T> {
        let link = self.sign_on(&caller, &address).await?;
        let is_member = link.master.founding.is_some();
        match self.on(work(link)).await {
            Err(error) if is_member && is_restart(&error) => {}
            outcome => return outcome,
        }
        let link = self.sign_on(&caller, &address).await?;
        self.on(work(link)).await
    }

    async fn sign_on(self, caller: &Caller, address: &Address) -> Result<Link> {
        self.on(caller.sign_on(address, |why| bail!(why))).await
    }
}
