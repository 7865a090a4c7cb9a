//! Tells when a file is renamed into place. Such a file is complete, so it can be read at once.
//!
//! All sources share one inotify instance, since a user may have only a few. A rename that inotify
//! does not report, such as one on another host, is found by `discovery`'s poll.

use std::ffi::OsString;
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::{future, thread};

use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::broadcast::{self, Receiver, Sender};

/// A watched directory, and a name in it.
type Entry = (WatchDescriptor, OsString);

/// How many renames are kept for a source that is being read.
const BACKLOG: usize = 64;

static WATCHER: LazyLock<Option<Watcher>> = LazyLock::new(Watcher::start);

struct Watcher {
    inotify: Arc<Inotify>,
    renames: Sender<Entry>,
}

impl Watcher {
    fn start() -> Option<Self> {
        let inotify = Arc::new(Inotify::init(InitFlags::IN_CLOEXEC).ok()?);
        let (renames, _) = broadcast::channel(BACKLOG);
        let watcher = Self { inotify: inotify.clone(), renames: renames.clone() };
        let forward = move || {
            loop {
                let events = match inotify.read_events() {
                    Ok(events) => events,
                    Err(Errno::EINTR) => continue,
                    Err(_) => return,
                };
                for entry in events.into_iter().filter_map(|it| Some((it.wd, it.name?))) {
                    let _ = renames.send(entry);
                }
            }
        };
        thread::Builder::new().name("renames".into()).spawn(forward).ok()?;
        Some(watcher)
    }
}

/// The renames onto one path since it was made. The default reports none.
#[derive(Default)]
pub(super) struct Renames(Option<(Entry, Receiver<Entry>)>);

impl Renames {
    /// Does blocking I/O.
    pub(super) fn onto(path: &Path) -> Self {
        let watch = || {
            let watcher = WATCHER.as_ref()?;
            let dir = watcher.inotify.add_watch(path.parent()?, AddWatchFlags::IN_MOVED_TO).ok()?;
            Some(((dir, path.file_name()?.to_owned()), watcher.renames.subscribe()))
        };
        Self(watch())
    }

    /// Waits for the next one.
    pub(super) async fn wait(&mut self) {
        while let Some((watched, renames)) = &mut self.0 {
            match renames.recv().await {
                Ok(entry) if entry == *watched => return,
                Ok(_) | Err(RecvError::Lagged(_)) => {}
                Err(RecvError::Closed) => break,
            }
        }
        future::pending().await
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::time::Duration;

    use tokio::time::timeout;

    use super::*;

    #[tokio::test]
    async fn a_rename_is_reported_for_its_path_only_and_a_write_is_not() {
        let dir = tempfile::tempdir().unwrap();
        let [written, replaced, draft] = ["a", "b", "c"].map(|name| dir.path().join(name));
        let (mut onto_written, mut onto_replaced) =
            (Renames::onto(&written), Renames::onto(&replaced));
        fs::write(&written, "id").unwrap();
        fs::write(&draft, "id").unwrap();
        fs::rename(&draft, &replaced).unwrap();
        timeout(Duration::from_secs(30), onto_replaced.wait()).await.unwrap();
        assert!(timeout(Duration::ZERO, onto_written.wait()).await.is_err());
    }
}
