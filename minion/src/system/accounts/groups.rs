//! Groups.

use anyhow::{Context, Result};
use brine_wire::value::{Value, json};
use nix::unistd::{Gid, Group};

use super::{AccountName, change, with_commas};
use crate::functions::Work;

pub(crate) fn find(name: &str) -> Result<Option<Group>> {
    Group::from_name(name).with_context(|| format!("cannot look up the group {name}"))
}

pub(crate) fn name_of(gid: Gid) -> Result<Option<String>> {
    let group = Group::from_gid(gid).with_context(|| format!("cannot look up the group {gid}"))?;
    Ok(group.map(|group| group.name))
}

/// An empty map if there is no such group.
pub(crate) fn info(name: &str) -> Result<Value> {
    let describe = |Group { name, passwd, gid, mem }| json!({"name": name, "passwd": passwd.to_string_lossy(), "gid": gid.as_raw(), "members": mem});
    Ok(find(name)?.map_or(json!({}), describe))
}

pub(crate) fn add(
    work: &Work,
    name: &AccountName,
    gid: Option<u32>,
    system: bool,
    non_unique: bool,
) -> Result<()> {
    let mut flags = gid.map(|gid| gid_flags(gid, non_unique)).unwrap_or_default();
    flags.extend(system.then(|| "--system".into()));
    change(work, "groupadd", &flags, name)
}

pub(crate) fn set_gid(work: &Work, name: &AccountName, gid: u32, non_unique: bool) -> Result<()> {
    change(work, "groupmod", &gid_flags(gid, non_unique), name)
}

pub(crate) fn set_members(work: &Work, name: &AccountName, members: &[AccountName]) -> Result<()> {
    change(work, "gpasswd", &["--members", &with_commas(members)], name)
}

pub(crate) fn set_member(work: &Work, name: &AccountName, user: &str, is_in: bool) -> Result<()> {
    change(work, "gpasswd", &[if is_in { "--add" } else { "--delete" }, user], name)
}

pub(crate) fn delete(work: &Work, name: &AccountName) -> Result<()> {
    change(work, "groupdel", &[""; 0], name)
}

fn gid_flags(gid: u32, non_unique: bool) -> Vec<String> {
    [format!("--gid={gid}")].into_iter().chain(non_unique.then(|| "--non-unique".into())).collect()
}
