//! `brine-call -r`: runs a job on this minion and its resources, without a master.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use brine_matchers::{Nodegroups, Target, TargetKind, TargetSpec};
use brine_runtime::cli::UsageError;
use brine_runtime::daemon::blocking;
use brine_runtime::function::Return;
use brine_runtime::output::Printer;
use brine_runtime::spelling::counted;
use brine_sls::top_resources::skip_reason;
use brine_wire::value::json;
use brine_wire::{Call, ResourceType};
use roaring::RoaringBitmap;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::{LOCAL, exit_status};
use crate::exec::{self, CallContext, ExecSettings};
use crate::modules::matching::resolve_pillar_terms;
use crate::resources::Backends;
use crate::resources::resource::Unsupported;
use crate::resources::selection::{Batch, Selection};
use crate::states::resources::{Targets, dispatch};

/// Limits on concurrent batches, and on returns buffered for the printer.
const MAX_CONCURRENT_BATCHES: usize = 8;
const RETURN_BUFFER: usize = 256;

#[derive(clap::Args)]
#[command(next_help_heading = "Resources")]
pub(super) struct ResourceFlags {
    /// Run on what --tgt selects among this minion and its resources
    #[arg(short, long)]
    resources: bool,
    /// The target
    #[arg(long, value_name = "TARGET", default_value = "*", requires = "resources")]
    tgt: String,
    /// Its kind: glob, list, pcre, grain, grain_pcre, pillar, pillar_pcre, ipcidr, nodegroup or compound
    #[arg(long, value_name = "KIND", default_value = "glob", requires = "resources")]
    tgt_type: TargetKind,
}

impl ResourceFlags {
    /// `None` without `-r`.
    pub(super) fn target(&self, nodegroups: &Nodegroups) -> Result<Option<Target>, UsageError> {
        let spec = TargetSpec::new(self.tgt_type, &self.tgt);
        let target = self.resources.then(|| Target::parse(&spec, nodegroups));
        target.transpose().map_err(|why| UsageError(why.to_string()))
    }
}

enum Outcome {
    Returned(String, Return),
    Skipped(ResourceType),
}

/// Runs the job and returns the highest exit status among its returns.
pub(super) async fn run(
    mut target: Target,
    call: Call,
    ctx: CallContext,
    printer: Printer,
) -> Result<u8> {
    target.reserve_minion_ids(&|id| id == ctx.settings.id.as_str());
    resolve_pillar_terms(&ctx, &mut target).await?;
    let (outcomes, inbox) = mpsc::channel(RETURN_BUFFER);
    let function = call.function.clone();
    let job = Job {
        backends: Backends::new(&ctx.settings.sources.get()),
        call: Arc::new(call),
        ctx,
        outcomes,
    };
    // Print on another thread, so that a slow reader of stdout cannot delay reading a driver's
    // replies.
    let printing = blocking(move || print(inbox, printer, &function));
    let ((), status) = tokio::try_join!(biased; job.run(target), printing)?;
    Ok(status)
}

#[derive(Clone)]
struct Job {
    call: Arc<Call>,
    ctx: CallContext,
    backends: Backends,
    outcomes: mpsc::Sender<Outcome>,
}

impl Job {
    async fn run(self, target: Target) -> Result<()> {
        let (settings, call) = (self.ctx.settings.clone(), self.call.clone());
        let select = move || {
            let ExecSettings { id, grains, sources, paths, .. } = &*settings;
            Selection::resolve(id, grains, &sources.get(), paths, target, &call)
        };
        let (mut selection, mut running) = (blocking(select).await?, JoinSet::new());
        loop {
            let batch;
            (batch, selection) = blocking(move || (selection.next_batch(), selection)).await;
            let Some(batch) = batch? else { break };
            if running.len() == MAX_CONCURRENT_BATCHES {
                running.join_next().await;
            }
            running.spawn(self.clone().run_batch(batch));
        }
        running.join_all().await;
        Ok(())
    }

    async fn run_batch(self, Batch { rtype, resources, labels }: Batch) {
        let (returns_tx, mut returns) = mpsc::channel(RETURN_BUFFER);
        let named = (0..).zip(&labels).filter(|(_, label)| label.1).map(|(index, _)| index);
        let named = RoaringBitmap::from_iter(named.collect::<Vec<u32>>());
        let running = async {
            if !rtype.is_minion() {
                let (ctx, targets) =
                    (self.ctx.clone(), Targets { rtype: rtype.clone(), resources, named });
                return dispatch(ctx, &self.backends, self.call.clone(), targets, returns_tx).await;
            }
            let ret = exec::run((*self.call).clone(), self.ctx.clone()).await;
            let _ = { returns_tx }.send((0, ret)).await;
            Ok(())
        };
        let mut labels = Vec::from_iter(labels.into_iter().map(Some));
        let forwarding = async {
            while let Some((index, ret)) = returns.recv().await {
                let Some((label, _)) = labels[index as usize].take() else { continue };
                let _ = self.outcomes.send(Outcome::Returned(label, ret)).await;
            }
        };
        let (Err(Unsupported), ()) = tokio::join!(running, forwarding) else { return };
        let why =
            format!("'{}' is not available for resources of type {rtype}.", self.call.function);
        for (label, is_named) in labels.into_iter().flatten() {
            let outcome = match is_named {
                true => Outcome::Returned(label, Return::failure(why.clone())),
                false => Outcome::Skipped(rtype.clone()),
            };
            let _ = self.outcomes.send(outcome).await;
        }
    }
}

/// Prints the returns. As in Salt, a single return is printed bare and several are keyed by id, so
/// the first is held back until a second arrives.
fn print(mut inbox: mpsc::Receiver<Outcome>, mut printer: Printer, function: &str) -> Result<u8> {
    let (mut first, mut count, mut status) = (None, 0_u64, 0);
    let mut skipped = BTreeMap::<ResourceType, u64>::new();
    while let Some(outcome) = inbox.blocking_recv() {
        match outcome {
            Outcome::Skipped(rtype) => *skipped.entry(rtype).or_default() += 1,
            Outcome::Returned(label, Return { value, retcode }) => {
                (count, status) = (count + 1, status.max(exit_status(retcode)));
                if count == 1 {
                    first = Some((label, value));
                    continue;
                }
                for (label, value) in first.take().into_iter().chain([(label, value)]) {
                    printer.inner_entry(LOCAL, &label, &value)?;
                }
            }
        }
        if inbox.is_empty() {
            printer.flush()?;
        }
    }
    match first {
        Some((_, value)) => printer.print(&json!({LOCAL: value}))?,
        None if count > 1 => printer.end_inner()?,
        None => {}
    }
    for (rtype, count) in &skipped {
        let some = counted(*count, "resource");
        tracing::warn!("skipped {some} of type {rtype}, {}", skip_reason(function));
    }
    ensure!(count > 0 || !skipped.is_empty(), "the target matches nothing on this minion");
    ensure!(count > 0, "nothing that the target matches has {function}");
    Ok(status)
}
