//! User and group lookups through NSS. `None` means that no reachable source has the entry.

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::unistd::{Gid, Group, Uid, User};

/// The errors that getpwnam(3) lists, and `EAGAIN` for a source that asks for a retry.
const LOOKUP_ERRORS: [Errno; 7] = [
    Errno::EAGAIN,
    Errno::EINTR,
    Errno::EIO,
    Errno::EMFILE,
    Errno::ENFILE,
    Errno::ENOMEM,
    Errno::ERANGE,
];

pub fn user(name: &str) -> Result<Option<User>> {
    not_found_as_none(User::from_name(name))
        .with_context(|| format!("cannot look up the user {name}"))
}

pub fn user_by_id(uid: Uid) -> Result<Option<User>> {
    not_found_as_none(User::from_uid(uid)).with_context(|| format!("cannot look up the user {uid}"))
}

pub fn group(name: &str) -> Result<Option<Group>> {
    not_found_as_none(Group::from_name(name))
        .with_context(|| format!("cannot look up the group {name}"))
}

pub fn group_by_id(gid: Gid) -> Result<Option<Group>> {
    not_found_as_none(Group::from_gid(gid))
        .with_context(|| format!("cannot look up the group {gid}"))
}

/// The names of the user's groups, with the primary one.
pub fn group_names(user: &User) -> Result<Vec<String>> {
    let ids = nix::unistd::getgrouplist(&std::ffi::CString::new(user.name.as_str())?, user.gid)
        .with_context(|| format!("cannot look up the groups of {}", user.name))?;
    let groups = ids.into_iter().map(group_by_id).collect::<Result<Vec<_>>>()?;
    Ok(groups.into_iter().flatten().map(|group| group.name).collect())
}

/// The user's name for display, or the uid if the lookup fails.
pub fn user_name(uid: Uid) -> String {
    user_by_id(uid).ok().flatten().map_or_else(|| uid.to_string(), |user| user.name)
}

/// For a missing entry, glibc returns the `errno` of the last source in `nsswitch.conf`. That is
/// `ENOENT` or `ECONNREFUSED` if the source is a daemon that is not running, such as sssd.
fn not_found_as_none<T>(answer: nix::Result<Option<T>>) -> nix::Result<Option<T>> {
    answer.or_else(|errno| if LOOKUP_ERRORS.contains(&errno) { Err(errno) } else { Ok(None) })
}
