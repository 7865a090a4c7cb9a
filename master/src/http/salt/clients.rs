//! Makes a lowstate's call, and writes its result in the shape of salt-api's client for it.

use brine_access::Principal;
use brine_wire::Call;
use brine_wire::minion::jobs::Jid;
use brine_wire::value::{Value, json, text};

use super::answer::Writer;
use super::lowstate::Action;
use crate::api::request::Request;
use crate::api::runners::{self, ReplyItem};
use crate::api::wheel::WheelCall;
use crate::api::{ApiError, Client, ErrorKind, Reply, StartedRunner};
use crate::http::error::HttpError;
use crate::http::settings::ClientKind;
use crate::jobs::{Progress, TargetStatus, parse_return};

/// Writes the result as members of the open list: one, or for a batch one for each target. Returns
/// the id of a job that it has not waited for.
pub(super) async fn run(
    client: &Client,
    principal: Principal,
    action: Action,
    out: &mut Writer,
) -> Result<Option<Jid>, HttpError> {
    match action {
        Action::Job { request, client: ClientKind::LocalAsync, .. } => {
            return Ok(start_job(client, principal, request, out).await?);
        }
        Action::Job { request, client: kind, full_return } => {
            let is_batch = kind == ClientKind::LocalBatch;
            job(client.send(principal, request), is_batch, full_return, out).await?;
        }
        Action::Runner { call, full_return } => {
            runner(client, principal, call, full_return, out).await?;
        }
        Action::RunnerAsync(call) => {
            let started: StartedRunner =
                client.send(principal, Request::RunAsync(call)).only_item().await?;
            out.value(&json!(started));
        }
        // A wheel function is quick, so even an asynchronous call reports its refusal.
        Action::Wheel { call, is_async } => {
            let outcome = wheel(client, principal, call).await?;
            out.value(&match is_async {
                true => json!({"tag": outcome["tag"], "jid": outcome["data"]["jid"]}),
                false => outcome,
            });
        }
    }
    out.flush().await;
    Ok(None)
}

/// salt-api's `{tag, data}`.
pub(super) async fn wheel(
    client: &Client,
    principal: Principal,
    call: Call,
) -> Result<Value, ApiError> {
    let (call, user) = (WheelCall::new(call), principal.user().into_owned());
    let result =
        match client.send::<ReplyItem>(principal, Request::Wheel(call.clone())).only_item().await {
            Ok(ReplyItem::Value(value)) => Ok(value.0),
            Ok(_) => Ok(Value::Null),
            Err(error) if is_result(&error, false) => Err(error.message),
            Err(error) => return Err(error),
        };
    Ok(call.outcome(&user, result))
}

/// Whether a failure is the function's own. salt-api answers with it as the function's result, and
/// with a status of 200.
fn is_result(error: &ApiError, includes_usage: bool) -> bool {
    match error.kind {
        ErrorKind::Denied | ErrorKind::Limit | ErrorKind::TooLarge | ErrorKind::Unavailable => {
            false
        }
        ErrorKind::Usage => includes_usage,
        ErrorKind::NotFound | ErrorKind::NoTargets | ErrorKind::Other => true,
    }
}

async fn start_job(
    client: &Client,
    principal: Principal,
    request: Request,
    out: &mut Writer,
) -> Result<Option<Jid>, ApiError> {
    let mut job = match client.start_job(principal, request).await {
        Err(error) if error.kind == ErrorKind::NoTargets => {
            out.open_map().close();
            return Ok(None);
        }
        started => started?,
    };
    out.open_map().key("jid").value(&job.jid.to_string().into()).key("minions").open_list();
    while let Some(labels) = job.next_targets().await? {
        for label in labels {
            out.value(&label.into());
        }
        out.flush().await;
    }
    out.close().close();
    Ok(Some(job.jid))
}

async fn job(
    mut reply: Reply<Progress>,
    is_batch: bool,
    full_return: bool,
    out: &mut Writer,
) -> Result<(), ApiError> {
    let write = |out: &mut Writer, label: &str, value: Value| {
        match is_batch {
            true => out.open_map().key(label).value(&value).close(),
            false => out.key(label).value(&value),
        };
    };
    if !is_batch {
        out.open_map();
    }
    let mut jid = String::new();
    loop {
        match reply.next_item().await {
            Ok(Some(Progress::Started(started, header))) => {
                jid = started.to_string();
                for id in &header.unknown {
                    write(out, id, "Minion did not return. [No such minion]".into());
                }
            }
            Ok(Some(Progress::Outcomes(outcomes))) => {
                for (label, status) in outcomes {
                    let value = match status {
                        TargetStatus::Returned(retcode, json) if full_return => {
                            json!({"ret": parse_return(&json), "retcode": retcode, "jid": jid})
                        }
                        TargetStatus::Returned(_, json) => parse_return(&json),
                        TargetStatus::Missing(_) => false.into(),
                        TargetStatus::Skipped(_) => continue,
                    };
                    write(out, &label, value);
                }
            }
            Err(error) if error.kind != ErrorKind::NoTargets => return Err(error),
            Ok(None) | Err(_) => break,
        }
        out.warnings.append(&mut reply.warnings);
        out.flush().await;
    }
    out.warnings.append(&mut reply.warnings);
    if !is_batch {
        out.close();
    }
    Ok(())
}

/// What has been written of a runner's result.
#[derive(PartialEq)]
enum Written {
    Nothing,
    Whole,
    /// The start of a map, a list or a string.
    Start,
}

async fn runner(
    client: &Client,
    principal: Principal,
    call: Call,
    full_return: bool,
    out: &mut Writer,
) -> Result<(), ApiError> {
    let (function, user) = (call.function.clone(), principal.user().into_owned());
    // Unless `format` says otherwise, a runner's text is JSON Lines, which become a list.
    let has_rows =
        function != "state.event" && call.kwargs.iter().all(|(name, _)| name != "format");
    let asked_jid = call.kwargs.iter().find(|(name, _)| name == "jid").map(|(_, jid)| jid);
    let asked_jid = asked_jid.or(call.args.first()).map(|jid| jid.value.clone());
    let jid = client.new_jid();
    let mut reply = client.send::<ReplyItem>(principal, Request::RunWithJid(call, jid));
    if full_return {
        out.open_map().key("data").open_map().key("return");
    }
    let mut written = Written::Nothing;
    let failure = loop {
        let item = match reply.next_item().await {
            Ok(Some(item)) => item,
            Ok(None) => break None,
            Err(error)
                if written != Written::Start && is_result(&error, runners::exists(&function)) =>
            {
                break Some(error);
            }
            Err(error) => return Err(error),
        };
        match item {
            ReplyItem::ReturnsOf(_) => {}
            item => written = write_item(item, written == Written::Nothing, has_rows, out),
        }
        out.flush().await;
    };
    out.warnings.append(&mut reply.warnings);
    match (written, &failure) {
        (Written::Start, _) => _ = out.close(),
        (Written::Whole, _) => {}
        (Written::Nothing, None) => _ = out.value(&Value::Null),
        (Written::Nothing, Some(error)) => {
            _ = out.value(&failed_result(&function, asked_jid, error))
        }
    }
    if full_return {
        out.key("success").value(&failure.is_none().into());
        out.key("fun").value(&format!("runner.{function}").into());
        out.key("user").value(&user.into()).key("jid").value(&jid.to_string().into()).close();
        out.key("tag").value(&format!("salt/run/{jid}/ret").into()).close();
    }
    Ok(())
}

fn write_item(item: ReplyItem, is_first: bool, has_rows: bool, out: &mut Writer) -> Written {
    match item {
        ReplyItem::Value(value) => {
            out.value(&value.0);
            return Written::Whole;
        }
        ReplyItem::Entries(entries) => {
            if is_first {
                out.open_map();
            }
            for (key, value) in entries {
                out.key(&key).value(&value.0);
            }
        }
        ReplyItem::Text(lines) if has_rows => {
            if is_first {
                out.open_list();
            }
            for line in lines.lines() {
                out.value(&text::parse(line).unwrap_or_else(|_| line.into()));
            }
        }
        ReplyItem::Text(piece) => out.string_piece(&piece, is_first),
        ReplyItem::ReturnsOf(_) => {}
    }
    Written::Start
}

/// Clients poll for a job that is not in the cache, and expect a map.
fn failed_result(function: &str, jid: Option<Value>, error: &ApiError) -> Value {
    match (function, error.kind) {
        ("jobs.lookup_jid", ErrorKind::NotFound) => json!({}),
        ("jobs.list_job", ErrorKind::NotFound | ErrorKind::Usage) => {
            json!({"jid": jid, "Error": error.message, "StartTime": "", "Result": {}})
        }
        _ => format!("Exception occurred in runner {function}: {error}").into(),
    }
}
