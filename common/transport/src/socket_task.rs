//! The task that owns a socket, and moves bytes between it and its connections.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use brine_wire::link::zmtp;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::connection::{Command, Connection, ConnectionState, Queued};
use super::gauge::Gauge;
use super::socket::{Route, Sent, Socket};
use super::{Address, LinkError};

/// While this many received bytes are unhandled, over all connections, the socket is not read, and
/// TCP applies backpressure.
const BACKLOG_BYTES: usize = 96 << 20;

/// The polling interval while input is throttled or output is blocked.
const RETRY: Duration = Duration::from_millis(10);

/// The most reads, or writes, in one batch, so that neither starves the other.
const BATCH_SIZE: usize = 128;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);

/// A bound port.
pub struct Listener {
    connections: mpsc::UnboundedReceiver<Connection>,
    address: SocketAddr,
}

impl Listener {
    pub fn bind(at: SocketAddr) -> Result<Self, LinkError> {
        let (socket, address) = Socket::bind(at)?;
        Ok(Self { connections: SocketTask::spawn(socket), address })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub async fn accept(&mut self) -> Option<Connection> {
        self.connections.recv().await
    }
}

/// Resolves the address, and connects to the first IP address that answers.
pub async fn dial(address: &Address) -> Result<Connection, LinkError> {
    let mut failure = LinkError::Refused;
    for to in address.resolve().await? {
        let attempt = async {
            SocketTask::spawn(Socket::connect(to).await?).recv().await.ok_or(LinkError::Closed)
        };
        match timeout(CONNECT_TIMEOUT, attempt).await.unwrap_or(Err(LinkError::TimedOut)) {
            Ok(connection) => return Ok(connection),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

struct Inbound {
    state: Arc<ConnectionState>,
    decoder: zmtp::Decoder,
    frames: mpsc::UnboundedSender<Queued>,
}

/// Why a batch of reads ended.
#[derive(Clone, Copy, PartialEq)]
enum ReadOutcome {
    /// No input is left. The socket will signal new input, unless a send comes first.
    Drained,
    More,
    /// Too much input is unhandled.
    Backpressure,
}

struct SocketTask {
    socket: Socket,
    inbound: HashMap<Route, Inbound>,
    /// Output that libzmq had no room for. `None` is a queued close.
    waiting: HashMap<Route, VecDeque<Option<Queued>>>,
    backlog: Arc<Gauge>,
    commands: mpsc::UnboundedSender<Command>,
    accepted: mpsc::UnboundedSender<Connection>,
}

impl SocketTask {
    /// The task ends when it has no connection and nobody waits for one.
    fn spawn(socket: Socket) -> mpsc::UnboundedReceiver<Connection> {
        let (commands, inbox) = mpsc::unbounded_channel();
        let (accepted, connections) = mpsc::unbounded_channel();
        let (inbound, waiting, backlog) = Default::default();
        tokio::spawn(Self { socket, inbound, waiting, backlog, commands, accepted }.run(inbox));
        connections
    }

    async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Command>) {
        let mut commands = Vec::new();
        while !(self.inbound.is_empty() && self.accepted.is_closed()) {
            let mut input = self.read();
            if !self.waiting.is_empty() {
                self.flush();
                if input == ReadOutcome::Drained && self.socket.has_input() {
                    input = ReadOutcome::More;
                }
            }
            let is_throttled = input == ReadOutcome::Backpressure;
            if input == ReadOutcome::More {
                commands.extend(std::iter::from_fn(|| inbox.try_recv().ok()).take(BATCH_SIZE));
                tokio::task::yield_now().await;
            } else {
                tokio::select! {
                    () = self.socket.signalled() => {}
                    _ = inbox.recv_many(&mut commands, BATCH_SIZE) => {}
                    () = sleep(RETRY), if is_throttled || !self.waiting.is_empty() => {}
                    () = self.accepted.closed(), if self.inbound.is_empty() => {}
                }
            }
            for command in commands.drain(..) {
                self.handle_command(command);
            }
        }
    }

    fn read(&mut self) -> ReadOutcome {
        for _ in 0..BATCH_SIZE {
            if self.backlog.bytes() > BACKLOG_BYTES {
                return ReadOutcome::Backpressure;
            }
            let Some((route, mut bytes)) = self.socket.receive() else {
                return ReadOutcome::Drained;
            };
            // libzmq signals both a new and a closed connection with an empty message. A late close
            // notice opens an entry that cannot be written to, and so ends at once.
            match self.inbound.get_mut(&route) {
                None if bytes.is_empty() => self.open(route),
                None => {}
                Some(inbound) => {
                    if let Err(reason) = inbound.handle_bytes(&mut bytes) {
                        self.end(route, reason);
                    }
                }
            }
        }
        ReadOutcome::More
    }

    fn open(&mut self, route: Route) {
        let state = Arc::new(ConnectionState::new(
            route,
            self.commands.clone(),
            Gauge::within(&self.backlog),
        ));
        state.send_unframed(zmtp::greeting());
        let (frames, receiver) = mpsc::unbounded_channel();
        self.inbound
            .insert(route, Inbound { state: state.clone(), decoder: Default::default(), frames });
        let _ = self.accepted.send(Connection { state, frames: receiver });
    }

    fn end(&mut self, route: Route, reason: LinkError) {
        if let Some(inbound) = self.inbound.remove(&route) {
            inbound.state.close(reason);
        }
    }

    fn handle_command(&mut self, command: Command) {
        let (route, item) = match command {
            Command::Send(route, queued) => (route, Some(queued)),
            Command::Close(route) => {
                self.inbound.remove(&route);
                self.waiting.remove(&route);
                (route, None)
            }
        };
        if let Some(queue) = self.waiting.get_mut(&route) {
            return queue.push_back(item);
        }
        match self.socket.send(&route, bytes(&item)) {
            Sent::Done => {}
            Sent::Full => self.waiting.entry(route).or_default().push_back(item),
            Sent::Gone => self.end(route, LinkError::Closed),
        }
    }

    fn flush(&mut self) {
        self.waiting.retain(|route, queue| {
            while let Some(item) = queue.front() {
                match self.socket.send(route, bytes(item)) {
                    Sent::Done => drop(queue.pop_front()),
                    Sent::Full => return true,
                    // The connection's next heartbeat fails the same way, and closes it.
                    Sent::Gone => break,
                }
            }
            false
        });
    }
}

impl Inbound {
    fn handle_bytes(&mut self, message: &mut zmq::Message) -> Result<(), LinkError> {
        if message.is_empty() {
            return Err(LinkError::Closed);
        }
        self.state.address.get_or_init(|| message.gets("Peer-Address").unwrap_or("?").to_owned());
        let mut input = &message[..];
        while let Some(frame) = self.decoder.decode(&mut input, self.state.frame_limit())? {
            if self.state.is_flooded() {
                return Err(LinkError::Flooded);
            }
            let charge = self.state.inbound.charge(frame.len());
            let _ = self.frames.send((frame, charge));
        }
        Ok(())
    }
}

fn bytes(item: &Option<Queued>) -> &[u8] {
    item.as_ref().map_or(&[], |(bytes, _)| bytes)
}
