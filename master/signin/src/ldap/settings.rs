//! Salt's settings `auth.ldap.*`.

use std::path::PathBuf;

use anyhow::Result;
use brine_http::{Trust, client_config};
use brine_runtime::config::{Seconds, Secret, Settings};
use brine_runtime::url::Url;
use ldap3::{LdapConnSettings, Scope};

use super::template::Template;
use super::{Directory, Groups, Lookup};
use crate::loopback::is_loopback;
use crate::section::section;

section! {
    "auth.ldap.", struct LdapSettings {
        /// The URLs of the directory for `eauth: ldap`, separated by spaces and tried in order.
        /// They replace server, port and tls.
        uri: String = String::new(),
        /// The directory's host.
        server: String = String::from("localhost"),
        /// The directory's port. The default is 389, or 636 with tls.
        port: Option<u16> = None,
        /// Connect with TLS.
        tls: bool = false,
        /// Connect without TLS, and start it before binding.
        starttls: bool = false,
        /// A PEM file of the authorities that may sign the directory's certificate, instead of
        /// the host's.
        ca_file: Option<PathBuf> = None,
        /// Accept any certificate.
        no_verify: bool = false,
        /// Seconds after which one server is given up.
        timeout: Seconds = Seconds::new(10),
        /// With bindpw, the account that searches for users. Without it, the name with which a user
        /// binds, containing `{{ username }}`.
        binddn: String = String::new(),
        /// The password of the account that searches.
        bindpw: Option<Secret> = None,
        /// Search for users without an account, if there is no binddn.
        anonymous: bool = false,
        /// It must be false. In Salt it can admit users without checking their passwords.
        auth_by_group_membership_only: bool = false,
        /// The entry under which users and groups are.
        basedn: String = String::new(),
        /// The search for a user, such as `(uid={{ username }})`.
        filter: String = String::new(),
        /// How deep to search for users: 0 for basedn itself, 1 for its children, 2 for all.
        scope: u32 = 2,
        /// The `ou` under basedn that has the groups, or '' for all of basedn.
        groupou: String = String::from("Groups"),
        /// The class of groups. The default is posixGroup, or group in Active Directory.
        groupclass: Option<String> = None,
        /// The attribute of a group that has its members, by default memberUid. In Active
        /// Directory, the attribute of a user that has the name, by default sAMAccountName.
        accountattributename: Option<String> = None,
        /// The attribute of a user that has the DNs of their groups.
        groupattribute: String = String::from("memberOf"),
        /// Find groups as Active Directory stores them.
        activedirectory: bool = false,
        /// The class of users in Active Directory.
        persontype: String = String::from("person"),
        /// Find groups with group_basedn and group_filter, as for FreeIPA.
        freeipa: bool = false,
        /// With freeipa, the entry under which groups are.
        group_basedn: String = String::new(),
        /// With freeipa, the search for a user's groups.
        group_filter: String = String::new(),
    }
}

pub(crate) fn declare(settings: &Settings) -> Result<()> {
    settings.section::<LdapSettings>().map(drop)
}

fn invalid(settings: &Settings, key: &str, why: impl std::fmt::Display) -> anyhow::Error {
    settings.invalid(&format!("auth.ldap.{key}"), why)
}

impl Directory {
    pub(crate) fn read(settings: &Settings) -> Result<Self> {
        let ldap: LdapSettings = settings.section()?;
        if ldap.auth_by_group_membership_only {
            let why = "Brine always checks the password; remove the setting";
            return Err(invalid(settings, "auth_by_group_membership_only", why));
        }
        let (urls, lookup) = (ldap.urls(settings)?, ldap.lookup(settings)?);
        let is_active_directory = ldap.activedirectory;
        let or = |chosen: &Option<String>, usual: &str, active_directory: &str| {
            let default = if is_active_directory { active_directory } else { usual };
            chosen.as_deref().unwrap_or(default).to_owned()
        };
        Ok(Self {
            connection: ldap.connection(settings, &urls)?,
            urls,
            timeout: ldap.timeout.0,
            lookup,
            groups: ldap.groups(settings)?,
            group_class: or(&ldap.groupclass, "posixGroup", "group"),
            account_attribute: or(&ldap.accountattributename, "memberUid", "sAMAccountName"),
            group_attribute: ldap.groupattribute,
            person_class: ldap.persontype,
            base: ldap.basedn,
        })
    }
}

impl LdapSettings {
    fn urls(&self, settings: &Settings) -> Result<Vec<String>> {
        if self.tls && self.starttls {
            return Err(invalid(settings, "starttls", "set either it or auth.ldap.tls"));
        }
        let (scheme, port) = if self.tls { ("ldaps", 636) } else { ("ldap", 389) };
        let (key, urls) = match self.uri.trim() {
            "" => ("server", format!("{scheme}://{}:{}", self.server, self.port.unwrap_or(port))),
            uri => ("uri", uri.to_owned()),
        };
        for text in urls.split_whitespace() {
            let url = Url::split(text).filter(|url| {
                ["ldap", "ldaps", "ldapi"].contains(&url.scheme)
                    && url.credentials.is_none()
                    && !url.host.is_empty()
                    && url.has_valid_port()
            });
            let url =
                url.ok_or_else(|| invalid(settings, key, "expected ldap[s]://HOST[:PORT]"))?;
            if url.scheme == "ldap" && self.tls {
                return Err(invalid(
                    settings,
                    key,
                    "with auth.ldap.tls it must start with ldaps://",
                ));
            }
            if url.scheme == "ldap" && !self.starttls && !is_loopback(&url) {
                tracing::warn!("passwords go to {text} unencrypted; set auth.ldap.starttls");
            }
        }
        Ok(urls.split_whitespace().map(String::from).collect())
    }

    fn connection(&self, settings: &Settings, urls: &[String]) -> Result<LdapConnSettings> {
        let connection = LdapConnSettings::new().set_starttls(self.starttls);
        if self.no_verify {
            return Ok(connection.set_no_tls_verify(true));
        }
        if !self.starttls && !urls.iter().any(|url| url.starts_with("ldaps:")) {
            return Ok(connection);
        }
        let ca_file = self.ca_file.as_ref().map(|path| settings.dir().join(path));
        let config = client_config(ca_file.as_deref().map_or(Trust::System, Trust::CaFile));
        Ok(connection
            .set_config(config.map_err(|why| invalid(settings, "ca_file", format!("{why:#}")))?))
    }

    fn lookup(&self, settings: &Settings) -> Result<Lookup> {
        let binddn =
            Template::parse(&self.binddn).map_err(|why| invalid(settings, "binddn", why))?;
        let password = self.bindpw.clone().filter(|password| !password.expose().is_empty());
        let account = match (binddn.has_name(), self.binddn.is_empty(), password) {
            (true, _, None) => return Ok(Lookup::Direct(binddn)),
            (false, false, Some(password)) => Some((self.binddn.clone(), password)),
            (false, true, None) if self.anonymous => None,
            _ => {
                let why = "it must either contain {{ username }}, or be an account whose password \
                           is auth.ldap.bindpw";
                return Err(invalid(settings, "binddn", why));
            }
        };
        let filter = Template::parse_filter(&self.filter);
        let filter = filter.map_err(|why| invalid(settings, "filter", why))?;
        if filter.namings(&['(', ')']).is_empty() {
            let why = "it must compare an attribute with {{ username }}";
            return Err(invalid(settings, "filter", why));
        }
        let scope =
            [Scope::Base, Scope::OneLevel, Scope::Subtree].get(self.scope as usize).copied();
        let scope = scope.ok_or_else(|| invalid(settings, "scope", "it must be 0, 1 or 2"))?;
        Ok(Lookup::Search { account, filter, scope })
    }

    fn groups(&self, settings: &Settings) -> Result<Groups> {
        Ok(if self.activedirectory {
            Groups::ActiveDirectory
        } else if self.freeipa {
            let filter = Template::parse_filter(&self.group_filter);
            let filter = filter.map_err(|why| invalid(settings, "group_filter", why))?;
            Groups::FreeIpa { base: self.group_basedn.clone(), filter }
        } else if self.groupou.is_empty() || self.basedn.is_empty() {
            Groups::ByMember { base: self.basedn.clone() }
        } else {
            Groups::ByMember { base: format!("ou={},{}", self.groupou, self.basedn) }
        })
    }
}
