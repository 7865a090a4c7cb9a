//! An authenticated connection: typed requests, replies and notices in encrypted envelopes.

use std::collections::HashMap;
use std::fmt::Display;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll};
use std::time::Duration;

use brine_runtime::locked::Locked;
use brine_wire::link::envelope::{Opener, Sealer};
use brine_wire::link::packet::{Kind, Packet, Request};
use brine_wire::{codec, limits};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::{Instant, MissedTickBehavior, interval_at};

use super::connection::{ConnectionState, QUEUE_BYTES};
use super::gauge::{self, Charge};
use super::{Connection, LinkError};

/// A session ends after this many heartbeat intervals in a row in which nothing arrived.
const MISSED_HEARTBEATS: u32 = 3;

/// Why a request has no reply.
#[derive(Debug, Clone, thiserror::Error)]
pub enum CallError {
    /// The request may or may not have been carried out.
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error("{0}")]
    Failed(String),
    #[error("the other side's release does not support this request")]
    Unsupported,
    #[error("the message has {0} bytes, and the limit is 8 MiB")]
    TooLarge(usize),
}

/// Sends `Out` and receives `In`. Dropping it ends the session, even if clones of its [`Sender`]
/// remain.
pub struct Session<Out, In> {
    pub sender: Sender<Out>,
    inbox: mpsc::UnboundedReceiver<Box<Incoming<In>>>,
}

/// A request or a notice.
pub struct Incoming<In> {
    pub message: In,
    pub responder: Responder,
}

impl<Out, In: DeserializeOwned + Send + 'static> Session<Out, In> {
    pub(super) fn begin(
        connection: Connection,
        sealer: Sealer,
        opener: Opener,
        heartbeat: Duration,
    ) -> Self {
        let inner = Arc::new(SessionInner {
            state: connection.state.clone(),
            sealer: Mutex::new(sealer),
            calls: Mutex::default(),
            credit: Arc::new(Semaphore::new(QUEUE_BYTES / 2)),
        });
        let (deliver, inbox) = mpsc::unbounded_channel();
        tokio::spawn(
            SessionTask { inner: inner.clone(), connection, opener, deliver }.run(heartbeat),
        );
        Self { sender: Sender { inner, out: PhantomData }, inbox }
    }

    /// The next request or notice. Replies and heartbeats are handled whether or not this is
    /// called.
    pub async fn receive(&mut self) -> Result<Incoming<In>, LinkError> {
        self.inbox.recv().await.map(|boxed| *boxed).ok_or_else(|| self.sender.inner.state.reason())
    }
}

impl<Out, In> Drop for Session<Out, In> {
    fn drop(&mut self) {
        self.sender.close();
    }
}

/// The sending half of a session. Clone it freely.
pub struct Sender<Out> {
    inner: Arc<SessionInner>,
    out: PhantomData<fn(Out)>,
}

impl<Out> Clone for Sender<Out> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), out: PhantomData }
    }
}

impl<Out> Sender<Out> {
    /// Lifts the limits for unauthenticated clients. Call it before telling the other side that it
    /// is admitted.
    pub fn admit(&self) {
        self.inner.state.admit();
    }

    pub fn close(&self) {
        self.inner.state.close(LinkError::Dropped);
    }

    pub fn is_closed(&self) -> bool {
        self.inner.state.ended().is_some()
    }

    /// Whether both send on the same session.
    pub fn is_same_session(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.inner, &other.inner)
    }
}

impl<Out: Serialize> Sender<Out> {
    /// Sends a one-way message. Notices have no backpressure, so they must be few or small.
    pub fn notify(&self, notice: impl Into<Out>) {
        self.inner.send(&Packet::encode(Kind::Notice, 0, &notice.into()));
    }

    pub async fn call<R: Request<Message = Out>>(&self, request: R) -> Result<R::Reply, CallError> {
        self.start(request).await?.await
    }

    /// Sends a request without waiting for its reply. Requests arrive in the order in which they
    /// were started. This waits while 16 MiB of them are unanswered.
    pub async fn start<R: Request<Message = Out>>(
        &self,
        request: R,
    ) -> Result<PendingReply<R::Reply>, CallError> {
        let number = self.inner.calls().next_number();
        let packet = Packet::encode(Kind::Request, number, &request.into());
        if packet.len() > limits::MESSAGE_BYTES {
            return Err(CallError::TooLarge(packet.len()));
        }
        let credit = self.inner.credit.clone().acquire_many_owned(gauge::cost(packet.len()) as u32);
        let credit = credit.await.map_err(|_| self.inner.state.reason())?;
        let (answer, receiver) = oneshot::channel();
        let mut calls = self.inner.calls();
        if self.inner.credit.is_closed() {
            return Err(self.inner.state.reason().into());
        }
        calls.unanswered.insert(number, (answer, credit));
        drop(calls);
        self.inner.send(&packet);
        Ok(PendingReply { receiver, state: self.inner.state.clone(), reply: PhantomData })
    }
}

type Answer = Result<Vec<u8>, CallError>;

/// The reply to a request that has been sent.
pub struct PendingReply<Reply> {
    receiver: oneshot::Receiver<Answer>,
    state: Arc<ConnectionState>,
    reply: PhantomData<fn() -> Reply>,
}

impl<Reply: DeserializeOwned> Future for PendingReply<Reply> {
    type Output = Result<Reply, CallError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.receiver).poll(context).map(|answer| {
            let body = answer.map_err(|_| self.state.reason())??;
            codec::decode(&body)
                .map_err(|why| CallError::Failed(format!("the reply is not valid: {why}")))
        })
    }
}

/// Replies to one request, from any thread. Until then, the request's bytes count against its
/// connection. If dropped unused, it replies with a failure. For a notice it does nothing.
pub struct Responder {
    inner: Arc<SessionInner>,
    number: Option<u64>,
    charge: Option<Charge>,
}

impl Responder {
    pub fn reply<R: Request>(mut self, reply: &R::Reply) {
        self.answer(Kind::Reply, reply);
    }

    pub fn fail(mut self, reason: impl Display) {
        self.answer(Kind::Failure, &format!("{reason:#}"));
    }

    pub fn finish<R: Request>(self, outcome: Result<R::Reply, impl Display>) {
        match outcome {
            Ok(reply) => self.reply::<R>(&reply),
            Err(reason) => self.fail(reason),
        }
    }

    fn answer<T: Serialize + ?Sized>(&mut self, kind: Kind, body: &T) {
        self.charge = None;
        let Some(number) = self.number.take() else { return };
        let mut packet = Packet::encode(kind, number, body);
        if packet.len() > limits::MESSAGE_BYTES {
            packet = Packet::encode(
                Kind::Failure,
                number,
                &CallError::TooLarge(packet.len()).to_string(),
            );
        }
        self.inner.send(&packet);
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        self.answer(Kind::Failure, "the request was abandoned");
    }
}

struct SessionInner {
    state: Arc<ConnectionState>,
    sealer: Mutex<Sealer>,
    calls: Mutex<Calls>,
    /// Closed when the session ends.
    credit: Arc<Semaphore>,
}

#[derive(Default)]
struct Calls {
    last_number: u64,
    unanswered: HashMap<u64, (oneshot::Sender<Answer>, OwnedSemaphorePermit)>,
}

impl Calls {
    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }
}

impl SessionInner {
    /// Queues the envelopes under the lock that assigns their nonces, so that they leave in order.
    fn send(&self, packet: &[u8]) {
        let mut sealer = self.sealer.locked();
        for envelope in sealer.seal(packet) {
            self.state.send(&envelope);
        }
    }

    fn send_heartbeat(&self) {
        let mut sealer = self.sealer.locked();
        self.state.send(&sealer.heartbeat());
    }

    fn calls(&self) -> MutexGuard<'_, Calls> {
        self.calls.locked()
    }
}

/// The task that reads a session and sends its heartbeats.
struct SessionTask<In> {
    inner: Arc<SessionInner>,
    connection: Connection,
    opener: Opener,
    deliver: mpsc::UnboundedSender<Box<Incoming<In>>>,
}

impl<In: DeserializeOwned> SessionTask<In> {
    async fn run(mut self, heartbeat: Duration) {
        let Err(reason) = self.read_loop(heartbeat).await;
        self.inner.state.close(reason);
        self.inner.credit.close();
        self.inner.calls().unanswered.clear();
    }

    /// Counts ticks instead of elapsed time, so that a pause of this process does not time the peer
    /// out.
    async fn read_loop(
        &mut self,
        heartbeat: Duration,
    ) -> Result<std::convert::Infallible, LinkError> {
        let mut ticks = interval_at(Instant::now() + heartbeat, heartbeat);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut silent_ticks = 0;
        loop {
            tokio::select! {
                envelope = self.connection.receive() => {
                    silent_ticks = 0;
                    if let Some(packet) = self.opener.open(envelope?, self.inner.state.message_limit())? {
                        self.route(&packet)?;
                    }
                }
                _ = ticks.tick() => {
                    silent_ticks += 1;
                    if silent_ticks > MISSED_HEARTBEATS {
                        return Err(LinkError::TimedOut);
                    }
                    self.inner.send_heartbeat();
                }
            }
        }
    }

    fn route(&self, bytes: &[u8]) -> Result<(), LinkError> {
        let Packet { kind, number, body } = Packet::parse(bytes).ok_or(LinkError::Malformed)?;
        let answer = match kind {
            Kind::Notice | Kind::Request => {
                self.deliver(body, (kind == Kind::Request).then_some(number));
                return Ok(());
            }
            Kind::Reply => Ok(body.to_vec()),
            Kind::Failure => {
                Err(CallError::Failed(codec::decode(body).map_err(|_| LinkError::Malformed)?))
            }
            Kind::Unsupported => Err(CallError::Unsupported),
        };
        let (caller, _credit) =
            self.inner.calls().unanswered.remove(&number).ok_or(LinkError::Malformed)?;
        let _ = caller.send(answer);
        Ok(())
    }

    fn deliver(&self, body: &[u8], number: Option<u64>) {
        let charge = Some(self.inner.state.inbound.charge(body.len()));
        let mut responder = Responder { inner: self.inner.clone(), number, charge };
        match codec::decode(body) {
            Ok(message) => drop(self.deliver.send(Box::new(Incoming { message, responder }))),
            Err(why) if why.is_unknown_variant() => responder.answer(Kind::Unsupported, &()),
            Err(why) => responder.fail(format_args!("the request is not valid: {why}")),
        }
    }
}
