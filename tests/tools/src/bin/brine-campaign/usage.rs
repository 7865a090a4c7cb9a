//! Samples the resource usage of the masters and one minion during a soak. Each master also gets a
//! subscriber that never reads.

use std::process::{Child, Stdio};
use std::thread::JoinHandle;
use std::time::Duration;

use brine_harness::{Daemon, spawn_tied};

use crate::history::{History, Observation};
use crate::testbed::{Disk, Testbed};

const SAMPLES: u32 = 120;

/// The metrics, each with its noise allowance.
const METRICS: [(&str, u64); 4] =
    [("heap", 4 << 20), ("descriptors", 16), ("threads", 8), ("disk", 4 << 20)];

pub(crate) struct Monitor {
    samplers: Vec<(String, JoinHandle<Vec<[u64; 4]>>)>,
    subscribers: Vec<Child>,
}

impl Monitor {
    pub(crate) fn new(testbed: &Testbed, length: Duration) -> Self {
        let subscribers = testbed.masters.iter().map(|master| {
            let mut subscriber = master.command("brine-run");
            subscriber.arg("state.event").stdout(Stdio::piped());
            spawn_tied(subscriber)
        });
        let watch = |daemon: &Daemon| {
            let (pid, disk) = (daemon.pid(), Disk::of(daemon));
            let sample = move |_| {
                std::thread::sleep(length / SAMPLES);
                let count = |what| {
                    std::fs::read_dir(format!("/proc/{pid}/{what}"))
                        .map_or(0, |it| it.count() as u64)
                };
                [
                    brine_harness::memory_of(pid, "RssAnon").unwrap_or(0),
                    count("fd"),
                    count("task"),
                    disk.used(),
                ]
            };
            (daemon.id().to_owned(), std::thread::spawn(move || (0..SAMPLES).map(sample).collect()))
        };
        let masters = testbed.masters.iter().map(|master| watch(master));
        Self {
            samplers: masters.chain([watch(&testbed.minions[0])]).collect(),
            subscribers: subscribers.collect(),
        }
    }

    pub(crate) fn record(self, history: &History) {
        for (daemon, sampler) in self.samplers {
            let all = sampler.join().expect("a sampler does not panic");
            for (index, (of, noise)) in METRICS.into_iter().enumerate() {
                let samples = all.iter().map(|sample| sample[index]).collect();
                history.record(Observation::Level { service: daemon.clone(), of, noise, samples });
            }
        }
        for mut subscriber in self.subscribers {
            if subscriber.try_wait().expect("the child is ours").is_some() {
                history.record(Observation::Died { service: "a stalled subscriber".into() });
            }
            let _ = subscriber.kill().and_then(|()| subscriber.wait());
        }
    }
}
