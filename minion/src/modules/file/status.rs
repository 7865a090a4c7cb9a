//! Read-only `file.*` functions for types, owners, modes and sizes.

use std::collections::HashSet;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, bail};
use brine_runtime::accounts;
use brine_sls::tree::Content;
use brine_system::filesystem::{AbsolutePath, Algorithm, ExpandedPath, Kind, Mode, Owner};
use brine_wire::value::{Value, json};
use nix::sys::stat::{major, minor};
use nix::unistd::AccessFlags;

use super::{metadata, open};
use crate::exec::functions;

functions! {
    /// Returns the type, owner, mode, size and times of a path.
    "file.stats"(_, path: ExpandedPath, hash_type: Option<Algorithm>, follow_symlinks: Option<bool>) {
        let found = metadata(&path, follow_symlinks)?;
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

    /// Returns the fields of lstat(2) for a path, or an empty map if there is none.
    "file.lstat"(_, path: AbsolutePath) {
        Ok(path.symlink_metadata().map_or(json!({}), |found| json!({
            "st_atime": time(found.atime(), found.atime_nsec()),
            "st_ctime": time(found.ctime(), found.ctime_nsec()),
            "st_gid": found.gid(), "st_mode": found.mode(),
            "st_mtime": time(found.mtime(), found.mtime_nsec()),
            "st_nlink": found.nlink(), "st_size": found.size(), "st_uid": found.uid(),
        })))
    }

    /// Returns the fields of statvfs(3) for a path's file system.
    "file.statvfs"(_, path: AbsolutePath) {
        let it = nix::sys::statvfs::statvfs(&*path).with_context(|| format!("cannot stat {path}"))?;
        Ok(json!({
            "f_bavail": it.blocks_available(), "f_bfree": it.blocks_free(), "f_blocks": it.blocks(),
            "f_bsize": it.block_size(), "f_favail": it.files_available(),
            "f_ffree": it.files_free(), "f_files": it.files(), "f_flag": it.flags().bits(),
            "f_frsize": it.fragment_size(), "f_namemax": it.name_max(),
        }))
    }

    /// Returns whether a path exists (f), or the minion may read (r), write (w) or execute (x) it.
    "file.access"(_, path: AbsolutePath, mode: String) {
        let wanted = match &*mode {
            "f" | "0" => AccessFlags::F_OK,
            "r" | "4" => AccessFlags::R_OK,
            "w" | "2" => AccessFlags::W_OK,
            "x" | "1" => AccessFlags::X_OK,
            _ => bail!("`mode` must be f, r, w or x"),
        };
        Ok(nix::unistd::access(&*path, wanted).is_ok())
    }

    /// Returns the total size of a file, or of the files below a directory.
    "file.diskusage"(ctx, path: ExpandedPath) {
        let (mut pending, mut seen, mut total) = (vec![path.to_path_buf()], HashSet::new(), 0);
        while let Some(next) = pending.pop() {
            ctx.cancellation.check()?;
            match next.metadata() {
                Ok(found) if !found.is_dir() && seen.insert((found.dev(), found.ino())) => {
                    total += found.size();
                }
                Ok(found) if found.is_dir() && (next == *path || !next.is_symlink()) => {
                    let entries = next.read_dir().into_iter().flatten().flatten();
                    pending.extend(entries.map(|entry| entry.path()));
                }
                _ => {}
            }
        }
        Ok(total)
    }

    /// Returns whether a path is one of several names of a file.
    "file.is_hardlink"(_, path: AbsolutePath) {
        Ok(path.symlink_metadata().is_ok_and(|found| found.nlink() > 1))
    }

    /// Returns whether a path leads to a named pipe.
    "file.is_fifo"(_, name: ExpandedPath) {
        Ok(leads_to(&name, Kind::Fifo))
    }

    /// Returns whether a path leads to a character device.
    "file.is_chrdev"(_, name: ExpandedPath) {
        Ok(leads_to(&name, Kind::CharacterDevice))
    }

    /// Returns whether a path leads to a block device.
    "file.is_blkdev"(_, name: ExpandedPath) {
        Ok(leads_to(&name, Kind::BlockDevice))
    }

    /// Returns a device's major and minor numbers, which are 0 for any other path.
    "file.get_devmm"(_, name: ExpandedPath) {
        let device = name.metadata().map_or(0, |found| found.rdev());
        Ok([major(device), minor(device)])
    }

    /// Returns the name of a uid, or the uid if it has none.
    "file.uid_to_user"(_, uid: u32) {
        Ok(accounts::user_by_id(uid.into())?.map_or(Value::from(uid), |user| user.name.into()))
    }

    /// Returns the name of a gid, or the gid if it has none.
    "file.gid_to_group"(_, gid: String) {
        let Ok(gid) = gid.parse::<u32>() else {
            return Ok(accounts::group(&gid)?.map_or(json!(""), |group| group.name.into()));
        };
        Ok(accounts::group_by_id(gid.into())?.map_or(Value::from(gid), |group| group.name.into()))
    }

    /// Returns the uid of a user, or empty text if there is none.
    "file.user_to_uid"(_, user: Option<String>) {
        let user = user.unwrap_or_else(|| nix::unistd::Uid::effective().to_string());
        Ok(Owner::user(&user)?.id().map_or("".into(), Value::from))
    }

    /// Returns the gid of a group, or empty text if there is none.
    "file.group_to_gid"(_, group: Option<String>) {
        let group = group.as_deref().map(Owner::group).transpose()?;
        Ok(group.and_then(|it| it.id()).map_or("".into(), Value::from))
    }
}

fn time(seconds: i64, nanos: i64) -> f64 {
    seconds as f64 + nanos as f64 / 1e9
}

fn leads_to(path: &Path, kind: Kind) -> bool {
    path.metadata().is_ok_and(|found| Kind::from_raw_mode(found.mode()) == kind)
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
