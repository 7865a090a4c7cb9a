//! Writes a file of standard resources and times its registration.

use std::path::Path;
use std::time::Instant;

use brine_harness::standard_resource::{self, Ids, Resource};
use brine_harness::{Fleet, Master, Minion};
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempPath};

use crate::measure::{PeakSampler, Subscriber, files, memory};

pub(crate) struct Inventory {
    pub(crate) count: u32,
    pub(crate) ids: Ids,
    /// The entry of `resource_sources`.
    pub(crate) source: Value,
    file: TempPath,
}

/// A fleet that has registered an inventory, with the time and memory that took.
pub(crate) struct Registered<const N: usize> {
    pub(crate) seconds: f64,
    pub(crate) minion_rss: f64,
    /// The peak heap of the master that used the most.
    pub(crate) master_heap: f64,
    pub(crate) minion: Minion,
    pub(crate) masters: [Master; N],
    pub(crate) fleet: Fleet,
}

impl Inventory {
    pub(crate) fn write(count: u32, ids: Ids) -> Self {
        let file = NamedTempFile::with_suffix(".jsonl").expect("a scratch file is made");
        // A minion does not read a file that is open for writing.
        let file = file.into_temp_path();
        let written = standard_resource::write(&file, standard_resource::resources(count, ids));
        written.expect("the inventory is written");
        Self { count, ids, source: json!({"file": *file}), file }
    }

    pub(crate) fn resources(&self) -> impl Iterator<Item = Resource> {
        standard_resource::resources(self.count, self.ids)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.file
    }

    /// The id and the grains of the last resource.
    pub(crate) fn last(&self) -> (String, Value) {
        let last = self.resources().last().expect("it is not empty");
        (last.id.clone(), grains(&last))
    }

    pub(crate) fn settings(&self) -> Value {
        json!({"resource_sources": {"vm": self.source}})
    }

    /// Starts `N` new masters and a minion of the first, and times it until every master has the
    /// whole inventory.
    pub(crate) fn register<const N: usize>(&self) -> Registered<N> {
        let fleet = Fleet::new();
        let masters = match N {
            1 => std::array::from_fn(|_| fleet.master("m1", json!({}))),
            _ => fleet.cluster(json!({})),
        };
        let mut minion = fleet.prepare_minion("edge", &[&masters[0]], self.settings());
        let subscribers = masters.each_ref().map(watch_registrations);
        let heaps = masters.each_ref().map(|master| PeakSampler::watch(master.pid(), "RssAnon"));
        let began = Instant::now();
        minion.spawn();
        subscribers.iter().for_each(|master| assert_eq!(master.next_event()["count"], self.count));
        let seconds = began.elapsed().as_secs_f64();
        masters.iter().for_each(|master| self.check(master));
        let master_heap = heaps.into_iter().map(PeakSampler::bytes).fold(0.0, f64::max);
        let minion_rss = memory(&minion, "VmHWM");
        Registered { seconds, minion_rss, master_heap, minion, masters, fleet }
    }

    /// Checks the count, and every grain of one resource.
    pub(crate) fn check(&self, master: &Master) {
        assert_eq!(master.answer(&["resource.count"]), json!({"vm": self.count}));
        let first = self.resources().next().expect("it is not empty");
        assert_eq!(master.answer(&["resource.show_grains", "vm", &first.id]), grains(&first));
    }
}

impl Registered<1> {
    /// The sum of the minion's and the master's peak RSS.
    pub(crate) fn total_rss(&self) -> f64 {
        self.minion_rss + memory(&self.masters[0], "VmHWM")
    }

    pub(crate) fn disk(&self) -> f64 {
        files(&self.masters[0].data_dir()).iter().map(|(_, bytes)| *bytes as f64).sum()
    }
}

fn grains(resource: &Resource) -> Value {
    let mut grains: Value = resource.to_string().parse().expect("it is JSON");
    grains["resource_id"] = grains.as_object_mut().and_then(|map| map.remove("id")).into();
    grains
}

/// Subscribes to the events that a master logs once an inventory is stored and can be targeted.
pub(crate) fn watch_registrations(master: &Master) -> Subscriber {
    Subscriber::new(master, "brine/resource/*/registered")
}
