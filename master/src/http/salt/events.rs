//! `/events`: the events that the caller may see, from now on.

use axum::body::Bytes;
use axum::extract::State;
use axum::http::Uri;
use axum::response::Response;
use brine_wire::value::Value;
use futures_util::{StreamExt, stream};

use crate::api::events::{EventItem, EventQuery, EventStart};
use crate::api::request::Request;
use crate::http::caller::Caller;
use crate::http::error::HttpError;
use crate::http::state::Http;
use crate::http::stream::event_stream;

pub(super) async fn events(
    State(http): State<Http>,
    uri: Uri,
    caller: Caller,
) -> Result<Response, HttpError> {
    if uri.query().is_some_and(|query| !query.is_empty()) {
        return Err(HttpError::usage("/events takes no parameters; /v1/events has filters"));
    }
    let query = EventQuery { tag: None, start: EventStart::Now, follow: true };
    let principal = caller.session.principal.clone();
    let mut reply = http.client.send::<EventItem>(principal, Request::Events(query));
    // The first item says that the subscription has begun, so the client misses nothing that
    // happens after it has the response's headers.
    reply.next_item().await?;
    let messages = stream::unfold(reply, |mut reply| async move {
        loop {
            reply.warnings.clear();
            if let EventItem::Event { tag, json, .. } = reply.next_item().await.ok()?? {
                return Some((message(&tag, &json), reply));
            }
        }
    });
    let frames = stream::iter([Bytes::from_static(b"retry: 400\n")]).chain(messages);
    Ok(event_stream(&http, &caller, frames))
}

fn message(tag: &str, json: &str) -> Bytes {
    // A line break in a minion's tag, or between the tokens of its JSON, would start a field.
    let (line, json) = (tag.replace(['\r', '\n'], " "), json.replace(['\r', '\n'], " "));
    format!("tag: {line}\ndata: {{\"tag\": {}, \"data\": {json}}}\n\n", Value::from(tag)).into()
}
