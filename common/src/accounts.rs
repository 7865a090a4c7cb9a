//! Lookups of users and groups in the name service. `None` means that no reachable source has one.

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::unistd::{Gid, Group, Uid, User};

/// The failures that getpwnam(3) lists, and that of a source which asks for another try.
const FAILURES: [Errno; 7] = [
    Errno::EAGAIN,
    Errno::EINTR,
    Errno::EIO,
    Errno::EMFILE,
    Errno::ENFILE,
    Errno::ENOMEM,
    Errno::ERANGE,
];

pub fn user(name: &str) -> Result<Option<User>> {
    found(User::from_name(name)).with_context(|| format!("cannot look up the user {name}"))
}

pub fn user_by_id(uid: Uid) -> Result<Option<User>> {
    found(User::from_uid(uid)).with_context(|| format!("cannot look up the user {uid}"))
}

pub fn group(name: &str) -> Result<Option<Group>> {
    found(Group::from_name(name)).with_context(|| format!("cannot look up the group {name}"))
}

pub fn group_by_id(gid: Gid) -> Result<Option<Group>> {
    found(Group::from_gid(gid)).with_context(|| format!("cannot look up the group {gid}"))
}

/// For display: the number stands in for a name that cannot be found.
pub fn user_name(uid: Uid) -> String {
    user_by_id(uid).ok().flatten().map_or_else(|| uid.to_string(), |user| user.name)
}

/// For a missing entry glibc passes on the `errno` of the last source in `nsswitch.conf`. That is
/// `ENOENT` or `ECONNREFUSED` if the source is a daemon that does not run, such as sssd.
fn found<T>(answer: nix::Result<Option<T>>) -> nix::Result<Option<T>> {
    answer.or_else(|errno| if FAILURES.contains(&errno) { Err(errno) } else { Ok(None) })
}
