//! Users in an LDAP directory. A password is right if the user can bind with it.

mod settings;
mod template;

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use brine_runtime::config::Secret;
use brine_runtime::panics::catch_silently;
use ldap3::{Ldap, LdapConnAsync, LdapConnSettings, Scope, SearchEntry, ldap_escape};
use tokio::time::timeout;

pub(crate) use self::settings::{SETTINGS, declare};
use self::template::{Naming, Template, first_value};
use crate::outcome::{Identity, Refusal};

const NO_SUCH_OBJECT: u32 = 32;
/// The results of a bind that are about the server and not the user: it wants a stronger protection,
/// or is busy or unavailable.
const SERVER_FAULTS: [u32; 4] = [8, 13, 51, 52];

pub(crate) struct Directory {
    urls: Vec<String>,
    connection: LdapConnSettings,
    timeout: Duration,
    base: String,
    lookup: Lookup,
    groups: Groups,
    account_attribute: String,
    group_attribute: String,
    group_class: String,
    person_class: String,
}

/// How a name becomes what the user binds as.
enum Lookup {
    Direct(Template),
    /// Without an account's DN and password, the search is anonymous.
    Search {
        account: Option<(String, Secret)>,
        filter: Template,
        scope: Scope,
    },
}

enum Groups {
    ByMember { base: String },
    ActiveDirectory,
    FreeIpa { base: String, filter: Template },
}

struct User {
    name: String,
    /// `None` if the user may not read their own entry.
    dn: Option<String>,
}

impl Directory {
    /// Blocks. The client library panics on some malformed replies, so it gets a runtime of its
    /// own, on a thread where a panic does not end the master.
    pub(crate) fn check(&self, name: &str, password: &str) -> Result<Identity, Refusal> {
        let mut faults = Vec::new();
        for url in &self.urls {
            let ask = || -> Result<Identity, Refusal> {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
                let runtime = runtime.context("cannot start a runtime")?;
                let outcome = runtime
                    .block_on(async { timeout(self.timeout, self.ask(url, name, password)).await });
                runtime.shutdown_background();
                outcome.ok().context("no answer within auth.ldap.timeout")?
            };
            match catch_silently(ask).unwrap_or_else(|_| Err(anyhow!("malformed reply").into())) {
                Err(Refusal::Unavailable(why)) => faults.push(format!("{url}: {why}")),
                outcome => return outcome,
            }
        }
        Err(Refusal::Unavailable(faults.join("; ")))
    }

    async fn ask(&self, url: &str, name: &str, password: &str) -> Result<Identity, Refusal> {
        let connected = LdapConnAsync::with_settings(self.connection.clone(), url).await;
        let (connection, mut ldap) = connected.map_err(|why| anyhow!("cannot connect: {why}"))?;
        tokio::spawn(connection.drive());
        let user = match &self.lookup {
            Lookup::Direct(template) => {
                bind_user(&mut ldap, &template.bind_name(name), password).await?;
                self.read_own_entry(&mut ldap, template, name).await?
            }
            Lookup::Search { account, filter, scope } => {
                bind_account(&mut ldap, account.as_ref()).await?;
                let (namings, filter) = (filter.namings(&['(', ')']), filter.filter(name));
                let found = find_user(&mut ldap, &self.base, *scope, &filter, &namings).await?;
                let entry = found.ok_or_else(|| Refusal::denied("unknown user"))?;
                let name = spelling(&entry, &namings, name)?;
                bind_user(&mut ldap, &entry.dn, password).await?;
                bind_account(&mut ldap, account.as_ref()).await?;
                User { name, dn: Some(entry.dn) }
            }
        };
        let groups = self.groups_of(&mut ldap, &user).await.context("cannot search for groups")?;
        let _ = ldap.unbind().await;
        Ok(Identity { user: user.name, groups, expires: None })
    }

    /// Finds who has bound with a name made from `template`.
    async fn read_own_entry(
        &self,
        ldap: &mut Ldap,
        template: &Template,
        name: &str,
    ) -> Result<User, Refusal> {
        let bound = template.bind_name(name);
        let (mut found, mut namings) = (None, template.namings(&[',', '+']));
        if template.is_dn() {
            found = find_user(ldap, &bound, Scope::Base, "(objectClass=*)", &namings).await?;
        } else if matches!(self.groups, Groups::ActiveDirectory) {
            namings.push(Naming::whole(&self.account_attribute));
            // Active Directory tries them in this order, and they may be two users' names.
            for (attribute, value) in
                [("userPrincipalName", &*bound), (&*self.account_attribute, name)]
            {
                let filter = both(attribute, value, &self.person_class);
                found = find_user(ldap, &self.base, Scope::Subtree, &filter, &namings).await?;
                if found.is_some() {
                    break;
                }
            }
        }
        // Without the directory's own spelling, only ASCII has a single lower-case form.
        let name = match found.as_ref().map(|entry| spelling(entry, &namings, name)) {
            Some(Ok(spelled)) => spelled,
            _ if name.is_ascii() => name.to_ascii_lowercase(),
            _ => return Err(Refusal::denied(OTHER_SPELLING)),
        };
        Ok(User { name, dn: found.map(|entry| entry.dn) })
    }

    async fn groups_of(&self, ldap: &mut Ldap, user: &User) -> Result<Vec<String>> {
        let (members, member_of) = (&*self.account_attribute, &*self.group_attribute);
        let common_name = |entry: &SearchEntry| values(entry, "cn").next().map(String::from);
        let mut groups = Vec::new();
        match (&self.groups, &user.dn) {
            (Groups::ByMember { base }, _) if base.is_empty() => {}
            (Groups::ByMember { base }, dn) => {
                let by_dn =
                    ["member", "uniqueMember"].iter().any(|it| it.eq_ignore_ascii_case(members));
                let member = dn.as_ref().filter(|_| by_dn).unwrap_or(&user.name);
                let filter = both(members, member, &self.group_class);
                for entry in search(ldap, base, Scope::Subtree, &filter, &["cn", member_of]).await?
                {
                    // With the class of users as groupclass, the search finds the user.
                    if dn.as_ref() == Some(&entry.dn) {
                        groups.extend(values(&entry, member_of).map(first_value));
                    } else {
                        groups.extend(common_name(&entry));
                    }
                }
            }
            (Groups::ActiveDirectory, None) => {}
            (Groups::ActiveDirectory, Some(dn)) => {
                let filter = both("member", dn, &self.group_class);
                let found = search(ldap, &self.base, Scope::Subtree, &filter, &["cn"]).await?;
                groups.extend(found.iter().filter_map(common_name));
            }
            (Groups::FreeIpa { base, filter }, _) => {
                let (filter, lists) = (filter.filter(&user.name), [members, member_of]);
                for entry in search(ldap, base, Scope::Subtree, &filter, &lists).await? {
                    let mut listed = values(&entry, members).chain(values(&entry, member_of));
                    if listed.any(|member| first_value(member) == user.name) {
                        groups.push(first_value(&entry.dn));
                    }
                }
            }
        }
        groups.sort();
        groups.dedup();
        Ok(groups)
    }
}

const OTHER_SPELLING: &str = "the directory spells the name in another way, or hides it";

fn spelling(entry: &SearchEntry, namings: &[Naming], typed: &str) -> Result<String, Refusal> {
    let spelled = namings.iter().find_map(|naming| {
        values(entry, &naming.attribute).find_map(|value| naming.spelling(value, typed))
    });
    spelled.map(String::from).ok_or_else(|| Refusal::denied(OTHER_SPELLING))
}

fn values<'a>(entry: &'a SearchEntry, attribute: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    let found = entry.attrs.iter().find(|(name, _)| name.eq_ignore_ascii_case(attribute));
    found.into_iter().flat_map(|(_, values)| values).map(String::as_str)
}

/// The filter for entries of a class whose attribute has a value.
fn both(attribute: &str, value: &str, class: &str) -> String {
    format!("(&({attribute}={})(objectClass={}))", ldap_escape(value), ldap_escape(class))
}

async fn bind_user(ldap: &mut Ldap, name: &str, password: &str) -> Result<(), Refusal> {
    let result = ldap.simple_bind(name, password).await.context("cannot bind")?;
    match result.rc {
        0 => Ok(()),
        code if SERVER_FAULTS.contains(&code) => Err(anyhow!("cannot bind: {result}").into()),
        code => {
            Err(Refusal::Denied(format!("the directory refused the bind, with the code {code}")))
        }
    }
}

async fn bind_account(ldap: &mut Ldap, account: Option<&(String, Secret)>) -> Result<()> {
    let (dn, password) =
        account.map_or(("", ""), |(dn, password)| (dn.as_str(), password.expose()));
    let bound = ldap.simple_bind(dn, password).await.and_then(|result| result.success());
    bound.map(drop).map_err(|why| anyhow!("cannot bind as auth.ldap.binddn: {why}"))
}

async fn find_user(
    ldap: &mut Ldap,
    base: &str,
    scope: Scope,
    filter: &str,
    namings: &[Naming],
) -> Result<Option<SearchEntry>, Refusal> {
    let attributes = Vec::from_iter(namings.iter().map(|naming| naming.attribute.as_str()));
    let found = search(ldap, base, scope, filter, &attributes).await;
    let mut found = found.context("cannot search for the user")?;
    match found.len() {
        0 | 1 => Ok(found.pop()),
        _ => Err(Refusal::denied("several entries of the directory have this name")),
    }
}

/// Follows no referral. A partial answer is an error.
async fn search(
    ldap: &mut Ldap,
    base: &str,
    scope: Scope,
    filter: &str,
    attributes: &[&str],
) -> Result<Vec<SearchEntry>> {
    let result = ldap.search(base, scope, filter, attributes).await?;
    if result.1.rc == NO_SUCH_OBJECT {
        return Ok(Vec::new());
    }
    Ok(result.success()?.0.into_iter().map(SearchEntry::construct).collect())
}
