//! Instruments that take little of the CPU that they measure.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use brine_tests::harness::{Master, Outcome, Service, spawn_tied};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde_json::Value;

const SAMPLE_PERIOD: Duration = Duration::from_millis(20);

/// The unit of times in `/proc`.
const TICKS_A_SECOND: f64 = 100.0;

/// Far longer than anything takes. It only keeps a broken run from hanging.
pub(crate) const PATIENCE: Duration = Duration::from_secs(600);

/// The seconds that `work` takes, with what it gives.
pub(crate) fn timed<T>(work: impl FnOnce() -> T) -> (f64, T) {
    let began = Instant::now();
    let outcome = work();
    (began.elapsed().as_secs_f64(), outcome)
}

/// Repeats a run that gives several figures, and returns the samples of each.
pub(crate) fn repeat<const N: usize>(
    runs: usize,
    mut run: impl FnMut() -> [f64; N],
) -> [Vec<f64>; N] {
    repeat_within(runs, || Some(run()))
}

/// There are no samples if a time limit stops any run.
pub(crate) fn repeat_within<const N: usize>(
    runs: usize,
    run: impl FnMut() -> Option<[f64; N]>,
) -> [Vec<f64>; N] {
    let runs: Option<Vec<_>> = std::iter::repeat_with(run).take(runs).collect();
    std::array::from_fn(|figure| runs.iter().flatten().map(|run| run[figure]).collect())
}

pub(crate) fn memory(service: &Service, field: &str) -> f64 {
    service.memory(field) as f64
}

/// The seconds for which a service has had a processor, in all of its threads.
pub(crate) fn cpu(service: &Service) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", service.pid()));
    let stat = stat.expect("it is running");
    let (_, fields) = stat.rsplit_once(") ").expect("its name is in parentheses");
    let user_and_system = fields.split(' ').skip(11).take(2);
    user_and_system.map(|ticks| ticks.parse::<f64>().expect("a number") / TICKS_A_SECOND).sum()
}

/// A line of a file in `/proc` that is in kB.
pub(crate) fn bytes_in(path: &str, field: &str) -> Option<f64> {
    let text = std::fs::read_to_string(path).ok()?;
    let line = text.lines().find(|line| line.starts_with(field))?;
    Some(line.split_whitespace().nth(1)?.parse::<f64>().ok()? * 1024.0)
}

/// The highest of the samples that are taken while it lives.
pub(crate) struct Peak(mpsc::Sender<()>, JoinHandle<f64>);

impl Peak {
    /// Samples a line of `/proc/PID/status`, such as `RssAnon`.
    pub(crate) fn watch(pid: u32, field: &'static str) -> Self {
        Self::of(SAMPLE_PERIOD, move || bytes_in(&format!("/proc/{pid}/status"), field))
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

/// Runs a client, and returns its peak RSS too. The kernel's own account at its end would include
/// the memory of this process, from before the `exec`.
pub(crate) fn run_watched(command: &mut Command) -> (Outcome, f64) {
    let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().expect("it starts");
    let peak = Peak::watch(child.id(), "VmHWM");
    (child.wait_with_output().expect("the child is ours").into(), peak.bytes())
}

/// A command that has ended by itself.
pub(crate) struct Run {
    pub(crate) outcome: Outcome,
    pub(crate) seconds: f64,
    pub(crate) rss: f64,
}

/// `None` if the command had to be killed.
pub(crate) fn run_within(mut command: Command, limit: Duration) -> Option<Run> {
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    let (began, child) = (Instant::now(), spawn_tied(command));
    let (group, peak) = (Pid::from_raw(child.id() as i32), Peak::watch(child.id(), "VmHWM"));
    let (tell, ended) = mpsc::channel();
    thread::spawn(move || drop(tell.send(child.wait_with_output().expect("the child is ours"))));
    let Ok(output) = ended.recv_timeout(limit) else {
        let _ = killpg(group, Signal::SIGKILL);
        return None;
    };
    Some(Run { seconds: began.elapsed().as_secs_f64(), outcome: output.into(), rss: peak.bytes() })
}

/// A child whose output is awaited line by line. Dropping it kills it.
pub(crate) struct Speaker {
    pub(crate) child: Child,
    lines: mpsc::Receiver<String>,
}

impl Speaker {
    pub(crate) fn spawn(mut command: Command) -> Self {
        command.stdout(Stdio::piped());
        let mut child = spawn_tied(command);
        let output = BufReader::new(child.stdout.take().expect("it is piped"));
        let (said, lines) = mpsc::channel();
        thread::spawn(move || output.lines().map_while(Result::ok).try_for_each(|l| said.send(l)));
        Self { child, lines }
    }

    pub(crate) fn next_line(&self) -> String {
        self.line_within(PATIENCE).expect("a process that was awaited says something")
    }

    pub(crate) fn line_within(&self, limit: Duration) -> Option<String> {
        self.lines.recv_timeout(limit).ok()
    }
}

impl Drop for Speaker {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Follows a master's log, which tells when something has happened without any polling.
pub(crate) struct Subscriber(Speaker);

impl Subscriber {
    pub(crate) fn new(master: &Master, tags: &str) -> Self {
        let mut command = master.command("brine-run");
        command.args(["state.event", tags, "since=0"]);
        Self(Speaker::spawn(command))
    }

    pub(crate) fn next_event(&self) -> Value {
        let line = self.0.next_line();
        let (_, body) = line.split_once('\t').expect("a tab follows the tag");
        body.parse().expect("a body is JSON")
    }
}

/// Every file under a folder, with its size.
pub(crate) fn files(dir: &Path) -> Vec<(PathBuf, u64)> {
    let entries = std::fs::read_dir(dir).expect("the folder is there").flatten();
    let within = |entry: std::fs::DirEntry| match entry.metadata() {
        Ok(found) if found.is_dir() => files(&entry.path()),
        Ok(found) => vec![(entry.path(), found.len())],
        // A merge has just removed it.
        Err(_) => Vec::new(),
    };
    entries.flat_map(within).collect()
}

/// Checks a long answer, and shows only the first difference.
#[track_caller]
pub(crate) fn assert_same(what: &str, mut found: Vec<&str>, expected: &[String]) {
    found.sort_unstable();
    let difference = found.iter().zip(expected).find(|(found, expected)| found != expected);
    assert_eq!((found.len(), difference), (expected.len(), None), "the answer to {what} is wrong");
}
