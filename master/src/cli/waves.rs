//! `brine --waves`: runs a job as a rollout.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use brine_matchers::TargetSpec;
use brine_runtime::cli::UsageError;
use brine_runtime::output::Printer;
use brine_runtime::terminal::sanitize_lines;
use brine_runtime::{python, yaml};
use brine_wire::Call;
use brine_wire::value::{Map, Value, text};

use super::connection::Connection;
use super::run_display::RunDisplay;
use super::stored_run;
use crate::api::request::Request;
use crate::automation::runs::RunUpdate;

#[derive(clap::Args)]
#[command(next_help_heading = "Rollouts")]
pub(super) struct WaveFlags {
    /// Run in waves of these sizes, such as 1,10%,50%, as a stored run. The last size repeats
    #[arg(long, value_name = "SIZES", conflicts_with_all = ["batching", "subset", "queue", "batch_wait", "failhard"])]
    waves: Option<String>,
    /// Stop once more targets than this have failed, such as 2 or 5% [default: 0]
    #[arg(long, value_name = "SIZE", requires = "waves")]
    max_failures: Option<String>,
    /// Give a wave at most its share of each value of this grain
    #[arg(long, value_name = "GRAIN", requires = "waves")]
    spread_by: Option<String>,
    /// Run this for each target first, such as '{tgt: lb1, fun: cmd.run, arg: [drain $target]}'
    #[arg(long, value_name = "HOOK", requires = "waves", value_parser = hook)]
    before: Option<Value>,
    /// Judge each target by this, such as '{fun: service.status, arg: [app]}'
    #[arg(long, value_name = "HOOK", requires = "waves", value_parser = hook)]
    check: Option<Value>,
    /// Run this for each target that has passed
    #[arg(long, value_name = "HOOK", requires = "waves", value_parser = hook)]
    after: Option<Value>,
    /// If the rollout stops, apply these comma-separated SLS files to all that it has touched
    #[arg(long, value_name = "SLS", requires = "waves")]
    rollback: Option<String>,
    /// Take a unit down even if that costs its plan the quorum
    #[arg(long, requires = "waves")]
    ignore_quorum: bool,
}

impl WaveFlags {
    /// The arguments of `salt.rollout`, if there is to be one.
    pub(super) fn options(self, timeout: Option<Duration>) -> Option<Map> {
        let options: [(&str, Value); 9] = [
            ("waves", self.waves?.into()),
            ("max_failures", self.max_failures.into()),
            ("spread_by", self.spread_by.into()),
            ("before", self.before.into()),
            ("check", self.check.into()),
            ("after", self.after.into()),
            ("rollback", self.rollback.into()),
            ("ignore_quorum", self.ignore_quorum.then_some(true).into()),
            ("timeout", timeout.map(|it| it.as_secs_f64()).into()),
        ];
        Some(options.into_iter().filter(|(_, value)| !value.is_null()).collect())
    }
}

/// Prints each target's return, as a job does.
pub(super) fn run(
    (spec, call, options): (TargetSpec, Call, Map),
    detaches: bool,
    master: &Connection,
    mut printer: Printer,
) -> Result<ExitCode> {
    let request = Request::Rollout { spec, call, options };
    if detaches {
        match master.send::<RunUpdate>(&request)?.next_item()? {
            Some(RunUpdate::View(view)) => {
                writeln!(printer.raw(), "Executed command with job ID: {}", view.summary.jid)?;
            }
            Some(RunUpdate::Return(json)) => return Err(refusal(&text::decode(&json)?).into()),
            None => bail!("the master started no run"),
        }
        printer.flush()?;
        return Ok(ExitCode::SUCCESS);
    }
    let mut display = RunDisplay::new(&printer);
    let ended = stored_run::follow(master, &request, &mut |view| display.show(view));
    display.finish(ended, |ended| {
        let Some(view) = &ended.view else { return Err(refusal(&ended.answer).into()) };
        let result = first_value(first_value(&ended.answer["data"]));
        let (changes, comment) = (&result["changes"], python::text(&result["comment"]));
        let has_succeeded = ended.answer["retcode"] == 0;
        match (view.summary.test, printer.format()) {
            (true, None) => writeln!(printer.raw(), "{}", sanitize_lines(&comment))?,
            (true, Some(_)) => printer.print(changes)?,
            (false, _) if changes["ret"].is_object() => printer.print(&changes["ret"])?,
            (false, _) => {}
        }
        printer.flush()?;
        if has_succeeded && !view.summary.test {
            eprintln!("{}", sanitize_lines(&comment));
        }
        Ok(if has_succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    })
}

fn hook(text: &str) -> Result<Value, String> {
    let value = yaml::load(text).map_err(|error| error.to_string())?;
    let advice = "write a map, such as '{fun: service.status, arg: [app]}'";
    if value.is_object() { Ok(value) } else { Err(advice.into()) }
}

/// Why the step did not compile.
fn refusal(answer: &Value) -> UsageError {
    let errors = first_value(&answer["data"]).as_array().into_iter().flatten();
    UsageError(Vec::from_iter(errors.map(python::text)).join("; "))
}

/// The first value of a map. Anything else stands for itself.
fn first_value(map: &Value) -> &Value {
    map.as_object().and_then(|map| map.values().next()).unwrap_or(map)
}
