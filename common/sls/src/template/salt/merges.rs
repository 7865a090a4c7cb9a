//! The functions of `defaults` and `slsutil` that work on a template's own values.

use brine_jinja::{Argument, Arguments, Dict, Result, Table, Value, fail, nested};
use brine_runtime::yaml::{YamlError, ensure_no_octal};

use crate::template::convert::deep_copy;
use crate::template::filters::{json, load, yaml};

pub(super) const FUNCTIONS: Table = &[
    ("defaults.deepcopy", |arguments| deep_copy(arguments.bind(["source"])?[0].value()?)),
    ("defaults.merge", merge_defaults),
    ("slsutil.deserialize", |arguments| {
        let [format, text] = arguments.bind(["serializer", "stream_or_string"])?;
        // Unlike in an SLS file, Salt reads `0644` as octal here.
        if format.text()? == "yaml"
            && let Err(YamlError { line, .. }) = ensure_no_octal(text.text()?)
        {
            fail!("line {line} has a number that begins with 0, which is not supported; quote it");
        }
        load::parse(format.text()?, text.text()?)
    }),
    ("slsutil.merge", |arguments| {
        let [base, over, strategy, _, lists] =
            arguments.bind(["obj_a", "obj_b", "strategy", "renderer", "merge_lists"])?;
        merge(base.value()?, over.value()?, &strategy, lists.flag(false)?)
    }),
    ("slsutil.merge_all", |arguments| {
        let [maps, strategy, _, lists] =
            arguments.bind(["lst", "strategy", "renderer", "merge_lists"])?;
        let lists = lists.flag(false)?;
        maps.value()?.items()?.try_fold(empty(), |all, one| merge(&all, &one?, &strategy, lists))
    }),
    ("slsutil.serialize", |mut arguments| {
        let format = arguments
            .remove_named("serializer")
            .map_or_else(|| arguments.shift("serializer"), Ok)?;
        match format.as_str() {
            Some("json") => json::serialize(arguments),
            Some("yaml") => yaml::serialize(arguments),
            _ => fail!("the serializer must be json or yaml"),
        }
    }),
    ("slsutil.update", |arguments| {
        let [base, over, deep, lists] =
            arguments.bind(["dest", "upd", "recursive_update", "merge_lists"])?;
        update(base.value()?, over.value()?, deep.flag(true)?, lists.flag(false)?)
    }),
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

fn merge(base: &Value, over: &Value, strategy: &Argument, joins_lists: bool) -> Result {
    match strategy.text_or("smart")? {
        "smart" | "recurse" => {}
        // Salt replaces these entries in `base` itself too.
        "overwrite" if let (Some(base), Some(over)) = (base.as_dict(), over.as_dict()) => {
            for (key, value) in over.iter() {
                base.get(&key)?.map(|_| base.insert(key, value)).transpose()?;
            }
        }
        "overwrite" => {}
        _ => fail!("the strategy must be smart, recurse or overwrite"),
    }
    update(&deep_copy(base)?, over, true, joins_lists)
}
