//! Salt's order of a run.
//!
//! Of the steps whose needs are met, the next has the lowest `order`, counting its own and that of
//! the steps that directly depend on it. Its own breaks a tie, and then its module and name.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use anyhow::{Result, bail};
use brine_wire::value::Value;

use super::{Chunk, Kind, Plan, Step};

/// An `order` times this, so that a place among `names` can be added as a fraction.
type Rank = i64;
const SCALE: f64 = 10_000.0;

/// `last` comes this far after every order that is a number, and `-1` just before it.
const LAST: f64 = 1_000_000.0;

#[derive(Default)]
struct Node {
    /// How many of its needs are not yet met.
    waiting: usize,
    dependants: Vec<(Kind, Step)>,
}

pub(super) fn steps(plan: &Plan) -> Result<Vec<Step>> {
    let mut nodes = BTreeMap::<Step, Node>::new();
    for chunk in 0..plan.chunks.len() {
        let trial = (!plan.preparers[chunk].is_empty()).then_some(Step { chunk, is_trial: true });
        for step in trial.into_iter().chain([Step { chunk, is_trial: false }]) {
            let needs = plan.needs(step);
            nodes.entry(step).or_default().waiting = needs.len();
            for (kind, needed) in needs {
                nodes.entry(needed).or_default().dependants.push((kind, step));
            }
        }
    }
    let numbers = plan.chunks.iter().filter_map(|chunk| chunk.arguments.get("order")?.as_f64());
    let beyond = numbers.fold(0.0, f64::max) + 100.0;
    let key = |step: Step, node: &Node| {
        let chunk = &plan.chunks[step.chunk];
        let own = own_rank(chunk, beyond);
        let label = format!("{}{}{}", chunk.module, chunk.name, chunk.function);
        Reverse((own.min(lowest_dependant(node, plan, beyond)), own, label, chunk.tag(), step))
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
        Some((&stuck, _)) => bail!("requisites go in a circle: {}", circle(stuck, &nodes, plan)),
    }
}

/// `beyond` is higher than every order that is a number.
fn written_order(chunk: &Chunk, beyond: f64) -> f64 {
    match chunk.arguments.get("order").unwrap_or(&Value::Null) {
        order if order == "first" => 0.0,
        order if order == "last" => beyond + LAST,
        order => order.as_f64().unwrap_or(beyond),
    }
}

fn own_rank(chunk: &Chunk, beyond: f64) -> Rank {
    let order = written_order(chunk, beyond);
    let order = if order < 0.0 { beyond + LAST + order } else { order };
    ((order * SCALE) as Rank).saturating_add(chunk.among_names as Rank)
}

/// Salt passes over a dependant whose kind of requisite ranks below that of an earlier one.
fn lowest_dependant(node: &Node, plan: &Plan, beyond: f64) -> Rank {
    let (mut lowest, mut highest_kind) = (Rank::MAX, Kind::Onfail);
    for &(kind, step) in &node.dependants {
        if kind >= highest_kind {
            highest_kind = kind;
            lowest = lowest.min((written_order(&plan.chunks[step.chunk], beyond) * SCALE) as Rank);
        }
    }
    lowest
}

/// Each step that is left needs another that is left, so following them leads into a circle.
fn circle(from: Step, left: &BTreeMap<Step, Node>, plan: &Plan) -> String {
    let mut way = vec![from];
    let next = |step| plan.needs(step).into_iter().map(|it| it.1).find(|it| left.contains_key(it));
    while let Some(step) = way.last().copied().and_then(next) {
        let earlier = way.iter().position(|it| *it == step);
        way.push(step);
        if let Some(start) = earlier {
            way.drain(..start);
            break;
        }
    }
    let describe = |step: &Step| {
        let Chunk { module, id, file, .. } = &plan.chunks[step.chunk];
        format!("`{module}: {id}` of {file}")
    };
    Vec::from_iter(way.iter().map(describe)).join(" needs ")
}
