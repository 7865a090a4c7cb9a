//! The daemon's listening socket. Only root and the daemon's user can connect, unless the daemon
//! admits others.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use brine_wire::codec;
use nix::unistd::Uid;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::{ReplySink, SOCKET, last_frame, short_path};
use crate::locked::Locked;
use crate::storage;

const REQUEST_BYTES: u32 = 64 << 20;

/// The limits for other users. A job's arguments are at most 3 MiB.
const GUEST_REQUEST_BYTES: u32 = 4 << 20;
const GUEST_REQUEST_TIME: Duration = Duration::from_secs(10);
const CONNECTIONS_PER_GUEST: usize = 32;
const GUEST_CONNECTIONS: usize = 256;

/// MessagePack's markers for a list of two, and for null.
const PAIR: u8 = 0x92;
const NULL: u8 = 0xc0;

pub struct Server {
    listener: UnixListener,
    admission: Admission,
}

/// The client of a connection.
pub struct Peer {
    /// As the kernel reports it.
    pub uid: Uid,
    /// Whether it is root or the daemon's own user.
    pub is_owner: bool,
    /// Who ran sudo, by the client's word. Only an owner's word is taken.
    pub sudo_user: Option<String>,
}

/// Says whether other users may connect. Clones share the state.
#[derive(Clone)]
pub struct Admission(Arc<Guests>);

struct Guests {
    dir: PathBuf,
    are_admitted: AtomicBool,
    connections: Mutex<HashMap<Uid, usize>>,
}

/// Counts as one of a guest's connections until it is dropped.
struct GuestSlot(Arc<Guests>, Uid);

impl Server {
    /// Replaces any existing socket, so the caller must hold the lock on the data directory.
    pub fn bind(dir: &Path) -> Result<Self> {
        storage::private_dir(dir)?;
        let bind = || {
            let (_dir_file, path) = short_path(dir)?;
            let _ = fs::remove_file(&path);
            let listener = UnixListener::bind(&path)?;
            fs::set_permissions(&path, Permissions::from_mode(0o600)).map(|()| listener)
        };
        let listener =
            bind().with_context(|| format!("cannot listen on {}", dir.join(SOCKET).display()))?;
        let guests =
            Guests { dir: dir.into(), are_admitted: false.into(), connections: Mutex::default() };
        Ok(Self { listener, admission: Admission(guests.into()) })
    }

    pub fn admission(&self) -> Admission {
        self.admission.clone()
    }

    /// Serves each client in its own task, which is dropped if the client disconnects.
    pub async fn serve<Request, Answer>(
        self,
        handler: impl Fn(Request, ReplySink) -> Answer + Clone + Send + 'static,
    ) where
        Request: DeserializeOwned + Send + 'static,
        Answer: Future<Output = Result<()>> + Send + 'static,
    {
        self.serve_with_peer(move |_, request, sink| handler(request, sink)).await;
    }

    /// Like [`serve`](Self::serve), and says who the client is.
    pub async fn serve_with_peer<Request, Answer>(
        self,
        handler: impl Fn(Peer, Request, ReplySink) -> Answer + Clone + Send + 'static,
    ) where
        Request: DeserializeOwned + Send + 'static,
        Answer: Future<Output = Result<()>> + Send + 'static,
    {
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) => {
                    tokio::spawn(handle_connection(stream, self.admission(), handler.clone()));
                }
                Err(error) => {
                    tracing::warn!("cannot accept a client's connection: {error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }
}

impl Admission {
    /// Lets other users reach the socket, or stops them. They can never list its directory.
    pub fn admit_others(&self, admits: bool) -> Result<()> {
        let Guests { dir, are_admitted, .. } = &*self.0;
        if are_admitted.load(Ordering::Relaxed) == admits {
            return Ok(());
        }
        let change = || {
            let mode = dir.metadata()?.permissions().mode() & 0o7777;
            if admits && mode & 0o011 != 0o011 {
                fs::set_permissions(dir, Permissions::from_mode(mode | 0o011))?;
            }
            let mode = if admits { 0o666 } else { 0o600 };
            fs::set_permissions(dir.join(SOCKET), Permissions::from_mode(mode))
        };
        change().with_context(|| format!("cannot change who may open {}", dir.display()))?;
        are_admitted.store(admits, Ordering::Relaxed);
        Ok(())
    }

    fn slot(&self, uid: Uid) -> Result<GuestSlot> {
        ensure!(self.0.are_admitted.load(Ordering::Relaxed), "other users are not admitted");
        let mut connections = self.0.connections.locked();
        ensure!(
            connections.get(&uid).is_none_or(|open| *open < CONNECTIONS_PER_GUEST),
            "this user already has {CONNECTIONS_PER_GUEST} commands running, which is the limit"
        );
        ensure!(
            connections.values().sum::<usize>() < GUEST_CONNECTIONS,
            "other users already have {GUEST_CONNECTIONS} commands running, which is the limit"
        );
        *connections.entry(uid).or_default() += 1;
        Ok(GuestSlot(self.0.clone(), uid))
    }
}

impl Drop for GuestSlot {
    fn drop(&mut self) {
        self.0.connections.locked().retain(|uid, open| {
            *open -= usize::from(*uid == self.1);
            *open > 0
        });
    }
}

async fn handle_connection<Request: DeserializeOwned, Answer: Future<Output = Result<()>>>(
    mut stream: UnixStream,
    admission: Admission,
    handler: impl Fn(Peer, Request, ReplySink) -> Answer,
) -> io::Result<()> {
    let uid = Uid::from_raw(stream.peer_cred()?.uid());
    let is_owner = uid.is_root() || uid == Uid::effective();
    let (mut reader, mut writer) = stream.split();
    let (_slot, request) = match (!is_owner).then(|| admission.slot(uid)).transpose() {
        Ok(None) => (None, read_request(&mut reader, REQUEST_BYTES).await),
        Ok(slot) => {
            let reading = read_request(&mut reader, GUEST_REQUEST_BYTES);
            let read = timeout(GUEST_REQUEST_TIME, reading).await;
            (slot, read.unwrap_or_else(|_| Err(anyhow!("the request did not arrive in time"))))
        }
        Err(refusal) => (None, Err(refusal)),
    };
    let request = match request {
        Ok(request) => request,
        Err(refusal) => return writer.write_all(&last_frame(Err(refusal))).await,
    };

    let (sink, mut frames) = mpsc::channel(4);
    let answering = async move {
        let sink = ReplySink(sink);
        let request = codec::decode::<(Request, Option<String>)>(&request)
            .context("the request is from another release; restart the daemon");
        let outcome = match request {
            Ok((request, sudo_user)) => {
                let peer = Peer { uid, is_owner, sudo_user: sudo_user.filter(|_| is_owner) };
                handler(peer, request, sink.clone()).await
            }
            Err(error) => Err(error),
        };
        let _ = sink.reply(last_frame(outcome)).await;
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

/// Returns the frame as an encoded pair: the request, and the name that follows it or else null.
async fn read_request(reader: &mut (impl AsyncRead + Unpin), max_bytes: u32) -> Result<Vec<u8>> {
    let len = reader.read_u32_le().await?;
    ensure!(
        len <= max_bytes,
        "the request has {len} bytes, and the limit is {} MiB",
        max_bytes >> 20
    );
    let mut pair = vec![PAIR];
    let read = reader.take(len.into()).read_to_end(&mut pair).await?;
    ensure!(read == len as usize, "the request is incomplete");
    pair.push(NULL);
    Ok(pair)
}
