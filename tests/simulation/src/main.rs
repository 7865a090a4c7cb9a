//! A seeded simulation of event delivery from an outbox to the masters' logs.
//!
//! The minion's queue and the master's log store are the real ones.
//! Disks, clocks and the network are simulated.

mod checker;
mod cluster;
mod master;
mod master_disk;
mod minion_disk;
mod world;

use checker::Violation;

use world::World;

/// The optional faults of a run. Every run also drops, delays and duplicates messages, pauses and
/// kills processes, cuts power, jumps clocks, and gives one master two names.
#[derive(Debug, Clone, Copy, Default)]
struct Scenario {
    failover: bool,
    one_master: bool,
    /// The outbox is small, and its events expire soon.
    tight_outbox: bool,
    /// The logs keep events only briefly, so duplicates cannot be detected by id.
    short_logs: bool,
    /// The minion is restored from an image, or cloned.
    images: bool,
    /// The minion's key is deleted and accepted again.
    new_keys: bool,
    /// A master comes back with an empty disk.
    wipes: bool,
    /// The second master grows into a cluster of three, and its second name acts as a load
    /// balancer.
    cluster: bool,
    bug: Option<InjectedBug>,
}

impl Scenario {
    fn drops_events(self) -> bool {
        self.tight_outbox || (self.cluster && self.short_logs)
    }
}

/// A fault that Brine does not claim to survive, used to show that the checker detects violations.
#[derive(Debug, Clone, Copy, PartialEq)]
enum InjectedBug {
    OutboxSyncLies,
    LogSyncLies,
    OffsetsAreForgotten,
    ReplicasLoseOffsets,
    ReplicasLoseIds,
    /// A member confirms that all members have an event without waiting for them.
    ConfirmationLies,
}

/// Set `SIMULATION_SEEDS` to try more seeds.
fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("SIMULATION_SEEDS").map_or(4, |count| count.parse().unwrap())
}

/// Runs the scenario with every seed, and panics on a violation. Returns the number of events
/// reported missing in gaps.
fn assert_holds(scenario: Scenario) -> u64 {
    let run = |seed| World::run(scenario, seed).unwrap_or_else(|why| panic!("seed {seed}: {why}"));
    seeds().map(run).sum()
}

fn first_violation(scenario: Scenario) -> Violation {
    let violation = (0..20).find_map(|seed| World::run(scenario, seed).err());
    violation.unwrap_or_else(|| panic!("the fault went unnoticed in {scenario:?}"))
}

#[test]
fn each_master_logs_each_event_once_and_in_order_by_its_offsets_alone() {
    assert_holds(Scenario {
        short_logs: true,
        one_master: true,
        wipes: true,
        ..Scenario::default()
    });
}

#[test]
fn a_restored_cloned_or_newly_accepted_minion_loses_and_repeats_nothing() {
    assert_holds(Scenario { images: true, new_keys: true, wipes: true, ..Scenario::default() });
}

#[test]
fn under_failover_some_master_logs_each_event() {
    assert_holds(Scenario {
        failover: true,
        one_master: true,
        new_keys: true,
        ..Scenario::default()
    });
}

#[test]
fn each_master_logs_a_gap_for_events_dropped_by_a_full_or_expired_outbox() {
    assert!(assert_holds(Scenario { tight_outbox: true, ..Scenario::default() }) > 0);
}

#[test]
fn without_either_sync_events_are_lost() {
    for bug in [InjectedBug::OutboxSyncLies, InjectedBug::LogSyncLies].map(Some) {
        let violation = first_violation(Scenario { bug, ..Scenario::default() });
        assert!(matches!(violation, Violation::Lost(_)), "{bug:?}: {violation}");
    }
}

#[test]
fn without_the_offsets_or_without_the_ids_events_are_repeated() {
    let base = Scenario { short_logs: true, ..Scenario::default() };
    let bug = Some(InjectedBug::OffsetsAreForgotten);
    for scenario in [Scenario { bug, ..base }, Scenario { images: true, ..base }] {
        let violation = first_violation(scenario);
        assert!(matches!(violation, Violation::Repeated(_)), "{scenario:?}: {violation}");
    }
}

/// Members are wiped both before and after their events are replicated.
fn cluster() -> Scenario {
    Scenario { cluster: true, wipes: true, ..Scenario::default() }
}

#[test]
fn each_member_of_a_cluster_logs_each_event_once_and_in_order() {
    assert_holds(Scenario { one_master: true, new_keys: true, ..cluster() });
}

#[test]
fn a_cluster_loses_and_repeats_nothing_of_a_restored_or_cloned_minion() {
    assert_holds(Scenario { images: true, ..cluster() });
}

#[test]
fn under_failover_among_members_each_of_them_logs_each_event() {
    assert_holds(Scenario { failover: true, one_master: true, ..cluster() });
}

#[test]
fn a_member_repeats_no_trimmed_event_and_logs_a_gap_for_those_it_missed() {
    assert!(assert_holds(Scenario { short_logs: true, ..cluster() }) > 0);
    assert!(assert_holds(Scenario { tight_outbox: true, ..cluster() }) > 0);
}

#[test]
fn without_offsets_or_ids_replicated_events_are_repeated() {
    let offsets = Some(InjectedBug::ReplicasLoseOffsets);
    for (bug, short_logs) in [(offsets, true), (Some(InjectedBug::ReplicasLoseIds), false)] {
        let violation = first_violation(Scenario { bug, short_logs, ..cluster() });
        assert!(matches!(violation, Violation::Repeated(_)), "{bug:?}: {violation}");
    }
}

#[test]
fn without_the_wait_for_all_members_events_are_lost() {
    let bug = Some(InjectedBug::ConfirmationLies);
    let violation = first_violation(Scenario { bug, ..cluster() });
    assert!(matches!(violation, Violation::Lost(_)), "{violation}");
}
