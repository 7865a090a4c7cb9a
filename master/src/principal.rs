//! The identity of a request's sender.

use std::fmt;

use nix::unistd::Uid;

#[derive(Clone)]
pub(crate) enum Principal {
    /// A client of the Unix socket, which only root and the daemon's own user can open.
    SocketUser { uid: Uid },
    /// A rule of the reactor, named by its file.
    Reactor { rule: String },
    /// The code of a minion's pillar.
    Pillar,
}

impl Principal {
    /// The user name to record in jobs and events. `None` for a client of the socket, which names
    /// its user in the request, since only the client can see `SUDO_USER`.
    pub(crate) fn user(&self) -> Option<&'static str> {
        match self {
            Self::SocketUser { .. } => None,
            // As in Salt.
            Self::Reactor { .. } => Some("Reactor"),
            Self::Pillar => Some("Pillar"),
        }
    }
}

impl fmt::Display for Principal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SocketUser { uid } => write!(f, "a client of the socket with uid {uid}"),
            Self::Reactor { rule } => write!(f, "the reactor's rule {rule}"),
            Self::Pillar => f.write_str("a pillar's code"),
        }
    }
}
