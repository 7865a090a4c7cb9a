//! `sys.*`: lists and documents the available functions.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use brine_matchers::Pattern;
use brine_python::{Kind, Origin};
use brine_runtime::arguments::Rest;
use brine_sls::data::text;
use brine_wire::value::{Map, Value};

use crate::exec::{BlockingContext, functions};

functions! {
    /// Describes all functions, or those that match a name, a module or a glob.
    "sys.doc"(ctx, args: Rest) { describe(ctx, Kind::Modules, &args) }

    /// Lists all functions, or those that match a name, a module or a glob.
    "sys.list_functions"(ctx, args: Rest) {
        Ok(pick(&args, available(ctx, Kind::Modules, &args)?.into_keys().collect()))
    }

    /// Like sys.doc, for state functions.
    "sys.state_doc"(ctx, args: Rest) { describe(ctx, Kind::States, &args) }

    /// Like sys.list_functions, for state functions.
    "sys.list_state_functions"(ctx, args: Rest) {
        Ok(pick(&args, available(ctx, Kind::States, &args)?.into_keys().collect()))
    }

    /// Lists all execution modules, or those that match a name or a glob.
    "sys.list_modules"(ctx, args: Rest) { modules(ctx, Kind::Modules, &args) }

    /// Like sys.list_modules, for state modules.
    "sys.list_state_modules"(ctx, args: Rest) { modules(ctx, Kind::States, &args) }
}

/// At least the functions that `words` can match, each with its docstring if it is Python's. Python
/// loads only the modules that the words name, unless they are globs.
fn available(
    ctx: &BlockingContext,
    kind: Kind,
    Rest(words): &Rest,
) -> Result<BTreeMap<String, Option<String>>> {
    let words = Vec::from_iter(words.iter().map(text));
    let mut modules = BTreeSet::from_iter(words.iter().map(|word| word.split('.').next()));
    if modules.is_empty() || modules.iter().flatten().any(|it| it.contains(['*', '?', '['])) {
        modules = [None].into();
    }
    let mut all =
        BTreeMap::from_iter(ctx.call_ctx.builtin_names(kind).into_iter().map(|it| (it, None)));
    for module in modules {
        for function in ctx.list_python(kind, Origin::Salt, module)? {
            all.entry(function.name).or_insert(Some(function.doc));
        }
        // Built-in functions are listed even if there is no Python to run the custom ones.
        let custom = ctx.list_python(kind, Origin::Custom, module).unwrap_or_else(|error| {
            tracing::warn!("custom modules are not listed: {error:#}");
            Vec::new()
        });
        all.extend(custom.into_iter().map(|function| (function.name, Some(function.doc))));
    }
    Ok(all)
}

fn modules(ctx: &BlockingContext, kind: Kind, words: &Rest) -> Result<Vec<String>> {
    let functions = available(ctx, kind, words)?;
    let names = BTreeSet::from_iter(functions.keys().filter_map(|name| name.split('.').next()));
    Ok(pick(words, names.into_iter().map(str::to_owned).collect()))
}

fn describe(ctx: &BlockingContext, kind: Kind, words: &Rest) -> Result<Map> {
    let mut all = available(ctx, kind, words)?;
    let builtin = |name: &str| match kind {
        Kind::States => ctx.call_ctx.states.documentation(name),
        _ => ctx.call_ctx.functions.documentation(name),
    };
    let names = pick(words, all.keys().cloned().collect());
    let entry = |name: String| {
        let text = all.remove(&name).flatten().or_else(|| builtin(&name));
        (name, Value::from(text))
    };
    Ok(names.into_iter().map(entry).collect())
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
