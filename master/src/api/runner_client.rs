//! Passes the reactor's runner and wheel reactions to [`handle`], and collects the replies.

use anyhow::Result;
use brine_runtime::ipc::ReplySink;
use brine_wire::value::Value;
use brine_wire::{Call, codec};
use futures_util::future::BoxFuture;

use super::request::Request;
use super::runners::ReplyItem;
use super::{Master, handle};
use crate::automation::reactor::{KeyReaction, RunnerClient};
use crate::principal::Principal;

impl RunnerClient for Master {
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
            ReplyItem::Value(whole) => value = whole.0,
            ReplyItem::Entries(entries) => {
                entries.into_iter().for_each(|(key, it)| value[&*key] = it.0)
            }
            ReplyItem::Text(more) => value = [value.as_str().unwrap_or(""), &more].concat().into(),
        }
    };
    let reply = |sink| handle(master, principal, request, sink);
    ReplySink::collect(reply, collect).await.map(|()| value)
}
