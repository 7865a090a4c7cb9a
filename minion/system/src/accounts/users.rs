//! Reads and changes users.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CString;

use anyhow::{Context, Result, ensure};
use brine_wire::value::{Map, Value, json};
use nix::unistd::{Gid, User, getgrouplist};

use super::{AccountName, Field, groups, join_with_commas, run_account_tool};
use crate::Exec;

pub use brine_runtime::accounts::user as find;

/// The comma-separated parts of the comment field.
pub const GECOS: [&str; 5] = ["fullname", "roomnumber", "workphone", "homephone", "other"];

/// The groups that list the user as a member, which may not include the primary group.
///
/// The name service returns only gids, and groups may share one, so the names of local groups are
/// read from `/etc/group`.
pub fn memberships(user: &User) -> Result<BTreeMap<String, Gid>> {
    let mut all = groups::local_with_member(&user.name)?;
    let gids = getgrouplist(&CString::new(&*user.name)?, user.gid);
    for gid in gids.with_context(|| format!("cannot list the groups of {}", user.name))? {
        if gid != user.gid && !all.values().any(|known| *known == gid) {
            all.extend(groups::name_of(gid)?.map(|name| (name, gid)));
        }
    }
    Ok(all)
}

/// The names of all the user's groups, including the primary one.
pub fn groups_of(user: &User) -> Result<BTreeSet<String>> {
    Ok(memberships(user)?.into_keys().chain(groups::name_of(user.gid)?).collect())
}

/// The result of `user.info`: an empty map if the user does not exist.
pub fn info(name: &str) -> Result<Map> {
    let Some(user) = find(name)? else { return Ok(Map::new()) };
    let fields = [
        ("name", json!(user.name)),
        // Some name services give the hash here.
        ("passwd", json!("x")),
        ("uid", json!(user.uid.as_raw())),
        ("gid", json!(user.gid.as_raw())),
        ("groups", json!(groups_of(&user)?)),
        ("home", json!(user.dir.to_string_lossy())),
        ("shell", json!(user.shell.to_string_lossy())),
    ];
    let gecos = GECOS.into_iter().zip(gecos_of(&user).map(Value::from));
    Ok(fields.into_iter().chain(gecos).collect())
}

fn gecos_of(user: &User) -> [String; 5] {
    let whole = user.gecos.to_string_lossy();
    let mut parts = whole.splitn(GECOS.len(), ',');
    GECOS.map(|_| parts.next().unwrap_or_default().to_owned())
}

/// The attributes that both `useradd` and `usermod` set. `None` keeps the current or default value.
#[derive(Default)]
pub struct UserAttributes {
    pub uid: Option<u32>,
    pub non_unique: bool,
    /// A name or a number.
    pub gid: Option<AccountName>,
    pub groups: Option<Vec<String>>,
    pub home: Option<Field>,
    pub shell: Option<Field>,
    pub gecos: [Option<Field>; 5],
}

/// Options that apply only when a user is created.
pub struct CreateOptions {
    pub system: bool,
    pub createhome: bool,
    pub usergroup: Option<bool>,
    pub nologinit: bool,
}

impl UserAttributes {
    pub fn check(&self) -> Result<()> {
        for (key, part) in GECOS.iter().zip(&self.gecos).take(GECOS.len() - 1) {
            ensure!(
                !part.as_ref().is_some_and(|it| it.contains(',')),
                "`{key}` cannot hold a comma"
            );
        }
        ensure!(self.home.as_ref().is_none_or(|it| it.starts_with('/')), "`home` must be absolute");
        Ok(())
    }

    fn flags(&self, mut gecos: [String; 5]) -> Vec<String> {
        let mut flags = Vec::from_iter(self.uid.map(|uid| format!("--uid={uid}")));
        flags.extend((self.non_unique && self.uid.is_some()).then(|| "--non-unique".into()));
        flags.extend(self.gid.as_ref().map(|gid| format!("--gid={gid}")));
        flags.extend(self.groups.as_ref().map(|all| format!("--groups={}", join_with_commas(all))));
        flags.extend(self.home.iter().flat_map(|home| ["-d".into(), home.to_string()]));
        flags.extend(self.shell.as_ref().map(|shell| format!("--shell={shell}")));
        if self.gecos.iter().any(Option::is_some) {
            for (part, wanted) in gecos.iter_mut().zip(&self.gecos) {
                *part = wanted.as_ref().map_or(part.clone(), Field::to_string);
            }
            let used = gecos.iter().rposition(|part| !part.is_empty()).map_or(0, |last| last + 1);
            flags.push(format!("--comment={}", gecos[..used].join(",")));
        }
        flags
    }
}

pub fn add(
    ctx: &dyn Exec,
    name: &AccountName,
    attributes: &UserAttributes,
    options: &CreateOptions,
) -> Result<()> {
    attributes.check()?;
    let mut flags = attributes.flags(Default::default());
    // Join an existing group of the same name only on request: it could be `sudo`.
    let is_listed = attributes.groups.iter().flatten().any(|group| group == &**name);
    flags.extend(match options.usergroup {
        _ if attributes.gid.is_some() => None,
        Some(false) => Some("--no-user-group".into()),
        usergroup if (usergroup.is_some() || is_listed) && groups::find(name)?.is_some() => {
            Some(format!("--gid={name}"))
        }
        usergroup => usergroup.map(|_| "--user-group".into()),
    });
    flags.push(if options.createhome { "--create-home" } else { "--no-create-home" }.into());
    flags.extend(options.system.then(|| "--system".into()));
    flags.extend(options.nologinit.then(|| "--no-log-init".into()));
    run_account_tool(ctx, "useradd", &flags, name)
}

pub fn modify(
    ctx: &dyn Exec,
    user: &User,
    attributes: &UserAttributes,
    move_home: bool,
) -> Result<()> {
    let mut flags = attributes.flags(gecos_of(user));
    if flags.is_empty() {
        return Ok(());
    }
    flags.extend((move_home && attributes.home.is_some()).then(|| "--move-home".into()));
    run_account_tool(ctx, "usermod", &flags, &user.name.clone().try_into()?)
}

pub fn rename(ctx: &dyn Exec, name: &AccountName, new_name: &AccountName) -> Result<()> {
    run_account_tool(ctx, "usermod", &[format!("--login={new_name}")], name)
}

/// `remove` also deletes the home directory and mail. `force` deletes the user even while logged
/// in.
pub fn delete(ctx: &dyn Exec, name: &AccountName, remove: bool, force: bool) -> Result<()> {
    let flags = [remove.then_some("--remove"), force.then_some("--force")];
    run_account_tool(ctx, "userdel", &Vec::from_iter(flags.into_iter().flatten()), name)
}
