//! SIGHUP: the settings are read again, and either all that can change does, or nothing.

use std::collections::BTreeSet;

use anyhow::Result;
use brine_wire::value::{Key, Map};

use super::blocking;
use crate::cli::CommonFlags;
use crate::config::{Role, Settings};
use crate::logging::{Choice, Program};

/// What every service can change while it runs.
const OF_LOGGING: &[&str] = &["log_level", "log_format", "include", "default_include"];

pub struct Reloads {
    flags: CommonFlags,
    role: Role,
    at_start: Map,
}

impl Reloads {
    pub(super) fn new(flags: CommonFlags, role: Role, settings: &Settings) -> Self {
        Self { flags, role, at_start: settings.values().clone() }
    }

    /// If `read` passes the settings, `apply` is given what it made of them. `live` names those that
    /// this changes. Returns the reason otherwise.
    pub async fn reload<Config: Send + 'static>(
        &self,
        live: &[&str],
        read: fn(Settings) -> Result<Config>,
        apply: impl FnOnce(Config),
    ) -> Result<()> {
        let (flags, role) = (self.flags.clone(), self.role);
        let loaded = blocking(move || {
            let settings = Settings::load(flags.config_dir.as_deref(), role)?;
            let logging = Choice::read(Program::Service, flags.log_level, &settings)?;
            anyhow::Ok((logging, settings.values().clone(), read(settings)?))
        });
        let (logging, values, config) = loaded.await.inspect_err(|error| {
            tracing::error!("the new settings are wrong, so the old ones stay: {error:#}");
        })?;
        apply(config);
        logging.apply();
        tracing::info!("the settings are reloaded");

        let is_live = |key: &str| live.contains(&key) || OF_LOGGING.contains(&key);
        let keys = BTreeSet::from_iter(values.keys().chain(self.at_start.keys()).map(Key::as_str));
        let has_changed = |key: &&str| !is_live(key) && values.get(key) != self.at_start.get(key);
        let waiting = Vec::from_iter(keys.into_iter().filter(has_changed)).join(", ");
        if !waiting.is_empty() {
            tracing::warn!("these have changed too, and take a restart: {waiting}");
        }
        Ok(())
    }
}
