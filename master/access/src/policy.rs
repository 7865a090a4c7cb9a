//! The rules in the master's settings, and whose they are.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use brine_matchers::{Budget, Nodegroups};
use brine_runtime::config::Settings;
use brine_runtime::settings;
use brine_runtime::yaml::{MapEntry, Node, Position};
use brine_wire::value::Map;

use crate::patterns::{BarredPattern, UserPattern};
use crate::syntax::{self, Parsed, SyntaxError, entries, error, members, text};
use crate::{Perms, Principal, Rights, Who};

settings! {
    struct AccessSettings {
        /// For each source of users (file, pam, ldap or oidc), the rules of each user or `GROUP%`.
        external_auth: Map = Map::new(),
        /// The rules of other users and `GROUP%`s of the master's host. Root and the daemon's own
        /// user need none.
        publisher_acl: Map = Map::new(),
        /// `users` who may start no job, and `modules` (functions) that no job may call. It applies
        /// to root too.
        publisher_acl_blacklist: Map = Map::new(),
        /// Gives the rules of `*` in external_auth also to users who have rules under their name.
        permissive_acl: bool = false,
        /// Gives a command under sudo only the publisher_acl rules of the user who ran sudo.
        sudo_acl: bool = false,
    }
}

#[derive(Debug, Default)]
pub struct Policy {
    sources: Vec<(String, Vec<Grant>)>,
    local: Vec<Grant>,
    barred_users: Vec<BarredPattern>,
    barred_functions: Option<Arc<[BarredPattern]>>,
    is_permissive: bool,
    limits_sudo: bool,
}

#[derive(Debug)]
struct Grant {
    holder: Holder,
    perms: Perms,
}

#[derive(Debug)]
enum Holder {
    Everyone,
    Group(String),
    Users(UserPattern),
}

impl Policy {
    /// A malformed rule is an error that has its file and line.
    pub fn read(settings: &Settings, nodegroups: &Nodegroups) -> Result<Self> {
        let access: AccessSettings = settings.section()?;
        let mut policy = Self {
            is_permissive: access.permissive_acl,
            limits_sudo: access.sudo_acl,
            ..Self::default()
        };
        for (key, value) in [
            ("external_auth", &access.external_auth),
            ("publisher_acl", &access.publisher_acl),
            ("publisher_acl_blacklist", &access.publisher_acl_blacklist),
        ] {
            if let Some(node) = settings.node(key).filter(|_| !value.is_empty()) {
                policy.add(key, node, settings).map_err(|SyntaxError { at, problem }| {
                    anyhow!("{}: {key}: {problem}", settings.location(at))
                })?;
            }
        }
        let grants = policy.sources.iter().flat_map(|(_, grants)| grants).chain(&policy.local);
        for grant in grants {
            grant.perms.check(nodegroups)?;
        }
        Ok(policy)
    }

    /// The names of the sources in `external_auth`.
    pub fn sources(&self) -> impl Iterator<Item = &str> {
        self.sources.iter().map(|(name, _)| name.as_str())
    }

    /// Whether other users of the master's host have rules.
    pub fn has_local_users(&self) -> bool {
        !self.local.is_empty()
    }

    /// Whether a command under sudo has the rules of the user who ran sudo.
    pub fn limits_sudo(&self) -> bool {
        self.limits_sudo && self.has_local_users()
    }

    /// It does not know whether the principal's token is still valid.
    pub fn rights(&self, principal: &Principal) -> Rights {
        let who = &principal.who;
        let own = self.rules_of(who).into_iter();
        let layers = own.chain(principal.limits.iter().map(|perms| vec![perms.clone()]));
        let mut rights = layers.fold(Rights::full(), Rights::within);
        rights.barred_functions = self.barred_functions.clone();
        rights.is_barred_from_jobs =
            matches!(who, Who::Owner { .. } | Who::Local { .. } | Who::User { .. })
                && self.barred_users.iter().any(|it| it.matches(who.name()));
        rights
    }

    /// `None` for those who need no rules.
    pub fn rules_of(&self, who: &Who) -> Option<Vec<Perms>> {
        match who {
            Who::Owner { .. } | Who::Reactor { .. } | Who::Pillar | Who::Hook { .. } => None,
            Who::Local { name, groups } => Some(held(&self.local, name, groups, true)),
            Who::User { name, eauth, groups } => {
                let source = self.sources.iter().find(|(source, _)| source == eauth);
                let grants = source.map(|(_, grants)| grants.as_slice()).unwrap_or_default();
                Some(held(grants, name, groups, self.is_permissive))
            }
            Who::Stranger => Some(Vec::new()),
        }
    }

    fn add(&mut self, key: &str, node: &Node, settings: &Settings) -> Parsed<()> {
        for entry in entries(node, "a map")? {
            match (key, entry.name.as_str()) {
                ("external_auth", source) => {
                    let users = entries(&entry.value, "`USER: [RULE, ...]`")?.iter();
                    // A key with `^` is an option of the source.
                    let users = users.filter(|user| !user.name.starts_with('^'));
                    let path = format!("{key}.{source}");
                    let grants = users.map(|user| grant(user, &path, settings));
                    self.sources.push((source.into(), grants.collect::<Parsed<_>>()?));
                }
                ("publisher_acl", _) => self.local.push(grant(entry, key, settings)?),
                (_, "users") => self.barred_users = barred(&entry.value)?,
                (_, "modules") => self.barred_functions = Some(barred(&entry.value)?.into()),
                _ => return Err(error(&entry.key, "expected `users` or `modules`")),
            }
        }
        Ok(())
    }
}

/// As in Salt, the rules of `*` are for users who have none under their name, unless `adds_default`.
fn held(grants: &[Grant], name: &str, groups: &[String], adds_default: bool) -> Vec<Perms> {
    let names_user = |grant: &Grant| matches!(&grant.holder, Holder::Users(it) if it.matches(name));
    let is_held = |grant: &&Grant| match &grant.holder {
        Holder::Everyone => adds_default || !grants.iter().any(names_user),
        Holder::Group(group) => groups.contains(group),
        Holder::Users(pattern) => pattern.matches(name),
    };
    grants.iter().filter(is_held).map(|grant| grant.perms.clone()).collect()
}

fn grant(entry: &MapEntry, path: &str, settings: &Settings) -> Parsed<Grant> {
    let name = text(&entry.key)?;
    let holder = match name.strip_suffix('%') {
        Some(group) => Holder::Group(group.into()),
        None if name == "*" => Holder::Everyone,
        None => Holder::Users(UserPattern::new(name).map_err(|why| error(&entry.key, why))?),
    };
    let source = |at: Position| format!("{}: {path}.{name}", settings.location(at));
    Ok(Grant {
        holder,
        perms: Perms(syntax::rules(&entry.value, Budget::default(), &source)?.into()),
    })
}

fn barred(list: &Node) -> Parsed<Vec<BarredPattern>> {
    let pattern = |node: &Node| BarredPattern::new(text(node)?).map_err(|why| error(node, why));
    members(list).iter().map(pattern).collect()
}
