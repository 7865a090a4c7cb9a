//! The minion's id, from its settings or its host's name.

use anyhow::{Context, Result};
use brine_runtime::config::Settings;
use brine_runtime::{python, settings};
use brine_wire::MinionId;
use brine_wire::value::Value;

use crate::grains;

settings! {
    struct IdSettings {
        /// The name under which masters know this minion. The default is the host's full name.
        id: Option<MinionId> = None,
        /// Write the host's name in lower case when it is used as the id.
        minion_id_lowercase: bool = false,
        /// A domain to remove from the host's name when it is used as the id, or True for any.
        minion_id_remove_domain: Option<Value> = None,
        /// A domain to add to an id that does not end with it.
        append_domain: Option<String> = None,
    }
}

pub(crate) fn minion_id(settings: &Settings) -> Result<MinionId> {
    let options: IdSettings = settings.section()?;
    let id = match &options.id {
        Some(id) => id.clone(),
        None => (options.adapt(&grains::fqdn()).parse())
            .context("the host's name cannot be this minion's id; set `id`")?,
    };
    match options.append_domain {
        Some(domain) if !id.as_str().ends_with(&domain) && !id.as_str().ends_with('.') => {
            format!("{id}.{domain}").parse().map_err(|why| settings.invalid("append_domain", why))
        }
        _ => Ok(id),
    }
}

impl IdSettings {
    fn adapt(&self, host: &str) -> String {
        let is_removed = |domain: &str| match &self.minion_id_remove_domain {
            Some(Value::String(named)) => named.eq_ignore_ascii_case(domain),
            other => other.as_ref().is_some_and(python::is_true),
        };
        let dot = host.match_indices('.').find(|(at, _)| is_removed(&host[at + 1..]));
        let name = dot.map_or(host, |(at, _)| &host[..at]);
        if self.minion_id_lowercase { name.to_lowercase() } else { name.into() }
    }
}
