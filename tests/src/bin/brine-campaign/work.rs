//! What operators and minions do while things break. Every step is a real command.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use brine_tests::harness::{Outcome, Repository, Service, program, wait_until};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::history::{Fact, History, Stamps};
use crate::stage::Stage;

pub(crate) const EVENT_TAG: &str = "campaign/event";

pub(crate) const REACTION: &str = "note:
  local.cmd.run:
    - tgt: {{ data.id }}
    - arg: ['echo event{{ data.data.n }} >> $RUNS']
";

pub(crate) const PILLAR_KEYS: [&str; 4] = ["a", "b", "c", "d"];

/// The most milliseconds between two steps of one kind.
const REST: u64 = 400;

/// Runs a service's clients, whatever is being done to the service.
pub(crate) struct Desk {
    pub(crate) id: String,
    dir: PathBuf,
}

pub(crate) struct Work {
    pub(crate) history: History,
    pub(crate) masters: Vec<Desk>,
    pub(crate) minions: Vec<Desk>,
    addresses: Vec<String>,
    repository: Repository,
    folder: PathBuf,
    /// Numbers every event, job, edition and guest.
    counter: AtomicU64,
    /// Those whose keys have been accepted, and whether deleting them has been tried.
    guests: Mutex<Vec<(String, bool)>>,
}

impl Desk {
    fn of(service: &Service) -> Self {
        Self { id: service.id().into(), dir: service.dir().into() }
    }

    pub(crate) fn run(&self, client: &str, arguments: &[&str]) -> Outcome {
        let mut command = Command::new("timeout");
        command.args(["--signal=KILL", "30"]).arg(program(client)).arg("-c").arg(&self.dir);
        Outcome::of(command.arg("--out=json").args(arguments).stdin(Stdio::null()))
    }

    /// `None` if it has failed.
    pub(crate) fn answer(&self, client: &str, arguments: &[&str]) -> Option<Value> {
        Some(self.run(client, arguments)).filter(|it| it.code == 0).map(|it| it.json())
    }

    pub(crate) fn stamps(&self) -> Option<Stamps> {
        serde_json::from_value(self.answer("brine-run", &["resource.count", "by=stamp"])?).ok()
    }
}

impl Work {
    pub(crate) fn new(stage: &mut Stage) -> Self {
        let work = Self {
            history: History::new(),
            masters: stage.masters.iter().map(|master| Desk::of(master)).collect(),
            minions: stage.minions.iter().map(|minion| Desk::of(minion)).collect(),
            addresses: stage.masters.iter().map(|master| master.address().to_string()).collect(),
            repository: stage.repository.clone(),
            folder: stage.fleet.dir().into(),
            counter: AtomicU64::new(1),
            guests: Mutex::default(),
        };
        for minion in &work.minions {
            let edition = work.write_inventory(minion, 0);
            wait_until("the first inventory", || work.register(minion, edition, &work.masters[0]));
        }
        work
    }

    /// Each kind of step is repeated on a thread of its own until `faults` returns.
    pub(crate) fn during(&self, mut random: Rng, faults: impl FnOnce()) {
        let (senders, is_over) =
            (self.minions.chunks(self.minions.len().div_ceil(3)), AtomicBool::new(false));
        type Step<'a> = Box<dyn Fn(&mut Rng) + Send + 'a>;
        let mut steps: Vec<Step<'_>> = vec![
            Box::new(|random| {
                self.run_job(self.master(random), &self.some_minions(random), self.next())
            }),
            Box::new(|random| self.change_inventory(random)),
            Box::new(|random| self.count(self.master(random))),
            Box::new(|random| self.commit_pillar(self.master(random), 0, random.bool())),
            Box::new(|random| self.read_pillar(pick(&self.minions, random))),
            Box::new(|random| self.change_keys(random)),
            Box::new(|random| self.knock_as_any_guest(random)),
        ];
        // One thread speaks for a minion, so the order of its events is known.
        for own in senders {
            steps.push(Box::new(move |random| self.send(pick(own, random), self.next())));
        }
        std::thread::scope(|scope| {
            for step in steps {
                let (mut random, is_over) = (random.fork(), &is_over);
                scope.spawn(move || {
                    while !is_over.load(Relaxed) {
                        step(&mut random);
                        std::thread::sleep(Duration::from_millis(random.u64(..REST)));
                    }
                });
            }
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(faults));
            is_over.store(true, Relaxed);
            outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        });
    }

    pub(crate) fn next(&self) -> u64 {
        self.counter.fetch_add(1, Relaxed)
    }

    pub(crate) fn send(&self, minion: &Desk, number: u64) {
        self.history.time(|| {
            let said = minion.run("brine-call", &["event.send", EVENT_TAG, &format!("n={number}")]);
            let promised = said.code == 0 || said.stderr.contains("it is queued");
            Some(Fact::Sent { minion: minion.id.clone(), number, promised })
        });
    }

    pub(crate) fn run_job(&self, master: &Desk, targets: &str, number: u64) {
        let token = format!("job{number}");
        let command = format!("echo {token} | tee -a $RUNS");
        self.history.time(|| {
            let flags = ["--static", "--show-jid", "-t2", "-L", targets, "cmd.run", &command];
            let said = master.run("brine", &flags);
            let mut words = said.stderr.split_whitespace();
            let jid = words.find(|word| word.len() == 20 && word.parse::<u128>().is_ok());
            let returns = said.stdout.parse::<Value>().unwrap_or_default();
            let those = |fits: &dyn Fn(&str) -> bool| {
                let all = returns.as_object().into_iter().flatten();
                all.filter(|(_, it)| it.as_str().is_some_and(fits))
                    .map(|(id, _)| id.clone())
                    .collect()
            };
            let returned = those(&|text| text == token);
            let never = those(&|text| text.contains("Not connected") || text.contains("xpired"));
            Some(Fact::Job { token, jid: jid.map(str::to_owned), returned, never })
        });
    }

    /// Every record has the edition's stamp, but for `strays` that have that of the next.
    pub(crate) fn write_inventory(&self, Desk { id, .. }: &Desk, strays: u64) -> u64 {
        let edition = self.next();
        let count = 200 + edition % 200;
        let records = (0..count).map(|n| {
            let stamp = format!("{id}/{}", edition + u64::from(n < strays));
            format!("{}\n", json!({"id": format!("{id}-{n}"), "stamp": stamp}))
        });
        self.history.note(Fact::Written { minion: id.clone(), edition, count });
        replace(&self.folder.join(format!("{id}.jsonl")), &String::from_iter(records));
        edition
    }

    pub(crate) fn register(&self, Desk { id, .. }: &Desk, edition: u64, master: &Desk) -> bool {
        self.history.time(|| {
            master.answer("brine-run", &["resource.refresh", &format!("minion={id}")])?;
            Some(Fact::Registered { minion: id.clone(), edition, master: master.id.clone() })
        })
    }

    pub(crate) fn count(&self, master: &Desk) {
        self.history
            .time(|| Some(Fact::Counted { master: master.id.clone(), stamps: master.stamps()? }));
    }

    pub(crate) fn commit_pillar(&self, master: &Desk, skew: u64, is_forced: bool) {
        let edition = self.next();
        let files = pillar_files(edition, skew);
        self.history.note(Fact::Committed { edition });
        match is_forced {
            true => self.repository.rewrite(&files),
            false => self.repository.commit(&files),
        };
        master.run("brine-run", &["git_pillar.update"]);
    }

    pub(crate) fn read_pillar(&self, minion: &Desk) {
        self.history.time(|| {
            let pillar =
                minion.answer("brine-call", &["pillar.items"]).map(|mut it| it["local"].take());
            Some(Fact::Pillar { minion: minion.id.clone(), pillar })
        });
    }

    /// A guest is a key with no service. Each is accepted once at most, and never again after that.
    pub(crate) fn admit_guest(&self, master: usize) -> Option<String> {
        let guest = format!("guest{}", self.next());
        self.knock(&guest, master);
        let is_accepted = self.history.time(|| {
            let said = self.masters[master].run("brine-key", &["-y", "-a", &guest]);
            (said.code == 0).then(|| Fact::Accepted { guest: guest.clone() })
        });
        is_accepted.then_some(guest).inspect(|guest| self.knock(guest, master))
    }

    pub(crate) fn delete_guest(&self, guest: &str, master: &Desk) {
        self.history.time(|| {
            let said = master.run("brine-key", &["-y", "-d", guest]);
            // The warning names the masters that it has not reached.
            let ids = self.masters.iter().map(|master| master.id.clone());
            let reached = ids.filter(|id| said.code == 0 && !said.stderr.contains(id)).collect();
            Some(Fact::Deleted { guest: guest.into(), reached })
        });
    }

    pub(crate) fn knock(&self, guest: &str, master: usize) {
        let root = self.folder.join("guests").join(guest);
        let desk = Desk { id: guest.into(), dir: root.join(master.to_string()) };
        fs::create_dir_all(&desk.dir).expect("the folder is made");
        let settings = json!({"id": guest, "root_dir": root, "master": self.addresses[master]});
        replace(&desk.dir.join("minion"), &settings.to_string());
        self.history.time(|| {
            let got_in = desk.answer("brine-call", &["--timeout=1", "cp.list_master"]).is_some();
            Some(Fact::Knocked {
                guest: guest.into(),
                master: self.masters[master].id.clone(),
                got_in,
            })
        });
    }

    fn change_inventory(&self, random: &mut Rng) {
        let minion = pick(&self.minions, random);
        self.register(minion, self.write_inventory(minion, 0), self.master(random));
    }

    /// Up to three guests are in at a time.
    fn change_keys(&self, random: &mut Rng) {
        let guests = || self.guests.lock().expect("no step panics with it");
        let living = Vec::from_iter(guests().iter().filter(|it| !it.1).map(|it| it.0.clone()));
        if living.len() < 3 {
            let admitted = self.admit_guest(random.usize(..3));
            return guests().extend(admitted.map(|guest| (guest, false)));
        }
        let guest = pick(&living, random);
        guests().iter_mut().filter(|it| it.0 == *guest).for_each(|it| it.1 = true);
        self.delete_guest(guest, self.master(random));
        (0..3).for_each(|master| self.knock(guest, master));
    }

    fn knock_as_any_guest(&self, random: &mut Rng) {
        let guests = self.guests.lock().expect("no step panics with it").clone();
        if let Some((guest, _)) = random.choice(&guests[guests.len().saturating_sub(8)..]) {
            self.knock(guest, random.usize(..3));
        }
    }

    fn master(&self, random: &mut Rng) -> &Desk {
        pick(&self.masters, random)
    }

    fn some_minions(&self, random: &mut Rng) -> String {
        random.choose_multiple(self.minions.iter().map(|minion| minion.id.as_str()), 3).join(",")
    }
}

/// Each key is in a file of its own, and has the edition. The last has `skew` more.
pub(crate) fn pillar_files(edition: u64, skew: u64) -> Vec<(String, String)> {
    let value = |key| edition + if key == "d" { skew } else { 0 };
    let files = PILLAR_KEYS.map(|key| (format!("{key}.sls"), format!("{key}: {}", value(key))));
    let top = ("top.sls".into(), json!({"base": {"*": PILLAR_KEYS}}).to_string());
    files.into_iter().chain([top]).collect()
}

fn pick<'a, T>(all: &'a [T], random: &mut Rng) -> &'a T {
    &all[random.usize(..all.len())]
}

fn replace(path: &Path, text: &str) {
    let draft = path.with_extension(fastrand::u64(..).to_string());
    fs::write(&draft, text).and_then(|()| fs::rename(draft, path)).expect("the file is written");
}
