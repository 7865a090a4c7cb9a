//! A TCP proxy between two daemons that counts bytes and injects faults.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;

type Tamper = Box<dyn FnMut(&mut Vec<u8>) + Send>;

/// *Up* is from the side that connects to the side that listens, and *down* is the reverse.
pub struct Relay {
    address: SocketAddr,
    inner: Arc<RelayInner>,
}

#[derive(Default)]
struct RelayInner {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// For each direction: the bytes forwarded, and the count at which to stop forwarding.
    forwarded: [u64; 2],
    stop_at: [Option<u64>; 2],
    refusing: bool,
    closed: bool,
    /// Counts the cuts, so that a stalled connection can tell that it was closed.
    cuts: u64,
    connections: usize,
    streams: Vec<TcpStream>,
    tamper: Option<Tamper>,
}

const UP: usize = 0;
const DOWN: usize = 1;

impl Relay {
    pub fn new(address: SocketAddr, to: SocketAddr) -> Self {
        let listener = TcpListener::bind(address).expect("the address is free");
        let relay = Self { address, inner: Arc::default() };
        let inner = relay.inner.clone();
        thread::spawn(move || {
            for caller in listener.incoming().flatten().take_while(|_| !inner.lock().closed) {
                let _ = inner.connect(caller, to);
            }
        });
        relay
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn bytes_up(&self) -> u64 {
        self.inner.lock().forwarded[UP]
    }

    pub fn bytes_down(&self) -> u64 {
        self.inner.lock().forwarded[DOWN]
    }

    /// How many connections it has relayed.
    pub fn connections(&self) -> usize {
        self.inner.lock().connections
    }

    /// Forwards this many more bytes up, then stalls with the connection open.
    pub fn hold_up_after(&self, bytes: u64) {
        self.inner.apply(|state| state.stop_at[UP] = Some(state.forwarded[UP] + bytes));
    }

    pub fn hold_down_after(&self, bytes: u64) {
        self.inner.apply(|state| state.stop_at[DOWN] = Some(state.forwarded[DOWN] + bytes));
    }

    /// Applies `tamper` to each buffer that goes up, before forwarding it.
    pub fn tamper(&self, tamper: impl FnMut(&mut Vec<u8>) + Send + 'static) {
        self.inner.apply(|state| state.tamper = Some(Box::new(tamper)));
    }

    /// Closes all connections, discards buffered data, and closes new connections until
    /// [`heal`](Self::heal).
    pub fn cut(&self) {
        self.inner.apply(|state| {
            (state.refusing, state.cuts) = (true, state.cuts + 1);
            state.streams.drain(..).for_each(|stream| drop(stream.shutdown(Shutdown::Both)));
        });
    }

    /// Clears all faults.
    pub fn heal(&self) {
        self.inner.apply(|state| {
            (state.refusing, state.stop_at, state.tamper) = (false, [None; 2], None)
        });
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.cut();
        self.inner.apply(|state| state.closed = true);
        // Wake the accept thread.
        let _ = TcpStream::connect(self.address);
    }
}

impl RelayInner {
    fn connect(self: &Arc<Self>, caller: TcpStream, to: SocketAddr) -> std::io::Result<()> {
        let mut state = self.lock();
        if state.refusing {
            return Ok(());
        }
        let callee = TcpStream::connect(to)?;
        state.connections += 1;
        for (from, to, direction) in [(&caller, &callee, UP), (&callee, &caller, DOWN)] {
            to.set_nodelay(true)?;
            let (inner, from, to, cuts) =
                (self.clone(), from.try_clone()?, to.try_clone()?, state.cuts);
            thread::spawn(move || {
                inner.forward(&from, &to, direction, cuts);
                to.shutdown(Shutdown::Both)
            });
        }
        state.streams.retain(|stream| stream.peer_addr().is_ok());
        state.streams.extend([caller, callee]);
        Ok(())
    }

    fn forward(
        &self,
        mut from: &TcpStream,
        mut to: &TcpStream,
        direction: usize,
        cuts: u64,
    ) -> Option<()> {
        let mut buffer = vec![0; 64 << 10];
        loop {
            let len = from.read(&mut buffer).ok().filter(|&len| len > 0)?;
            let mut piece = buffer[..len].to_vec();
            if let Some(tamper) = self.lock().tamper.as_mut().filter(|_| direction == UP) {
                tamper(&mut piece);
            }
            while !piece.is_empty() {
                let room = |state: &State| {
                    state.stop_at[direction]
                        .map_or(u64::MAX, |stop| stop.saturating_sub(state.forwarded[direction]))
                };
                let waited = self
                    .changed
                    .wait_while(self.lock(), |state| room(state) == 0 && state.cuts == cuts);
                let mut state = waited.ok().filter(|state| state.cuts == cuts)?;
                let len = room(&state).min(piece.len() as u64);
                state.forwarded[direction] += len;
                drop(state);
                to.write_all(piece.drain(..len as usize).as_slice()).ok()?;
            }
        }
    }

    fn apply(&self, apply: impl FnOnce(&mut State)) {
        apply(&mut self.lock());
        self.changed.notify_all();
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}
