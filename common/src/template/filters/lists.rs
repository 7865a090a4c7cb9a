//! Filters on lists.

// A value hashes by what it holds, and none changes while a set of this file lives.
#![allow(clippy::mutable_key_type)]

use std::collections::BTreeSet;

use minijinja::value::ValueKind;
use minijinja::{State, Value};

use super::Filters;
use crate::template::arguments::{Argument, bind};
use crate::template::containers::list;
use crate::template::{Result, convert};

pub(super) const FILTERS: Filters = &[
    ("d", default),
    ("default", default),
    ("difference", |state, args| {
        combine(state, args, |in_first, in_second| in_first && !in_second)
    }),
    ("flatten", |state, args| {
        let [value, levels] = bind(args, ["data", "levels"])?;
        convert::weigh(state, value.value()?)?;
        let mut flat = Vec::new();
        flatten(value.members(state)?, levels.integer_or(i64::MAX)?, &mut flat)?;
        list(state, flat)
    }),
    ("intersect", |state, args| combine(state, args, |in_first, in_second| in_first && in_second)),
    ("is_iter", |_, args| Ok(bind(args, ["value"])?[0].value()?.as_object().is_some().into())),
    ("is_list", |_, args| Ok(is_list(bind(args, ["value"])?[0].value()?).into())),
    ("join", |state, args| {
        let [value, separator, attribute] = bind(args, ["value", "d", "attribute"])?;
        let (separator, members) = (separator.text_or("")?, picked(state, &value, &attribute)?);
        state.consume_fuel((separator.len() * members.len()) as u64 / 64)?;
        Ok(Vec::from_iter(members.iter().map(convert::text)).join(separator).into())
    }),
    ("list", |state, args| list(state, bind(args, ["value"])?[0].members(state)?)),
    ("sequence", |state, args| match bind(args, ["data"])?[0].value()? {
        value if value.is_none() => list(state, []),
        value if value.as_object().is_some() => Ok(value.clone()),
        value => list(state, [value.clone()]),
    }),
    ("symmetric_difference", |state, args| {
        combine(state, args, |in_first, in_second| in_first != in_second)
    }),
    ("union", |state, args| combine(state, args, |_, _| true)),
    ("unique", |state, args| {
        let [values] = bind(args, ["values"])?;
        convert::weigh(state, values.value()?)?;
        let mut seen = BTreeSet::new();
        list(state, values.members(state)?.into_iter().filter(|value| seen.insert(value.clone())))
    }),
];

pub(super) fn is_list(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable) && !value.is_tuple()
}

pub(in crate::template) fn keys(
    state: &State<'_, '_>,
    members: impl IntoIterator<Item = Value>,
) -> Result<BTreeSet<Value>> {
    members.into_iter().map(|member| convert::weigh(state, &member).map(|()| member)).collect()
}

fn default(_: &mut State<'_, '_>, args: &[Value]) -> Result {
    let [value, default, boolean] = bind(args, ["value", "default_value", "boolean"])?;
    let value = value.or(Value::UNDEFINED);
    Ok(if value.is_undefined() || boolean.flag(false) && !value.is_true() {
        default.or("")
    } else {
        value
    })
}

/// The members of two lists, once each and in order, that `keep` accepts by where they are.
fn combine(state: &State<'_, '_>, args: &[Value], keep: fn(bool, bool) -> bool) -> Result {
    let [first, second] = bind(args, ["lst1", "lst2"])?;
    let (first, second) = (first.members(state)?, second.members(state)?);
    let (in_first, in_second) = (keys(state, first.clone())?, keys(state, second.clone())?);
    let mut seen = BTreeSet::new();
    let all = first.into_iter().chain(second).filter(|value| seen.insert(value.clone()));
    list(state, all.filter(|value| keep(in_first.contains(value), in_second.contains(value))))
}

fn flatten(members: Vec<Value>, levels: i64, flat: &mut Vec<Value>) -> Result<()> {
    for member in members {
        match member.kind() {
            ValueKind::None => {}
            ValueKind::Seq if levels > 0 => {
                flatten(member.try_iter()?.collect(), levels - 1, flat)?
            }
            _ => flat.push(member),
        }
    }
    Ok(())
}

/// The members, or what each has at a path such as `a.b`.
fn picked(state: &State<'_, '_>, value: &Argument, attribute: &Argument) -> Result<Vec<Value>> {
    let path = attribute.some().map(|path| path.value().map(convert::text)).transpose()?;
    let pick = |member: Value| {
        let picked =
            path.iter().flat_map(|path| path.split('.')).try_fold(member, |value, part| {
                value.get_item(&part.parse::<i64>().map_or_else(|_| part.into(), Value::from))
            })?;
        match picked.is_undefined() {
            true => Err(crate::template::error::undefined(&picked)),
            false => convert::weigh(state, &picked).map(|()| picked),
        }
    };
    value.members(state)?.into_iter().map(pick).collect()
}
