//! The `user.present` state.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{DirBuilderExt, lchown};
use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use brine_runtime::config::Secret;
use brine_runtime::python;
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::accounts::users::{self, CreateOptions, GECOS, UserAttributes};
use brine_system::accounts::{AccountName, Field, check_field, groups, passwords};
use brine_system::argument_types::Unsupported;
use brine_wire::value::{Map, Value, json};
use nix::unistd::{Gid, User};
use serde::Deserialize;

use crate::exec::BlockingContext;
use crate::states::table::Context;

const REDACTED: &str = "XXX-REDACTED-XXX";
const NO_HOME: &str = "homeDoesNotExist";

type AttributeMap = Map;

#[derive(Deserialize)]
pub(super) struct Present {
    name: AccountName,
    uid: Option<u32>,
    gid: Option<AccountName>,
    usergroup: Option<bool>,
    groups: Option<Vec<AccountName>>,
    #[serde(default)]
    optional_groups: Vec<AccountName>,
    remove_groups: Option<bool>,
    home: Option<Field>,
    createhome: Option<bool>,
    #[serde(default)]
    persist_home: bool,
    shell: Option<Field>,
    unique: Option<bool>,
    #[serde(default)]
    system: bool,
    #[serde(default)]
    nologinit: bool,
    #[serde(default)]
    allow_uid_change: bool,
    #[serde(default)]
    allow_gid_change: bool,
    fullname: Option<Field>,
    roomnumber: Option<Field>,
    workphone: Option<Field>,
    homephone: Option<Field>,
    other: Option<Field>,
    password: Option<Secret>,
    #[serde(default)]
    hash_password: bool,
    enforce_password: Option<bool>,
    #[serde(default)]
    empty_password: bool,
    password_lock: Option<bool>,
    date: Option<i64>,
    mindays: Option<i64>,
    maxdays: Option<i64>,
    inactdays: Option<i64>,
    warndays: Option<i64>,
    expire: Option<i64>,
    #[serde(default, rename = "local")]
    _local: Unsupported,
}

/// The changes that an account still needs.
struct PendingChanges {
    attributes: UserAttributes,
    hash: Option<Secret>,
    /// All pending changes, keyed as in `user.info` and the shadow entry.
    summary: AttributeMap,
}

impl State<BlockingContext> for Present {
    const NAME: &str = "user.present";
    const HELP: &str = "Adds a user, or sets the given attributes.";
    /// Salt uses these only on BSD or Windows.
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredOnly(&[
        "loginclass",
        "win_description",
        "win_homedrive",
        "win_logonscript",
        "win_profile",
    ]);

    fn check(&self) -> Result<()> {
        if let Some(hash) = self.password.as_ref().filter(|_| !self.hash_password) {
            check_field(hash.expose()).context("argument `password`")?;
        }
        self.attributes().check()
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (name, ctx) = (&self.name, context.host);
        let (_, missing) = split_by_existence(self.groups.as_deref().unwrap_or_default())?;
        let missing = missing.join(", ");
        ensure!(missing.is_empty() || context.test, "these groups are not present: {missing}");
        let Some(user) = users::find(name)? else {
            return match context.test {
                true => {
                    Ok(Outcome::would_change(format!("User {name} set to be added"), Map::new()))
                }
                false => self.create(ctx),
            };
        };
        let plan = self.plan(ctx, &user, false)?;
        for (id, allowed) in [("uid", self.allow_uid_change), ("gid", self.allow_gid_change)] {
            ensure!(
                allowed || !plan.summary.contains_key(id),
                "the {id} of {name} would change, and files would keep the old one; \
                 `allow_{id}_change: True` permits that"
            );
        }
        if plan.summary.is_empty() {
            return Ok(Outcome::unchanged(format!("User {name} is present and up to date")));
        } else if context.test {
            let comment = format!("User {name} would change:{}", lines(&plan.summary));
            return Ok(Outcome::would_change(comment, Map::new()));
        }
        let (before, memberships) = (self.describe(ctx)?, users::memberships(&user)?);
        let result = self.apply_changes(ctx, &user, &plan);
        let mut changes = self.describe(ctx)?;
        // `groups` always includes the first name of the primary gid, even if that group does not
        // list the user.
        let regrouped = users::memberships(&user)? != memberships;
        changes
            .retain(|key, value| before.get(key) != Some(value) || (regrouped && key == "groups"));
        if let Some(home) = plan.summary.get(NO_HOME).filter(|_| result.is_ok()) {
            changes.insert("home", home.clone());
        }
        Ok(report(result, format!("Updated user {name}"), changes))
    }
}

impl Present {
    fn attributes(&self) -> UserAttributes {
        let gecos =
            [&self.fullname, &self.roomnumber, &self.workphone, &self.homephone, &self.other];
        UserAttributes {
            uid: self.uid,
            non_unique: self.unique == Some(false),
            gid: self.gid.clone(),
            groups: None,
            home: self.home.clone().filter(|home| !home.is_empty()),
            shell: self.shell.clone().filter(|shell| !shell.is_empty()),
            gecos: gecos.map(Clone::clone),
        }
    }

    fn wanted_groups(&self) -> Result<BTreeSet<String>> {
        let (optional, _) = split_by_existence(&self.optional_groups)?;
        Ok(self.groups.iter().flatten().map(AccountName::to_string).chain(optional).collect())
    }

    fn ages(&self) -> AttributeMap {
        let ages = [
            ("lstchg", self.date),
            ("min", self.mindays),
            ("max", self.maxdays),
            ("warn", self.warndays),
            ("inact", self.inactdays),
            ("expire", self.expire.filter(|day| *day != 0)),
        ];
        ages.into_iter().filter_map(|(age, days)| Some((age, days?.into()))).collect()
    }

    fn needs_shadow(&self) -> bool {
        (self.password.is_some() || self.empty_password || self.password_lock.is_some())
            || !self.ages().is_empty()
    }

    fn user(&self) -> Result<User> {
        users::find(&self.name)?.context("the name service does not show the user")
    }

    /// The account's current attributes. They can include the password hash.
    fn describe(&self, ctx: &BlockingContext) -> Result<AttributeMap> {
        let mut all = users::info(&self.name)?;
        if self.needs_shadow() {
            let shadow = passwords::read(ctx, &self.name)?;
            all.insert("passwd", shadow.hash.expose().into());
            all.extend(shadow.ages);
        }
        Ok(all)
    }

    fn create(&self, ctx: &BlockingContext) -> Result<Outcome> {
        let groups = Some(Vec::from_iter(self.wanted_groups()?)).filter(|all| !all.is_empty());
        let Self { system, usergroup, nologinit, .. } = *self;
        let options = CreateOptions {
            system,
            usergroup,
            nologinit,
            createhome: self.createhome != Some(false),
        };
        users::add(ctx, &self.name, &UserAttributes { groups, ..self.attributes() }, &options)?;
        let user = self.user()?;
        let mut changes = users::info(&self.name)?;
        let result = self.plan(ctx, &user, true).and_then(|plan| {
            self.apply_changes(ctx, &user, &plan)?;
            changes.extend(plan.hash.map(|_| ("password", REDACTED.into())));
            changes.extend(self.ages());
            Ok(())
        });
        Ok(report(result, format!("New user {} created", self.name), changes))
    }

    fn plan(&self, ctx: &BlockingContext, user: &User, is_new: bool) -> Result<PendingChanges> {
        let (current, mut summary) = (self.describe(ctx)?, AttributeMap::new());
        let mut differs = |key: &str, wanted: Value| {
            current.get(key) != Some(&wanted) && summary.insert(key, wanted).is_none()
        };
        let mut attributes = self.attributes();
        if self.usergroup == Some(true) && self.gid.is_none() && groups::find(&self.name)?.is_some()
        {
            attributes.gid = Some(self.name.clone());
        }
        let gid = attributes.gid.as_ref().map(gid_of).transpose()?;
        let primary = gid.unwrap_or(Some(user.gid));
        let primary_name = match attributes.gid.as_ref().filter(|it| it.parse::<u32>().is_err()) {
            Some(name) => Some(name.to_string()),
            None => primary.map(groups::name_of).transpose()?.flatten(),
        };
        attributes.uid.take_if(|uid| !differs("uid", json!(uid)));
        // A group that does not exist yet is shown by its name.
        attributes.gid.take_if(|name| {
            !differs("gid", primary.map_or(json!(**name), |gid| json!(gid.as_raw())))
        });
        let fields = [("home", &mut attributes.home), ("shell", &mut attributes.shell)];
        for (key, field) in fields.into_iter().chain(GECOS.into_iter().zip(&mut attributes.gecos)) {
            field.take_if(|text| !differs(key, json!(**text)));
        }
        for (age, days) in self.ages() {
            differs(&age, days);
        }
        attributes.groups = self.supplementary_groups(user, primary_name.as_deref())?;
        summary.extend(attributes.groups.as_ref().map(|all| ("groups", json!(all))));
        let home = attributes.home.as_deref().map_or(&*user.dir, Path::new);
        if self.createhome != Some(false) && !home.exists() {
            summary.insert(NO_HOME, home.to_string_lossy().into());
        }
        let old = current.get("passwd").and_then(Value::as_str).unwrap_or_default();
        let hash = Some(self.hash(ctx, old, is_new)?).filter(|new| new.expose() != old);
        summary.extend(hash.as_ref().map(|_| ("passwd", REDACTED.into())));
        Ok(PendingChanges { attributes, hash, summary })
    }

    /// The supplementary groups to set, or `None` if they are already right. `primary` is the
    /// primary group after the change, and is ignored.
    fn supplementary_groups(
        &self,
        user: &User,
        primary: Option<&str>,
    ) -> Result<Option<Vec<String>>> {
        let (current, mut wanted) = (users::memberships(user)?, self.wanted_groups()?);
        let is_named = self.groups.is_some() || !wanted.is_empty();
        if !is_named || self.remove_groups == Some(false) {
            wanted.extend(current.keys().cloned());
        }
        let is_other = |name: &&String| Some(name.as_str()) != primary;
        let mut differs = current.keys().filter(is_other).any(|name| !wanted.contains(name));
        for name in wanted.iter().filter(is_other).filter(|name| !current.contains_key(*name)) {
            differs |= groups::find(name)?.is_none_or(|group| !group.mem.contains(&user.name));
        }
        Ok(differs.then(|| wanted.into_iter().collect()))
    }

    /// The password hash that should replace `old`.
    fn hash(&self, ctx: &BlockingContext, old: &str, is_new: bool) -> Result<Secret> {
        let may_set = is_new || self.enforce_password != Some(false) || old == "!";
        let hash = match self.password.as_ref().filter(|it| may_set && !it.expose().is_empty()) {
            _ if self.empty_password => String::new().into(),
            Some(plaintext) if self.hash_password => passwords::hash(ctx, plaintext, old)?,
            Some(hash) => hash.clone(),
            None => old.to_owned().into(),
        };
        // Unlocking a lone `!` would allow login without a password.
        Ok(match (self.password_lock, hash.expose().strip_prefix('!')) {
            (Some(true), None) => format!("!{}", hash.expose()).into(),
            (Some(false), Some(rest)) if !rest.trim_matches('!').is_empty() => {
                rest.trim_start_matches('!').to_owned().into()
            }
            _ => hash,
        })
    }

    fn apply_changes(
        &self,
        ctx: &BlockingContext,
        user: &User,
        plan: &PendingChanges,
    ) -> Result<()> {
        let name = &self.name;
        users::modify(ctx, user, &plan.attributes, self.persist_home && user.dir.is_dir())?;
        let user = self.user()?;
        if plan.summary.contains_key(NO_HOME) && !user.dir.exists() {
            make_home(&user).with_context(|| format!("cannot make {}", user.dir.display()))?;
        }
        if let Some(new) = &plan.hash {
            let old = passwords::read(ctx, name)?.hash;
            match (old.expose(), new.expose()) {
                (old, new) if new.strip_prefix('!') == Some(old) => {
                    passwords::set_lock(ctx, name, true)
                }
                (old, new) if old.strip_prefix('!') == Some(new) && !new.is_empty() => {
                    passwords::set_lock(ctx, name, false)
                }
                _ => passwords::set_hash(ctx, name, new),
            }?;
        }
        // Setting a password resets the date of its last change, so set all the ages again.
        let ages = if plan.hash.is_some() { &self.ages() } else { &plan.summary };
        passwords::set_ages(ctx, name, ages)?;
        let remaining = self.plan(ctx, &user, false)?.summary;
        ensure!(remaining.is_empty(), "these could not be changed:{}", lines(&remaining));
        Ok(())
    }
}

/// Splits group names into those that exist and those that do not.
fn split_by_existence(names: &[AccountName]) -> Result<(Vec<String>, Vec<String>)> {
    let (mut present, mut missing) = (Vec::new(), Vec::new());
    for name in names {
        if groups::find(name)?.is_some() { &mut present } else { &mut missing }
            .push(name.to_string());
    }
    Ok((present, missing))
}

fn gid_of(group: &AccountName) -> Result<Option<Gid>> {
    match group.parse() {
        Ok(number) => Ok(Some(Gid::from_raw(number))),
        Err(_) => Ok(groups::find(group)?.map(|group| group.gid)),
    }
}

fn make_home(user: &User) -> Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o755).create(&user.dir)?;
    Ok(lchown(&user.dir, Some(user.uid.as_raw()), Some(user.gid.as_raw()))?)
}

fn lines(attributes: &AttributeMap) -> String {
    attributes.iter().map(|(key, value)| format!("\n{key}: {}", python::text(value))).collect()
}

fn report(result: Result<()>, success: String, mut changes: AttributeMap) -> Outcome {
    if let Some(hash) = changes.get_mut("passwd").filter(|hash| *hash != "x") {
        *hash = REDACTED.into();
    }
    Outcome::from_result(result, success, changes)
}
