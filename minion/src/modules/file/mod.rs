//! `file.*`: operations on local files.

mod attributes;
mod changes;
mod edits;
mod find;
mod queries;
mod search;
mod status;

use std::fs::{self, File, Metadata};
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use brine_system::filesystem::{AbsolutePath, PathAt, SymlinkMode};

/// The largest file that is read into memory.
const MAX_READ_BYTES: u64 = 64 << 20;

/// Opens a regular file. Rejects pipes and devices, which might never reach end of file.
fn open(path: &Path) -> Result<File> {
    ensure!(metadata(path, None)?.is_file(), "{} is not a regular file", path.display());
    File::open(path).with_context(|| format!("cannot read {}", path.display()))
}

fn bytes(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let length = open(path)?.take(MAX_READ_BYTES + 1).read_to_end(&mut bytes)? as u64;
    ensure!(
        length <= MAX_READ_BYTES,
        "{} is larger than {} MiB",
        path.display(),
        MAX_READ_BYTES >> 20
    );
    Ok(bytes)
}

fn text(path: &Path) -> Result<String> {
    Ok(String::from_utf8_lossy(&bytes(path)?).into_owned())
}

/// Returns a path's metadata, or that of the link itself if it is dangling.
fn metadata(path: &Path, follow_symlinks: Option<bool>) -> Result<Metadata> {
    let followed = (follow_symlinks != Some(false)).then(|| fs::metadata(path).ok()).flatten();
    let found = followed.map_or_else(|| fs::symlink_metadata(path), Ok);
    found.with_context(|| format!("cannot stat {}", path.display()))
}

fn existing(path: &AbsolutePath, link: SymlinkMode) -> Result<PathAt> {
    Ok(PathAt::existing(path, link)?.with_context(|| format!("{path} does not exist"))?.0)
}
