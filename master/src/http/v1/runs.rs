//! `/v1/runs`: starting, listing, following and controlling runs of an orchestration.

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::LOCATION;
use axum::response::IntoResponse;
use brine_wire::value::{Map, Value};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};

use super::answer::{self, Paged, send, text_of};
use super::failure::Outcome;
use super::input::{self, InBody, InPath, InQuery};
use crate::api::StartedRunner;
use crate::api::request::{Request, RunRequest};
use crate::automation::runs::{
    Control, RunList, RunQuery, RunStatus, RunSummary, RunUpdate, RunView,
};
use crate::http::caller::Caller;
use crate::http::state::Http;

/// The arguments of `state.orchestrate`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct NewRun {
    /// SLS files, with commas between them.
    #[schema(example = "orch.deploy")]
    mods: String,
    saltenv: Option<String>,
    pillarenv: Option<String>,
    #[schema(value_type = Option<Object>)]
    pillar: Option<Map>,
    test: Option<bool>,
}

/// Starts a run, and answers once it is stored.
///
/// Files that do not compile are refused with 422. The run's return will be in the job with its jid.
#[utoipa::path(
    post, path = "/v1/runs", tag = "runs", request_body = NewRun,
    responses((status = 202, description = "The run has started.", body = StartedRunner))
)]
pub(super) async fn start_run(
    State(http): State<Http>,
    caller: Caller,
    InBody(run): InBody<NewRun>,
) -> Outcome {
    let keywords = [
        ("saltenv", run.saltenv.map(Value::from)),
        ("pillarenv", run.pillarenv.map(Value::from)),
        ("pillar", run.pillar.map(Value::from)),
        ("test", run.test.map(Value::from)),
    ];
    let given: Map =
        keywords.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
    let call = input::call("state.orchestrate".into(), Some(vec![run.mods.into()]), Some(given));
    let reply = answer::start(&http, &caller, Request::RunAsync(call))?;
    let (started, _) = answer::only::<StartedRunner>(reply).await?;
    let location = [(LOCATION, format!("/v1/runs/{}", started.jid))];
    Ok((StatusCode::ACCEPTED, location, answer::json(started)).into_response())
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct ListParameters {
    #[param(inline)]
    status: Option<RunStatus>,
    /// A glob.
    user: Option<String>,
    /// A glob on the SLS files.
    name: Option<String>,
    /// An age such as `24h`, or a time.
    since: Option<String>,
    cursor: Option<String>,
    #[param(minimum = 1, maximum = 10000, default = 100)]
    limit: Option<usize>,
}

/// Lists the caller's runs, or with full rights all, newest first.
#[utoipa::path(
    get, path = "/v1/runs", tag = "runs", params(ListParameters),
    responses((status = 200, description = "One page.", body = Paged<RunSummary>))
)]
pub(super) async fn list_runs(
    State(http): State<Http>,
    caller: Caller,
    InQuery(query): InQuery<ListParameters>,
) -> Outcome {
    let request = Request::Runs(RunRequest::List(RunQuery {
        status: query.status,
        user: query.user,
        name: query.name,
        since: input::time(query.since)?,
        cursor: query.cursor,
        limit: input::limit(query.limit)?,
    }));
    let (RunList { runs, next }, warnings) = answer::only(send(&http, &caller, request)).await?;
    Ok(answer::json(Paged { items: runs, next, warnings }))
}

/// Gives a run, with each of its steps.
#[utoipa::path(
    get, path = "/v1/runs/{jid}", tag = "runs", params(("jid" = String, Path, pattern = "^[0-9]{20}$")),
    responses((status = 200, description = "The run.", body = RunView))
)]
pub(super) async fn get_run(
    State(http): State<Http>,
    caller: Caller,
    InPath(jid): InPath<String>,
) -> Outcome {
    view(&http, &caller, RunRequest::Status(input::jid(&jid)?)).await
}

/// Follows a run, as server-sent events whose data is the whole `RunView`.
#[utoipa::path(
    get, path = "/v1/runs/{jid}/stream", tag = "runs", params(("jid" = String, Path, pattern = "^[0-9]{20}$")),
    responses((status = 200, description = "A stream that ends with the run.", body = String, content_type = "text/event-stream"))
)]
pub(super) async fn follow_run(
    State(http): State<Http>,
    caller: Caller,
    InPath(jid): InPath<String>,
) -> Outcome {
    let jid = input::jid(&jid)?;
    // A stream takes what is not found for a cursor that is gone.
    view(&http, &caller, RunRequest::Status(jid)).await?;
    let reply = send(&http, &caller, Request::Runs(RunRequest::Follow(jid)));
    answer::events(&http, &caller, reply, write).await
}

fn write(update: RunUpdate, text: &mut String) {
    if let RunUpdate::View(view) = update {
        text.extend(["data: ", &text_of(view), "\n\n"]);
    }
}

/// Holds a run before its next step or wave.
#[utoipa::path(
    post, path = "/v1/runs/{jid}/pause", tag = "runs", params(("jid" = String, Path, pattern = "^[0-9]{20}$")),
    responses((status = 200, description = "It is paused.", body = RunView))
)]
pub(super) async fn pause_run(
    State(http): State<Http>,
    caller: Caller,
    InPath(jid): InPath<String>,
) -> Outcome {
    view(&http, &caller, RunRequest::Control(input::jid(&jid)?, Control::Pause)).await
}

/// Lets a paused run go on, or takes a failed or cancelled one on from the steps that did not succeed.
#[utoipa::path(
    post, path = "/v1/runs/{jid}/resume", tag = "runs", params(("jid" = String, Path, pattern = "^[0-9]{20}$")),
    responses((status = 200, description = "It goes on.", body = RunView))
)]
pub(super) async fn resume_run(
    State(http): State<Http>,
    caller: Caller,
    InPath(jid): InPath<String>,
) -> Outcome {
    view(&http, &caller, RunRequest::Control(input::jid(&jid)?, Control::Resume)).await
}

/// Ends a run. What is running on a minion continues.
#[utoipa::path(
    post, path = "/v1/runs/{jid}/cancel", tag = "runs", params(("jid" = String, Path, pattern = "^[0-9]{20}$")),
    responses((status = 200, description = "It is cancelled, or had ended.", body = RunView))
)]
pub(super) async fn cancel_run(
    State(http): State<Http>,
    caller: Caller,
    InPath(jid): InPath<String>,
) -> Outcome {
    view(&http, &caller, RunRequest::Control(input::jid(&jid)?, Control::Cancel)).await
}

async fn view(http: &Http, caller: &Caller, request: RunRequest) -> Outcome {
    let reply = answer::start::<RunView>(http, caller, Request::Runs(request))?;
    Ok(answer::json(answer::only(reply).await?.0))
}
