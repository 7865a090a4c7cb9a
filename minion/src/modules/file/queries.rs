//! Read-only `file.*` functions for paths and contents.

use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use brine_runtime::url::redact;
use brine_runtime::yaml::binary;
use brine_sls::tree::Content;
use brine_system::filesystem::{
    AbsolutePath, Algorithm, ExpandedPath, describe_diff, expand_glob, has_digest, normalized,
    same_content,
};

use super::{MAX_READ_BYTES, bytes, open};
use crate::exec::functions;

functions! {
    /// Returns whether a path leads to a regular file.
    "file.file_exists"(_, path: ExpandedPath) {
        Ok(path.is_file())
    }

    /// Returns whether a path leads to a directory.
    "file.directory_exists"(_, path: ExpandedPath) {
        Ok(path.is_dir())
    }

    /// Returns whether a glob matches any path.
    "file.path_exists_glob"(_, path: ExpandedPath) {
        Ok(!expand_glob(&path)?.is_empty())
    }

    /// Returns whether a path is a symbolic link. `nostat` has no effect.
    "file.is_link"(_, path: ExpandedPath, #[serde(rename = "nostat")] _nostat: Option<bool>) {
        Ok(path.is_symlink())
    }

    /// Returns a link's target, or with `canonicalize` the fully resolved path.
    "file.readlink"(_, path: AbsolutePath, #[serde(default)] canonicalize: bool) {
        let target = path.read_link().with_context(|| format!("{path} is not a link"))?;
        let target = if canonicalize { resolve_link(&path, &target) } else { target };
        Ok(target.to_string_lossy().into_owned())
    }

    /// Returns the text of a file, which with `binary` need not be UTF-8.
    "file.read"(_, path: ExpandedPath, #[serde(default, rename = "binary")] is_binary: bool) {
        if is_binary {
            return Ok(binary::to_text(bytes(&path)?));
        }
        let text = String::from_utf8(bytes(&path)?).ok();
        text.with_context(|| format!("{} is not UTF-8", path.display()))
    }

    /// Returns at most `size` bytes of a file, from `offset` on.
    "file.seek_read"(_, path: ExpandedPath, size: usize, offset: u64) {
        ensure!(size as u64 <= MAX_READ_BYTES, "`size` is more than {} MiB", MAX_READ_BYTES >> 20);
        let mut bytes = vec![0; size];
        let length = open(&path)?.read_at(&mut bytes, offset)?;
        bytes.truncate(length);
        Ok(binary::to_text(bytes))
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

    /// Returns `..`.
    "file.pardir"(_) {
        Ok("..")
    }

    /// Returns a file's digest, by SHA-256 unless `form` names another. `chunk_size` has no effect.
    "file.get_hash"(
        _,
        path: ExpandedPath,
        form: Option<Algorithm>,
        #[serde(rename = "chunk_size")] _chunk_size: Option<u64>,
    ) {
        form.unwrap_or(Algorithm::Sha256).digest(&Content::File(open(&path)?))
    }

    /// Like file.get_hash, but returns "File not found" if there is none.
    "file.get_sum"(_, path: ExpandedPath, form: Option<Algorithm>) {
        if !path.is_file() {
            return Ok("File not found".to_owned());
        }
        form.unwrap_or(Algorithm::Sha256).digest(&Content::File(open(&path)?))
    }

    /// Returns whether a file has a digest, written as HEX or TYPE=HEX.
    "file.check_hash"(_, path: ExpandedPath, file_hash: String) {
        has_digest(&Content::File(open(&path)?), &file_hash)
    }

    /// Returns the unified diff of two files or URLs.
    "file.get_diff"(
        ctx,
        file1: String,
        file2: String,
        saltenv: Option<String>,
        show_filenames: Option<bool>,
        show_changes: Option<bool>,
    ) {
        let read = |url: &str| {
            let content = ctx.open_url(url, saltenv.clone())?;
            content.with_context(|| format!("there is no file {}", redact(url)))
        };
        let (old, new) = (read(&file1)?, read(&file2)?);
        if same_content(&old, &new)? {
            return Ok(String::new());
        } else if show_changes == Some(false) {
            return Ok("<show_changes=False>".into());
        }
        let diff = describe_diff(&old, &new)?;
        Ok(match diff.strip_prefix("--- \n+++ \n").filter(|_| show_filenames != Some(false)) {
            Some(hunks) => format!("--- {}\n+++ {}\n{hunks}", redact(&file1), redact(&file2)),
            None => diff,
        })
    }
}

fn resolve_link(link: &Path, target: &Path) -> PathBuf {
    let dangling = || normalized(&link.with_file_name(target).to_string_lossy()).into();
    link.canonicalize().unwrap_or_else(|_| dangling())
}
