//! Template functions that look up grains or pillar. As in Salt they return a reference, not a
//! copy, so a later lookup sees a template's changes.
//!
//! `crate::data` and `crate::pillar::queries` have the same lookups for wire values, which cannot be
//! shared or changed in place. A change to a lookup's rules belongs in both.

use brine_jinja::{Argument, Arguments, Dict, Result, Value, spend};
use brine_wire::Call;

use super::Salt;
use super::merges::{extend_with_new, update};
use crate::filter_by::{DEFAULT_ENTRY, DEFAULT_GRAIN, key_matches};
use crate::template::convert::deep_copy;
use crate::template::filters::maps::map_of;
use crate::template::traverse::traverse;

/// Runs a lookup function. `None` if the call must go to the scope's `Functions` instead.
pub(super) fn try_call(
    salt: &Salt,
    function: &str,
    arguments: &Arguments,
) -> Result<Option<Value>> {
    let (module, name) = function.split_once('.').unwrap_or_default();
    let takes_only = |count: usize, names: &[&str]| {
        arguments.positional.len() <= count
            && arguments.named.iter().all(|(name, _)| names.contains(&&**name))
    };
    if arguments.named.iter().any(|it| matches!((&*it.0, &it.1), ("unmask", Value::Bool(false)))) {
        return Ok(None);
    }
    match (salt.shared(module), module, name) {
        (Some(grains), "grains", "get") => {
            let [key, default, delimiter, _] =
                arguments.clone().bind(["key", "default", "delimiter", "ordered"])?;
            Ok(Some(find(&grains, &key, &delimiter)?.unwrap_or_else(|| default.or(""))))
        }
        (Some(Value::Dict(grains)), "grains", "items") if takes_only(0, &[]) => {
            Ok(Some(grains.copy().into()))
        }
        (Some(all), "grains" | "pillar", "item")
            if takes_only(usize::MAX, &["default", "delimiter"]) =>
        {
            items(&all, arguments.clone()).map(Some)
        }
        (Some(grains), "grains", "filter_by") => filter_by(&grains, arguments.clone()).map(Some),
        (Some(pillar), "pillar", "get") if takes_only(5, &PILLAR_GET) => {
            pillar_get(&pillar, arguments.clone()).map(Some)
        }
        (_, "config", "get" | "option")
            if takes_only(2 + usize::from(name == "get"), &CONFIG_GET) =>
        {
            config_get(salt, arguments.clone(), name == "get")
        }
        _ => Ok(None),
    }
}

pub(super) fn may_change_grains(function: &str) -> bool {
    let changes = ["set", "del", "append", "remove"];
    function
        .strip_prefix("grains.")
        .is_some_and(|name| changes.iter().any(|it| name.starts_with(it)))
}

fn find(data: &Value, key: &Argument, delimiter: &Argument) -> Result<Option<Value>> {
    traverse(data, key.value()?, delimiter.non_none().map_or(Ok(":"), Argument::text)?)
}

fn items(all: &Value, mut arguments: Arguments) -> Result {
    let keys = std::mem::take(&mut arguments.positional);
    let [default, delimiter] = arguments.bind(["default", "delimiter"])?;
    let item = |key: Value| {
        let found = traverse(all, &key, delimiter.text_or(":")?)?;
        Ok((key, found.unwrap_or_else(|| default.or(""))))
    };
    Dict::new(keys.into_iter().map(item).collect::<Result<Vec<_>>>()?, false).map(Value::from)
}

const CONFIG_GET: [&str; 7] =
    ["key", "default", "delimiter", "omit_opts", "omit_grains", "omit_pillar", "unmask"];

/// `None` if no source has the key. `config.option` does not split it.
fn config_get(salt: &Salt, arguments: Arguments, is_path: bool) -> Result<Option<Value>> {
    let [key, _, delimiter, omitted @ .., _] = arguments.bind(CONFIG_GET)?;
    for (name, omitted) in ["opts", "grains", "pillar"].into_iter().zip(omitted) {
        let found = match salt.shared(name).filter(|_| !omitted.flag(false).unwrap_or(false)) {
            Some(source) if is_path => find(&source, &key, &delimiter)?,
            Some(source) => source.item(key.value()?)?,
            None => None,
        };
        if found.is_some() {
            return Ok(found);
        }
    }
    Ok(None)
}

/// Whether a call returns pillar data, whose maps keep their order in the `yaml` filter.
pub(super) fn returns_pillar(salt: &Salt, call: &Call) -> bool {
    let key = call.args.first().and_then(|key| key.value.as_str()?.split(':').next());
    let is_in_pillar = || salt.shared("pillar")?.as_dict()?.get_str(key?);
    call.function.starts_with("pillar.")
        || call.function.starts_with("config.") && is_in_pillar().is_some()
}

const PILLAR_GET: [&str; 6] =
    ["key", "default", "merge", "merge_nested_lists", "delimiter", "unmask"];

fn pillar_get(pillar: &Value, arguments: Arguments) -> Result {
    let [key, default, merge, nested_lists, delimiter, _] = arguments.bind(PILLAR_GET)?;
    let (found, default) = (find(pillar, &key, &delimiter)?, default.or("").defined()?.clone());
    if !merge.flag(false)? {
        return Ok(found.unwrap_or(default));
    }
    match (&default, found) {
        (Value::Dict(_), Some(over @ Value::Dict(_))) => {
            update(&deep_copy(&default)?, &over, true, nested_lists.flag(false)?)
        }
        (Value::List(_), Some(more @ Value::List(_))) => extend_with_new(&default, &more),
        (_, Some(found)) => Ok(found),
        (_, None) => deep_copy(&default),
    }
}

fn filter_by(grains: &Value, arguments: Arguments) -> Result {
    let [table, grain, options @ ..] =
        arguments.bind(["lookup_dict", "grain", "merge", "default", "base"])?;
    choose(&table, traverse(grains, &grain.or(DEFAULT_GRAIN), ":")?, options)
}

/// The entry of `table` for the value of a grain or of a pillar key.
pub(super) fn choose(
    table: &Argument,
    found: Option<Value>,
    [merge, default, base]: [Argument; 3],
) -> Result {
    let table = map_of(table)?;
    let values = match found {
        Some(list @ Value::List(_)) => list.members()?,
        one => Vec::from_iter(one),
    };
    let mut chosen = Value::None;
    for value in values {
        let text = value.text()?;
        spend(1024 * table.len())?;
        let matches = |key: &Value| key.text().is_ok_and(|key| key_matches(&key, &text));
        if let (Value::None, Some((_, entry))) =
            (&chosen, table.iter().find(|(key, _)| matches(key)))
        {
            chosen = entry;
        }
    }
    if matches!(chosen, Value::None) {
        chosen = table.get(&default.or(DEFAULT_ENTRY))?.unwrap_or_default();
    }
    match base.flag(false)?.then(|| table.get(base.value()?)).transpose()?.flatten() {
        Some(base) if matches!(chosen, Value::None) => chosen = base,
        Some(base @ Value::Dict(_)) => chosen = update(&deep_copy(&base)?, &chosen, true, false)?,
        _ => {}
    }
    match merge.or(()) {
        merge if !merge.is_true()? => Ok(chosen),
        merge @ Value::Dict(_) if matches!(chosen, Value::None) => Ok(merge),
        merge => update(&chosen, &deep_copy(&merge)?, true, false),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use brine_wire::Call;
    use brine_wire::value::{Value, from_value, json};

    use crate::data::FilterBy;
    use crate::pillar::Get;
    use crate::template::{Functions, Scope, Templates};

    /// Every function fails unless its first argument is this value.
    struct Expect(Value);

    impl Functions for Expect {
        fn has(&self, _: &str) -> bool {
            true
        }

        fn call(&self, call: &Call) -> anyhow::Result<Value> {
            let found = call.args.first().map(|argument| &argument.value);
            anyhow::ensure!(found == Some(&self.0), "got {found:?}, not {:?}", self.0);
            Ok(Value::Null)
        }
    }

    /// Calls a lookup from a template, with `all` as the grains or the pillar.
    fn assert_in_template(function: &str, all: &Value, named: &Value, expected: Value) {
        let mut scope = Scope::new(Arc::new(Expect(expected)));
        scope.set_map(function.split_once('.').unwrap().0, all.as_object().unwrap());
        scope.set("function", &function.into());
        scope.set("named", named);
        let text = "{{ salt['test.expect'](salt[function](**named)) }}";
        if let Err(error) = Templates::new(crate::tree::of(&[])).render_text("t", text, &scope) {
            panic!("{named:?}: {error}");
        }
    }

    #[test]
    fn filter_by_agrees_with_the_one_for_wire_values() {
        let grains = json!({"os_family": "Debian", "roles": ["db", "web"], "major": 12});
        let table = json!({
            "w*": {"a": 1}, "d?": null, "1[0-9]": {"a": 2}, "Deb*": {"b": {"y": [2]}},
            "default": {"a": 3}, "all": {"b": {"x": 1, "y": [1]}},
        });
        for named in [
            json!({"lookup_dict": table}),
            json!({"lookup_dict": table, "grain": "roles"}),
            json!({"lookup_dict": table, "grain": "major", "merge": ""}),
            json!({"lookup_dict": table, "grain": "absent"}),
            json!({"lookup_dict": table, "grain": "absent", "default": "absent", "base": "all"}),
            json!({"lookup_dict": table, "base": "all", "merge": {"b": {"z": 3}}}),
            json!({"lookup_dict": {}, "merge": {"a": 4}}),
        ] {
            let call = from_value::<FilterBy>(named.clone()).unwrap();
            let expected = call.choose(grains.as_object().unwrap()).unwrap();
            assert_in_template("grains.filter_by", &grains, &named, expected);
        }
    }

    #[test]
    fn pillar_get_agrees_with_the_one_for_wire_values() {
        let pillar = json!({"db": {"port": 1, "hosts": ["a", "b"]}, "users": [{"ann": 2}]});
        let default = json!({"hosts": ["b", "c"], "name": "main"});
        for named in [
            json!({"key": "db:hosts:1"}),
            json!({"key": "users/ann", "delimiter": "/"}),
            json!({"key": "absent"}),
            json!({"key": "absent", "default": default, "merge": true}),
            json!({"key": "db", "default": default}),
            json!({"key": "db", "default": default, "merge": true}),
            json!({"key": "db", "default": default, "merge": true, "merge_nested_lists": true}),
            json!({"key": "db:hosts", "default": ["b", "c"], "merge": true}),
            json!({"key": "db:port", "default": default, "merge": true}),
        ] {
            let call = from_value::<Get>(named.clone()).unwrap();
            let expected = call.lookup(pillar.as_object().unwrap(), false);
            assert_in_template("pillar.get", &pillar, &named, expected);
        }
    }
}
