//! Writes answers: whole, as JSON that is streamed, or as server-sent events.

use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use brine_wire::value::{Value, to_value};
use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;
use utoipa::ToSchema;

use super::failure::{Failure, Outcome};
use crate::api::request::Request;
use crate::api::typed::Page;
use crate::api::{ApiError, Piece, Reply};
use crate::http::caller::Caller;
use crate::http::enabled;
use crate::http::state::Http;
use crate::http::stream::{KEEP_ALIVE, body_stream, event_stream, token_ended};

pub(super) const JSON: &str = "application/json";

/// An answer that is complete within this size and time is sent whole, so that a failure has its
/// own status.
const BUFFER_BYTES: usize = 64 << 10;
const BUFFER_TIME: Duration = Duration::from_millis(100);

/// One page of a list.
#[derive(Serialize, ToSchema)]
pub(super) struct Paged<Item> {
    pub(super) items: Vec<Item>,
    /// The `cursor` of the next page, or null after the last. A page before that may be short.
    #[schema(required)]
    pub(super) next: Option<String>,
    pub(super) warnings: Vec<String>,
}

/// A whole list.
#[derive(Serialize, ToSchema)]
pub(super) struct Listed<Item> {
    pub(super) items: Vec<Item>,
    pub(super) warnings: Vec<String>,
}

/// Turns the items of a reply into the text of a JSON object, up to its member `warnings`.
pub(super) trait Document: Send + 'static {
    type Item: DeserializeOwned + Send + 'static;

    fn write(&mut self, item: Self::Item, json: &mut String);

    fn close(&mut self, json: &mut String);

    /// White space that may be sent now, to keep the connection open.
    fn filler(&self) -> &'static str {
        "\n"
    }
}

/// Writes the elements of an array, one on each line.
#[derive(Default)]
pub(super) struct Lines {
    has_first: bool,
}

impl Lines {
    pub(super) fn add(&mut self, element: impl Serialize, json: &mut String) {
        // The comma comes first, so that a reader of lines gets each one without waiting for the next.
        let comma = if std::mem::replace(&mut self.has_first, true) { "," } else { "" };
        json.extend([comma, &text_of(element), "\n"]);
    }
}

/// A [`Listed`], from a reply whose items are batches of its elements.
pub(super) struct List<Item>(Option<Lines>, std::marker::PhantomData<fn(Item)>);

impl<Item> Default for List<Item> {
    fn default() -> Self {
        Self(None, std::marker::PhantomData)
    }
}

impl<Item: Serialize + DeserializeOwned + Send + 'static> Document for List<Item> {
    type Item = Vec<Item>;

    fn write(&mut self, batch: Vec<Item>, json: &mut String) {
        let lines = self.0.get_or_insert_with(|| {
            json.push_str("{\"items\":[\n");
            Lines::default()
        });
        batch.into_iter().for_each(|item| lines.add(item, json));
    }

    fn close(&mut self, json: &mut String) {
        self.write(Vec::new(), json);
        json.push(']');
    }
}

/// Unlike `serde_json`, this keeps an integer of any size a number.
pub(super) fn text_of(value: impl Serialize) -> String {
    to_value(value).expect("an answer has only text for keys").to_string()
}

pub(super) fn json(value: impl Serialize) -> Response {
    with_json_type(text_of(value).into())
}

fn with_json_type(body: Body) -> Response {
    ([(CONTENT_TYPE, JSON)], body).into_response()
}

pub(super) fn send<Item>(http: &Http, caller: &Caller, request: impl Into<Request>) -> Reply<Item> {
    http.client.send(caller.session.principal.clone(), request.into())
}

/// Sends a request that starts a job or a runner.
pub(super) fn start<Item>(http: &Http, caller: &Caller, request: Request) -> Outcome<Reply<Item>> {
    enabled::check(&http.settings, &request)?;
    Ok(send(http, caller, request))
}

/// Reads a reply that has one item. Returns it with the warnings.
pub(super) async fn only<Item: DeserializeOwned + Send + 'static>(
    mut reply: Reply<Item>,
) -> Result<(Item, Vec<String>), ApiError> {
    let item = reply.only_item().await?;
    Ok((item, reply.warnings))
}

pub(super) async fn page<Item: Serialize + DeserializeOwned + Send + 'static>(
    reply: Reply<Page<Item>>,
) -> Outcome {
    let (Page { items, next }, warnings) = only(reply).await?;
    Ok(json(Paged { items, next, warnings }))
}

struct Writer<D: Document> {
    reply: Reply<D::Item>,
    document: D,
    unsent: String,
    is_complete: bool,
}

impl<D: Document> Writer<D> {
    /// Cancelling this loses nothing.
    async fn step(&mut self) -> Outcome<()> {
        match self.reply.next_item().await? {
            Some(item) => self.document.write(item, &mut self.unsent),
            None => {
                self.document.close(&mut self.unsent);
                self.unsent.extend([",\"warnings\":", &text_of(&self.reply.warnings), "}\n"]);
                self.is_complete = true;
            }
        }
        Ok(())
    }

    async fn fill_buffer(&mut self) -> Outcome<()> {
        while !self.is_complete && self.unsent.len() < BUFFER_BYTES {
            self.step().await?;
        }
        Ok(())
    }

    async fn next_chunk(&mut self) -> Outcome<Option<Bytes>> {
        while self.unsent.is_empty() && !self.is_complete {
            match timeout(KEEP_ALIVE, self.step()).await {
                Ok(stepped) => stepped?,
                Err(_) => self.unsent.push_str(self.document.filler()),
            }
        }
        Ok(Some(std::mem::take(&mut self.unsent).into()).filter(|it: &Bytes| !it.is_empty()))
    }
}

/// Answers with a document of any size. After a failure midway it is left open, so that no reader
/// of JSON takes it for complete.
pub(super) async fn document<D: Document>(
    http: &Http,
    caller: &Caller,
    reply: Reply<D::Item>,
    document: D,
) -> Outcome {
    let mut writer = Writer { reply, document, unsent: String::new(), is_complete: false };
    tokio::select! {
        first = writer.step() => first?,
        () = http.client.ended(&caller.session) => return Err(token_ended().into()),
    }
    timeout(BUFFER_TIME, writer.fill_buffer()).await.unwrap_or(Ok(()))?;
    if writer.is_complete {
        return Ok(with_json_type(writer.unsent.into()));
    }
    let chunks = stream::unfold(Some(Ok(writer)), |state| async move {
        match state? {
            Ok(mut writer) => match writer.next_chunk().await {
                Ok(chunk) => Some((Ok(chunk?), Some(Ok(writer)))),
                Err(failure) => {
                    let line = format!("\n{}\n", text_of(failure.body()));
                    Some((Ok(line.into()), Some(Err(failure))))
                }
            },
            Err(Failure(error)) => {
                // Lets the server write the line that says why, before it closes the connection.
                tokio::task::yield_now().await;
                Some((Err(error), None))
            }
        }
    });
    Ok(with_json_type(body_stream(http, caller, chunks)))
}

/// Appends a server-sent event. Without data, it only moves the client's `Last-Event-ID`, so that a
/// client which reconnects before its first event loses nothing.
pub(super) fn push_event(id: &str, data: Option<&str>, text: &mut String) {
    text.extend(["id: ", id, "\n"]);
    text.extend(data.into_iter().flat_map(|data| ["data: ", data, "\n"]));
    text.push('\n');
}

/// Answers with the events that `write` makes of each item. The first must come at once. A warning
/// is an event of the type `warning`, and a failure is a last one of the type `error`.
pub(super) async fn events<Item: DeserializeOwned + Send + 'static>(
    http: &Http,
    caller: &Caller,
    mut reply: Reply<Item>,
    write: fn(Item, &mut String),
) -> Outcome {
    let notice = |kind: &str, data: String| format!("event: {kind}\ndata: {data}\n\n");
    let warning = move |text: String| {
        notice("warning", Value::from_iter([("message", Value::from(text))]).to_string())
    };
    let first = reply.next_item().await.map_err(Failure::of_cursor)?;
    let mut start = String::from_iter(std::mem::take(&mut reply.warnings).into_iter().map(warning));
    let rest = first.map(|item| {
        write(item, &mut start);
        reply
    });
    let rest = stream::unfold(rest, move |reply| async move {
        let (mut reply, mut text) = (reply?, String::new());
        match reply.next().await {
            Ok(Some(Piece::Item(item))) => write(item, &mut text),
            Ok(Some(Piece::Warning(message))) => text = warning(message),
            Ok(None) => return None,
            Err(error) => {
                return Some((notice("error", text_of(Failure::of_cursor(error).body())), None));
            }
        }
        Some((text, Some(reply)))
    });
    Ok(event_stream(http, caller, stream::iter([start]).chain(rest).map(Bytes::from)))
}
