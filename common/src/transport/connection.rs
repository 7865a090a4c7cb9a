//! One TCP connection as a stream of frames, and the bounds on what it may queue.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use brine_wire::{envelope, limits, zmtp};
use tokio::sync::mpsc;

use super::LinkError;
use super::gauge::{Charge, Gauge};
use super::socket::Route;

/// The most that an admitted connection may have queued in either direction. Past it the
/// connection is closed. A session keeps its unanswered requests to half of this.
pub(super) const QUEUE_BYTES: usize = 32 << 20;

const STRANGER_QUEUE_BYTES: usize = 4 * limits::STRANGER_BYTES;

/// Bytes in a queue, with their place in its bound.
pub(super) type Queued = (Vec<u8>, Charge);

/// What a connection asks of its socket's driver.
pub(super) enum Command {
    Send(Route, Queued),
    /// Sends what libzmq has room for, then closes.
    Close(Route),
}

/// The part of a connection that its driver, its reader and its writers all see.
pub(super) struct Line {
    route: Route,
    commands: mpsc::UnboundedSender<Command>,
    pub(super) inbound: Arc<Gauge>,
    outbound: Arc<Gauge>,
    admitted: AtomicBool,
    ended: OnceLock<LinkError>,
    pub(super) address: OnceLock<String>,
}

impl Line {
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

    /// Lifts the limits that hold for strangers.
    pub(super) fn admit(&self) {
        self.admitted.store(true, Ordering::Release);
    }

    pub(super) fn frame_limit(&self) -> usize {
        self.limit(limits::STRANGER_BYTES, envelope::MAX_BYTES)
    }

    pub(super) fn message_limit(&self) -> usize {
        self.limit(limits::STRANGER_BYTES, limits::MESSAGE_BYTES)
    }

    pub(super) fn is_flooded(&self) -> bool {
        self.inbound.bytes() > self.limit(STRANGER_QUEUE_BYTES, QUEUE_BYTES)
    }

    /// Queues a frame. It never waits: a peer that lets the queue fill is dropped.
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

    /// Ends the connection. The first reason given is the one that is kept.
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

    fn limit(&self, stranger: usize, admitted: usize) -> usize {
        if self.admitted.load(Ordering::Acquire) { admitted } else { stranger }
    }
}

/// A connection that has not signed on. Dropping it closes it.
pub struct Connection {
    pub(super) line: Arc<Line>,
    pub(super) frames: mpsc::UnboundedReceiver<Queued>,
}

impl Connection {
    /// Queues a frame, unsealed.
    pub fn send(&self, frame: &[u8]) {
        self.line.send(frame);
    }

    pub async fn receive(&mut self) -> Result<Vec<u8>, LinkError> {
        self.frames.recv().await.map(|(frame, _)| frame).ok_or_else(|| self.line.reason())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.line.close(LinkError::Dropped);
    }
}
