//! The `http_listen` server: three read-only endpoints, with one request per connection.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};

use super::{MasterStatus, not_ready_reason};
use crate::server::Master;

/// Beyond this, the oldest connection is closed, so that idle ones cannot lock out a health check.
const MAX_CONNECTIONS: usize = 32;
const MAX_REQUEST_BYTES: usize = 8 << 10;
const TIMEOUT: Duration = Duration::from_secs(15);

const TEXT: &str = "text/plain; charset=utf-8";
const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";

/// The status line, content type and body.
type Response = (&'static str, &'static str, String);

pub(crate) fn listen(at: SocketAddr) -> io::Result<TcpListener> {
    let listener = std::net::TcpListener::bind(at)?;
    listener.set_nonblocking(true)?;
    TcpListener::from_std(listener)
}

pub(crate) async fn serve(listener: TcpListener, master: Master) {
    let (mut tasks, mut open) = (JoinSet::new(), Vec::<AbortHandle>::new());
    let scrape_lock = Arc::new(Mutex::new(()));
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
        open.push(tasks.spawn(timeout(
            TIMEOUT,
            handle_connection(stream, master.clone(), scrape_lock.clone()),
        )));
    }
}

async fn handle_connection(
    mut stream: TcpStream,
    master: Master,
    scrape_lock: Arc<Mutex<()>>,
) -> io::Result<()> {
    let request = read_request(&mut stream).await?;
    let (status, content_type, body) =
        match request.as_ref().map(|(method, path)| (&**method, &**path)) {
            None => text("400 Bad Request", "this is not HTTP/1, or is too long"),
            Some(("GET" | "HEAD", path)) => route(path, &master, &scrape_lock).await,
            Some(_) => text("405 Method Not Allowed", "only GET and HEAD are answered"),
        };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {}\r\nAllow: GET, HEAD\r\n\
         X-Content-Type-Options: nosniff\r\nConnection: close\r\n\r\n",
        body.len()
    );
    let is_head = request.is_some_and(|(method, _)| method == "HEAD");
    stream.write_all((head + if is_head { "" } else { &body }).as_bytes()).await?;
    stream.shutdown().await?;
    // Drain the input: closing with unread data resets the connection, which could discard the
    // response.
    tokio::io::copy(&mut stream.take(1 << 20), &mut tokio::io::sink()).await.map(drop)
}

/// Reads a request's method and path. `None` if it is malformed or too long.
async fn read_request(stream: &mut TcpStream) -> io::Result<Option<(String, String)>> {
    let (mut bytes, mut stream) = (Vec::new(), stream.take(MAX_REQUEST_BYTES as u64));
    while stream.read_buf(&mut bytes).await? > 0 {
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&bytes) {
            Ok(httparse::Status::Partial) => {}
            Ok(httparse::Status::Complete(_)) => {
                let path = request.path.and_then(|target| target.split('?').next());
                return Ok(request
                    .method
                    .zip(path)
                    .map(|(method, path)| (method.into(), path.into())));
            }
            Err(_) => break,
        }
    }
    Ok(None)
}

async fn route(path: &str, master: &Master, scrape_lock: &Mutex<()>) -> Response {
    match path {
        "/healthz" => text("200 OK", "ok"),
        "/readyz" => match not_ready_reason(master) {
            None => text("200 OK", "ready"),
            Some(why) => text("503 Service Unavailable", &why),
        },
        "/metrics" => {
            // One scrape at a time, since each makes the components and the peers do some work.
            let _guard = scrape_lock.lock().await;
            match MasterStatus::of(master).await {
                Ok(status) => ("200 OK", METRICS, status.metrics()),
                Err(error) => text("500 Internal Server Error", &format!("{error:#}")),
            }
        }
        _ => text("404 Not Found", "there are /healthz, /readyz and /metrics"),
    }
}

fn text(status: &'static str, line: &str) -> Response {
    (status, TEXT, format!("{line}\n"))
}
