//! File ownership and permission modes.

use std::fmt;

use anyhow::{Context, Result, ensure};
use brine_runtime::accounts;
use brine_wire::value::Map;
use nix::sys::stat::{self, FchmodatFlags};
use nix::unistd::{Gid, Uid};
use rustix::fs::{self, AtFlags, OFlags};
use serde::Deserialize;

use super::{FileStatus, Kind, PathAt, PathContext, effects};

/// Permission bits, written in octal with or without a leading zero.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Mode(pub u32);

impl TryFrom<String> for Mode {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let digits = text.trim_matches(['"', '\'']);
        let bits = u32::from_str_radix(digits.strip_prefix("0o").unwrap_or(digits), 8).ok();
        let mode = bits.filter(|bits| *bits <= 0o7777).map(Self);
        mode.with_context(|| format!("{text:?} is not supported; give an octal mode such as 0644"))
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04o}", self.0)
    }
}

impl Mode {
    /// The default mode under the current umask. The umask is read from /proc, because the system
    /// call cannot read it without setting it for all threads.
    pub fn for_new_file() -> Self {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let umask = status.lines().find_map(|line| line.strip_prefix("Umask:"));
        let umask = umask.and_then(|digits| u32::from_str_radix(digits.trim(), 8).ok());
        Self(0o666 & !umask.unwrap_or(0o022))
    }

    /// The mode for a directory created to hold a file of this mode: each class with any access to
    /// the file also gets the search bit.
    pub fn for_parent_directory(self) -> Self {
        let classes = [6, 3, 0].into_iter().filter(|shift| (self.0 >> shift) & 7 != 0);
        Self(classes.fold(self.0 & 0o777, |mode, shift| mode | (1 << shift)))
    }
}

/// A user or a group.
#[derive(Clone)]
pub struct Owner {
    pub name: String,
    /// `None` if the host has no user or group with this name.
    id: Option<u32>,
}

impl Owner {
    pub fn user(name: &str) -> Result<Self> {
        Self::look_up(name, || Ok(accounts::user(name)?.map(|user| user.uid.as_raw())))
    }

    pub fn group(name: &str) -> Result<Self> {
        Self::look_up(name, || Ok(accounts::group(name)?.map(|group| group.gid.as_raw())))
    }

    fn look_up(name: &str, lookup: impl FnOnce() -> Result<Option<u32>>) -> Result<Self> {
        let id = match name.parse() {
            // `chown` treats the highest id as "do not change".
            Ok(id) => Some(id).filter(|id| *id != u32::MAX),
            Err(_) if name == "root" => Some(0),
            Err(_) => lookup()?,
        };
        Ok(Self { name: name.into(), id })
    }

    /// Looks up the user's name, and falls back to the numeric id.
    pub fn from_uid(id: u32) -> Self {
        Self { name: accounts::user_name(id.into()), id: Some(id) }
    }

    pub fn from_gid(id: u32) -> Self {
        let group = accounts::group_by_id(id.into()).ok().flatten();
        Self { name: group.map_or_else(|| id.to_string(), |group| group.name), id: Some(id) }
    }

    pub fn id(&self) -> Option<u32> {
        self.id
    }

    fn from_id(id: u32) -> Self {
        Self { name: id.to_string(), id: Some(id) }
    }
}

/// A desired owner, group and mode. Fields that are `None` are left unchanged.
#[derive(Clone, Default)]
pub struct Access {
    pub user: Option<Owner>,
    pub group: Option<Owner>,
    pub mode: Option<Mode>,
}

impl Access {
    /// An empty name counts as not given. The user and group need not exist: see
    /// [`verify`](Self::verify).
    pub fn new(user: Option<&str>, group: Option<&str>, mode: Option<Mode>) -> Result<Self> {
        let user = user.filter(|name| !name.is_empty()).map(Owner::user).transpose()?;
        let group = group.filter(|name| !name.is_empty()).map(Owner::group).transpose()?;
        Ok(Self { user, group, mode })
    }

    pub fn from_status(status: &FileStatus) -> Self {
        let [user, group] = [status.uid, status.gid].map(|id| Some(Owner::from_id(id)));
        Self { user, group, mode: Some(status.mode) }
    }

    pub fn with_mode(&self, mode: Option<Mode>) -> Self {
        Self { mode, ..self.clone() }
    }

    /// Defaults the user to this process's user, and the group to the user's primary group.
    pub fn or_current_user(self) -> Self {
        let user = self.user.unwrap_or_else(|| Owner::from_uid(Uid::effective().as_raw()));
        let group = self.group.or_else(|| {
            let known = accounts::user_by_id(user.id?.into()).ok().flatten();
            Some(Owner::from_gid(known.map_or_else(Gid::effective, |user| user.gid).as_raw()))
        });
        Self { user: Some(user), group, mode: self.mode }
    }

    /// Fails if an owner does not exist.
    pub fn verify(&self) -> Result<()> {
        self.ids().map(drop)
    }

    pub(super) fn ids(&self) -> Result<(Option<u32>, Option<u32>)> {
        let id = |owner: &Option<Owner>, kind| {
            let known =
                |it: &Owner| it.id.with_context(|| format!("there is no {kind} {}", it.name));
            owner.as_ref().map(known).transpose()
        };
        Ok((id(&self.user, "user")?, id(&self.group, "group")?))
    }

    /// The changes that [`apply`](Self::apply) would make, in the form that a state reports.
    pub fn changes(&self, status: &FileStatus) -> Map {
        let other = |owner: &Option<Owner>, id| {
            owner.as_ref().filter(|owner| owner.id != Some(id)).map(|owner| owner.name.clone())
        };
        let mode = self.mode.filter(|mode| *mode != status.mode && status.kind != Kind::Symlink);
        let all = [
            ("user", other(&self.user, status.uid)),
            ("group", other(&self.group, status.gid)),
            ("mode", mode.map(|mode| mode.to_string())),
        ];
        all.into_iter().filter_map(|(key, value)| Some((key, value?.into()))).collect()
    }

    /// Sets the owner and mode. A symlink is not followed: it gets the owner, and the mode is
    /// skipped.
    pub fn apply(&self, path_at: &PathAt) -> Result<()> {
        let Some(status) = path_at.status()? else { return Ok(()) };
        if self.changes(&status).is_empty() {
            return Ok(());
        }
        path_at.ensure_no_foreign_hard_link(&status)?;
        let (uid, gid) = self.ids()?;
        let uid = uid.filter(|uid| *uid != status.uid).map(fs::Uid::from_raw);
        let gid = gid.filter(|gid| *gid != status.gid).map(fs::Gid::from_raw);
        if uid.is_some() || gid.is_some() {
            fs::chownat(&path_at.directory, &path_at.name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)
                .path_context("change the owner of", path_at)?;
            effects::record(path_at.path(), "given a new owner");
        }
        // Set the mode last, because changing the owner clears the set-id bits.
        if let Some(mode) = self.mode.filter(|_| status.kind != Kind::Symlink) {
            set_mode(path_at, status.kind, mode).path_context("change the mode of", path_at)?;
            effects::record(path_at.path(), "given a new owner or mode");
        }
        Ok(())
    }
}

impl PathAt {
    /// Fails if the file has other hard links and any user could have created them. A change in
    /// place would affect all of them.
    pub(super) fn ensure_no_foreign_hard_link(&self, status: &FileStatus) -> Result<()> {
        ensure!(
            status.kind == Kind::Directory
                || !status.has_hard_links
                || !hard_links_are_unprotected(),
            "{self} is not changed: it has other hard links, and fs.protected_hardlinks is off"
        );
        Ok(())
    }
}

fn set_mode(path_at: &PathAt, kind: Kind, Mode(bits): Mode) -> Result<()> {
    if matches!(kind, Kind::RegularFile | Kind::Directory)
        && let Ok(handle) = path_at.open_with(OFlags::RDONLY)
    {
        return Ok(fs::fchmod(handle, fs::Mode::from_raw_mode(bits))?);
    }
    // This fallback does not open the file, but may need /proc.
    let mode = stat::Mode::from_bits_truncate(bits);
    Ok(stat::fchmodat(&path_at.directory, &*path_at.name, mode, FchmodatFlags::NoFollowSymlink)?)
}

/// Whether a user can hard-link another user's file.
fn hard_links_are_unprotected() -> bool {
    std::fs::read("/proc/sys/fs/protected_hardlinks").is_ok_and(|flag| flag.starts_with(b"0"))
}
