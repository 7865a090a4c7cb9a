//! What the grains or the pillar forbid the service to run for a master or on a schedule. `brine-call`
//! is not bound by them, so that whoever is on the host can lift them.

use anyhow::{Result, ensure};
use brine_common::target::Pattern;
use brine_common::{data, python};
use brine_wire::Call;
use brine_wire::value::{Map, Value};

use super::{Host, Origin, Process, grains};

/// These are how a blackout is lifted.
const REFRESHES: [&str; 2] = ["saltutil.refresh_grains", "saltutil.refresh_pillar"];

/// These run no command.
const LOOKUPS: [&str; 2] = ["cmd.has_exec", "cmd.which"];

pub(crate) async fn check_allowed(call: &Call, host: &Host) -> Result<()> {
    let (Process::Service(minion), Origin::Job(_) | Origin::Schedule) =
        (&host.process, &host.origin)
    else {
        return Ok(());
    };
    // A ping changes nothing, and must answer while a master is slow with the first pillar.
    if call.function != "test.ping" {
        minion.pillar.await_first().await;
    }
    check(host, |sources| blackout(&call.function, sources).and(command(call, sources))).await
}

pub(super) async fn check_blackout(function: &str, host: &Host) -> Result<()> {
    check(host, |sources| blackout(function, sources)).await
}

type Sources<'a> = [(&'a str, &'a Map); 2];

async fn check(host: &Host, rule: impl FnOnce(Sources<'_>) -> Result<()>) -> Result<()> {
    let Process::Service(minion) = &host.process else { return Ok(()) };
    // Grains that cannot be read must not stop the job that repairs them.
    let grains = grains::current(host).await.unwrap_or_default();
    rule([("grains", &grains), ("pillar", &minion.pillar.restrictions())])
}

/// The part of a pillar that these rules read.
pub(super) fn restrictions_in(pillar: &Map) -> Map {
    let keys = [
        "minion_blackout",
        "minion_blackout_whitelist",
        "cmd_blacklist_glob",
        "cmd_whitelist_glob",
    ];
    keys.into_iter().filter_map(|key| Some((key, pillar.get(key)?.clone()))).collect()
}

fn blackout(function: &str, sources: Sources<'_>) -> Result<()> {
    for (source, values) in sources {
        ensure!(
            !python::is_true(&values["minion_blackout"])
                || REFRESHES.contains(&function)
                || texts(&values["minion_blackout_whitelist"]).any(|name| name == function),
            "this minion is in blackout, so {function} was not run; set `minion_blackout` to False \
             in its {source} and run saltutil.refresh_{source}"
        );
    }
    Ok(())
}

fn command(call: &Call, sources: Sources<'_>) -> Result<()> {
    if !call.function.starts_with("cmd.") || LOOKUPS.contains(&&*call.function) {
        return Ok(());
    }
    let argument = |place: usize, name: &str| {
        let named = call.kwargs.iter().find(|(given, _)| given == name).map(|(_, it)| it);
        let given = named.or(call.args.get(place))?;
        Some(match given.value.is_array() && given.typed.is_none() {
            true => Vec::from_iter(texts(&given.value)).join(" "),
            false => data::text(given),
        })
    };
    let words = match &*call.function {
        "cmd.script" => [argument(0, "source"), argument(1, "args")],
        _ => [argument(0, "cmd"), None],
    };
    let line = Vec::from_iter(words.into_iter().flatten()).join(" ");
    for (key, must_match) in [("cmd_blacklist_glob", false), ("cmd_whitelist_glob", true)] {
        let found = sources.iter().find_map(|(source, values)| Some((source, values.get(key)?)));
        let Some((source, globs)) = found.filter(|(_, it)| python::is_true(it)) else { continue };
        let mut matches = false;
        for glob in texts(globs) {
            matches |= Pattern::glob(&glob).matches(&line)?;
        }
        ensure!(matches == must_match, "the command is not permitted by `{key}` in the {source}");
    }
    Ok(())
}

/// The members of a list, or a single value.
fn texts(value: &Value) -> impl Iterator<Item = String> {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().map(python::text)
}
