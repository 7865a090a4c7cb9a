//! Reads and changes groups.

use std::collections::BTreeMap;
use std::{fs, io};

use anyhow::{Context, Result};
use brine_runtime::accounts::group_by_id;
use brine_wire::value::{Value, json};
use nix::unistd::{Gid, Group};

use super::{AccountName, join_with_commas, run_account_tool};
use crate::Exec;

pub use brine_runtime::accounts::group as find;

/// The name of a gid. If several groups share it, this is the first one's.
pub fn name_of(gid: Gid) -> Result<Option<String>> {
    Ok(group_by_id(gid)?.map(|group| group.name))
}

/// The groups of `/etc/group` that list a user as a member.
pub(super) fn local_with_member(user: &str) -> Result<BTreeMap<String, Gid>> {
    let table = match fs::read("/etc/group") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        read => read.context("cannot read /etc/group")?,
    };
    let listing = |line: &str| {
        let [name, _, gid, members] = Vec::from_iter(line.split(':'))[..] else { return None };
        let is_member = !name.starts_with('#') && members.split(',').any(|it| it.trim() == user);
        is_member.then_some((name.to_owned(), Gid::from_raw(gid.parse().ok()?)))
    };
    Ok(String::from_utf8_lossy(&table).lines().filter_map(listing).collect())
}

/// The result of `group.info`: an empty map if the group does not exist.
pub fn info(name: &str) -> Result<Value> {
    let describe = |Group { name, passwd, gid, mem }| json!({"name": name, "passwd": passwd.to_string_lossy(), "gid": gid.as_raw(), "members": mem});
    Ok(find(name)?.map_or(json!({}), describe))
}

pub fn add(
    ctx: &dyn Exec,
    name: &AccountName,
    gid: Option<u32>,
    system: bool,
    non_unique: bool,
) -> Result<()> {
    let mut flags = gid.map(|gid| gid_flags(gid, non_unique)).unwrap_or_default();
    flags.extend(system.then(|| "--system".into()));
    run_account_tool(ctx, "groupadd", &flags, name)
}

pub fn set_gid(ctx: &dyn Exec, name: &AccountName, gid: u32, non_unique: bool) -> Result<()> {
    run_account_tool(ctx, "groupmod", &gid_flags(gid, non_unique), name)
}

pub fn set_members(ctx: &dyn Exec, name: &AccountName, members: &[AccountName]) -> Result<()> {
    run_account_tool(ctx, "gpasswd", &["--members", &join_with_commas(members)], name)
}

pub fn set_member(ctx: &dyn Exec, name: &AccountName, user: &str, is_member: bool) -> Result<()> {
    run_account_tool(ctx, "gpasswd", &[if is_member { "--add" } else { "--delete" }, user], name)
}

pub fn delete(ctx: &dyn Exec, name: &AccountName) -> Result<()> {
    run_account_tool(ctx, "groupdel", &[""; 0], name)
}

fn gid_flags(gid: u32, non_unique: bool) -> Vec<String> {
    [format!("--gid={gid}")].into_iter().chain(non_unique.then(|| "--non-unique".into())).collect()
}
