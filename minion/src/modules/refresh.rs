//! `saltutil.*` functions that re-register grains and resources with the masters.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::daemon::blocking;
use brine_runtime::function::{Function, Return};
use brine_wire::minion::register::{
    AwaitReplication, Refusal, RegisterCall, RegisterReply, Totals,
};
use brine_wire::types::packed;
use brine_wire::{Chunker, Generation, Manifest, Record, ResourceType, Scope, SealedChunk};
use serde::Deserialize;

use crate::client::{MasterSession, NO_MASTER};
use crate::exec::{CallContext, ExecSettings, Process, functions, pillar, python};

functions! {
    impl RefreshGrains, RefreshResources;
}

/// Maximum attempts for a one-shot call when other processes keep superseding its registration.
const MAX_ATTEMPTS: usize = 20;

#[derive(Deserialize)]
struct RefreshGrains {
    refresh_pillar: Option<bool>,
}

impl Function<CallContext, Return> for RefreshGrains {
    const NAME: &str = "saltutil.refresh_grains";
    const HELP: &str = "Reloads the grains, and returns once the masters have them.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        if let Some(ret) = ctx.forward_to_daemon_unless_local().await? {
            return Ok(ret);
        }
        python::grains::refresh(&ctx).await?;
        let settings = ctx.settings.clone();
        blocking(move || settings.grains.load(&settings.id)).await?;
        register_grains(&ctx).await?;
        pillar::refresh_after_grains_change(&ctx, self.refresh_pillar).await;
        Ok(Return::ok(true))
    }
}

#[derive(Deserialize)]
struct RefreshResources {}

impl Function<CallContext, Return> for RefreshResources {
    const NAME: &str = "saltutil.refresh_resources";
    const HELP: &str =
        "Reads every source of resources again, and returns once the masters have the result.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        if let Process::OneShot { local, .. } = ctx.process {
            ensure!(!local, "resources are registered at masters, and --local uses none");
            let ret = ctx.forward_to_daemon().await?;
            return ret.context("brine-minion is not running; it reads every source as it starts");
        }
        // No timeout is needed: each source has its own, and an unresponsive master's link is
        // closed.
        let refresh = |session: MasterSession| async move {
            let outcome = session.inventory_sync.context("it has no link")?.refresh(None).await;
            // The job may come from a cluster member that this minion is not connected to.
            session.sender.call(AwaitReplication {}).await?;
            outcome
        };
        let outcomes = ctx.client().request_all(refresh).await?.join_all().await;
        ensure!(!outcomes.is_empty(), NO_MASTER);
        outcomes.into_iter().try_for_each(|reply| reply.outcome)?;
        Ok(Return::ok(true))
    }
}

/// Registers the current grains with the masters.
pub(super) async fn register_grains(ctx: &CallContext) -> Result<()> {
    let settings = ctx.settings.clone();
    let register = move |session: MasterSession| {
        let settings = settings.clone();
        async move {
            match &session.inventory_sync {
                Some(inventory_sync) => {
                    session.wait(inventory_sync.refresh(Some(&ResourceType::minion()))).await
                }
                None => register_once(&session, settings).await,
            }
        }
    };
    ctx.client().update_masters(register).await
}

/// Registers the grains from a one-shot call. They are read after the generation is chosen, so that
/// the winner of a race has seen the loser's change.
async fn register_once(session: &MasterSession, settings: Arc<ExecSettings>) -> Result<()> {
    let mut generation = Generation::default().next();
    for _ in 0..MAX_ATTEMPTS {
        let settings = settings.clone();
        let SealedChunk { name, body } = blocking(move || grains_chunk(&settings)).await?;
        let request = RegisterCall {
            chunk_rtype: ResourceType::minion(),
            generation,
            chunk_index: 0,
            chunk: Some(name),
            body: Some(body),
            chunk_final: Some(Totals { count: 1, manifest: Manifest(vec![name]).hash() }),
            functions: None,
            per_host: None,
            since: None,
        };
        generation = match session.wait(session.sender.call(request)).await? {
            RegisterReply::Committed => return Ok(()),
            RegisterReply::Refused(Refusal::Superseded(head)) => head.generation.next(),
            RegisterReply::Refused(Refusal::Unavailable(why) | Refusal::Invalid(why)) => bail!(why),
            _ => generation.next(),
        };
    }
    bail!("other processes kept registering this minion's grains at the same time")
}

fn grains_chunk(settings: &ExecSettings) -> Result<SealedChunk> {
    let scope = Scope { minion: settings.id.clone(), rtype: ResourceType::minion() };
    let packed = packed::pack(&settings.grains.load(&settings.id)?);
    let mut chunker = Chunker::new(&scope, 1);
    let sealed = chunker.push(Record { id: settings.id.as_str(), packed: &packed })?;
    sealed.or_else(|| chunker.finish()).context("the grains made no chunk")
}
