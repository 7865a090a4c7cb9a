//! `user.*`

use anyhow::{Context, Result};
use brine_runtime::config::OneOrMany;
use brine_system::accounts::users::{self, CreateOptions, UserAttributes};
use brine_system::accounts::{AccountName, Field, names};

use crate::exec::functions;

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
        #[serde(default)] nologinit: bool,
        usergroup: Option<bool>,
    ) {
        let gecos = [fullname, roomnumber, workphone, homephone, other];
        let (groups, non_unique) = (groups.map(|OneOrMany(all)| all), unique == Some(false));
        let attributes = UserAttributes { uid, non_unique, gid, groups, home, shell, gecos };
        let options = CreateOptions { system, createhome: createhome != Some(false), usergroup, nologinit };
        users::add(ctx, &name, &attributes, &options).map(|()| true)
    }

    /// Removes a user, and with `remove=True` its home.
    "user.delete"(ctx, name: AccountName, #[serde(default)] remove: bool, #[serde(default)] force: bool) {
        users::delete(ctx, &name, remove, force).map(|()| true)
    }

    /// Sets a user's groups, or with `append=True` adds to them.
    "user.chgroups"(ctx, name: AccountName, groups: OneOrMany<String>, #[serde(default)] append: bool) {
        let user = users::find(&name)?.with_context(|| format!("there is no user {name}"))?;
        let OneOrMany(mut groups) = groups;
        if append {
            groups.extend(users::memberships(&user)?.into_keys());
        }
        let attributes = UserAttributes { groups: Some(groups), ..UserAttributes::default() };
        users::modify(ctx, &user, &attributes, false).map(|()| true)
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

    /// Describes all users.
    "user.getent"(ctx) {
        names(ctx, "passwd")?.iter().map(|name| users::info(name)).collect::<Result<Vec<_>, _>>()
    }
}
