//! `brine-campaign`: runs a `workload` on a `testbed` while injecting `faults`, then has the
//! `checker` verify the `history`. `docs/dev/testing.md` describes the method.

mod checker;
mod faults;
mod healing;
mod history;
mod runs;
mod sabotage;
mod testbed;
mod usage;
mod workload;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use brine_harness::supervisor;
use clap::Parser;

use history::Observation;
use testbed::Testbed;
use workload::Workload;

const IN_NAMESPACE: &str = "BRINE_CAMPAIGN_NAMESPACE";

/// How long the fleet may take to converge after the last fault.
const HEALING_TIMEOUT: Duration = Duration::from_secs(120);

/// Breaks a local fleet on purpose while it works, and checks that Brine kept its promises
#[derive(Parser)]
#[command(name = "brine-campaign")]
struct Flags {
    /// How long to inject faults
    #[arg(long, default_value_t = 60)]
    seconds: u64,
    /// Seeds the faults and the workload [default: random]
    #[arg(long)]
    seed: Option<u64>,
    #[arg(long, default_value_t = 12, value_parser = clap::value_parser!(u16).range(3..=200))]
    minions: u16,
    /// Leave the masters running, stall a subscriber, and check that their use of resources levels off
    #[arg(long)]
    soak: bool,
    /// Break each promise on purpose, or in a soak cause leaks, which the checker must report
    #[arg(long)]
    sabotage: bool,
    /// Where to save the history and the logs
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
}

fn main() -> ExitCode {
    let flags = Flags::parse();
    supervisor::run(|| match std::env::var_os(IN_NAMESPACE) {
        Some(_) => run(&flags),
        // In a new namespace the disks can be mounted, and the host is left with no mounts to clean
        // up.
        None => {
            let mut unshare = Command::new("unshare");
            let programs = brine_harness::program("brine-campaign");
            unshare.arg("-rm").arg(programs).args(std::env::args_os().skip(1));
            Err(unshare.env(IN_NAMESPACE, "1").exec()).context("cannot run unshare")
        }
    })
}

fn run(flags: &Flags) -> Result<()> {
    brine_runtime::daemon::raise_open_file_limit()?;
    let seed = flags.seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
    println!("Seed {seed}: 3 masters and {} minions, for {} s.", flags.minions, flags.seconds);
    let (mut rng, length) = (fastrand::Rng::with_seed(seed), Duration::from_secs(flags.seconds));
    let mut testbed = Testbed::new(flags.minions, flags.soak);
    let workload = Workload::new(&mut testbed);
    let saved = (flags.sabotage && !flags.soak).then(|| sabotage::save(&mut testbed, &workload));
    let leak = (flags.sabotage && flags.soak).then(|| sabotage::leak(&testbed.masters[0], length));
    let monitor = flags.soak.then(|| usage::Monitor::new(&testbed, length));

    workload.run_during(rng.fork(), || {
        faults::inject(&mut testbed, &workload.history, rng, length, flags.soak);
    });
    monitor.into_iter().for_each(|watch| watch.record(&workload.history));
    leak.into_iter().for_each(|leak| drop(leak.join().expect("it does not panic")));
    workload
        .history
        .record(Observation::Healed { is_at_rest: healing::wait(&workload, HEALING_TIMEOUT) });
    saved.into_iter().for_each(|saved| sabotage::violate_all(&mut testbed, &workload, saved));
    healing::record(&mut testbed, &workload, flags.soak);

    let history = workload.history.entries();
    if let Some(dir) = &flags.keep {
        testbed
            .save_logs(dir, &history)
            .with_context(|| format!("cannot write {}", dir.display()))?;
    }
    let report = checker::check_history(&history, flags.soak);
    print!("{report}");
    ensure!(report.is_clean(), "a promise was broken; --keep DIR saves the history and the logs");
    Ok(())
}
