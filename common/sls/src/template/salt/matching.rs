//! The functions that choose a value by which targets select the minion, or by its pillar.

use brine_jinja::{Argument, Arguments, Caller, Dict, Result, Value, fail};

use super::lookups::choose;
use super::merges::update;
use super::portable::{PortableFunction, function};
use crate::template::convert::deep_copy;
use crate::template::filters::maps::map_of;

pub(super) const FUNCTIONS: &[PortableFunction] = &[
    function(
        "match.filter_by",
        "lookup tgt_type minion_id! merge merge_lists default",
        "Returns the value of the first key of `lookup` that is a target of the minion, or else of \
         the key `default`.",
        filter_by,
    ),
    function(
        "match.search_by",
        "lookup tgt_type minion_id!",
        "Lists the keys of `lookup` whose lists have a target of the minion, or returns None.",
        search_by,
    ),
    function(
        "match.ifelse",
        "args tgt_type minion_id! merge merge_lists",
        "Takes pairs of a target and a value, and then a default. Returns the value of the first \
         target that selects the minion.",
        if_else,
    ),
    function(
        "pillar.filter_by",
        "lookup_dict pillar! merge default base",
        "Like grains.filter_by, for a key of the pillar.",
        |arguments| {
            let caller = arguments.caller();
            let [table, key, options @ ..] =
                arguments.bind(["lookup_dict", "pillar", "merge", "default", "base"])?;
            let mut get = caller.arguments(&[key.take()?, Value::list(Vec::new())]);
            get.named.push(("unmask".into(), true.into()));
            choose(&table, Some(get.call_host("pillar.get")?), options)
        },
    ),
];

struct Matcher {
    caller: Caller,
    kind: Argument,
    minion: Argument,
}

impl Matcher {
    /// A boolean stands for its own outcome.
    fn selects(&self, target: &Value) -> Result<bool> {
        if let Value::Bool(outcome) = target {
            return Ok(*outcome);
        }
        let mut arguments = self.caller.arguments(std::slice::from_ref(target));
        if self.minion.flag(false)? {
            arguments.named.push(("minion_id".into(), self.minion.or(())));
        }
        arguments.call_host(&format!("match.{}", self.kind.text_or("compound")?))?.is_true()
    }

    /// The value of the first target that selects the minion, with `merge` merged into it.
    fn first(&self, entries: &Dict, [merge, lists]: [Argument; 2]) -> Result<Option<Value>> {
        for (target, value) in entries.iter() {
            if self.selects(&target)? {
                return Ok(Some(match (value, merge.flag(false)?) {
                    (value, false) => value,
                    (Value::None, true) => Value::Dict(map_of(&merge)?.clone()),
                    (value, true) => {
                        update(&value, &deep_copy(merge.value()?)?, true, lists.flag(false)?)?
                    }
                }));
            }
        }
        Ok(None)
    }
}

fn filter_by(arguments: Arguments) -> Result {
    let caller = arguments.caller();
    let [table, kind, minion, merge, lists, default] =
        arguments.bind(["lookup", "tgt_type", "minion_id", "merge", "merge_lists", "default"])?;
    let table = map_of(&table)?;
    let found = Matcher { caller, kind, minion }.first(table, [merge, lists])?;
    Ok(found.or(table.get(&default.or("default"))?).unwrap_or_default())
}

fn search_by(arguments: Arguments) -> Result {
    let caller = arguments.caller();
    let [table, kind, minion] = arguments.bind(["lookup", "tgt_type", "minion_id"])?;
    let (matcher, mut found) = (Matcher { caller, kind, minion }, Vec::new());
    for (key, targets) in map_of(&table)?.iter() {
        for target in targets.items()? {
            found.extend(matcher.selects(&target?)?.then(|| key.clone()));
        }
    }
    Ok(if found.is_empty() { Value::None } else { Value::list(found) })
}

fn if_else(mut arguments: Arguments) -> Result {
    let (caller, all) = (arguments.caller(), std::mem::take(&mut arguments.positional));
    let [kind, minion, merge @ ..] =
        arguments.bind(["tgt_type", "minion_id", "merge", "merge_lists"])?;
    let (pairs, [default]) = all.as_chunks::<2>() else {
        fail!("`ifelse` takes pairs of a target and a value, and then a default");
    };
    let table = Dict::new(pairs.iter().cloned().map(<(Value, Value)>::from), false)?;
    Ok(Matcher { caller, kind, minion }.first(&table, merge)?.unwrap_or_else(|| default.clone()))
}
