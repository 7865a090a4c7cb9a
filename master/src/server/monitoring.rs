//! The `http_listen` server: three read-only endpoints, with one request per connection.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use brine_http::Limits;
use prometheus_client::encoding::prometheus_text;
use tokio::sync::Mutex;

use crate::api::Master;
use crate::api::status::{MasterStatus, not_ready_reason};

pub(super) const LIMITS: Limits = Limits {
    connections: 32,
    connections_per_address: 32,
    header_bytes: 8 << 10,
    headers: 64,
    header_time: Duration::from_secs(15),
    stall_time: Duration::from_secs(15),
    keep_alive: false,
};

struct HttpState {
    master: Master,
    /// Allows one scrape at a time, since each makes the components and the peers do some work.
    scrape_lock: Mutex<()>,
}

pub(super) fn router(master: Master) -> Router {
    Router::new()
        .route("/healthz", get(async || text(StatusCode::OK, "ok")))
        .route("/readyz", get(readiness))
        .route("/metrics", get(metrics))
        .fallback(async || text(StatusCode::NOT_FOUND, "there are /healthz, /readyz and /metrics"))
        .layer(middleware::from_fn(read_only))
        .with_state(Arc::new(HttpState { master, scrape_lock: Mutex::new(()) }))
}

/// Refuses other methods than GET and HEAD on any path, and adds the headers of every response.
async fn read_only(request: Request, next: Next) -> impl IntoResponse {
    let response = match *request.method() {
        Method::GET | Method::HEAD => next.run(request).await,
        _ => text(StatusCode::METHOD_NOT_ALLOWED, "only GET and HEAD are answered"),
    };
    ([(header::ALLOW, "GET, HEAD"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")], response)
}

async fn readiness(State(state): State<Arc<HttpState>>) -> Response {
    match not_ready_reason(&state.master) {
        None => text(StatusCode::OK, "ready"),
        Some(why) => text(StatusCode::SERVICE_UNAVAILABLE, &why),
    }
}

async fn metrics(State(state): State<Arc<HttpState>>) -> Response {
    let _guard = state.scrape_lock.lock().await;
    match MasterStatus::of(&state.master).await.and_then(MasterStatus::into_metrics) {
        Ok(page) => ([(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], page).into_response(),
        Err(error) => text(StatusCode::INTERNAL_SERVER_ERROR, &format!("{error:#}")),
    }
}

fn text(status: StatusCode, line: &str) -> Response {
    (status, format!("{line}\n")).into_response()
}
