//! Questions about what a target selects, which touch no minion.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use brine_common::cli::UsageError;
use brine_common::control::Outlet;
use brine_common::service::blocking;
use brine_common::target::{Target, TargetKind, TargetSpec};
use brine_wire::{MinionId, ResourceType};
use serde::{Deserialize, Serialize};

use crate::index::{Claim, Snapshot};
use crate::service::Master;
use crate::shards;
use crate::targeting::spread::{self, Survey};
use crate::targeting::{self, Conflict, Resolved};

/// Text goes to a client in pieces of about this size.
pub(crate) const PIECE_BYTES: usize = 64 << 10;

/// How many ids a warning names.
const NAMED: usize = 5;

/// A well-formed target. Each question about it is answered from the fleet as it is at one moment.
pub(crate) struct Inquiry {
    pub(crate) target: Target,
    /// What the target was parsed from.
    specs: Vec<TargetSpec>,
    master: Master,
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
        Ok(Self { target, specs: vec![spec.clone()], master: master.clone() })
    }

    /// Narrows the target by a compound expression.
    pub(crate) fn and(mut self, compound: &str) -> Result<Self> {
        let spec = TargetSpec::new(TargetKind::Compound, compound);
        let also = Target::parse(&spec, &self.master.nodegroups)?;
        self.target = Target::And(vec![self.target, also]);
        self.specs.push(spec);
        Ok(self)
    }

    /// Tells the user of the minions that could not be judged.
    pub(crate) async fn resolve(self, outlet: &Outlet) -> Result<Resolved> {
        let resolved = self.resolve_quietly().await?;
        warn_of(resolved.undecided(), outlet).await?;
        Ok(resolved)
    }

    pub(crate) async fn resolve_quietly(self) -> Result<Resolved> {
        blocking(move || self.resolve_blocking()).await
    }

    /// It waits for the disk, and may wait for peers.
    pub(crate) fn resolve_blocking(&self) -> Result<Resolved> {
        self.ask(targeting::resolve, |survey| survey.resolve())
    }

    /// How many of each type are selected. Tells the user of the minions that could not be judged.
    pub(crate) async fn count(self, outlet: &Outlet) -> Result<BTreeMap<ResourceType, u64>> {
        let whole = |snapshot, accepted: &_, target: &_| {
            targeting::resolve(snapshot, accepted, target).map(Resolved::counts)
        };
        let counts = blocking(move || self.ask(whole, |survey| survey.count())).await?;
        warn_of(&counts.undecided, outlet).await?;
        Ok(counts.by_type)
    }

    /// As much of the answer as it takes to have all of its conflicts.
    pub(crate) async fn resolve_conflicts(self) -> Result<Resolved> {
        blocking(move || self.ask(targeting::resolve, |survey| survey.resolve_contestable())).await
    }

    /// Asks this master's index if it has everything, and otherwise the owners.
    fn ask<T>(
        &self,
        whole: impl FnOnce(Arc<Snapshot>, &BTreeSet<MinionId>, &Target) -> Result<T>,
        spread: impl Fn(Survey<'_>) -> Result<T>,
    ) -> Result<T> {
        let Self { target, specs, master } = self;
        let (accepted, question) =
            (master.keys.accepted(), (target, &specs[..], &*master.nodegroups));
        match shards::read(master, |fleet| spread(Survey::new(fleet, &accepted, question)))? {
            Some(answer) => Ok(answer),
            None => whole(master.registry.snapshot(), &accepted, target),
        }
    }
}

/// The grains of `type:id` from each minion that claims it, in the order of the minions' ids. It
/// waits for the disk, and may wait for peers.
pub(crate) fn find(rtype: &ResourceType, id: &str, master: &Master) -> Result<Vec<Claim>> {
    match shards::read(master, |fleet| spread::find(fleet, rtype, id))? {
        Some(claims) => Ok(claims),
        None => master.registry.snapshot().find(rtype, id),
    }
}

async fn warn_of(undecided: &[MinionId], outlet: &Outlet) -> Result<()> {
    if undecided.is_empty() {
        return Ok(());
    }
    let minions = some_of(undecided.iter().map(MinionId::to_string));
    outlet.warn(format!("left out, because their grains are not yet known: {minions}")).await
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
        let whole = |snapshot: Arc<_>, accepted: &_, target: &_| {
            targeting::explain(&snapshot, accepted, target)
        };
        let reports = inquiry.ask(whole, |survey| survey.explain());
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
    let count = inquiry.count(&outlet).await?.values().sum();
    rows.push(row(spec.text.clone(), count, "the whole target".into(), began.elapsed()));
    outlet.send(rows).await
}

pub(crate) fn some_of(mut names: impl Iterator<Item = String>) -> String {
    let named = Vec::from_iter(names.by_ref().take(NAMED)).join(", ");
    match names.count() {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}
