//! The `http_listen` server: three read-only endpoints, with one request per connection.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use prometheus_client::encoding::prometheus_text;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};

use crate::api::Master;
use crate::api::status::{MasterStatus, not_ready_reason};

/// Beyond this, the oldest connection is closed, so that idle ones cannot lock out a health check.
const MAX_CONNECTIONS: usize = 32;
const MAX_REQUEST_BYTES: usize = 8 << 10;
const MAX_HEADERS: usize = 64;
/// The longest that a connection may last.
const TIMEOUT: Duration = Duration::from_secs(15);

struct HttpState {
    master: Master,
    /// Allows one scrape at a time, since each makes the components and the peers do some work.
    scrape_lock: Mutex<()>,
}

pub(super) fn listen(at: SocketAddr) -> io::Result<TcpListener> {
    let listener = std::net::TcpListener::bind(at)?;
    listener.set_nonblocking(true)?;
    TcpListener::from_std(listener)
}

/// Accepts the connections itself, because `axum::serve` has no limits.
pub(super) async fn serve(listener: TcpListener, master: Master) {
    let (mut tasks, mut open) = (JoinSet::new(), Vec::<AbortHandle>::new());
    let router = router(master);
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        while tasks.try_join_next().is_some() {}
        open.retain(|task| !task.is_finished());
        if open.len() == MAX_CONNECTIONS {
            open.remove(0).abort();
        }
        open.push(tasks.spawn(timeout(TIMEOUT, handle_connection(stream, router.clone()))));
    }
}

async fn handle_connection(mut stream: TcpStream, router: Router) -> io::Result<()> {
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_REQUEST_BYTES)
        .max_header_size(MAX_REQUEST_BYTES)
        .max_headers(MAX_HEADERS)
        .header_read_timeout(None)
        .title_case_headers(true)
        .auto_date_header(false)
        .serve_connection(TokioIo::new(&mut stream), TowerToHyperService::new(router));
    // hyper answers a malformed request itself, and then returns an error.
    let _ = connection.await;
    stream.shutdown().await?;
    // Drain the input: closing with unread data resets the connection, which could discard the
    // response.
    tokio::io::copy(&mut stream.take(1 << 20), &mut tokio::io::sink()).await.map(drop)
}

fn router(master: Master) -> Router {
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
