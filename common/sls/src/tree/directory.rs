//! A tree backed by directories on disk. No path or symlink can escape them.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::locked::Locked;
use nix::fcntl::{self, OFlag};
use nix::sys::stat::Mode;

use super::ignored::IgnoredFiles;
use super::{Content, Entries, FileEntry, MAX_BYTES, Tree, TreePath};

/// Symlinks between directories can multiply a small tree's paths exponentially.
const MAX_ENTRIES: usize = 1_000_000;

/// Caches each file on first read. To see later changes, open a new `Directory`.
pub struct Directory {
    roots: Vec<PathBuf>,
    /// The roots as they were given, which is how `ignored` knows them.
    named_roots: Vec<PathBuf>,
    ignored: Arc<IgnoredFiles>,
    files: Mutex<HashMap<TreePath, Option<Arc<[u8]>>>>,
    listing: Mutex<Option<Arc<[TreePath]>>>,
}

impl Directory {
    /// A file in an earlier root shadows the same path in a later one. A root that is a symlink is
    /// resolved now, so that repointing it publishes a new tree atomically.
    pub fn open(roots: &[PathBuf]) -> Result<Self> {
        Self::open_without(roots, Arc::default())
    }

    pub(super) fn open_without(named: &[PathBuf], ignored: Arc<IgnoredFiles>) -> Result<Self> {
        let resolve = |root: &PathBuf| {
            let real = root.canonicalize().and_then(|real| fs::read_dir(&real).map(|_| real));
            real.with_context(|| format!("cannot open the directory {}", root.display()))
        };
        let roots = named.iter().map(resolve).collect::<Result<_>>()?;
        let (files, listing) = Default::default();
        Ok(Self { roots, named_roots: named.into(), ignored, files, listing })
    }

    fn load(&self, path: &TreePath) -> Result<Option<Arc<[u8]>>> {
        let (Some(file), mut bytes) = (self.file(path)?, Vec::new()) else { return Ok(None) };
        file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() <= MAX_BYTES, "it is larger than the limit of 64 MiB");
        Ok(Some(bytes.into()))
    }

    fn file(&self, path: &TreePath) -> Result<Option<File>> {
        if is_in_git_directory(path.as_str()) {
            return Ok(None);
        }
        for (root, named) in self.roots.iter().zip(&self.named_roots) {
            if self.ignored.contains(named, path.as_str()) {
                continue;
            }
            let Some(real) = self.resolve(root, path)? else { continue };
            if self.is_hidden(&real) {
                continue;
            }
            let file = open_without_links(&real)?;
            let kind = file.metadata()?.file_type();
            if kind.is_dir() {
                continue;
            }
            ensure!(kind.is_file(), "it is not a regular file");
            return Ok(Some(file));
        }
        Ok(None)
    }

    /// Canonicalizes `path`. A broken symlink is an error, so that it is not mistaken for a file
    /// that was omitted on purpose.
    fn resolve(&self, root: &Path, path: &TreePath) -> Result<Option<PathBuf>> {
        let named = root.join(path.as_str());
        match named.canonicalize() {
            Ok(real) if self.is_inside_roots(&real) => Ok(Some(real)),
            Ok(_) => bail!("a link leads out of the root"),
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                let is_broken = |part: &Path| part.is_symlink() && !part.exists();
                ensure!(!named.ancestors().any(is_broken), "a link leads nowhere");
                Ok(None)
            }
            Err(error) => Err(error.into()),
        }
    }

    /// An ignored directory stays if anything below it does.
    fn without_ignored(&self, root: &Path, entries: Entries) -> Entries {
        let (mut ignored, mut kept): (Entries, Entries) =
            entries.into_iter().partition(|(path, _)| self.ignored.contains(root, path.as_str()));
        ignored.retain(|path, _| {
            let prefix = TreePath(path.as_prefix());
            kept.range(&prefix..).next().is_some_and(|(below, _)| below.0.starts_with(&prefix.0))
        });
        kept.append(&mut ignored);
        kept
    }

    /// Whether every root that has this canonical path hides it. A symlink must not reveal it.
    fn is_hidden(&self, real: &Path) -> bool {
        self.roots.iter().zip(&self.named_roots).all(|(root, named)| {
            real.strip_prefix(root).ok().map(Path::to_string_lossy).is_none_or(|path| {
                is_in_git_directory(&path) || self.ignored.contains(named, &path)
            })
        })
    }

    fn is_inside_roots(&self, real: &Path) -> bool {
        self.roots.iter().any(|root| real.starts_with(root))
    }

    /// Lists the last directory in `open`, the stack of canonical ancestors, under `prefix`. A
    /// symlink that cannot be followed is listed as a file, so that reading it reports the problem.
    fn walk(&self, prefix: &str, open: &mut Vec<PathBuf>, found: &mut Found) -> Result<()> {
        let Some(dir) = open.last().cloned() else { return Ok(()) };
        let failed = || format!("cannot list {}", dir.display());
        for entry in fs::read_dir(&dir).with_context(failed)? {
            let entry = entry.with_context(failed)?;
            found.entries += 1;
            ensure!(found.entries <= MAX_ENTRIES, "the tree has over {MAX_ENTRIES} entries");
            let Ok(name) = entry.file_name().into_string() else { continue };
            let real = match entry.file_type()?.is_symlink() {
                true => entry.path().canonicalize().ok().filter(|real| self.is_inside_roots(real)),
                false => Some(entry.path()),
            };
            if real.as_ref().is_some_and(|real| self.is_hidden(real) && !real.is_dir()) {
                continue;
            }
            if let Some(described) = found.described.as_mut().filter(|_| name != ".git") {
                let link = fs::read_link(entry.path()).ok();
                let it = describe(real.as_deref().unwrap_or(&entry.path()), link)?;
                described.entry(TreePath(format!("{prefix}{name}"))).or_insert(it);
            }
            match real.filter(|real| real.is_dir()) {
                Some(real) if name == ".git" || open.contains(&real) => {}
                Some(real) => {
                    open.push(real);
                    self.walk(&format!("{prefix}{name}/"), open, found)?;
                    open.pop();
                }
                None => _ = found.files.insert(TreePath(format!("{prefix}{name}"))),
            }
        }
        Ok(())
    }
}

#[derive(Default)]
struct Found {
    files: BTreeSet<TreePath>,
    entries: usize,
    /// `None` if only the names of the files are wanted.
    described: Option<Entries>,
}

/// A checkout's git configuration may contain a token.
fn is_in_git_directory(file: &str) -> bool {
    file.rsplit('/').skip(1).any(|part| part == ".git")
}

fn describe(real: &Path, link: Option<PathBuf>) -> Result<FileEntry> {
    let found =
        real.symlink_metadata().with_context(|| format!("cannot stat {}", real.display()))?;
    let link = link.map(|target| target.to_string_lossy().into_owned());
    Ok(FileEntry { is_directory: found.is_dir(), mode: found.mode() & 0o7777, link })
}

impl Tree for Directory {
    fn read(&self, path: &TreePath) -> Result<Option<Arc<[u8]>>> {
        let files = || self.files.locked();
        if let Some(known) = files().get(path) {
            return Ok(known.clone());
        }
        let loaded = self.load(path).with_context(|| format!("cannot read {path}"))?;
        Ok(files().entry(path.clone()).or_insert(loaded).clone())
    }

    fn content(&self, path: &TreePath) -> Result<Option<Content>> {
        Ok(self.file(path).with_context(|| format!("cannot read {path}"))?.map(Content::File))
    }

    fn read_absolute(&self, path: &Path) -> Result<Option<Arc<[u8]>>> {
        let Ok(real) = path.canonicalize() else { return Ok(None) };
        let within = |root: &PathBuf| Some((root.clone(), real.strip_prefix(root).ok()?.to_str()?));
        let Some((root, inside)) = self.roots.iter().find_map(within) else { return Ok(None) };
        // Another root may have a file of the same name.
        Self::open(&[root])?.read(&TreePath::new(inside)?)
    }

    fn list(&self) -> Result<Arc<[TreePath]>> {
        let mut listing = self.listing.locked();
        if let Some(known) = &*listing {
            return Ok(known.clone());
        }
        let (mut found, mut all) = (Found::default(), BTreeSet::new());
        for (root, named) in self.roots.iter().zip(&self.named_roots) {
            self.walk("", &mut vec![root.clone()], &mut found)?;
            found.files.retain(|path| !self.ignored.contains(named, path.as_str()));
            all.append(&mut found.files);
        }
        Ok(listing.insert(all.into_iter().collect()).clone())
    }

    fn entries(&self, path: &TreePath) -> Result<Entries> {
        let (mut found, mut all) = (Found::default(), Entries::new());
        let roots = self.roots.iter().zip(&self.named_roots);
        for (root, named) in roots.filter(|_| !path.0.split('/').any(|part| part == ".git")) {
            let real = self.resolve(root, path).with_context(|| format!("cannot read {path}"))?;
            let Some(real) = real.filter(|real| real.is_dir() || !self.is_hidden(real)) else {
                continue;
            };
            let entry = describe(&real, None)?;
            let is_directory = entry.is_directory;
            found.described.get_or_insert_default().entry(path.clone()).or_insert(entry);
            if is_directory {
                let ancestors = real.ancestors().filter(|it| it.starts_with(root) || *it == real);
                let mut open = Vec::from_iter(ancestors.map(Path::to_owned));
                open.reverse();
                self.walk(&path.as_prefix(), &mut open, &mut found)?;
            }
            let described = found.described.take().unwrap_or_default();
            for (path, entry) in self.without_ignored(named, described) {
                all.entry(path).or_insert(entry);
            }
        }
        Ok(all)
    }
}

/// Fails if a path component has become a symlink since it was checked. Never blocks on a FIFO.
fn open_without_links(real: &Path) -> Result<File> {
    let (flags, mode) = (OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC, Mode::empty());
    let dir_flags = flags | OFlag::O_PATH | OFlag::O_DIRECTORY;
    let mut dir = fcntl::open("/", dir_flags, mode)?;
    for part in real.parent().into_iter().flatten().skip(1) {
        dir = fcntl::openat(&dir, part, dir_flags, mode)?;
    }
    let name = real.file_name().unwrap_or(".".as_ref());
    Ok(fcntl::openat(&dir, name, flags | OFlag::O_NONBLOCK | OFlag::O_NOCTTY, mode)?.into())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn read(tree: &Directory, path: &str) -> String {
        match TreePath::new(path).and_then(|path| tree.read(&path)) {
            Ok(bytes) => {
                bytes.map_or("absent".into(), |bytes| String::from_utf8_lossy(&bytes).into())
            }
            Err(error) => error.root_cause().to_string(),
        }
    }

    #[test]
    fn links_work_inside_the_roots_and_nothing_leads_outside() {
        let scratch = tempfile::tempdir().unwrap();
        let at = |path: &str| scratch.path().join(path);
        for (path, text) in [("a/d/f", "first"), ("b/d/f", "hidden"), ("b/g", "g"), ("a2/s", "s")] {
            fs::create_dir_all(at(path).parent().unwrap()).unwrap();
            fs::write(at(path), text).unwrap();
        }
        for (link, to) in [("in", "d"), ("out", "../a2"), ("d/up", ".."), ("broken", "gone")] {
            symlink(to, at("a").join(link)).unwrap();
        }
        nix::unistd::mkfifo(&at("a/pipe"), Mode::S_IRWXU).unwrap();
        let tree = Directory::open(&[at("a"), at("b")]).unwrap();
        for (path, expected) in [
            ("d/f", "first"),
            ("in/../in/f", "first"),
            ("/g", "g"),
            ("d", "absent"),
            ("g/h", "absent"),
            ("out/s", "a link leads out of the root"),
            ("../a2/s", "the path `../a2/s` leads out of the root"),
            ("broken/init.sls", "a link leads nowhere"),
            ("pipe", "it is not a regular file"),
        ] {
            assert_eq!(read(&tree, path), expected, "{path}");
        }
        let listed = Vec::from_iter(tree.list().unwrap().iter().map(TreePath::to_string));
        assert_eq!(listed, ["broken", "d/f", "g", "in/f", "out", "pipe"]);

        fs::write(at("a/d/f"), "edited").unwrap();
        assert_eq!(read(&tree, "d/f"), "first");
        assert!(Directory::open(&[at("unmounted")]).is_err());
    }
}
