//! Aggregation: one run of the package manager for many `pkg` states.
//!
//! Before a state that has work to do, its packages and those of later states are passed to one
//! call. Each state then runs in its own turn, finds that work done, and reports its share of the
//! changes. Requisites therefore see what they would see without aggregation, and after a failed
//! call each state gets its own result.

use std::collections::{HashMap, HashSet};

use brine_runtime::python;
use brine_wire::value::{Map, Value};

use super::call::{CallMode, StateCall};
use super::common_args::BoundChunk;
use super::decision::Decision;
use super::{Run, Task};
use crate::compile::{Chunk, Step};
use crate::state::Outcome;

const FUNCTIONS: &[&str] = &["installed", "latest", "purged", "removed"];

/// The modules that change what a later `pkg` state would install.
const BARRIERS: &[&str] = &["debconf", "pkgrepo"];

/// By chunk, the part of a combined call's outcome that a state reports as its own.
pub(super) type Shares = HashMap<usize, Outcome>;

/// A state that can be combined with others.
struct Member {
    chunk: usize,
    /// Its packages, as items of `pkgs`.
    pkgs: Vec<Value>,
    /// Its other arguments.
    options: Map,
    /// The changes that test mode predicts.
    predicted: Map,
}

impl Run<'_, '_> {
    /// Does the work of `step` and of the later states that can join it, if there are any.
    pub(super) fn aggregate(&mut self, step: Step) {
        let Some(first) = self.member(step, None) else { return };
        let members = self.with_later_members(step, first);
        let [first, _, ..] = &members[..] else { return };

        let mut chunk = self.plan.chunks[step.chunk].clone();
        chunk.arguments = first.options.clone();
        chunk.arguments.insert("name", chunk.name.as_str().into());
        chunk.arguments.insert("pkgs", members.iter().flat_map(|it| it.pkgs.clone()).collect());
        let mut combined = self.call_alone(&chunk, false);
        let comment = format!("Aggregated with `{}`. {}", chunk.id, combined.comment);

        for Member { chunk, predicted, .. } in members {
            let own = |name: &str| Some((name.to_owned(), combined.changes.remove(name)?));
            let mut changes =
                Map::from_iter(predicted.keys().map(|it| it.as_str()).filter_map(own));
            // The package manager can report another name, as for a virtual package.
            if changes.is_empty() && combined.result == Some(true) && combined.has_changes() {
                changes = predicted;
            }
            self.shares.insert(chunk, Outcome::changed(comment.clone(), changes));
        }
        // What remains is the packages' dependencies.
        if let Some(share) = self.shares.get_mut(&step.chunk) {
            share.changes.extend(combined.changes);
            share.warnings = combined.warnings;
        }
    }

    /// Adds a state's share of an earlier combined call to its own outcome.
    pub(super) fn add_share(&self, chunk: usize, outcome: &mut Outcome) {
        let Some(share) = self.shares.get(&chunk).filter(|it| it.has_changes()) else { return };
        if !outcome.has_failed() && !outcome.has_changes() {
            outcome.comment.clone_from(&share.comment);
        }
        outcome.changes.extend(share.changes.clone());
        outcome.warnings.extend(share.warnings.iter().cloned());
    }

    /// A later state joins only if its requisites have already decided that it runs.
    fn with_later_members(&self, step: Step, first: Member) -> Vec<Member> {
        let function = &self.plan.chunks[step.chunk].function;
        let mut names = HashSet::<String>::from_iter(first.pkgs.iter().map(package_name));
        let mut members = vec![first];
        for &later in self.plan.steps.iter().skip_while(|it| **it != step).skip(1) {
            let chunk = &self.plan.chunks[later.chunk];
            let is_same_kind = chunk.module == "pkg" && chunk.function == *function;
            let can_join =
                is_same_kind && self.is_ready(later) && self.decide(later) == Decision::Apply;
            let member = can_join.then(|| self.member(later, Some(&members[0].options))).flatten();
            match member.filter(|it| !it.pkgs.iter().any(|it| names.contains(&package_name(it)))) {
                Some(member) => {
                    names.extend(member.pkgs.iter().map(package_name));
                    members.push(member);
                }
                None if chunk.module == "pkg" && !is_same_kind => break,
                None if BARRIERS.contains(&&*chunk.module) || self.fails_hard(chunk) => break,
                None => {}
            }
        }
        members
    }

    /// Returns `None` unless the step can be aggregated, has these options, and has work to do.
    fn member(&self, step: Step, wanted_options: Option<&Map>) -> Option<Member> {
        let chunk = &self.plan.chunks[step.chunk];
        let is_candidate = self.is_aggregated(chunk)
            && !step.is_probe
            && !self.shares.contains_key(&step.chunk)
            && !self.step_results.has(step)
            && self.disabled_by(chunk).is_none();
        let bound = is_candidate.then(|| BoundChunk::new(chunk, self.runtime()))?.ok()?;
        let mut options = bound.is_unconditional().then_some(bound.arguments)?;
        options.retain(|_, value| !value.is_null());
        let pkgs = match ["name", "version", "pkgs"].map(|name| options.remove(name)) {
            [_, None, Some(Value::Array(pkgs))] => pkgs,
            [Some(name), None, None] => vec![name],
            [_, Some(version), None] => vec![Value::from_iter([(chunk.name.as_str(), version)])],
            _ => return None,
        };
        // With `reinstall`, the state would repeat the work in its own turn.
        let is_separate = options.contains_key("sources") || python::is_true(&options["reinstall"]);
        if is_separate || wanted_options.is_some_and(|wanted| *wanted != options) {
            return None;
        }
        let prediction = self.call_alone(chunk, true);
        let has_work = prediction.result.is_none() && prediction.has_changes();
        has_work.then_some(Member {
            chunk: step.chunk,
            pkgs,
            options,
            predicted: prediction.changes,
        })
    }

    fn is_aggregated(&self, chunk: &Chunk) -> bool {
        if chunk.module != "pkg" || !FUNCTIONS.contains(&&*chunk.function) {
            return false;
        }
        match chunk.arguments.get("aggregate").or(self.loader.tree.state_aggregate.as_ref()) {
            Some(Value::Array(modules)) => modules.iter().any(|module| module == "pkg"),
            Some(Value::Object(modules)) => modules.contains_key("pkg"),
            wanted => wanted.is_some_and(|wanted| *wanted == true),
        }
    }

    fn call_alone(&self, chunk: &Chunk, test: bool) -> Outcome {
        let task = Task { chunk, test, required: Vec::new(), changed: Vec::new() };
        task.run(StateCall::new(chunk, CallMode::Apply, self.runtime()), self.loader, self.shared)
            .outcome
    }
}

/// The name in an item of `pkgs`.
fn package_name(item: &Value) -> String {
    let key = item.as_object().and_then(|map| map.keys().next());
    key.map_or_else(|| python::text(item), |key| key.to_string())
}
