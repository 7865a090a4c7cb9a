//! `beacons.list`

use anyhow::Result;
use brine_common::function::Function;
use serde::Deserialize;

use super::{Host, HostFunction, Process, Return, pillar};
use crate::orders::{Order, Orders, Source};

pub(super) const FUNCTIONS: &[HostFunction] = &[HostFunction::of::<List>()];

#[derive(Deserialize)]
struct List {
    return_yaml: Option<bool>,
    include_pillar: Option<bool>,
    include_opts: Option<bool>,
}

impl Function<Host, Return> for List {
    const NAME: &str = "beacons.list";
    const HELP: &str =
        "Shows the beacons of the settings and of pillar, each with its error if it has one.";

    async fn run(self, host: Host) -> Result<Return> {
        if let Some(answer) = host.ask_service_unless_local().await? {
            return Ok(answer);
        }
        let wanted = [(self.include_opts, Source::Settings), (self.include_pillar, Source::Pillar)];
        let wanted = wanted.into_iter().filter(|(include, _)| *include != Some(false));
        let sources = Vec::from_iter(wanted.map(|(_, source)| source));
        let as_yaml = self.return_yaml.unwrap_or(true);
        Ok(Return::ok(match &host.process {
            Process::Service(minion) => minion.beacons.list(minion, &sources, as_yaml).await,
            Process::OneShot { .. } => {
                let orders = with_pillar(&host.config.beacons, &host).await;
                orders.list(&sources, as_yaml, |_, _, _| true)
            }
        }))
    }
}

/// What a service would follow if it were started now.
pub(super) async fn with_pillar<T: Order>(configured: &Orders<T>, host: &Host) -> Orders<T> {
    let mut orders = configured.afresh();
    match pillar::current(host, None).await {
        Ok(pillar) => orders.follow(pillar.values.get(T::KEY).cloned()),
        Err(error) => tracing::warn!("only the settings are shown, since {error:#}"),
    }
    orders
}
