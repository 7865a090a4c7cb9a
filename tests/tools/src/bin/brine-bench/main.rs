//! `brine-bench`: measures the real programs on loopback. `docs/reference/benchmarks.md` describes the
//! method.
//!
//! Every answer is checked, and a wrong one panics.

mod api;
mod chart;
mod cluster;
mod duckdb;
mod events;
mod inventory;
mod jobs;
mod load;
mod load_minion;
mod measure;
mod orchestration;
mod pillar;
mod process_groups;
mod python;
mod questions;
mod reactor;
mod registration;
mod report;
mod salt;
mod scale;
mod sqlite;
mod ssh;
mod states;
mod targeting;
mod vs_salt;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use brine_harness::{program, supervisor};
use clap::{Parser, ValueEnum};

use report::Report;

/// Measures Brine on this machine, and prints the figures beside their targets, Salt's, SQLite's and DuckDB's
#[derive(Parser)]
#[command(name = "brine-bench", args_conflicts_with_subcommands = true)]
#[command(disable_help_subcommand = true)]
struct Flags {
    /// The groups of rows to measure [default: all]
    groups: Vec<Group>,
    /// Use sizes that take seconds, only to show that the benchmark works
    #[arg(long)]
    small: bool,
    /// Also draw Brine beside Salt and SQLite, from the figures of this run
    #[arg(long, value_name = "FILE.svg")]
    chart: Option<PathBuf>,
    #[command(subcommand)]
    part: Option<Helper>,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Group {
    Registration,
    Targeting,
    Inventory,
    Scale,
    Events,
    Jobs,
    Reactor,
    Cluster,
    Pillar,
    States,
    Orchestration,
    Python,
    Api,
    Salt,
    Sqlite,
}

/// Helper processes that the benchmark starts by running itself.
#[derive(clap::Subcommand)]
enum Helper {
    #[command(hide = true)]
    Load(load::LoadArgs),
}

/// Workload sizes and repetition counts.
struct Sizes {
    small: u32,
    with_driver: u32,
    large: u32,
    huge: u32,
    minions: u32,
    /// A fleet size that Salt can run on a small machine.
    salt_minions: u32,
    /// Inventory sizes that Salt registers in turn, until one exceeds `salt_limit`.
    salt_steps: &'static [u32],
    salt_limit: Duration,
    /// How many resources of the first inventory are pinged.
    salt_pinged: usize,
    /// Overrides how many times `salt-call` tries a master that is down.
    salt_auth_tries: Option<u32>,
    events: u32,
    /// How many event streams are open, and how long calls are sent to measure their rate.
    api_streams: usize,
    api_time: Duration,
    /// Repetitions for workloads that take seconds (`slow_runs`) and milliseconds (`quick_runs`).
    slow_runs: usize,
    quick_runs: usize,
}

impl Sizes {
    fn scale_steps(&self) -> [u32; 3] {
        [self.with_driver, self.large, self.huge]
    }
}

const FULL: Sizes = Sizes {
    small: 10_000,
    with_driver: 100_000,
    large: 1_000_000,
    huge: 10_000_000,
    minions: 10_000,
    salt_minions: 10,
    salt_steps: &[1_000, 4_000, 10_000, 30_000, 100_000],
    salt_limit: Duration::from_secs(60),
    salt_pinged: 100,
    salt_auth_tries: None,
    events: 100_000,
    api_streams: 500,
    api_time: Duration::from_secs(5),
    slow_runs: 3,
    quick_runs: 21,
};

const SMALL: Sizes = Sizes {
    small: 100,
    with_driver: 200,
    large: 2_000,
    huge: 4_000,
    minions: 20,
    salt_minions: 2,
    salt_steps: &[100],
    salt_limit: measure::TIMEOUT,
    salt_pinged: 3,
    salt_auth_tries: Some(1),
    events: 400,
    api_streams: 5,
    api_time: Duration::from_millis(200),
    slow_runs: 1,
    quick_runs: 1,
};

fn main() -> ExitCode {
    let flags = Flags::parse();
    let Some(Helper::Load(args)) = flags.part else {
        return supervisor::run(|| measure(&flags));
    };
    load::serve(&args).expect("the load generator works");
    ExitCode::SUCCESS
}

fn measure(&Flags { ref groups, small, ref chart, .. }: &Flags) -> Result<()> {
    ensure!(small || !cfg!(debug_assertions), "a debug build proves nothing; add --release");
    if let Some(dir) = chart.as_ref().and_then(|path| path.parent()) {
        ensure!(dir.join(".").is_dir(), "there is no directory {} for the chart", dir.display());
    }
    eprintln!("Building the programs");
    program("brine");
    let sizes = if small { &SMALL } else { &FULL };
    let (mut report, mut failed) = (Report::new(!small), Vec::new());
    for group in if groups.is_empty() { Group::value_variants() } else { groups } {
        let (name, measure): (_, fn(&Sizes, &mut Report)) = match group {
            Group::Registration => ("Registration", registration::measure),
            Group::Targeting => ("Targeting", targeting::measure),
            Group::Inventory => ("Inventory", questions::measure),
            Group::Scale => ("Scale", scale::measure),
            Group::Events => ("Events", events::measure),
            Group::Jobs => ("Jobs", jobs::measure),
            Group::Reactor => ("Reactor", reactor::measure),
            Group::Cluster => ("Cluster", cluster::measure),
            Group::Pillar => ("Pillar", pillar::measure),
            Group::States => ("States", states::measure),
            Group::Orchestration => ("Orchestration", orchestration::measure),
            Group::Python => ("Python", python::measure),
            Group::Api => ("API", api::measure),
            Group::Salt => ("Beside Salt", vs_salt::measure),
            Group::Sqlite => ("Beside SQLite", sqlite::measure),
        };
        report.begin_group(name);
        if catch_unwind(AssertUnwindSafe(|| measure(sizes, &mut report))).is_err() {
            report.note("**The rest of this group failed.**".into());
            failed.push(group);
        }
    }
    print!("{report}");
    if let Some(path) = chart {
        let written = std::fs::write(path, chart::Chart(&report.charted).to_string());
        written.with_context(|| format!("cannot write {}", path.display()))?;
    }
    ensure!(failed.is_empty(), "these groups failed, for the reasons above: {failed:?}");
    Ok(())
}
