//! The Unix socket through which commands talk to the daemon on their host.
//!
//! A client sends one request and reads items until the final status. Each frame is a length (u32,
//! little-endian) and an encoded value. In the request's frame, the name of the user who ran sudo
//! may follow that value.

mod client;
mod server;
mod sink;

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use brine_wire::codec;
use serde::{Deserialize, Serialize};

pub use self::client::Replies;
pub use self::server::{Admission, Peer, Server};
pub use self::sink::{Piece, ReplySink, ReplyStream, last_frame};

const SOCKET: &str = "control.sock";

/// What a request names does not exist.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NotFound(pub String);

/// A request is past a limit, and nothing was done.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct OverLimit(pub String);

/// A request is too large, so repeating it cannot help.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TooLarge(pub String);

/// A request cannot be served now, and may succeed later.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unavailable(pub String);

#[derive(Serialize, Deserialize)]
enum Reply<Item> {
    Item(Item),
    Warning(String),
    Done,
    Failed(String),
    /// A usage error. Nothing was done.
    #[serde(rename = "Misused")]
    UsageError(String),
}

fn frame(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = vec![0; 4];
    codec::encode_into(&mut bytes, value);
    let len = (bytes.len() - 4) as u32;
    bytes[..4].copy_from_slice(&len.to_le_bytes());
    bytes
}

/// A socket path is limited to 107 bytes, so this goes through `/proc/self/fd`. The path is valid
/// while the returned file is open.
fn short_path(dir: &Path) -> io::Result<(File, PathBuf)> {
    // Other users may enter the directory, and not read it.
    let dir_file = File::options().read(true).custom_flags(nix::libc::O_PATH).open(dir)?;
    let path = format!("/proc/self/fd/{}/{SOCKET}", dir_file.as_raw_fd());
    Ok((dir_file, path.into()))
}
