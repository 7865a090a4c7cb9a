//! Passes the reactor's reactions to [`handle`], and collects the replies.

use std::future::ready;
use std::sync::Arc;

use anyhow::Result;
use brine_access::Principal;
use brine_runtime::ipc::ReplySink;
use brine_wire::value::{Map, Value};
use brine_wire::{Call, codec};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::Notify;

use super::request::Request;
use super::runners::ReplyItem;
use super::{Master, handle};
use crate::automation::reactor::{ApiClient, JobStored, KeyReaction};
use crate::jobs::ReactionJob;

impl ApiClient for Master {
    fn job(&self, principal: Principal, job: ReactionJob) -> BoxFuture<'_, Result<JobStored>> {
        Box::pin(submit_job(self.clone(), principal, Request::ReactionJob(job.into())))
    }

    fn runner(
        &self,
        principal: Principal,
        call: Call,
        max_bytes: Option<usize>,
    ) -> BoxFuture<'_, Result<Value>> {
        Box::pin(collect_reply(
            self,
            principal,
            Request::Run { call, wants_json: false },
            max_bytes,
        ))
    }

    fn wheel(
        &self,
        principal: Principal,
        reaction: KeyReaction,
        max_bytes: Option<usize>,
    ) -> BoxFuture<'_, Result<Value>> {
        Box::pin(collect_reply(self, principal, Request::Wheel(reaction), max_bytes))
    }
}

/// Runs the request up to its first item, which says that the job is submitted, and returns the
/// rest of it.
async fn submit_job(master: Master, principal: Principal, request: Request) -> Result<JobStored> {
    let submitted = Arc::new(Notify::new());
    let notifier = submitted.clone();
    let mut reply = Box::pin(async move {
        let reply = |sink| handle(&master, principal, request, sink);
        ReplySink::collect(reply, |()| notifier.notify_one()).await
    });
    tokio::select! {
        outcome = &mut reply => outcome.map(|()| ready(()).boxed()),
        // The request cannot fail from here on, because it retries until the job is stored.
        () = submitted.notified() => Ok(reply.map(drop).boxed()),
    }
}

async fn collect_reply(
    master: &Master,
    principal: Principal,
    request: Request,
    max_bytes: Option<usize>,
) -> Result<Value> {
    let (mut value, mut room) = (Value::Null, max_bytes);
    let collect = |item: ReplyItem| {
        room = room.and_then(|room| room.checked_sub(codec::encode(&item).len()));
        match item {
            _ if room.is_none() => value = "VALUE_TRIMMED".into(),
            ReplyItem::ReturnsOf(_) => {}
            ReplyItem::Value(whole) => value = whole.0,
            ReplyItem::Entries(entries) => {
                if value.is_null() {
                    value = Map::new().into();
                }
                entries.into_iter().for_each(|(key, it)| value[&*key] = it.0)
            }
            ReplyItem::Text(more) => value = [value.as_str().unwrap_or(""), &more].concat().into(),
        }
    };
    let reply = |sink| handle(master, principal, request, sink);
    ReplySink::collect(reply, collect).await.map(|()| value)
}
