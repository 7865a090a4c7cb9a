//! `cp.recv*`: writes the files that a job carries in its arguments, as `brine-cp` sends them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use brine_runtime::storage;
use brine_sls::tree::Content;
use brine_system::Exec;
use brine_system::filesystem::{Access, Mode, PathAt, PathLock, SymlinkMode};
use brine_wire::value::Map;

use crate::exec::{BlockingContext, functions};

/// The pieces of a file are removed when no further one has come for this long.
const ABANDONED_AFTER: Duration = Duration::from_secs(60 * 60);

functions! {
    /// Atomically writes each text of a map by file name to `dest`, or into it if it is a
    /// directory.
    "cp.recv"(ctx, files: BTreeMap<String, String>, dest: PathBuf) {
        ensure!(files.len() < 2 || dest.is_dir(), "several files need a directory as `dest`");
        let mut all = Map::new();
        for (name, text) in files {
            let path = destination(&dest, &name)?;
            install(ctx, &path, &Content::Bytes(text.into_bytes().into()), None)?;
            all.extend(written(&path));
        }
        Ok(all)
    }

    /// Receives a piece of a file from brine-cp, and atomically writes the file after its last
    /// piece. Without a `name`, it creates the directory `dest`. `source_mode` limits who can
    /// read a new file or directory.
    "cp.recv_piece"(
        ctx,
        dest: PathBuf,
        name: Option<String>,
        #[serde(default)] base64: String,
        #[serde(default)] transfer: u64,
        #[serde(default)] offset: u64,
        #[serde(default)] more: bool,
        #[serde(default)] makedirs: bool,
        mode: Option<Mode>,
        source_mode: Option<Mode>,
    ) {
        let Some(name) = name else {
            let child = destination(&dest.join(""), "child")?;
            // The minion must be able to fill the directory, even if it is not root.
            let mode = source_mode.map(|Mode(bits)| Mode(bits | 0o700));
            if let Some(parent) = dest.parent() {
                PathAt::create_parents(&parent.join("child"), &Access::default())?;
            }
            PathAt::create_parents(&child, &Access { mode, ..Access::default() })?;
            return Ok(written(&dest));
        };
        let path = destination(&dest, &name)?;
        match makedirs {
            true => PathAt::create_parents(&path, &Access::default())?,
            false => _ = PathAt::resolve(&path, SymlinkMode::Follow)?,
        }
        let if_new = source_mode.filter(|_| !path.exists());
        let mode = mode.or(if_new.map(|Mode(bits)| Mode(bits & Mode::for_new_file().0)));
        let piece = STANDARD.decode(base64).ok().context("`base64` is not base64")?;
        let directory = ctx.data_dir().join("transfers");
        remove_abandoned(&directory);
        if offset == 0 && !more {
            install(ctx, &path, &Content::Bytes(piece.into()), mode)?;
        } else {
            storage::private_dir(&directory)?;
            let partial = directory.join(transfer.to_string());
            let appended = append(&partial, offset, &piece);
            if appended.is_err() || !more {
                // The open file stays readable, and no way of ending leaves it behind.
                storage::remove(&partial)?;
                install(ctx, &path, &Content::File(appended?), mode)?;
            }
        }
        Ok(written(&path))
    }
}

fn written(path: &Path) -> Map {
    Map::from_iter([(path.display().to_string(), true.into())])
}

/// Only the last component of `name` is used, so the file cannot leave the directory.
fn destination(dest: &Path, name: &str) -> Result<PathBuf> {
    ensure!(dest.is_absolute(), "`dest` must be an absolute path");
    if !dest.is_dir() && !dest.as_os_str().as_encoded_bytes().ends_with(b"/") {
        return Ok(dest.into());
    }
    let file_name = Path::new(name).file_name();
    Ok(dest.join(file_name.with_context(|| format!("{name:?} is not the name of a file"))?))
}

fn append(partial: &Path, offset: u64, piece: &[u8]) -> Result<File> {
    let failed = || format!("cannot write {}", partial.display());
    let opened = storage::private_file().create(true).append(true).open(partial);
    let mut file = opened.with_context(failed)?;
    ensure!(file.metadata()?.len() == offset, "an earlier piece of the file did not arrive");
    file.write_all(piece).with_context(failed)?;
    Ok(file)
}

fn install(
    ctx: &BlockingContext,
    path: &Path,
    content: &Content,
    mode: Option<Mode>,
) -> Result<()> {
    let _lock = PathLock::acquire(ctx, path, SymlinkMode::Follow)?;
    let access = Access { mode, ..Access::default() };
    PathAt::resolve(path, SymlinkMode::Follow)?.write(content, &access)
}

fn remove_abandoned(directory: &Path) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let modified = entry.metadata().and_then(|metadata| metadata.modified());
        if modified.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > ABANDONED_AFTER)) {
            // A failed removal is retried next time.
            let _ = fs::remove_file(entry.path());
        }
    }
}
