//! Read-only `file.*` functions.

use std::fs::{self, File, Metadata};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use brine_runtime::arguments::Rest;
use brine_sls::data;
use brine_sls::tree::Content;
use brine_system::filesystem::edits::Flags;
use brine_system::filesystem::{
    AbsolutePath, Algorithm, ExpandedPath, Kind, Mode, Owner, normalized,
};
use brine_wire::value::{Value, json};

use crate::exec::functions;

/// The largest file that is read into memory.
const MAX_READ_BYTES: u64 = 64 << 20;

functions! {
    /// Returns whether a path leads to a regular file.
    "file.file_exists"(_, path: ExpandedPath) {
        Ok(path.is_file())
    }

    /// Returns whether a path leads to a directory.
    "file.directory_exists"(_, path: ExpandedPath) {
        Ok(path.is_dir())
    }

    /// Returns whether a path is a symbolic link.
    "file.is_link"(_, path: ExpandedPath) {
        Ok(path.is_symlink())
    }

    /// Returns a link's target, or with `canonicalize` the fully resolved path.
    "file.readlink"(_, path: AbsolutePath, #[serde(default)] canonicalize: bool) {
        let target = path.read_link().with_context(|| format!("{path} is not a link"))?;
        let target = if canonicalize { resolve_link(&path, &target) } else { target };
        Ok(target.to_string_lossy().into_owned())
    }

    /// Returns the text of a file.
    "file.read"(_, path: ExpandedPath) {
        let text = String::from_utf8(bytes(&path)?).ok();
        text.with_context(|| format!("{} is not UTF-8", path.display()))
    }

    /// Lists the names in a directory, after `.` and `..`.
    "file.readdir"(_, path: AbsolutePath) {
        let mut names = vec![".".to_owned(), "..".to_owned()];
        for entry in path.read_dir().with_context(|| format!("cannot list {path}"))? {
            names.push(entry?.file_name().to_string_lossy().into_owned());
        }
        names[2..].sort();
        Ok(names)
    }

    /// Returns the part of a path before its last slash.
    "file.dirname"(_, path: String) {
        let head = &path[..path.rfind('/').map_or(0, |slash| slash + 1)];
        Ok(Some(head.trim_end_matches('/')).filter(|it| !it.is_empty()).unwrap_or(head).to_owned())
    }

    /// Returns the part of a path after its last slash.
    "file.basename"(_, path: String) {
        Ok(path.rsplit('/').next().unwrap_or_default().to_owned())
    }

    /// Joins path components. An absolute component discards those before it.
    "file.join"(_, args: Rest) {
        Ok(PathBuf::from_iter(args.0.iter().map(data::text)).to_string_lossy().into_owned())
    }

    /// Returns a path without `.`, `..` and doubled slashes.
    "file.normpath"(_, path: String) {
        Ok(normalized(&path))
    }

    /// Returns whether a Python regex matches anywhere in a file.
    "file.search"(
        _,
        path: ExpandedPath,
        pattern: String,
        #[serde(default)] flags: Flags,
        #[serde(rename = "bufsize")] _bufsize: Option<Value>,
        #[serde(default)] ignore_if_missing: bool,
        #[serde(default)] multiline: bool,
    ) {
        let regex = flags.or_multiline(multiline).compile(&pattern)?;
        Ok((path.exists() || !ignore_if_missing) && regex.is_match(&text(&path)?)?)
    }

    /// Returns whether a file exists and contains a string.
    "file.contains"(_, path: ExpandedPath, #[serde(rename = "text")] wanted: String) {
        Ok(path.exists() && text(&path)?.contains(wanted.trim()))
    }

    /// Returns the type, owner, mode, size and times of a path.
    "file.stats"(_, path: ExpandedPath, hash_type: Option<Algorithm>, follow_symlinks: Option<bool>) {
        let found = metadata(&path, follow_symlinks)?;
        let time = |seconds: i64, nanos: i64| seconds as f64 + nanos as f64 / 1e9;
        let absolute = std::path::absolute(&*path)?;
        let target = path.canonicalize().ok().filter(|_| follow_symlinks != Some(false));
        let mut stats = json!({
            "inode": found.ino(), "uid": found.uid(), "gid": found.gid(),
            "group": Owner::from_gid(found.gid()).name, "user": Owner::from_uid(found.uid()).name,
            "atime": time(found.atime(), found.atime_nsec()),
            "mtime": time(found.mtime(), found.mtime_nsec()),
            "ctime": time(found.ctime(), found.ctime_nsec()),
            "size": found.size(), "mode": mode(&found), "type": kind(&found),
            "target": target.unwrap_or(absolute).to_string_lossy(),
        });
        if let Some(algorithm) = hash_type {
            stats["sum"] = algorithm.digest(&Content::File(open(&path)?))?.into();
        }
        Ok(stats)
    }

    /// Returns the mode of a path, as four octal digits.
    "file.get_mode"(_, path: ExpandedPath, follow_symlinks: Option<bool>) {
        Ok(mode(&metadata(&path, follow_symlinks)?))
    }

    /// Returns the name of a path's user.
    "file.get_user"(_, path: ExpandedPath, follow_symlinks: Option<bool>) {
        Ok(Owner::from_uid(metadata(&path, follow_symlinks)?.uid()).name)
    }

    /// Returns the name of a path's group.
    "file.get_group"(_, path: ExpandedPath, follow_symlinks: Option<bool>) {
        Ok(Owner::from_gid(metadata(&path, follow_symlinks)?.gid()).name)
    }

    /// Returns the uid of a path's owner.
    "file.get_uid"(_, path: ExpandedPath, follow_symlinks: Option<bool>) {
        Ok(metadata(&path, follow_symlinks)?.uid())
    }

    /// Returns the gid of a path's group.
    "file.get_gid"(_, path: ExpandedPath, follow_symlinks: Option<bool>) {
        Ok(metadata(&path, follow_symlinks)?.gid())
    }

    /// Returns a file's digest, by SHA-256 unless `form` names another.
    "file.get_hash"(_, path: ExpandedPath, form: Option<Algorithm>) {
        form.unwrap_or(Algorithm::Sha256).digest(&Content::File(open(&path)?))
    }
}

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

fn resolve_link(link: &Path, target: &Path) -> PathBuf {
    let dangling = || normalized(&link.with_file_name(target).to_string_lossy()).into();
    link.canonicalize().unwrap_or_else(|_| dangling())
}

fn mode(found: &Metadata) -> String {
    Mode(found.mode() & 0o7777).to_string()
}

fn kind(found: &Metadata) -> &'static str {
    match Kind::from_raw_mode(found.mode()) {
        Kind::Directory => "dir",
        Kind::Symlink => "link",
        Kind::Fifo => "pipe",
        Kind::Socket => "socket",
        Kind::CharacterDevice => "char",
        Kind::BlockDevice => "block",
        _ => "file",
    }
}
