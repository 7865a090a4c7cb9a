//! The sources that `external_auth` names, each with its settings.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use brine_runtime::config::Settings;
use brine_wire::value::{Map, Value};

use crate::htpasswd::Htpasswd;
use crate::ldap::{self, Directory};
use crate::oidc::{self, Provider};
use crate::outcome::{Identity, Refusal};
use crate::pam::{self, Pam};

/// The settings that [`Sources::read`] declares.
pub const RELOADABLE: &[&str] = &{
    let lists = [pam::SETTINGS, ldap::SETTINGS, oidc::SETTINGS];
    let mut all = [""; pam::SETTINGS.len() + ldap::SETTINGS.len() + oidc::SETTINGS.len()];
    let (mut list, mut start) = (0, 0);
    while list < lists.len() {
        let count = lists[list].len();
        all.split_at_mut(start).1.split_at_mut(count).0.copy_from_slice(lists[list]);
        (list, start) = (list + 1, start + count);
    }
    all
};

#[derive(Clone, Default)]
pub struct Sources {
    pub(crate) passwords: BTreeMap<&'static str, PasswordSource>,
    pub(crate) provider: Option<Arc<Provider>>,
}

#[derive(Clone)]
pub(crate) enum PasswordSource {
    File(Arc<Htpasswd>),
    Pam(Arc<Pam>),
    Ldap(Arc<Directory>),
}

impl Sources {
    /// Checks the settings, and contacts no server.
    pub fn read(settings: &Settings) -> Result<Self> {
        pam::declare(settings)?;
        ldap::declare(settings)?;
        oidc::declare(settings)?;
        let (mut sources, no_entries) = (Self::default(), Map::new());
        let named = settings.values().get("external_auth").and_then(Value::as_object);
        for (name, entries) in named.unwrap_or(&no_entries) {
            let entries = entries.as_object().unwrap_or(&no_entries);
            let (name, source) = match name.as_str() {
                "file" => {
                    let file = Arc::new(Htpasswd::read(settings, entries)?);
                    sources.passwords.insert("file", PasswordSource::File(file));
                    continue;
                }
                "pam" => ("pam", Some(PasswordSource::Pam(Pam::read(settings)?.into()))),
                "ldap" => ("ldap", Some(PasswordSource::Ldap(Directory::read(settings)?.into()))),
                "oidc" => {
                    sources.provider = Some(Provider::read(settings)?.into());
                    ("oidc", None)
                }
                other => {
                    let why = "Brine has no such source; it has file, pam, ldap and oidc";
                    return Err(settings.invalid(&format!("external_auth.{other}"), why));
                }
            };
            if let Some(option) = entries.keys().find(|key| key.as_str().starts_with('^')) {
                let key = format!("external_auth.{name}.{}", option.as_str());
                let why =
                    format!("this source has no options here; see the settings auth.{name}.*");
                return Err(settings.invalid(&key, why));
            }
            sources.passwords.extend(source.map(|source| (name, source)));
        }
        Ok(sources)
    }
}

impl PasswordSource {
    /// Blocks.
    pub(crate) fn check(
        &self,
        user: &str,
        password: &str,
        from: IpAddr,
    ) -> Result<Identity, Refusal> {
        match self {
            Self::File(file) => file.check(user, password),
            Self::Pam(pam) => pam.check(user, password, from),
            Self::Ldap(directory) => directory.check(user, password),
        }
    }

    /// Changes with the user's password, if the source can tell.
    pub(crate) fn version(&self, user: &str) -> String {
        match self {
            Self::File(file) => file.hash_of(user).unwrap_or_default(),
            Self::Pam(_) | Self::Ldap(_) => String::new(),
        }
    }
}
