//! How a one-shot call reaches its masters.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use brine_common::transport::Address;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use super::{Caller, Link};
use crate::config::Config;

/// Does `work` with the masters that a one-shot call should use, and says how it went with each
/// that was tried. It takes `timeout` at most, name look-ups included.
pub(crate) async fn visit<T, Work>(
    config: &Config,
    timeout: Duration,
    work: impl Fn(Link) -> Work + Clone + Send + 'static,
) -> Result<Vec<(Address, Result<T>)>>
where
    T: Send + 'static,
    Work: Future<Output = Result<T>> + Send,
{
    let (caller, deadline) = (Caller::new(config, None)?, Instant::now() + timeout);
    let visits = config.masters.addresses.iter().cloned().enumerate().map(|(place, address)| {
        let (caller, work) = (caller.clone(), work.clone());
        async move {
            let to = &address;
            let visit = async move {
                let link = caller.sign_on(to, |why| bail!(why)).await?;
                work(link).await
            };
            let silent = |_| Err(anyhow!("it did not answer within {timeout:?} (--timeout)"));
            let outcome = timeout_at(deadline, visit).await.unwrap_or_else(silent);
            (place, (address, outcome))
        }
    });
    let mut outcomes = visits.collect::<JoinSet<_>>().join_all().await;
    outcomes.sort_by_key(|(place, _)| *place);
    Ok(outcomes.into_iter().map(|(_, outcome)| outcome).collect())
}
