//! `/v1/events`.

use axum::extract::State;
use axum::http::HeaderMap;
use brine_wire::value::{Value, text};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::answer::{self, push_event, send, text_of};
use super::failure::{Failure, Outcome};
use super::input::{self, InQuery};
use crate::api::events::{EventItem, EventQuery, EventStart};
use crate::api::request::Request;
use crate::api::typed::PAGE_BYTES;
use crate::http::caller::Caller;
use crate::http::state::Http;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Parameters {
    /// A glob.
    tag: Option<String>,
    /// By default a list starts at the oldest event that is kept, and a stream now.
    #[param(inline)]
    start: Option<Start>,
    /// Starts after an event's `cursor`, or at a page's `next`. It overrides `start`.
    cursor: Option<String>,
    /// The size of a page. A stream has no limit.
    #[param(minimum = 1, maximum = 10000, default = 100)]
    limit: Option<usize>,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Start {
    Oldest,
    Now,
}

#[derive(Serialize, ToSchema)]
struct Event {
    cursor: String,
    tag: String,
    data: Value,
}

#[derive(Default, Serialize, ToSchema)]
struct EventPage {
    items: Vec<Event>,
    /// The `cursor` for what follows, now or later.
    next: String,
    /// Whether the page ended before the log does.
    has_more: bool,
    /// Whether events that belong in this page have left the log.
    has_gap: bool,
    warnings: Vec<String>,
}

impl Parameters {
    fn request(self, follow: bool) -> Request {
        let start = match (self.cursor, self.start) {
            (Some(cursor), _) => EventStart::After(cursor),
            (None, Some(Start::Now)) => EventStart::Now,
            (None, None) if follow => EventStart::Now,
            (None, Some(Start::Oldest) | None) => EventStart::Oldest,
        };
        Request::Events(EventQuery { tag: self.tag, start, follow })
    }
}

/// Lists the event log, oldest first.
#[utoipa::path(
    get, path = "/v1/events", tag = "events", params(Parameters),
    responses((status = 200, description = "One page.", body = EventPage))
)]
pub(super) async fn list_events(
    State(http): State<Http>,
    caller: Caller,
    InQuery(parameters): InQuery<Parameters>,
) -> Outcome {
    let limit = input::limit(parameters.limit)?;
    let mut reply = send::<EventItem>(&http, &caller, parameters.request(false));
    let (mut page, mut bytes) = (EventPage::default(), 0);
    while let Some(item) = reply.next_item().await.map_err(Failure::of_cursor)? {
        match item {
            EventItem::Position { cursor } => page.next = cursor,
            EventItem::Gap { cursor } => (page.next, page.has_gap) = (cursor, true),
            EventItem::Event { .. } if page.items.len() == limit || bytes > PAGE_BYTES => {
                page.has_more = true;
                break;
            }
            EventItem::Event { cursor, tag, json } => {
                bytes += tag.len() + json.len();
                let data = text::parse(json).map_err(anyhow::Error::from)?;
                page.next.clone_from(&cursor);
                page.items.push(Event { cursor, tag, data });
            }
        }
    }
    Ok(answer::json(EventPage { warnings: reply.warnings, ..page }))
}

/// Follows the event log, as server-sent events whose data is an `Event`.
///
/// One of the type `gap` says that events left the log before they were read. Any member
/// continues from a `Last-Event-ID`, or refuses it with 410 if it cannot know where.
#[utoipa::path(
    get, path = "/v1/events/stream", tag = "events",
    params(Parameters, ("Last-Event-ID" = Option<String>, Header, nullable = false, description = "Resumes after this event.")),
    responses((status = 200, description = "A stream with no end.", body = String, content_type = "text/event-stream"))
)]
pub(super) async fn follow_events(
    State(http): State<Http>,
    caller: Caller,
    headers: HeaderMap,
    InQuery(parameters): InQuery<Parameters>,
) -> Outcome {
    let last = input::header(&headers, "Last-Event-ID")?;
    let parameters =
        Parameters { cursor: last.map(String::from).or(parameters.cursor), ..parameters };
    answer::events(&http, &caller, send(&http, &caller, parameters.request(true)), write).await
}

/// The body is copied and not parsed, since every stream does this for every event.
fn write(item: EventItem, text: &mut String) {
    match item {
        EventItem::Position { cursor } => push_event(&cursor, None, text),
        EventItem::Gap { cursor } => {
            text.push_str("event: gap\n");
            push_event(&cursor, Some("{}"), text);
        }
        EventItem::Event { cursor, tag, json } => {
            let event = format!(r#"{{"cursor":"{cursor}","tag":{},"data":{json}}}"#, text_of(tag));
            push_event(&cursor, Some(&event), text);
        }
    }
}
