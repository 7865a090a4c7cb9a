//! A real Salt on loopback, for the rows that stand beside Brine's.

use std::fs::{self, File};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use brine_tests::harness::{Fleet, Outcome, spawn_tied, wait_until};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, User, getuid};
use serde_json::{Value, json};

/// Names the folder that holds `salt-master` and Salt's other programs.
const PROGRAMS: &str = "BRINE_BENCH_SALT";

/// A master and its minions, with Salt's default settings but for those that keep them in the
/// fleet's folder and on its address. Dropping it kills them.
pub(crate) struct Salt {
    programs: PathBuf,
    dir: PathBuf,
    daemons: Vec<(PathBuf, Child)>,
}

impl Salt {
    /// Returns once every minion answers a job. `None` if Salt is not to be measured.
    pub(crate) fn start(
        fleet: &Fleet,
        master_settings: Value,
        minions: &[impl AsRef<str>],
        minion_settings: Value,
    ) -> Option<Self> {
        let programs = std::env::var_os(PROGRAMS)?.into();
        let (publishing, returning) = (fleet.free_address(), fleet.free_address());
        let dir = fleet.dir().join(format!("s{}", returning.port()));
        let mut salt = Self { programs, dir, daemons: Vec::new() };
        let master = json!({
            "id": "master", "interface": returning.ip(), "auto_accept": true,
            "ret_port": returning.port(), "publish_port": publishing.port(),
        });
        salt.spawn("master", salt.dir.clone(), [master, master_settings]);
        wait_until("salt-master to listen", || TcpStream::connect(returning).is_ok());
        for id in minions.iter().map(AsRef::as_ref) {
            let minion =
                json!({"id": id, "master": returning.ip(), "master_port": returning.port()});
            salt.spawn("minion", salt.dir.join(id), [minion, minion_settings.clone()]);
            // One at a time, or a small machine misses the time limits of their sign-ons.
            wait_until("salt-minion to answer", || {
                let ping = salt.client("salt", &salt.dir, &["--static", id, "test.ping"]);
                ping.code == 0 && ping.json()[id] == true
            });
        }
        Some(salt)
    }

    /// The returns of a job of `salt` that must succeed, by id.
    #[track_caller]
    pub(crate) fn job(&self, arguments: &[&str]) -> Value {
        self.client("salt", &self.dir, &[&["--static"], arguments].concat()).ok().json()
    }

    /// The return of a `salt-call` on one of the minions, which must succeed.
    #[track_caller]
    pub(crate) fn call(&self, minion: &str, arguments: &[&str]) -> Value {
        self.client("salt-call", &self.dir.join(minion), arguments).ok().json()["local"].take()
    }

    /// The answer of a `salt-run` that must succeed.
    #[track_caller]
    pub(crate) fn run(&self, arguments: &[&str]) -> Value {
        self.client("salt-run", &self.dir, arguments).ok().json()
    }

    fn client(&self, program: &str, dir: &Path, arguments: &[&str]) -> Outcome {
        Outcome::of(self.command(program, dir).arg("--out=json").args(arguments))
    }

    fn command(&self, program: &str, dir: &Path) -> Command {
        let mut command = Command::new(self.programs.join(program));
        command.arg("-c").arg(dir).stdin(Stdio::null());
        command
    }

    /// Later settings replace earlier ones.
    fn spawn(&mut self, role: &str, dir: PathBuf, settings: [Value; 2]) {
        let user = User::from_uid(getuid()).ok().flatten().expect("this user has a name");
        let mut all = json!({
            "root_dir": dir, "user": user.name,
            // The default would make the paths of its sockets too long.
            "sock_dir": "s",
            // These would ask hosts other than this one.
            "enable_fqdns_grains": false, "metadata_server_grains": false,
        });
        for (key, value) in settings.iter().flat_map(|it| it.as_object().expect("it is a map")) {
            all[key] = value.clone();
        }
        fs::create_dir_all(&dir)
            .and_then(|()| fs::write(dir.join(role), all.to_string()))
            .expect("the settings are written");
        let log = File::create(dir.join("log")).expect("the log opens");
        let mut command = self.command(&format!("salt-{role}"), &dir);
        command.stdout(log.try_clone().expect("the log opens")).stderr(log).process_group(0);
        self.daemons.push((dir, spawn_tied(command)));
    }
}

impl Drop for Salt {
    fn drop(&mut self) {
        for (dir, daemon) in &mut self.daemons {
            // Each daemon leads a group, which has its workers.
            let _ = killpg(Pid::from_raw(daemon.id() as i32), Signal::SIGKILL);
            let _ = daemon.wait();
            if std::thread::panicking() {
                let log = fs::read_to_string(dir.join("log")).unwrap_or_default();
                eprintln!("--- the log of Salt in {}\n{log}", dir.display());
            }
        }
    }
}
