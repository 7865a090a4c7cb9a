//! The two tasks that the minion runs for each origin (a master that sends it jobs), over any
//! available route: claiming job parts, and delivering their returns.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use brine_runtime::clock::Timestamp;
use brine_transport::{Backoff, CallError};
use brine_wire::link::packet::Request;
use brine_wire::minion::jobs::{Claim, ReturnAck, Returns};
use brine_wire::{StoreId, ToMaster};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::Jobs;
use super::routes::{Route, Routes};
use crate::exec::CallContext;

/// How long to keep waiting for a relay's reply once a better route exists.
const RELAY_TIMEOUT: Duration = Duration::from_secs(1);

/// Claims jobs whenever the origin has some. A claim also lists the parts that the minion holds, so
/// the master learns which ones a restart interrupted. A failed claim is retried with a higher
/// number, since the master may have assigned parts to it.
pub(super) async fn claim(
    jobs: Jobs,
    ctx: CallContext,
    origin: StoreId,
    jobs_available: Arc<Notify>,
) {
    let mut backoff = Backoff::default();
    jobs_available.notified().await;
    for number in 1.. {
        let route = loop {
            let _ = jobs.gate.subscribe().wait_for(|gate| !gate.is_paused).await;
            let route = jobs.routes.route_to(origin).await;
            if !jobs.gate.borrow().is_paused {
                break route;
            }
        };
        let sent_at = (Instant::now(), Timestamp::now());
        let claim = Claim { origin, number, holding: jobs.held_parts(origin) };
        jobs.gate.send_modify(|gate| gate.claims_in_flight += 1);
        let dispatches = call(&jobs.routes, origin, &route, claim).await;
        jobs.gate.send_modify(|gate| gate.claims_in_flight -= 1);
        let dispatches = match dispatches {
            Ok(dispatches) => dispatches,
            Err(why) => {
                tracing::debug!("cannot claim jobs: {why}");
                let _ = timeout(backoff.next_wait(), jobs_available.notified()).await;
                continue;
            }
        };
        backoff = Backoff::default();
        // Check the wall clock too, since the monotonic clock stops while the machine is suspended.
        let waited = sent_at.0.elapsed().max(Timestamp::now().since(sent_at.1));
        let (fresh, stale): (_, Vec<_>) = dispatches
            .into_iter()
            .partition(|dispatch| waited.as_millis() <= dispatch.valid_ms.into());
        fresh.into_iter().for_each(|dispatch| jobs.start(dispatch, &ctx, origin, &route.sender));
        // Claiming again without a stale dispatch hands it back, so that the master can re-evaluate
        // it.
        if stale.is_empty() {
            jobs_available.notified().await;
        }
    }
}

/// Sends the origin's queued returns in order. While its cluster cannot reach the origin, the
/// cluster receives a copy of each return, and the queue is kept until the origin is back.
pub(super) async fn deliver(jobs: Jobs, origin: StoreId) {
    let (routes, queue) = (&jobs.routes, &jobs.returns);
    let (mut replicated_through, mut backoff) = (None, Backoff::default());
    loop {
        queue.wait_for(origin, None).await;
        let route = routes.route_to(origin).await;
        replicated_through = replicated_through.filter(|_| route.relay.is_some());
        // Once everything is copied this is empty, and the call only checks whether the origin is
        // back.
        let (numbers, batches) = queue.next_batches(origin, replicated_through).await;
        let only_copy = replicated_through.is_some() && !batches.is_empty();
        match call(routes, origin, &route, Returns { origin, batches, only_copy }).await {
            Ok(ReturnAck::Stored) => {
                queue.remove(origin, &numbers);
                (replicated_through, backoff) = (None, Backoff::default());
                continue;
            }
            Ok(ReturnAck::Copied) if !numbers.is_empty() => {
                replicated_through = numbers.last().copied();
                continue;
            }
            Ok(ReturnAck::Copied) => routes.try_next_relay(origin, &route),
            Err(why) => tracing::debug!("will resend returns: {why}"),
        }
        let wait = backoff.next_wait();
        // Another member may be able to reach the origin, but back off before trying it.
        let route = routes.route_to(origin).await;
        tokio::select! {
            _ = timeout(wait, routes.wait_for_better(origin, &route)) => {}
            () = queue.wait_for(origin, replicated_through), if replicated_through.is_some() && numbers.is_empty() => {}
        }
    }
}

async fn call<R: Request<Message = ToMaster>>(
    routes: &Routes,
    origin: StoreId,
    route: &Route,
    request: R,
) -> Result<R::Reply, CallError> {
    let give_up = async {
        routes.wait_for_better(origin, route).await;
        tokio::time::sleep(RELAY_TIMEOUT).await;
    };
    tokio::select! {
        reply = route.sender.call(request) => reply.inspect_err(|_| routes.try_next_relay(origin, route)),
        () = give_up, if route.relay.is_some() => Err(CallError::Failed("there is a better route".into())),
    }
}
