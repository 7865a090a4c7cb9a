//! Handles clients' requests. [`handle`] is the only entry point, for the Unix socket, HTTP, the
//! reactor and the master's Python.

pub(crate) mod backup;
mod client;
pub(crate) mod cluster;
mod decision;
mod master;
mod python_client;
mod reactor_client;
pub(crate) mod request;
pub(crate) mod runners;
pub(crate) mod status;

use anyhow::Result;
use brine_access::{Principal, Rights};
use brine_runtime::ipc::ReplySink;
use brine_wire::value::json;
pub(crate) use client::{ApiError, Client, ErrorKind, Piece, Reply};
pub(crate) use master::Master;
pub(crate) use python_client::for_python;
use request::{KeyList, Request};
use runners::{Lossless, ReplyItem};

/// Decides whether `principal` may make a request, executes it, and sends the items of its reply to `sink`.
pub(crate) async fn handle(
    master: &Master,
    principal: Principal,
    mut request: Request,
    sink: ReplySink,
) -> Result<()> {
    tracing::trace!("handling a request from {principal}");
    let rights = decision::decide(master, &principal, &mut request)?;
    execute(master, principal, rights, request, sink).await
}

async fn execute(
    master: &Master,
    principal: Principal,
    rights: Rights,
    request: Request,
    sink: ReplySink,
) -> Result<()> {
    let Master { cluster, raft, keys, resolver, jobs, .. } = master;
    match request {
        Request::ListKeys => {
            keys.import_preseeded(raft, &sink).await?;
            let minions = keys.list(cluster, &sink).await?;
            let (master_key, needs_confirmation) = (cluster.public_key(), !keys.is_confirmed());
            sink.send(KeyList { master: master_key, minions, needs_confirmation }).await
        }
        Request::ConfirmKeys => sink.send(keys.confirm().await?).await,
        Request::ChangeKeys(action, listed) => {
            sink.send(keys.apply_action(action, listed, cluster, raft, &sink).await?).await
        }
        Request::Wheel(reaction) => {
            keys.import_preseeded(raft, &sink).await?;
            let mut chosen = keys.list(cluster, &sink).await?;
            chosen.retain(|key| reaction.selects(key));
            let changed = keys.apply_action(reaction.action, chosen, cluster, raft, &sink).await?;
            let ids = changed.iter().map(|key| json!(key.id)).collect();
            sink.send(ReplyItem::Value(Lossless(ids))).await
        }
        Request::Run { call, wants_json } => {
            runners::run(&call, wants_json, master.clone(), (principal, rights), sink).await
        }
        Request::Preview(spec) => resolver.preview(&spec, sink).await,
        Request::Explain(spec) => resolver.explain(&spec, sink).await,
        Request::Job { spec, request, ticket } => {
            jobs.run((&principal, &rights), &spec, *request, ticket, resolver, sink).await
        }
        Request::ReactionJob(job) => {
            jobs.run_reaction((&principal, &rights), *job, resolver, sink).await
        }
        Request::Interrupt(ticket) => sink.send(jobs.interrupt(ticket).await?).await,
    }
}
