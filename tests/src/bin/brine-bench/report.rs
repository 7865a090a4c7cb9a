//! The table of figures.

use std::fmt;
use std::time::Instant;

use nix::sys::statfs::{TMPFS_MAGIC, statfs};

/// What a row counts, with how many seconds, bytes or parts of one that is.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Unit(&'static str, f64);

pub(crate) const SECONDS: Unit = Unit(" s", 1.0);
pub(crate) const MS: Unit = Unit(" ms", 1e-3);
pub(crate) const MICROS: Unit = Unit(" µs", 1e-6);
pub(crate) const MIB: Unit = Unit(" MiB", 1_048_576.0);
pub(crate) const MB: Unit = Unit(" MB", 1e6);
pub(crate) const KB: Unit = Unit(" KB", 1e3);
pub(crate) const PERCENT: Unit = Unit("%", 0.01);
pub(crate) const TIMES: Unit = Unit("×", 1.0);
pub(crate) const A_SECOND: Unit = Unit(" a second", 1.0);
pub(crate) const COUNT: Unit = Unit("", 1.0);

/// What a median should be, in its row's unit.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Target {
    AtMost(f64),
    AtLeast(f64),
    Unset,
}

/// `Display` writes it as Markdown.
pub(crate) struct Report {
    /// Targets hold for the full sizes only.
    judges: bool,
    began: Instant,
    machine: String,
    lines: Vec<String>,
}

impl Report {
    pub(crate) fn new(judges: bool) -> Self {
        Self { judges, began: Instant::now(), machine: machine(), lines: Vec::new() }
    }

    pub(crate) fn begin_group(&mut self, name: &str) {
        self.add(format!("| **{name}** | | | | | |"));
    }

    pub(crate) fn note_failure(&mut self) {
        self.add("| The rest of this group | | | | | **failed** |".into());
    }

    /// `samples` are in seconds, bytes or parts of one.
    pub(crate) fn row(&mut self, what: &str, samples: &[f64], unit: Unit, target: Target) {
        let Unit(name, size) = unit;
        let samples = Vec::from_iter(samples.iter().map(|sample| sample / size));
        let (middle, runs) = (median(&samples), samples.len());
        let [least, most] = [f64::min, f64::max].map(|f| samples.iter().copied().fold(middle, f));
        let range = match runs {
            1 => String::new(),
            _ => format!("{} to {}", figure(least), figure(most)),
        };
        let judged = match target {
            Target::AtMost(bound) => Some((bound, middle <= bound)),
            Target::AtLeast(bound) => Some((bound, middle >= bound)),
            Target::Unset => None,
        };
        let verdict = judged.filter(|_| self.judges).map_or(" |".into(), |(bound, met)| {
            format!("{}{name} | {}", figure(bound), if met { "met" } else { "**missed**" })
        });
        self.add(format!("| {what} | {}{name} | {range} | {runs} | {verdict} |", figure(middle)));
    }

    fn add(&mut self, line: String) {
        eprintln!("{:>4} s  {line}", self.began.elapsed().as_secs());
        self.lines.push(line);
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} The run took {} s.\n", self.machine, self.began.elapsed().as_secs())?;
        writeln!(f, "| Work | Median | Range | Runs | Target | |")?;
        writeln!(f, "| --- | --: | --: | --: | --: | --- |")?;
        self.lines.iter().try_for_each(|line| writeln!(f, "{line}"))
    }
}

pub(crate) fn median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

/// A number with commas, or with three digits if it is small.
pub(crate) fn figure(number: impl Into<f64>) -> String {
    let number = number.into();
    if number < 999.5 {
        let decimals = if number > 0.0 { (2.0 - number.log10().floor()) as usize } else { 0 };
        let text = format!("{number:.decimals$}");
        let trimmed = text.trim_end_matches('0').trim_end_matches('.');
        return if decimals > 0 { trimmed.to_owned() } else { text };
    }
    let whole = number.round() as u64;
    format!("{},{:03}", figure((whole / 1000) as f64), whole % 1000)
}

fn machine() -> String {
    let read = |name| std::fs::read_to_string(format!("/proc/{name}")).unwrap_or_default();
    let field = |name, key| {
        let text = read(name);
        let line = text.lines().find(|line| line.starts_with(key))?;
        Some(line.split_once(':')?.1.trim().to_owned())
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let processor = field("cpuinfo", "model name").unwrap_or(std::env::consts::ARCH.into());
    let kib = field("meminfo", "MemTotal").and_then(|kib| kib.split(' ').next()?.parse().ok());
    let in_memory =
        statfs(&std::env::temp_dir()).is_ok_and(|found| found.filesystem_type() == TMPFS_MAGIC);
    format!(
        "{cores} cores of {processor}, {:.0} GiB, Linux {}, with the data on {}. The load average \
         at the start was {}.",
        kib.unwrap_or(0.0) / 1_048_576.0,
        read("sys/kernel/osrelease").trim(),
        if in_memory { "tmpfs, where a sync costs nothing" } else { "disk" },
        read("loadavg").split(' ').next().unwrap_or_default(),
    )
}
