//! Runs a real Salt on loopback, for comparison with Brine.

use std::fs::{self, File};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use brine_harness::{Fleet, Outcome, spawn_tied, wait_until, write_tree};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, User, getuid};
use serde_json::{Value, json};

use crate::measure::{LineReader, TIMEOUT, timed};
use crate::process_groups::ProcessGroups;

/// The environment variable that names the directory of `salt-master` and Salt's other programs.
pub(crate) const SALT_DIR_VAR: &str = "BRINE_BENCH_SALT";

const MODULES: [(&str, &str); 3] = [
    ("resources/vm/__init__.py", include_str!("salt_modules/vm.py")),
    ("resources/vm/modules/test.py", include_str!("salt_modules/vm_test.py")),
    ("modules/flood.py", include_str!("salt_modules/flood.py")),
];

/// A Salt master and its minions, with default settings except those in this file. Dropping this
/// kills them.
pub(crate) struct Salt {
    /// Where minions connect.
    pub(crate) address: SocketAddr,
    pub(crate) dir: PathBuf,
    /// The master comes first.
    daemons: Vec<(PathBuf, Child)>,
    bus: Option<LineReader>,
}

impl Salt {
    /// Returns `None` if `BRINE_BENCH_SALT` is not set.
    pub(crate) fn version() -> Option<String> {
        std::env::var_os(SALT_DIR_VAR)?;
        Some(Outcome::of(program("salt").arg("--version")).ok().stdout.trim().to_owned())
    }

    /// Waits until every minion answers a job. Returns `None` if `BRINE_BENCH_SALT` is not set.
    pub(crate) fn start(
        fleet: &Fleet,
        settings: Value,
        minions: &[impl AsRef<str>],
    ) -> Option<Self> {
        std::env::var_os(SALT_DIR_VAR)?;
        let mut salt = Self::master(fleet, settings);
        salt.sign_on(minions);
        Some(salt)
    }

    /// Returns a function that runs `salt-ssh`, asserts success, and returns the results by id.
    /// `None` if `BRINE_BENCH_SALT` is not set.
    pub(crate) fn over_ssh(
        fleet: &Fleet,
        settings: Value,
        roster: &Path,
    ) -> Option<impl Fn(&[&str]) -> Value + use<>> {
        std::env::var_os(SALT_DIR_VAR)?;
        let dir = fleet.dir().join("salt-ssh");
        let own = json!({"roster_file": roster, "ssh_log_file": dir.join("log")});
        configure("master", &dir, &[settings, own]);
        Some(move |arguments: &[&str]| answer(command("salt-ssh", &dir).arg("--static"), arguments))
    }

    /// Starts a master, subscribes to its events, and waits until it is idle.
    pub(crate) fn master(fleet: &Fleet, settings: Value) -> Self {
        let mut salt = Self::spawn_master(fleet, settings);
        wait_until("salt-master to listen", || TcpStream::connect(salt.address).is_ok());
        let mut follow = salt.command("salt-run");
        follow.arg("state.event");
        salt.bus = Some(LineReader::spawn(follow));
        wait_until("salt-run to follow the events", || {
            salt.run(&["event.send", "bench/ready"]);
            salt.next_event("bench/ready", Duration::from_secs(1)).is_some()
        });
        salt.processes().wait_until_idle();
        salt
    }

    pub(crate) fn spawn_master(fleet: &Fleet, settings: Value) -> Self {
        let (publishing, address) = (fleet.free_address(), fleet.free_address());
        let dir = fleet.dir().join(format!("s{}", address.port()));
        write_tree(&dir.join("custom"), MODULES);
        let mut salt = Self { address, dir, daemons: Vec::new(), bus: None };
        let defaults = json!({
            "id": "master", "interface": address.ip(), "auto_accept": true,
            "ret_port": address.port(), "publish_port": publishing.port(),
        });
        configure("master", &salt.dir, &[defaults, settings]);
        salt.spawn("salt-master", salt.dir.clone());
        salt
    }

    /// Writes the settings for `salt-call` or `salt-minion` in the directory `name`.
    pub(crate) fn prepare_minion(&self, name: &str, settings: Value) {
        let defaults = json!({
            "id": name, "master": self.address.ip(), "master_port": self.address.port(),
            "module_dirs": [self.dir.join("custom")],
            // By default a minion resends a request that the master is still processing.
            "auth_timeout": 60, "return_retry_timer": 600, "return_retry_timer_max": 600,
        });
        configure("minion", &self.dir.join(name), &[defaults, settings]);
    }

    pub(crate) fn spawn_minion(&mut self, id: &str, settings: Value) {
        self.prepare_minion(id, settings);
        self.spawn("salt-minion", self.dir.join(id));
    }

    pub(crate) fn spawn_api(&mut self) {
        self.spawn("salt-api", self.dir.clone());
    }

    /// Starts new minions together and waits until they answer a job. Returns the seconds until the
    /// master had all their start events.
    pub(crate) fn sign_on(&mut self, minions: &[impl AsRef<str>]) -> f64 {
        let ids = Vec::from_iter(minions.iter().map(AsRef::as_ref));
        let (seconds, ()) = timed(|| {
            ids.iter().for_each(|id| self.spawn_minion(id, json!({})));
            for _ in &ids {
                self.next_event("salt/minion/", TIMEOUT).expect("a minion starts");
            }
        });
        wait_until("salt-minion to answer", || {
            let mut ping = self.command("salt");
            let ping = Outcome::of(ping.args(["--out=txt", "-L", &ids.join(","), "test.ping"]));
            ping.stdout.matches(": True").count() == ids.len()
        });
        self.processes().wait_until_idle();
        seconds
    }

    /// Returns the body of the next event whose tag starts with `prefix`, and discards the events
    /// before it.
    pub(crate) fn next_event(&self, prefix: &str, limit: Duration) -> Option<Value> {
        let (bus, end) = (self.bus.as_ref().expect("it is followed"), Instant::now() + limit);
        let mut lines = std::iter::from_fn(|| {
            bus.next_line_timeout(end.saturating_duration_since(Instant::now()))
        });
        let line = lines.find(|line| line.starts_with(prefix))?;
        let (_, body) = line.split_once('\t').expect("a tab follows the tag");
        Some(body.parse().expect("a body is JSON"))
    }

    pub(crate) fn processes(&self) -> ProcessGroups {
        ProcessGroups(self.daemons.iter().map(|(_, daemon)| daemon.id()).collect())
    }

    /// Runs `salt`, asserts success, and returns the results by id.
    #[track_caller]
    pub(crate) fn job(&self, arguments: &[&str]) -> Value {
        answer(self.command("salt").arg("--static"), arguments)
    }

    /// Runs `salt-call` on a minion, asserts success, and returns the result.
    #[track_caller]
    pub(crate) fn call(&self, minion: &str, arguments: &[&str]) -> Value {
        answer(&mut self.caller(minion), arguments)["local"].take()
    }

    /// Runs `salt-run`, asserts success, and returns the result.
    #[track_caller]
    pub(crate) fn run(&self, arguments: &[&str]) -> Value {
        answer(&mut self.command("salt-run"), arguments)
    }

    /// Builds a command for one of the master's clients.
    pub(crate) fn command(&self, name: &str) -> Command {
        command(name, &self.dir)
    }

    pub(crate) fn caller(&self, minion: &str) -> Command {
        command("salt-call", &self.dir.join(minion))
    }

    fn spawn(&mut self, name: &str, dir: PathBuf) {
        let log =
            File::options().create(true).append(true).open(dir.join("log")).expect("the log opens");
        let mut command = command(name, &dir);
        command.stdout(log.try_clone().expect("the log opens")).stderr(log).process_group(0);
        self.daemons.push((dir, spawn_tied(command)));
    }
}

impl Drop for Salt {
    fn drop(&mut self) {
        for (dir, daemon) in &mut self.daemons {
            // Each daemon leads a process group that includes its workers.
            let _ = killpg(Pid::from_raw(daemon.id() as i32), Signal::SIGKILL);
            let _ = daemon.wait();
            if std::thread::panicking() {
                let log = fs::read_to_string(dir.join("log")).unwrap_or_default();
                eprintln!("--- the log of Salt in {}\n{log}", dir.display());
            }
        }
    }
}

fn program(name: &str) -> Command {
    Command::new(Path::new(&std::env::var_os(SALT_DIR_VAR).expect("it is set")).join(name))
}

fn command(name: &str, dir: &Path) -> Command {
    let mut command = program(name);
    command.arg("-c").arg(dir).stdin(Stdio::null());
    command
}

#[track_caller]
fn answer(command: &mut Command, arguments: &[&str]) -> Value {
    Outcome::of(command.arg("--out=json").args(arguments)).ok().json()
}

/// Later settings replace earlier ones, and null restores a default.
fn configure(role: &str, dir: &Path, settings: &[Value]) {
    let user = User::from_uid(getuid()).ok().flatten().expect("this user has a name");
    let base = json!({
        "root_dir": dir, "user": user.name,
        // The default would make the socket paths too long.
        "sock_dir": "s",
        // These would contact other hosts.
        "enable_fqdns_grains": false, "metadata_server_grains": false,
    });
    let maps = [&base].into_iter().chain(settings).map(|it| it.as_object().expect("it is a map"));
    let mut all = serde_json::Map::from_iter(maps.flat_map(|map| map.clone()));
    all.retain(|_, value| !value.is_null());
    fs::create_dir_all(dir)
        .and_then(|()| fs::write(dir.join(role), Value::Object(all).to_string()))
        .expect("the settings are written");
}
