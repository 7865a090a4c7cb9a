//! `/v1/changes`.

use axum::extract::State;
use axum::http::HeaderMap;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::answer::{self, push_event, send, text_of};
use super::failure::{Failure, Outcome};
use super::input::{self, InQuery, TargetType};
use crate::api::typed::{Change, ChangeBatch, ChangeQuery, Typed};
use crate::http::caller::Caller;
use crate::http::state::Http;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Parameters {
    r#type: Option<String>,
    minion: Option<String>,
    /// Only the changes of what this target selects, before or after.
    tgt: Option<String>,
    /// `compound` by default.
    #[param(inline)]
    tgt_type: Option<TargetType>,
    /// `0` for the oldest change that is kept, an age such as `24h`, or a time. By default a list
    /// starts at the oldest, and a stream now.
    since: Option<String>,
    /// Starts after a change's `cursor`, or at a page's `next`. It overrides `since`.
    cursor: Option<String>,
    /// The size of a page. A stream has no limit.
    #[param(minimum = 1, maximum = 10000, default = 100)]
    limit: Option<usize>,
}

#[derive(Serialize, ToSchema)]
struct ChangePage {
    items: Vec<Change>,
    /// The `cursor` for what follows, now or later.
    next: String,
    /// Whether the page ended before the history does.
    has_more: bool,
    warnings: Vec<String>,
}

impl Parameters {
    fn query(self) -> Outcome<ChangeQuery> {
        Ok(ChangeQuery {
            rtype: self.r#type.map(|name| input::name("type", name)).transpose()?,
            minion: self.minion.map(|id| input::name("minion", id)).transpose()?,
            target: self.tgt.map(|text| input::target(Some(text), self.tgt_type)),
            since: self.cursor.or(self.since),
        })
    }
}

/// Lists each addition, change and removal of a resource or of a minion's grains, oldest first.
///
/// A cursor whose changes have left the history is refused with 410.
#[utoipa::path(
    get, path = "/v1/changes", tag = "inventory", params(Parameters),
    responses((status = 200, description = "One page.", body = ChangePage))
)]
pub(super) async fn list_changes(
    State(http): State<Http>,
    caller: Caller,
    InQuery(parameters): InQuery<Parameters>,
) -> Outcome {
    let limit = input::limit(parameters.limit)?;
    let reply = send(&http, &caller, Typed::Changes(parameters.query()?, limit));
    let (batch, warnings) = answer::only(reply).await.map_err(Failure::of_cursor)?;
    let ChangeBatch { changes, cursor, has_more } = batch;
    Ok(answer::json(ChangePage { items: changes, next: cursor, has_more, warnings }))
}

/// Follows the changes, as server-sent events whose data is a `Change`.
#[utoipa::path(
    get, path = "/v1/changes/stream", tag = "inventory",
    params(Parameters, ("Last-Event-ID" = Option<String>, Header, nullable = false, description = "Resumes after this event, on any member.")),
    responses((status = 200, description = "A stream with no end.", body = String, content_type = "text/event-stream"))
)]
pub(super) async fn follow_changes(
    State(http): State<Http>,
    caller: Caller,
    headers: HeaderMap,
    InQuery(parameters): InQuery<Parameters>,
) -> Outcome {
    let mut query = parameters.query()?;
    query.since = input::header(&headers, "Last-Event-ID")?.map(String::from).or(query.since);
    let write = |batch: ChangeBatch, text: &mut String| {
        for change in &batch.changes {
            push_event(&change.cursor, Some(&text_of(change)), text);
        }
        if batch.changes.last().is_none_or(|last| last.cursor != batch.cursor) {
            push_event(&batch.cursor, None, text);
        }
    };
    answer::events(&http, &caller, send(&http, &caller, Typed::FollowChanges(query)), write).await
}
