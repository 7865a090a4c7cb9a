//! The operations that run while faults are injected. Every step is a real command.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use brine_harness::{Daemon, Outcome, Repository, program, wait_for, wait_until};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::history::{History, Observation, Stamps};
use crate::testbed::{EVENT_TAG, Testbed, pillar_files};

/// The maximum pause between two steps of one kind, in milliseconds.
const MAX_PAUSE_MS: u64 = 400;

/// Added to the pause after a batch or a run, which goes on in the background.
const RUN_PAUSE: Duration = Duration::from_millis(400);

/// Runs client commands with a daemon's settings, whether or not the daemon is up.
pub(crate) struct Client {
    pub(crate) id: String,
    dir: PathBuf,
}

pub(crate) struct Workload {
    pub(crate) history: History,
    pub(crate) masters: Vec<Client>,
    pub(crate) minions: Vec<Client>,
    addresses: Vec<String>,
    repository: Repository,
    dir: PathBuf,
    /// The source of unique numbers for events, jobs, versions and guests.
    counter: AtomicU64,
    /// The guests whose keys were accepted, and whether a deletion has been attempted.
    guests: Mutex<Vec<(String, bool)>>,
}

impl Client {
    fn of(daemon: &Daemon) -> Self {
        Self { id: daemon.id().into(), dir: daemon.dir().into() }
    }

    pub(crate) fn run(&self, name: &str, arguments: &[&str]) -> Outcome {
        let mut command = Command::new("timeout");
        command.args(["--signal=KILL", "30"]).arg(program(name)).arg("-c").arg(&self.dir);
        Outcome::of(command.arg("--out=json").args(arguments).stdin(Stdio::null()))
    }

    /// Returns `None` if the command failed.
    pub(crate) fn answer(&self, name: &str, arguments: &[&str]) -> Option<Value> {
        Some(self.run(name, arguments)).filter(|it| it.code == 0).map(|it| it.json())
    }

    pub(crate) fn stamps(&self) -> Option<Stamps> {
        serde_json::from_value(self.answer("brine-run", &["resource.count", "by=stamp"])?).ok()
    }
}

impl Workload {
    pub(crate) fn new(testbed: &mut Testbed) -> Self {
        let workload = Self {
            history: History::new(),
            masters: testbed.masters.iter().map(|master| Client::of(master)).collect(),
            minions: testbed.minions.iter().map(|minion| Client::of(minion)).collect(),
            addresses: testbed.masters.iter().map(|master| master.address().to_string()).collect(),
            repository: testbed.repository.clone(),
            dir: testbed.fleet.dir().into(),
            counter: AtomicU64::new(1),
            guests: Mutex::default(),
        };
        for minion in &workload.minions {
            let version = workload.write_inventory(minion, 0);
            wait_until("the first inventory", || {
                workload.register(minion, version, &workload.masters[0])
            });
        }
        // Accepting needs a quorum, which faults can deny for most of a short campaign.
        let guests =
            (0..3).map(|master| (wait_for("a guest", || workload.admit_guest(master)), false));
        *workload.guests.lock().expect("no step has run") = guests.collect();
        workload
    }

    /// Repeats each kind of step on its own thread until `faults` returns.
    pub(crate) fn run_during(&self, mut rng: Rng, faults: impl FnOnce()) {
        let (senders, is_over) =
            (self.minions.chunks(self.minions.len().div_ceil(3)), AtomicBool::new(false));
        type Step<'a> = Box<dyn Fn(&mut Rng) + Send + 'a>;
        let mut steps: Vec<Step<'_>> = vec![
            Box::new(|rng| {
                self.run_job(self.master(rng), &self.some_minions(rng), self.next_number())
            }),
            Box::new(|rng| {
                let (master, targets) = (self.master(rng), self.some_minions(rng));
                match rng.bool() {
                    true => self.start_batch(master, &targets),
                    false => self.start_run(master, "steps", &targets, self.next_number()),
                }
                std::thread::sleep(RUN_PAUSE);
            }),
            Box::new(|rng| self.change_inventory(rng)),
            Box::new(|rng| self.count(self.master(rng))),
            Box::new(|rng| self.commit_pillar(self.master(rng), 0, rng.bool())),
            Box::new(|rng| self.read_pillar(pick(&self.minions, rng))),
            Box::new(|rng| self.change_keys(rng)),
            Box::new(|rng| self.try_sign_on_as_any_guest(rng)),
        ];
        // Only one thread sends a given minion's events, so their order is known.
        for group in senders {
            steps.push(Box::new(move |rng| self.send_event(pick(group, rng), self.next_number())));
        }
        std::thread::scope(|scope| {
            for step in steps {
                let (mut rng, is_over) = (rng.fork(), &is_over);
                scope.spawn(move || {
                    while !is_over.load(Relaxed) {
                        step(&mut rng);
                        std::thread::sleep(Duration::from_millis(rng.u64(..MAX_PAUSE_MS)));
                    }
                });
            }
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(faults));
            is_over.store(true, Relaxed);
            outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        });
    }

    pub(crate) fn next_number(&self) -> u64 {
        self.counter.fetch_add(1, Relaxed)
    }

    pub(crate) fn send_event(&self, minion: &Client, number: u64) {
        self.history.time(|| {
            let output =
                minion.run("brine-call", &["event.send", EVENT_TAG, &format!("n={number}")]);
            let promised = output.code == 0 || output.stderr.contains("it is queued");
            Some(Observation::Sent { minion: minion.id.clone(), number, promised })
        });
    }

    pub(crate) fn run_job(&self, master: &Client, targets: &str, number: u64) {
        let token = format!("job{number}");
        let command = format!("echo {token} | tee -a $RUNS");
        self.history.time(|| {
            let flags = ["--static", "--show-jid", "-t2", "-L", targets, "cmd.run", &command];
            let output = master.run("brine", &flags);
            let mut words = output.stderr.split_whitespace();
            let jid = words.find(|word| word.len() == 20 && word.parse::<u128>().is_ok());
            let returns = output.stdout.parse::<Value>().unwrap_or_default();
            let ids_where = |predicate: &dyn Fn(&str) -> bool| {
                let all = returns.as_object().into_iter().flatten();
                all.filter(|(_, it)| it.as_str().is_some_and(predicate))
                    .map(|(id, _)| id.clone())
                    .collect()
            };
            let returned = ids_where(&|text| text == token);
            let never =
                ids_where(&|text| text.contains("Not connected") || text.contains("xpired"));
            Some(Observation::Job { token, jid: jid.map(str::to_owned), returned, never })
        });
    }

    /// Writes a new inventory version and returns its number. The first `strays` records get the
    /// next version's stamp.
    pub(crate) fn write_inventory(&self, Client { id, .. }: &Client, strays: u64) -> u64 {
        let version = self.next_number();
        let count = 200 + version % 200;
        let records = (0..count).map(|n| {
            let stamp = format!("{id}/{}", version + u64::from(n < strays));
            format!("{}\n", json!({"id": format!("{id}-{n}"), "stamp": stamp}))
        });
        self.history.record(Observation::Written { minion: id.clone(), edition: version, count });
        write_atomically(&self.dir.join(format!("{id}.jsonl")), &String::from_iter(records));
        version
    }

    pub(crate) fn register(
        &self,
        Client { id, .. }: &Client,
        version: u64,
        master: &Client,
    ) -> bool {
        self.history.time(|| {
            master.answer("brine-run", &["resource.refresh", &format!("minion={id}")])?;
            Some(Observation::Registered {
                minion: id.clone(),
                edition: version,
                master: master.id.clone(),
            })
        })
    }

    pub(crate) fn count(&self, master: &Client) {
        self.history.time(|| {
            Some(Observation::Counted { master: master.id.clone(), stamps: master.stamps()? })
        });
    }

    pub(crate) fn commit_pillar(&self, master: &Client, skew: u64, is_forced: bool) {
        let version = self.next_number();
        let files = pillar_files(version, skew);
        self.history.record(Observation::Committed { edition: version });
        match is_forced {
            true => self.repository.rewrite(&files),
            false => self.repository.commit(&files),
        };
        master.run("brine-run", &["git_pillar.update"]);
    }

    pub(crate) fn read_pillar(&self, minion: &Client) {
        self.history.time(|| {
            let pillar =
                minion.answer("brine-call", &["pillar.items"]).map(|mut it| it["local"].take());
            Some(Observation::Pillar { minion: minion.id.clone(), pillar })
        });
    }

    /// A guest is a minion key with no daemon. Each is accepted at most once.
    pub(crate) fn admit_guest(&self, master: usize) -> Option<String> {
        let guest = format!("guest{}", self.next_number());
        self.try_sign_on(&guest, master);
        let is_accepted = self.history.time(|| {
            let output = self.masters[master].run("brine-key", &["-y", "-a", &guest]);
            (output.code == 0).then(|| Observation::Accepted { guest: guest.clone() })
        });
        is_accepted.then_some(guest).inspect(|guest| self.try_sign_on(guest, master))
    }

    pub(crate) fn delete_guest(&self, guest: &str, master: &Client) {
        self.history.time(|| {
            let output = master.run("brine-key", &["-y", "-d", guest]);
            // The warning names the masters that the deletion did not reach.
            let ids = self.masters.iter().map(|master| master.id.clone());
            let reached =
                ids.filter(|id| output.code == 0 && !output.stderr.contains(id)).collect();
            Some(Observation::Deleted { guest: guest.into(), reached })
        });
    }

    pub(crate) fn try_sign_on(&self, guest: &str, master: usize) {
        let root = self.dir.join("guests").join(guest);
        let client = Client { id: guest.into(), dir: root.join(master.to_string()) };
        fs::create_dir_all(&client.dir).expect("the directory is created");
        let settings = json!({"id": guest, "root_dir": root, "master": self.addresses[master]});
        write_atomically(&client.dir.join("minion"), &settings.to_string());
        self.history.time(|| {
            let got_in = client.answer("brine-call", &["--timeout=1", "cp.list_master"]).is_some();
            Some(Observation::Knocked {
                guest: guest.into(),
                master: self.masters[master].id.clone(),
                got_in,
            })
        });
    }

    fn change_inventory(&self, rng: &mut Rng) {
        let minion = pick(&self.minions, rng);
        self.register(minion, self.write_inventory(minion, 0), self.master(rng));
    }

    /// Keeps up to three guests accepted at a time.
    fn change_keys(&self, rng: &mut Rng) {
        let guests = || self.guests.lock().expect("no step panics with it");
        let accepted = Vec::from_iter(guests().iter().filter(|it| !it.1).map(|it| it.0.clone()));
        if accepted.len() < 3 {
            let admitted = self.admit_guest(rng.usize(..3));
            return guests().extend(admitted.map(|guest| (guest, false)));
        }
        let guest = pick(&accepted, rng);
        guests().iter_mut().filter(|it| it.0 == *guest).for_each(|it| it.1 = true);
        self.delete_guest(guest, self.master(rng));
        (0..3).for_each(|master| self.try_sign_on(guest, master));
    }

    fn try_sign_on_as_any_guest(&self, rng: &mut Rng) {
        let guests = self.guests.lock().expect("no step panics with it").clone();
        if let Some((guest, _)) = rng.choice(&guests[guests.len().saturating_sub(8)..]) {
            self.try_sign_on(guest, rng.usize(..3));
        }
    }

    fn master(&self, rng: &mut Rng) -> &Client {
        pick(&self.masters, rng)
    }

    fn some_minions(&self, rng: &mut Rng) -> String {
        rng.choose_multiple(self.minions.iter().map(|minion| minion.id.as_str()), 3).join(",")
    }
}

fn pick<'a, T>(all: &'a [T], rng: &mut Rng) -> &'a T {
    &all[rng.usize(..all.len())]
}

fn write_atomically(path: &Path, text: &str) {
    let temp = path.with_extension(fastrand::u64(..).to_string());
    fs::write(&temp, text).and_then(|()| fs::rename(temp, path)).expect("the file is written");
}
