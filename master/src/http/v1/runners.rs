//! `/v1/runners`.

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use brine_wire::value::{Map, Value};
use serde::{Deserialize, Serialize};
use utoipa::openapi::{Object, ObjectBuilder, RefOr, Schema, schema::SchemaType};
use utoipa::{PartialSchema, ToSchema};

use super::answer::{self, Document, Listed, send, text_of};
use super::failure::{Failure, Outcome};
use super::input::{self, InBody, InPath};
use crate::api::StartedRunner;
use crate::api::request::Request;
use crate::api::runners::ReplyItem;
use crate::http::caller::Caller;
use crate::http::state::Http;

#[derive(Serialize, ToSchema)]
struct Runner {
    fun: String,
    /// What it does, and its arguments.
    help: String,
}

/// Lists the functions of `brine-run`.
#[utoipa::path(
    get, path = "/v1/runners", tag = "runners",
    responses((status = 200, description = "The runners.", body = Listed<Runner>))
)]
pub(super) async fn list_runners(State(http): State<Http>, caller: Caller) -> Outcome {
    let call = input::call("doc.runner".into(), None, None);
    let reply = send(&http, &caller, Request::Run { call, wants_json: true });
    let (item, warnings) = answer::only::<ReplyItem>(reply).await?;
    let texts = if let ReplyItem::Value(texts) = &item { texts.0.as_object() } else { None };
    let runners = texts.into_iter().flatten().map(|(fun, help)| Runner {
        fun: fun.as_str().into(),
        help: help.as_str().unwrap_or_default().into(),
    });
    Ok(answer::json(Listed { items: runners.collect(), warnings }))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RunnerCall {
    arg: Option<Vec<Value>>,
    #[schema(value_type = Option<Object>)]
    kwarg: Option<Map>,
    /// Answers at once with a jid, under which the return is later in the job cache.
    r#async: Option<bool>,
}

/// What has been written of the member `return`.
#[derive(Clone, Copy, PartialEq)]
enum RunnerReturn {
    Nothing,
    Value,
    OpenMap { is_empty: bool },
    OpenText,
}

const START: &str = "{\"return\":";

impl Document for RunnerReturn {
    type Item = ReplyItem;

    fn write(&mut self, item: ReplyItem, json: &mut String) {
        let is_first = *self == Self::Nothing;
        match item {
            ReplyItem::Value(value) => {
                json.extend([START, &text_of(value)]);
                *self = Self::Value;
            }
            ReplyItem::Entries(entries) => {
                if is_first {
                    json.extend([START, "{\n"]);
                }
                let mut is_empty = *self != Self::OpenMap { is_empty: false };
                for (key, value) in entries {
                    let comma = if std::mem::take(&mut is_empty) { "" } else { "," };
                    json.extend([comma, &text_of(key), ":", &text_of(value), "\n"]);
                }
                *self = Self::OpenMap { is_empty };
            }
            ReplyItem::Text(text) => {
                if is_first {
                    json.extend([START, "\""]);
                }
                let quoted = text_of(text);
                json.push_str(&quoted[1..quoted.len() - 1]);
                *self = Self::OpenText;
            }
            ReplyItem::ReturnsOf(_) => {}
        }
    }

    fn close(&mut self, json: &mut String) {
        match self {
            Self::Nothing => json.extend([START, "null"]),
            Self::Value => {}
            Self::OpenMap { .. } => json.push('}'),
            Self::OpenText => json.push('"'),
        }
    }

    fn filler(&self) -> &'static str {
        if *self == Self::OpenText { "" } else { "\n" }
    }
}

impl PartialSchema for RunnerReturn {
    fn schema() -> RefOr<Schema> {
        let object =
            ObjectBuilder::new().property("return", Object::with_type(SchemaType::AnyValue));
        let object = object.property("warnings", Vec::<String>::schema());
        object.required("return").required("warnings").into()
    }
}

impl ToSchema for RunnerReturn {}

/// Runs a function of `brine-run`.
///
/// One that lists rows returns them as text: JSON Lines, unless `format` says otherwise.
#[utoipa::path(
    post, path = "/v1/runners/{fun}", tag = "runners", request_body = RunnerCall,
    params(("fun" = String, Path, example = "manage.up")),
    responses(
        (status = 200, description = "What it returned.", body = RunnerReturn),
        (status = 202, description = "It has started.", body = StartedRunner)
    )
)]
pub(super) async fn run_runner(
    State(http): State<Http>,
    caller: Caller,
    InPath(fun): InPath<String>,
    InBody(body): InBody<RunnerCall>,
) -> Outcome {
    let call = input::call(fun, body.arg, body.kwarg);
    if body.r#async == Some(true) {
        let reply = answer::start(&http, &caller, Request::RunAsync(call))?;
        let (started, _) = answer::only::<StartedRunner>(reply).await?;
        return Ok((StatusCode::ACCEPTED, answer::json(started)).into_response());
    }
    let reply = answer::start(&http, &caller, Request::Run { call, wants_json: true })?;
    answer::document(&http, &caller, reply, RunnerReturn::Nothing).await.map_err(Failure::of_runner)
}
