//! A small fleet with a file of every format. Each archive in `tests/fixtures` holds the keys and
//! data that `Fixture::populate` produced with one release.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use brine_runtime::storage::Format;

use super::*;
use crate::ssh::Sshd;

const HOST: Ipv4Addr = Ipv4Addr::new(127, 0, 45, 6);
const CENTURY: u64 = 100 * 365 * 86_400;

/// Stored files contain paths and addresses, so these are the same in every run.
pub(super) struct Fixture {
    pub(super) web: Minion,
    pub(super) db: Minion,
    pub(super) masters: [Master; 2],
    pub(super) fleet: Fleet,
    /// Excludes other tests in this process, and other test processes.
    _lock: (TcpListener, MutexGuard<'static, ()>),
}

impl Fixture {
    pub(super) fn new() -> Self {
        static LOCK: Mutex<()> = Mutex::new(());
        let guard = LOCK.lock().unwrap_or_else(PoisonError::into_inner);
        let port = wait_for("another process to release the fixture", || {
            TcpListener::bind((HOST, 24_000)).ok()
        });
        let fleet = Fleet::fixed("brine-fixture", HOST);
        let rule = "a:\n  local.test.echo:\n    - tgt: web\n    - arg: [reacted]\n";
        let masters = fleet.prepare_cluster(json!({
            "cluster_secret": "s".repeat(32), "auto_accept": false,
            "event_log_max_age": CENTURY, "keep_jobs_seconds": 0,
            "reactor": [{"app/cause": [fleet.write("rule.sls", rule)]}],
            "ext_pillar": [{"git": [format!("main file://{}/pillar", fleet.dir().display())]}],
            "git_pillar_base": "main", "pillar_roots": {},
        }));
        let mut web = fleet.prepare_minion("web", &[&masters[0]], vms(&fleet, 5000));
        web.configure(json!({
            "event_outbox_max_age": CENTURY, "return_queue_max_age": CENTURY,
            "schedule": {"tick": {"function": "test.ping", "cron": "* * * * * *"}},
        }));
        let roster = json!({"ssh": {"roster": fleet.dir().join("roster")}});
        let settings = json!({"master_type": "failover", "resource_sources": roster});
        let db = fleet.prepare_minion("db", &masters.each_ref(), settings);
        Self { web, db, masters, fleet, _lock: (port, guard) }
    }

    pub(super) fn unpack(archive: &Path) -> Self {
        let fixture = Self::new();
        Outcome::of(fixture.tar().args(["--no-same-owner", "-xzf"]).arg(archive)).ok();
        // With their stamp files the masters would treat the data as a restored backup.
        for stamp in fixture.masters.iter().map(|master| master.data_dir().join("stamp")) {
            if stamp.exists() {
                fs::rename(&stamp, stamp.with_extension("archived")).unwrap();
            }
        }
        fixture
    }

    pub(super) fn tar(&self) -> Command {
        let mut tar = Command::new("tar");
        tar.current_dir(self.fleet.dir());
        tar
    }

    /// Creates a file of every format, including an event and a return that no master has yet.
    pub(super) fn populate(&mut self) -> Option<()> {
        let sshd = Sshd::start(&self.fleet)?;
        self.fleet.write("roster", json!({"far": sshd.entry(json!({}))}).to_string());
        let repository = Repository::new(&self.fleet, "pillar");
        repository.commit(&[("top.sls", "base: {'*': [a]}"), ("a.sls", "colour: teal")]);
        self.start_masters();
        let Self { web, db, masters: [m1, m2], fleet, .. } = self;
        for minion in [&mut *web, &mut *db] {
            minion.start();
            wait_until("its key", || m1.key(&["-y", "-a", minion.id()]).code == 0);
        }
        m2.wait_for_count(json!({"ssh": 1, "vm": 5000}));
        wait_until("the host's grains", || {
            m2.preview(&["-C", "T@ssh and G@kernel:Linux"]) == ["far"]
        });
        m1.answer(&["cluster.rotate_key"]);
        m1.answer(&["token.create", "ci", "perms=[test.ping]", "ttl=3650d"]);
        m1.answer(&["plan.set", "app", "units=3", "tgt=*"]);
        m1.job(&["web", "mine.send", "word", "mine_function=test.echo", "text=gold"]);
        m1.job(&["-L", "web,db", "saltutil.refresh_pillar"]);
        web.answer(&["--timeout=60", "event.send", "app/cause", "n=1", "event_id=once"]);
        // Idempotency keys are written to their own file when the outbox starts a new segment.
        for _ in 0..12 {
            web.answer(&[
                "--timeout=60",
                "event.send",
                "bulk",
                &format!("x={}", "x".repeat(100_000)),
            ]);
        }
        wait_until("the reaction", || !returns_of(m2, "reacted").is_empty());

        let mark = fleet.write("waits", "").display().to_string();
        let late = format!("echo > {mark}; while [ -e {mark} ]; do sleep 0.05; done; echo late");
        m1.brine(&["--async", "web", "cmd.run", &late]).ok();
        wait_until("the job to begin", || fs::read(&mark).unwrap() == b"\n");
        assert_eq!([m1.stop(), m2.stop()], [Some(0); 2]);
        fs::remove_file(mark).unwrap();
        web.call(&["event.send", "app/queued", "n=2"]).fails(1, "it is queued");
        assert_eq!([web.stop(), db.stop()], [Some(0); 2]);
        fs::remove_dir_all(repository.path()).ok()
    }

    pub(super) fn start_masters(&mut self) {
        self.masters.iter_mut().for_each(|master| master.start());
        for master in &self.masters {
            master.wait_for_answer(&["cluster.members"], |it| {
                it["ready"] == true && it["planned"] == 2
            });
        }
    }

    /// The repository and the ssh server are gone, so everything checked here comes from stored
    /// data.
    pub(super) fn assert_intact(&mut self) {
        self.start_masters();
        for master in &self.masters {
            assert_eq!(master.answer(&["resource.count"]), json!({"ssh": 1, "vm": 5000}));
            assert_eq!(master.preview(&["-G", "oslo:True"]).len(), 2500);
            assert_eq!(master.preview(&["-I", "colour:teal"]), ["db", "web"]);
            assert_eq!(master.answer(&["plan.show", "app"])["planned"], 3);
            assert_eq!(master.answer(&["pillar.show_pillar", "db"]), json!({"colour": "teal"}));
            assert!(master.answer(&["jobs.list_jobs"]).to_string().contains("gold"));
            assert_eq!(numbers(master, "app/*"), [1]);
        }
        let Self { web, db, masters: [m1, m2], .. } = self;
        assert_eq!(db.answer(&["mine.get", "web", "word"]), json!({"web": "gold"}));
        assert_eq!(web.answer(&["--local", "mine.get", "web", "word"]), json!({"web": "gold"}));
        web.start();
        db.start();
        wait_until("the queued event", || numbers(m2, "app/*") == [1, 2]);
        wait_until("the queued return", || returns_of(m1, "late").len() == 1);
        wait_until("a refresh", || m1.run(&["resource.refresh", "minion=db"]).code == 0);
        assert_eq!(m1.preview(&["-C", "T@ssh and G@kernel:Linux"]), ["far"]);
        for log in [m1.log(), m2.log(), web.log(), db.log()] {
            assert!(
                !["cannot read /", "damaged", "rebuil"].iter().any(|it| log.contains(it)),
                "{log}"
            );
        }
    }

    pub(super) fn stop(&mut self) {
        let Self { web, db, masters: [m1, m2], .. } = self;
        [&mut **web, &mut **db, &mut **m1, &mut **m2].into_iter().for_each(Daemon::kill);
    }

    pub(super) fn owner(&mut self, path: &Path) -> &mut Daemon {
        let Self { web, db, masters: [m1, m2], .. } = self;
        let daemons = [&mut **web, &mut **db, &mut **m1, &mut **m2];
        daemons.into_iter().find(|it| path.starts_with(it.dir())).unwrap()
    }

    /// Each stored file that has a format. A database is repaired first, as it would be when next
    /// opened.
    pub(super) fn files(&self) -> Vec<(PathBuf, Format, u32)> {
        let found =
            Outcome::of(Command::new("find").arg(self.fleet.dir()).args(["-type", "f"])).ok();
        let files = found.stdout.lines().map(PathBuf::from).filter_map(|path| {
            if is_database(&path) {
                redb::Database::open(&path).unwrap();
            }
            Format::of_file(&path).map(|(format, version)| (path, format, version))
        });
        files.collect()
    }
}

pub(super) fn returns_of(master: &Master, text: &str) -> Vec<(String, Value)> {
    Vec::from_iter(
        master.events("salt/job/*/ret/web").into_iter().filter(|it| it.1["return"] == text),
    )
}

pub(super) fn is_database(path: &Path) -> bool {
    path.extension().is_some_and(|it| it == "redb")
}

pub(super) fn archive_of_this_release() -> PathBuf {
    repo_path(&format!("tests/fixtures/{}.tar.gz", brine_runtime::RELEASE))
}
