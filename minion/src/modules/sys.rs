//! `sys.*`: lists and documents the available functions.

use anyhow::Result;
use brine_matchers::Pattern;
use brine_runtime::arguments::Rest;
use brine_runtime::function::Function;
use brine_sls::data::text;
use brine_wire::value::Map;
use serde::Deserialize;

use super::{CallContext, HostFunction, Return};
use crate::states;

pub(super) const FUNCTIONS: &[HostFunction] = &[
    HostFunction::of::<Doc>(),
    HostFunction::of::<ListFunctions>(),
    HostFunction::of::<ListStateFunctions>(),
    HostFunction::of::<StateDoc>(),
];

#[derive(Deserialize)]
struct Doc {
    args: Rest,
}

impl Function<CallContext, Return> for Doc {
    const NAME: &str = "sys.doc";
    const HELP: &str = "Describes all functions, or those that a name, a module or a glob picks.";

    async fn run(self, _: CallContext) -> Result<Return> {
        let entries = picked(&self.args).into_iter();
        let texts = entries.map(|entry| (entry.name.to_owned(), entry.documentation().into()));
        Ok(Return::ok(Map::from_iter(texts)))
    }
}

#[derive(Deserialize)]
struct ListFunctions {
    args: Rest,
}

impl Function<CallContext, Return> for ListFunctions {
    const NAME: &str = "sys.list_functions";
    const HELP: &str = "Lists all functions, or those that a name, a module or a glob picks.";

    async fn run(self, _: CallContext) -> Result<Return> {
        Ok(Return::ok(Vec::from_iter(picked(&self.args).into_iter().map(|entry| entry.name))))
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct StateDoc(Doc);

impl Function<CallContext, Return> for StateDoc {
    const NAME: &str = "sys.state_doc";
    const HELP: &str = "Like sys.doc, for state functions.";

    async fn run(self, _: CallContext) -> Result<Return> {
        let picked = pick(&self.0.args, states::functions(), |state| state.name).into_iter();
        Ok(Return::ok(Map::from_iter(picked.map(|it| (it.name, it.documentation().into())))))
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct ListStateFunctions(Doc);

impl Function<CallContext, Return> for ListStateFunctions {
    const NAME: &str = "sys.list_state_functions";
    const HELP: &str = "Like sys.list_functions, for state functions.";

    async fn run(self, _: CallContext) -> Result<Return> {
        Ok(Return::ok(pick(&self.0.args, states::functions().map(|state| state.name), |name| name)))
    }
}

fn picked(words: &Rest) -> Vec<&'static HostFunction> {
    pick(words, super::all(), |entry| entry.name)
}

/// Returns the items that match any name, module or glob in `words`, sorted by name.
fn pick<T>(
    Rest(words): &Rest,
    all: impl Iterator<Item = T>,
    name: fn(&T) -> &'static str,
) -> Vec<T> {
    let globs = words.iter().map(text).flat_map(|word| {
        [Pattern::glob(&word), Pattern::glob(&format!("{}.*", word.trim_end_matches('.')))]
    });
    let globs = Vec::from_iter(globs);
    let is_picked = |name| globs.iter().any(|glob| matches!(glob.matches(name), Ok(true)));
    let mut entries =
        Vec::from_iter(all.filter(|entry| words.is_empty() || is_picked(name(entry))));
    entries.sort_by_key(name);
    entries
}
