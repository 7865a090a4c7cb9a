//! Accepts keys without an operator: those that are pre-seeded in `pki_dir/minions`, and those of
//! the ids in the `autosign_file`.

use std::convert::Infallible;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::daemon::blocking;
use brine_runtime::ipc::ReplySink;
use brine_runtime::{key_file, storage};
use brine_wire::{MinionId, PublicKey};
use nix::unistd::{AccessFlags, access};

use super::{AUTOSIGN_FILE, Action, KeyState, KeyStatus, Keys, ListedKey};
use crate::audit::Actor;
use crate::cluster::raft::RaftHandle;

/// How often the files are consulted for a minion that waits.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

impl Keys {
    /// Imports every pre-seeded key, so that an operator's command sees it.
    pub(crate) async fn import_preseeded(&self, raft: &RaftHandle, sink: &ReplySink) -> Result<()> {
        let entries = fs::read_dir(&*self.preseeded).into_iter().flatten().flatten();
        let paths = Vec::from_iter(entries.map(|entry| entry.path()));
        // Hidden files are the temporary ones of programs that copy.
        let is_visible = |path: &&PathBuf| !name_of(path).starts_with('.');
        for path in paths.iter().filter(is_visible) {
            if let Err(error) = self.import(path, raft).await {
                sink.warn(format!("{error:#}")).await?;
            }
        }
        Ok(())
    }

    /// Imports the pre-seeded key of one id, if it has one.
    pub(super) async fn import_preseeded_of(&self, id: &MinionId, raft: &RaftHandle) {
        let path = self.preseeded.join(id.as_str());
        let is_file_name = !id.as_str().contains('/') && !id.as_str().starts_with('.');
        if is_file_name
            && path.exists()
            && let Err(error) = self.import(&path, raft).await
        {
            tracing::warn!("{error:#}");
        }
    }

    pub(super) async fn is_autosigned(&self, id: &MinionId) -> bool {
        let Some(file) = self.autosign.clone().filter(|_| self.epochs.of(id).is_none()) else {
            return false;
        };
        let id = id.clone();
        blocking(move || file.matches(&id)).await
    }

    /// Accepts a waiting minion's key once the files allow it. Such a minion stays connected, and
    /// does not sign on again as Salt's does.
    pub(crate) async fn retry_acceptance(
        &self,
        id: &MinionId,
        key: PublicKey,
        raft: &RaftHandle,
    ) -> Infallible {
        loop {
            tokio::time::sleep(RETRY_INTERVAL).await;
            let (keys, id, raft) = (self.clone(), id.clone(), raft.clone());
            // The acceptance drops this future, which must not stop an import halfway.
            let attempt = tokio::spawn(async move {
                keys.import_preseeded_of(&id, &raft).await;
                if keys.is_autosigned(&id).await {
                    let pending = ListedKey { id, state: KeyState::Pending, key };
                    let actor = Actor::master(AUTOSIGN_FILE, None);
                    if let Err(error) = keys.accept(&actor, pending, &raft).await {
                        tracing::warn!("{error:#}");
                    }
                }
            });
            let _ = attempt.await;
        }
    }

    /// Accepts a key that is still in its listed state, and returns whether it was. The other
    /// members learn of it by replication.
    pub(super) async fn accept(
        &self,
        actor: &Actor,
        key: ListedKey,
        raft: &RaftHandle,
    ) -> Result<bool> {
        let (done, update) = self.commit(actor, Action::Accept, vec![key], raft).await?;
        self.merge(update.records).await.map(|()| !done.is_empty())
    }

    /// Accepts the key in a file, in place of any other of that id, and deletes the file. A file
    /// that stayed would bring the key back after `brine-key -d`.
    async fn import(&self, path: &Path, raft: &RaftHandle) -> Result<()> {
        let import = async {
            let _importing = self.importing.lock().await;
            let Some(key) = key_file::read_pinned(path)? else { return Ok(()) };
            let id: MinionId = name_of(path).parse()?;
            access(&*self.preseeded, AccessFlags::W_OK)
                .context("the master's user must own its directory")?;
            let of = id.clone();
            let state = match self.with_store(move |store| store.get(&of).status(key)).await {
                KeyStatus::Accepted(_) => return storage::remove(path),
                KeyStatus::Rejected => bail!("the id is rejected; delete its key first"),
                KeyStatus::Denied => KeyState::Denied,
                KeyStatus::Pending | KeyStatus::Unknown => KeyState::Pending,
            };
            let actor = Actor::master("pki_dir", None);
            let is_accepted = self.accept(&actor, ListedKey { id, state, key }, raft).await?;
            ensure!(is_accepted, "the id's key was changed meanwhile");
            storage::remove(path)
        };
        import
            .await
            .with_context(|| format!("the pre-seeded key {:?} is not accepted", name_of(path)))
    }
}

/// Empty if the name is not UTF-8.
fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}
