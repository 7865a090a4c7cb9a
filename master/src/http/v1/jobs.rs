//! `/v1/jobs`: starting, listing, reading and cancelling jobs.

use std::time::Duration;

use axum::extract::State;
use axum::http::header::LOCATION;
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use brine_matchers::TargetSpec;
use brine_wire::minion::jobs::JobMeta;
use brine_wire::value::{Map, Value};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::answer::{self, List, Listed, Paged, send, text_of};
use super::failure::{Failure, Outcome};
use super::input::{self, InBody, InPath, InQuery, TargetType};
use crate::api::request::Request;
use crate::api::typed::{Job, Return, Typed};
use crate::http::caller::Caller;
use crate::http::state::Http;
use crate::jobs::{
    BatchSize, IdempotencyKey, JobList, JobOptions, JobOutcome, JobQuery, JobRequest, ListedJob,
    Progress,
};

const DEFAULT_TIMEOUT: f64 = 5.0;
const MIN_TIMEOUT: f64 = 0.5;
const MAX_SECONDS: f64 = 31_622_400.0;
const MAX_SUBSET: f64 = 1e9;
const MAX_KEY_BYTES: usize = 255;

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct NewJob {
    /// A list has commas between its ids.
    #[schema(example = "web*")]
    tgt: String,
    /// `glob` by default.
    tgt_type: Option<TargetType>,
    #[schema(example = "test.ping")]
    fun: String,
    /// Passed as they are: no text is read as YAML, or as `name=value`.
    arg: Option<Vec<Value>>,
    #[schema(value_type = Option<Object>)]
    kwarg: Option<Map>,
    /// The seconds that a minion has to claim the job, by default 5. Running jobs do not time out.
    #[schema(minimum = 0.5, maximum = 31622400)]
    timeout: Option<f64>,
    /// The seconds for which the job waits for minions that are not connected.
    #[schema(minimum = 0, maximum = 31622400)]
    queue: Option<f64>,
    batch: Option<Batch>,
    /// The seconds between one target's end and the next one's start, in a batch.
    #[schema(minimum = 0, maximum = 31622400)]
    batch_wait: Option<f64>,
    /// Starts no further targets of a batch once one has failed.
    failhard: Option<bool>,
    /// Runs on only this many of the targets, chosen at random.
    #[schema(value_type = Option<u64>, minimum = 1, maximum = 1000000000)]
    subset: Option<f64>,
}

/// The most targets that run at a time: a number, or a share such as `25%`.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "batch must be a number, or a share such as \"25%\"")]
enum Batch {
    Targets(f64),
    Text(String),
}

#[derive(Serialize, ToSchema)]
struct StartedJob {
    jid: String,
    /// How many minions and resources it runs on.
    targets: u64,
    /// The listed ids that are neither a minion nor a resource.
    unknown: Vec<String>,
    warnings: Vec<String>,
}

impl NewJob {
    fn request(self, idempotency: Option<IdempotencyKey>) -> Outcome<Request> {
        let seconds = |name: &str, value: f64, least: f64| match value {
            _ if (least..=MAX_SECONDS).contains(&value) => Ok(Duration::from_secs_f64(value)),
            _ => {
                Err(Failure::usage(format!("{name} must be from {least} to {MAX_SECONDS} seconds")))
            }
        };
        let options = JobOptions {
            timeout: seconds("timeout", self.timeout.unwrap_or(DEFAULT_TIMEOUT), MIN_TIMEOUT)?,
            queue: self.queue.map(|queue| seconds("queue", queue, 0.0)).transpose()?,
            batch_wait: seconds("batch_wait", self.batch_wait.unwrap_or(0.0), 0.0)?,
            failhard: self.failhard == Some(true),
        };
        let batch = self.batch.map(|size| match size {
            Batch::Targets(count) => count.to_string().parse::<BatchSize>(),
            Batch::Text(text) => text.parse(),
        });
        let batch = batch.transpose().map_err(|why| Failure::invalid(format!("batch: {why}")))?;
        // To JSON Schema, 3.0 is an integer too.
        if self.subset.is_some_and(|it| it.fract() != 0.0 || !(1.0..=MAX_SUBSET).contains(&it)) {
            return Err(Failure::usage(format!(
                "subset must be a whole number from 1 to {MAX_SUBSET}"
            )));
        } else if batch.is_none() && (options.failhard || !options.batch_wait.is_zero()) {
            return Err(Failure::invalid("failhard and batch_wait need batch"));
        }
        let spec = TargetSpec::new(self.tgt_type.map(|it| it.0).unwrap_or_default(), self.tgt);
        // The decision fills this in.
        let meta = JobMeta {
            tgt: String::new(),
            tgt_type: String::new(),
            user: String::new(),
            dedup: None,
        };
        let (call, subset) =
            (input::call(self.fun, self.arg, self.kwarg), self.subset.map(|it| it as u64));
        let request = JobRequest { call, meta, options, batch, subset, idempotency };
        Ok(Request::Job { spec, request: request.into(), ticket: None })
    }
}

/// Starts a job, and answers once it is stored.
#[utoipa::path(
    post, path = "/v1/jobs", tag = "jobs", request_body = NewJob,
    params((
        "Idempotency-Key" = Option<String>, Header, nullable = false, max_length = 255,
        description = "A request with the same key and body, from the same user or token, starts \
            nothing and gives the first job, for as long as that is in the job cache. With another \
            body it is refused."
    )),
    responses((status = 202, description = "The job has started.", body = StartedJob))
)]
pub(super) async fn start_job(
    State(http): State<Http>,
    caller: Caller,
    headers: HeaderMap,
    InBody(job): InBody<NewJob>,
) -> Outcome {
    let key = input::header(&headers, "Idempotency-Key")?;
    if key.is_some_and(|key| key.len() > MAX_KEY_BYTES) {
        return Err(Failure::usage(format!(
            "Idempotency-Key is longer than {MAX_KEY_BYTES} bytes"
        )));
    }
    let account = caller.session.principal.account();
    let key = key.map(|key| IdempotencyKey::new(&account, key, text_of(&job).as_bytes()));
    let reply = answer::start::<Progress>(&http, &caller, job.request(key)?)?;
    let (Progress::Started(jid, header), warnings) = answer::only(reply).await? else {
        return Err(anyhow::anyhow!("the master started no job").into());
    };
    let unknown = header.unknown.iter().cloned().collect();
    let started = StartedJob { jid: jid.to_string(), targets: header.targets, unknown, warnings };
    let location = [(LOCATION, format!("/v1/jobs/{jid}"))];
    Ok((StatusCode::ACCEPTED, location, answer::json(started)).into_response())
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct ListParameters {
    /// A glob.
    user: Option<String>,
    /// A glob.
    fun: Option<String>,
    /// A glob on the target's text.
    tgt: Option<String>,
    /// An age such as `24h`, or a time.
    since: Option<String>,
    /// An age or a time.
    until: Option<String>,
    #[param(inline)]
    outcome: Option<JobOutcome>,
    cursor: Option<String>,
    #[param(minimum = 1, maximum = 10000, default = 100)]
    limit: Option<usize>,
}

/// Lists the job cache, newest first.
#[utoipa::path(
    get, path = "/v1/jobs", tag = "jobs", params(ListParameters),
    responses((status = 200, description = "One page.", body = Paged<ListedJob>))
)]
pub(super) async fn list_jobs(
    State(http): State<Http>,
    caller: Caller,
    InQuery(query): InQuery<ListParameters>,
) -> Outcome {
    let request = Request::ListJobs(JobQuery {
        user: query.user,
        fun: query.fun,
        target: query.tgt,
        since: input::time(query.since)?,
        until: input::time(query.until)?,
        outcome: query.outcome,
        cursor: query.cursor,
        limit: input::limit(query.limit)?,
    });
    let (JobList { jobs, next }, warnings) = answer::only(send(&http, &caller, request)).await?;
    Ok(answer::json(Paged { items: jobs, next, warnings }))
}

/// Gives a job, with the number of its targets in each state.
#[utoipa::path(
    get, path = "/v1/jobs/{jid}", tag = "jobs", params(("jid" = String, Path, pattern = "^[0-9]{20}$")),
    responses((status = 200, description = "The job.", body = Job))
)]
pub(super) async fn get_job(
    State(http): State<Http>,
    caller: Caller,
    InPath(jid): InPath<String>,
) -> Outcome {
    let reply = send::<Job>(&http, &caller, Typed::Job(input::jid(&jid)?));
    Ok(answer::json(answer::only(reply).await?.0))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct PageParameters {
    cursor: Option<String>,
    #[param(minimum = 1, maximum = 10000, default = 100)]
    limit: Option<usize>,
}

/// Lists a job's targets by name, each with its return or with why it has none yet.
#[utoipa::path(
    get, path = "/v1/jobs/{jid}/returns", tag = "jobs",
    params(("jid" = String, Path, pattern = "^[0-9]{20}$"), PageParameters),
    responses((status = 200, description = "One page.", body = Paged<Return>))
)]
pub(super) async fn list_returns(
    State(http): State<Http>,
    caller: Caller,
    InPath(jid): InPath<String>,
    InQuery(query): InQuery<PageParameters>,
) -> Outcome {
    let request = Typed::Returns(input::jid(&jid)?, input::paging(query.cursor, query.limit)?);
    answer::page::<Return>(send(&http, &caller, request)).await
}

/// Streams a job's returns as they arrive. Once it has ended, the targets that have none follow.
#[utoipa::path(
    get, path = "/v1/jobs/{jid}/returns/stream", tag = "jobs",
    params(("jid" = String, Path, pattern = "^[0-9]{20}$")),
    responses((status = 200, description = "Each target, once.", body = Listed<Return>))
)]
pub(super) async fn follow_returns(
    State(http): State<Http>,
    caller: Caller,
    InPath(jid): InPath<String>,
) -> Outcome {
    let reply = send(&http, &caller, Typed::FollowReturns(input::jid(&jid)?));
    answer::document(&http, &caller, reply, List::<Return>::default()).await
}

#[derive(Serialize, ToSchema)]
struct Cancellation {
    jid: String,
    /// The number of targets that the job will no longer start on.
    cancelled: u64,
}

/// Starts a job on no further target. Where it is running, it continues.
#[utoipa::path(
    post, path = "/v1/jobs/{jid}/cancel", tag = "jobs",
    params(("jid" = String, Path, pattern = "^[0-9]{20}$")),
    responses((status = 200, description = "It is cancelled, or had ended.", body = Cancellation))
)]
pub(super) async fn cancel_job(
    State(http): State<Http>,
    caller: Caller,
    InPath(jid): InPath<String>,
) -> Outcome {
    let reply = send::<u64>(&http, &caller, Request::Cancel(input::jid(&jid)?));
    Ok(answer::json(Cancellation { jid, cancelled: answer::only(reply).await?.0 }))
}
