//! A TCP relay that stands between two services, counts their bytes, and breaks on request.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;

type Tamper = Box<dyn FnMut(&mut Vec<u8>) + Send>;

/// *Up* is from the side that dials, and *down* is back to it.
pub struct Relay {
    address: SocketAddr,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// Up and down: the bytes passed on, and the count at which to stop passing any.
    passed: [u64; 2],
    stop_at: [Option<u64>; 2],
    refusing: bool,
    closed: bool,
    /// Counts the cuts, so that a connection that is held knows that it is over.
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
        let relay = Self { address, shared: Arc::default() };
        let shared = relay.shared.clone();
        thread::spawn(move || {
            for caller in listener.incoming().flatten().take_while(|_| !shared.lock().closed) {
                let _ = shared.connect(caller, to);
            }
        });
        relay
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn bytes_up(&self) -> u64 {
        self.shared.lock().passed[UP]
    }

    pub fn bytes_down(&self) -> u64 {
        self.shared.lock().passed[DOWN]
    }

    /// How many connections it has relayed.
    pub fn connections(&self) -> usize {
        self.shared.lock().connections
    }

    /// Passes this many more bytes up, and then holds the rest with the connection open.
    pub fn hold_up_after(&self, bytes: u64) {
        self.shared.change(|state| state.stop_at[UP] = Some(state.passed[UP] + bytes));
    }

    pub fn hold_down_after(&self, bytes: u64) {
        self.shared.change(|state| state.stop_at[DOWN] = Some(state.passed[DOWN] + bytes));
    }

    /// Has each piece that goes up changed first.
    pub fn tamper(&self, tamper: impl FnMut(&mut Vec<u8>) + Send + 'static) {
        self.shared.change(|state| state.tamper = Some(Box::new(tamper)));
    }

    /// Closes its connections, loses what it holds, and closes new ones until it is mended.
    pub fn cut(&self) {
        self.shared.change(|state| {
            (state.refusing, state.cuts) = (true, state.cuts + 1);
            state.streams.drain(..).for_each(|stream| drop(stream.shutdown(Shutdown::Both)));
        });
    }

    /// Passes everything on again, unchanged.
    pub fn mend(&self) {
        self.shared.change(|state| {
            (state.refusing, state.stop_at, state.tamper) = (false, [None; 2], None)
        });
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.cut();
        self.shared.change(|state| state.closed = true);
        // Wakes the thread that accepts.
        let _ = TcpStream::connect(self.address);
    }
}

impl Shared {
    fn connect(self: &Arc<Self>, caller: TcpStream, to: SocketAddr) -> std::io::Result<()> {
        let mut state = self.lock();
        if state.refusing {
            return Ok(());
        }
        let callee = TcpStream::connect(to)?;
        state.connections += 1;
        for (from, to, way) in [(&caller, &callee, UP), (&callee, &caller, DOWN)] {
            to.set_nodelay(true)?;
            let (shared, from, to, cuts) =
                (self.clone(), from.try_clone()?, to.try_clone()?, state.cuts);
            thread::spawn(move || {
                shared.pass(&from, &to, way, cuts);
                to.shutdown(Shutdown::Both)
            });
        }
        state.streams.retain(|stream| stream.peer_addr().is_ok());
        state.streams.extend([caller, callee]);
        Ok(())
    }

    fn pass(&self, mut from: &TcpStream, mut to: &TcpStream, way: usize, cuts: u64) -> Option<()> {
        let mut buffer = vec![0; 64 << 10];
        loop {
            let len = from.read(&mut buffer).ok().filter(|&len| len > 0)?;
            let mut piece = buffer[..len].to_vec();
            if let Some(tamper) = self.lock().tamper.as_mut().filter(|_| way == UP) {
                tamper(&mut piece);
            }
            while !piece.is_empty() {
                let room = |state: &State| {
                    state.stop_at[way]
                        .map_or(u64::MAX, |stop| stop.saturating_sub(state.passed[way]))
                };
                let waited = self
                    .changed
                    .wait_while(self.lock(), |state| room(state) == 0 && state.cuts == cuts);
                let mut state = waited.ok().filter(|state| state.cuts == cuts)?;
                let len = room(&state).min(piece.len() as u64);
                state.passed[way] += len;
                drop(state);
                to.write_all(piece.drain(..len as usize).as_slice()).ok()?;
            }
        }
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.lock());
        self.changed.notify_all();
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}
