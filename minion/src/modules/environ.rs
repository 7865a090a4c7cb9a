//! `environ.*`: the variables that the commands of a job or a state run inherit.

use anyhow::ensure;
use brine_runtime::config::OneOrMany;
use brine_sls::data::Fallback;
use brine_wire::value::{Map, Value};

use crate::exec::environment::Changes;
use crate::exec::{CallContext, functions};

functions! {
    /// Returns a variable of the minion's environment, or the default.
    async "environ.get"(ctx, key: String, #[serde(default)] default: Fallback) {
        Ok(get(&ctx, &key).unwrap_or(default.0))
    }

    /// Returns a map of the named variables.
    async "environ.item"(ctx, keys: OneOrMany<String>, #[serde(default)] default: Fallback) {
        let item = |key: &String| (key.clone(), get(&ctx, key).unwrap_or(default.0.clone()));
        Ok(Map::from_iter(keys.0.iter().map(item)))
    }

    /// Returns all the variables.
    async "environ.items"(ctx) {
        Ok(ctx.environment.variables())
    }

    /// Returns whether a variable is set, and has `value` if that is given.
    async "environ.has_value"(ctx, key: String, value: Option<String>) {
        Ok(get(&ctx, &key).is_some_and(|found| value.is_none_or(|it| found == it.as_str())))
    }

    /// Sets a variable for the rest of the job. The value False empties it, or with `false_unsets`
    /// removes it.
    async "environ.setval"(
        ctx,
        key: String,
        val: Value,
        #[serde(default)] false_unsets: bool,
        #[serde(rename = "permanent")] _windows_only: Option<Value>,
    ) {
        let changes = Changes::read(&Map::from_iter([(key.as_str(), val)]), false_unsets)?;
        changes.apply(&ctx.environment, false);
        Ok(changes.describe().remove(&key))
    }

    /// Like environ.setval, for a map of variables. `clear_all` gives all others the value False,
    /// and `update_minion` also sets them for the daemon's later jobs.
    async "environ.setenv"(
        ctx,
        environ: Map,
        #[serde(default)] false_unsets: bool,
        #[serde(default)] clear_all: bool,
        #[serde(default)] update_minion: bool,
        #[serde(rename = "permanent")] _windows_only: Option<Value>,
    ) {
        let mut changes = Changes::read(&environ, false_unsets)?;
        if clear_all {
            changes.clear_others(&ctx.environment, false_unsets);
        }
        if update_minion && let Some(answer) = ctx.forward_to_daemon_unless_local().await? {
            ensure!(answer.retcode == 0, "brine-minion did not set them: {}", answer.value);
        }
        changes.apply(&ctx.environment, update_minion);
        Ok(changes.describe())
    }
}

fn get(ctx: &CallContext, name: &str) -> Option<Value> {
    ctx.environment.get(name).map(|text| text.to_string_lossy().into())
}
