//! `brine-campaign`: a fleet at `work` on a `stage`, under `faults`. The `checker` then reads its
//! `history`. `docs/faults.md` has the method.

mod checker;
mod faults;
mod healing;
mod history;
mod levels;
mod sabotage;
mod stage;
mod work;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use brine_tests::supervisor;
use clap::Parser;
use history::Fact;
use stage::Stage;
use work::Work;

const IN_NAMESPACE: &str = "BRINE_CAMPAIGN_NAMESPACE";

/// How long the fleet has to agree once all is mended.
const HEALING: Duration = Duration::from_secs(120);

/// Breaks a local fleet on purpose while it works, and checks that Brine kept its promises
#[derive(Parser)]
#[command(name = "brine-campaign")]
struct Flags {
    /// For how long faults are made
    #[arg(long, default_value_t = 60)]
    seconds: u64,
    /// Chooses the faults and the work [default: a random one]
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
    /// Where to put the history and the logs
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
}

fn main() -> ExitCode {
    let flags = Flags::parse();
    supervisor::run(|| match std::env::var_os(IN_NAMESPACE) {
        Some(_) => run(&flags),
        // There the disks can be mounted, and the host has none to clean up.
        None => {
            let mut unshare = Command::new("unshare");
            let programs = brine_tests::harness::program("brine-campaign");
            unshare.arg("-rm").arg(programs).args(std::env::args_os().skip(1));
            Err(unshare.env(IN_NAMESPACE, "1").exec()).context("cannot run unshare")
        }
    })
}

fn run(flags: &Flags) -> Result<()> {
    brine_common::service::raise_open_file_limit()?;
    let seed = flags.seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
    println!("Seed {seed}: 3 masters and {} minions, for {} s.", flags.minions, flags.seconds);
    let (mut random, length) = (fastrand::Rng::with_seed(seed), Duration::from_secs(flags.seconds));
    let mut stage = Stage::new(flags.minions, flags.soak);
    let work = Work::new(&mut stage);
    let saved = (flags.sabotage && !flags.soak).then(|| sabotage::save(&mut stage, &work));
    let leak = (flags.sabotage && flags.soak).then(|| sabotage::leak(&stage.masters[0], length));
    let watched = flags.soak.then(|| levels::Watch::new(&stage, length));

    work.during(random.fork(), || {
        faults::make(&mut stage, &work.history, random, length, flags.soak);
    });
    watched.into_iter().for_each(|watch| watch.record(&work.history));
    leak.into_iter().for_each(|leak| drop(leak.join().expect("it does not panic")));
    work.history.note(Fact::Healed { is_at_rest: healing::wait(&work, HEALING) });
    saved.into_iter().for_each(|saved| sabotage::commit(&mut stage, &work, saved));
    healing::record(&mut stage, &work, flags.soak);

    let history = work.history.entries();
    if let Some(folder) = &flags.keep {
        stage
            .keep(folder, &history)
            .with_context(|| format!("cannot write {}", folder.display()))?;
    }
    let verdict = checker::judge(&history, flags.soak);
    print!("{verdict}");
    ensure!(verdict.is_clean(), "a promise was broken; --keep DIR saves the history and the logs");
    Ok(())
}
