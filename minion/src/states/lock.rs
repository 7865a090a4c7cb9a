//! Allows one state run at a time on a minion, across processes.
//!
//! The lock is a kernel file lock, so it is released when its process exits. The file's content
//! names the holder, and its modification time is when the last run ended.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use brine_runtime::config::Paths;
use brine_runtime::daemon::blocking;
use brine_runtime::keyed_semaphore::KeyedSemaphore;
use brine_runtime::storage;
use brine_wire::minion::reactions::SenderId;
use brine_wire::minion::resource_states::ResourceName;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

use super::marker::RunMarker;
use crate::exec::CallContext;

/// How often a queued run retries the lock.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Queues the runs of one process in arrival order.
static QUEUE: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

/// Admits one run per source to `QUEUE` at a time. The reactions to one minion's events are one
/// source, and all runs that are not reactions are another. A backlog from one source therefore
/// delays each other source by only one run.
static QUEUE_ADMISSION: LazyLock<KeyedSemaphore<Option<SenderId>>> =
    LazyLock::new(|| KeyedSemaphore::new(1));

pub(super) struct StateLock(File, Option<RunMarker>);

pub(crate) struct Activity {
    pub(crate) is_running: bool,
    pub(crate) last_ended: Option<SystemTime>,
}

/// Queries the lock without taking it, so that a query never blocks a run.
pub(crate) fn activity(paths: &Paths) -> Result<Activity> {
    let file = match File::open(path(paths)) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return Ok(Activity { is_running: false, last_ended: None });
        }
        file => file?,
    };
    let mut holder = whole_file();
    fcntl(&file, FcntlArg::F_OFD_GETLK(&mut holder))?;
    let is_running = holder.l_type != libc::F_UNLCK as libc::c_short;
    Ok(Activity {
        is_running,
        last_ended: file.metadata()?.modified().ok().filter(|_| !is_running),
    })
}

/// Describes the run that holds the lock, if any.
pub(crate) fn current_run(paths: &Paths) -> Result<Option<String>> {
    let holder = || std::fs::read_to_string(path(paths)).unwrap_or_default();
    Ok(activity(paths)?.is_running.then(|| format!("A state run is under way{}", holder())))
}

pub(super) async fn acquire(call_ctx: &CallContext, queue: bool) -> Result<StateLock> {
    let _admission =
        if queue { Some(QUEUE_ADMISSION.acquire(call_ctx.caused_by).await) } else { None };
    let _queue_guard = if queue { Some(QUEUE.lock().await) } else { None };
    loop {
        let (paths, jid) = (call_ctx.settings.paths.clone(), call_ctx.jid);
        let holder = jid.map_or("a call".into(), |jid| format!("job {jid}"));
        match blocking(move || try_acquire(&paths, &holder)).await? {
            Ok(lock) => return Ok(lock),
            Err(_) if queue => tokio::time::sleep(POLL_INTERVAL).await,
            Err(other) => {
                bail!("another state run is under way{other}; add queue=True to wait for it")
            }
        }
    }
}

/// If another run holds the lock, the inner error describes that run.
fn try_acquire(paths: &Paths, holder: &str) -> Result<Result<StateLock, String>> {
    let path = path(paths);
    storage::private_dir(&paths.data)?;
    let file = storage::private_file().create(true).truncate(false).open(&path);
    let mut file = file.with_context(|| format!("cannot open {}", path.display()))?;
    match fcntl(&file, FcntlArg::F_OFD_SETLK(&whole_file())) {
        Err(Errno::EAGAIN | Errno::EACCES) => {
            return Ok(Err(std::fs::read_to_string(&path).unwrap_or_default()));
        }
        locked => locked.with_context(|| format!("cannot lock {}", path.display()))?,
    };
    // If the disk is full, only this description is lost.
    let description = format!(": {holder} in process {}", std::process::id());
    let _ = file
        .write_all(description.as_bytes())
        .and_then(|()| file.set_len(description.len() as u64));
    let marker = RunMarker::create(paths)
        .inspect_err(|error| tracing::warn!("beacons will not know of this state run: {error:#}"));
    Ok(Ok(StateLock(file, marker.ok())))
}

impl Drop for StateLock {
    fn drop(&mut self) {
        drop(self.1.take());
        let _ = self.0.set_modified(SystemTime::now());
        unlock(&self.0);
    }
}

/// Allows one state run at a time on a resource. It locks one byte of a shared file.
pub(super) struct ResourceLock(File);

impl ResourceLock {
    pub(super) async fn acquire(paths: &Paths, name: &ResourceName, queue: bool) -> Result<Self> {
        let path = paths.data.join("resource-states.lock");
        storage::private_dir(&paths.data)?;
        let file = storage::private_file().create(true).truncate(false).open(&path);
        let file = file.with_context(|| format!("cannot open {}", path.display()))?;
        let hash = blake3::hash(name.to_string().as_bytes());
        let offset = libc::off_t::from_le_bytes(*hash.as_bytes().first_chunk().expect("it has 32"));
        let byte =
            libc::flock { l_start: offset & (libc::off_t::MAX >> 1), l_len: 1, ..whole_file() };
        loop {
            match fcntl(&file, FcntlArg::F_OFD_SETLK(&byte)) {
                Ok(_) => return Ok(Self(file)),
                Err(Errno::EAGAIN | Errno::EACCES) if queue => {}
                Err(Errno::EAGAIN | Errno::EACCES) => {
                    bail!("another state run is under way on {name}; add queue=True to wait for it")
                }
                Err(error) => bail!("cannot lock {}: {error}", path.display()),
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

impl Drop for ResourceLock {
    fn drop(&mut self) {
        unlock(&self.0);
    }
}

/// A child between fork and exec would briefly keep the lock of a file that was only closed.
fn unlock(file: &File) {
    let release = libc::flock { l_type: libc::F_UNLCK as libc::c_short, ..whole_file() };
    let _ = fcntl(file, FcntlArg::F_OFD_SETLK(&release));
}

fn path(paths: &Paths) -> PathBuf {
    paths.data.join("state.lock")
}

fn whole_file() -> libc::flock {
    let (l_type, l_whence) = (libc::F_WRLCK as libc::c_short, libc::SEEK_SET as libc::c_short);
    libc::flock { l_type, l_whence, l_start: 0, l_len: 0, l_pid: 0 }
}
