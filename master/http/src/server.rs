//! An HTTP/1.1 server that bounds its connections, their headers and their time.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::body::{Body, Bytes, HttpBody};
use hyper::body::{Frame, Incoming, SizeHint};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::Certificate;
use crate::connections::{Connection, Table};

const BACKLOG: u32 = 4096;
/// The first byte of a TLS handshake.
const HANDSHAKE: u8 = 22;
const USE_HTTPS: &[u8] = b"HTTP/1.1 400 Bad Request\r\nContent-Type: text/plain\r\n\
    Content-Length: 29\r\nConnection: close\r\n\r\nThis port serves only HTTPS.\n";
/// How long, and how much, a closing connection goes on reading.
const LINGER: (Duration, u64) = (Duration::from_secs(2), 64 << 20);

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub connections: usize,
    /// Connections from one address, not counting those that are serving a signed-in user.
    pub connections_per_address: usize,
    /// The size of a request's line and headers. At least 8 KiB.
    pub header_bytes: usize,
    pub headers: usize,
    /// The time for a TLS handshake, and for each request's headers, including the wait for them.
    pub header_time: Duration,
    /// How long a client may read nothing of a response.
    pub stall_time: Duration,
    /// Whether a connection serves more than one request. If it does, a client that closes its
    /// side has left, and its request is dropped.
    pub keep_alive: bool,
}

pub struct Server {
    listener: TcpListener,
    limits: Limits,
    tls: Option<TlsAcceptor>,
}

impl Server {
    pub fn bind(address: SocketAddr, limits: Limits) -> io::Result<Self> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        Ok(Self { listener: socket.listen(BACKLOG)?, limits, tls: None })
    }

    pub fn with_tls(self, certificate: &Certificate) -> Result<Self> {
        Ok(Self { tls: Some(certificate.server_config()?.into()), ..self })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Serves for ever. Each request has its [`Connection`] as an extension.
    pub async fn serve(self, router: Router) {
        let Self { listener, limits, tls } = self;
        let table = Table::new(limits.connections, limits.connections_per_address);
        let table = Arc::new(Mutex::new(table));
        loop {
            let Ok((stream, from)) = listener.accept().await else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let Some((connection, closed)) = Connection::open(&table, from.ip()) else { continue };
            let (tls, router) = (tls.clone(), router.clone());
            tokio::spawn(async move {
                let open = OpenConnection(connection);
                tokio::select! {
                    biased;
                    _ = closed => {}
                    _ = handle(stream, tls, limits, router, &open.0) => {}
                }
            });
            // Lets a displaced connection release its descriptor before the next is accepted.
            tokio::task::yield_now().await;
        }
    }
}

/// Leaves the table when dropped, also after a panic.
struct OpenConnection(Connection);

impl Drop for OpenConnection {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// One type for streams with and without TLS, so that hyper is compiled once.
trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

async fn handle(
    mut tcp: TcpStream,
    tls: Option<TlsAcceptor>,
    limits: Limits,
    router: Router,
    connection: &Connection,
) -> io::Result<()> {
    tcp.set_nodelay(true)?;
    setsockopt(&tcp, sockopt::TcpUserTimeout, &(limits.stall_time.as_millis() as u32))?;
    let mut stream: Box<dyn Stream> = match tls {
        None => Box::new(tcp),
        Some(acceptor) => {
            let mut first = [0];
            timeout(limits.header_time, tcp.peek(&mut first)).await??;
            if first != [HANDSHAKE] {
                tcp.write_all(USE_HTTPS).await?;
                return close(&mut tcp).await;
            }
            Box::new(timeout(limits.header_time, Box::pin(acceptor.accept(tcp))).await??)
        }
    };
    let (router, connection) = (TowerToHyperService::new(router), connection.clone());
    let service = service_fn(move |mut request: hyper::Request<Incoming>| {
        request.extensions_mut().insert(connection.clone());
        let (response, connection) = (router.call(request), connection.clone());
        async move { Ok::<_, Infallible>(response.await?.map(|body| ResponseBody { body, connection })) }
    });
    let served = http1::Builder::new()
        .timer(TokioTimer::new())
        .keep_alive(limits.keep_alive)
        .half_close(!limits.keep_alive)
        .auto_date_header(limits.keep_alive)
        .max_buf_size(limits.header_bytes)
        .max_header_size(limits.header_bytes)
        .max_headers(limits.headers)
        .header_read_timeout(limits.header_time)
        .title_case_headers(true)
        .serve_connection(TokioIo::new(&mut stream), service);
    // hyper answers a malformed request itself, and then returns an error.
    let _ = served.await;
    close(&mut *stream).await
}

/// Drains the input: closing with unread data resets the connection, which could discard the
/// response.
async fn close(stream: &mut dyn Stream) -> io::Result<()> {
    let drain = async {
        stream.shutdown().await?;
        tokio::io::copy(&mut stream.take(LINGER.1), &mut tokio::io::sink()).await.map(drop)
    };
    timeout(LINGER.0, drain).await?
}

/// Tells the connection when the response has ended.
struct ResponseBody {
    body: Body,
    connection: Connection,
}

impl HttpBody for ResponseBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for ResponseBody {
    fn drop(&mut self) {
        self.connection.end_response();
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use axum::routing::get;

    use super::*;
    use crate::{CertificateFiles, Trust, agent};

    const LIMITS: Limits = Limits {
        connections: 8,
        connections_per_address: 8,
        header_bytes: 8 << 10,
        headers: 16,
        header_time: Duration::from_secs(30),
        stall_time: Duration::from_secs(30),
        keep_alive: true,
    };

    fn start(limits: Limits, tls: Option<&Certificate>) -> (tokio::runtime::Runtime, SocketAddr) {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let _entered = runtime.enter();
        let mut server = Server::bind(([127, 0, 0, 1], 0).into(), limits).unwrap();
        if let Some(certificate) = tls {
            server = server.with_tls(certificate).unwrap();
        }
        let address = server.address().unwrap();
        let router = Router::new()
            .route("/", get(async || "hello"))
            .route("/large", get(async || vec![0u8; 64 << 20]));
        runtime.spawn(server.serve(router));
        drop(_entered);
        (runtime, address)
    }

    #[test]
    fn a_client_trusts_only_what_it_is_told_to_and_sees_a_reload() {
        let dir = tempfile::tempdir().unwrap();
        let (path, key) = (dir.path().join("crt"), dir.path().join("key"));
        let generate = || Certificate::generate(vec!["127.0.0.1".into()]).unwrap();
        let (first, second) = (generate(), generate());
        std::fs::write(&path, format!("\u{feff}{}", first.0.replace('\n', "\r\n"))).unwrap();
        std::fs::write(&key, first.1).unwrap();
        let files = CertificateFiles { certificate: path.clone(), key: key.clone(), chain: None };
        let certificate = Certificate::load(files).unwrap();
        let (_runtime, address) = start(LIMITS, Some(&certificate));
        let get = |trust: Trust<'_>| {
            let response = agent(trust, None).unwrap().get(format!("https://{address}/")).call();
            response.and_then(|mut it| it.body_mut().read_to_string()).ok()
        };
        let pinned = certificate.fingerprint().to_lowercase();
        assert_eq!(get(Trust::CaFile(&path)).unwrap(), "hello");
        assert_eq!(get(Trust::System), None);

        std::fs::write(&path, second.0).unwrap();
        assert!(certificate.reload().is_err(), "the key is another certificate's");
        assert_eq!(get(Trust::Fingerprint(&pinned)).unwrap(), "hello");
        std::fs::write(&key, second.1).unwrap();
        certificate.reload().unwrap();
        assert_eq!(get(Trust::Fingerprint(&pinned)), None);
        assert_eq!(get(Trust::CaFile(&path)).unwrap(), "hello");

        let plain = agent(Trust::System, None).unwrap().get(format!("http://{address}/")).call();
        let text = plain.unwrap().body_mut().read_to_string().unwrap();
        assert_eq!(text, "This port serves only HTTPS.\n");
    }

    #[test]
    fn clients_that_stop_writing_or_reading_are_disconnected() {
        let short = Duration::from_millis(300);
        let (_runtime, address) =
            start(Limits { header_time: short, stall_time: short, ..LIMITS }, None);
        let send = |request: &str| {
            let mut stream = std::net::TcpStream::connect(address).unwrap();
            stream.write_all(request.as_bytes()).unwrap();
            stream
        };
        for unfinished in ["", "GET / HTTP/1.1\r\nHost", "GET / HTTP/1.1\r\n\r\n"] {
            let mut stream = send(unfinished);
            stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
            stream.read_to_end(&mut Vec::new()).unwrap();
        }
        // Once the server has dropped the connection, it answers more data with a reset.
        let mut stalled = send("GET /large HTTP/1.1\r\n\r\n");
        assert!((0..600).any(|_| {
            std::thread::sleep(Duration::from_millis(100));
            stalled.write_all(b"\r\n").is_err()
        }));
    }
}
