//! The methods of lists, tuples, maps and sets.

use std::rc::Rc;

use super::Method;
use crate::cycles::Clear;
use crate::value::{Object, Part};
use crate::{Arguments, Dict, Error, List, Result, Value, fail, spend};

fn list(value: &Value) -> &Rc<List> {
    let Value::List(list) = value else { unreachable!("a list's method is bound to a list") };
    list
}

/// The entries of a map, or the members of a set.
fn dict(value: &Value) -> &Rc<Dict> {
    match (value, value.as_object()) {
        (Value::Dict(dict), _) | (_, Some(Object::Set(dict))) => dict,
        _ => unreachable!("a map's method is bound to a map"),
    }
}

/// Mutates a list, charging for an operation that may move `moved` members.
fn mutate<T: Into<Value>>(
    all: &Value,
    moved: usize,
    mutate: impl FnOnce(&mut Vec<Value>) -> T,
) -> Result {
    spend(size_of::<Value>() + moved / 4)?;
    Ok(list(all).change(mutate).into())
}

pub(super) fn of_list(name: &str) -> Option<Method> {
    Some(match name {
        "append" => {
            |all, arguments| arguments.one().and_then(|new| mutate(all, 0, |it| it.push(new)))
        }
        "extend" => |all, arguments| {
            arguments.one()?.members().and_then(|new| mutate(all, 0, |it| it.extend(new)))
        },
        "insert" => |all, arguments| {
            let ([index, new], length) = (arguments.bind(["index", "object"])?, list(all).len());
            let (place, new) =
                (from_end(index.integer()?, length).clamp(0, length as i64) as usize, new.take()?);
            mutate(all, length - place, |members| members.insert(place, new))
        },
        "pop" => |all, arguments| {
            let ([index], length) = (arguments.bind(["index"])?, list(all).len());
            match usize::try_from(from_end(index.integer_or(-1)?, length)) {
                Ok(place) if place < length => {
                    mutate(all, length - place, |members| members.remove(place))
                }
                _ => fail!("the list has no member at this index"),
            }
        },
        "remove" => |all, arguments| {
            let place = all.position(&arguments.one()?)?.ok_or_else(not_a_member)?;
            mutate(all, list(all).len() - place, |members| drop(members.remove(place)))
        },
        "clear" => |all, arguments| arguments.bind([]).and_then(|[]| mutate(all, 0, Vec::clear)),
        "copy" => |all, arguments| arguments.bind([]).and_then(|[]| all.members().map(Value::list)),
        "reverse" => |all, arguments| {
            arguments
                .bind([])
                .and_then(|[]| mutate(all, list(all).len(), |members| members.reverse()))
        },
        "sort" => sort,
        _ => return None,
    })
}

fn sort(all: &Value, arguments: Arguments) -> Result {
    let call = arguments.replaced(Vec::new());
    let [key, reverse] = arguments.bind(["key", "reverse"])?;
    let key = |member: &Value| match key.non_none() {
        Some(key) => key.value()?.call(call.with_first(member.clone())),
        None => Ok(member.clone()),
    };
    let sorted = Value::sorted(all.members()?, reverse.sort_flag()?, key)?;
    mutate(all, 0, |members| *members = sorted)
}

fn from_end(index: i64, length: usize) -> i64 {
    if index < 0 { index + length as i64 } else { index }
}

fn not_a_member() -> Error {
    Error::new("this value is not a member")
}

pub(super) fn of_sequence(name: &str) -> Option<Method> {
    Some(match name {
        "count" => |all, arguments| {
            let wanted = arguments.one()?;
            let equal =
                all.items()?.map(|member| member?.is_same_or_equal(&wanted).map(usize::from));
            equal.sum::<Result<usize>>().map(Value::from)
        },
        "index" => |all, arguments| {
            let [wanted, start, stop] = arguments.bind(["value", "start", "stop"])?;
            let (first, last) = (start.integer_or(0)?, stop.integer_or(i64::MAX)?);
            let part = match start.is_given() {
                true => all.slice([first.into(), last.into(), Value::None])?.charged()?,
                false => all.clone(),
            };
            let place = part.position(wanted.value()?)?.ok_or_else(not_a_member)?;
            Ok((from_end(first, all.length()?).max(0) + place as i64).into())
        },
        _ => return None,
    })
}

pub(super) fn of_dict(name: &str, is_ordered: bool) -> Option<Method> {
    fn view(map: &Value, arguments: Arguments, part: Part) -> Result {
        arguments.bind([]).map(|[]| Object::View(part, dict(map).clone()).into())
    }
    Some(match name {
        "keys" => |map, arguments| view(map, arguments, Part::Keys),
        "values" => |map, arguments| view(map, arguments, Part::Values),
        "items" => |map, arguments| view(map, arguments, Part::Items),
        "get" => |map, arguments| {
            let [key, default] = arguments.bind(["key", "default"])?;
            Ok(dict(map).get(key.value()?)?.unwrap_or_else(|| default.or(())))
        },
        "setdefault" => |map, arguments| {
            let [key, default] = arguments.bind(["key", "default"])?;
            let value = dict(map).get(key.value()?)?.unwrap_or_else(|| default.or(()));
            dict(map).insert(key.take()?, value.clone()).map(|()| value)
        },
        "pop" => |map, arguments| {
            let [key, default] = arguments.bind(["key", "default"])?;
            // Python does not hash the key for an empty map.
            let removed =
                if dict(map).is_empty() { None } else { dict(map).remove(key.value()?)? };
            removed.or(default.take().ok()).ok_or_else(no_such_key)
        },
        "popitem" => |map, arguments| {
            let [last] = arguments.bind(["last"])?;
            let place = if last.flag(true)? { dict(map).len().saturating_sub(1) } else { 0 };
            let Some((key, value)) = dict(map).entry_at(place) else { fail!("the map is empty") };
            dict(map).remove(&key).map(|_| Value::tuple([key, value]))
        },
        "update" => |map, arguments| update(dict(map), arguments).map(Value::from),
        "copy" => |map, arguments| arguments.bind([]).map(|[]| dict(map).copy().into()),
        "clear" => |map, arguments| arguments.bind([]).map(|[]| dict(map).clear()).map(Value::from),
        "fromkeys" => |map, arguments| {
            let [keys, value] = arguments.bind(["iterable", "value"])?;
            let entries = keys.value()?.members()?.into_iter().map(|key| (key, value.or(())));
            Dict::new(entries, dict(map).is_ordered).map(Value::from)
        },
        "move_to_end" if is_ordered => |map, arguments| {
            let key = arguments.one()?;
            let value = dict(map).remove(&key)?.ok_or_else(no_such_key)?;
            dict(map).insert(key, value).map(Value::from)
        },
        _ => return None,
    })
}

fn no_such_key() -> Error {
    Error::new("the map has no such key")
}

/// Adds a map or a sequence of pairs, and then the named arguments.
pub(crate) fn update(map: &Rc<Dict>, mut arguments: Arguments) -> Result<()> {
    let named = std::mem::take(&mut arguments.named);
    let [other] = arguments.bind(["other"])?;
    match other.or(Value::tuple([])).defined()? {
        Value::Dict(other) => other.iter().try_for_each(|(key, value)| map.insert(key, value))?,
        pairs => {
            for pair in pairs.items()? {
                let mut pair = pair?.unpack(2)?;
                map.insert(pair.remove(0), pair.remove(0))?;
            }
        }
    }
    named.into_iter().try_for_each(|(name, value)| map.insert(name.into(), value))
}

pub(super) fn of_set(name: &str) -> Option<Method> {
    fn other(arguments: Arguments) -> Result {
        Value::set(arguments.one()?.members()?)
    }
    fn union(own: &Value, other: &Value) -> Result {
        Value::set([own.members()?, other.members()?].concat())
    }
    Some(match name {
        "add" => |set, arguments| dict(set).insert(arguments.one()?, Value::None).map(Value::from),
        "update" => |set, arguments| {
            other(arguments)?
                .items()?
                .try_for_each(|it| dict(set).insert(it?, Value::None))
                .map(Value::from)
        },
        "discard" => |set, arguments| dict(set).remove(&arguments.one()?).map(|_| Value::None),
        "remove" => |set, arguments| dict(set).remove(&arguments.one()?)?.ok_or_else(not_a_member),
        "pop" => |set, _| {
            let Some((first, _)) = dict(set).entry_at(0) else { fail!("the set is empty") };
            dict(set).remove(&first).map(|_| first)
        },
        "clear" => |set, arguments| arguments.bind([]).map(|[]| dict(set).clear()).map(Value::from),
        "copy" => |set, arguments| arguments.bind([]).and_then(|[]| Value::set(set.members()?)),
        "union" => |set, arguments| union(set, &other(arguments)?),
        "difference" => |set, arguments| set.difference(&other(arguments)?),
        "intersection" => |set, arguments| set.difference(&set.difference(&other(arguments)?)?),
        "symmetric_difference" => |set, arguments| {
            other(arguments)
                .and_then(|other| union(&set.difference(&other)?, &other.difference(set)?))
        },
        "issubset" => |set, arguments| set.is_subset(&other(arguments)?).map(Value::from),
        "issuperset" => |set, arguments| other(arguments)?.is_subset(set).map(Value::from),
        "isdisjoint" => {
            |set, arguments| set.is_subset(&set.difference(&other(arguments)?)?).map(Value::from)
        }
        _ => return None,
    })
}
