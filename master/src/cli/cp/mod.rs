//! The `brine-cp` command. Each piece of a file is the argument of one job.

mod sources;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use brine_matchers::TargetSpec;
use brine_runtime::cli::{self, CommonFlags};
use brine_runtime::output::OutputFlags;
use brine_wire::Call;
use brine_wire::value::{Map, Value, json};
use clap::Parser;

use self::sources::Item;
use super::connection::{Connection, RemoteFlags};
use super::job::{self, SOME_FAILED};
use super::target_flags::TargetFlags;
use crate::api::request::Request;
use crate::jobs::{Progress, RECEIVE_PIECE, TargetStatus, Ticket, parse_return};
use crate::server::config::ClientSettings;

/// In base64, a piece stays well below the limit for a job's arguments.
const PIECE_BYTES: usize = 1 << 20;

const NOT_SENT: &str = "ERROR: the target did not select this minion throughout the copy";

/// Copies files from this host to the minions that a target selects
///
/// Each file is written atomically. The files pass through the job cache.
#[derive(Parser)]
#[command(name = "brine-cp", version, mut_arg("compound", |flag| flag.short(None)))]
struct Flags {
    /// A glob on ids, unless a flag says otherwise
    target: String,
    /// The files to copy
    #[arg(required = true, value_name = "SOURCE")]
    sources: Vec<String>,
    /// The absolute path of a file or a directory on the minions
    dest: String,
    /// Also copy directories and modes, and create missing directories
    #[arg(short = 'C', long)]
    chunked: bool,
    /// Has no effect, since files are never compressed
    #[arg(short, long = "no-compression")]
    no_compression: bool,
    /// How long a minion has to claim each piece [default: the setting timeout]
    #[arg(short, long, value_name = "SECONDS", value_parser = cli::seconds)]
    timeout: Option<Duration>,
    #[command(flatten)]
    common: CommonFlags,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    kind: TargetFlags,
    #[command(flatten)]
    remote: RemoteFlags,
}

/// For each minion, the map of the path that it wrote, or why it failed.
type Outcomes = BTreeMap<String, Result<Value, Value>>;

pub fn main() -> Result<ExitCode> {
    let flags: Flags = cli::parse();
    let settings = flags.common.start_master_client()?;
    let master = flags.remote.connection(&flags.common, &settings)?;
    let items = sources::list(&flags.sources, &flags.dest, flags.chunked)?;
    let mut printer = flags.output.open(None, settings.section()?)?;
    let timeout = flags.timeout.unwrap_or(settings.section::<ClientSettings>()?.timeout());
    let spec = flags.kind.spec(flags.target);
    let sender = Sender { spec, timeout, is_chunked: flags.chunked, master };

    let mut sent = Vec::new();
    let finished = items.iter().try_for_each(|item| sender.send(item).map(|it| sent.push(it)));
    let (report, has_failures) = report(&items, &sent);
    if !report.is_empty() {
        printer.print(&report.into())?;
    }
    finished?;
    if has_failures {
        eprintln!("{SOME_FAILED}");
    }
    Ok(if has_failures { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// Each minion's result for each path, and whether any is a failure.
fn report(items: &[Item], sent: &[Outcomes]) -> (Map, bool) {
    let minions = sent.iter().flat_map(BTreeMap::keys);
    let mut report = BTreeMap::from_iter(minions.map(|minion| (minion, Map::new())));
    let (mut has_failures, not_sent) = (false, Err(NOT_SENT.into()));
    for (minion, paths) in &mut report {
        for (item, outcomes) in items.iter().zip(sent) {
            match outcomes.get(*minion).unwrap_or(&not_sent) {
                Ok(written) => paths.extend(written.as_object().cloned().unwrap_or_default()),
                Err(why) => {
                    paths.insert(item.label(), why.clone());
                    has_failures = true;
                }
            }
        }
    }
    (
        report.into_iter().map(|(minion, paths)| (minion.clone(), paths.into())).collect(),
        has_failures,
    )
}

struct Sender {
    spec: TargetSpec,
    timeout: Duration,
    is_chunked: bool,
    master: Connection,
}

impl Sender {
    fn send(&self, item: &Item) -> Result<Outcomes> {
        let mode = format!("{:o}", item.mode);
        let Some(source) = &item.file else {
            return self.run(json!({"dest": item.dest, "source_mode": mode}));
        };
        let failed = || format!("cannot read {}", source.path.display());
        let file = File::open(&source.path).with_context(failed)?;
        let (transfer, mut offset) = (u64::from_le_bytes(brine_wire::random()) >> 1, 0);
        let mut outcomes = Outcomes::new();
        loop {
            let mut piece = Vec::new();
            (&file).take(PIECE_BYTES as u64).read_to_end(&mut piece).with_context(failed)?;
            let more = piece.len() == PIECE_BYTES;
            let mut latest = self.run(json!({
                "dest": item.dest, "name": source.name, "base64": STANDARD.encode(&piece),
                "transfer": transfer, "offset": offset, "more": more, "makedirs": self.is_chunked,
                "mode": self.is_chunked.then_some(mode.as_str()), "source_mode": mode.as_str(),
            }))?;
            for (minion, earlier) in outcomes {
                match earlier {
                    // A minion's first failure is the cause of its later ones.
                    Err(why) => _ = latest.insert(minion, Err(why)),
                    Ok(_) => _ = latest.entry(minion).or_insert_with(|| Err(NOT_SENT.into())),
                }
            }
            (outcomes, offset) = (latest, offset + piece.len());
            if !more || outcomes.values().all(Result::is_err) {
                return Ok(outcomes);
            }
        }
    }

    fn run(&self, keywords: Value) -> Result<Outcomes> {
        let keywords = keywords.as_object().into_iter().flatten();
        let kwargs =
            keywords.map(|(name, value)| (name.to_string(), value.clone().into())).collect();
        let call = Call { function: RECEIVE_PIECE.into(), args: Vec::new(), kwargs };
        let request = Box::new(job::request(&self.spec, call, self.timeout));
        let (spec, ticket) = (self.spec.clone(), Some(Ticket(brine_wire::random())));
        let mut replies = self.master.send(&Request::Job { spec, request, ticket })?;
        let mut outcomes = Outcomes::new();
        while let Some(progress) = replies.next_item()? {
            let statuses = match progress {
                Progress::Started(_, header) => job::unknown_ids(&header),
                Progress::Outcomes(statuses) => statuses,
            };
            for (minion, status) in statuses {
                let outcome = match status {
                    TargetStatus::Returned(0, json) => Ok(parse_return(&json)),
                    TargetStatus::Returned(_, json) => Err(parse_return(&json)),
                    TargetStatus::Missing(reason) => Err(reason.to_string().into()),
                    TargetStatus::Skipped(_) => continue,
                };
                outcomes.insert(minion, outcome);
            }
        }
        Ok(outcomes)
    }
}
