//! A command's end of the socket.

use std::io::{self, BufReader, Read, Write};
use std::marker::PhantomData;
use std::path::Path;

use anyhow::{Context, Result, bail};
use brine_wire::codec;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Reply, SOCKET, frame, short_path};
use crate::cli::UsageError;

/// The client's stream of reply items. It ends with the daemon's error, if any.
pub struct Replies<Item> {
    stream: BufReader<Box<dyn Read + Send>>,
    daemon: &'static str,
    item: PhantomData<Item>,
}

impl<Item: DeserializeOwned> Replies<Item> {
    /// Sends a request to the daemon whose socket is in `dir`.
    pub fn request(daemon: &'static str, dir: &Path, request: &impl Serialize) -> Result<Self> {
        Self::request_if_running(daemon, dir, request)?.with_context(|| {
            let socket = dir.join(SOCKET);
            format!(
                "{daemon} is not running: nothing listens on {}; start it, or name its \
                 settings with -c",
                socket.display()
            )
        })
    }

    /// Like [`request`](Self::request), but returns `None` if the daemon is not running.
    pub fn request_if_running(
        daemon: &'static str,
        dir: &Path,
        request: &impl Serialize,
    ) -> Result<Option<Self>> {
        let socket = dir.join(SOCKET);
        let connected = short_path(dir)
            .and_then(|(_dir_file, path)| std::os::unix::net::UnixStream::connect(path));
        let mut stream = match connected {
            Ok(stream) => stream,
            Err(error) => match error.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => return Ok(None),
                io::ErrorKind::PermissionDenied => {
                    bail!("only the user that runs {daemon} may open {}", socket.display())
                }
                _ => bail!("cannot open {}: {error}", socket.display()),
            },
        };
        let mut bytes = frame(request);
        if let Ok(name) = std::env::var("SUDO_USER") {
            codec::encode_into(&mut bytes, &name);
            let len = (bytes.len() - 4) as u32;
            bytes[..4].copy_from_slice(&len.to_le_bytes());
        }
        match stream.write_all(&bytes) {
            // The daemon may have refused the request before reading it, and said why.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
            sent => sent.with_context(|| format!("{daemon} did not take the request"))?,
        }
        Ok(Some(Self::from_stream(daemon, Box::new(stream))))
    }

    /// Reads a reply's frames from another transport, on which an empty frame is a keep-alive.
    pub fn from_stream(daemon: &'static str, stream: Box<dyn Read + Send>) -> Self {
        Self { stream: BufReader::with_capacity(64 << 10, stream), daemon, item: PhantomData }
    }

    /// The next item, or `None` once the reply is complete.
    pub fn next_item(&mut self) -> Result<Option<Item>> {
        loop {
            let bytes = self
                .read()
                .with_context(|| format!("{} stopped before it had answered", self.daemon))?;
            match codec::decode(&bytes)
                .context("the answer is from another release; restart the daemon")?
            {
                Reply::Item(item) => return Ok(Some(item)),
                Reply::Warning(text) => tracing::warn!("{text}"),
                Reply::Done => return Ok(None),
                Reply::Failed(why) => bail!(why),
                Reply::UsageError(why) => bail!(UsageError(why)),
            }
        }
    }

    /// Reads a reply that has exactly one item.
    pub fn only_item(mut self) -> Result<Item> {
        let item = self.next_item()?.context("the answer is empty")?;
        self.next_item().map(|_| item)
    }

    /// Whether the next read may block, in which case the caller should flush its output.
    pub fn is_drained(&self) -> bool {
        self.stream.buffer().is_empty()
    }

    fn read(&mut self) -> io::Result<Vec<u8>> {
        let mut len = [0; 4];
        while len == [0; 4] {
            self.stream.read_exact(&mut len)?;
        }
        let mut bytes = vec![0; u32::from_le_bytes(len) as usize];
        self.stream.read_exact(&mut bytes).map(|()| bytes)
    }
}
