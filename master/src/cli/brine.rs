//! The `brine` command.

use std::process::ExitCode;

use anyhow::Result;
use brine_matchers::TargetSpec;
use brine_runtime::arguments::{ArgumentFlags, compound};
use brine_runtime::cli::{self, CommonFlags, UsageError};
use brine_runtime::output::{OutputFlags, Printer};
use brine_runtime::table::Columns;
use brine_wire::Call;
use clap::Parser;
use clap::builder::NonEmptyStringValueParser;

use super::connection::{Connection, RemoteFlags};
use super::job::{self, JobFlags};
use super::statement;
use super::target_flags::TargetFlags;
use super::waves::{self, WaveFlags};
use crate::api::request::Request;
use crate::query::fleet::Explanation;

/// Runs a function on the minions and resources that a target selects
#[derive(Parser)]
#[command(name = "brine", version)]
struct Flags {
    /// A glob on ids, unless a flag says otherwise
    target: String,
    /// Such as test.ping, or several with commas between them
    #[arg(required_unless_present_any = ["preview_target", "explain"])]
    function: Option<String>,
    /// Its arguments, as VALUE or NAME=VALUE
    #[arg(allow_negative_numbers = true)]
    arguments: Vec<String>,
    /// What separates the arguments of one function from those of the next
    #[arg(long, value_name = "TEXT", default_value = ",", value_parser = NonEmptyStringValueParser::new())]
    args_separator: String,
    #[command(flatten)]
    parsing: ArgumentFlags,
    /// List what the target selects, and run nothing
    #[arg(long)]
    preview_target: bool,
    /// For each term of the target, show the number of matches, how it was evaluated and how long that took
    #[arg(long, conflicts_with = "preview_target")]
    explain: bool,
    #[command(flatten)]
    common: CommonFlags,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    kind: TargetFlags,
    #[command(flatten)]
    job: JobFlags,
    #[command(flatten)]
    waves: WaveFlags,
    #[command(flatten)]
    remote: RemoteFlags,
}

pub fn main() -> Result<ExitCode> {
    let flags: Flags = cli::parse_from(statement::command_line());
    let settings = flags.common.start_master_client()?;
    let master = flags.remote.connection(&flags.common, &settings)?;
    let function = flags.function.as_deref().filter(|_| !flags.preview_target && !flags.explain);
    let mut printer = flags.output.open(function, settings.section()?)?;
    let call = function.map(|function| flags.call(function)).transpose()?;
    let spec = flags.kind.spec(flags.target);
    match call {
        Some(call) => {
            return match flags.waves.options(flags.job.timeout) {
                Some(options) => {
                    waves::run((spec, call, options), flags.job.detach, &master, printer)
                }
                None => job::run(spec, call, flags.job, (&settings, &master), printer),
            };
        }
        None if flags.explain => explain(spec, &master, &mut printer)?,
        None => preview(spec, &master, &mut printer)?,
    }
    Ok(ExitCode::SUCCESS)
}

impl Flags {
    fn call(&self, function: &str) -> Result<Call, UsageError> {
        let names = Vec::from_iter(function.split(','));
        if names.len() == 1 {
            return self.parsing.parse(function, &self.arguments);
        } else if names.contains(&"") {
            return Err(UsageError(format!("a function's name is missing in {function:?}")));
        }
        let groups = compound::divide_words(&self.arguments, names.len(), &self.args_separator)?;
        let calls = names.iter().zip(&groups).map(|(name, words)| self.parsing.parse(name, words));
        Ok(compound::join(&calls.collect::<Result<Vec<_>, _>>()?))
    }
}

fn preview(spec: TargetSpec, master: &Connection, printer: &mut Printer) -> Result<()> {
    let mut replies = master.send::<String>(&Request::Preview(spec))?;
    // Fetch the first item before printing, so that a rejected target prints nothing.
    let mut item = replies.next_item()?;
    printer.begin_list()?;
    while let Some(labels) = item {
        labels.split_terminator('\n').try_for_each(|label| printer.list_text(label))?;
        item = replies.next_item()?;
    }
    Ok(printer.end_list()?)
}

fn explain(spec: TargetSpec, master: &Connection, printer: &mut Printer) -> Result<()> {
    let rows: Vec<Explanation> = master.send(&Request::Explain(spec))?.only_item()?;
    if printer.format().is_some() {
        return Ok(printer.print(&brine_wire::value::to_value(rows)?)?);
    }
    let header = ["term", "count", "answered by", "time"].map(str::to_owned).to_vec();
    let rows = rows
        .into_iter()
        .map(|row| vec![row.term, row.count.to_string(), row.how, format!("{:.3} ms", row.ms)]);
    let table = Columns::default().write(&Vec::from_iter([header].into_iter().chain(rows)));
    printer.raw().write_all(table.as_bytes())?;
    Ok(printer.flush()?)
}
