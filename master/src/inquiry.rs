//! Questions about what a target selects, which touch no minion.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use brine_common::cli::UsageError;
use brine_common::control::Outlet;
use brine_common::service::blocking;
use brine_common::target::{Nodegroups, Target, TargetKind, TargetSpec};
use brine_wire::MinionId;
use serde::{Deserialize, Serialize};

use crate::index::Snapshot;
use crate::service::Master;
use crate::targeting::{self, Conflict, Resolved};

/// Text goes to a client in pieces of about this size.
pub(crate) const PIECE_BYTES: usize = 64 << 10;

/// How many ids a warning names.
const NAMED: usize = 5;

/// A well-formed target, with the fleet as it was at one moment.
pub(crate) struct Inquiry {
    pub(crate) target: Target,
    snapshot: Arc<Snapshot>,
    accepted: Arc<BTreeSet<MinionId>>,
}

/// One row of `brine --explain`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Explanation {
    pub(crate) term: String,
    pub(crate) count: u64,
    pub(crate) how: String,
    pub(crate) ms: f64,
}

impl Inquiry {
    /// A malformed target is the user's error.
    pub(crate) fn new(spec: &TargetSpec, master: &Master) -> Result<Self> {
        let target = Target::parse(spec, &master.nodegroups)
            .map_err(|error| UsageError(error.to_string()))?;
        Ok(Self { target, snapshot: master.registry.snapshot(), accepted: master.keys.accepted() })
    }

    /// Narrows the target by a compound expression.
    pub(crate) fn and(mut self, compound: &str) -> Result<Self> {
        let also = Target::parse(
            &TargetSpec::new(TargetKind::Compound, compound),
            &Nodegroups::default(),
        )?;
        self.target = Target::And(vec![self.target, also]);
        Ok(self)
    }

    /// Tells the user of the minions that could not be judged.
    pub(crate) async fn resolve(self, outlet: &Outlet) -> Result<Resolved> {
        let resolved = self.resolve_quietly().await?;
        if let undecided @ [_, ..] = resolved.undecided() {
            let minions = some_of(undecided.iter().map(MinionId::to_string));
            outlet
                .warn(format!("left out, because their grains are not yet known: {minions}"))
                .await?;
        }
        Ok(resolved)
    }

    pub(crate) async fn resolve_quietly(self) -> Result<Resolved> {
        blocking(move || targeting::resolve(self.snapshot, &self.accepted, &self.target)).await
    }
}

/// Sends the sorted labels, each followed by a newline.
pub(crate) async fn preview(spec: &TargetSpec, master: &Master, outlet: Outlet) -> Result<()> {
    let resolved = Inquiry::new(spec, master)?.resolve(&outlet).await?;
    let sending = outlet.clone();
    let conflicts = blocking(move || {
        let mut labels = String::new();
        for member in resolved.iter() {
            labels.extend([&member.label(), "\n"]);
            if labels.len() >= PIECE_BYTES {
                sending.send_blocking(std::mem::take(&mut labels))?;
            }
        }
        sending.send_blocking(labels)?;
        anyhow::Ok(some_of(
            resolved.conflicts().map(|Conflict { rtype, id, .. }| format!("{rtype}:{id}")),
        ))
    });
    match conflicts.await? {
        none if none.is_empty() => Ok(()),
        some => {
            outlet
                .warn(format!(
                    "claimed by several minions, so a job fails on them unless M@ picks one: {some}"
                ))
                .await
        }
    }
}

/// Sends a row for each term, and a last one for the whole target.
pub(crate) async fn explain(spec: &TargetSpec, master: &Master, outlet: Outlet) -> Result<()> {
    let inquiry = Inquiry::new(spec, master)?;
    let (inquiry, reports) = blocking(move || {
        let reports = targeting::explain(&inquiry.snapshot, &inquiry.accepted, &inquiry.target);
        (inquiry, reports)
    })
    .await;
    let row = |term, count, how, time: std::time::Duration| Explanation {
        term,
        count,
        how,
        ms: time.as_micros() as f64 / 1e3,
    };
    let rows = reports?
        .into_iter()
        .map(|report| row(report.text, report.count, report.effort.to_string(), report.time));
    let mut rows: Vec<_> = rows.collect();
    let began = std::time::Instant::now();
    let count = inquiry.resolve(&outlet).await?.len();
    rows.push(row(spec.text.clone(), count, "the whole target".into(), began.elapsed()));
    outlet.send(rows).await
}

fn some_of(mut names: impl Iterator<Item = String>) -> String {
    let named = Vec::from_iter(names.by_ref().take(NAMED)).join(", ");
    match names.count() {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}
