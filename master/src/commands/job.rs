//! `brine` running a job: its flags, and the showing of answers as they come.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use brine_common::cli::seconds;
use brine_common::config::Settings;
use brine_common::control::Replies;
use brine_common::output::{LargeMap, Printer};
use brine_common::spelling::counted;
use brine_common::target::TargetSpec;
use brine_common::terminal::neutralise;
use brine_wire::jobs::About;
use brine_wire::value::Value;
use brine_wire::{Call, ResourceType};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use nix::unistd::Uid;

use super::interrupt::Interrupt;
use crate::control::Request;
use crate::jobs::{
    BatchSize, Header, Miss, Outcome, Pace, Progress, Ticket, Verdict, Wish, parse_return,
};

/// Salt's words, which scripts look for.
const SOME_FAILED: &str = "ERROR: Minions returned with non-zero exit code";

/// A job that ends sooner than this shows no progress.
const QUIET: Duration = Duration::from_millis(500);

/// No minion could take a job in less.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
#[command(next_help_heading = "Jobs")]
pub(super) struct JobFlags {
    /// How long a minion has to take the job, or to come back after its link broke. One that is running is always waited for
    #[arg(short, long, value_name = "SECONDS", default_value = "5", value_parser = seconds)]
    timeout: Duration,
    /// Hold the job for minions that are away: it runs once if they return in time, and never after
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    queue: Option<Duration>,
    /// Print the job's id, and do not wait
    #[arg(long = "async")]
    detach: bool,
    /// Print all answers at the end, as one document
    #[arg(short = 's', long = "static")]
    at_once: bool,
    /// Run on at most this many targets at a time, such as 10 or 25%
    #[arg(short, long, alias = "batch-size", value_name = "SIZE")]
    batch: Option<BatchSize>,
    /// Wait this long after a target has ended before its place in the batch is given to another
    #[arg(long, value_name = "SECONDS", default_value = "0", value_parser = seconds, requires = "batch")]
    batch_wait: Duration,
    /// Start no more of a batch once a target has failed
    #[arg(long, requires = "batch")]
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
    /// End with a count of the targets by what became of them
    #[arg(long)]
    summary: bool,
}

pub(super) fn run(
    spec: TargetSpec,
    call: Call,
    flags: &JobFlags,
    settings: &Settings,
    printer: Printer,
) -> Result<ExitCode> {
    let JobFlags { queue, batch, batch_wait, failhard, subset, .. } = *flags;
    let about =
        About { tgt: spec.text.clone(), tgt_type: spec.kind.to_string(), user: user(), once: None };
    let pace = Pace { timeout: flags.timeout.max(SHORTEST_TIMEOUT), queue, batch_wait, failhard };
    let ticket = (!flags.detach).then(|| Ticket(brine_wire::random()));
    let interrupt = Interrupt::catch(ticket, settings)?;
    let wish = Box::new(Wish { call, about, pace, batch, subset });
    let replies = Request::Job { spec, wish, ticket }.send(settings);
    let outcome = replies.and_then(|replies| report(replies, flags, printer, &interrupt));
    interrupt.wait_if_interrupted();
    outcome
}

fn report(
    mut replies: Replies<Progress>,
    flags: &JobFlags,
    printer: Printer,
    interrupt: &Interrupt,
) -> Result<ExitCode> {
    let Some(Progress::Started(jid, header)) = replies.next_item()? else {
        bail!("the master started no job")
    };
    interrupt.note_start(jid);

    let mut display = Display::new(&header, flags, printer);
    if flags.detach {
        writeln!(display.printer.raw(), "Executed command with job ID: {jid}")?;
        display.printer.flush()?;
        display.tally.report_skipped(&header.call.function);
        return Ok(ExitCode::SUCCESS);
    }
    if flags.verbose {
        display.note(&format!(
            "Executing job with jid {jid} on {}\n{}\n",
            counted(header.targets, "target"),
            "-".repeat(43)
        ))?;
    } else if flags.show_jid {
        display.note(&format!("jid: {jid}"))?;
    }
    let unknown =
        header.unknown.iter().map(|id| (id.clone(), Verdict::Missing(Miss::NotConnected)));
    display.show(unknown.collect())?;
    let followed = display.follow(&mut replies);
    let tally = display.finish(flags.summary)?;
    followed.with_context(|| {
        format!(
            "job {jid} goes on (`brine-run jobs.lookup_jid {jid}` shows it), but is not followed"
        )
    })?;

    tally.report_skipped(&header.call.function);
    if !tally.missing.is_empty() {
        let missing = tally.missing.iter().map(|(state, count)| format!("{count} {state}"));
        tracing::warn!(
            "without a return: {}; see: brine-run jobs.list_job {jid}",
            Vec::from_iter(missing).join(", ")
        );
    }
    let has_failures = !tally.missing.is_empty() || tally.failed > 0;
    if has_failures {
        eprintln!("{SOME_FAILED}");
    }
    Ok(if !has_failures && tally.returned > 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

#[derive(Default)]
struct Tally {
    returned: u64,
    /// Of those that returned.
    failed: u64,
    missing: BTreeMap<&'static str, u64>,
    skipped: BTreeMap<ResourceType, u64>,
}

impl Tally {
    /// Counts an outcome, and gives what is shown for it.
    fn count(&mut self, verdict: Verdict) -> Option<Value> {
        match verdict {
            Verdict::Returned(retcode, json) => {
                self.returned += 1;
                self.failed += u64::from(retcode != 0);
                Some(parse_return(&json))
            }
            Verdict::Missing(miss) => {
                *self.missing.entry(miss.state()).or_default() += 1;
                Some(miss.to_string().into())
            }
            Verdict::Skipped(rtype) => {
                *self.skipped.entry(rtype).or_default() += 1;
                None
            }
        }
    }

    fn report_skipped(&self, function: &str) {
        for (rtype, count) in &self.skipped {
            let some = counted(*count, "resource");
            tracing::warn!("skipped {some} of type {rtype}, which does not have {function}");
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

struct Display {
    printer: Printer,
    /// With `--static`, where the answers gather.
    map: Option<LargeMap>,
    /// Draws only on a terminal, and only after [`QUIET`].
    bar: ProgressBar,
    tally: Tally,
}

impl Display {
    fn new(header: &Header, flags: &JobFlags, printer: Printer) -> Self {
        let bar = ProgressBar::with_draw_target(Some(header.targets), ProgressDrawTarget::hidden());
        let style =
            ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} answered, {elapsed}");
        bar.set_style(style.expect("the template is well-formed"));
        let terminal = ProgressDrawTarget::stderr();
        if !terminal.is_hidden() && !flags.detach {
            let bar = bar.downgrade();
            std::thread::spawn(move || {
                std::thread::sleep(QUIET);
                if let Some(bar) = bar.upgrade() {
                    bar.set_draw_target(terminal);
                    bar.enable_steady_tick(QUIET / 4);
                }
            });
        }
        let tally = Tally { skipped: header.skipped.clone(), ..Tally::default() };
        Self { printer, map: flags.at_once.then(LargeMap::default), bar, tally }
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
        for (label, verdict) in outcomes {
            match (self.tally.count(verdict), &mut self.map) {
                (Some(value), Some(map)) => map.add(label, value, &mut self.printer)?,
                (Some(value), None) => self.printer.entry(&label, &value)?,
                (None, _) => {}
            }
        }
        self.printer.flush()
    }

    /// Words for people go where Salt puts them, unless a program is reading there.
    fn note(&mut self, text: &str) -> std::io::Result<()> {
        if self.printer.format().is_some() {
            eprintln!("{text}");
            return Ok(());
        }
        writeln!(self.printer.raw(), "{text}").and_then(|()| self.printer.flush())
    }

    fn finish(mut self, summary: bool) -> std::io::Result<Tally> {
        self.bar.finish_and_clear();
        self.map.take().map(|map| map.finish(&mut self.printer)).transpose()?;
        if summary {
            self.note(&self.tally.summary())?;
        }
        Ok(self.tally)
    }
}

/// Who is asking, as Salt records it.
fn user() -> String {
    if let Ok(name) = std::env::var("SUDO_USER") {
        return format!("sudo_{}", neutralise(&name));
    }
    brine_common::accounts::user_name(Uid::effective())
}
