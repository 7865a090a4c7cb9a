//! A server's open connections, and which of them makes room for a new one.
//!
//! A full server closes a connection instead of refusing one, so that holding connections open
//! locks nobody out. It takes the longest-waiting one of the network that has the most, and never
//! one that is serving a signed-in user.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, Ipv6Addr};
use std::sync::{Arc, Mutex};

use brine_runtime::locked::Locked;
use tokio::sync::oneshot;

/// What one client controls: an IPv4 address, or the first 64 bits of an IPv6 address.
pub fn network_of(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

/// The connection that a request arrived on. It is among the request's extensions.
#[derive(Clone)]
pub struct Connection {
    address: IpAddr,
    id: u64,
    table: Arc<Mutex<Table>>,
}

pub(crate) struct Table {
    max_connections: usize,
    max_per_address: usize,
    /// Numbers connections, and their turns in the queues.
    counter: u64,
    open: HashMap<u64, Entry>,
    /// For each network, the turns and ids of the connections that may be closed.
    closable: HashMap<IpAddr, BTreeSet<(u64, u64)>>,
    /// For each user, the number of protected connections.
    users: HashMap<String, usize>,
}

struct Entry {
    network: IpAddr,
    state: State,
    /// Dropping this closes the connection.
    _open: oneshot::Sender<()>,
}

enum State {
    Closable { turn: u64 },
    Serving { user: String },
}

impl Connection {
    /// Registers a new connection. The receiver completes when it has to close. `None` if every
    /// connection is serving a user.
    pub(crate) fn open(
        table: &Arc<Mutex<Table>>,
        address: IpAddr,
    ) -> Option<(Self, oneshot::Receiver<()>)> {
        let (id, closed) = table.locked().insert(network_of(address))?;
        Some((Self { address: address.to_canonical(), id, table: table.clone() }, closed))
    }

    pub fn address(&self) -> IpAddr {
        self.address
    }

    /// Keeps the connection open until the current response has ended. Returns false if `user`
    /// already has half of the server's connections.
    pub fn protect(&self, user: String) -> bool {
        let mut table = self.table.locked();
        let is_closable = |entry: &Entry| matches!(entry.state, State::Closable { .. });
        if table.open.get(&self.id).is_some_and(is_closable) {
            if table.users.get(&user).is_some_and(|&count| count >= table.max_connections / 2) {
                return false;
            }
            table.set_state(self.id, State::Serving { user });
        }
        true
    }

    /// Ends the protection, and puts the connection last in its network's queue.
    pub(crate) fn end_response(&self) {
        let mut table = self.table.locked();
        let turn = table.next_number();
        table.set_state(self.id, State::Closable { turn });
    }

    pub(crate) fn close(&self) {
        self.table.locked().remove(self.id);
    }
}

impl Table {
    pub(crate) fn new(max_connections: usize, max_per_address: usize) -> Self {
        let (open, closable, users) = Default::default();
        Self { max_connections, max_per_address, counter: 0, open, closable, users }
    }

    fn insert(&mut self, network: IpAddr) -> Option<(u64, oneshot::Receiver<()>)> {
        let crowded =
            match self.closable.get(&network) {
                Some(own) if own.len() >= self.max_per_address => Some(own),
                _ if self.open.len() < self.max_connections => None,
                _ => Some(self.closable.values().max_by_key(|queue| {
                    (queue.len(), std::cmp::Reverse(queue.first().copied()))
                })?),
            };
        if let Some(&(_, oldest)) = crowded.and_then(BTreeSet::first) {
            self.remove(oldest);
        }
        let (id, (open, closed)) = (self.next_number(), oneshot::channel());
        self.add(id, Entry { network, state: State::Closable { turn: id }, _open: open });
        Some((id, closed))
    }

    fn next_number(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }

    fn set_state(&mut self, id: u64, state: State) {
        if let Some(entry) = self.remove(id) {
            self.add(id, Entry { state, ..entry });
        }
    }

    fn add(&mut self, id: u64, entry: Entry) {
        match &entry.state {
            State::Closable { turn } => {
                self.closable.entry(entry.network).or_default().insert((*turn, id));
            }
            State::Serving { user } => *self.users.entry(user.clone()).or_default() += 1,
        }
        self.open.insert(id, entry);
    }

    fn remove(&mut self, id: u64) -> Option<Entry> {
        let entry = self.open.remove(&id)?;
        match &entry.state {
            State::Closable { turn } => {
                let queue = self.closable.get_mut(&entry.network)?;
                queue.remove(&(*turn, id));
                if queue.is_empty() {
                    self.closable.remove(&entry.network);
                }
            }
            State::Serving { user } => {
                let count = self.users.get_mut(user)?;
                *count -= 1;
                if *count == 0 {
                    self.users.remove(user);
                }
            }
        }
        Some(entry)
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot::error::TryRecvError;

    use super::*;

    #[test]
    fn a_flood_closes_only_its_own_connections_and_a_user_gets_half() {
        let table = Arc::new(Mutex::new(Table::new(6, 4)));
        let open = |address: &str| Connection::open(&table, address.parse().unwrap()).unwrap();
        let is_open = |(_, closed): &mut (Connection, oneshot::Receiver<()>)| {
            closed.try_recv() == Err(TryRecvError::Empty)
        };
        let mut bystander = open("127.0.0.2");
        let mut streams = [(); 3].map(|()| open("2001:db8::1"));
        assert!(streams.iter().all(|(it, _)| it.protect("alice".into())));
        let mut flood = Vec::from_iter((2..50).map(|n| open(&format!("2001:db8::{n}"))));
        assert!(is_open(&mut bystander) && streams.iter_mut().all(is_open));
        assert_eq!(flood.iter_mut().map(is_open).filter(|is_open| *is_open).count(), 2);

        assert!(!bystander.0.protect("alice".into()));
        streams[0].0.end_response();
        assert!(bystander.0.protect("alice".into()));

        flood.iter().chain(&streams).chain([&bystander]).for_each(|(it, _)| it.close());
        let table = table.locked();
        assert!(table.open.is_empty() && table.closable.is_empty() && table.users.is_empty());
    }
}
