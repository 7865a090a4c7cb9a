//! A disposable copy of this host, in which the real apt, useradd and systemd can run.
//!
//! It is an in-memory overlay with its own processes, devices and loopback interface. Its hostname
//! is `web1`. `/sys` and the sysctls are read-only, and its root user has no capability that can
//! change kernel state.

pub(crate) mod namespaces;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, Uid};
use tempfile::TempDir;

use crate::{Outcome, program, require, spawn_tied, wait_for, wait_until};

const SET_UP: &str = include_str!("sandbox.sh");
const CAPABILITIES: &str =
    "-all,+chown,+dac_override,+fowner,+fsetid,+kill,+setgid,+setuid,+setpcap,+audit_write";
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const SYSTEMD: &str = "/lib/systemd/systemd";

/// Dropping this kills every process in the sandbox.
pub struct Sandbox {
    unshare: Child,
    /// The host pid of the sandbox's process 1.
    init_pid: Option<i32>,
    cgroup: Option<PathBuf>,
    dir: TempDir,
}

impl Sandbox {
    /// The directory of Brine's programs inside the sandbox. It is not on `PATH`.
    pub const PROGRAMS: &str = "/run/programs";

    /// A sandbox without an init system. Skips the test and returns `None` if this host cannot
    /// create one.
    pub fn new() -> Option<Self> {
        Self::start(&["sleep", "infinity"], false)
    }

    /// A sandbox booted by systemd, with none of the host's units enabled.
    pub fn booted() -> Option<Self> {
        require!(Path::new(SYSTEMD).exists(), "systemd");
        let root = Self::start(&[SYSTEMD, "--unit=basic.target", "--log-target=null"], true)?;
        wait_until("systemd to boot", || {
            let state = Outcome::of(root.command("systemctl").arg("is-system-running")).stdout;
            ["running", "degraded"].contains(&state.trim())
        });
        Some(root)
    }

    fn start(init: &[&str], needs_cgroup: bool) -> Option<Self> {
        require!(Uid::effective().is_root(), "root");
        require!(Path::new("/etc/debian_version").exists(), "Debian or one of its family");
        let dir =
            tempfile::Builder::new().prefix("brine-").tempdir().expect("a directory is created");
        let (mount, log) = (dir.path().join("mount"), dir.path().join("log"));
        fs::create_dir(&mount).expect("a directory is created");
        let cgroup = needs_cgroup.then(|| new_cgroup(dir.path())).flatten();
        require!(cgroup.is_some() || !needs_cgroup, "a cgroup2");
        let enter = r#"[ -z "$0" ] || echo $$ > "$0/cgroup.procs" && exec "$@""#;
        let mut unshare = Command::new("sh");
        unshare.args(["-c", enter]).arg(cgroup.clone().unwrap_or_default());
        unshare.args(["unshare", "--mount", "--pid", "--net", "--uts", "--ipc", "--cgroup"]);
        unshare.args(["--kill-child", "sh", "-c", SET_UP, "throwaway"]).args(init);
        unshare.env("PATH", PATH).env("FOLDER", mount).env("CAPABILITIES", CAPABILITIES);
        unshare.env("PROGRAMS", program("")).stdin(Stdio::null()).stdout(Stdio::null());
        unshare.stderr(File::create(&log).expect("the log opens"));
        let mut root = Self { unshare: spawn_tied(unshare), init_pid: None, cgroup, dir };
        let children = format!("/proc/{0}/task/{0}/children", root.unshare.id());
        root.init_pid = wait_for("the sandbox", || {
            if root.unshare.try_wait().expect("the child is ours").is_some() {
                return Some(None);
            }
            let init_pid: i32 = fs::read_to_string(&children).ok()?.trim().parse().ok()?;
            Path::new(&format!("/proc/{init_pid}/root/run/throwaway"))
                .exists()
                .then_some(Some(init_pid))
        });
        let output = fs::read_to_string(root.dir.path().join("log")).unwrap_or_default();
        require!(root.init_pid.is_some(), "namespaces and an overlay: {output}");
        Some(root)
    }

    /// Builds a command that runs in the sandbox as root.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--all", "--target", &self.init_pid.expect("it has started").to_string()]);
        command.args(["setpriv", "--bounding-set", CAPABILITIES, program]);
        command.env_clear().env("PATH", PATH).env("HOME", "/root").stdin(Stdio::null());
        command
    }

    /// Runs a script in the sandbox, asserts that each command succeeds, and returns its trimmed
    /// stdout.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        Outcome::of(self.command("sh").args(["-exc", script])).ok().stdout.trim().to_owned()
    }

    /// The host path of a path in the sandbox.
    pub fn path(&self, inside: &str) -> PathBuf {
        format!("/proc/{}/root{inside}", self.init_pid.expect("it has started")).into()
    }

    /// Writes a file in the sandbox, creating its parent directories.
    #[track_caller]
    pub fn write(&self, path: &str, text: &str) {
        let script = r#"mkdir -p "${0%/*}" && printf %s "$1" > "$0""#;
        Outcome::of(self.command("sh").args(["-c", script, path, text])).ok();
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // `unshare` reaps process 1, by which time the kernel has killed all the others.
        if let (Some(init_pid), Ok(None)) = (self.init_pid, self.unshare.try_wait()) {
            let _ = kill(Pid::from_raw(init_pid), Signal::SIGKILL);
        } else {
            let _ = self.unshare.kill();
        }
        let _ = self.unshare.wait();
        self.cgroup.iter().for_each(|cgroup| remove_cgroup(cgroup));
    }
}

/// Creates an empty cgroup below this process's own. systemd sees only that part of the hierarchy.
fn new_cgroup(named_after: &Path) -> Option<PathBuf> {
    let roots = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].map(Path::new);
    let root = roots.into_iter().find(|root| root.join("cgroup.controllers").exists())?;
    let all = fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = all.lines().find_map(|line| line.strip_prefix("0::/"))?;
    let cgroup = root.join(own).join(named_after.file_name()?);
    fs::create_dir(&cgroup).ok().map(|()| cgroup)
}

fn remove_cgroup(cgroup: &Path) {
    let paths = fs::read_dir(cgroup).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| path.is_dir()).for_each(|inner| remove_cgroup(&inner));
    let _ = fs::remove_dir(cgroup);
}
