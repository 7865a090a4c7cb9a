//! The `brine-run` command.

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::Result;
use brine_runtime::arguments::ArgumentFlags;
use brine_runtime::cli::{self, CommonFlags};
use brine_runtime::config::Settings;
use brine_runtime::output::{Format, LargeMap, OutputFlags};
use brine_wire::Call;
use brine_wire::value::{Map, Value, json};
use clap::Parser;

use super::connection::{Connection, RemoteFlags};
use super::run_display::RunDisplay;
use super::{statement, stored_run};
use crate::api::StartedRunner;
use crate::api::request::{Request, RunRequest};
use crate::api::runners::{RUNNERS, ReplyItem};
use crate::automation::runs::{Control, RunView};
use crate::content::python::RunnerOptions;

/// Runs a function on the master
#[derive(Parser)]
#[command(name = "brine-run", version)]
struct Flags {
    #[command(flatten)]
    common: CommonFlags,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    parsing: ArgumentFlags,
    /// Describe the functions, or those whose name starts with FUNCTION
    #[arg(short = 'd', long, alias = "documentation")]
    doc: bool,
    /// Start the function on the master, print its jid, and do not wait
    #[arg(long = "async", conflicts_with = "doc")]
    is_async: bool,
    /// Such as resource.count
    #[arg(required_unless_present = "doc")]
    function: Option<String>,
    /// Its arguments, as VALUE or NAME=VALUE
    #[arg(allow_negative_numbers = true)]
    arguments: Vec<String>,
    #[command(flatten)]
    remote: RemoteFlags,
}

pub fn main() -> Result<ExitCode> {
    let flags: Flags = cli::parse_from(statement::command_line());
    let settings = flags.common.start_master_client()?;
    let master = flags.remote.connection(&flags.common, &settings)?;
    let function = flags.function.unwrap_or_default();
    let mut printer = flags.output.open(None, settings.section()?)?;
    if flags.doc {
        printer.print(&documentation(&function, &settings, &master))?;
    } else if flags.is_async {
        let call = statement::runner_call(&flags.parsing, &function, &flags.arguments)?;
        let started: StartedRunner = master.send(&Request::RunAsync(call))?.only_item()?;
        printer.print(&json!({"jid": started.jid, "tag": started.tag}))?;
    } else if stored_run::is_about_a_run(&function) {
        let call = statement::runner_call(&flags.parsing, &function, &flags.arguments)?;
        let mut request = stored_run::request(call)?;
        if let Request::Runs(RunRequest::Status(jid) | RunRequest::Control(jid, _)) = request {
            let view: RunView = master.send(&request)?.only_item()?;
            let is_watched = std::io::stdout().is_terminal() && printer.format().is_none();
            if !is_watched
                || !matches!(request, Request::Runs(RunRequest::Control(_, Control::Resume)))
            {
                printer.print(&json!(view))?;
                printer.flush()?;
                return Ok(ExitCode::SUCCESS);
            }
            request = Request::Runs(RunRequest::Follow(jid));
        }
        let mut display = RunDisplay::new(&printer);
        let ended = stored_run::follow(&master, &request, &mut |view| display.show(view));
        printer = flags.output.open(Some("state.sls"), settings.section()?)?;
        return display
            .finish(ended, |ended| stored_run::print(&function, &ended.answer, &mut printer));
    } else {
        let call = statement::runner_call(&flags.parsing, &function, &flags.arguments)?;
        let wants_json = printer.format() == Some(Format::Json);
        let mut replies = master.send(&Request::Run { call, wants_json })?;
        let mut map = None::<LargeMap>;
        while let Some(item) = replies.next_item()? {
            match item {
                ReplyItem::Value(value) => printer.print(&value.0)?,
                ReplyItem::ReturnsOf(function) => {
                    printer = flags.output.open(Some(&function), settings.section()?)?;
                }
                ReplyItem::Text(_) if printer.format() == Some(Format::Quiet) => {}
                ReplyItem::Text(text) => printer.raw().write_all(text.as_bytes())?,
                ReplyItem::Entries(entries) => {
                    let map = map.get_or_insert_default();
                    entries
                        .into_iter()
                        .try_for_each(|(key, value)| map.add(key, value.0, &mut printer))?;
                }
            }
            if replies.is_drained() {
                printer.flush()?;
            }
        }
        map.map(|map| map.finish(&mut printer)).transpose()?;
    }
    printer.flush()?;
    Ok(ExitCode::SUCCESS)
}

fn documentation(prefix: &str, settings: &Settings, master: &Connection) -> Value {
    let texts = RUNNERS.entries().map(|runner| (runner.name, runner.documentation().into()));
    let mut all: Map = texts.collect();
    match with_custom_runners(settings, master) {
        Ok(Some(complete)) => all = complete,
        Ok(None) => {}
        Err(error) => tracing::warn!("the custom runners are left out: {error:#}"),
    }
    all.retain(|name, _| name.starts_with(prefix));
    all.into()
}

/// Asks the daemon, which has the state tree, if it may have custom runners.
fn with_custom_runners(settings: &Settings, master: &Connection) -> Result<Option<Map>> {
    if !master.is_remote() && !settings.section::<RunnerOptions>()?.runner_python {
        return Ok(None);
    }
    let call = Call { function: "doc.runner".into(), ..Call::default() };
    match master.send::<ReplyItem>(&Request::Run { call, wants_json: false })?.only_item()? {
        ReplyItem::Value(value) => Ok(value.0.as_object().cloned()),
        _ => Ok(None),
    }
}
