//! The `ssh_known_hosts` states.

use anyhow::{Result, ensure};
use brine_runtime::accounts;
use brine_states::{Outcome, State};
use brine_system::filesystem::Algorithm;
use brine_system::ssh::key::KeyType;
use brine_system::ssh::known_hosts::{Host, HostName, KnownHosts, describe};
use brine_wire::value::{Map, json};
use serde::Deserialize;

use super::outcome::change;
use crate::exec::BlockingContext;
use crate::states::table::{Context, states};

states!(Present, Absent);

#[derive(Deserialize)]
struct Present {
    name: HostName,
    user: Option<String>,
    fingerprint: Option<String>,
    key: Option<String>,
    port: Option<u16>,
    enc: Option<KeyType>,
    config: Option<String>,
    hash_known_hosts: Option<bool>,
    timeout: Option<u32>,
    fingerprint_hash_type: Option<Algorithm>,
}

impl State<BlockingContext> for Present {
    const NAME: &str = "ssh_known_hosts.present";
    const HELP: &str = "Stores a host's key in the known_hosts file of `user`, or of this host. \
        Without `key`, it asks the host.";

    fn check(&self) -> Result<()> {
        check_file(&self.user, &self.config)?;
        self.host().check()
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (host, subject) = (self.host(), format!("The key of {}", self.name));
        let would_store = Outcome::would_change(format!("{subject} would be stored"), Map::new());
        let unchanged = Outcome::unchanged(format!("{subject} is already known"));
        // An earlier state may still add the user.
        if context.test && is_missing(&self.user)? {
            return Ok(would_store);
        }
        let mut known =
            KnownHosts::open(context.host, self.user.as_deref(), self.config.as_deref())?;
        if context.test {
            return Ok(if known.has(&host) { unchanged } else { would_store });
        }
        let old = known.entries(&host);
        let Some(new) = known.set(context.host, &host)? else { return Ok(unchanged) };
        known.save(context.host)?;
        let [old, new] = [old, new].map(|entries| describe(&entries, self.fingerprint_hash_type));
        Ok(Outcome::changed(format!("{subject} was stored"), json!({"old": old, "new": new})))
    }
}

impl Present {
    fn host(&self) -> Host<'_> {
        Host {
            name: &self.name,
            port: self.port,
            kind: self.enc.as_ref(),
            key: self.key.as_deref().filter(|key| !key.is_empty()),
            fingerprint: self.fingerprint.as_deref().filter(|fingerprint| !fingerprint.is_empty()),
            fingerprint_hash: self.fingerprint_hash_type,
            is_hashed: self.hash_known_hosts.unwrap_or(true),
            timeout: self.timeout,
        }
    }
}

#[derive(Deserialize)]
struct Absent {
    name: HostName,
    user: Option<String>,
    config: Option<String>,
}

impl State<BlockingContext> for Absent {
    const NAME: &str = "ssh_known_hosts.absent";
    const HELP: &str = "Removes a host from the known_hosts file of `user`, or of this host.";

    fn check(&self) -> Result<()> {
        check_file(&self.user, &self.config)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (host, subject) = (Host::new(&self.name, None), format!("Host {}", self.name));
        let unchanged = Outcome::unchanged(format!("{subject} is already absent"));
        if is_missing(&self.user)? {
            return Ok(unchanged);
        }
        let mut known =
            KnownHosts::open(context.host, self.user.as_deref(), self.config.as_deref())?;
        let old = describe(&known.entries(&host), None);
        if old.is_null() {
            return Ok(unchanged);
        }
        known.remove(&host);
        change(context, &subject, "removed", &|| {
            known.save(context.host).map(|()| json!({"old": old, "new": null}))
        })
    }
}

fn check_file(user: &Option<String>, config: &Option<String>) -> Result<()> {
    ensure!(
        user.is_some() || config.as_ref().is_none_or(|path| path.starts_with('/')),
        "`config` must be an absolute path if there is no `user`"
    );
    Ok(())
}

fn is_missing(user: &Option<String>) -> Result<bool> {
    user.as_ref().map_or(Ok(false), |name| Ok(accounts::user(name)?.is_none()))
}
