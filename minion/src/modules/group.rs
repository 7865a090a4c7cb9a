//! `group.*`

use super::tasks::tasks;
use crate::system::accounts::{AccountName, groups, names};

tasks! {
    /// Adds a group.
    "group.add"(
        work,
        name: AccountName,
        gid: Option<u32>,
        #[serde(default)] system: bool,
        #[serde(default)] non_unique: bool,
    ) {
        groups::add(work, &name, gid, system, non_unique).map(|()| true)
    }

    /// Removes a group.
    "group.delete"(work, name: AccountName) {
        groups::delete(work, &name).map(|()| true)
    }

    /// Adds a user to a group.
    "group.adduser"(work, name: AccountName, username: AccountName) {
        groups::set_member(work, &name, &username, true).map(|()| true)
    }

    /// Removes a user from a group, if it is a member.
    "group.deluser"(work, name: AccountName, username: AccountName) {
        if groups::find(&name)?.is_none_or(|group| group.mem.contains(&username.to_string())) {
            groups::set_member(work, &name, &username, false)?;
        }
        Ok(true)
    }

    /// Describes a group. The result is empty if there is no such group.
    "group.info"(_, name: String) {
        groups::info(&name)
    }

    /// Describes all groups.
    "group.getent"(work) {
        names(work, "group")?.iter().map(|name| groups::info(name)).collect::<Result<Vec<_>, _>>()
    }
}
