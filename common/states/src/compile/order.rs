//! Sorts the steps of a run in Salt's order.
//!
//! Among the steps whose dependencies have run, the next is the one with the lowest `order`,
//! counting its own and those of its direct dependants. Ties are broken by its own `order`, then by
//! module and name.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use anyhow::{Result, bail};
use brine_wire::value::Value;

use super::{Chunk, Plan, RequisiteKind, Step};

/// An `order` multiplied by `SCALE`, so that the position in `names` can be added as a fraction.
type Rank = i64;
const SCALE: f64 = 10_000.0;

/// How far `last` sorts after the numeric orders. `-1` sorts just before `last`.
const LAST: f64 = 1_000_000.0;

#[derive(Default)]
struct Node {
    /// The number of dependencies that are not yet scheduled.
    waiting: usize,
    dependants: Vec<(RequisiteKind, Step)>,
}

pub(super) fn steps(plan: &Plan) -> Result<Vec<Step>> {
    let mut nodes = BTreeMap::<Step, Node>::new();
    for chunk in 0..plan.chunks.len() {
        let probe =
            (!plan.prereq_dependants[chunk].is_empty()).then_some(Step { chunk, is_probe: true });
        for step in probe.into_iter().chain([Step { chunk, is_probe: false }]) {
            let dependencies = plan.dependencies(step);
            nodes.entry(step).or_default().waiting = dependencies.len();
            for (kind, dependency) in dependencies {
                nodes.entry(dependency).or_default().dependants.push((kind, step));
            }
        }
    }
    let numbers = plan.chunks.iter().filter_map(|chunk| chunk.arguments.get("order")?.as_f64());
    let default_order = numbers.fold(0.0, f64::max) + 100.0;
    let key = |step: Step, node: &Node| {
        let chunk = &plan.chunks[step.chunk];
        let rank = chunk_rank(chunk, default_order);
        let label = format!("{}{}{}", chunk.module, chunk.name, chunk.function);
        Reverse((
            rank.min(lowest_dependant(node, plan, default_order)),
            rank,
            label,
            chunk.tag(),
            step,
        ))
    };
    let free = nodes.iter().filter(|(_, node)| node.waiting == 0);
    let mut ready = BinaryHeap::from_iter(free.map(|(step, node)| key(*step, node)));
    let mut steps = Vec::new();
    while let Some(Reverse((.., step))) = ready.pop() {
        steps.push(step);
        for (_, dependant) in nodes.remove(&step).unwrap_or_default().dependants {
            let node = nodes.entry(dependant).or_default();
            node.waiting -= 1;
            if node.waiting == 0 {
                ready.push(key(dependant, node));
            }
        }
    }
    match nodes.first_key_value() {
        None => Ok(steps),
        Some((&stuck, _)) => {
            bail!("requisites form a cycle: {}", describe_cycle(stuck, &nodes, plan))
        }
    }
}

/// The chunk's `order` as a number. `default_order` is higher than every numeric order.
fn written_order(chunk: &Chunk, default_order: f64) -> f64 {
    match chunk.arguments.get("order").unwrap_or(&Value::Null) {
        order if order == "first" => 0.0,
        order if order == "last" => default_order + LAST,
        order => order.as_f64().unwrap_or(default_order),
    }
}

fn chunk_rank(chunk: &Chunk, default_order: f64) -> Rank {
    let order = written_order(chunk, default_order);
    let order = if order < 0.0 { default_order + LAST + order } else { order };
    ((order * SCALE) as Rank).saturating_add(chunk.name_index as Rank)
}

/// The lowest rank among a step's dependants. As in Salt, a dependant is ignored if its requisite
/// kind ranks below that of an earlier one.
fn lowest_dependant(node: &Node, plan: &Plan, default_order: f64) -> Rank {
    let (mut lowest, mut highest_kind) = (Rank::MAX, RequisiteKind::Onfail);
    for &(kind, step) in &node.dependants {
        if kind >= highest_kind {
            highest_kind = kind;
            lowest = lowest
                .min((written_order(&plan.chunks[step.chunk], default_order) * SCALE) as Rank);
        }
    }
    lowest
}

/// Describes a requisite cycle. Every remaining step depends on another remaining one, so following
/// dependencies must reach a cycle.
fn describe_cycle(from: Step, remaining: &BTreeMap<Step, Node>, plan: &Plan) -> String {
    let mut path = vec![from];
    let next = |step| {
        plan.dependencies(step).into_iter().map(|it| it.1).find(|it| remaining.contains_key(it))
    };
    while let Some(step) = path.last().copied().and_then(next) {
        let earlier = path.iter().position(|it| *it == step);
        path.push(step);
        if let Some(start) = earlier {
            path.drain(..start);
            break;
        }
    }
    let describe = |step: &Step| {
        let Chunk { module, id, file, .. } = &plan.chunks[step.chunk];
        format!("`{module}: {id}` of {file}")
    };
    Vec::from_iter(path.iter().map(describe)).join(" needs ")
}
