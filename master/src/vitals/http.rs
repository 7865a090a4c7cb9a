//! `http_listen`: three pages that change nothing, one request to a connection.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};

use super::{Vitals, unreadiness};
use crate::service::Master;

/// Past this many connections the oldest is closed, so idle ones cannot keep a probe out.
const CONNECTIONS: usize = 32;
const REQUEST_BYTES: usize = 8 << 10;
const PATIENCE: Duration = Duration::from_secs(15);

const TEXT: &str = "text/plain; charset=utf-8";
const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";

/// The status, the type of the body, and the body.
type Page = (&'static str, &'static str, String);

pub(crate) fn listen(at: SocketAddr) -> io::Result<TcpListener> {
    let listener = std::net::TcpListener::bind(at)?;
    listener.set_nonblocking(true)?;
    TcpListener::from_std(listener)
}

pub(crate) async fn serve(listener: TcpListener, master: Master) {
    let (mut tasks, mut open) = (JoinSet::new(), Vec::<AbortHandle>::new());
    let scraping = Arc::new(Mutex::new(()));
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        while tasks.try_join_next().is_some() {}
        open.retain(|task| !task.is_finished());
        if open.len() == CONNECTIONS {
            open.remove(0).abort();
        }
        open.push(tasks.spawn(timeout(PATIENCE, answer(stream, master.clone(), scraping.clone()))));
    }
}

async fn answer(mut stream: TcpStream, master: Master, scraping: Arc<Mutex<()>>) -> io::Result<()> {
    let request = read_request(&mut stream).await?;
    let (status, kind, body) = match request.as_ref().map(|(method, path)| (&**method, &**path)) {
        None => text("400 Bad Request", "this is not HTTP/1, or is too long"),
        Some(("GET" | "HEAD", path)) => page(path, &master, &scraping).await,
        Some(_) => text("405 Method Not Allowed", "only GET and HEAD are answered"),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {}\r\nAllow: GET, HEAD\r\n\
         X-Content-Type-Options: nosniff\r\nConnection: close\r\n\r\n",
        body.len()
    );
    let is_head = request.is_some_and(|(method, _)| method == "HEAD");
    stream.write_all((head + if is_head { "" } else { &body }).as_bytes()).await?;
    stream.shutdown().await?;
    // Closing with input unread would reset the connection, and could take the answer with it.
    tokio::io::copy(&mut stream.take(1 << 20), &mut tokio::io::sink()).await.map(drop)
}

/// The method and the path, or `None` for what is no request.
async fn read_request(stream: &mut TcpStream) -> io::Result<Option<(String, String)>> {
    let (mut bytes, mut stream) = (Vec::new(), stream.take(REQUEST_BYTES as u64));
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

async fn page(path: &str, master: &Master, scraping: &Mutex<()>) -> Page {
    match path {
        "/healthz" => text("200 OK", "ok"),
        "/readyz" => match unreadiness(master) {
            None => text("200 OK", "ready"),
            Some(why) => text("503 Service Unavailable", &why),
        },
        "/metrics" => {
            // One at a time, since each has the parts and the peers do some work.
            let _turn = scraping.lock().await;
            match Vitals::of(master).await {
                Ok(vitals) => ("200 OK", METRICS, vitals.metrics()),
                Err(error) => text("500 Internal Server Error", &format!("{error:#}")),
            }
        }
        _ => text("404 Not Found", "there are /healthz, /readyz and /metrics"),
    }
}

fn text(status: &'static str, line: &str) -> Page {
    (status, TEXT, format!("{line}\n"))
}
