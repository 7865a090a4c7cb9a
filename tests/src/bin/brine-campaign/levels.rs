//! What the masters and one minion use during a soak, with a subscriber on each master that never reads.

use std::process::{Child, Stdio};
use std::thread::JoinHandle;
use std::time::Duration;

use brine_tests::harness::{Service, spawn_tied};

use crate::history::{Fact, History};
use crate::stage::{Disk, Stage};

const SAMPLES: u32 = 120;

/// What is watched, and by how much it may differ for no reason.
const KINDS: [(&str, u64); 4] =
    [("heap", 4 << 20), ("descriptors", 16), ("threads", 8), ("disk", 4 << 20)];

pub(crate) struct Watch {
    samplers: Vec<(String, JoinHandle<Vec<[u64; 4]>>)>,
    subscribers: Vec<Child>,
}

impl Watch {
    pub(crate) fn new(stage: &Stage, length: Duration) -> Self {
        let subscribers = stage.masters.iter().map(|master| {
            let mut subscriber = master.command("brine-run");
            subscriber.arg("state.event").stdout(Stdio::piped());
            spawn_tied(subscriber)
        });
        let watch = |service: &Service| {
            let (pid, disk) = (service.pid(), Disk::of(service));
            let sample = move |_| {
                std::thread::sleep(length / SAMPLES);
                let count = |what| {
                    std::fs::read_dir(format!("/proc/{pid}/{what}"))
                        .map_or(0, |it| it.count() as u64)
                };
                [
                    brine_tests::harness::memory_of(pid, "RssAnon").unwrap_or(0),
                    count("fd"),
                    count("task"),
                    disk.used(),
                ]
            };
            (
                service.id().to_owned(),
                std::thread::spawn(move || (0..SAMPLES).map(sample).collect()),
            )
        };
        let masters = stage.masters.iter().map(|master| watch(master));
        Self {
            samplers: masters.chain([watch(&stage.minions[0])]).collect(),
            subscribers: subscribers.collect(),
        }
    }

    pub(crate) fn record(self, history: &History) {
        for (service, sampler) in self.samplers {
            let all = sampler.join().expect("a sampler does not panic");
            for (place, (of, noise)) in KINDS.into_iter().enumerate() {
                let samples = all.iter().map(|sample| sample[place]).collect();
                history.note(Fact::Level { service: service.clone(), of, noise, samples });
            }
        }
        for mut subscriber in self.subscribers {
            if subscriber.try_wait().expect("the child is ours").is_some() {
                history.note(Fact::Died { service: "a stalled subscriber".into() });
            }
            let _ = subscriber.kill().and_then(|()| subscriber.wait());
        }
    }
}
