//! Brine's data files: private to their owner, written atomically, and tagged with their format.

mod atomic_file;
mod database;
mod disk_space;
mod formats;

use std::fs::{self, DirBuilder, File, Metadata, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, bail};
pub use atomic_file::AtomicFile;
use brine_wire::codec;
pub use database::{OpenError, open_or_create, open_verified};
pub use disk_space::DiskSpace;
pub use formats::VERSIONS;
use formats::refuse_newer;
use nix::unistd::Uid;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The name and version of a stored format. A file begins with them, as `brine NAME VERSION\n`.
#[derive(Debug, Clone, Copy)]
pub struct Format {
    pub name: &'static str,
    /// The oldest version that any release wrote.
    pub oldest: u32,
    pub version: u32,
}

impl Format {
    pub fn header(self) -> String {
        format!("brine {} {}\n", self.name, self.version)
    }

    /// Checks the header and returns the bytes after it. A file from a later release gets its own
    /// error.
    pub fn strip(self, bytes: &[u8]) -> Result<&[u8]> {
        self.split(bytes).map(|(_, body)| body)
    }

    /// Like [`strip`](Self::strip), but also returns the file's version.
    pub fn split(self, bytes: &[u8]) -> Result<(u32, &[u8])> {
        let Some(version) = self.version_in(bytes) else {
            bail!("it is damaged, or is not Brine's {}", self.name)
        };
        self.check(version)?;
        Ok((version, bytes.splitn(2, |&byte| byte == b'\n').nth(1).unwrap_or_default()))
    }

    /// Refuses a version that this release cannot read.
    pub fn check(self, found: u32) -> Result<()> {
        let Self { name, oldest, version } = self;
        let advice = match found {
            _ if found > version => "a later release wrote it, so run that one",
            _ if found < oldest => "no release wrote it",
            _ => return Ok(()),
        };
        bail!(
            "it has version {found} of the {name} format, and this release reads version {version}; \
             {advice}"
        )
    }

    fn version_in(self, bytes: &[u8]) -> Option<u32> {
        let end = bytes.iter().take(80).position(|&byte| byte == b'\n')?;
        let rest = str::from_utf8(&bytes[..end]).ok()?.strip_prefix("brine ")?;
        rest.strip_prefix(self.name)?.strip_prefix(' ')?.parse().ok()
    }

    /// Replaces `path` with one checksummed record.
    pub fn save<T: Serialize>(self, path: &Path, record: &T) -> Result<()> {
        self.save_with(path, |_| record)
    }

    /// Like [`save`](Self::save), for a record that depends on the metadata of its own file.
    pub fn save_with<T: Serialize>(
        self,
        path: &Path,
        record: impl FnOnce(&Metadata) -> T,
    ) -> Result<()> {
        let fill = |mut file: &File| {
            let record = codec::encode(&record(&file.metadata()?));
            let checksum = crc32fast::hash(&record).to_le_bytes();
            file.write_all(&[self.header().as_bytes(), &checksum, &record].concat())
        };
        write_atomically(path, fill, AtomicFile::commit)
    }

    /// Reads what [`save`](Self::save) wrote, or `None` if there is no such file. A record of an
    /// older version is read as `T` too, so a field that was added since needs a default.
    pub fn load<T: DeserializeOwned>(self, path: &Path) -> Result<Option<T>> {
        let parse = |bytes: Vec<u8>| match self.strip(&bytes)?.split_first_chunk() {
            Some((checksum, record)) if crc32fast::hash(record).to_le_bytes() == *checksum => {
                Ok(codec::decode(record)?)
            }
            _ => bail!("it is damaged"),
        };
        read(path)?
            .map(parse)
            .transpose()
            .with_context(|| format!("cannot read {}", path.display()))
    }
}

/// Reads a file, or returns `None` if it does not exist.
pub fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Ok(bytes) => Ok(Some(bytes)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
    }
}

/// Creates a directory with mode 0700. Missing parents get the default mode.
pub fn private_dir(path: &Path) -> Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    let make = || {
        fs::create_dir_all(parent(path))?;
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        sync_dir(parent(path))
    };
    make().with_context(|| format!("cannot create the directory {}", path.display()))
}

/// Options for a file that only its owner can read.
pub fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).mode(0o600);
    options
}

/// Replaces a file atomically and durably.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    write_atomically(path, |mut file| file.write_all(bytes), AtomicFile::commit)
}

/// Creates a file atomically and durably, unless it exists. If processes race, the first wins.
pub fn create(path: &Path, bytes: &[u8]) -> Result<()> {
    let commit = |file: AtomicFile| match file.commit_new() {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => sync_dir(parent(path)),
        committed => committed,
    };
    write_atomically(path, |mut file| file.write_all(bytes), commit)
}

/// Deletes a file durably, if it exists.
pub fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed
            .and_then(|()| sync_dir(parent(path)))
            .with_context(|| format!("cannot delete {}", path.display())),
    }
}

/// Syncs a directory, which makes its entries durable.
pub fn sync_dir(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

#[derive(Debug, thiserror::Error)]
pub enum LockError {
    #[error("another {daemon} is using {dir}; stop it, or give this one its own root_dir")]
    InUse { daemon: &'static str, dir: String },
    #[error(transparent)]
    Other(#[from] anyhow::Error),
}

/// Locks a data directory for one daemon, for as long as the returned file is open.
pub fn lock(dir: &Path, daemon: &'static str) -> Result<File, LockError> {
    private_dir(dir)?;
    check_owner(dir, daemon)?;
    let in_use = || LockError::InUse { daemon, dir: dir.display().to_string() };
    let lock = try_lock(&dir.join("lock"))?.ok_or_else(in_use)?;
    refuse_newer(dir)?;
    Ok(lock)
}

fn check_owner(dir: &Path, daemon: &str) -> Result<()> {
    let owner = Uid::from_raw(dir.metadata()?.uid());
    if owner != Uid::effective() {
        // Root could continue, but would leave files that the owner's daemon cannot open.
        let owner = crate::accounts::user_name(owner);
        bail!(
            "{} belongs to the user {owner}; run {daemon} as that user, or give this one its own \
             root_dir",
            dir.display()
        );
    }
    Ok(())
}

/// Locks a directory for as long as the result is open. Blocks while another holder has the lock.
pub fn lock_dir(path: &Path) -> io::Result<File> {
    let dir = File::open(path)?;
    dir.lock().map(|()| dir)
}

/// Locks a file for as long as the result is open. `None` if another process holds the lock.
pub fn try_lock(path: &Path) -> Result<Option<File>> {
    let error_context = || format!("cannot lock {}", path.display());
    let file = private_file().create(true).open(path).with_context(error_context)?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error).with_context(error_context),
    }
}

fn write_atomically(
    path: &Path,
    fill: impl FnOnce(&File) -> io::Result<()>,
    commit: impl FnOnce(AtomicFile) -> io::Result<()>,
) -> Result<()> {
    AtomicFile::create(path)
        .and_then(|file| fill(file.file()).and_then(|()| commit(file)))
        .with_context(|| format!("cannot write {}", path.display()))
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOTES: Format = Format { name: "notes", oldest: 1, version: 1 };

    #[test]
    fn a_record_reads_back_and_a_damaged_or_newer_one_is_refused_by_name() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("notes");
        assert_eq!(NOTES.load::<String>(&path).unwrap(), None);
        NOTES.save(&path, &"hello").unwrap();
        assert_eq!(NOTES.load::<String>(&path).unwrap().unwrap(), "hello");

        let error = || format!("{:#}", NOTES.load::<String>(&path).unwrap_err());
        let mut bytes = fs::read(&path).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        fs::write(&path, bytes).unwrap();
        assert_eq!(error(), format!("cannot read {}: it is damaged", path.display()));
        Format { version: 2, ..NOTES }.save(&path, &"hello").unwrap();
        assert!(error().contains("version 2 of the notes format"));
    }

    #[test]
    fn the_first_to_create_a_file_wins_and_no_temp_file_is_left() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("key");
        create(&path, b"first").unwrap();
        create(&path, b"second").unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"first");
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
    }
}
