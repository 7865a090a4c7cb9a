//! The `brine-call` command line.

mod doctor_report;
mod overrides;
mod resources;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use brine_python::Kind;
use brine_runtime::arguments::ArgumentFlags;
use brine_runtime::cli::{self, CommonFlags, UsageError};
use brine_runtime::config::Role;
use brine_runtime::daemon::{self, Signals};
use brine_runtime::function::Return;
use brine_runtime::logging::Program;
use brine_runtime::output::OutputFlags;
use brine_wire::Call;
use brine_wire::value::json;
use clap::Parser;

use self::overrides::OverrideFlags;
use self::resources::ResourceFlags;
use crate::daemon::Config;
use crate::exec::{self, CallContext, Process};
use crate::jobs::call_report;
use crate::modules::doctor::DOCTOR;
use crate::modules::resource::PREVIEW;
use crate::states::declared_states;

/// The key under which the return is printed.
const LOCAL: &str = "local";

const INTERRUPTED: u8 = 130;

/// Time for a state run's thread to kill its command and remove its temporary files.
const CLEANUP_DELAY: Duration = Duration::from_millis(300);

/// Runs one function on this host, with or without the daemon
#[derive(Parser)]
#[command(name = "brine-call", version)]
struct Flags {
    #[command(flatten)]
    common: CommonFlags,
    #[command(flatten)]
    output: OutputFlags,
    /// Use no master
    #[arg(long)]
    local: bool,
    #[command(flatten)]
    overrides: OverrideFlags,
    #[command(flatten)]
    parsing: ArgumentFlags,
    /// How long to wait for a master that does not respond
    #[arg(short, long, value_name = "SECONDS", default_value = "2", value_parser = cli::seconds)]
    timeout: Duration,
    /// Exit with the function's own retcode, and not with 1 for every failure
    #[arg(long)]
    retcode_passthrough: bool,
    /// Keep this run out of the master's job cache and events
    #[arg(long)]
    no_return_event: bool,
    /// Such as event.send
    function: String,
    /// Its arguments, as VALUE or NAME=VALUE
    #[arg(allow_negative_numbers = true)]
    arguments: Vec<String>,
    #[command(flatten)]
    resources: ResourceFlags,
}

pub fn main() -> Result<ExitCode> {
    if let Some(status) = brine_convert::run_if_requested() {
        return Ok(status);
    }
    if let Some(outcome) = super::agent::run_if_requested() {
        return outcome;
    }
    let flags: Flags = cli::parse();
    let mut settings = flags.common.start(Role::Minion, Program::Client)?;
    flags.overrides.apply(&mut settings, flags.local)?;
    let config = Config::read(settings)?;
    let local = flags.local || config.exec.masters.are_disabled;
    if flags.overrides.has_roots() && !local && !config.exec.pillar.is_local() {
        let why = "--file-root and --pillar-root need --local, or the master's files would be used";
        bail!(UsageError(why.into()));
    }
    let target = flags.resources.target(&config.exec.nodegroups.get())?;
    let mut printer = flags.output.open(Some(&flags.function), config.output.clone())?;
    let call = flags.parsing.parse(&flags.function, &flags.arguments)?;
    let process = Process::OneShot { local, timeout: flags.timeout };
    let states = declared_states();
    config.exec.disabled.remove_from(&config.functions, &states);
    let ctx = CallContext::new(config.exec, config.functions, states, process);
    let status = daemon::run(1, async {
        if let Some(target) = target {
            return resources::run(target, call, ctx, printer).await.map(Some);
        }
        let Some(outcome) = run_until_signal(call.clone(), ctx.clone()).await? else {
            return Ok(None);
        };
        let is_reported = !local && !flags.no_return_event;
        let report = is_reported.then(|| call_report::build(call, &outcome)).flatten();
        let text = match flags.function.as_str() {
            _ if printer.format().is_some() => None,
            DOCTOR => doctor_report::render(&outcome.value),
            PREVIEW if outcome.retcode == 0 => outcome.value.as_str().map(str::to_owned),
            _ => None,
        };
        match text {
            Some(text) => printer.raw().write_all(text.as_bytes())?,
            None => printer.print(&json!({LOCAL: outcome.value}))?,
        }
        printer.flush()?;
        if let Some(report) = report {
            call_report::send(report, &ctx).await;
        }
        Ok(Some(exit_status(outcome.retcode)))
    })?;
    let Some(status) = status else { return Ok(INTERRUPTED.into()) };
    Ok(if flags.retcode_passthrough { status } else { status.min(1) }.into())
}

/// Runs the function, and returns `None` if a signal interrupts it. Signals are caught because a
/// command runs in its own session, and would outlive this process.
async fn run_until_signal(call: Call, ctx: CallContext) -> Result<Option<Return>> {
    let runs_commands = ["cmd.", "pkg.", "state."].iter().any(|it| call.function.starts_with(it));
    if !runs_commands && ctx.is_surely_builtin(Kind::Modules, &call.function) {
        return Ok(Some(exec::run(call, ctx).await));
    }
    let mut signals = Signals::catch()?;
    tokio::select! {
        outcome = exec::run(call, ctx) => return Ok(Some(outcome)),
        () = signals.stop() => {}
    }
    tokio::time::sleep(CLEANUP_DELAY).await;
    Ok(None)
}

/// Truncates a retcode to an eight-bit exit status, without turning a failure into 0.
fn exit_status(retcode: i32) -> u8 {
    (retcode as u8).max((retcode != 0).into())
}
