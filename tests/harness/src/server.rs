//! Runs a third-party server on loopback.

use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Command};

use crate::{spawn_tied, wait_until};

/// Dropping this kills the server.
pub struct Server {
    pub address: SocketAddr,
    child: Child,
}

impl Server {
    /// Starts the server and waits until it listens.
    #[track_caller]
    pub fn start(command: Command, address: SocketAddr) -> Self {
        let server = Self { address, child: spawn_tied(command) };
        wait_until("the server to listen", || TcpStream::connect(address).is_ok());
        server
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
