//! A seeded mutation fuzzer.
//!
//! `FUZZ_ROUNDS` overrides every test's number of rounds, and `FUZZ_SEED` selects other inputs.

use std::io::Write;
use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use fastrand::Rng;

/// Far longer than any input takes. It only keeps an endless loop from hanging the test.
const TIMEOUT: Duration = Duration::from_secs(90);

const MAX_INPUT_BYTES: usize = 16 << 10;

/// Tokens that often break parsers, separated by `|`.
const HAZARDS: &str = "\0|\t|\n|\r|\r\n| |\\|\"|'|\x1b|\x7f|\u{85}|\u{a0}|é|İ|\u{2028}|\u{feff}|\u{ffff}|😀|\
    0|-1|4294967296|9223372036854775808|18446744073709551616|1e999";

pub struct Mutator {
    corpus: Vec<Vec<u8>>,
    words: Vec<Vec<u8>>,
}

impl Mutator {
    /// `dictionary` lists the tokens of the language under test, separated by spaces.
    pub fn new(
        corpus: impl IntoIterator<Item = impl AsRef<[u8]>>,
        dictionary: impl AsRef<[u8]>,
    ) -> Self {
        let words = dictionary.as_ref().split(|&byte| byte == b' ').filter(|word| !word.is_empty());
        Self {
            corpus: corpus.into_iter().map(|sample| sample.as_ref().to_vec()).collect(),
            words: words.chain(HAZARDS.split('|').map(str::as_bytes)).map(Vec::from).collect(),
        }
    }

    /// Calls `check` on each generated input. If it panics, prints the input.
    pub fn run(&self, rounds: u64, mut check: impl FnMut(&[u8], &mut Rng)) {
        let seed = variable("FUZZ_SEED").unwrap_or(0);
        let (mut random, mut slowest) = (Rng::with_seed(seed), (Duration::ZERO, Vec::new()));
        let (watcher, inputs) = mpsc::channel();
        std::thread::spawn(move || watch(&inputs));
        for round in 0..variable("FUZZ_ROUNDS").unwrap_or(rounds) {
            let (input, began) = (self.input(&mut random), Instant::now());
            watcher.send(input.clone()).expect("the watcher lasts as long as its sender");
            if panic::catch_unwind(AssertUnwindSafe(|| check(&input, &mut random))).is_err() {
                panic!("round {round} of seed {seed} fails on: {}", input.escape_ascii());
            }
            slowest = slowest.max((began.elapsed(), input));
        }
        let (time, input) = (slowest.0, slowest.1.escape_ascii().to_string());
        println!("the slowest input took {time:?}: {input:.300}");
    }

    pub fn run_on_text(&self, rounds: u64, mut check: impl FnMut(&str, &mut Rng)) {
        self.run(rounds, |bytes, random| check(&String::from_utf8_lossy(bytes), random));
    }

    /// Applies one random mutation, which may be a no-op.
    pub fn mutate(&self, bytes: &mut Vec<u8>, random: &mut Rng) {
        let span = span_of(bytes, random);
        let (at, word) = (span.start, pick(&self.words, random));
        let (replaced, new) = match random.u8(..40) {
            0..12 => (at..at, word.to_vec()),
            12..18 => (span, word.to_vec()),
            18..24 => (span, Vec::new()),
            24..30 => {
                let other = pick(&self.corpus, random);
                (at..at, other[span_of(other, random)].to_vec())
            }
            30..33 => (at..at, bytes[span].to_vec()),
            33..36 if at < bytes.len() => (at..at + 1, vec![bytes[at] ^ (1 << random.u8(..8))]),
            33..38 => (at..bytes.len().min(at + 1), vec![random.u8(..)]),
            38 => (at..bytes.len(), Vec::new()),
            _ => {
                let part = if random.bool() { word } else { &bytes[span] };
                (at..at, part.repeat((1 << random.u8(2..11)) + random.usize(..3) - 1))
            }
        };
        bytes.splice(replaced, new);
    }

    fn input(&self, random: &mut Rng) -> Vec<u8> {
        let mut bytes = pick(&self.corpus, random).to_vec();
        for _ in 0..1 << random.u8(..3) {
            self.mutate(&mut bytes, random);
        }
        bytes.truncate(MAX_INPUT_BYTES);
        bytes
    }
}

fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().expect("it is a whole number"))
}

fn pick<'a>(all: &'a [Vec<u8>], random: &mut Rng) -> &'a [u8] {
    &all[random.usize(..all.len())]
}

/// A random range of `bytes`, biased towards short ones.
fn span_of(bytes: &[u8], random: &mut Rng) -> std::ops::Range<usize> {
    let (start, longest) = (random.usize(..=bytes.len()), 1 << random.u8(..6));
    start..bytes.len().min(start + random.usize(1..=longest))
}

fn watch(inputs: &Receiver<Vec<u8>>) {
    let mut latest = Vec::new();
    loop {
        match inputs.recv_timeout(TIMEOUT) {
            Ok(input) => latest = input,
            Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => {
                // Write to stderr directly, because the test harness captures `eprintln!` until the
                // test ends.
                let _ = writeln!(std::io::stderr(), "timed out on: {}", latest.escape_ascii());
                std::process::exit(1);
            }
        }
    }
}
