//! `group.*`

use anyhow::Result;
use brine_runtime::config::OneOrMany;
use brine_runtime::function::Return;
use brine_system::accounts::{AccountName, groups, names};
use brine_system::argument_types::Unsupported;

use crate::exec::functions;

functions! {
    /// Adds a group.
    "group.add"(
        ctx,
        name: AccountName,
        gid: Option<u32>,
        #[serde(default)] system: bool,
        #[serde(default, rename = "root")] _root: Unsupported,
        #[serde(default)] non_unique: bool,
        #[serde(default, rename = "local")] _local: Unsupported,
    ) {
        groups::add(ctx, &name, gid, system, non_unique).map(|()| true)
    }

    /// Removes a group.
    "group.delete"(
        ctx,
        name: AccountName,
        #[serde(default, rename = "root")] _root: Unsupported,
        #[serde(default, rename = "local")] _local: Unsupported,
    ) -> Return {
        let deleted = groups::delete(ctx, &name).inspect_err(|error| tracing::error!("{error:#}"));
        Ok(Return { value: deleted.is_ok().into(), retcode: deleted.is_err().into() })
    }

    /// Sets a group's gid.
    "group.chgid"(
        ctx,
        name: AccountName,
        gid: u32,
        #[serde(default, rename = "root")] _root: Unsupported,
        #[serde(default)] non_unique: bool,
    ) {
        groups::set_gid(ctx, &name, gid, non_unique).map(|()| true)
    }

    /// Replaces a group's members with a list of users, which may be separated by commas.
    "group.members"(ctx, name: AccountName, members_list: OneOrMany<String>) {
        let members = members_list.0.iter().flat_map(|it| it.split(',')).filter(|it| !it.is_empty());
        let members = members.map(|it| AccountName::try_from(it.trim().to_owned()));
        groups::set_members(ctx, &name, &members.collect::<Result<Vec<_>>>()?).map(|()| true)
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

    /// Describes all groups. Nothing is cached, so `refresh` makes no difference.
    "group.getent"(ctx, #[serde(rename = "refresh")] _refresh: Option<bool>) {
        names(ctx, "group")?.iter().map(|name| groups::info(name)).collect::<Result<Vec<_>, _>>()
    }
}
