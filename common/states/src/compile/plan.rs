//! The plan of a run: its chunks, their requisites, and the order of the steps.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Context, Result, bail, ensure};
use brine_wire::value::Value;

use super::requisites::{AbsentListen, ChunkIndex, KINDS, Reference, RequisiteKind};
use super::{Chunk, HighState, order};
use crate::error::{CompileErrors, StateError};

/// The modules for which Salt keeps `watch`, even in a function with no `mod_watch`. Any other
/// function without one treats `watch` as `require`.
const WATCH_MODULES: &[&str] = &["cmd", "event", "module", "pkg", "service", "test"];

/// The requisites of one chunk, and the chunks that they name.
type Requisites = Vec<(RequisiteKind, usize)>;

#[derive(serde::Serialize, serde::Deserialize)]
pub(crate) struct Plan {
    pub(crate) chunks: Vec<Chunk>,
    /// In execution order: each step comes after its dependencies.
    pub(crate) steps: Vec<Step>,
    /// One for each chunk.
    pub(super) requisites: Vec<Requisites>,
    /// For each chunk, the chunks that have a `prereq` on it.
    pub(super) prereq_dependants: Vec<Vec<usize>>,
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
pub(crate) struct Step {
    pub(crate) chunk: usize,
    /// A probe runs the chunk in test mode, unreported, to find out for a `prereq` whether it would
    /// change anything.
    pub(crate) is_probe: bool,
}

impl Plan {
    /// `has_reaction` tells whether a chunk's state function has a `mod_watch`.
    pub(crate) fn compile(
        high: HighState,
        has_reaction: &dyn Fn(&Chunk) -> bool,
    ) -> Result<Self, StateError> {
        let (high, mut errors, mut chunks) =
            (high.reconcile()?, CompileErrors::default(), Vec::new());
        for (id, entry) in &high.entries {
            for declaration in &entry.declarations {
                let items = Chunk::expand(id, entry, declaration);
                chunks.extend(
                    errors
                        .record(items.with_context(|| format!("{}: `{id}`", entry.origin)))
                        .unwrap_or_default(),
                );
            }
        }
        let index = ChunkIndex::new(&chunks, high.files.iter().map(|(_, sls)| sls.as_str()));
        let resolved = chunks
            .iter()
            .map(|chunk| errors.record(resolve(chunk, &index, has_reaction)).unwrap_or_default());
        let (requisites, absent): (Vec<_>, Vec<_>) = resolved.unzip();
        for (chunk, references) in chunks.iter_mut().zip(absent) {
            for reference in references {
                // Salt ignores a bare id.
                if reference.module == "id" {
                    let warning = format!("`listen` names {reference}, which is not in this run");
                    chunk.warnings.push(warning);
                    continue;
                }
                let Reference { module, name } = reference;
                chunk.absent_listens.push(AbsentListen { module, name, is_listener: false });
            }
        }
        // Chunks from the same declaration repeat the same errors.
        errors.0.dedup();
        let mut prereq_dependants = vec![Vec::new(); chunks.len()];
        for (chunk, items) in requisites.iter().enumerate() {
            items
                .iter()
                .filter(|it| it.0 == RequisiteKind::Prereq)
                .for_each(|it| prereq_dependants[it.1].push(chunk));
        }
        let mut plan = errors.into_result(Self {
            chunks,
            steps: Vec::new(),
            requisites,
            prereq_dependants,
        })?;
        plan.steps = order::steps(&plan)?;
        Ok(plan)
    }

    /// The steps that must run before this one, each with the kind of requisite.
    pub(crate) fn dependencies(
        &self,
        Step { chunk, is_probe }: Step,
    ) -> Vec<(RequisiteKind, Step)> {
        let items = self.requisites[chunk].iter().filter(|(kind, _)| *kind < RequisiteKind::Listen);
        let items = items
            .map(|&(kind, chunk)| (kind, Step { chunk, is_probe: kind == RequisiteKind::Prereq }));
        let prereq_dependants = self.prereq_dependants[chunk].iter().filter(|_| !is_probe);
        items
            .chain(
                prereq_dependants
                    .map(|&chunk| (RequisiteKind::Require, Step { chunk, is_probe: false })),
            )
            .collect()
    }

    /// Returns each chunk that listens to a changed chunk, with those changed chunks. They are
    /// ordered by the states that declare the `listen` or `listen_in`.
    pub(crate) fn listeners(
        &self,
        has_changed: impl Fn(usize) -> bool,
    ) -> Vec<(usize, Vec<usize>)> {
        let position =
            |chunk| self.steps.iter().position(|step| *step == Step { chunk, is_probe: false });
        let mut all = Vec::new();
        for (listener, items) in self.requisites.iter().enumerate() {
            let changed = items
                .iter()
                .filter(|(kind, other)| *kind >= RequisiteKind::Listen && has_changed(*other));
            let sort_key = |&(kind, other): &_| {
                (position(if kind == RequisiteKind::Listen { listener } else { other }), kind)
            };
            if let Some(first) =
                changed.clone().map(sort_key).min().filter(|_| position(listener).is_some())
            {
                all.push((first, listener, Vec::from_iter(changed.map(|it| it.1))));
            }
        }
        all.sort();
        all.into_iter().map(|(_, listener, changed)| (listener, changed)).collect()
    }

    /// The states that have `onfail_stop: False` and `onfail` on the state with this tag.
    pub(crate) fn onfail_handlers(&self, tag: &str) -> Vec<&Chunk> {
        let is_on_it = |&(kind, other): &(RequisiteKind, usize)| {
            kind == RequisiteKind::Onfail && self.chunks[other].tag() == tag
        };
        let handlers = self.chunks.iter().zip(&self.requisites).filter(|(chunk, requisites)| {
            chunk.arguments["onfail_stop"] == false && requisites.iter().any(is_on_it)
        });
        handlers.map(|(chunk, _)| chunk).collect()
    }

    /// Keeps only the steps of one id and their dependencies.
    pub(crate) fn retain_id(mut self, id: &str) -> Result<Self> {
        let has_id = |step: &&Step| self.chunks[step.chunk].id == id && !step.is_probe;
        let mut kept = HashSet::<Step>::from_iter(self.steps.iter().filter(has_id).copied());
        ensure!(!kept.is_empty(), "no state of these SLS files has the id `{id}`");
        for step in self.steps.iter().rev() {
            if kept.contains(step) {
                kept.extend(self.dependencies(*step).into_iter().map(|(_, dependency)| dependency));
            }
        }
        self.steps.retain(|step| kept.contains(step));
        Ok(self)
    }

    pub(crate) fn show(&self) -> Value {
        self.steps
            .iter()
            .filter(|step| !step.is_probe)
            .map(|step| self.chunks[step.chunk].to_low_data())
            .collect()
    }
}

/// Returns the requisites, and the items of `listen` that name no state.
fn resolve(
    chunk: &Chunk,
    index: &ChunkIndex<'_>,
    has_reaction: &dyn Fn(&Chunk) -> bool,
) -> Result<(Requisites, Vec<Reference>)> {
    let (mut all, mut absent, mut seen) = (Vec::new(), Vec::new(), BTreeSet::new());
    let can_watch = WATCH_MODULES.contains(&chunk.module.as_str()) || has_reaction(chunk);
    for &(requisite, kind) in KINDS {
        let kind = match kind {
            _ if can_watch => kind,
            RequisiteKind::Watch => RequisiteKind::Require,
            RequisiteKind::WatchAny => RequisiteKind::RequireAny,
            _ => kind,
        };
        for reference in Reference::all(chunk.arguments.get(requisite)) {
            let found = match index.find(&reference) {
                Some(found) => found,
                None if kind == RequisiteKind::Listen => {
                    absent.push(reference);
                    continue;
                }
                None => bail!(
                    "{}: `{requisite}` names {reference}, which is not in this run",
                    chunk.location()
                ),
            };
            all.extend(
                found.into_iter().map(|other| (kind, other)).filter(|need| seen.insert(*need)),
            );
        }
    }
    Ok((all, absent))
}
