//! A seeded simulation of a bank in a cluster.
//!
//! The store, the feed, repair, handover and expiry are the real ones. Disks, clocks and links are
//! simulated. Messages are delayed and lost, links are cut in one direction, masters restart, are
//! wiped or restored from a backup, and hear late of members that come and go.

mod link;
mod model;
pub(super) mod node;
mod world;

use world::World;

use crate::cluster::Route;

#[derive(Debug, Clone, Copy)]
struct Scenario {
    /// With the number of replicas.
    route: (Route, usize),
    planted: Option<Planted>,
}

/// A rule that is taken out, to show that the simulation would notice.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Planted {
    NoRepair,
    DeletionsStayHome,
    ExpiredGroupsAreTaken,
    OwnersConfirmUnseen,
}

#[derive(Debug, PartialEq, thiserror::Error)]
enum Violation {
    #[error("the masters do not converge on what was written: {0}")]
    Diverged(String),
    #[error("what was deleted or had expired is back: {0}")]
    Resurrected(String),
    #[error("a handover lost something: {0}")]
    Lost(String),
}

const REPLICATE: Scenario = Scenario { route: (Route::Replicate, 2), planted: None };
const RING: Scenario = Scenario { route: (Route::Ring, 2), ..REPLICATE };

/// `SIMULATION_SEEDS` asks for a longer search.
fn holds(scenario: Scenario) {
    for seed in 0..std::env::var("SIMULATION_SEEDS").map_or(3, |count| count.parse().unwrap()) {
        World::run(scenario, seed).unwrap_or_else(|why| panic!("seed {seed}: {why}"));
    }
}

fn is_noticed(planted: Planted, scenario: Scenario, is_meant: fn(&Violation) -> bool) {
    let scenario = Scenario { planted: Some(planted), ..scenario };
    let mut violations = (0..20).filter_map(|seed| World::run(scenario, seed).err());
    assert!(violations.any(|violation| is_meant(&violation)), "{planted:?} went unnoticed");
}

#[test]
fn replicas_converge_after_any_faults() {
    holds(REPLICATE);
}

#[test]
fn a_ring_converges_with_each_group_on_its_owners_alone() {
    holds(RING);
}

#[test]
fn a_ring_of_single_copies_loses_nothing_in_a_handover() {
    holds(Scenario { route: (Route::Ring, 1), ..RING });
}

#[test]
fn without_repair_the_masters_diverge() {
    is_noticed(Planted::NoRepair, REPLICATE, |it| matches!(it, Violation::Diverged(_)));
}

#[test]
fn without_either_rule_of_deletion_data_comes_back() {
    for planted in [Planted::DeletionsStayHome, Planted::ExpiredGroupsAreTaken] {
        is_noticed(planted, RING, |it| matches!(it, Violation::Resurrected(_)));
    }
}

#[test]
fn without_the_owners_word_a_handover_loses_data() {
    is_noticed(Planted::OwnersConfirmUnseen, RING, |it| matches!(it, Violation::Lost(_)));
}
