//! `user.*`

use anyhow::{Context, Result};
use brine_runtime::config::OneOrMany;
use brine_system::accounts::users::{self, CreateOptions, GECOS, UserAttributes};
use brine_system::accounts::{AccountName, Field, groups, names};
use brine_system::argument_types::Unsupported;
use nix::unistd::User;

use crate::exec::{BlockingContext, functions};

functions! {
    /// Adds a user.
    "user.add"(
        ctx,
        name: AccountName,
        uid: Option<u32>,
        gid: Option<AccountName>,
        groups: Option<OneOrMany<String>>,
        home: Option<Field>,
        shell: Option<Field>,
        unique: Option<bool>,
        #[serde(default)] system: bool,
        fullname: Option<Field>,
        roomnumber: Option<Field>,
        workphone: Option<Field>,
        homephone: Option<Field>,
        other: Option<Field>,
        createhome: Option<bool>,
        #[serde(default, rename = "loginclass")] _loginclass: Unsupported,
        #[serde(default)] nologinit: bool,
        #[serde(default, rename = "root")] _root: Unsupported,
        usergroup: Option<bool>,
        #[serde(default, rename = "local")] _local: Unsupported,
    ) {
        let gecos = [fullname, roomnumber, workphone, homephone, other];
        let (groups, non_unique) = (groups.map(|OneOrMany(all)| all), unique == Some(false));
        let attributes = UserAttributes { uid, non_unique, gid, groups, home, shell, gecos };
        let options = CreateOptions { system, createhome: createhome != Some(false), usergroup, nologinit };
        users::add(ctx, &name, &attributes, &options).map(|()| true)
    }

    /// Removes a user, and with `remove=True` its home.
    "user.delete"(
        ctx,
        name: AccountName,
        #[serde(default)] remove: bool,
        #[serde(default)] force: bool,
        #[serde(default, rename = "root")] _root: Unsupported,
        #[serde(default, rename = "local")] _local: Unsupported,
    ) {
        users::delete(ctx, &name, remove, force).map(|()| true)
    }

    /// Sets a user's groups, or with `append=True` adds to them.
    "user.chgroups"(ctx, name: AccountName, groups: OneOrMany<String>, #[serde(default)] append: bool) {
        let user = existing(&name)?;
        let OneOrMany(mut groups) = groups;
        if append {
            groups.extend(users::memberships(&user)?.into_keys());
        }
        let attributes = UserAttributes { groups: Some(groups), ..UserAttributes::default() };
        users::modify(ctx, &user, &attributes, false).map(|()| true)
    }

    /// Sets a user's uid.
    "user.chuid"(ctx, name: AccountName, uid: u32) {
        modify(ctx, &name, UserAttributes { uid: Some(uid), ..UserAttributes::default() }, false)
    }

    /// Sets a user's primary group.
    "user.chgid"(ctx, name: AccountName, gid: AccountName) {
        modify(ctx, &name, UserAttributes { gid: Some(gid), ..UserAttributes::default() }, false)
    }

    /// Sets a user's shell.
    "user.chshell"(ctx, name: AccountName, shell: Field) {
        modify(ctx, &name, UserAttributes { shell: Some(shell), ..UserAttributes::default() }, false)
    }

    /// Sets a user's home, and with `persist=True` moves its files there.
    "user.chhome"(ctx, name: AccountName, home: Field, #[serde(default)] persist: bool) {
        modify(ctx, &name, UserAttributes { home: Some(home), ..UserAttributes::default() }, persist)
    }

    /// Sets the full name in a user's comment field.
    "user.chfullname"(ctx, name: AccountName, fullname: Field) {
        set_gecos(ctx, &name, "fullname", fullname)
    }

    /// Sets the room number in a user's comment field.
    "user.chroomnumber"(ctx, name: AccountName, roomnumber: Field) {
        set_gecos(ctx, &name, "roomnumber", roomnumber)
    }

    /// Sets the work phone in a user's comment field.
    "user.chworkphone"(ctx, name: AccountName, workphone: Field) {
        set_gecos(ctx, &name, "workphone", workphone)
    }

    /// Sets the home phone in a user's comment field.
    "user.chhomephone"(ctx, name: AccountName, homephone: Field) {
        set_gecos(ctx, &name, "homephone", homephone)
    }

    /// Sets the last part in a user's comment field.
    "user.chother"(ctx, name: AccountName, other: Field) {
        set_gecos(ctx, &name, "other", other)
    }

    /// Renames a user. Its home and its group keep their names.
    "user.rename"(ctx, name: AccountName, new_name: AccountName) {
        users::rename(ctx, &name, &new_name).map(|()| true)
    }

    /// Returns the name of a user's primary group.
    "user.primary_group"(_, name: AccountName) {
        let gid = existing(&name)?.gid;
        Ok(groups::name_of(gid)?.unwrap_or_else(|| gid.to_string()))
    }

    /// Describes a user. The result is empty if there is no such user.
    "user.info"(_, name: String) {
        users::info(&name)
    }

    /// Lists the groups of a user.
    "user.list_groups"(_, name: String) {
        users::find(&name)?.map_or(Ok(Default::default()), |user| users::groups_of(&user))
    }

    /// Lists the names of all users.
    "user.list_users"(ctx) {
        names(ctx, "passwd")
    }

    /// Describes all users. Nothing is cached, so `refresh` makes no difference.
    "user.getent"(ctx, #[serde(rename = "refresh")] _refresh: Option<bool>) {
        names(ctx, "passwd")?.iter().map(|name| users::info(name)).collect::<Result<Vec<_>, _>>()
    }
}

fn existing(name: &AccountName) -> Result<User> {
    users::find(name)?.with_context(|| format!("there is no user {name}"))
}

fn modify(
    ctx: &BlockingContext,
    name: &AccountName,
    attributes: UserAttributes,
    move_home: bool,
) -> Result<bool> {
    attributes.check()?;
    users::modify(ctx, &existing(name)?, &attributes, move_home).map(|()| true)
}

fn set_gecos(ctx: &BlockingContext, name: &AccountName, part: &str, text: Field) -> Result<bool> {
    let gecos = GECOS.map(|it| (it == part).then(|| text.clone()));
    modify(ctx, name, UserAttributes { gecos, ..UserAttributes::default() }, false)
}
