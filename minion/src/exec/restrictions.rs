//! Blackout and command restrictions, set in grains or pillar, on jobs and scheduled runs. They do
//! not apply to `brine-call`, so that a local user can lift them.

use anyhow::{Result, ensure};
use brine_matchers::Pattern;
use brine_runtime::python;
use brine_sls::data;
use brine_wire::Call;
use brine_wire::value::{Map, Value};

use super::{CallContext, Process, grains};
use crate::client::CallOrigin;

/// Allowed during a blackout, because they are needed to lift it.
const BLACKOUT_EXEMPT: [&str; 2] = ["saltutil.refresh_grains", "saltutil.refresh_pillar"];

/// `cmd.*` functions that run no command.
const COMMAND_LOOKUPS: [&str; 4] = ["cmd.has_exec", "cmd.shells", "cmd.which", "cmd.which_bin"];

/// The index of `template` among the positional arguments of `cmd.run`.
const TEMPLATE_POSITION: usize = 9;

pub(crate) async fn check_allowed(call: &Call, ctx: &CallContext) -> Result<()> {
    let (Process::Daemon(daemon), CallOrigin::Job(_) | CallOrigin::Schedule) =
        (&ctx.process, &ctx.origin)
    else {
        return Ok(());
    };
    // A ping has no effects, and must respond even while the first pillar is slow to arrive.
    if call.function != "test.ping" {
        daemon.pillar.await_first().await;
    }
    check(ctx, |sources| blackout_rule(&call.function, sources).and(command_rule(call, sources)))
        .await
}

/// Applies the command lists to a call that a job's Python makes.
pub(super) async fn check_command(call: &Call, ctx: &CallContext) -> Result<()> {
    let is_job = matches!(ctx.origin, CallOrigin::Job(_) | CallOrigin::Schedule);
    if !is_job || !call.function.starts_with("cmd.") {
        return Ok(());
    }
    check(ctx, |sources| command_rule(call, sources)).await
}

pub(crate) async fn check_blackout(function: &str, ctx: &CallContext) -> Result<()> {
    check(ctx, |sources| blackout_rule(function, sources)).await
}

type Sources<'a> = [(&'a str, &'a Map); 2];

async fn check(ctx: &CallContext, rule: impl FnOnce(Sources<'_>) -> Result<()>) -> Result<()> {
    let Process::Daemon(daemon) = &ctx.process else { return Ok(()) };
    // Unreadable grains must not block the job that repairs them.
    let grains = grains::current(ctx).await.unwrap_or_default();
    rule([("grains", &grains), ("pillar", &daemon.pillar.restrictions())])
}

/// Extracts the pillar keys that define restrictions.
pub(crate) fn restrictions_in(pillar: &Map) -> Map {
    let keys = [
        "minion_blackout",
        "minion_blackout_whitelist",
        "cmd_blacklist_glob",
        "cmd_whitelist_glob",
    ];
    keys.into_iter().filter_map(|key| Some((key, pillar.get(key)?.clone()))).collect()
}

fn blackout_rule(function: &str, sources: Sources<'_>) -> Result<()> {
    for (source, values) in sources {
        ensure!(
            !python::is_true(&values["minion_blackout"])
                || BLACKOUT_EXEMPT.contains(&function)
                || as_strings(&values["minion_blackout_whitelist"]).any(|name| name == function),
            "this minion is in blackout, so {function} was not run; set `minion_blackout` to False \
             in its {source} and run saltutil.refresh_{source}"
        );
    }
    Ok(())
}

fn command_rule(call: &Call, sources: Sources<'_>) -> Result<()> {
    if !call.function.starts_with("cmd.") || COMMAND_LOOKUPS.contains(&&*call.function) {
        return Ok(());
    }
    let find = |index: usize, name: &str| {
        let named = call.kwargs.iter().find(|(given, _)| given == name).map(|(_, it)| it);
        named.or(call.args.get(index))
    };
    // A script's `template` applies to its content, which the lists do not cover.
    let is_template = !call.function.starts_with("cmd.script")
        && find(TEMPLATE_POSITION, "template").is_some_and(|it| !it.value.is_null());
    let argument = |index: usize, name: &str| {
        let given = find(index, name)?;
        Some(match given.value.is_array() && given.typed.is_none() {
            true => Vec::from_iter(as_strings(&given.value)).join(" "),
            false => data::text(given),
        })
    };
    let words = match &*call.function {
        "cmd.script" | "cmd.script_retcode" => [argument(0, "source"), argument(1, "args")],
        "cmd.exec_code" | "cmd.exec_code_all" => [argument(0, "lang"), argument(1, "code")],
        "cmd.run_chroot" => [argument(1, "cmd"), None],
        _ => [argument(0, "cmd"), None],
    };
    let line = Vec::from_iter(words.into_iter().flatten()).join(" ");
    for (key, must_match) in [("cmd_blacklist_glob", false), ("cmd_whitelist_glob", true)] {
        let found = sources.iter().find_map(|(source, values)| Some((source, values.get(key)?)));
        let Some((source, globs)) = found.filter(|(_, it)| python::is_true(it)) else { continue };
        ensure!(!is_template, "`template` cannot be used with `{key}` in the {source}");
        let mut matches = false;
        for glob in as_strings(globs) {
            matches |= Pattern::glob(&glob).matches(&line)?;
        }
        ensure!(matches == must_match, "the command is not permitted by `{key}` in the {source}");
    }
    Ok(())
}

/// Returns the items of a list, or a single value, as strings.
fn as_strings(value: &Value) -> impl Iterator<Item = String> {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().map(python::text)
}
