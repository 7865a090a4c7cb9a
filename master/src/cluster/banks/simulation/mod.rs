//! A seeded simulation of one bank in a cluster.
//!
//! The store, feed, repair, handoff and expiry are the real code. Disks, clocks and links are
//! simulated: messages are delayed and lost, links are cut in one direction, and masters restart,
//! are wiped or restored from a backup, and learn late of membership changes.

mod link;
mod model;
pub(super) mod node;
mod world;

use crate::cluster::membership::Route;
use world::World;

#[derive(Debug, Clone, Copy)]
struct Scenario {
    /// The route and the number of replicas.
    route: (Route, usize),
    bug: Option<InjectedBug>,
}

/// A deliberate bug, to show that the simulation would catch it.
#[derive(Debug, Clone, Copy, PartialEq)]
enum InjectedBug {
    NoRepair,
    DeletionsNotReplicated,
    ExpiredGroupsAccepted,
    OwnersAckWithoutCopying,
}

#[derive(Debug, PartialEq, thiserror::Error)]
enum Violation {
    #[error("the masters do not converge on what was written: {0}")]
    Diverged(String),
    #[error("what was deleted or had expired is back: {0}")]
    Resurrected(String),
    #[error("a handoff lost data: {0}")]
    Lost(String),
}

const REPLICATE: Scenario = Scenario { route: (Route::Replicate, 2), bug: None };
const RING: Scenario = Scenario { route: (Route::Ring, 2), ..REPLICATE };

/// Set `SIMULATION_SEEDS` to run more seeds.
fn assert_no_violation(scenario: Scenario) {
    for seed in 0..std::env::var("SIMULATION_SEEDS").map_or(3, |count| count.parse().unwrap()) {
        World::run(scenario, seed).unwrap_or_else(|why| panic!("seed {seed}: {why}"));
    }
}

fn assert_detected(bug: InjectedBug, scenario: Scenario, is_expected: fn(&Violation) -> bool) {
    let scenario = Scenario { bug: Some(bug), ..scenario };
    let mut violations = (0..20).filter_map(|seed| World::run(scenario, seed).err());
    assert!(violations.any(|violation| is_expected(&violation)), "{bug:?} went unnoticed");
}

#[test]
fn replicas_converge_after_any_faults() {
    assert_no_violation(REPLICATE);
}

#[test]
fn a_ring_converges_with_each_group_on_its_owners_alone() {
    assert_no_violation(RING);
}

#[test]
fn a_ring_of_single_copies_loses_nothing_in_a_handoff() {
    assert_no_violation(Scenario { route: (Route::Ring, 1), ..RING });
}

#[test]
fn without_repair_the_masters_diverge() {
    assert_detected(InjectedBug::NoRepair, REPLICATE, |it| matches!(it, Violation::Diverged(_)));
}

#[test]
fn without_either_rule_of_deletion_data_comes_back() {
    for bug in [InjectedBug::DeletionsNotReplicated, InjectedBug::ExpiredGroupsAccepted] {
        assert_detected(bug, RING, |it| matches!(it, Violation::Resurrected(_)));
    }
}

#[test]
fn without_owner_acks_a_handoff_loses_data() {
    assert_detected(InjectedBug::OwnersAckWithoutCopying, RING, |it| {
        matches!(it, Violation::Lost(_))
    });
}
