//! The demo's inventory: its source file, its registration progress, and a sample target.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use brine_harness::standard_resource::{self, Ids};
use brine_harness::{Fleet, Master};
use brine_runtime::terminal::{is_unsafe_char, sanitize};
use serde_json::{Value, json};

use crate::screen::Progress;

/// How many records are sampled to choose a target.
const SAMPLE: usize = 10_000;

const POLL_INTERVAL: Duration = Duration::from_millis(150);

/// The demo fails if a registration makes no progress for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(120);

pub(crate) struct Inventory {
    pub(crate) rtype: &'static str,
    source: Value,
}

impl Inventory {
    pub(crate) fn from_file(file: &Path, id_field: String) -> Result<Self> {
        let file = std::path::absolute(file)?;
        let file = file.to_str().context("the file's path is not UTF-8; rename it")?;
        println!("{} is registered as the type record.", sanitize(file));
        println!("Each is named by its field {id_field:?}; --id-field chooses another.");
        Ok(Self { rtype: "record", source: json!({"file": file, "id_field": id_field}) })
    }

    pub(crate) fn generate(fleet: &Fleet, count: u32) -> Result<Self> {
        let (file, began) = (fleet.dir().join("vms.jsonl"), Instant::now());
        let mut progress = Progress::new();
        let resources = standard_resource::resources(count, Ids::Sequential).zip(0..);
        let resources = resources.map(move |(resource, done)| {
            if done % 20_000 == 0 {
                progress.update(format!("making up resources: {done} of {count}"));
            }
            resource
        });
        standard_resource::write(&file, resources)
            .with_context(|| format!("cannot write {}", file.display()))?;
        let megabytes = file.metadata()?.len() as f64 / 1e6;
        println!("Made up {count} resources, {megabytes:.1} MB, in {:.1?}:", began.elapsed());
        standard_resource::resources(1, Ids::Sequential).for_each(|first| println!("  {first}"));
        Ok(Self { rtype: "vm", source: json!({"file": file}) })
    }

    pub(crate) fn settings(&self) -> Value {
        json!({"resource_sources": {self.rtype: self.source}})
    }

    /// A grain target that selects some of the records, or `None` if no grain is suitable.
    pub(crate) fn target(&self, master: &Master) -> Result<Option<String>> {
        let mut listing = master.command("brine-run");
        listing.args(["resource.list", &format!("tgt=T@{}", self.rtype), "format=jsonl"]);
        let mut listing = listing.stdout(Stdio::piped()).spawn()?;
        let mut lines = BufReader::new(listing.stdout.take().expect("it is piped")).lines();
        let sample: Result<Vec<Value>> =
            lines.by_ref().take(SAMPLE).map(|line| Ok(line?.parse()?)).collect();
        listing.kill()?;
        listing.wait()?;
        Ok(choose_target(&sample?))
    }
}

/// Calls `start`, then shows the registration's progress until every master has the inventory.
pub(crate) fn follow(
    masters: &[&Master],
    minion: &str,
    rtype: &str,
    start: impl FnOnce(),
) -> Result<()> {
    let (began, mut progress) = (Instant::now(), Progress::new());
    let (mut changed, mut last) = (began, String::new());
    start();
    let mut finished = BTreeMap::new();
    while finished.len() < masters.len() {
        std::thread::sleep(POLL_INTERVAL);
        let mut states = Vec::new();
        for master in masters {
            let status = master.answer(&["resource.status"])[minion][rtype].take();
            if let Some(error) = status["last_error"].as_str() {
                bail!("{}", sanitize(error));
            }
            let (id, window) = (master.id(), &status["window"]);
            states.push(if !status["generation"].is_null() {
                finished.entry(id).or_insert_with(|| (status["count"].clone(), began.elapsed()));
                format!("{id}: done")
            } else if window.is_object() {
                format!("{id}: {} in {} chunks", window["count"], window["chunks"])
            } else {
                format!("{id}: waiting")
            });
        }
        let states = states.join("   ");
        if states != last {
            (changed, last) = (Instant::now(), states.clone());
        }
        ensure!(changed.elapsed() < STALL_TIMEOUT, "the registration has stalled at {states}");
        progress.update(states);
    }
    drop(progress);
    for (id, (count, took)) in finished {
        println!("{id} had all {count} within {took:.1?}");
    }
    Ok(())
}

/// Picks the most common value of the field with the most distinct values. A field whose values
/// rarely repeat, such as the id, is the last resort.
fn choose_target(sample: &[Value]) -> Option<String> {
    let mut fields = BTreeMap::<&str, BTreeMap<String, usize>>::new();
    for (key, value) in sample.iter().filter_map(|row| row["grains"].as_object()).flatten() {
        let text = match value {
            Value::String(text) => text.clone(),
            Value::Number(number) if !number.is_f64() => number.to_string(),
            _ => continue,
        };
        let is_plain = key.starts_with(char::is_alphanumeric) && !key.contains(':');
        let is_short = (1..=brine_wire::limits::NAME_BYTES).contains(&text.len());
        if is_plain && is_short && !key.contains(is_unsafe_char) && !text.contains(is_unsafe_char) {
            *fields.entry(key).or_default().entry(text).or_default() += 1;
        }
    }
    let (key, values) = fields.iter().max_by_key(|(_, values)| {
        let repeats = values.values().sum::<usize>() * 3 >= values.len() * 4;
        (values.len() > 1, repeats, values.len())
    })?;
    let (value, _) = values.iter().max_by_key(|(_, count)| **count)?;
    let literal = |c: char| if "*?[".contains(c) { format!("[{c}]") } else { c.to_string() };
    Some(format!("{key}:{}", String::from_iter(value.chars().map(literal))))
}
