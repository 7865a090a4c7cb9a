//! `beacons.list`

use anyhow::Result;
use brine_runtime::function::{Function, Return};
use serde::Deserialize;

use super::{Beacon, Beacons};
use crate::automation::entries::{ConfigEntries, Source};
use crate::exec::{CallContext, HostRegistry};

/// Registers these functions. `beacons` is `None` in a one-shot call.
pub(crate) fn register_functions(registry: &HostRegistry, beacons: Option<&Beacons>) {
    registry.add_with::<List, _>(beacons.cloned());
}

#[derive(Deserialize)]
struct List {
    return_yaml: Option<bool>,
    include_pillar: Option<bool>,
    include_opts: Option<bool>,
}

impl Function<(CallContext, Option<Beacons>), Return> for List {
    const NAME: &str = "beacons.list";
    const HELP: &str =
        "Shows the beacons of the settings and of pillar, each with its error if it has one.";

    async fn run(self, (ctx, beacons): (CallContext, Option<Beacons>)) -> Result<Return> {
        if let Some(ret) = ctx.forward_to_daemon_unless_local().await? {
            return Ok(ret);
        }
        let wanted = [(self.include_opts, Source::Settings), (self.include_pillar, Source::Pillar)];
        let wanted = wanted.into_iter().filter(|(include, _)| *include != Some(false));
        let sources = Vec::from_iter(wanted.map(|(_, source)| source));
        let as_yaml = self.return_yaml.unwrap_or(true);
        Ok(Return::ok(match beacons {
            Some(beacons) => beacons.list(&ctx, &sources, as_yaml).await,
            None => {
                let entries = ConfigEntries::<Beacon>::current(&ctx).await?;
                entries.list(&sources, as_yaml, |_, _, _| true)
            }
        }))
    }
}
