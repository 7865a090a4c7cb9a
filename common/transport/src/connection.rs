//! One TCP connection as a stream of frames, with bounded queues.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use brine_wire::limits;
use brine_wire::link::{envelope, zmtp};
use tokio::sync::mpsc;

use super::LinkError;
use super::gauge::{Charge, Gauge};
use super::socket::Route;

/// The most bytes that an admitted connection may queue in either direction before it is closed. A
/// session limits its unanswered requests to half of this.
pub(super) const QUEUE_BYTES: usize = 32 << 20;

const UNAUTHENTICATED_QUEUE_BYTES: usize = 4 * limits::UNAUTHENTICATED_BYTES;

/// Queued bytes, with their charge against the queue's limit.
pub(super) type Queued = (Vec<u8>, Charge);

/// A connection's command to its socket's task.
pub(super) enum Command {
    Send(Route, Queued),
    /// Sends what libzmq has room for, then closes.
    Close(Route),
}

/// The state that a connection's reader, writers and socket task share.
pub(super) struct ConnectionState {
    route: Route,
    commands: mpsc::UnboundedSender<Command>,
    pub(super) inbound: Arc<Gauge>,
    outbound: Arc<Gauge>,
    admitted: AtomicBool,
    ended: OnceLock<LinkError>,
    pub(super) address: OnceLock<String>,
}

impl ConnectionState {
    pub(super) fn new(
        route: Route,
        commands: mpsc::UnboundedSender<Command>,
        inbound: Arc<Gauge>,
    ) -> Self {
        Self {
            route,
            commands,
            inbound,
            outbound: Arc::default(),
            admitted: AtomicBool::new(false),
            ended: OnceLock::new(),
            address: OnceLock::new(),
        }
    }

    /// Lifts the limits for unauthenticated clients.
    pub(super) fn admit(&self) {
        self.admitted.store(true, Ordering::Release);
    }

    pub(super) fn frame_limit(&self) -> usize {
        self.limit(limits::UNAUTHENTICATED_BYTES, envelope::MAX_BYTES)
    }

    pub(super) fn message_limit(&self) -> usize {
        self.limit(limits::UNAUTHENTICATED_BYTES, limits::MESSAGE_BYTES)
    }

    pub(super) fn is_flooded(&self) -> bool {
        self.inbound.bytes() > self.limit(UNAUTHENTICATED_QUEUE_BYTES, QUEUE_BYTES)
    }

    /// Queues a frame without blocking. If the peer has let the queue fill, closes the connection.
    pub(super) fn send(&self, frame: &[u8]) {
        if self.outbound.bytes() > QUEUE_BYTES {
            self.close(LinkError::Stalled);
        } else if self.ended.get().is_none() {
            self.send_unframed(zmtp::frame(frame));
        }
    }

    pub(super) fn send_unframed(&self, bytes: Vec<u8>) {
        let charge = self.outbound.charge(bytes.len());
        let _ = self.commands.send(Command::Send(self.route, (bytes, charge)));
    }

    /// Closes the connection. Only the first reason is recorded.
    pub(super) fn close(&self, reason: LinkError) {
        if self.ended.set(reason).is_ok() {
            let _ = self.commands.send(Command::Close(self.route));
        }
    }

    pub(super) fn ended(&self) -> Option<&LinkError> {
        self.ended.get()
    }

    pub(super) fn reason(&self) -> LinkError {
        self.ended().cloned().unwrap_or(LinkError::Closed)
    }

    fn limit(&self, unauthenticated: usize, admitted: usize) -> usize {
        if self.admitted.load(Ordering::Acquire) { admitted } else { unauthenticated }
    }
}

/// A connection that has not signed on. Dropping it closes it.
pub struct Connection {
    pub(super) state: Arc<ConnectionState>,
    pub(super) frames: mpsc::UnboundedReceiver<Queued>,
}

impl Connection {
    /// Queues an unencrypted frame.
    pub fn send(&self, frame: &[u8]) {
        self.state.send(frame);
    }

    pub async fn receive(&mut self) -> Result<Vec<u8>, LinkError> {
        self.frames.recv().await.map(|(frame, _)| frame).ok_or_else(|| self.state.reason())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.state.close(LinkError::Dropped);
    }
}
