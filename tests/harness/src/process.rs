//! One master or minion daemon: its directory, settings, process and log.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::{LazyLock, mpsc};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Map, Value};

use crate::command::{cap_memory, command, previous_release, program};
use crate::{Outcome, wait_for, wait_until};

/// Dropping this kills the process.
pub struct Daemon {
    /// `master` or `minion`.
    role: &'static str,
    dir: PathBuf,
    settings: Map<String, Value>,
    environment: Vec<(String, String)>,
    pub(crate) memory_cap: Option<u64>,
    /// The directory of its programs, if they are from another release.
    programs: Option<PathBuf>,
    child: Option<Child>,
    /// The offset in the log file at the latest start.
    log_start: usize,
}

impl Daemon {
    pub(crate) fn new(role: &'static str, dir: PathBuf, settings: Value) -> Self {
        fs::create_dir_all(&dir).expect("the directory is created");
        let mut daemon = Self {
            role,
            dir,
            settings: Map::new(),
            environment: Vec::new(),
            memory_cap: None,
            programs: None,
            child: None,
            log_start: 0,
        };
        daemon.settings.insert("root_dir".into(), daemon.dir.to_str().into());
        daemon.configure(settings);
        daemon
    }

    pub fn id(&self) -> &str {
        self.setting("id").as_str().expect("every daemon has an id")
    }

    /// Its configuration directory, which is also its `root_dir`.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn data_dir(&self) -> PathBuf {
        self.dir.join("var/lib/brine").join(self.role)
    }

    pub fn pki_dir(&self) -> PathBuf {
        self.dir.join("etc/brine/pki").join(self.role)
    }

    pub fn setting(&self, key: &str) -> &Value {
        self.settings.get(key).unwrap_or(&Value::Null)
    }

    /// Adds or replaces settings, for the next start and for clients. Null restores a default.
    pub fn configure(&mut self, settings: Value) {
        self.settings.extend(settings.as_object().expect("settings are a map").clone());
        let lines: String =
            self.settings.iter().map(|(key, value)| format!("{key}: {value}\n")).collect();
        fs::write(self.dir.join(self.role), lines).expect("the settings are written");
    }

    /// Sets an environment variable for the next start.
    pub fn set_env(&mut self, name: &str, value: &str) {
        self.environment.push((name.into(), value.into()));
    }

    /// Selects the release for the next start and for clients. A test must call
    /// [`previous_release`] first, to be skipped if there is none.
    pub fn use_previous_release(&mut self, previous: bool) {
        self.programs = previous.then(|| previous_release().expect("the last release is built"));
    }

    /// Builds a client command that uses this daemon's settings.
    pub fn command(&self, name: &str) -> Command {
        let path = self.programs.as_ref().map_or_else(|| program(name), |dir| dir.join(name));
        let mut command = command(&path, &self.dir);
        self.memory_cap.into_iter().for_each(|bytes| cap_memory(&mut command, bytes));
        command
    }

    pub fn client(&self, program: &str, arguments: &[&str]) -> Outcome {
        Outcome::of(self.command(program).args(arguments))
    }

    /// Starts the process without waiting for it to be ready.
    pub fn spawn(&mut self) {
        assert!(self.child.is_none(), "{} is running already", self.id());
        self.log_start = self.whole_log().len();
        let log =
            File::options().append(true).create(true).open(self.log_path()).expect("the log opens");
        let mut command = self.command(&format!("brine-{}", self.role));
        command.stdout(log.try_clone().expect("the log opens")).stderr(log).process_group(0);
        command.envs(self.environment.iter().cloned());
        self.child = Some(spawn_tied(command));
    }

    /// Starts the process, and waits until its clients can reach it.
    #[track_caller]
    pub fn start(&mut self) {
        self.spawn();
        let ready = if self.role == "master" { "is listening on" } else { "has started" };
        wait_until("the daemon to start", || {
            assert!(!self.has_died(), "{} exited during startup", self.id());
            self.log().contains(ready)
        });
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }

    /// Sends SIGTERM, and returns the exit status.
    #[track_caller]
    pub fn stop(&mut self) -> Option<i32> {
        self.signal(Signal::SIGTERM);
        self.wait_for_exit()
    }

    /// Waits for the process to end by itself, and returns the exit status.
    #[track_caller]
    pub fn wait_for_exit(&mut self) -> Option<i32> {
        let child = self.child.as_mut().expect("it is running");
        let status =
            wait_for("the daemon to stop", || child.try_wait().expect("the child is ours"));
        self.child = None;
        status.code()
    }

    /// `kill -9`, then [`start`](Self::start).
    #[track_caller]
    pub fn restart(&mut self) {
        self.kill();
        self.start();
    }

    /// Sends SIGHUP, and returns the log line that reports the result.
    #[track_caller]
    pub fn reload(&self) -> String {
        let before = self.log().len();
        self.signal(Signal::SIGHUP);
        let is_outcome = |line: &&str| line.contains("settings are");
        wait_for("the reload", || self.log()[before..].lines().find(is_outcome).map(str::to_owned))
    }

    /// Freezes the process, with its connections open.
    pub fn pause(&self) {
        self.signal(Signal::SIGSTOP);
    }

    pub fn resume(&self) {
        self.signal(Signal::SIGCONT);
    }

    pub fn is_started(&self) -> bool {
        self.child.is_some()
    }

    pub fn pid(&self) -> u32 {
        self.child.as_ref().expect("it is running").id()
    }

    /// Reads a field of `/proc/PID/status` given in kB, such as `VmHWM` or `RssAnon`, and returns
    /// it in bytes.
    pub fn memory(&self, field: &str) -> u64 {
        memory_of(self.pid(), field).expect("it is running")
    }

    /// Whether the process has exited unexpectedly.
    pub fn has_died(&mut self) -> bool {
        self.child.as_mut().is_some_and(|child| !matches!(child.try_wait(), Ok(None)))
    }

    pub fn log_path(&self) -> PathBuf {
        self.dir.join("log")
    }

    /// The log since the latest start.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&self.whole_log()[self.log_start..]).into_owned()
    }

    /// Waits for a log line that contains `text`, and returns it.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) -> String {
        let what = format!("{} to log {text:?}", self.id());
        wait_for(&what, || self.log().lines().find(|line| line.contains(text)).map(str::to_owned))
    }

    fn whole_log(&self) -> Vec<u8> {
        fs::read(self.log_path()).unwrap_or_default()
    }

    fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).expect("the child is ours");
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = String::from_utf8_lossy(&self.whole_log()).into_owned();
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "--- the end of {}'s log\n{}",
                self.id(),
                lines[lines.len().saturating_sub(30)..].join("\n")
            );
        }
    }
}

/// Like [`Daemon::memory`], for any process.
pub fn memory_of(pid: u32, field: &str) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    Some(line.trim().strip_suffix(" kB")?.parse::<u64>().ok()? << 10)
}

/// Starts a process that the kernel kills when this one exits, for any reason. The kernel ties the
/// child to the spawning thread, so all children are spawned from one thread that never exits.
pub fn spawn_tied(mut command: Command) -> Child {
    type SpawnRequest = (Command, mpsc::Sender<Child>);
    static PARENT: LazyLock<mpsc::Sender<SpawnRequest>> = LazyLock::new(|| {
        let (parent, requests) = mpsc::channel::<SpawnRequest>();
        std::thread::spawn(move || {
            for (mut command, reply) in requests {
                let _ = command.spawn().map(|child| reply.send(child));
            }
        });
        parent
    });
    #[allow(unsafe_code)]
    // SAFETY: between fork and exec the closure only makes system calls, and allocates nothing.
    unsafe {
        command.pre_exec(|| {
            // A shell's background jobs, and `nohup`, pass these on as ignored.
            for ignored in [Signal::SIGINT, Signal::SIGQUIT, Signal::SIGHUP] {
                nix::sys::signal::signal(ignored, nix::sys::signal::SigHandler::SigDfl)?;
            }
            Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)
        });
    }
    let (what, (reply, child)) = (format!("{command:?}"), mpsc::channel());
    PARENT.send((command, reply)).expect("the thread never ends");
    child.recv().unwrap_or_else(|_| panic!("cannot start {what}"))
}
