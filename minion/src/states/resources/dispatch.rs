//! Runs a call on resources of one type: a state call or an agent's function here, and any other
//! in their backend.

use std::sync::{Arc, OnceLock};

use anyhow::Result;
use brine_matchers::Entity;
use brine_python::Code;
use brine_runtime::function::Return;
use brine_runtime::secrets;
use brine_sls::top_resources::TopTargets;
use brine_wire::minion::resource_states::{ResourceName, StateCall};
use brine_wire::value::Map;
use brine_wire::{Call, ResourceType};
use roaring::RoaringBitmap;
use tokio::task::JoinSet;

use super::host;
use super::run::NotInTop;
use crate::exec::python::Python;
use crate::exec::resource::{Managed, ResourceSide};
use crate::exec::{BlockingContext, CallContext};
use crate::resources::resource::{Resource, ReturnSender, Unsupported};
use crate::resources::ssh::Ssh;
use crate::resources::{Backend, BackendKind, Backends};

pub(crate) struct Targets {
    pub(crate) rtype: ResourceType,
    pub(crate) resources: Vec<Resource>,
    /// The indexes of those that the job's target names by id or with `T@`.
    pub(crate) named: RoaringBitmap,
}

/// Like [`Backends::run`]. A state call or an agent's function reaches only the resources that the
/// target or, for a highstate, a top file names. The others get no return.
pub(crate) async fn dispatch(
    ctx: CallContext,
    backends: &Backends,
    call: Arc<Call>,
    targets: Targets,
    returns: ReturnSender,
) -> Result<(), Unsupported> {
    let kind = StateCall::of(&call);
    let backend = backends.get(&targets.rtype).filter(|backend| match kind {
        Some(_) => backend.has_states(),
        None => matches!(backend.kind, BackendKind::Ssh(_)) && Ssh::needs_agent(&call.function),
    });
    let Targets { rtype, resources, named } = targets;
    let Some(backend) = backend else {
        return backends.run(&rtype, call, resources, returns).await;
    };
    let count = resources.len();
    let (mut resources, mut others): (Vec<_>, Vec<_>) =
        resources.into_iter().partition(|it| named.contains(it.index));
    if kind == Some(StateCall::FromTop) && !others.is_empty() {
        let rtype = rtype.clone();
        let filter = move |ctx: &BlockingContext| (keep_in_top(ctx, &rtype, &mut others), others);
        let (outcome, mut kept): (_, Vec<Resource>) = ctx.clone().blocking(filter).await;
        match outcome {
            Ok(()) => resources.append(&mut kept),
            Err(error) => {
                let why = format!("ERROR: the top files cannot be read: {error:#}");
                for resource in kept {
                    let _ = returns.send((resource.index, Return::failure(why.clone()))).await;
                }
            }
        }
    }
    let (mut has_skipped, mut running) = (resources.len() < count, JoinSet::new());
    for resource in resources {
        let permit = backend.threads.clone().acquire_owned().await.expect("it is never closed");
        let (index, call, returns) = (resource.index, call.clone(), returns.clone());
        let ctx = context(&ctx, (&rtype, &backend), resource, named.contains(index));
        running.spawn(async move {
            let _permit = permit;
            let mut outcome = match run_one(ctx, call).await {
                Ok(outcome) => outcome,
                Err(error) if error.is::<NotInTop>() => return true,
                Err(error) => host::failure(error),
            };
            secrets::mask(&mut outcome.value);
            let _ = returns.send((index, outcome)).await;
            false
        });
    }
    has_skipped |= running.join_all().await.contains(&true);
    if has_skipped { Err(Unsupported) } else { Ok(()) }
}

async fn run_one(ctx: CallContext, call: Arc<Call>) -> Result<Return> {
    if StateCall::of(&call).is_none() {
        return ctx.blocking(move |ctx| host::call_once(ctx, &call)).await;
    }
    let running = ctx.start_builtin(&call)?;
    running.await
}

/// Keeps the resources that a top file could select.
fn keep_in_top(
    ctx: &BlockingContext,
    rtype: &ResourceType,
    resources: &mut Vec<Resource>,
) -> Result<()> {
    let (settings, mut top) = (&ctx.call_ctx.settings, TopTargets::default());
    ctx.with_files(|files| {
        let (path, own) =
            (files.tree_settings(&settings.tree).top_path()?, settings.nodegroups.get());
        for environment in files.environments() {
            let nodegroups = files.nodegroups().unwrap_or(&own);
            top.extend(TopTargets::read(&*files.tree(environment)?, &path, nodegroups)?);
        }
        Ok(())
    })?;
    resources.retain(|resource| {
        let entity = Entity::new(&resource.id, rtype, &settings.id, None);
        top.may_select(&entity) && {
            let grains = resource.grains(rtype);
            top.may_select(&Entity { grains: Some(&grains), ..entity })
        }
    });
    Ok(())
}

fn grains_of(resource: &Resource, rtype: &ResourceType) -> Map {
    let mut grains = resource.grains(rtype);
    grains.entry("id").or_insert(resource.id.as_str().into());
    grains.insert("resource_type", rtype.as_str().into());
    grains
}

/// The context of a call for one resource. It has none of the tree's Python.
fn context(
    ctx: &CallContext,
    (rtype, backend): (&ResourceType, &Arc<Backend>),
    record: Resource,
    is_named: bool,
) -> CallContext {
    let (minion, id) = (ctx.settings.id.clone(), record.id.clone());
    let managed = Managed {
        name: ResourceName { minion, rtype: rtype.clone(), id },
        grains: grains_of(&record, rtype),
        record,
        is_named,
        backend: backend.clone(),
        remote: OnceLock::new(),
    };
    let mut ctx = ctx.clone();
    ctx.resource = Some(Arc::new(ResourceSide::Managed(managed)));
    ctx.python = Some(Python::new(ctx.settings.extensions.pool.session(Code::default())));
    ctx
}
