//! A copy of the master's key and stored data, as they were at one moment.
//!
//! The databases are copied while none can be written, so the copy is what a crash would have left,
//! and opens in the same way. Chunks never change, so most of them are copied before that.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use brine_common::config::Paths;
use brine_common::stored;
use serde::Serialize;

use crate::database;

/// Where backups go, in the folder of stored data, unless they are given a path.
const BACKUPS: &str = "backups";

const CHUNKS: &str = "registry/chunks";

/// What is no data, or a master makes or fetches again by itself.
const LEFT_OUT: [&str; 6] =
    [BACKUPS, "git", "lock", "lost+found", "registry/index", "registry/scratch"];

#[derive(Serialize)]
pub(crate) struct Backup {
    path: PathBuf,
    bytes: u64,
    /// For how many seconds the master's writes had to wait.
    paused: f64,
}

/// It blocks. The folder gets its name only once it is whole and on disk.
pub(crate) fn create(paths: &Paths, path: Option<PathBuf>) -> Result<Backup> {
    let stamp = || jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.3fZ").to_string();
    let path = path.unwrap_or_else(|| paths.data.join(BACKUPS).join(stamp()));
    let name = path.file_name().filter(|_| path.is_absolute());
    let name =
        name.context("the master writes the backup, so give the absolute path of a new folder")?;
    ensure!(path.symlink_metadata().is_err(), "{} exists; name a new folder", path.display());
    let parent = path.parent().unwrap_or(&path);
    let cannot = || format!("cannot write the backup {}", path.display());
    stored::private_dir(&paths.data.join(BACKUPS))?;
    let real = parent.ancestors().find_map(|folder| folder.canonicalize().ok()).unwrap_or_default();
    let is_within = |folder: &Path| folder.canonicalize().is_ok_and(|it| real.starts_with(it));
    ensure!(
        is_within(&paths.data.join(BACKUPS)) || !is_within(&paths.data),
        "a backup cannot lie among the data that it copies; leave the path out, or name another"
    );

    stored::private_dir(parent).with_context(cannot)?;
    let token = u32::from_le_bytes(brine_wire::random());
    let draft = parent.join(format!("{}.{token:08x}.partial", name.display()));
    let written = write(paths, &draft).and_then(|(bytes, paused)| {
        fs::rename(&draft, &path).and_then(|()| stored::sync_dir(parent))?;
        Ok(Backup { path: path.clone(), bytes, paused })
    });
    written.inspect_err(|_| _ = fs::remove_dir_all(&draft)).with_context(cannot)
}

fn write(paths: &Paths, to: &Path) -> Result<(u64, f64)> {
    let data = to.join("data");
    for folder in [to, &to.join("pki"), &data, &data.join("registry")] {
        stored::private_dir(folder)?;
    }
    fs::copy(paths.pki.join("master.key"), to.join("pki/master.key"))?;
    copy_folder(&paths.data, &data, Path::new(CHUNKS))?;
    let (began, frozen) = (Instant::now(), database::freeze());
    copy_folder(&paths.data, &data, Path::new(""))?;
    drop(frozen);
    let paused = began.elapsed().as_millis() as f64 / 1e3;
    Ok((sync_all(to)?, paused))
}

/// Copies the folder `inner` of `from` to the same place in `to`, but for the chunks that are there.
fn copy_folder(from: &Path, to: &Path, inner: &Path) -> Result<()> {
    stored::private_dir(&to.join(inner))?;
    for entry in fs::read_dir(from.join(inner))? {
        let inner = inner.join(entry?.file_name());
        let (source, target) = (from.join(&inner), to.join(&inner));
        let is_draft = inner.extension().is_some_and(|it| it == "draft");
        if is_draft || LEFT_OUT.iter().any(|name| inner == Path::new(name)) {
            continue;
        }
        if source.is_dir() {
            copy_folder(from, to, &inner)?;
        }
        if !source.is_file() {
            continue;
        }
        let length = |path: &Path| path.metadata().ok().map(|it| it.len());
        if length(&target).is_some() && length(&target) == length(&source) {
            continue;
        }
        match fs::copy(&source, &target) {
            // No manifest holds a chunk that has gone.
            Err(error) if error.kind() == ErrorKind::NotFound && inner.starts_with(CHUNKS) => {}
            copied => drop(copied.with_context(|| format!("cannot copy {}", source.display()))?),
        }
    }
    Ok(())
}

/// Returns the size of the files.
fn sync_all(path: &Path) -> std::io::Result<u64> {
    let bytes = match path.is_dir() {
        true => fs::read_dir(path)?.map(|entry| sync_all(&entry?.path())).sum::<Result<_, _>>()?,
        false => path.metadata()?.len(),
    };
    File::open(path)?.sync_all().map(|()| bytes)
}
