//! Follows a run to its end. The run does not depend on this client, which may leave or lose its master.

use std::process::ExitCode;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use brine_orchestration::return_of;
use brine_runtime::arguments::bind;
use brine_runtime::cli::UsageError;
use brine_runtime::ipc::Replies;
use brine_runtime::output::{Format, Printer};
use brine_wire::Call;
use brine_wire::minion::jobs::Jid;
use brine_wire::value::{Value, text};
use nix::sys::signal::{SigSet, Signal};
use serde::Deserialize;

use super::connection::Connection;
use super::interrupt::INTERRUPTED;
use crate::api::request::{Request, RunRequest};
use crate::automation::runs::{Control, RunUpdate, RunView, starts_run};

const WATCH: &str = "state.orchestrate_watch";

/// How long the client waits for a master that has gone.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(30);

const RETRY_DELAY: Duration = Duration::from_millis(250);

pub(super) struct Ended {
    /// The return of `state.orchestrate`.
    pub(super) answer: Value,
    /// `None` if it did not compile.
    pub(super) view: Option<RunView>,
}

/// Whether the function starts a run, or names one.
pub(super) fn is_about_a_run(function: &str) -> bool {
    starts_run(function) || request_by_jid(function).is_some()
}

/// The request for a call that [`is_about_a_run`].
pub(super) fn request(call: Call) -> Result<Request> {
    #[derive(Deserialize)]
    struct Named {
        jid: String,
    }

    let Some(request) = request_by_jid(&call.function) else { return Ok(Request::StartRun(call)) };
    let Named { jid } = bind(&call).map_err(|why| UsageError(format!("{why:#}")))?;
    Ok(Request::Runs(request(jid.parse::<Jid>().map_err(UsageError)?)))
}

/// Unlike the runners, these need no rule, so whoever has started a rollout can control it.
fn request_by_jid(function: &str) -> Option<fn(Jid) -> RunRequest> {
    let request: fn(Jid) -> RunRequest = match function {
        WATCH => RunRequest::Follow,
        "state.orchestrate_status" => RunRequest::Status,
        "state.orchestrate_pause" => |jid| RunRequest::Control(jid, Control::Pause),
        "state.orchestrate_resume" => |jid| RunRequest::Control(jid, Control::Resume),
        "state.orchestrate_cancel" => |jid| RunRequest::Control(jid, Control::Cancel),
        _ => return None,
    };
    Some(request)
}

/// Sends a request whose reply is [`RunUpdate`]s, and passes each view to `show`. Call this before
/// starting any other thread.
pub(super) fn follow(
    master: &Connection,
    request: &Request,
    show: &mut dyn FnMut(&RunView),
) -> Result<Ended> {
    let known_jid = detach_on_interrupt()?;
    let (mut replies, mut last) = (master.send::<RunUpdate>(request)?, None::<RunView>);
    loop {
        let mut has_answered = false;
        let read = read(&mut replies, &mut |view: RunView| {
            known_jid.get_or_init(|| view.summary.jid.clone());
            show(&view);
            (last, has_answered) = (Some(view), true);
        });
        let (error, jid) = match (read, known_jid.get()) {
            (Ok(answer), _) => return Ok(Ended { answer, view: last }),
            (Err(error), None) => return Err(error),
            (Err(error), Some(jid)) => (error, jid),
        };
        let advice =
            || format!("cannot follow the run, which goes on; see: brine-run {WATCH} {jid}");
        if !has_answered {
            return Err(error.context(advice()));
        }
        tracing::warn!("{error:#}; waiting for the master, where run {jid} goes on");
        replies =
            reconnect(master, jid.parse::<Jid>().map_err(UsageError)?).with_context(advice)?;
    }
}

/// Prints the function's return, and gives the exit status. `printer` must have been opened for a state
/// function.
pub(super) fn print(function: &str, answer: &Value, printer: &mut Printer) -> Result<ExitCode> {
    match printer.format() {
        None | Some(Format::Highstate) => printer.print(&answer["data"])?,
        Some(_) => printer.print(&return_of(function, answer.clone()))?,
    }
    printer.flush()?;
    Ok(if answer["retcode"].as_u64() == Some(0) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn read(replies: &mut Replies<RunUpdate>, on_view: &mut dyn FnMut(RunView)) -> Result<Value> {
    let mut json = String::new();
    while let Some(update) = replies.next_item()? {
        match update {
            RunUpdate::View(view) => on_view(*view),
            RunUpdate::Return(piece) => json.push_str(&piece),
        }
    }
    Ok(text::decode(&json)?)
}

fn reconnect(master: &Connection, jid: Jid) -> Result<Replies<RunUpdate>> {
    let began = Instant::now();
    loop {
        std::thread::sleep(RETRY_DELAY);
        match master.send(&Request::Runs(RunRequest::Follow(jid))) {
            Err(_) if began.elapsed() < RECONNECT_TIMEOUT => {}
            sent => return sent,
        }
    }
}

/// Returns the place for the run's jid.
fn detach_on_interrupt() -> Result<Arc<OnceLock<String>>> {
    let (signals, known_jid) = (SigSet::from(Signal::SIGINT), Arc::new(OnceLock::<String>::new()));
    signals.thread_block()?;
    let jid = known_jid.clone();
    std::thread::spawn(move || {
        let _ = signals.wait();
        match jid.get() {
            Some(jid) => eprintln!(
                "\nThe run continues.\n  Watch it:  brine-run {WATCH} {jid}\n  \
                 Cancel it: brine-run state.orchestrate_cancel {jid}"
            ),
            None => eprintln!("\nThe run may have started. See: brine-run state.orchestrate_list"),
        }
        std::process::exit(INTERRUPTED);
    });
    Ok(known_jid)
}
