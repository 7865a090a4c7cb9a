//! `group.*`

use anyhow::Result;
use brine_system::accounts::{AccountName, groups, names};

use crate::exec::functions;

functions! {
    /// Adds a group.
    "group.add"(
        ctx,
        name: AccountName,
        gid: Option<u32>,
        #[serde(default)] system: bool,
        #[serde(default)] non_unique: bool,
    ) {
        groups::add(ctx, &name, gid, system, non_unique).map(|()| true)
    }

    /// Removes a group.
    "group.delete"(ctx, name: AccountName) {
        groups::delete(ctx, &name).map(|()| true)
    }

    /// Adds a user to a group.
    "group.adduser"(ctx, name: AccountName, username: AccountName) {
        groups::set_member(ctx, &name, &username, true).map(|()| true)
    }

    /// Removes a user from a group, if it is a member.
    "group.deluser"(ctx, name: AccountName, username: AccountName) {
        if groups::find(&name)?.is_none_or(|group| group.mem.contains(&username.to_string())) {
            groups::set_member(ctx, &name, &username, false)?;
        }
        Ok(true)
    }

    /// Describes a group. The result is empty if there is no such group.
    "group.info"(_, name: String) {
        groups::info(&name)
    }

    /// Describes all groups.
    "group.getent"(ctx) {
        names(ctx, "group")?.iter().map(|name| groups::info(name)).collect::<Result<Vec<_>, _>>()
    }
}
