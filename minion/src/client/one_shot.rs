//! Requests from a one-shot call to its masters.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use brine_runtime::daemon::blocking;
use brine_transport::Address;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use super::connect_race::ConnectRace;
use super::failover::MasterOrder;
use super::{Connector, Link, Masters, SessionError};

/// Runs `exchange` against every master, or under failover against one after another until it succeeds.
/// Returns the outcome for each master that responded or timed out. Takes at most `timeout`,
/// including DNS lookups.
pub(crate) async fn with_masters<T, Exchange>(
    masters: &Masters,
    timeout: Duration,
    exchange: impl Fn(Link) -> Exchange + Clone + Send + 'static,
) -> Result<Vec<(Address, Result<T, SessionError>)>>
where
    T: Send + 'static,
    Exchange: Future<Output = Result<T, SessionError>> + Send + 'static,
{
    let connector = Connector::new(masters, None)?;
    let limit = Deadline { timeout, deadline: Instant::now() + timeout };
    if let Some(failover) = masters.failover {
        return Ok(with_first_available(
            failover.order_for_call(masters)?,
            connector,
            limit,
            exchange,
        )
        .await);
    }
    let requests = masters.addresses.iter().cloned().enumerate().map(|(index, address)| {
        let request = limit.request(connector.clone(), address.clone(), exchange.clone());
        async move { (index, (address, request.await)) }
    });
    let mut outcomes = requests.collect::<JoinSet<_>>().join_all().await;
    outcomes.sort_by_key(|(index, _)| *index);
    Ok(outcomes.into_iter().map(|(_, outcome)| outcome).collect())
}

async fn with_first_available<T, Exchange: Future<Output = Result<T, SessionError>>>(
    MasterOrder { order, selection }: MasterOrder,
    connector: Connector,
    limit: Deadline,
    exchange: impl Fn(Link) -> Exchange,
) -> Vec<(Address, Result<T, SessionError>)> {
    let (first, mut outcomes) = (order.first().cloned(), Vec::new());
    let mut race = ConnectRace::new(order, limit.timeout, move |address, _| {
        let connector = connector.clone();
        async move { (limit.sign_on(&connector, &address).await, address) }
    });
    while let Some((link, address)) = race.next().await {
        let outcome = match link {
            Ok(link) => limit.run(exchange(link)).await,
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
    async fn run<T>(
        self,
        step: impl Future<Output = Result<T, SessionError>>,
    ) -> Result<T, SessionError> {
        let timed_out =
            |_| Err(anyhow!("it did not answer within {:?} (--timeout)", self.timeout).into());
        timeout_at(self.deadline, step).await.unwrap_or_else(timed_out)
    }

    /// Signs on and runs `exchange`. Retries once if a cluster member restarts meanwhile, since the
    /// address may then reach another member.
    async fn request<T, Exchange: Future<Output = Result<T, SessionError>>>(
        self,
        connector: Connector,
        address: Address,
        exchange: impl Fn(Link) -> Exchange,
    ) -> Result<T, SessionError> {
        let link = self.sign_on(&connector, &address).await?;
        let is_member = link.master.bootstrap_id.is_some();
        match self.run(exchange(link)).await {
            Err(error) if is_member && error.is_restart() => {}
            outcome => return outcome,
        }
        let link = self.sign_on(&connector, &address).await?;
        self.run(exchange(link)).await
    }

    async fn sign_on(self, connector: &Connector, address: &Address) -> Result<Link, SessionError> {
        self.run(connector.sign_on(address, |why| bail!(why))).await
    }
}
