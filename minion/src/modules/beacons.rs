//! `beacons.list`

use anyhow::Result;
use brine_runtime::function::Function;
use serde::Deserialize;

use super::{CallContext, HostFunction, Process, Return, pillar};
use crate::orders::{ConfigEntries, ConfigEntry, Source};

pub(super) const FUNCTIONS: &[HostFunction] = &[HostFunction::of::<List>()];

#[derive(Deserialize)]
struct List {
    return_yaml: Option<bool>,
    include_pillar: Option<bool>,
    include_opts: Option<bool>,
}

impl Function<CallContext, Return> for List {
    const NAME: &str = "beacons.list";
    const HELP: &str =
        "Shows the beacons of the settings and of pillar, each with its error if it has one.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        if let Some(ret) = ctx.forward_to_daemon_unless_local().await? {
            return Ok(ret);
        }
        let wanted = [(self.include_opts, Source::Settings), (self.include_pillar, Source::Pillar)];
        let wanted = wanted.into_iter().filter(|(include, _)| *include != Some(false));
        let sources = Vec::from_iter(wanted.map(|(_, source)| source));
        let as_yaml = self.return_yaml.unwrap_or(true);
        Ok(Return::ok(match &ctx.process {
            Process::Daemon(minion) => minion.beacons.list(minion, &sources, as_yaml).await,
            Process::OneShot { .. } => {
                let entries = with_pillar(&ctx.config.beacons, &ctx).await;
                entries.list(&sources, as_yaml, |_, _, _| true)
            }
        }))
    }
}

/// Returns the entries that a daemon would use if it started now: the configured ones plus the
/// pillar's.
pub(super) async fn with_pillar<T: ConfigEntry>(
    configured: &ConfigEntries<T>,
    ctx: &CallContext,
) -> ConfigEntries<T> {
    let mut entries = configured.without_pillar();
    match pillar::current(ctx, None).await {
        Ok(pillar) => entries.update_from_pillar(pillar.values.get(T::KEY).cloned()),
        Err(error) => tracing::warn!("only the settings are shown, since {error:#}"),
    }
    entries
}
