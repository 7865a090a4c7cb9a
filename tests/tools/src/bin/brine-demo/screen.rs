//! The demo's output: headings, commands with their results, and progress.

use std::io::{IsTerminal, stderr, stdout};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use brine_harness::{Daemon, program};
use brine_runtime::terminal::sanitize;
use indicatif::{ProgressBar, ProgressStyle};

const SHOWN_LINES: usize = 6;

/// The minimum time between progress lines when the output is not a terminal.
const PLAIN_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) fn heading(text: &str) {
    if stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none() {
        println!("\n\x1b[1m== {text}\x1b[0m");
    } else {
        println!("\n== {text}");
    }
}

/// Runs a client, shows the start of its output and its time, and returns how many lines it printed.
pub(crate) fn show(daemon: &Daemon, client: &str, arguments: &[&str]) -> Result<usize> {
    println!("\n$ {}", command_line(client, daemon.id(), arguments));
    let began = Instant::now();
    let outcome = daemon.client(client, arguments);
    let took = began.elapsed();
    let lines = outcome.stdout.lines().count();
    outcome.stdout.lines().take(SHOWN_LINES).for_each(|line| println!("  {line}"));
    if lines > SHOWN_LINES {
        println!("  ... {lines} lines in all");
    }
    outcome.stderr.lines().take(SHOWN_LINES).for_each(|line| println!("  {line}"));
    ensure!(outcome.code == 0, "{client} ended with status {}", outcome.code);
    println!("  ({took:.1?})");
    Ok(lines)
}

/// Prints a command that the user can run from any directory.
pub(crate) fn suggest(daemon: &Daemon, client: &str, arguments: &[&str]) {
    let (client, dir) = (program(client), daemon.dir().to_string_lossy());
    println!("  {}", command_line(&client.to_string_lossy(), &dir, arguments));
}

/// A spinner on a terminal, and an occasional line otherwise.
pub(crate) struct Progress {
    bar: Option<ProgressBar>,
    printed: Instant,
}

impl Progress {
    pub(crate) fn new() -> Self {
        let style = ProgressStyle::with_template("{spinner} {wide_msg}").expect("it is valid");
        let bar = stderr().is_terminal().then(|| ProgressBar::new_spinner().with_style(style));
        Self { bar: bar.filter(|bar| !bar.is_hidden()), printed: Instant::now() }
    }

    pub(crate) fn update(&mut self, text: String) {
        if let Some(bar) = &self.bar {
            bar.set_message(text);
            bar.tick();
        } else if self.printed.elapsed() >= PLAIN_INTERVAL {
            eprintln!("  {text}");
            self.printed = Instant::now();
        }
    }
}

fn command_line(client: &str, dir: &str, arguments: &[&str]) -> String {
    let words = [client, "-c", dir].into_iter().chain(arguments.iter().copied());
    sanitize(&Vec::from_iter(words.map(quote)).join(" ")).into_owned()
}

fn quote(word: &str) -> String {
    if word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:=@,".contains(c)) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}
