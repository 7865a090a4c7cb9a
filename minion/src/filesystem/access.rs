//! Owners and modes.

use std::fmt;

use anyhow::{Context, Result, ensure};
use brine_common::accounts;
use brine_wire::value::Map;
use nix::sys::stat::{self, FchmodatFlags};
use nix::unistd::{Gid, Uid};
use rustix::fs::{self, AtFlags, OFlags};
use serde::Deserialize;

use super::{Doing, Kind, Place, Status, effects};

/// Written in octal, with or without a leading zero.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Mode(pub(crate) u32);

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
    /// What the umask leaves. The system call cannot read that without setting it for all threads.
    pub(crate) fn of_new_file() -> Self {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let umask = status.lines().find_map(|line| line.strip_prefix("Umask:"));
        let umask = umask.and_then(|digits| u32::from_str_radix(digits.trim(), 8).ok());
        Self(0o666 & !umask.unwrap_or(0o022))
    }

    /// For a folder that is made to hold such a file: whoever may use the file may enter it.
    pub(crate) fn of_its_folder(self) -> Self {
        let classes = [6, 3, 0].into_iter().filter(|shift| (self.0 >> shift) & 7 != 0);
        Self(classes.fold(self.0 & 0o777, |mode, shift| mode | (1 << shift)))
    }
}

/// A user or a group.
#[derive(Clone)]
pub(crate) struct Owner {
    pub(crate) name: String,
    /// `None` if the host has none of that name.
    id: Option<u32>,
}

impl Owner {
    pub(crate) fn user(name: &str) -> Result<Self> {
        Self::look_up(name, || Ok(accounts::user(name)?.map(|user| user.uid.as_raw())))
    }

    pub(crate) fn group(name: &str) -> Result<Self> {
        Self::look_up(name, || Ok(accounts::group(name)?.map(|group| group.gid.as_raw())))
    }

    fn look_up(name: &str, ask: impl FnOnce() -> Result<Option<u32>>) -> Result<Self> {
        let id = match name.parse() {
            // To `chown`, the highest number means "leave it".
            Ok(id) => Some(id).filter(|id| *id != u32::MAX),
            Err(_) if name == "root" => Some(0),
            Err(_) => ask()?,
        };
        Ok(Self { name: name.into(), id })
    }

    /// Its name is the number if it has no other.
    pub(crate) fn of_uid(id: u32) -> Self {
        Self { name: accounts::user_name(id.into()), id: Some(id) }
    }

    pub(crate) fn of_gid(id: u32) -> Self {
        let group = accounts::group_by_id(id.into()).ok().flatten();
        Self { name: group.map_or_else(|| id.to_string(), |group| group.name), id: Some(id) }
    }

    fn numbered(id: u32) -> Self {
        Self { name: id.to_string(), id: Some(id) }
    }
}

/// What is `None` is left as it is.
#[derive(Clone, Default)]
pub(crate) struct Access {
    pub(crate) user: Option<Owner>,
    pub(crate) group: Option<Owner>,
    pub(crate) mode: Option<Mode>,
}

impl Access {
    /// An empty name is none. The owners need not exist: see [`verify`](Self::verify).
    pub(crate) fn new(user: Option<&str>, group: Option<&str>, mode: Option<Mode>) -> Result<Self> {
        let user = user.filter(|name| !name.is_empty()).map(Owner::user).transpose()?;
        let group = group.filter(|name| !name.is_empty()).map(Owner::group).transpose()?;
        Ok(Self { user, group, mode })
    }

    pub(crate) fn of(status: &Status) -> Self {
        let [user, group] = [status.uid, status.gid].map(|id| Some(Owner::numbered(id)));
        Self { user, group, mode: Some(status.mode) }
    }

    pub(crate) fn with_mode(&self, mode: Option<Mode>) -> Self {
        Self { mode, ..self.clone() }
    }

    /// Fills in this process's user, and the user's own group.
    pub(crate) fn or_ours(self) -> Self {
        let user = self.user.unwrap_or_else(|| Owner::of_uid(Uid::effective().as_raw()));
        let group = self.group.or_else(|| {
            let known = accounts::user_by_id(user.id?.into()).ok().flatten();
            Some(Owner::of_gid(known.map_or_else(Gid::effective, |user| user.gid).as_raw()))
        });
        Self { user: Some(user), group, mode: self.mode }
    }

    /// Fails if an owner does not exist.
    pub(crate) fn verify(&self) -> Result<()> {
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

    /// What [`impose`](Self::impose) would change, as a state reports it.
    pub(crate) fn changes(&self, status: &Status) -> Map {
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

    /// A link gets the owner itself, and has no mode.
    pub(crate) fn impose(&self, place: &Place) -> Result<()> {
        let Some(status) = place.status()? else { return Ok(()) };
        if self.changes(&status).is_empty() {
            return Ok(());
        }
        place.ensure_no_foreign_hard_link(&status)?;
        let (uid, gid) = self.ids()?;
        let uid = uid.filter(|uid| *uid != status.uid).map(fs::Uid::from_raw);
        let gid = gid.filter(|gid| *gid != status.gid).map(fs::Gid::from_raw);
        if uid.is_some() || gid.is_some() {
            fs::chownat(&place.folder, &place.name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)
                .doing("change the owner of", place)?;
            effects::record(place.path(), "given a new owner");
        }
        // It comes second, since a change of owner clears the set-id bits.
        if let Some(mode) = self.mode.filter(|_| status.kind != Kind::Symlink) {
            set_mode(place, status.kind, mode).doing("change the mode of", place)?;
            effects::record(place.path(), "given a new owner or mode");
        }
        Ok(())
    }
}

impl Place {
    /// For a change in place, which reaches all of a file's names.
    pub(super) fn ensure_no_foreign_hard_link(&self, status: &Status) -> Result<()> {
        ensure!(
            status.kind == Kind::Directory || !status.has_other_names || !anyone_may_link(),
            "{self} is left alone: it has other names, and fs.protected_hardlinks is off"
        );
        Ok(())
    }
}

fn set_mode(place: &Place, kind: Kind, Mode(bits): Mode) -> Result<()> {
    if matches!(kind, Kind::RegularFile | Kind::Directory)
        && let Ok(handle) = place.handle(OFlags::RDONLY)
    {
        return Ok(fs::fchmod(handle, fs::Mode::from_raw_mode(bits))?);
    }
    // This way opens nothing, but may need /proc.
    let mode = stat::Mode::from_bits_truncate(bits);
    Ok(stat::fchmodat(&place.folder, &*place.name, mode, FchmodatFlags::NoFollowSymlink)?)
}

/// Whether a user can make a hard link to a file of somebody else's.
fn anyone_may_link() -> bool {
    std::fs::read("/proc/sys/fs/protected_hardlinks").is_ok_and(|flag| flag.starts_with(b"0"))
}
