//! libzmq's STREAM socket, integrated with tokio's reactor.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use zmq::SocketEvent;

use super::LinkError;

/// libzmq queues this many reads of 8 KiB for each connection, and this many frames to it.
const HIGH_WATER_MARK: i32 = 64;

/// The kernel drops a peer that accepts no data for this long, which libzmq itself cannot do.
const UNREAD_TIMEOUT_MS: c_int = 60_000;

/// Long enough that a socket never reconnects. With reconnection disabled instead, libzmq discards
/// unread input when a connection ends, including the notice of that end.
const RECONNECT_MS: i32 = 24 * 60 * 60 * 1000;

const MAX_SOCKETS: c_int = 16_384;

/// libzmq's routing id for one connection of a socket.
pub(super) type Route = [u8; 5];

/// The result of a send.
pub(super) enum Sent {
    Done,
    Full,
    Gone,
}

pub(super) struct Socket {
    // Declared first, so that it leaves the reactor before libzmq closes the descriptor.
    signal: AsyncFd<RawFd>,
    zmq: zmq::Socket,
}

impl Socket {
    pub(super) fn bind(at: SocketAddr) -> Result<(Self, SocketAddr), LinkError> {
        let socket = Self::stream(at)?;
        // The default of 100 makes a storm of reconnections four times as slow.
        socket.zmq.set_backlog(65_535)?;
        let port = if at.port() == 0 { "*".to_owned() } else { at.port().to_string() };
        let host = at.to_string();
        let host = host.rsplit_once(':').map_or("", |(host, _)| host);
        socket.zmq.bind(&format!("tcp://{host}:{port}"))?;
        let endpoint = socket.zmq.get_last_endpoint()?.unwrap_or_default();
        let bound = endpoint.strip_prefix("tcp://").and_then(|address| address.parse().ok());
        Ok((socket, bound.unwrap_or(at)))
    }

    /// Makes one attempt. The socket never reconnects: a new connection is a new session.
    pub(super) async fn connect(to: SocketAddr) -> Result<Self, LinkError> {
        let mut socket = Self::stream(to)?;
        socket.zmq.set_reconnect_ivl(RECONNECT_MS)?;
        let mut monitor = Monitor::start(&mut socket.zmq)?;
        monitor.watched.connect(&format!("tcp://{to}"))?;
        monitor.connected().await?;
        drop(monitor);
        Ok(socket)
    }

    /// The next bytes from any connection. An empty message means that the connection opened or
    /// closed. After `None` there is no need to call [`has_input`](Self::has_input), which costs a
    /// system call.
    pub(super) fn receive(&mut self) -> Option<(Route, zmq::Message)> {
        let mut route = Route::default();
        retry_on_eintr(|| self.zmq.recv_into(&mut route, zmq::DONTWAIT)).ok()?;
        Some((route, retry_on_eintr(|| self.zmq.recv_msg(zmq::DONTWAIT)).ok()?))
    }

    /// Sends bytes on one connection. Empty bytes close it.
    pub(super) fn send(&mut self, route: &Route, bytes: &[u8]) -> Sent {
        let addressed = self.zmq.send(&route[..], zmq::DONTWAIT | zmq::SNDMORE);
        match addressed.and_then(|()| retry_on_eintr(|| self.zmq.send(bytes, zmq::DONTWAIT))) {
            Ok(()) => Sent::Done,
            Err(zmq::Error::EAGAIN | zmq::Error::EINTR) => Sent::Full,
            Err(_) => Sent::Gone,
        }
    }

    /// Whether [`receive`](Self::receive) has input. Call it before every wait: the descriptor is
    /// edge-triggered, and any send may have consumed its signal.
    pub(super) fn has_input(&mut self) -> bool {
        self.zmq.get_events().map_or(true, |events| events.contains(zmq::POLLIN))
    }

    /// Waits until libzmq may have input, or room for output.
    pub(super) async fn signalled(&mut self) {
        if let Ok(mut ready) = self.signal.readable().await {
            ready.clear_ready();
        }
    }

    fn stream(address: SocketAddr) -> Result<Self, LinkError> {
        let mut socket = Self::new(zmq_sys::ZMQ_STREAM)?;
        socket.zmq.set_ipv6(address.is_ipv6())?;
        socket.zmq.set_rcvhwm(HIGH_WATER_MARK)?;
        socket.zmq.set_sndhwm(HIGH_WATER_MARK)?;
        let (option, value) = (zmq_sys::ZMQ_TCP_MAXRT as c_int, UNREAD_TIMEOUT_MS);
        // SAFETY: the socket is open, and the option takes one C int, which outlives the call.
        let status = unsafe {
            zmq_sys::zmq_setsockopt(
                socket.zmq.as_mut_ptr(),
                option,
                (&raw const value).cast(),
                size_of::<c_int>(),
            )
        };
        if status == 0 { Ok(socket) } else { Err(std::io::Error::last_os_error().into()) }
    }

    fn new(kind: u32) -> Result<Self, LinkError> {
        // SAFETY: libzmq checks the context, and lets any thread make sockets from it.
        let raw = unsafe { zmq_sys::zmq_socket(context(), kind as c_int) };
        if raw.is_null() {
            return Err(std::io::Error::last_os_error().into());
        }
        // SAFETY: `raw` is a new socket that nothing else owns.
        let zmq = unsafe { zmq::Socket::from_raw(raw) };
        zmq.set_linger(0)?;
        // SAFETY: libzmq keeps the descriptor open until the socket closes, after `signal` is dropped.
        let signal = unsafe { AsyncFd::register_with_interest(zmq.get_fd()?, Interest::READABLE) };
        Ok(Self { signal: signal.map_err(std::io::Error::from)?, zmq })
    }
}

/// A socket monitor, which is the only way that libzmq reports a failed connect.
struct Monitor<'a> {
    watched: &'a mut zmq::Socket,
    events: Socket,
}

impl<'a> Monitor<'a> {
    fn start(watched: &'a mut zmq::Socket) -> Result<Self, LinkError> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let endpoint = format!("inproc://monitor-{}", NEXT.fetch_add(1, Ordering::Relaxed));
        let events = Socket::new(zmq_sys::ZMQ_PAIR)?;
        let wanted = SocketEvent::CONNECTED.to_raw() | SocketEvent::CLOSED.to_raw();
        watched.monitor(&endpoint, wanted.into())?;
        let monitor = Self { watched, events };
        monitor.events.zmq.connect(&endpoint)?;
        Ok(monitor)
    }

    async fn connected(&mut self) -> Result<(), LinkError> {
        while !self.events.has_input() {
            self.events.signalled().await;
        }
        let event = self.events.zmq.recv_bytes(zmq::DONTWAIT)?;
        let connected = event.starts_with(&SocketEvent::CONNECTED.to_raw().to_ne_bytes());
        if connected { Ok(()) } else { Err(LinkError::Refused) }
    }
}

impl Drop for Monitor<'_> {
    /// Stops the monitor first: libzmq's I/O thread blocks forever on a monitor with no reader.
    fn drop(&mut self) {
        // SAFETY: the socket is open, and a null endpoint is how a monitor is stopped.
        unsafe { zmq_sys::zmq_socket_monitor(self.watched.as_mut_ptr(), std::ptr::null(), 0) };
    }
}

/// A signal must not leave a socket between the two parts of a message, or be mistaken for "no
/// input".
fn retry_on_eintr<T>(mut call: impl FnMut() -> zmq::Result<T>) -> zmq::Result<T> {
    loop {
        match call() {
            Err(zmq::Error::EINTR) => {}
            outcome => return outcome,
        }
    }
}

/// The process's only context. It is never closed, so exiting never waits for it. The `zmq` crate's
/// context is limited to 1,023 sockets.
fn context() -> *mut c_void {
    static CONTEXT: OnceLock<AtomicPtr<c_void>> = OnceLock::new();
    // SAFETY: the context is new, and libzmq refuses a null one in this and every later call.
    let make = || unsafe {
        let context = zmq_sys::zmq_ctx_new();
        zmq_sys::zmq_ctx_set(context, zmq_sys::ZMQ_MAX_SOCKETS as c_int, MAX_SOCKETS);
        AtomicPtr::new(context)
    };
    CONTEXT.get_or_init(make).load(Ordering::Relaxed)
}
