//! Low-overhead helpers that measure time, CPU and memory.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use brine_harness::{Daemon, Master, Outcome, spawn_tied};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde_json::Value;

const SAMPLE_PERIOD: Duration = Duration::from_millis(20);

/// The unit of times in `/proc`.
const TICKS_PER_SECOND: f64 = 100.0;

/// Far longer than any step takes. It only keeps a broken run from hanging.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(600);

/// Runs `work`, and returns the elapsed seconds and its result.
pub(crate) fn timed<T>(work: impl FnOnce() -> T) -> (f64, T) {
    let began = Instant::now();
    let outcome = work();
    (began.elapsed().as_secs_f64(), outcome)
}

/// Repeats a run that yields `N` measurements, and returns the samples of each.
pub(crate) fn repeat<const N: usize>(
    runs: usize,
    mut run: impl FnMut() -> [f64; N],
) -> [Vec<f64>; N] {
    try_repeat(runs, || Some(run()))
}

/// Like [`repeat`], but returns no samples if any run times out (returns `None`).
pub(crate) fn try_repeat<const N: usize>(
    runs: usize,
    run: impl FnMut() -> Option<[f64; N]>,
) -> [Vec<f64>; N] {
    let runs: Option<Vec<_>> = std::iter::repeat_with(run).take(runs).collect();
    std::array::from_fn(|index| runs.iter().flatten().map(|run| run[index]).collect())
}

pub(crate) fn memory(daemon: &Daemon, field: &str) -> f64 {
    daemon.memory(field) as f64
}

/// The CPU seconds that a daemon has used, over all its threads.
pub(crate) fn cpu_seconds(daemon: &Daemon) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", daemon.pid()));
    let stat = stat.expect("it is running");
    let (_, fields) = stat.rsplit_once(") ").expect("its name is in parentheses");
    let user_and_system = fields.split(' ').skip(11).take(2);
    user_and_system.map(|ticks| ticks.parse::<f64>().expect("a number") / TICKS_PER_SECOND).sum()
}

/// Reads a field given in kB from a file in `/proc`, and returns it in bytes.
pub(crate) fn read_proc_bytes(path: &str, field: &str) -> Option<f64> {
    let text = std::fs::read_to_string(path).ok()?;
    let line = text.lines().find(|line| line.starts_with(field))?;
    Some(line.split_whitespace().nth(1)?.parse::<f64>().ok()? * 1024.0)
}

/// Samples a value on a background thread and keeps the maximum.
pub(crate) struct PeakSampler(mpsc::Sender<()>, JoinHandle<f64>);

impl PeakSampler {
    /// Samples a line of `/proc/PID/status`, such as `RssAnon`.
    pub(crate) fn watch(pid: u32, field: &'static str) -> Self {
        Self::of(SAMPLE_PERIOD, move || read_proc_bytes(&format!("/proc/{pid}/status"), field))
    }

    pub(crate) fn of(period: Duration, sample: impl Fn() -> Option<f64> + Send + 'static) -> Self {
        let (stop, stopped) = mpsc::channel();
        let mut peak = sample().unwrap_or_default();
        let sampler = thread::spawn(move || {
            loop {
                let waited = stopped.recv_timeout(period);
                peak = peak.max(sample().unwrap_or_default());
                if waited != Err(RecvTimeoutError::Timeout) {
                    return peak;
                }
            }
        });
        Self(stop, sampler)
    }

    pub(crate) fn bytes(self) -> f64 {
        drop(self.0);
        self.1.join().expect("the sampler does not panic")
    }
}

/// Runs a client, and also returns its peak RSS. The RSS is sampled because the kernel's figure at
/// exit would include this process's memory from before the `exec`.
pub(crate) fn run_with_peak_rss(command: &mut Command) -> (Outcome, f64) {
    let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().expect("it starts");
    let peak = PeakSampler::watch(child.id(), "VmHWM");
    (child.wait_with_output().expect("the child is ours").into(), peak.bytes())
}

/// The result of a command that finished in time.
pub(crate) struct Run {
    pub(crate) outcome: Outcome,
    pub(crate) seconds: f64,
    pub(crate) rss: f64,
}

/// Returns `None` if the command exceeded `limit` and was killed.
pub(crate) fn run_with_timeout(mut command: Command, limit: Duration) -> Option<Run> {
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    let (began, child) = (Instant::now(), spawn_tied(command));
    let (group, peak) = (Pid::from_raw(child.id() as i32), PeakSampler::watch(child.id(), "VmHWM"));
    let (sender, ended) = mpsc::channel();
    thread::spawn(move || drop(sender.send(child.wait_with_output().expect("the child is ours"))));
    let Ok(output) = ended.recv_timeout(limit) else {
        let _ = killpg(group, Signal::SIGKILL);
        return None;
    };
    Some(Run { seconds: began.elapsed().as_secs_f64(), outcome: output.into(), rss: peak.bytes() })
}

/// A child process whose output is read line by line. Dropping this kills it.
pub(crate) struct LineReader {
    pub(crate) child: Child,
    lines: mpsc::Receiver<String>,
}

impl LineReader {
    pub(crate) fn spawn(mut command: Command) -> Self {
        command.stdout(Stdio::piped());
        let mut child = spawn_tied(command);
        let output = BufReader::new(child.stdout.take().expect("it is piped"));
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|l| sender.send(l))
        });
        Self { child, lines }
    }

    pub(crate) fn next_line(&self) -> String {
        self.next_line_timeout(TIMEOUT).expect("the process prints a line in time")
    }

    pub(crate) fn next_line_timeout(&self, limit: Duration) -> Option<String> {
        self.lines.recv_timeout(limit).ok()
    }
}

impl Drop for LineReader {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Follows a master's event log, to detect events without polling.
pub(crate) struct Subscriber(LineReader);

impl Subscriber {
    pub(crate) fn new(master: &Master, tags: &str) -> Self {
        let mut command = master.command("brine-run");
        command.args(["state.event", tags, "since=0"]);
        Self(LineReader::spawn(command))
    }

    pub(crate) fn next_event(&self) -> Value {
        let line = self.0.next_line();
        let (_, body) = line.split_once('\t').expect("a tab follows the tag");
        body.parse().expect("a body is JSON")
    }
}

/// Lists every file under a directory, with its size.
pub(crate) fn files(dir: &Path) -> Vec<(PathBuf, u64)> {
    let entries = std::fs::read_dir(dir).expect("the directory is there").flatten();
    let list = |entry: std::fs::DirEntry| match entry.metadata() {
        Ok(found) if found.is_dir() => files(&entry.path()),
        Ok(found) => vec![(entry.path(), found.len())],
        // An index merge has just removed the file.
        Err(_) => Vec::new(),
    };
    entries.flat_map(list).collect()
}

/// Compares long lists of ids, and shows only the first difference.
#[track_caller]
pub(crate) fn assert_same(what: &str, mut found: Vec<&str>, expected: &[String]) {
    found.sort_unstable();
    let difference = found.iter().zip(expected).find(|(found, expected)| found != expected);
    assert_eq!((found.len(), difference), (expected.len(), None), "the answer to {what} is wrong");
}
