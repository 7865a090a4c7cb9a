//! Serves `brine` and the other clients on another host, by carrying the socket's protocol. That
//! belongs to one release, so it is not in the API's description.

use axum::Router;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use brine_runtime::terminal::sanitize;
use brine_wire::codec;
use futures_util::stream;
use tokio::time::timeout;

use super::caller::Caller;
use super::enabled;
use super::error::HttpError;
use super::state::Http;
use super::stream::{KEEP_ALIVE, body_stream};
use crate::api::request::Request;

pub(crate) const PATH: &str = "/v1/cli";

/// The media type of the request and of the reply.
pub(crate) const FRAMES: &str = "application/vnd.brine.frames";

pub(crate) const RELEASE_HEADER: &str = "brine-release";
pub(crate) const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// Shows that a silent reply goes on.
const EMPTY_FRAME: &[u8] = &[0; 4];

pub(super) fn routes() -> Router<Http> {
    Router::new().route("/v1/cli", post(carry))
}

async fn carry(
    State(http): State<Http>,
    caller: Caller,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Response, HttpError> {
    let release = headers.get(RELEASE_HEADER).and_then(|it| it.to_str().ok()).unwrap_or("unknown");
    let request =
        codec::decode::<Request>(&body).ok().filter(|_| series(release) == series(RELEASE));
    let Some(request) = request else {
        let message = format!(
            "the master is of release {RELEASE}, and this client of {}; use a client of the \
             master's release",
            sanitize(release)
        );
        return Err(HttpError::new(StatusCode::BAD_REQUEST, "release", message));
    };
    enabled::check(&http.settings, &request)?;
    let reply = http.client.send::<()>(caller.session.principal.clone(), request);
    let frames = stream::unfold(reply, |mut reply| async move {
        let frame = match timeout(KEEP_ALIVE, reply.next_frame()).await {
            Ok(frame) => frame?.into(),
            Err(_) => Bytes::from_static(EMPTY_FRAME),
        };
        Some((Ok(frame), reply))
    });
    Ok(([(CONTENT_TYPE, FRAMES)], body_stream(&http, &caller, frames)).into_response())
}

/// A release without its patch number.
fn series(release: &str) -> Option<&str> {
    Some(release.rsplit_once('.')?.0)
}
