//! The load generator: many [minions](crate::load_minion), spread over several processes.
//!
//! A process starts its next stage when it reads a line, and prints a line when that stage is done.

use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use brine_harness::Master;
use brine_harness::standard_resource::{Ids, resources};
use brine_runtime::daemon::{self, blocking};
use brine_transport::Address;
use nix::sys::resource::{Resource, getrlimit};
use tokio::task::JoinSet;

use crate::load_minion::{self, Minion, Workload};
use crate::measure::LineReader;

const MINIONS_PER_PROCESS: u32 = 2_500;

/// Enough for a DEALER socket and its monitor, with a margin.
const FDS_PER_MINION: u64 = 8;

/// The range of minions that one process runs.
#[derive(clap::Args)]
pub(crate) struct LoadArgs {
    master: Address,
    first: u32,
    end: u32,
    #[command(flatten)]
    work: Workload,
}

/// The running load processes. Dropping this kills them.
pub(crate) struct Load(Vec<LineReader>);

impl Load {
    /// Starts the processes and waits until the minions have built their keys and chunks. The first
    /// standard resources, with sequential ids, are divided among the minions.
    pub(crate) fn prepare(master: &Master, minions: u32, work: Workload) -> Self {
        let (_, limit) = getrlimit(Resource::RLIMIT_NOFILE).expect("the kernel knows it");
        let needed = u64::from(minions) + 200;
        assert!(limit >= needed, "the master needs {needed} open files; raise `ulimit -Hn`");
        let each = (limit / FDS_PER_MINION).min(MINIONS_PER_PROCESS.into()) as u32;
        let spawn = |first| {
            let Workload { resources, batches, batch } = work;
            let numbers = [first, minions.min(first + each), resources, batches, batch];
            let mut command = Command::new(brine_harness::program("brine-bench"));
            command.args(["load", &master.address().to_string()]).stdin(Stdio::piped());
            command.args(numbers.map(|number| number.to_string()));
            LineReader::spawn(command)
        };
        let mut load = Self((0..minions).step_by(each as usize).map(spawn).collect());
        load.run_stage();
        load
    }

    /// Waits until every minion has registered and can take jobs. Returns the number of failed
    /// attempts.
    pub(crate) fn sign_on(&mut self) -> u32 {
        self.run_stage()
    }

    /// Returns once the master has acknowledged every event.
    pub(crate) fn send_events(&mut self) {
        self.run_stage();
    }

    fn run_stage(&mut self) -> u32 {
        for process in &mut self.0 {
            writeln!(process.child.stdin.as_ref().expect("it is piped")).expect("it is running");
        }
        self.0.iter().map(|process| process.next_line().parse::<u32>().expect("a count")).sum()
    }
}

pub(crate) fn minion_id(number: u32) -> String {
    format!("load-{number:05}")
}

pub(crate) fn serve(&LoadArgs { ref master, first, end, work }: &LoadArgs) -> Result<()> {
    daemon::raise_open_file_limit()?;
    daemon::run(1, async {
        wait_for_next_stage().await?;
        let each = work.resources as usize;
        let mut remaining =
            resources(end * work.resources, Ids::Sequential).skip(first as usize * each);
        let minions =
            (first..end).map(|n| Minion::new(&minion_id(n), remaining.by_ref().take(each)));
        let minions: Vec<_> = minions.collect::<Result<_>>()?;
        println!("0");

        wait_for_next_stage().await?;
        let sign_ons = minions.into_iter().map(|minion| minion.sign_on(master.clone()));
        let sessions = JoinSet::from_iter(sign_ons).join_all().await;
        let (senders, failures): (Vec<_>, Vec<u32>) =
            sessions.into_iter().collect::<Result<_>>()?;
        println!("{}", failures.iter().sum::<u32>());

        wait_for_next_stage().await?;
        let streams = senders.into_iter().map(|sender| load_minion::send_events(sender, work));
        JoinSet::from_iter(streams).join_all().await.into_iter().collect::<Result<()>>()?;
        println!("0");
        wait_for_next_stage().await
    })
}

async fn wait_for_next_stage() -> Result<()> {
    blocking(|| std::io::stdin().lines().next()).await.context("the benchmark has gone")??;
    Ok(())
}
