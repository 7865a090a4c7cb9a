//! The load generator: many [minions](crate::load_minion), spread over several processes.
//!
//! A process begins each stage when it reads a line, and prints one when it has ended it.

use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use brine_common::service::{self, blocking};
use brine_common::transport::Address;
use brine_tests::harness::Master;
use brine_tests::standard_resource::{Ids, resources};
use nix::sys::resource::{Resource, getrlimit};
use tokio::task::JoinSet;

use crate::load_minion::{self, Minion};
use crate::measure::Speaker;

const MINIONS_A_PROCESS: u32 = 2_500;

/// A DEALER and its monitor, with room to spare.
const DESCRIPTORS_A_MINION: u64 = 8;

/// What each minion does, beside answering jobs.
#[derive(Debug, Clone, Copy, clap::Args)]
pub(crate) struct Work {
    pub(crate) resources: u32,
    pub(crate) batches: u32,
    /// How many events are in each batch.
    pub(crate) batch: u32,
}

impl Work {
    pub(crate) const NONE: Self = Self { resources: 0, batches: 0, batch: 0 };
}

/// One process's minions.
#[derive(clap::Args)]
pub(crate) struct Share {
    master: Address,
    first: u32,
    end: u32,
    #[command(flatten)]
    work: Work,
}

/// Dropping it ends the minions.
pub(crate) struct Load(Vec<Speaker>);

impl Load {
    /// Returns once the minions have their keys and chunks. Between them they have the first
    /// standard resources, with sequential ids.
    pub(crate) fn prepare(master: &Master, minions: u32, work: Work) -> Self {
        let (_, limit) = getrlimit(Resource::RLIMIT_NOFILE).expect("the kernel knows it");
        let needed = u64::from(minions) + 200;
        assert!(limit >= needed, "the master needs {needed} open files; raise `ulimit -Hn`");
        let each = (limit / DESCRIPTORS_A_MINION).min(MINIONS_A_PROCESS.into()) as u32;
        let spawn = |first| {
            let Work { resources, batches, batch } = work;
            let numbers = [first, minions.min(first + each), resources, batches, batch];
            let mut command = Command::new(brine_tests::harness::program("brine-bench"));
            command.args(["load", &master.address().to_string()]).stdin(Stdio::piped());
            command.args(numbers.map(|number| number.to_string()));
            Speaker::spawn(command)
        };
        let mut load = Self((0..minions).step_by(each as usize).map(spawn).collect());
        load.stage();
        load
    }

    /// Returns once all have registered and can be given jobs, with how many attempts failed.
    pub(crate) fn sign_on(&mut self) -> u32 {
        self.stage()
    }

    /// Returns once the master has acknowledged every event.
    pub(crate) fn send_events(&mut self) {
        self.stage();
    }

    fn stage(&mut self) -> u32 {
        for process in &mut self.0 {
            writeln!(process.child.stdin.as_ref().expect("it is piped")).expect("it is running");
        }
        self.0.iter().map(|process| process.next_line().parse::<u32>().expect("a count")).sum()
    }
}

pub(crate) fn minion_id(number: u32) -> String {
    format!("load-{number:05}")
}

pub(crate) fn serve(&Share { ref master, first, end, work }: &Share) -> Result<()> {
    service::raise_open_file_limit()?;
    service::run(1, async {
        cue().await?;
        let each = work.resources as usize;
        let mut stock =
            resources(end * work.resources, Ids::Sequential).skip(first as usize * each);
        let minions = (first..end).map(|n| Minion::new(&minion_id(n), stock.by_ref().take(each)));
        let minions: Vec<_> = minions.collect::<Result<_>>()?;
        println!("0");

        cue().await?;
        let sign_ons = minions.into_iter().map(|minion| minion.sign_on(master.clone()));
        let sessions = JoinSet::from_iter(sign_ons).join_all().await;
        let (senders, failures): (Vec<_>, Vec<u32>) =
            sessions.into_iter().collect::<Result<_>>()?;
        println!("{}", failures.iter().sum::<u32>());

        cue().await?;
        let streams = senders.into_iter().map(|sender| load_minion::send_events(sender, work));
        JoinSet::from_iter(streams).join_all().await.into_iter().collect::<Result<()>>()?;
        println!("0");
        cue().await
    })
}

async fn cue() -> Result<()> {
    blocking(|| std::io::stdin().lines().next()).await.context("the benchmark has gone")??;
    Ok(())
}
