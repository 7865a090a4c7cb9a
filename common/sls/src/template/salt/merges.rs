//! The functions of `defaults` and `slsutil` that merge a template's own values.

use brine_jinja::{Argument, Arguments, Dict, Result, Value, fail, nested};

use super::portable::{PortableFunction, function};
use crate::template::convert::deep_copy;

pub(super) const FUNCTIONS: &[PortableFunction] = &[
    function("defaults.deepcopy", "source", "Copies a value at every depth.", |arguments| {
        deep_copy(arguments.bind(["source"])?[0].value()?)
    }),
    function(
        "defaults.merge",
        "dest src merge_lists in_place convert_none",
        "Merges `src` into `dest` at every depth.",
        merge_defaults,
    ),
    function(
        "defaults.update",
        "dest defaults merge_lists in_place convert_none",
        "Merges each value of `dest` over its own copy of `defaults`.",
        apply_defaults,
    ),
    function(
        "slsutil.merge",
        "obj_a obj_b strategy renderer merge_lists",
        "Returns two maps merged, by the strategy smart, recurse, overwrite, list or none.",
        |arguments| {
            let [base, over, strategy, _, lists] =
                arguments.bind(["obj_a", "obj_b", "strategy", "renderer", "merge_lists"])?;
            merge(base.value()?, over.value()?, &strategy, lists.flag(false)?)
        },
    ),
    function(
        "slsutil.merge_all",
        "lst strategy renderer merge_lists",
        "Like slsutil.merge, for a list of maps.",
        |arguments| {
            let [maps, strategy, _, lists] =
                arguments.bind(["lst", "strategy", "renderer", "merge_lists"])?;
            let lists = lists.flag(false)?;
            maps.value()?
                .items()?
                .try_fold(empty(), |all, one| merge(&all, &one?, &strategy, lists))
        },
    ),
    function(
        "slsutil.update",
        "dest upd recursive_update merge_lists",
        "Merges `upd` into `dest`.",
        |arguments| {
            let [base, over, deep, lists] =
                arguments.bind(["dest", "upd", "recursive_update", "merge_lists"])?;
            update(base.value()?, over.value()?, deep.flag(true)?, lists.flag(false)?)
        },
    ),
];

fn empty() -> Value {
    Dict::default().into()
}

/// Merges `over` into `base` in place, and returns `base`.
pub(super) fn update(base: &Value, over: &Value, is_deep: bool, joins_lists: bool) -> Result {
    let (Some(into), Some(entries)) = (base.defined()?.as_dict(), over.defined()?.as_dict()) else {
        fail!("only maps can be merged, and these are {} and {}", base.kind(), over.kind());
    };
    for (key, new) in entries.iter() {
        let merged = match (into.get(&key)?.filter(|_| is_deep), &new) {
            (Some(old @ Value::Dict(_)), Value::Dict(_)) => {
                nested(|| update(&old, &new, true, joins_lists))?
            }
            (Some(old @ Value::List(_)), Value::List(_)) if joins_lists => {
                extend_with_new(&old, &new)?
            }
            _ => new,
        };
        into.insert(key, merged)?;
    }
    Ok(base.clone())
}

/// Copies `list`, and appends the members of `more` that are not in it.
pub(super) fn extend_with_new(list: &Value, more: &Value) -> Result {
    let mut all = deep_copy(list)?.members()?;
    for member in more.members()? {
        all.extend((!list.contains(&member)?).then_some(member));
    }
    Ok(Value::list(all))
}

fn merge_defaults(arguments: Arguments) -> Result {
    let names = ["dest", "src", "merge_lists", "in_place", "convert_none"];
    let [base, over, lists, in_place, convert_none] = arguments.bind(names)?;
    let (in_place, convert_none) = (in_place.flag(true)?, convert_none.flag(true)?);
    let map = |value| if matches!(value, Value::None) && convert_none { empty() } else { value };
    let base = if in_place { base.take()? } else { deep_copy(&map(base.take()?))? };
    update(&base, &map(over.take()?), true, lists.flag(false)?)
}

fn apply_defaults(arguments: Arguments) -> Result {
    let names = ["dest", "defaults", "merge_lists", "in_place", "convert_none"];
    let [all, defaults, lists, in_place, convert_none] = arguments.bind(names)?;
    let convert_none = convert_none.flag(true)?;
    let map = |value| if matches!(value, Value::None) && convert_none { empty() } else { value };
    let all = if in_place.flag(true)? { all.take()? } else { deep_copy(&map(all.take()?))? };
    let Some(entries) = all.as_dict() else { fail!("`dest` must be a map, and is {}", all.kind()) };
    let defaults = map(defaults.take()?);
    for (name, own) in entries.iter() {
        entries
            .insert(name, update(&deep_copy(&defaults)?, &map(own), true, lists.flag(true)?)?)?;
    }
    Ok(all)
}

fn merge(base: &Value, over: &Value, strategy: &Argument, joins_lists: bool) -> Result {
    match strategy.text_or("smart")? {
        "smart" | "recurse" => {}
        // Salt replaces these entries in `base` itself too.
        "overwrite" if let (Some(base), Some(over)) = (base.as_dict(), over.as_dict()) => {
            for (key, value) in over.iter() {
                base.get(&key)?.map(|_| base.insert(key, value)).transpose()?;
            }
        }
        "list" if let (Some(base), Some(over)) = (base.as_dict(), over.as_dict()) => {
            let paired = |(key, own): (Value, Value)| match over.get(&key)? {
                Some(other) => Ok((key, Value::list(vec![own, other]))),
                None => Ok((key, own)),
            };
            let entries = base.iter().map(paired).collect::<Result<Vec<_>>>()?;
            return Dict::new(entries, false).map(Value::from);
        }
        "overwrite" | "list" => {}
        "none" => return update(&deep_copy(base)?, over, true, false),
        _ => fail!("the strategy must be smart, recurse, overwrite, list or none"),
    }
    update(&deep_copy(base)?, over, true, joins_lists)
}
