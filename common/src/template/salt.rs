//! `salt['module.function']` and `salt.module.function`.
//!
//! The functions that only rearrange a template's own values are here. All others are the caller's.

use std::fmt;
use std::sync::Arc;

use brine_wire::Call;
use minijinja::value::{Object, ObjectRepr, ValueKind};
use minijinja::{State, Value};

use super::arguments::{Callable, bind, entries, split};
use super::containers::{Dict, dict, list};
use super::error::fault;
use super::filters::data;
use super::filters::lists::keys;
use super::{Result, convert};

/// All that a template can do besides reading its tree.
pub trait Functions: Send + Sync {
    fn has(&self, name: &str) -> bool;

    /// Is called for a name that it does not have too, and then says why not.
    fn call(&self, call: &Call) -> anyhow::Result<brine_wire::value::Value>;
}

const OWN: &[(&str, Callable)] = &[
    ("defaults.deepcopy", |state, args| deep_copy(state, bind(args, ["source"])?[0].value()?)),
    ("defaults.merge", merge_defaults),
    ("slsutil.deserialize", |state, args| {
        let [format, text] = bind(args, ["serializer", "stream_or_string"])?;
        data::load(state, format.text()?, text.text()?)
    }),
    ("slsutil.merge", merge_copies),
    ("slsutil.merge_all", |state, args| {
        let [maps, lists] = bind(args, ["lst", "merge_lists"])?;
        maps.members(state)?.iter().try_fold(dict(state, Vec::new())?, |all, one| {
            merge(state, &all, &deep_copy(state, one)?, true, lists.flag(false))
        })
    }),
    ("slsutil.serialize", |state, args| match args.split_first() {
        Some((format, rest)) if format.as_str() == Some("json") => data::json(state, rest, false),
        Some((format, rest)) if format.as_str() == Some("yaml") => data::yaml(state, rest),
        _ => Err(fault("the serializer must be json or yaml")),
    }),
    ("slsutil.update", |state, args| {
        let names = ["dest", "upd", "recursive_update", "merge_lists"];
        let [base, over, deep, lists] = bind(args, names)?;
        merge(state, base.value()?, over.value()?, deep.flag(true), lists.flag(false))
    }),
];

pub(super) fn is_own(function: &str) -> bool {
    OWN.iter().any(|(name, _)| *name == function)
}

pub(super) fn object(functions: Arc<dyn Functions>) -> Value {
    Value::from_object(Name { functions, name: String::new() })
}

/// `salt` itself, a module or a function, by how many parts the name has.
struct Name {
    functions: Arc<dyn Functions>,
    name: String,
}

impl Name {
    fn child(&self, part: &str) -> Self {
        let dot = if self.name.is_empty() { "" } else { "." };
        Self { functions: self.functions.clone(), name: format!("{}{dot}{part}", self.name) }
    }

    fn own(&self) -> Option<Callable> {
        OWN.iter().find(|(name, _)| *name == self.name).map(|(_, function)| *function)
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<salt {}>", self.name)
    }
}

impl Object for Name {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        if self.name.is_empty() { ObjectRepr::Map } else { ObjectRepr::Plain }
    }

    fn is_true(self: &Arc<Self>) -> bool {
        true
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let child = self.child(key.as_str()?);
        let exists =
            !child.name.contains('.') || child.own().is_some() || self.functions.has(&child.name);
        exists.then(|| Value::from_object(child))
    }

    fn call_method(
        self: &Arc<Self>,
        state: &mut State<'_, '_>,
        name: &str,
        args: &[Value],
    ) -> Result {
        if self.name.is_empty() && name == "get" {
            let [name, default] = bind(args, ["key", "default"])?;
            return Ok(self.get_value(name.value()?).unwrap_or_else(|| default.or(())));
        }
        Arc::new(self.child(name)).call(state, args)
    }

    fn call(self: &Arc<Self>, state: &mut State<'_, '_>, args: &[Value]) -> Result {
        if let Some(function) = self.own() {
            return function(state, args);
        }
        let (positional, named) = split(args);
        let argument = |value| convert::to_json(state, value).map(Into::into);
        let named = named.iter().map(|(name, value)| Ok((name.to_string(), argument(value)?)));
        let call = Call {
            function: self.name.clone(),
            args: positional.iter().map(argument).collect::<Result<_>>()?,
            kwargs: named.collect::<Result<_>>()?,
        };
        let answer = self.functions.call(&call).map_err(|error| fault(format!("{error:#}")))?;
        let answer = convert::from_json(&answer);
        convert::weigh(state, &answer).map(|()| answer)
    }
}

fn deep_copy(state: &State<'_, '_>, value: &Value) -> Result {
    if let Some(entries) = entries(value) {
        let copy = |(key, value)| Ok((key, deep_copy(state, &value)?));
        return dict(state, entries.into_iter().map(copy).collect::<Result<_>>()?);
    }
    if value.kind() != ValueKind::Seq || value.is_tuple() {
        return Ok(value.clone());
    }
    list(
        state,
        value.try_iter()?.map(|member| deep_copy(state, &member)).collect::<Result<Vec<_>>>()?,
    )
}

/// Lays `over` on `base`, in place, and gives `base`.
fn merge(state: &State<'_, '_>, base: &Value, over: &Value, deep: bool, lists: bool) -> Result {
    let (Some(into), Some(entries)) = (base.downcast_object_ref::<Dict>(), entries(over)) else {
        return Err(fault("only maps can be merged"));
    };
    for (key, new) in entries {
        let old = into.get(&key).unwrap_or_default();
        let merged = match (old.kind(), new.kind()) {
            (ValueKind::Map, ValueKind::Map) if deep => merge(state, &old, &new, deep, lists)?,
            (ValueKind::Seq, ValueKind::Seq) if deep && lists => {
                let known = keys(state, old.try_iter()?)?;
                convert::weigh(state, &new)?;
                list(
                    state,
                    old.try_iter()?.chain(new.try_iter()?.filter(|new| !known.contains(new))),
                )?
            }
            _ => new,
        };
        into.insert(state, key, merged)?;
    }
    Ok(base.clone())
}

fn merge_defaults(state: &mut State<'_, '_>, args: &[Value]) -> Result {
    let names = ["dest", "src", "merge_lists", "in_place", "convert_none"];
    let [base, over, lists, in_place, convert_none] = bind(args, names)?;
    let map = |value: &Value| match value.is_none() && convert_none.flag(true) {
        true => dict(state, Vec::new()),
        false => Ok(value.clone()),
    };
    let (base, over) = (map(base.value()?)?, map(over.value()?)?);
    let base = if in_place.flag(true) { base } else { deep_copy(state, &base)? };
    merge(state, &base, &over, true, lists.flag(false))
}

fn merge_copies(state: &mut State<'_, '_>, args: &[Value]) -> Result {
    let names = ["obj_a", "obj_b", "strategy", "renderer", "merge_lists"];
    let [base, over, strategy, _, lists] = bind(args, names)?;
    let deep = match strategy.text_or("smart")? {
        "smart" | "recurse" => true,
        "overwrite" => false,
        _ => return Err(fault("the strategy must be smart, recurse or overwrite")),
    };
    merge(state, &deep_copy(state, base.value()?)?, over.value()?, deep, lists.flag(false))
}
