//! Short runs of the fault-injection campaign.

use std::process::Command;

use brine_harness::{Outcome, program, require};

fn campaign(flags: &str) -> Option<Outcome> {
    let unshare = Command::new("unshare").args(["-rm", "true"]).status();
    require!(unshare.is_ok_and(|it| it.success()), "user and mount namespaces");
    Some(Outcome::of(Command::new(program("brine-campaign")).args(flags.split(' '))))
}

#[test]
#[ignore = "slow"]
fn every_guarantee_holds_under_faults() {
    let Some(outcome) = campaign("--seed 1 --seconds 40 --minions 3") else { return };
    assert_eq!(outcome.ok().stdout.matches("\nkept: ").count(), 9);
}

#[test]
#[ignore = "slow"]
fn the_checker_catches_each_deliberate_violation() {
    let Some(outcome) = campaign("--seed 2 --seconds 3 --minions 3 --sabotage") else { return };
    let screen = outcome.fails(1, "a promise was broken").stdout;
    assert_eq!(screen.matches("\nBROKEN: ").count(), 10, "{screen}");
    for breach in [" got in at ", " twice", "-first twice", " as \"running\"", " is missing "] {
        let is_shown = |line: &str| line.starts_with("    ") && line.contains(breach);
        assert!(screen.lines().any(is_shown), "{breach}: {screen}");
    }
}

#[test]
#[ignore = "slow"]
fn a_soak_catches_a_leak() {
    let Some(outcome) = campaign("--seed 3 --seconds 4 --minions 3 --soak --sabotage") else {
        return;
    };
    let screen = outcome.fails(1, "a promise was broken").stdout;
    assert!(screen.contains("\n    m1, descriptors: "), "{screen}");
    assert!(screen.contains("\n    m1, disk: "), "{screen}");
}
