//! The functions that only look.

use std::fs::{self, File, Metadata};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use brine_common::arguments::Rest;
use brine_common::data;
use brine_common::tree::Content;
use brine_wire::value::{Value, json};

use crate::filesystem::edits::Flags;
use crate::filesystem::{Absolute, Algorithm, Expanded, Kind, Mode, Owner, normalized};
use crate::functions::HostFunction;

/// The most that is read into memory.
const READ_BYTES: u64 = 64 << 20;

pub(in crate::functions) const FUNCTIONS: &[HostFunction] = functions! {
    /// Answers whether a path leads to a regular file.
    fn file_exists(path: Expanded) {
        path.is_file()
    }

    /// Answers whether a path leads to a folder.
    fn directory_exists(path: Expanded) {
        path.is_dir()
    }

    /// Answers whether a path is a symbolic link.
    fn is_link(path: Expanded) {
        path.is_symlink()
    }

    /// Answers with a link's target, or with `canonicalize` the path at which all links end.
    fn readlink(path: Absolute, #[serde(default)] canonicalize: bool) {
        let target = path.read_link().with_context(|| format!("{path} is not a link"))?;
        let target = if canonicalize { real(&path, &target) } else { target };
        target.to_string_lossy().into_owned()
    }

    /// Answers with the text of a file.
    fn read(path: Expanded) {
        let text = String::from_utf8(bytes(&path)?).ok();
        text.with_context(|| format!("{} is not UTF-8", path.display()))?
    }

    /// Lists the names in a folder, after `.` and `..`.
    fn readdir(path: Absolute) {
        let mut names = vec![".".to_owned(), "..".to_owned()];
        for entry in path.read_dir().with_context(|| format!("cannot list {path}"))? {
            names.push(entry?.file_name().to_string_lossy().into_owned());
        }
        names[2..].sort();
        names
    }

    /// Answers with what comes before a path's last slash.
    fn dirname(path: String) {
        let head = &path[..path.rfind('/').map_or(0, |slash| slash + 1)];
        Some(head.trim_end_matches('/')).filter(|it| !it.is_empty()).unwrap_or(head).to_owned()
    }

    /// Answers with what comes after a path's last slash.
    fn basename(path: String) {
        path.rsplit('/').next().unwrap_or_default().to_owned()
    }

    /// Joins the parts of a path. One that is absolute starts it anew.
    fn join(args: Rest) {
        PathBuf::from_iter(args.0.iter().map(data::text)).to_string_lossy().into_owned()
    }

    /// Answers with a path without `.`, `..` and doubled slashes.
    fn normpath(path: String) {
        normalized(&path)
    }

    /// Answers whether a Python regex matches anywhere in a file.
    fn search(
        path: Expanded,
        pattern: String,
        #[serde(default)] flags: Flags,
        #[serde(rename = "bufsize")] _bufsize: Option<Value>,
        #[serde(default)] ignore_if_missing: bool,
        #[serde(default)] multiline: bool,
    ) {
        let regex = flags.or_multiline(multiline).compile(&pattern)?;
        (path.exists() || !ignore_if_missing) && regex.is_found(&text(&path)?)?
    }

    /// Answers whether a file exists and holds a text.
    fn contains(path: Expanded, #[serde(rename = "text")] wanted: String) {
        path.exists() && text(&path)?.contains(wanted.trim())
    }

    /// Answers with the type, owner, mode, size and times of a path.
    fn stats(path: Expanded, hash_type: Option<Algorithm>, follow_symlinks: Option<bool>) {
        let found = metadata(&path, follow_symlinks)?;
        let time = |seconds: i64, nanos: i64| seconds as f64 + nanos as f64 / 1e9;
        let absolute = std::path::absolute(&*path)?;
        let target = path.canonicalize().ok().filter(|_| follow_symlinks != Some(false));
        let mut stats = json!({
            "inode": found.ino(), "uid": found.uid(), "gid": found.gid(),
            "group": Owner::of_gid(found.gid()).name, "user": Owner::of_uid(found.uid()).name,
            "atime": time(found.atime(), found.atime_nsec()),
            "mtime": time(found.mtime(), found.mtime_nsec()),
            "ctime": time(found.ctime(), found.ctime_nsec()),
            "size": found.size(), "mode": mode(&found), "type": kind(&found),
            "target": target.unwrap_or(absolute).to_string_lossy(),
        });
        if let Some(algorithm) = hash_type {
            stats["sum"] = algorithm.digest(&Content::File(open(&path)?))?.into();
        }
        stats
    }

    /// Answers with the mode of a path, as four octal digits.
    fn get_mode(path: Expanded, follow_symlinks: Option<bool>) {
        mode(&metadata(&path, follow_symlinks)?)
    }

    /// Answers with the name of a path's user.
    fn get_user(path: Expanded, follow_symlinks: Option<bool>) {
        Owner::of_uid(metadata(&path, follow_symlinks)?.uid()).name
    }

    /// Answers with the name of a path's group.
    fn get_group(path: Expanded, follow_symlinks: Option<bool>) {
        Owner::of_gid(metadata(&path, follow_symlinks)?.gid()).name
    }

    /// Answers with the number of a path's user.
    fn get_uid(path: Expanded, follow_symlinks: Option<bool>) {
        metadata(&path, follow_symlinks)?.uid()
    }

    /// Answers with the number of a path's group.
    fn get_gid(path: Expanded, follow_symlinks: Option<bool>) {
        metadata(&path, follow_symlinks)?.gid()
    }

    /// Answers with a file's digest, by SHA-256 unless `form` names another.
    fn get_hash(path: Expanded, form: Option<Algorithm>) {
        form.unwrap_or(Algorithm::Sha256).digest(&Content::File(open(&path)?))?
    }
};

/// Refuses pipes and devices, which might never end.
fn open(path: &Path) -> Result<File> {
    ensure!(metadata(path, None)?.is_file(), "{} is not a regular file", path.display());
    File::open(path).with_context(|| format!("cannot read {}", path.display()))
}

fn bytes(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let length = open(path)?.take(READ_BYTES + 1).read_to_end(&mut bytes)? as u64;
    ensure!(length <= READ_BYTES, "{} is larger than {} MiB", path.display(), READ_BYTES >> 20);
    Ok(bytes)
}

fn text(path: &Path) -> Result<String> {
    Ok(String::from_utf8_lossy(&bytes(path)?).into_owned())
}

/// Of the link itself if it leads nowhere.
fn metadata(path: &Path, follow_symlinks: Option<bool>) -> Result<Metadata> {
    let followed = (follow_symlinks != Some(false)).then(|| fs::metadata(path).ok()).flatten();
    let found = followed.map_or_else(|| fs::symlink_metadata(path), Ok);
    found.with_context(|| format!("cannot look at {}", path.display()))
}

fn real(link: &Path, target: &Path) -> PathBuf {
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
