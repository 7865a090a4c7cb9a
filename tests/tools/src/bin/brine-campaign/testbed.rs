//! Three masters and their minions, each with its own disk, and a relay on every link.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use brine_harness::{Daemon, Fleet, Master, Mesh, Minion, Outcome, Relay, Repository, wait_until};
use nix::sys::statvfs::statvfs;
use serde_json::json;

use crate::history::{History, HistoryEntry, Observation};

pub(crate) const EVENT_TAG: &str = "campaign/event";

const REACTION: &str = "note:
  local.cmd.run:
    - tgt: {{ data.id }}
    - arg: ['echo event{{ data.data.n }} >> $RUNS']
";

/// Each step appends `TOKEN-STEP` to its targets' runs files. They take long enough to meet faults.
const STEPS: &str = "
{% set command = 'sleep 0.2; echo ' ~ pillar.token %}
first:
  salt.function:
    - name: cmd.run
    - expect_minions: True
    - tgt: {{ pillar.targets }}
    - tgt_type: list
    - arg: ['{{ command }}-first >> $RUNS']
second:
  salt.function:
    - name: cmd.run
    - expect_minions: True
    - tgt: {{ pillar.targets }}
    - tgt_type: list
    - batch: 2
    - arg: ['{{ command }}-second >> $RUNS']
third:
  salt.state:
    - tgt: {{ pillar.targets }}
    - tgt_type: list
    - sls: [note]
    - queue: True
    - pillar: {command: '{{ command }}-third >> $RUNS'}
    - require: [{salt: second}]
";

const NOTE: &str = "note: {cmd.run: [{name: '{{ pillar.command }}'}]}";

const ENDLESS: &str = "never: {salt.wait_for_event: [{id_list: [nobody]}, {timeout: 3600}]}";

pub(crate) const PILLAR_KEYS: [&str; 4] = ["a", "b", "c", "d"];

const DISK_SIZE: &str = "2g";

pub(crate) struct Testbed {
    pub(crate) minions: Vec<Minion>,
    pub(crate) masters: [Master; 3],
    pub(crate) mesh: Mesh,
    /// The links from the minions to their masters.
    pub(crate) links: Vec<(String, Relay)>,
    pub(crate) repository: Repository,
    pub(crate) fleet: Fleet,
}

impl Testbed {
    /// In a soak the masters have low retention limits, so that their disk usage plateaus early.
    pub(crate) fn new(minions: u16, is_soak: bool) -> Self {
        let fleet = Fleet::new();
        let repository = Repository::new(&fleet, "pillar");
        repository.commit(&pillar_files(0, 0));
        let mut masters = fleet.prepare_cluster::<3>(json!({
            "auto_accept": false, "pillar_roots": {}, "file_roots": {"base": [repository.path(), write_states(&fleet)]},
            "ext_pillar": [{"git": [format!("main {}", repository.url())]}], "git_pillar_base": "main",
            "reactor": [{EVENT_TAG: [fleet.write("react.sls", REACTION)]}],
            "event_log_max_bytes": is_soak.then_some(4 << 20), "keep_jobs_seconds": is_soak.then_some(45),
        }));
        masters.iter().for_each(|master| Disk::of(master).mount());
        let mesh = Mesh::start(&fleet, &mut masters);
        let mut testbed =
            Self { minions: Vec::new(), masters, mesh, links: Vec::new(), repository, fleet };
        (0..minions.into()).for_each(|number| testbed.add_minion(number));
        testbed
    }

    /// Minions cycle through three setups: connected to all masters, to a single master, or with
    /// failover.
    fn add_minion(&mut self, number: usize) {
        let (id, mut addresses) = (format!("web{number}"), Vec::new());
        for step in 0..if number % 3 == 1 { 1 } else { 3 } {
            let master = &self.masters[(number / 3 + step) % 3];
            let relay = Relay::new(self.fleet.free_address(), master.address());
            addresses.push(relay.address());
            self.links.push((format!("{id} to {}", master.id()), relay));
        }
        let settings = json!({
            "master": addresses, "master_type": (number % 3 == 2).then_some("failover"),
            "heartbeat_interval": 1, "pillar_mask_output": false, "resource_register_chunk_size": 64,
            "resource_sources": {"vm": {"file": self.fleet.write(&format!("{id}.jsonl"), "[]")}},
        });
        let mut minion = self.fleet.prepare_minion(&id, &[], settings);
        let runs = runs_file(&minion);
        minion.set_env("RUNS", &runs.to_string_lossy());
        Disk::of(&minion).mount();
        minion.start();
        wait_until("its key", || self.masters[0].key(&["-y", "-a", &id]).code == 0);
        self.minions.push(minion);
    }

    /// The masters, then the minions.
    pub(crate) fn daemons(&mut self) -> impl Iterator<Item = &mut Daemon> {
        let minions = self.minions.iter_mut().map(|minion| &mut **minion);
        self.masters.iter_mut().map(|master| &mut **master).chain(minions)
    }

    /// Records and restarts each daemon that has exited unexpectedly.
    pub(crate) fn restart_dead(&mut self, history: &History) {
        for daemon in self.daemons() {
            if daemon.has_died() {
                history.record(Observation::Died { service: daemon.id().into() });
                daemon.restart();
            }
        }
    }

    pub(crate) fn save_logs(&mut self, dir: &Path, history: &[HistoryEntry]) -> io::Result<()> {
        fs::create_dir_all(dir)?;
        let lines = history.iter().map(|entry| format!("{}\n", json!(entry)));
        fs::write(dir.join("history.jsonl"), String::from_iter(lines))?;
        let mut daemons = self.daemons();
        daemons.try_for_each(|it| {
            fs::copy(it.log_path(), dir.join(format!("{}.log", it.id()))).map(drop)
        })
    }
}

/// Writes the runs' files, and returns their directory.
fn write_states(fleet: &Fleet) -> PathBuf {
    let dir = fleet.dir().join("states");
    fs::create_dir(&dir).expect("the directory is created");
    for (name, text) in [("steps", STEPS), ("note", NOTE), ("endless", ENDLESS)] {
        fleet.write(&format!("states/{name}.sls"), text);
    }
    dir
}

/// The file to which each of a minion's jobs and reactions appends a line. It is outside the
/// minion's [`Disk`].
pub(crate) fn runs_file(minion: &Minion) -> PathBuf {
    minion.dir().join("runs")
}

/// The tmpfs that holds a daemon's data directory.
pub(crate) struct Disk(PathBuf);

impl Disk {
    pub(crate) fn of(daemon: &Daemon) -> Self {
        Self(daemon.data_dir())
    }

    pub(crate) fn used(&self) -> u64 {
        let found = statvfs(&self.0).expect("it is mounted");
        (found.blocks() - found.blocks_free()) * found.fragment_size()
    }

    /// Shrinks the file system to about its current usage, and fills the rest with a file.
    pub(crate) fn fill(&self) {
        wait_until("the disk to shrink", || {
            self.resize(&(self.used() + (1 << 20)).to_string()).code == 0
        });
        if let Ok(mut ballast) = File::create(self.0.join("ballast")) {
            io::copy(&mut io::repeat(0), &mut ballast).expect_err("the disk fills up");
        }
    }

    pub(crate) fn free_space(&self) {
        let _ = fs::remove_file(self.0.join("ballast"));
        self.resize(DISK_SIZE).ok();
    }

    fn mount(&self) {
        fs::create_dir_all(&self.0).expect("the directory is created");
        let options = format!("mode=700,size={DISK_SIZE}");
        Outcome::of(
            Command::new("mount").args(["-t", "tmpfs", "-o", &options, "tmpfs"]).arg(&self.0),
        )
        .ok();
    }

    fn resize(&self, size: &str) -> Outcome {
        let options = ["--options-mode=ignore", "-o", &format!("remount,size={size}")];
        Outcome::of(Command::new("mount").args(options).arg(&self.0))
    }
}

/// Puts each key in its own file, with the version as its value. The last key's value is off by
/// `skew`.
pub(crate) fn pillar_files(version: u64, skew: u64) -> Vec<(String, String)> {
    let value = |key| version + if key == "d" { skew } else { 0 };
    let files = PILLAR_KEYS.map(|key| (format!("{key}.sls"), format!("{key}: {}", value(key))));
    let top = ("top.sls".into(), json!({"base": {"*": PILLAR_KEYS}}).to_string());
    files.into_iter().chain([top]).collect()
}
