//! ZeroMQ on tokio, from sockets up to typed sessions.
//!
//! A [`Listener`] or [`dial`] gives a [`Connection`] of raw frames. The sign-on turns that into a
//! [`Session`] of encrypted, typed messages with heartbeats.

mod address;
mod backoff;
mod connection;
mod gauge;
mod session;
mod sign_on;
mod socket;

use std::sync::Arc;

pub use address::Address;
pub use backoff::Backoff;
use brine_wire::link::envelope::EnvelopeError;
use brine_wire::link::sign_on::SignOnError;
use brine_wire::link::zmtp::FrameError;
pub use connection::Connection;
pub use session::{CallError, Incoming, PendingReply, Responder, Sender, Session};
pub use sign_on::{Credentials, KeyOffer, Remote, reject_not_ready};
pub use socket_task::{Listener, dial};

/// Why a connection failed or ended.
#[derive(Debug, Clone, thiserror::Error)]
pub enum LinkError {
    #[error("the name cannot be resolved: {0}")]
    Unresolved(String),
    #[error("the connection was refused, or there is no route")]
    Refused,
    #[error("the other side did not answer in time")]
    TimedOut,
    #[error("the sign-on took more than the limit of {} seconds", sign_on::SIGN_ON_TIMEOUT.as_secs())]
    SignOnTimedOut,
    #[error("the other side closed the connection")]
    Closed,
    #[error("this side closed the connection")]
    Dropped,
    #[error("the other side sent more than it was allowed to")]
    Flooded,
    #[error("the other side stopped reading")]
    Stalled,
    #[error("the other side sent a message that is not well-formed")]
    Malformed,
    /// The caller did not trust the key that answered.
    #[error("{0}")]
    Untrusted(String),
    #[error(transparent)]
    Frame(#[from] FrameError),
    #[error(transparent)]
    SignOn(#[from] SignOnError),
    #[error(transparent)]
    Envelope(#[from] EnvelopeError),
    #[error("{0}")]
    Socket(Arc<std::io::Error>),
}

impl From<std::io::Error> for LinkError {
    fn from(error: std::io::Error) -> Self {
        Self::Socket(Arc::new(error))
    }
}

impl From<zmq::Error> for LinkError {
    fn from(error: zmq::Error) -> Self {
        std::io::Error::from_raw_os_error(error.to_raw()).into()
    }
}

mod socket_task;
#[cfg(test)]
mod tests;
