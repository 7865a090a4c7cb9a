//! The Unix socket through which commands talk to the daemon on their host.
//!
//! A client sends one request and reads items until the final status. Each frame is a length (u32,
//! little-endian) and an encoded value. Only the daemon's user and root can connect.

use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, Read, Write};
use std::marker::PhantomData;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use brine_wire::codec;
use nix::unistd::Uid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;

use crate::cli::UsageError;
use crate::storage;

const SOCKET: &str = "control.sock";
const REQUEST_BYTES: u32 = 64 << 20;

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

/// The daemon's listening socket.
pub struct Server(UnixListener);

impl Server {
    /// Replaces any existing socket, so the caller must hold the lock on the data directory.
    pub fn bind(dir: &Path) -> Result<Self> {
        storage::private_dir(dir)?;
        let bind = || {
            let (_dir_file, path) = short_path(dir)?;
            let _ = fs::remove_file(&path);
            let listener = UnixListener::bind(&path)?;
            fs::set_permissions(&path, Permissions::from_mode(0o600)).map(|()| Self(listener))
        };
        bind().with_context(|| format!("cannot listen on {}", dir.join(SOCKET).display()))
    }

    /// Serves each client in its own task, which is dropped if the client disconnects.
    pub async fn serve<Request, Answer>(
        self,
        handler: impl Fn(Request, ReplySink) -> Answer + Clone + Send + 'static,
    ) where
        Request: DeserializeOwned + Send + 'static,
        Answer: Future<Output = Result<()>> + Send + 'static,
    {
        self.serve_with_uid(move |_, request, sink| handler(request, sink)).await;
    }

    /// Like [`serve`](Self::serve), and passes the client's user id as the kernel reports it.
    pub async fn serve_with_uid<Request, Answer>(
        self,
        handler: impl Fn(Uid, Request, ReplySink) -> Answer + Clone + Send + 'static,
    ) where
        Request: DeserializeOwned + Send + 'static,
        Answer: Future<Output = Result<()>> + Send + 'static,
    {
        loop {
            match self.0.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(handle_connection(stream, handler.clone()))),
                Err(error) => {
                    tracing::warn!("cannot accept a client's connection: {error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }
}

/// Sends reply items to a client. Sending applies backpressure, so a stalled client costs no
/// memory, and fails once the client has disconnected.
#[derive(Clone)]
pub struct ReplySink(mpsc::Sender<Vec<u8>>);

impl ReplySink {
    /// Runs a request handler in-process, without a socket, and passes each item to `on_item`.
    pub async fn collect<Item: DeserializeOwned, Answer: Future<Output = Result<()>>>(
        handler: impl FnOnce(Self) -> Answer,
        mut on_item: impl FnMut(Item),
    ) -> Result<()> {
        let (sink, mut frames) = mpsc::channel::<Vec<u8>>(4);
        let taking = async {
            while let Some(frame) = frames.recv().await {
                match codec::decode(&frame[4..])? {
                    Reply::Item(item) => on_item(item),
                    Reply::Warning(text) => tracing::debug!("{text}"),
                    Reply::Done | Reply::Failed(_) | Reply::UsageError(_) => {}
                }
            }
            Ok(())
        };
        tokio::try_join!(handler(Self(sink)), taking).map(drop)
    }

    pub async fn send(&self, item: impl Serialize) -> Result<()> {
        self.reply(frame(&Reply::Item(item))).await
    }

    /// Like [`send`](Self::send), for blocking threads.
    pub fn send_blocking(&self, item: impl Serialize) -> Result<()> {
        self.0.blocking_send(frame(&Reply::Item(item))).context("the client has disconnected")
    }

    /// Prints a warning on the client's standard error.
    pub async fn warn(&self, text: String) -> Result<()> {
        self.reply(frame(&Reply::<()>::Warning(text))).await
    }

    async fn reply(&self, frame: Vec<u8>) -> Result<()> {
        self.0.send(frame).await.context("the client has disconnected")
    }
}

/// The client's stream of reply items. It ends with the daemon's error, if any.
pub struct Replies<Item> {
    stream: BufReader<std::os::unix::net::UnixStream>,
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
        stream
            .write_all(&frame(request))
            .with_context(|| format!("{daemon} did not take the request"))?;
        Ok(Some(Self {
            stream: BufReader::with_capacity(64 << 10, stream),
            daemon,
            item: PhantomData,
        }))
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
        self.stream.read_exact(&mut len)?;
        let mut bytes = vec![0; u32::from_le_bytes(len) as usize];
        self.stream.read_exact(&mut bytes).map(|()| bytes)
    }
}

async fn handle_connection<Request: DeserializeOwned, Answer: Future<Output = Result<()>>>(
    mut stream: UnixStream,
    handler: impl Fn(Uid, Request, ReplySink) -> Answer,
) -> io::Result<()> {
    let user = Uid::from_raw(stream.peer_cred()?.uid());
    if !user.is_root() && user != Uid::effective() {
        return Ok(());
    }
    let (mut reader, mut writer) = stream.split();
    let len = reader.read_u32_le().await?;
    let mut request = Vec::new();
    (&mut reader).take(len.min(REQUEST_BYTES).into()).read_to_end(&mut request).await?;

    let (sink, mut frames) = mpsc::channel(4);
    let answering = async move {
        let sink = ReplySink(sink);
        let request = codec::decode(&request)
            .context("the request is from another release; restart the daemon");
        let outcome = match request {
            Ok(request) => handler(user, request, sink.clone()).await,
            Err(error) => Err(error),
        };
        let last = match outcome {
            Ok(()) => Reply::<()>::Done,
            Err(error) if UsageError::is_cause_of(&error) => {
                Reply::UsageError(format!("{error:#}"))
            }
            Err(error) => Reply::Failed(format!("{error:#}")),
        };
        let _ = sink.reply(frame(&last)).await;
        Ok(())
    };
    let writing = async {
        while let Some(frame) = frames.recv().await {
            writer.write_all(&frame).await?;
        }
        Ok(())
    };
    tokio::select! {
        outcome = async { tokio::try_join!(answering, writing) } => outcome.map(drop),
        _ = reader.read_u8() => Ok(()),
    }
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
    let dir_file = File::open(dir)?;
    let path = format!("/proc/self/fd/{}/{SOCKET}", dir_file.as_raw_fd());
    Ok((dir_file, path.into()))
}
