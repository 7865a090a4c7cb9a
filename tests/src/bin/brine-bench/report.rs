//! The tables of figures.

use std::fmt;
use std::time::Instant;

use nix::sys::statfs::{TMPFS_MAGIC, statfs};

use crate::chart::{Chart, Pair};

/// What a row counts, with how many seconds, bytes or parts of one that is.
#[derive(Debug, Clone, Copy, PartialEq)]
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

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rival {
    Salt,
    Sqlite,
}

/// `Display` writes it as Markdown. All samples are in seconds, bytes or parts of one.
pub(crate) struct Report {
    pub(crate) chart: Chart,
    /// Targets hold for the full sizes only.
    judges: bool,
    began: Instant,
    machine: String,
    groups: Vec<Group>,
}

struct Group {
    name: String,
    notes: Vec<String>,
    /// The head and the rows of each.
    tables: Vec<(String, Vec<String>)>,
}

impl Report {
    pub(crate) fn new(judges: bool) -> Self {
        let (began, machine) = (Instant::now(), machine());
        Self { chart: Chart::default(), judges, began, machine, groups: Vec::new() }
    }

    pub(crate) fn begin_group(&mut self, name: &str) {
        self.progress(name);
        self.groups.push(Group { name: name.into(), notes: Vec::new(), tables: Vec::new() });
    }

    /// A sentence above the group's tables.
    pub(crate) fn note(&mut self, sentence: String) {
        self.progress(&sentence);
        self.group().notes.push(sentence);
    }

    pub(crate) fn row(&mut self, what: &str, samples: &[f64], unit: Unit, target: Target) {
        let Unit(name, size) = unit;
        let (middle, runs) = (median(samples) / size, samples.len());
        let range = if runs == 1 { String::new() } else { unit.range(samples) };
        let judged = match target {
            Target::AtMost(bound) => Some((bound, middle <= bound)),
            Target::AtLeast(bound) => Some((bound, middle >= bound)),
            Target::Unset => None,
        };
        let verdict = judged.filter(|_| self.judges).map_or(" |".into(), |(bound, met)| {
            format!("{}{name} | {}", figure(bound), if met { "met" } else { "**missed**" })
        });
        self.add(
            "| Work | Median | Range | Runs | Target | |\n| --- | --: | --: | --: | --: | --- |"
                .into(),
            format!("| {what} | {}{name} | {range} | {runs} | {verdict} |", figure(middle)),
        );
    }

    /// The same work in both. A rival that the time limit has stopped has no samples.
    pub(crate) fn beside(
        &mut self,
        rival: Rival,
        what: &str,
        unit: Unit,
        brine: &[f64],
        other: &[f64],
    ) {
        let name = rival.name();
        let outcome = match other {
            [] => "**stopped** |".into(),
            _ => format!("{} | {}", unit.spread(other), TIMES.show(median(other) / median(brine))),
        };
        self.add(
            format!("| Work | Brine | {name} | {name} ÷ Brine |\n| --- | --: | --: | --: |"),
            format!("| {what} | {} | {outcome} |", unit.spread(brine)),
        );
    }

    /// A row of [`beside`](Self::beside) that is in the chart too.
    pub(crate) fn headline(
        &mut self,
        rival: Rival,
        what: &str,
        unit: Unit,
        brine: &[f64],
        other: &[f64],
    ) {
        self.beside(rival, what, unit, brine, other);
        // A log scale has no place for the zero of a process that ended before it was sampled.
        if other.iter().all(|sample| *sample > 0.0) && !other.is_empty() {
            let medians = [brine, other].map(median);
            self.chart.0.push(Pair { rival, what: what.into(), unit, medians });
        }
    }

    /// The same work at three sizes.
    pub(crate) fn growth(
        &mut self,
        what: &str,
        counts: [u32; 3],
        unit: Unit,
        samples: [&[f64]; 3],
    ) {
        let (counts, [a, b, c]) = (counts.map(figure).join(" | "), samples.map(median));
        let cells = samples.map(|samples| unit.spread(samples)).join(" | ");
        self.add(
            format!("| Work | {counts} | Growth |\n| --- | --: | --: | --: | --: |"),
            format!("| {what} | {cells} | {}, {} |", TIMES.show(b / a), TIMES.show(c / b)),
        );
    }

    fn add(&mut self, head: String, row: String) {
        self.progress(&row);
        let tables = &mut self.group().tables;
        match tables.iter_mut().find(|(known, _)| *known == head) {
            Some((_, rows)) => rows.push(row),
            None => tables.push((head, vec![row])),
        }
    }

    fn group(&mut self) -> &mut Group {
        self.groups.last_mut().expect("a group has begun")
    }

    fn progress(&self, line: &str) {
        eprintln!("{:>4} s  {line}", self.began.elapsed().as_secs());
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} The run took {} s.", self.machine, self.began.elapsed().as_secs())?;
        for Group { name, notes, tables } in &self.groups {
            writeln!(f, "\n## {name}")?;
            if !notes.is_empty() {
                writeln!(f, "\n{}", notes.join("\n"))?;
            }
            for (head, rows) in tables {
                writeln!(f, "\n{head}\n{}", rows.join("\n"))?;
            }
        }
        Ok(())
    }
}

impl Rival {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Salt => "Salt",
            Self::Sqlite => "SQLite",
        }
    }
}

impl Unit {
    pub(crate) fn show(self, value: f64) -> String {
        let Self(name, size) = self.fitting(value);
        format!("{}{name}", figure(value / size))
    }

    /// The median, with the range and the number of runs if there are several.
    fn spread(self, samples: &[f64]) -> String {
        let (middle, runs) = (median(samples), samples.len());
        match runs {
            1 => self.show(middle),
            _ => format!("{} ({}; {runs})", self.show(middle), self.fitting(middle).range(samples)),
        }
    }

    fn range(self, samples: &[f64]) -> String {
        let end = |pick: fn(f64, f64) -> f64| samples.iter().copied().fold(samples[0], pick);
        [f64::min, f64::max].map(|pick| figure(end(pick) / self.1)).join(" to ")
    }

    fn fitting(self, value: f64) -> Self {
        if self == SECONDS && value < 1.0 { MS } else { self }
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
