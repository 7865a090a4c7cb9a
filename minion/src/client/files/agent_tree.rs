//! One environment of the file server, as an agent reads it from its managing minion. No file gets
//! a name on the host's disk.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result, bail};
use brine_runtime::locked::Locked;
use brine_sls::tree::{Content, Entries, FileEntry, MAX_BYTES, Tree, TreePath};
use brine_states::Url;
use brine_wire::minion::files::PIECE_BYTES;

use super::remote_tree::whole;
use crate::resources::agent::Manager;
use crate::resources::agent::protocol::{FileAnswer, MAX_FILES, Question};

pub(super) struct AgentTree {
    manager: Arc<Manager>,
    environment: String,
    /// Where large files are spooled.
    dir: PathBuf,
    files: Mutex<HashMap<TreePath, Known>>,
    /// The size of the small files. Past [`MAX_BYTES`], no more are kept.
    bytes: AtomicUsize,
    listing: OnceLock<Arc<[TreePath]>>,
    entries: Mutex<HashMap<TreePath, Entries>>,
}

#[derive(Clone)]
enum Known {
    Absent,
    Small(Arc<[u8]>),
    /// `None` until it is downloaded.
    Large(Option<Arc<File>>),
    Failed(String),
}

impl AgentTree {
    pub(super) fn new(manager: Arc<Manager>, environment: String, dir: PathBuf) -> Self {
        let (files, bytes, listing, entries) = Default::default();
        Self { manager, environment, dir, files, bytes, listing, entries }
    }

    /// Fetches many files in a few requests. An error surfaces when the file is read.
    pub(super) fn prefetch(&self, mut paths: Vec<TreePath>) {
        paths.sort();
        paths.dedup();
        paths.retain(|path| !self.files.locked().contains_key(path));
        let mut rest = paths.as_slice();
        while !rest.is_empty() && self.bytes.load(Ordering::Relaxed) < MAX_BYTES {
            match self.fetch(&rest[..rest.len().min(MAX_FILES)]) {
                Ok(answered) if !answered.is_empty() => rest = &rest[answered.len()..],
                _ => return,
            }
        }
    }

    /// Returns the first few of these files.
    fn fetch(&self, paths: &[TreePath]) -> Result<Vec<Known>> {
        let question = Question::Files(paths.iter().map(|path| self.url(path)).collect());
        let (answers, bytes): (Vec<FileAnswer>, _) = self.manager.ask(question)?;
        let is_kept = self.bytes.fetch_add(bytes.len(), Ordering::Relaxed) < MAX_BYTES;
        let (mut rest, mut all) = (bytes.as_slice(), Vec::new());
        for (path, answer) in paths.iter().zip(answers) {
            let known = match answer {
                FileAnswer::Absent => Known::Absent,
                FileAnswer::Large => Known::Large(None),
                FileAnswer::Failed(why) => Known::Failed(why),
                FileAnswer::Small(length) => {
                    Known::Small(rest.split_off(..length).context("a file is cut short")?.into())
                }
            };
            self.files.locked().extend(is_kept.then(|| (path.clone(), known.clone())));
            all.push(known);
        }
        Ok(all)
    }

    fn download(&self, path: &TreePath) -> Result<Arc<File>> {
        let mut file = tempfile::tempfile_in(&self.dir)?;
        for offset in (0..).step_by(PIECE_BYTES) {
            let ((), piece) = self.manager.ask(Question::Piece { url: self.url(path), offset })?;
            file.write_all(&piece).with_context(|| format!("cannot store salt://{path}"))?;
            if piece.len() < PIECE_BYTES {
                break;
            }
        }
        let file = Arc::new(file);
        self.files.locked().insert(path.clone(), Known::Large(Some(file.clone())));
        Ok(file)
    }

    fn url(&self, path: &TreePath) -> Url {
        Url { environment: self.environment.clone(), path: path.clone() }
    }
}

impl Tree for AgentTree {
    fn read(&self, path: &TreePath) -> Result<Option<Arc<[u8]>>> {
        self.content(path)?.map(|content| whole(content, path)).transpose()
    }

    fn content(&self, path: &TreePath) -> Result<Option<Content>> {
        let known = self.files.locked().get(path).cloned();
        let known = match known {
            Some(known) => known,
            None => self.fetch(std::slice::from_ref(path))?.pop().context("no file was sent")?,
        };
        Ok(match known {
            Known::Absent => None,
            Known::Small(bytes) => Some(Content::Bytes(bytes)),
            Known::Failed(why) => bail!(why),
            Known::Large(file) => {
                let file = file.map_or_else(|| self.download(path), Ok)?;
                // Opened again, so that each reader has its own position.
                Some(Content::File(File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))?))
            }
        })
    }

    fn list(&self) -> Result<Arc<[TreePath]>> {
        if let Some(known) = self.listing.get() {
            return Ok(known.clone());
        }
        let (all, _): (Vec<TreePath>, _) =
            self.manager.ask(Question::List(self.environment.clone()))?;
        Ok(self.listing.get_or_init(|| all.into()).clone())
    }

    fn entries(&self, path: &TreePath) -> Result<Entries> {
        if let Some(known) = self.entries.locked().get(path) {
            return Ok(known.clone());
        }
        let (all, _): (Vec<(TreePath, FileEntry)>, _) =
            self.manager.ask(Question::Entries(self.url(path)))?;
        Ok(self.entries.locked().entry(path.clone()).or_insert(all.into_iter().collect()).clone())
    }
}
