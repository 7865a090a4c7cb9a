//! `sys.*`: lists and documents the available functions.

use std::collections::BTreeSet;

use brine_matchers::Pattern;
use brine_runtime::arguments::Rest;
use brine_sls::data::text;
use brine_wire::value::Map;

use crate::exec::functions;

functions! {
    /// Describes all functions, or those that match a name, a module or a glob.
    async "sys.doc"(ctx, args: Rest) {
        Ok(describe(pick(&args, ctx.functions.names()), |name| ctx.functions.documentation(name)))
    }

    /// Lists all functions, or those that match a name, a module or a glob.
    async "sys.list_functions"(ctx, args: Rest) {
        Ok(pick(&args, ctx.functions.names()))
    }

    /// Like sys.doc, for state functions.
    async "sys.state_doc"(ctx, args: Rest) {
        Ok(describe(pick(&args, ctx.states.names()), |name| ctx.states.documentation(name)))
    }

    /// Like sys.list_functions, for state functions.
    async "sys.list_state_functions"(ctx, args: Rest) {
        Ok(pick(&args, ctx.states.names()))
    }

    /// Lists all execution modules, or those that match a name or a glob.
    async "sys.list_modules"(ctx, args: Rest) {
        Ok(pick(&args, modules(ctx.functions.names())))
    }

    /// Like sys.list_modules, for state modules.
    async "sys.list_state_modules"(ctx, args: Rest) {
        Ok(pick(&args, modules(ctx.states.names())))
    }
}

fn modules(functions: Vec<String>) -> Vec<String> {
    let names = functions.iter().filter_map(|name| name.split('.').next());
    BTreeSet::from_iter(names).into_iter().map(str::to_owned).collect()
}

fn describe(names: Vec<String>, documentation: impl Fn(&str) -> Option<String>) -> Map {
    names.iter().map(|name| (name.as_str(), documentation(name).into())).collect()
}

/// Keeps the names that match any name, module or glob in `words`.
fn pick(Rest(words): &Rest, mut names: Vec<String>) -> Vec<String> {
    let globs = words.iter().map(text).flat_map(|word| {
        [Pattern::glob(&word), Pattern::glob(&format!("{}.*", word.trim_end_matches('.')))]
    });
    let globs = Vec::from_iter(globs);
    let is_picked = |name: &str| globs.iter().any(|glob| matches!(glob.matches(name), Ok(true)));
    names.retain(|name| words.is_empty() || is_picked(name));
    names
}
