//! Formats the results as Markdown tables.

use std::fmt;
use std::time::Instant;

use nix::sys::statfs::{TMPFS_MAGIC, statfs};

/// A display unit: its suffix, and its size in base units (seconds, bytes or a ratio).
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
pub(crate) const PER_SECOND: Unit = Unit(" a second", 1.0);
pub(crate) const COUNT: Unit = Unit("", 1.0);

/// The bound that a median should meet, in its row's unit.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Target {
    AtMost(f64),
    AtLeast(f64),
    Unset,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Baseline {
    Salt,
    Sqlite,
    DuckDb,
}

/// Brine's and the baseline's medians for one workload, in seconds or bytes.
pub(crate) struct Pair {
    pub(crate) baseline: Baseline,
    pub(crate) what: String,
    pub(crate) unit: Unit,
    pub(crate) medians: [f64; 2],
}

/// `Display` writes Markdown. All samples are in base units: seconds, bytes or a ratio.
pub(crate) struct Report {
    pub(crate) charted: Vec<Pair>,
    /// Whether to compare medians with their targets, which apply only to the full sizes.
    check_targets: bool,
    began: Instant,
    machine: String,
    groups: Vec<Group>,
}

struct Group {
    name: String,
    notes: Vec<String>,
    /// The header and the rows of each table.
    tables: Vec<(String, Vec<String>)>,
}

impl Report {
    pub(crate) fn new(check_targets: bool) -> Self {
        let (began, machine) = (Instant::now(), machine());
        Self { charted: Vec::new(), check_targets, began, machine, groups: Vec::new() }
    }

    pub(crate) fn begin_group(&mut self, name: &str) {
        self.progress(name);
        self.groups.push(Group { name: name.into(), notes: Vec::new(), tables: Vec::new() });
    }

    /// Adds a sentence above the group's tables.
    pub(crate) fn note(&mut self, sentence: String) {
        self.progress(&sentence);
        self.group().notes.push(sentence);
    }

    pub(crate) fn row(&mut self, what: &str, samples: &[f64], unit: Unit, target: Target) {
        let Unit(name, size) = unit;
        let (middle, runs) = (median(samples) / size, samples.len());
        let range = if runs == 1 { String::new() } else { unit.range(samples) };
        let checked = match target {
            Target::AtMost(bound) => Some((bound, middle <= bound)),
            Target::AtLeast(bound) => Some((bound, middle >= bound)),
            Target::Unset => None,
        };
        let verdict = checked.filter(|_| self.check_targets).map_or(" |".into(), |(bound, met)| {
            format!("{}{name} | {}", format_number(bound), if met { "met" } else { "**missed**" })
        });
        self.add(
            "| Work | Median | Range | Runs | Target | |\n| --- | --: | --: | --: | --: | --- |"
                .into(),
            format!("| {what} | {}{name} | {range} | {runs} | {verdict} |", format_number(middle)),
        );
    }

    /// Adds a row that compares Brine with a baseline. `other` is empty if the baseline timed out.
    pub(crate) fn compare(
        &mut self,
        baseline: Baseline,
        what: &str,
        unit: Unit,
        brine: &[f64],
        other: &[f64],
    ) {
        let name = baseline.name();
        let outcome = match other {
            [] => "**stopped** |".into(),
            _ => {
                format!("{} | {}", unit.summarize(other), TIMES.show(median(other) / median(brine)))
            }
        };
        self.add(
            format!("| Work | Brine | {name} | {name} ÷ Brine |\n| --- | --: | --: | --: |"),
            format!("| {what} | {} | {outcome} |", unit.summarize(brine)),
        );
    }

    /// Like [`compare`](Self::compare), and also adds the row to the chart.
    pub(crate) fn compare_and_chart(
        &mut self,
        baseline: Baseline,
        what: &str,
        unit: Unit,
        brine: &[f64],
        other: &[f64],
    ) {
        self.compare(baseline, what, unit, brine, other);
        // A process that exited before it was sampled gives zero, which a log scale cannot show.
        if other.iter().all(|sample| *sample > 0.0) && !other.is_empty() {
            let medians = [brine, other].map(median);
            self.charted.push(Pair { baseline, what: what.into(), unit, medians });
        }
    }

    /// Adds a row for one workload at three sizes.
    pub(crate) fn growth(
        &mut self,
        what: &str,
        counts: [u32; 3],
        unit: Unit,
        samples: [&[f64]; 3],
    ) {
        let (counts, [a, b, c]) = (counts.map(format_number).join(" | "), samples.map(median));
        let cells = samples.map(|samples| unit.summarize(samples)).join(" | ");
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

impl Baseline {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Salt => "Salt",
            Self::Sqlite => "SQLite",
            Self::DuckDb => "DuckDB",
        }
    }
}

impl Unit {
    pub(crate) fn show(self, value: f64) -> String {
        let Self(name, size) = self.scaled_for(value);
        format!("{}{name}", format_number(value / size))
    }

    /// Formats the median, plus the range and the number of runs if there are several.
    fn summarize(self, samples: &[f64]) -> String {
        let (middle, runs) = (median(samples), samples.len());
        match runs {
            1 => self.show(middle),
            _ => format!(
                "{} ({}; {runs})",
                self.show(middle),
                self.scaled_for(middle).range(samples)
            ),
        }
    }

    fn range(self, samples: &[f64]) -> String {
        let end = |pick: fn(f64, f64) -> f64| samples.iter().copied().fold(samples[0], pick);
        [f64::min, f64::max].map(|pick| format_number(end(pick) / self.1)).join(" to ")
    }

    fn scaled_for(self, value: f64) -> Self {
        if self == SECONDS && value < 1.0 { MS } else { self }
    }
}

pub(crate) fn median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

/// Formats a number with thousands separators, or to three significant digits if it is small.
pub(crate) fn format_number(number: impl Into<f64>) -> String {
    let number = number.into();
    if number < 999.5 {
        let decimals = if number > 0.0 { (2.0 - number.log10().floor()) as usize } else { 0 };
        let text = format!("{number:.decimals$}");
        let trimmed = text.trim_end_matches('0').trim_end_matches('.');
        return if decimals > 0 { trimmed.to_owned() } else { text };
    }
    let whole = number.round() as u64;
    format!("{},{:03}", format_number((whole / 1000) as f64), whole % 1000)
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
