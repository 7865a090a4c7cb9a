//! The functions that list and refresh the beacons.

use std::collections::BTreeSet;

use anyhow::Result;
use brine_python::{Kind, Origin};
use brine_runtime::function::{Function, Return};
use brine_runtime::output::yaml_text;
use brine_wire::value::json;
use serde::Deserialize;

use super::definition::KINDS;
use super::{Beacon, Beacons};
use crate::automation::entries::{ConfigEntries, Source};
use crate::exec::{CallContext, HostRegistry, functions};

/// Registers these functions. `beacons` is `None` in a one-shot call.
pub(crate) fn register_functions(registry: &HostRegistry, beacons: Option<&Beacons>) {
    registry.add_with::<List, _>(beacons.cloned());
    registry.add_with::<Refresh, _>(beacons.cloned());
}

functions! {
    /// Lists the beacon modules that this minion has.
    "beacons.list_available"(ctx, return_yaml: Option<bool>) {
        let mut names = BTreeSet::from_iter(KINDS.iter().map(|(name, _)| name.to_string()));
        for origin in [Origin::Custom, Origin::Salt] {
            let functions = ctx.list_python(Kind::Beacons, origin, None)?;
            names.extend(functions.iter().filter_map(|it| it.name.strip_suffix(".beacon")).map(String::from));
        }
        Ok(match return_yaml {
            Some(false) => json!(names),
            _ => yaml_text(&json!({"beacons": names}), 2).into(),
        })
    }
}

#[derive(Deserialize)]
struct Refresh {}

impl Function<(CallContext, Option<Beacons>), Return> for Refresh {
    const NAME: &str = "saltutil.refresh_beacons";
    const HELP: &str = "Starts the beacons whose modules have been synced since they were defined.";

    async fn run(self, (ctx, beacons): (CallContext, Option<Beacons>)) -> Result<Return> {
        if let Some(ret) = ctx.forward_to_daemon_unless_local().await? {
            return Ok(ret);
        }
        if let Some(beacons) = beacons {
            beacons.refresh(&ctx).await;
        }
        Ok(Return::ok(true))
    }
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
