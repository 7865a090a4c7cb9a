//! The `saltutil.sync_*` states, which call the functions of the same names.

use anyhow::Result;
use brine_runtime::python;
use brine_states::{Outcome, State};
use brine_wire::value::{Map, Value};
use serde::Deserialize;

use crate::exec::BlockingContext;
use crate::states::table::{Context, states};

/// The states, in the order of the numbers below.
const NAMES: &[&str] = &[
    "saltutil.sync_all",
    "saltutil.sync_beacons",
    "saltutil.sync_clouds",
    "saltutil.sync_engines",
    "saltutil.sync_executors",
    "saltutil.sync_grains",
    "saltutil.sync_log_handlers",
    "saltutil.sync_matchers",
    "saltutil.sync_modules",
    "saltutil.sync_output",
    "saltutil.sync_outputters",
    "saltutil.sync_pillar",
    "saltutil.sync_proxymodules",
    "saltutil.sync_renderers",
    "saltutil.sync_resources",
    "saltutil.sync_returners",
    "saltutil.sync_sdb",
    "saltutil.sync_serializers",
    "saltutil.sync_states",
    "saltutil.sync_thorium",
    "saltutil.sync_tops",
    "saltutil.sync_utils",
    "saltutil.sync_wrapper",
];

states!(
    SyncKind<0>,
    SyncKind<1>,
    SyncKind<2>,
    SyncKind<3>,
    SyncKind<4>,
    SyncKind<5>,
    SyncKind<6>,
    SyncKind<7>,
    SyncKind<8>,
    SyncKind<9>,
    SyncKind<10>,
    SyncKind<11>,
    SyncKind<12>,
    SyncKind<13>,
    SyncKind<14>,
    SyncKind<15>,
    SyncKind<16>,
    SyncKind<17>,
    SyncKind<18>,
    SyncKind<19>,
    SyncKind<20>,
    SyncKind<21>,
    SyncKind<22>
);

#[derive(Deserialize)]
struct Arguments {
    #[serde(rename = "name")]
    _name: String,
    refresh: Option<bool>,
    extmod_whitelist: Option<Value>,
    extmod_blacklist: Option<Value>,
    clean_pillar_cache: Option<bool>,
}

#[derive(Deserialize)]
#[serde(transparent)]
struct SyncKind<const INDEX: usize>(Arguments);

impl<const INDEX: usize> State<BlockingContext> for SyncKind<INDEX> {
    const NAME: &str = NAMES[INDEX];
    const HELP: &str = "Calls the function of the same name, and reports the files that it synced.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        sync(NAMES[INDEX], self.0, context)
    }
}

fn sync(function: &str, arguments: Arguments, context: &Context<'_>) -> Result<Outcome> {
    if context.test {
        return Ok(Outcome::would_change(format!("{function} would be called"), Value::Null));
    }
    // The argument `saltenv` has become the chunk's environment.
    let own = &context.chunk.environment;
    let run = context.host.call_ctx.snapshot.as_ref();
    let saltenv = run.filter(|run| !run.code_environments.contains(own)).map(|_| own.clone());
    let kwargs = Map::from_iter([
        ("saltenv", Value::from(saltenv)),
        ("refresh", arguments.refresh.into()),
        ("extmod_whitelist", arguments.extmod_whitelist.unwrap_or_default()),
        ("extmod_blacklist", arguments.extmod_blacklist.unwrap_or_default()),
        ("clean_pillar_cache", arguments.clean_pillar_cache.into()),
    ]);
    let mut changes = match context.host.call_with(function, [], kwargs)?.value {
        Value::Object(by_kind) => by_kind,
        names => Map::from_iter([(function.trim_start_matches("saltutil.sync_"), names)]),
    };
    changes.retain(|_, names| python::is_true(names));
    Ok(match changes.is_empty() {
        true => Outcome::unchanged("No updates to sync"),
        false => Outcome::changed("Sync performed", changes),
    })
}
