//! Responses that stream, and end when their caller's token does.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use tokio::time::timeout;

use super::caller::Caller;
use super::error::HttpError;
use super::state::Http;

/// Keeps proxies from closing a quiet stream, and reveals a client that has vanished.
pub(super) const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// Server-sent events. Each frame is one or more whole messages.
pub(super) fn event_stream(
    http: &Http,
    caller: &Caller,
    frames: impl Stream<Item = Bytes> + Send + 'static,
) -> Response {
    let frames = stream::unfold(frames.boxed(), |mut frames| async move {
        let frame = timeout(KEEP_ALIVE, frames.next()).await;
        Some((frame.unwrap_or(Some(Bytes::from_static(b":\n")))?, frames))
    });
    let frames = frames.take_until(http.client.ended(&caller.session));
    // The second header stops nginx from holding events back.
    let headers = [("content-type", "text/event-stream"), ("x-accel-buffering", "no")];
    (headers, Body::from_stream(frames.map(Ok::<_, Infallible>))).into_response()
}

/// An error, or the end of the token, breaks the connection, so that a client cannot take a part
/// of the body for all of it.
pub(super) fn body_stream(
    http: &Http,
    caller: &Caller,
    chunks: impl Stream<Item = Result<Bytes, HttpError>> + Send + 'static,
) -> Body {
    let state = (chunks.boxed(), Box::pin(http.client.ended(&caller.session)));
    Body::from_stream(stream::try_unfold(state, |(mut chunks, mut ended)| async move {
        let chunk = tokio::select! {
            biased;
            () = &mut ended => Err(token_ended()),
            chunk = chunks.next() => chunk.transpose(),
        };
        chunk.map(|chunk| chunk.map(|chunk| (chunk, (chunks, ended))))
    }))
}

pub(super) fn token_ended() -> HttpError {
    HttpError::stranger("the token has expired or was revoked")
}
