//! The task that owns a socket, and moves bytes between it and its connections.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use brine_wire::zmtp;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::connection::{Command, Connection, Line, Queued};
use super::gauge::Gauge;
use super::socket::{Route, Sent, Socket};
use super::{Address, LinkError};

/// While this much has been received and not yet handled, over all connections, the socket is not
/// read, and TCP holds the senders back.
const BACKLOG_BYTES: usize = 96 << 20;

/// How soon to look again when input is held back or output is waiting for room.
const RETRY: Duration = Duration::from_millis(10);

/// The most reads, or writes, in one turn, so that neither starves the other.
const TURN: usize = 128;

const CONNECT_LIMIT: Duration = Duration::from_secs(4);

/// A bound port.
pub struct Listener {
    connections: mpsc::UnboundedReceiver<Connection>,
    address: SocketAddr,
}

impl Listener {
    pub fn bind(at: SocketAddr) -> Result<Self, LinkError> {
        let (socket, address) = Socket::bind(at)?;
        Ok(Self { connections: Driver::spawn(socket), address })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub async fn accept(&mut self) -> Option<Connection> {
        self.connections.recv().await
    }
}

/// Looks the name up, and connects to the first of its addresses that answers.
pub async fn dial(address: &Address) -> Result<Connection, LinkError> {
    let mut failure = LinkError::Refused;
    for to in address.resolve().await? {
        let attempt = async {
            Driver::spawn(Socket::connect(to).await?).recv().await.ok_or(LinkError::Closed)
        };
        match timeout(CONNECT_LIMIT, attempt).await.unwrap_or(Err(LinkError::Silent)) {
            Ok(connection) => return Ok(connection),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

struct Reading {
    line: Arc<Line>,
    decoder: zmtp::Decoder,
    frames: mpsc::UnboundedSender<Queued>,
}

/// Why a turn of reading has ended.
#[derive(Clone, Copy, PartialEq)]
enum Input {
    /// The socket will signal the next, unless it is sent on first.
    Drained,
    More,
    /// Too much is waiting to be handled.
    HeldBack,
}

struct Driver {
    socket: Socket,
    reading: HashMap<Route, Reading>,
    /// What libzmq had no room for. `None` stands for the closing of the connection.
    waiting: HashMap<Route, VecDeque<Option<Queued>>>,
    backlog: Arc<Gauge>,
    commands: mpsc::UnboundedSender<Command>,
    accepted: mpsc::UnboundedSender<Connection>,
}

impl Driver {
    /// The task ends when it has no connection and nobody waits for one.
    fn spawn(socket: Socket) -> mpsc::UnboundedReceiver<Connection> {
        let (commands, inbox) = mpsc::unbounded_channel();
        let (accepted, connections) = mpsc::unbounded_channel();
        let (reading, waiting, backlog) = Default::default();
        tokio::spawn(Self { socket, reading, waiting, backlog, commands, accepted }.run(inbox));
        connections
    }

    async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Command>) {
        let mut commands = Vec::new();
        while !(self.reading.is_empty() && self.accepted.is_closed()) {
            let mut input = self.read();
            if !self.waiting.is_empty() {
                self.flush();
                if input == Input::Drained && self.socket.has_input() {
                    input = Input::More;
                }
            }
            let held_back = input == Input::HeldBack;
            if input == Input::More {
                commands.extend(std::iter::from_fn(|| inbox.try_recv().ok()).take(TURN));
                tokio::task::yield_now().await;
            } else {
                tokio::select! {
                    () = self.socket.signalled() => {}
                    _ = inbox.recv_many(&mut commands, TURN) => {}
                    () = sleep(RETRY), if held_back || !self.waiting.is_empty() => {}
                    () = self.accepted.closed(), if self.reading.is_empty() => {}
                }
            }
            for command in commands.drain(..) {
                self.obey(command);
            }
        }
    }

    fn read(&mut self) -> Input {
        for _ in 0..TURN {
            if self.backlog.bytes() > BACKLOG_BYTES {
                return Input::HeldBack;
            }
            let Some((route, mut bytes)) = self.socket.receive() else { return Input::Drained };
            // The notices for a new connection and a closed one look alike. A late one for a
            // closed connection opens one that cannot be written to, and so ends at once.
            match self.reading.get_mut(&route) {
                None if bytes.is_empty() => self.open(route),
                None => {}
                Some(reading) => {
                    if let Err(reason) = reading.take(&mut bytes) {
                        self.end(route, reason);
                    }
                }
            }
        }
        Input::More
    }

    fn open(&mut self, route: Route) {
        let line = Arc::new(Line::new(route, self.commands.clone(), Gauge::within(&self.backlog)));
        line.send_unframed(zmtp::greeting());
        let (frames, receiver) = mpsc::unbounded_channel();
        self.reading
            .insert(route, Reading { line: line.clone(), decoder: Default::default(), frames });
        let _ = self.accepted.send(Connection { line, frames: receiver });
    }

    fn end(&mut self, route: Route, reason: LinkError) {
        if let Some(reading) = self.reading.remove(&route) {
            reading.line.close(reason);
        }
    }

    fn obey(&mut self, command: Command) {
        let (route, item) = match command {
            Command::Send(route, queued) => (route, Some(queued)),
            Command::Close(route) => {
                self.reading.remove(&route);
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
                    // The connection's next heartbeat finds the same, and ends it.
                    Sent::Gone => break,
                }
            }
            false
        });
    }
}

impl Reading {
    fn take(&mut self, message: &mut zmq::Message) -> Result<(), LinkError> {
        if message.is_empty() {
            return Err(LinkError::Closed);
        }
        self.line.address.get_or_init(|| message.gets("Peer-Address").unwrap_or("?").to_owned());
        let mut input = &message[..];
        while let Some(frame) = self.decoder.decode(&mut input, self.line.frame_limit())? {
            if self.line.is_flooded() {
                return Err(LinkError::Flooded);
            }
            let charge = self.line.inbound.charge(frame.len());
            let _ = self.frames.send((frame, charge));
        }
        Ok(())
    }
}

fn bytes(item: &Option<Queued>) -> &[u8] {
    item.as_ref().map_or(&[], |(bytes, _)| bytes)
}
