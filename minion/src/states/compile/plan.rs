//! The chunks of a run, what each needs of the others, and the order of the steps.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Context, Result, anyhow, ensure};
use brine_wire::value::Value;

use super::requisites::{Directory, KINDS, Kind, Reference};
use super::{Chunk, Faults, High, order};

/// In Salt, `watch` is a plain `require` for the states of any other module.
const WATCHERS: &[&str] = &["cmd", "event", "module", "pkg", "service", "test"];

pub(in crate::states) struct Plan {
    pub(in crate::states) chunks: Vec<Chunk>,
    /// Each comes after all that it needs.
    pub(in crate::states) steps: Vec<Step>,
    /// For each chunk, its requisites and the chunks that they name.
    pub(super) requisites: Vec<Vec<(Kind, usize)>>,
    /// For each chunk, those that have a `prereq` on it.
    pub(super) preparers: Vec<Vec<usize>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(in crate::states) struct Step {
    pub(in crate::states) chunk: usize,
    /// It runs in test mode and is not reported, to tell a `prereq` whether it will change anything.
    pub(in crate::states) is_trial: bool,
}

impl Plan {
    pub(in crate::states) fn of(high: High) -> Result<Self> {
        let (high, mut faults, mut chunks) = (high.amend()?, Faults::default(), Vec::new());
        for (id, entry) in &high.entries {
            for declaration in &entry.declarations {
                let own = Chunk::all_of(id, entry, declaration);
                chunks.extend(
                    faults
                        .note(own.with_context(|| format!("{}: `{id}`", entry.origin)))
                        .unwrap_or_default(),
                );
            }
        }
        let directory = Directory::new(&chunks, high.files.iter().map(|(_, sls)| sls.as_str()));
        let resolved =
            chunks.iter().map(|chunk| faults.note(resolve(chunk, &directory)).unwrap_or_default());
        let requisites = Vec::from_iter(resolved);
        // The chunks of one declaration have the same faults.
        faults.0.dedup();
        let mut preparers = vec![Vec::new(); chunks.len()];
        for (chunk, own) in requisites.iter().enumerate() {
            own.iter().filter(|it| it.0 == Kind::Prereq).for_each(|it| preparers[it.1].push(chunk));
        }
        let mut plan = faults.or(Self { chunks, steps: Vec::new(), requisites, preparers })?;
        plan.steps = order::steps(&plan)?;
        Ok(plan)
    }

    /// The steps that must come before this one, and what it wants of each.
    pub(in crate::states) fn needs(&self, Step { chunk, is_trial }: Step) -> Vec<(Kind, Step)> {
        let own = self.requisites[chunk].iter().filter(|(kind, _)| *kind < Kind::Listen);
        let own = own.map(|&(kind, chunk)| (kind, Step { chunk, is_trial: kind == Kind::Prereq }));
        let preparers = self.preparers[chunk].iter().filter(|_| !is_trial);
        own.chain(preparers.map(|&chunk| (Kind::Require, Step { chunk, is_trial: false })))
            .collect()
    }

    /// Each listener that hears a chunk which has changed, with those chunks. They are in the order
    /// of the states that have the `listen` or the `listen_in`.
    pub(in crate::states) fn listeners(
        &self,
        has_changed: impl Fn(usize) -> bool,
    ) -> Vec<(usize, Vec<usize>)> {
        let place =
            |chunk| self.steps.iter().position(|step| *step == Step { chunk, is_trial: false });
        let mut all = Vec::new();
        for (listener, own) in self.requisites.iter().enumerate() {
            let heard =
                own.iter().filter(|(kind, other)| *kind >= Kind::Listen && has_changed(*other));
            let turn = |&(kind, other): &_| {
                (place(if kind == Kind::Listen { listener } else { other }), kind)
            };
            if let Some(first) = heard.clone().map(turn).min().filter(|_| place(listener).is_some())
            {
                all.push((first, listener, Vec::from_iter(heard.map(|it| it.1))));
            }
        }
        all.sort();
        all.into_iter().map(|(_, listener, heard)| (listener, heard)).collect()
    }

    /// Keeps the steps of one id, and all that they need.
    pub(in crate::states) fn only(mut self, id: &str) -> Result<Self> {
        let has_id = |step: &&Step| self.chunks[step.chunk].id == id && !step.is_trial;
        let mut kept = HashSet::<Step>::from_iter(self.steps.iter().filter(has_id).copied());
        ensure!(!kept.is_empty(), "no state of these SLS files has the id `{id}`");
        for step in self.steps.iter().rev() {
            if kept.contains(step) {
                kept.extend(self.needs(*step).into_iter().map(|(_, needed)| needed));
            }
        }
        self.steps.retain(|step| kept.contains(step));
        Ok(self)
    }

    pub(in crate::states) fn show(&self) -> Value {
        self.steps
            .iter()
            .filter(|step| !step.is_trial)
            .map(|step| self.chunks[step.chunk].show())
            .collect()
    }
}

fn resolve(chunk: &Chunk, directory: &Directory<'_>) -> Result<Vec<(Kind, usize)>> {
    let (mut all, mut seen) = (Vec::new(), BTreeSet::new());
    for &(requisite, kind) in KINDS {
        let kind = match kind {
            _ if WATCHERS.contains(&chunk.module.as_str()) => kind,
            Kind::Watch => Kind::Require,
            Kind::WatchAny => Kind::RequireAny,
            _ => kind,
        };
        for reference in Reference::all(chunk.arguments.get(requisite)) {
            let found = directory.find(&reference).ok_or_else(|| {
                anyhow!(
                    "{}: `{requisite}` names {reference}, which is not in this run",
                    chunk.place()
                )
            })?;
            all.extend(
                found.into_iter().map(|other| (kind, other)).filter(|need| seen.insert(*need)),
            );
        }
    }
    Ok(all)
}
