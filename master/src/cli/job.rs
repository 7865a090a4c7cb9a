//! Runs a job for `brine`: its flags, and printing returns as they arrive.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use brine_matchers::TargetSpec;
use brine_runtime::cli::seconds;
use brine_runtime::config::Settings;
use brine_runtime::ipc::Replies;
use brine_runtime::output::{LargeMap, Printer};
use brine_runtime::spelling::counted;
use brine_runtime::terminal::sanitize;
use brine_sls::top_resources::skip_reason;
use brine_wire::minion::jobs::JobMeta;
use brine_wire::value::Value;
use brine_wire::{Call, ResourceType};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use nix::unistd::Uid;

use super::connection::Connection;
use super::interrupt::InterruptHandler;
use crate::api::request::Request;
use crate::jobs::{
    BatchSize, JobHeader, JobOptions, JobRequest, NoReturn, Outcome, Progress, TargetStatus,
    Ticket, parse_return,
};
use crate::server::config::ClientSettings;

/// The same text as Salt's, because scripts match on it.
pub(super) const SOME_FAILED: &str = "ERROR: Minions returned with non-zero exit code";

/// How long a job must run before the progress bar appears.
const PROGRESS_DELAY: Duration = Duration::from_millis(500);

/// No minion can claim a job faster than this.
const MIN_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
#[command(next_help_heading = "Jobs", group = clap::ArgGroup::new("batching").multiple(true))]
pub(super) struct JobFlags {
    /// How long a minion has to claim the job, or to reconnect after losing its connection. Running
    /// jobs do not time out [default: the setting timeout]
    #[arg(short, long, value_name = "SECONDS", value_parser = seconds)]
    pub(super) timeout: Option<Duration>,
    /// Print nothing for the targets that do not return. They still count as failures
    #[arg(long)]
    hide_timeout: bool,
    /// Queue the job for disconnected minions: it runs once if they reconnect within this time, and
    /// never later
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    queue: Option<Duration>,
    /// Print the job's id, and do not wait
    #[arg(long = "async")]
    pub(super) detach: bool,
    /// Print all returns at the end, as one document
    #[arg(short = 's', long = "static")]
    at_once: bool,
    /// Run on at most this many targets at a time, such as 10 or 25%
    #[arg(short, long, alias = "batch-size", value_name = "SIZE", group = "batching")]
    batch: Option<BatchSize>,
    /// Run in a batch if there are at least this many targets. 0 and 1 mean no limit
    #[arg(long, value_name = "COUNT", group = "batching")]
    batch_safe_limit: Option<u64>,
    /// The size of that batch
    #[arg(long, value_name = "SIZE", default_value = "8")]
    batch_safe_size: BatchSize,
    /// Wait this long after a target finishes before giving its slot in the batch to another
    #[arg(long, value_name = "SECONDS", default_value = "0", value_parser = seconds, requires = "batching")]
    batch_wait: Duration,
    /// Start no further targets once one has failed
    #[arg(long, requires = "batching")]
    failhard: bool,
    /// Run on only this many of the targets, chosen at random
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..))]
    subset: Option<u64>,
    /// Show the job's id and the number of its targets
    #[arg(short, long)]
    verbose: bool,
    /// Show the job's id
    #[arg(long)]
    show_jid: bool,
    /// End with a count of the targets by outcome
    #[arg(long)]
    summary: bool,
}

pub(super) fn run(
    spec: TargetSpec,
    call: Call,
    mut flags: JobFlags,
    (settings, master): (&Settings, &Connection),
    printer: Printer,
) -> Result<ExitCode> {
    let defaults: ClientSettings = settings.section()?;
    flags.hide_timeout |= !defaults.show_timeout;
    flags.show_jid |= defaults.show_jid;
    flags.summary |= defaults.cli_summary;
    if flags.batch.is_none() && reaches_safe_limit(&spec, &flags, master)? {
        tracing::warn!("the targets reach --batch-safe-limit, so the job runs in a batch");
        flags.batch = Some(flags.batch_safe_size);
    }
    let flags = &flags;
    let JobFlags { queue, batch, batch_wait, failhard, subset, .. } = *flags;
    let plain = request(&spec, call, flags.timeout.unwrap_or(defaults.timeout()));
    let options = JobOptions { queue, batch_wait, failhard, ..plain.options };
    let request = Box::new(JobRequest { options, batch, subset, ..plain });
    let ticket = (!flags.detach).then(|| Ticket(brine_wire::random()));
    let interrupt = InterruptHandler::install(ticket, master)?;
    let replies = master.send(&Request::Job { spec, request, ticket });
    let outcome = replies.and_then(|replies| report(replies, flags, printer, &interrupt));
    interrupt.wait_if_interrupted();
    outcome
}

/// A request to run on all targets at once, as the invoking user.
pub(super) fn request(spec: &TargetSpec, call: Call, timeout: Duration) -> JobRequest {
    let (tgt, tgt_type) = (spec.text.clone(), spec.kind.to_string());
    let meta = JobMeta { tgt, tgt_type, user: current_user(), dedup: None };
    let timeout = timeout.max(MIN_TIMEOUT);
    let options = JobOptions { timeout, queue: None, batch_wait: Duration::ZERO, failhard: false };
    JobRequest { call, meta, options, batch: None, subset: None, idempotency: None }
}

/// The listed ids that are neither a minion nor a resource, each as not connected.
pub(super) fn unknown_ids(header: &JobHeader) -> Vec<Outcome> {
    let missing = |id: &String| (id.clone(), TargetStatus::Missing(NoReturn::NotConnected));
    header.unknown.iter().map(missing).collect()
}

fn reaches_safe_limit(spec: &TargetSpec, flags: &JobFlags, master: &Connection) -> Result<bool> {
    let can_be_reached = |limit: &u64| *limit > 1 && flags.subset.is_none_or(|it| it >= *limit);
    let Some(limit) = flags.batch_safe_limit.filter(can_be_reached) else { return Ok(false) };
    let (mut replies, mut count) = (master.send::<String>(&Request::Preview(spec.clone()))?, 0);
    while count < limit
        && let Some(labels) = replies.next_item()?
    {
        count += labels.lines().count() as u64;
    }
    Ok(count >= limit)
}

fn report(
    mut replies: Replies<Progress>,
    flags: &JobFlags,
    printer: Printer,
    interrupt: &InterruptHandler,
) -> Result<ExitCode> {
    let Some(Progress::Started(jid, header)) = replies.next_item()? else {
        bail!("the master started no job")
    };
    interrupt.set_jid(jid);

    let mut output = JobOutput::new(&header, flags, printer);
    if flags.detach {
        writeln!(output.printer.raw(), "Executed command with job ID: {jid}")?;
        output.printer.flush()?;
        output.counts.report_skipped(&header.call.function);
        return Ok(ExitCode::SUCCESS);
    }
    if flags.verbose {
        output.print_notice(&format!(
            "Executing job with jid {jid} on {}\n{}\n",
            counted(header.targets, "target"),
            "-".repeat(43)
        ))?;
    } else if flags.show_jid {
        output.print_notice(&format!("jid: {jid}"))?;
    }
    output.show(unknown_ids(&header))?;
    let followed = output.follow(&mut replies);
    let counts = output.finish(flags.summary)?;
    followed.with_context(|| {
        format!(
            "job {jid} continues (`brine-run jobs.lookup_jid {jid}` shows it), but its returns are no longer shown here"
        )
    })?;

    counts.report_skipped(&header.call.function);
    if !counts.missing.is_empty() {
        let missing = counts.missing.iter().map(|(state, count)| format!("{count} {state}"));
        tracing::warn!(
            "without a return: {}; see: brine-run jobs.list_job {jid}",
            Vec::from_iter(missing).join(", ")
        );
    }
    let has_failures = !counts.missing.is_empty() || counts.failed > 0;
    if has_failures {
        eprintln!("{SOME_FAILED}");
    }
    Ok(if !has_failures && counts.returned > 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

#[derive(Default)]
struct OutcomeCounts {
    returned: u64,
    /// How many of the returns have a non-zero retcode.
    failed: u64,
    missing: BTreeMap<&'static str, u64>,
    skipped: BTreeMap<ResourceType, u64>,
}

impl OutcomeCounts {
    /// Counts one outcome and returns the value to print for it, if any.
    fn record(&mut self, status: TargetStatus) -> Option<Value> {
        match status {
            TargetStatus::Returned(retcode, json) => {
                self.returned += 1;
                self.failed += u64::from(retcode != 0);
                Some(parse_return(&json))
            }
            TargetStatus::Missing(reason) => {
                *self.missing.entry(reason.state()).or_default() += 1;
                Some(reason.to_string().into())
            }
            TargetStatus::Skipped(rtype) => {
                *self.skipped.entry(rtype).or_default() += 1;
                None
            }
        }
    }

    fn report_skipped(&self, function: &str) {
        for (rtype, count) in &self.skipped {
            let resources = counted(*count, "resource");
            tracing::warn!("skipped {resources} of type {rtype}, {}", skip_reason(function));
        }
    }

    fn summary(&self) -> String {
        let (rule, missing) = ("-".repeat(43), self.missing.values().sum::<u64>());
        let states: String =
            self.missing.iter().map(|(state, count)| format!("#   {state}: {count}\n")).collect();
        format!(
            "\n{rule}\nSummary\n{rule}\n# of minions targeted: {}\n# of minions returned: {}\n\
             # of minions that did not return: {missing}\n{states}# of minions with errors: {}\n{rule}",
            self.returned + missing,
            self.returned,
            self.failed,
        )
    }
}

struct JobOutput {
    printer: Printer,
    /// Collects the returns when `--static` is given.
    map: Option<LargeMap>,
    /// Drawn only on a terminal, and only after [`PROGRESS_DELAY`].
    bar: ProgressBar,
    hides_missing: bool,
    counts: OutcomeCounts,
}

impl JobOutput {
    fn new(header: &JobHeader, flags: &JobFlags, printer: Printer) -> Self {
        let bar = ProgressBar::with_draw_target(Some(header.targets), ProgressDrawTarget::hidden());
        let style =
            ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} answered, {elapsed}");
        bar.set_style(style.expect("the template is well-formed"));
        let terminal = ProgressDrawTarget::stderr();
        if !terminal.is_hidden() && !flags.detach {
            let bar = bar.downgrade();
            std::thread::spawn(move || {
                std::thread::sleep(PROGRESS_DELAY);
                if let Some(bar) = bar.upgrade() {
                    bar.set_draw_target(terminal);
                    bar.enable_steady_tick(PROGRESS_DELAY / 4);
                }
            });
        }
        let counts = OutcomeCounts { skipped: header.skipped.clone(), ..OutcomeCounts::default() };
        let map = flags.at_once.then(LargeMap::default);
        Self { printer, map, bar, hides_missing: flags.hide_timeout, counts }
    }

    fn follow(&mut self, replies: &mut Replies<Progress>) -> Result<()> {
        let bar = self.bar.clone();
        while let Some(Progress::Outcomes(outcomes)) = replies.next_item()? {
            bar.inc(outcomes.len() as u64);
            bar.suspend(|| self.show(outcomes))?;
        }
        Ok(())
    }

    fn show(&mut self, outcomes: Vec<Outcome>) -> std::io::Result<()> {
        for (label, status) in outcomes {
            let is_hidden = self.hides_missing && matches!(status, TargetStatus::Missing(_));
            match (self.counts.record(status).filter(|_| !is_hidden), &mut self.map) {
                (Some(value), Some(map)) => map.add(label, value, &mut self.printer)?,
                (Some(value), None) => self.printer.entry(&label, &value)?,
                (None, _) => {}
            }
        }
        self.printer.flush()
    }

    /// Prints a human-readable line to stdout like Salt, or to stderr if stdout carries structured
    /// output.
    fn print_notice(&mut self, text: &str) -> std::io::Result<()> {
        if self.printer.format().is_some() {
            eprintln!("{text}");
            return Ok(());
        }
        writeln!(self.printer.raw(), "{text}").and_then(|()| self.printer.flush())
    }

    fn finish(mut self, summary: bool) -> std::io::Result<OutcomeCounts> {
        self.bar.finish_and_clear();
        self.map.take().map(|map| map.finish(&mut self.printer)).transpose()?;
        if summary {
            self.print_notice(&self.counts.summary())?;
        }
        Ok(self.counts)
    }
}

/// The invoking user's name, in the form that Salt records.
fn current_user() -> String {
    if let Ok(name) = std::env::var("SUDO_USER") {
        return format!("sudo_{}", sanitize(&name));
    }
    brine_runtime::accounts::user_name(Uid::effective())
}
