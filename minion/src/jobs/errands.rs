//! The two things that the minion does for each master that gives it jobs, by whichever route there
//! is: claiming parts, and delivering their returns.

use std::sync::Arc;
use std::time::{Duration, Instant};

use brine_common::clock::Timestamp;
use brine_common::transport::{Backoff, CallError};
use brine_wire::jobs::{Claim, Kept, Returns};
use brine_wire::packet::Request;
use brine_wire::{StoreId, ToMaster};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::routes::{Route, Routes};
use crate::service::Minion;

/// How long a member in between may be silent once there is a better way.
const RELAY_PATIENCE: Duration = Duration::from_secs(1);

/// A claim also tells the master what a restart has cut off. One that fails is made again, with a
/// higher number, since the master may have given parts to it.
pub(super) async fn claim(minion: Minion, asker: StoreId, nudged: Arc<Notify>) {
    let (jobs, mut backoff) = (&minion.jobs, Backoff::default());
    nudged.notified().await;
    for number in 1.. {
        let route = loop {
            let _ = jobs.gate.subscribe().wait_for(|gate| !gate.is_shut).await;
            let route = jobs.routes.to(asker).await;
            if !jobs.gate.borrow().is_shut {
                break route;
            }
        };
        let asked = (Instant::now(), Timestamp::now());
        let claim = Claim { asker, number, holding: jobs.holding(asker) };
        jobs.gate.send_modify(|gate| gate.claims += 1);
        let orders = call(&jobs.routes, asker, &route, claim).await;
        jobs.gate.send_modify(|gate| gate.claims -= 1);
        let orders = match orders {
            Ok(orders) => orders,
            Err(why) => {
                tracing::debug!("cannot claim jobs: {why}");
                let _ = timeout(backoff.next_wait(), nudged.notified()).await;
                continue;
            }
        };
        backoff = Backoff::default();
        // The wall clock too, since the other stands still while a machine is suspended.
        let waited = asked.0.elapsed().max(Timestamp::now().since(asked.1));
        let (fresh, stale): (_, Vec<_>) =
            orders.into_iter().partition(|order| waited.as_millis() <= order.valid_ms.into());
        fresh.into_iter().for_each(|order| jobs.start(order, &minion, asker, &route.sender));
        // Claiming again without a stale order gives it back, for the master to judge afresh.
        if stale.is_empty() {
            nudged.notified().await;
        }
    }
}

/// Sends the asker's line of returns in order. While it is out of its cluster's reach, the cluster
/// is given a copy of each, and the line waits for the asker to come back.
pub(super) async fn deliver(minion: Minion, asker: StoreId) {
    let (routes, queue) = (&minion.jobs.routes, &minion.jobs.returns);
    let (mut copied, mut backoff) = (None, Backoff::default());
    loop {
        queue.wait_for(asker, None).await;
        let route = routes.to(asker).await;
        copied = copied.filter(|_| route.relay.is_some());
        // Once all are copied there are none, and the call only asks whether the asker is back.
        let (numbers, parcels) = queue.next(asker, copied).await;
        let only_copy = copied.is_some() && !parcels.is_empty();
        match call(routes, asker, &route, Returns { asker, parcels, only_copy }).await {
            Ok(Kept::Stored) => {
                queue.remove(asker, &numbers);
                (copied, backoff) = (None, Backoff::default());
                continue;
            }
            Ok(Kept::Copied) if !numbers.is_empty() => {
                copied = numbers.last().copied();
                continue;
            }
            Ok(Kept::Copied) => routes.pass_over(asker, &route),
            Err(why) => tracing::debug!("returns are sent again: {why}"),
        }
        let wait = backoff.next_wait();
        // Some other member may reach the asker, but all are not to be tried without a pause.
        let route = routes.to(asker).await;
        tokio::select! {
            _ = timeout(wait, routes.bettered(asker, &route)) => {}
            () = queue.wait_for(asker, copied), if copied.is_some() && numbers.is_empty() => {}
        }
    }
}

async fn call<R: Request<Message = ToMaster>>(
    routes: &Routes,
    asker: StoreId,
    route: &Route,
    request: R,
) -> Result<R::Reply, CallError> {
    let give_up = async {
        routes.bettered(asker, route).await;
        tokio::time::sleep(RELAY_PATIENCE).await;
    };
    tokio::select! {
        reply = route.sender.call(request) => reply.inspect_err(|_| routes.pass_over(asker, route)),
        () = give_up, if route.relay.is_some() => Err(CallError::Failed("there is a better route".into())),
    }
}
