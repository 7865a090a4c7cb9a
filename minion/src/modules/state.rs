//! The `state.*` functions that turn states off, and that tell whether a run is in progress.

use anyhow::Result;
use brine_matchers::Pattern;
use brine_runtime::config::OneOrMany;
use brine_runtime::daemon::blocking;
use brine_runtime::function::Return;
use brine_states::DISABLED_GRAIN;
use brine_wire::Call;
use brine_wire::value::{Value, json};

use super::grains_editing::change;
use crate::exec::{CallContext, functions, grains};
use crate::states;

functions! {
    /// Keeps the highstate (`highstate`), SLS files or state functions from running on this minion.
    /// A name such as `a.*` covers all those below `a`.
    async "state.disable"(ctx, states: OneOrMany<String>) -> Return {
        set_disabled(&ctx, states, true).await
    }

    /// Undoes state.disable.
    async "state.enable"(ctx, states: OneOrMany<String>) -> Return {
        set_disabled(&ctx, states, false).await
    }

    /// Lists what state.disable has turned off.
    async "state.list_disabled"(ctx) {
        Ok(grains::current(&ctx).await?[DISABLED_GRAIN].as_array().cloned().unwrap_or_default())
    }

    /// Lists a description of the state run that is in progress, and is empty if there is none.
    async "state.running"(ctx, #[serde(default)] concurrent: bool) {
        // A run does not count itself.
        if concurrent || ctx.snapshot.is_some() {
            return Ok(Vec::new());
        }
        Ok(Vec::from_iter(blocking(move || states::current_run(&ctx.settings.paths)).await?))
    }

    /// Lists the running jobs whose function matches a glob, such as `state.*`.
    async "saltutil.is_running"(ctx, fun: String) {
        let call = Call { function: "saltutil.running".into(), ..Call::default() };
        let (jobs, glob) = (ctx.start(&call)?.await?.value, Pattern::glob(&fun));
        let is_match = |job: &&Value| {
            let name = job["fun"].as_str().filter(|name| *name != ctx.function_name());
            name.is_some_and(|name| matches!(glob.matches(name), Ok(true)))
        };
        Ok(Vec::from_iter(jobs.as_array().into_iter().flatten().filter(is_match).cloned()))
    }
}

async fn set_disabled(
    ctx: &CallContext,
    OneOrMany(names): OneOrMany<String>,
    is_disabled: bool,
) -> Result<Return> {
    let word = if is_disabled { "disabled" } else { "enabled" };
    let edit = move |grain: &mut Option<Value>| {
        let mut list = grain.as_ref().and_then(Value::as_array).cloned().unwrap_or_default();
        let mut lines = Vec::new();
        for name in names.iter().flat_map(|it| it.split(',')).map(str::trim) {
            let is_unchanged = list.iter().any(|entry| entry == name) == is_disabled;
            match (is_unchanged, is_disabled) {
                (true, _) => {}
                (false, true) => list.push(name.into()),
                (false, false) => list.retain(|entry| entry != name),
            }
            let already = if is_unchanged { "already " } else { "" };
            lines.push(format!("Info: {name} state {already}{word}."));
        }
        *grain = Some(list.into());
        Ok(Return::ok(json!({"res": true, "msg": lines.join("\n")})))
    };
    change(ctx, Some(false), move |grains| grains.change(DISABLED_GRAIN, edit)).await
}
