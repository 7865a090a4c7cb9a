//! `/v1/whoami`.

use axum::response::Response;
use brine_wire::value::Value;
use serde::Serialize;
use utoipa::ToSchema;

use super::answer::json;
use crate::http::caller::Caller;
use crate::http::tunnel::RELEASE;
use crate::inventory::history::format_time;

#[derive(Serialize, ToSchema)]
struct Identity {
    /// A user's name, or that of a program's token.
    user: String,
    /// Where the user signed in, or `token`.
    eauth: String,
    /// The rules, as `external_auth` has them.
    #[schema(value_type = Vec<Value>)]
    perms: Value,
    /// When the token ends.
    #[schema(format = DateTime)]
    expires: String,
    /// The master's release.
    release: String,
}

/// Says whose token this is.
#[utoipa::path(get, path = "/v1/whoami", tag = "access", responses((status = 200, description = "The caller.", body = Identity)))]
pub(super) async fn whoami(caller: Caller) -> Response {
    let session = caller.session;
    json(Identity {
        user: session.user,
        eauth: session.eauth,
        perms: session.perms,
        expires: format_time(session.expire.0),
        release: RELEASE.into(),
    })
}
