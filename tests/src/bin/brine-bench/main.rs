//! `brine-bench`: measures the real programs on loopback. `docs/benchmarks.md` has the method.
//!
//! Every answer is checked, and a wrong one panics, as the harness does.

mod cluster;
mod events;
mod inventory;
mod jobs;
mod load;
mod load_minion;
mod measure;
mod pillar;
mod reactor;
mod registration;
mod report;
mod salt;
mod scale;
mod states;
mod targeting;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use brine_tests::{harness, supervisor};
use clap::{Parser, ValueEnum};
use report::Report;

/// Measures Brine on this machine, and prints a table of the figures beside their targets
#[derive(Parser)]
#[command(name = "brine-bench", args_conflicts_with_subcommands = true)]
#[command(disable_help_subcommand = true)]
struct Flags {
    /// The groups of rows to measure [default: all]
    groups: Vec<Group>,
    /// Use sizes that take seconds, only to show that the benchmark works
    #[arg(long)]
    small: bool,
    #[command(subcommand)]
    part: Option<Part>,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Group {
    Registration,
    Targeting,
    Scale,
    Events,
    Jobs,
    Reactor,
    Cluster,
    Pillar,
    States,
}

/// What the benchmark starts beside Brine's own programs.
#[derive(clap::Subcommand)]
enum Part {
    #[command(hide = true)]
    Load(load::Share),
}

/// How much is measured, and how often.
struct Sizes {
    few: u32,
    driven: u32,
    many: u32,
    most: u32,
    minions: u32,
    /// A fleet that Salt can run on a small machine.
    salt_minions: u32,
    events: u32,
    /// How often work of seconds is repeated, and how often work of milliseconds.
    slow_runs: usize,
    quick_runs: usize,
}

const FULL: Sizes = Sizes {
    few: 10_000,
    driven: 100_000,
    many: 1_000_000,
    most: 10_000_000,
    minions: 10_000,
    salt_minions: 20,
    events: 100_000,
    slow_runs: 3,
    quick_runs: 21,
};

const SMALL: Sizes = Sizes {
    few: 100,
    driven: 200,
    many: 2_000,
    most: 4_000,
    minions: 20,
    salt_minions: 2,
    events: 400,
    slow_runs: 1,
    quick_runs: 1,
};

fn main() -> ExitCode {
    let flags = Flags::parse();
    let Some(Part::Load(share)) = flags.part else {
        return supervisor::run(|| measure(&flags.groups, flags.small));
    };
    load::serve(&share).expect("the load generator works");
    ExitCode::SUCCESS
}

fn measure(groups: &[Group], small: bool) -> Result<()> {
    ensure!(small || !cfg!(debug_assertions), "a debug build proves nothing; add --release");
    eprintln!("Building the programs");
    harness::program("brine");
    let sizes = if small { &SMALL } else { &FULL };
    let (mut report, mut failed) = (Report::new(!small), Vec::new());
    for group in if groups.is_empty() { Group::value_variants() } else { groups } {
        let measure = match group {
            Group::Registration => registration::measure,
            Group::Targeting => targeting::measure,
            Group::Scale => scale::measure,
            Group::Events => events::measure,
            Group::Jobs => jobs::measure,
            Group::Reactor => reactor::measure,
            Group::Cluster => cluster::measure,
            Group::Pillar => pillar::measure,
            Group::States => states::measure,
        };
        report.begin_group(&format!("{group:?}"));
        if catch_unwind(AssertUnwindSafe(|| measure(sizes, &mut report))).is_err() {
            report.note_failure();
            failed.push(group);
        }
    }
    print!("{report}");
    ensure!(failed.is_empty(), "these groups failed, for the reasons above: {failed:?}");
    Ok(())
}
