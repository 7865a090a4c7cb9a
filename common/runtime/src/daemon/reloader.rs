//! Reloads the settings on SIGHUP. Either every reloadable setting changes, or none does.

use std::collections::BTreeSet;

use anyhow::Result;
use brine_wire::value::{Key, Map};

use super::blocking;
use crate::cli::CommonFlags;
use crate::config::{Role, Settings};
use crate::logging::{LogConfig, Program};

/// The settings that every daemon can reload.
const ALWAYS_RELOADABLE: &[&str] = &["log_level", "log_format", "include", "default_include"];

pub struct Reloader {
    flags: CommonFlags,
    role: Role,
    at_start: Map,
}

impl Reloader {
    pub(super) fn new(flags: CommonFlags, role: Role, settings: &Settings) -> Self {
        Self { flags, role, at_start: settings.values().clone() }
    }

    /// Loads the settings, parses them with `read`, and passes the result to `apply`. `reloadable`
    /// names the settings that `apply` changes. On an error, nothing changes.
    pub async fn reload<Config: Send + 'static>(
        &self,
        reloadable: &[&str],
        read: fn(Settings) -> Result<Config>,
        apply: impl FnOnce(Config),
    ) -> Result<()> {
        let (flags, role) = (self.flags.clone(), self.role);
        let loaded = blocking(move || {
            let settings = Settings::load(flags.config_dir.as_deref(), role)?;
            let logging = LogConfig::read(Program::Daemon, flags.log_level, &settings)?;
            anyhow::Ok((logging, settings.values().clone(), read(settings)?))
        });
        let (logging, values, config) = loaded.await.inspect_err(|error| {
            tracing::error!("the new settings are invalid, so the old ones stay: {error:#}");
        })?;
        apply(config);
        logging.apply();
        tracing::info!("the settings are reloaded");

        let is_reloadable =
            |key: &str| reloadable.contains(&key) || ALWAYS_RELOADABLE.contains(&key);
        let keys = BTreeSet::from_iter(values.keys().chain(self.at_start.keys()).map(Key::as_str));
        let has_changed =
            |key: &&str| !is_reloadable(key) && values.get(key) != self.at_start.get(key);
        let need_restart = Vec::from_iter(keys.into_iter().filter(has_changed)).join(", ");
        if !need_restart.is_empty() {
            tracing::warn!("these have changed too, and need a restart: {need_restart}");
        }
        Ok(())
    }
}
