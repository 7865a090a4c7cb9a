//! Cuts what a target selects into the parts of a job.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::str::FromStr;

use brine_wire::jobs::{About, Part};
use brine_wire::{Call, ChunkHash, Epoch, MinionId, ResourceType, Scope};
use serde::{Deserialize, Serialize};

use super::report::{Header, Pace, PlannedPart, Rest};
use crate::targeting::{Conflict, Member, Resolved};

/// The most targets in a part. No chunk of the usual size is cut in two.
const PART_TARGETS: u64 = 10_000;

/// A batch is cut into about this many parts, so that its window slides and does not jump.
const PARTS_IN_BATCH: u64 = 16;

/// What the operator asks for.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Wish {
    pub(crate) call: Call,
    pub(crate) about: About,
    pub(crate) pace: Pace,
    pub(crate) batch: Option<BatchSize>,
    /// Run on only this many of the targets, chosen at random.
    pub(crate) subset: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum BatchSize {
    Targets(u64),
    Percent(f64),
}

impl FromStr for BatchSize {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let size = match text.strip_suffix('%') {
            Some(percent) => percent
                .parse()
                .ok()
                .filter(|percent| *percent > 0.0 && *percent <= 100.0)
                .map(Self::Percent),
            None => text.parse().ok().filter(|targets| *targets > 0).map(Self::Targets),
        };
        size.ok_or("write a number of targets, such as 10, or a share of them, such as 25%")
    }
}

#[derive(Clone)]
pub(crate) struct Plan {
    pub(super) header: Header,
    /// In the order of their numbers, each with the reason why it is not sent, if it is not.
    pub(super) parts: Vec<(PlannedPart, Option<Rest>)>,
}

/// Targets that are alike in all of this can share a part.
#[derive(PartialEq, Eq, Hash)]
struct Kind<'a> {
    scope: &'a Scope,
    chunk: Option<ChunkHash>,
    named: bool,
    qualified: bool,
    claimants: Vec<&'a MinionId>,
}

/// `lacks` says whether a scope's type is known not to have the function.
pub(super) fn plan(
    wish: Wish,
    resolved: &Resolved,
    lacks: impl Fn(&Scope) -> bool,
    epoch: impl Fn(&MinionId) -> Option<Epoch>,
    is_connected: impl Fn(&MinionId) -> bool,
) -> Plan {
    let lacking: foldhash::HashSet<_> =
        resolved.scopes().into_iter().filter(|scope| lacks(scope)).collect();
    let is_skipped = |member: &Member<'_>| !member.named && lacking.contains(member.scope);
    let minions =
        resolved.scopes().into_iter().filter(|_| wish.subset.is_some()).map(|it| &it.minion);
    let away: foldhash::HashSet<_> = minions.filter(|minion| !is_connected(minion)).collect();
    // A subset is drawn from what is connected, and only the rest of it from what is away.
    let pool = |member: &Member<'_>| usize::from(away.contains(&member.scope.minion));
    let mut left = [resolved.len(), 0];
    if wish.subset.is_some() || matches!(wish.batch, Some(BatchSize::Percent(_))) {
        left = [0; 2];
        resolved.iter().filter(|member| !is_skipped(member)).for_each(|it| left[pool(&it)] += 1);
    }
    let total = wish.subset.unwrap_or(u64::MAX).min(left[0] + left[1]);
    let mut wanted = [total.min(left[0]), total.saturating_sub(left[0])];
    let batch = wish.batch.map(|size| match size {
        BatchSize::Targets(targets) => targets,
        BatchSize::Percent(percent) => ((total as f64 * percent / 100.0) as u64).max(1),
    });
    let largest =
        batch.map_or(PART_TARGETS, |batch| (batch / PARTS_IN_BATCH).clamp(1, PART_TARGETS));

    let (mut parts, mut skipped) =
        (Vec::<(PlannedPart, _)>::new(), BTreeMap::<ResourceType, u64>::new());
    let (mut filling, mut conflicts) =
        (foldhash::HashMap::<_, usize>::default(), resolved.conflicts());
    for member in resolved.iter() {
        if is_skipped(&member) {
            *skipped.entry(member.scope.rtype.clone()).or_default() += 1;
            continue;
        }
        // Each is taken with the chance that leaves exactly the wanted number at the end.
        let (left, wanted) = (&mut left[pool(&member)], &mut wanted[pool(&member)]);
        let is_taken = wanted == left || fastrand::u64(..*left) < *wanted;
        (*left, *wanted) = (*left - 1, *wanted - u64::from(is_taken));
        if !is_taken {
            continue;
        }
        let is_its = |conflict: &Conflict<'_>| {
            conflict.id == member.id && *conflict.rtype == member.scope.rtype
        };
        let conflict = member.in_conflict.then(|| conflicts.find(is_its)).flatten();
        let kind = Kind {
            scope: member.scope,
            chunk: member.chunk.filter(|_| !member.scope.rtype.is_minion()),
            named: member.named,
            qualified: member.label().len() != member.id.len(),
            claimants: conflict.map(|conflict| conflict.claimants).unwrap_or_default(),
        };
        let at = match filling.entry(kind) {
            Entry::Occupied(open) if u64::from(parts[*open.get()].0.size) < largest => *open.get(),
            entry => {
                parts.push(entry.key().begin(
                    parts.len() as u32,
                    lacking.contains(member.scope),
                    &epoch,
                ));
                *entry.insert_entry(parts.len() - 1).get()
            }
        };
        parts[at].0.part.ids.extend([member.id, "\n"]);
        parts[at].0.size += 1;
    }
    let targets = parts.iter().map(|(part, _)| u64::from(part.size)).sum();
    Plan {
        header: Header {
            call: wish.call,
            about: wish.about,
            targets,
            skipped,
            batch,
            pace: wish.pace,
        },
        parts,
    }
}

impl Kind<'_> {
    fn begin(
        &self,
        number: u32,
        lacking: bool,
        epoch: impl Fn(&MinionId) -> Option<Epoch>,
    ) -> (PlannedPart, Option<Rest>) {
        let Scope { minion, rtype } = self.scope.clone();
        let claimants: Vec<_> = self.claimants.iter().map(|minion| minion.as_str()).collect();
        let rest = match claimants[..] {
            [] => lacking.then_some(Rest::Lacking),
            _ => Some(Rest::Refused(format!(
                "ERROR: this {rtype} is claimed by the minions {}; choose one with M@ in the target",
                claimants.join(" and ")
            ))),
        };
        let part = Part { number, rtype, chunk: self.chunk, ids: String::new() };
        // No acceptance has the default epoch, so a minion that has just been deleted counts as gone.
        let epoch = epoch(&minion).unwrap_or_default();
        (
            PlannedPart {
                minion,
                epoch,
                size: 0,
                named: self.named,
                qualified: self.qualified,
                part,
            },
            rest,
        )
    }
}
