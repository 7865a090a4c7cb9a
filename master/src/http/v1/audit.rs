//! `/v1/audit`.

use axum::extract::State;
use serde::Deserialize;
use utoipa::IntoParams;

use super::answer::{self, Paged, send};
use super::failure::Outcome;
use super::input::{self, InQuery};
use crate::api::request::Request;
use crate::audit::{AuditPage, AuditQuery, ListedEntry};
use crate::http::caller::Caller;
use crate::http::state::Http;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Parameters {
    /// A glob.
    user: Option<String>,
    /// A glob.
    fun: Option<String>,
    /// An age such as `24h`, or a time.
    since: Option<String>,
    /// An age or a time.
    until: Option<String>,
    /// `false` gives the refusals.
    allowed: Option<bool>,
    jid: Option<String>,
    cursor: Option<String>,
    #[param(minimum = 1, maximum = 10000, default = 100)]
    limit: Option<usize>,
}

/// Lists the audit log, newest first. Without full rights, only the caller's own entries.
#[utoipa::path(
    get, path = "/v1/audit", tag = "access", params(Parameters),
    responses((status = 200, description = "One page.", body = Paged<ListedEntry>))
)]
pub(super) async fn list_audit(
    State(http): State<Http>,
    caller: Caller,
    InQuery(query): InQuery<Parameters>,
) -> Outcome {
    let request = Request::Audit(AuditQuery {
        user: query.user,
        fun: query.fun,
        since: input::time(query.since)?,
        until: input::time(query.until)?,
        allowed: query.allowed,
        jid: query.jid.as_deref().map(input::jid).transpose()?,
        cursor: query.cursor,
        limit: input::limit(query.limit)?,
        oldest_first: false,
    });
    let (AuditPage { entries, next }, warnings) =
        answer::only(send(&http, &caller, request)).await?;
    Ok(answer::json(Paged { items: entries, next, warnings }))
}
