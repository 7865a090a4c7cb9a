//! Python's lists and dicts, which are mutable and shared.
//!
//! Each knows its level, the most containers that it has ever been inside, and [`sink`] keeps that
//! under the limit. So none contains itself, and printing, comparing and dropping can recurse.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use brine_wire::limits::DEPTH;
use indexmap::IndexMap;
use minijinja::value::{Enumerator, Object, ObjectRepr, Tuple, ValueKind};
use minijinja::{ErrorKind, State, Value};

use super::arguments::{bind, entries, split};
use super::error::fault;
use super::{Result, convert};
use crate::locked::Locked;

pub(super) type List = Shared<Vec<Value>>;
pub(super) type Dict = Shared<IndexMap<Value, Value>>;

/// The lock is never held while another value is looked into, which might be this one.
#[derive(Debug, Default)]
pub(super) struct Shared<T> {
    content: Mutex<T>,
    level: AtomicUsize,
}

impl<T> Shared<T> {
    /// A container whose members are known to be shallow enough, and lie below `level`.
    pub(super) fn at(level: usize, content: T) -> Self {
        Self { content: Mutex::new(content), level: level.into() }
    }

    fn lock(&self) -> MutexGuard<'_, T> {
        self.content.locked()
    }

    /// Makes a value ready to be put inside. If it holds this container, it sinks without end.
    fn admit(&self, state: &State<'_, '_>, value: Value) -> Result {
        let (value, level) = (own(state, value)?, self.level.load(Ordering::Relaxed));
        let too_deep = sink(state, &value, level + 1, Some(&self.level));
        too_deep.map(|()| value)
    }
}

pub(super) fn list(state: &State<'_, '_>, members: impl IntoIterator<Item = Value>) -> Result {
    let list = List::default();
    members.into_iter().try_for_each(|member| list.push(state, member))?;
    Ok(Value::from_object(list))
}

pub(super) fn dict(state: &State<'_, '_>, entries: Vec<(Value, Value)>) -> Result {
    let dict = Dict::default();
    entries.into_iter().try_for_each(|(key, value)| dict.insert(state, key, value))?;
    Ok(Value::from_object(dict))
}

/// Makes a mutable list of any sequence that the engine has made.
pub(super) fn own(state: &State<'_, '_>, value: Value) -> Result {
    let is_sequence = matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable);
    if !is_sequence || value.downcast_object_ref::<List>().is_some() {
        return Ok(value);
    }
    sink(state, &value, 0, None)?;
    if !value.get_attr("grouper")?.is_undefined() {
        return Ok(value);
    }
    let members = value.try_iter()?.checked().collect::<Result<Vec<_>>>()?;
    if value.is_tuple() {
        let members = members.into_iter().map(|member| own(state, member));
        return Ok(Tuple::from(members.collect::<Result<Vec<_>>>()?).into());
    }
    list(state, members)
}

/// Notes that `value` lies at `level`, inside the container whose level is `parent`.
fn sink(
    state: &State<'_, '_>,
    value: &Value,
    level: usize,
    parent: Option<&AtomicUsize>,
) -> Result<()> {
    state.consume_fuel(1)?;
    let Some(object) = value.as_object() else { return Ok(()) };
    let known = value.downcast_object_ref::<List>().map(|list| &list.level);
    let known = known.or(value.downcast_object_ref::<Dict>().map(|dict| &dict.level));
    if known.zip(parent).is_some_and(|(known, parent)| std::ptr::eq(known, parent)) {
        return Err(fault("a list or a map cannot contain itself"));
    }
    if level >= DEPTH {
        return Err(fault(format!("a value is nested deeper than the limit of {DEPTH} levels")));
    }
    if known.is_some_and(|known| known.fetch_max(level, Ordering::Relaxed) >= level) {
        return Ok(());
    }
    let mut members = object.try_iter_pairs().into_iter().flatten();
    members.try_for_each(|(_, member)| sink(state, &member, level + 1, parent))
}

impl List {
    fn push(&self, state: &State<'_, '_>, member: Value) -> Result<()> {
        self.admit(state, member).map(|member| self.lock().push(member))
    }

    fn members(&self, state: &State<'_, '_>) -> Result<Vec<Value>> {
        let members = self.lock().clone();
        state.consume_fuel(members.len() as u64 / 8).map(|()| members)
    }

    fn position(&self, state: &State<'_, '_>, arguments: &[Value]) -> Result<usize> {
        let [wanted] = bind(arguments, ["value"])?;
        let wanted = wanted.value()?;
        for (index, member) in self.members(state)?.into_iter().enumerate() {
            convert::weigh(state, &member)?;
            if member == *wanted {
                return Ok(index);
            }
        }
        Err(fault("the value is not in the list"))
    }
}

impl Object for List {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let index = key.as_usize()?;
        self.lock().get(index).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(self.lock().len())
    }

    fn call_method(
        self: &Arc<Self>,
        state: &mut State<'_, '_>,
        name: &str,
        args: &[Value],
    ) -> Result {
        let length = self.lock().len() as i64;
        let from_start = |index: i64| if index < 0 { index + length } else { index };
        match name {
            "append" => self.push(state, bind(args, ["value"])?[0].value()?.clone())?,
            "extend" => {
                let members = bind(args, ["values"])?[0].members(state)?;
                members.into_iter().try_for_each(|member| self.push(state, member))?;
            }
            "insert" => {
                let [index, value] = bind(args, ["index", "value"])?;
                let index = from_start(index.integer()?).clamp(0, length);
                let value = self.admit(state, value.value()?.clone())?;
                state.consume_fuel((length - index) as u64 / 64)?;
                self.lock().insert(index as usize, value);
            }
            "pop" => {
                let index = from_start(bind(args, ["index"])?[0].integer_or(-1)?);
                if !(0..length).contains(&index) {
                    return Err(fault("the list has no such member to pop"));
                }
                state.consume_fuel((length - index) as u64 / 64)?;
                return Ok(self.lock().remove(index as usize));
            }
            "remove" => _ = self.position(state, args).map(|index| self.lock().remove(index))?,
            "index" => return self.position(state, args).map(Value::from),
            "sort" => {
                let [reverse] = bind(args, ["reverse"])?;
                convert::weigh(state, &Value::from_dyn_object(self.clone()))?;
                let mut members = self.members(state)?;
                members.sort_by(|a, b| if reverse.flag(false) { b.cmp(a) } else { a.cmp(b) });
                *self.lock() = members;
            }
            "reverse" => *self.lock() = self.members(state)?.into_iter().rev().collect(),
            "clear" => self.lock().clear(),
            "copy" => return list(state, self.members(state)?),
            _ => return Err(ErrorKind::UnknownMethod.into()),
        }
        Ok(().into())
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&convert::repr(&Value::from_dyn_object(self.clone())))
    }
}

impl Dict {
    pub(super) fn get(&self, key: &Value) -> Option<Value> {
        let entries = is_key(key).then(|| self.lock())?;
        entries.get(key).or_else(|| entries.get(&as_text(key)?)).cloned()
    }

    pub(super) fn insert(&self, state: &State<'_, '_>, key: Value, value: Value) -> Result<()> {
        if !is_key(&key) {
            return Err(fault(format!("a value of the kind {} cannot be a key", key.kind())));
        }
        self.admit(state, value).map(|value| _ = self.lock().insert(key, value))
    }

    /// Takes what `dict(...)` takes: a map or a list of pairs, and keywords.
    pub(super) fn update(&self, state: &State<'_, '_>, arguments: &[Value]) -> Result<()> {
        let (positional, named) = split(arguments);
        let [other] = bind(positional, ["other"])?;
        let pair = |pair: Value| match pair.len() {
            Some(2) => Ok((pair.get_item_by_index(0)?, pair.get_item_by_index(1)?)),
            _ => Err(other.expected("a map or a list of pairs")),
        };
        let given = match entries(&other.or(())) {
            Some(given) => given,
            None if other.is_given() => {
                other.members(state)?.into_iter().map(pair).collect::<Result<_>>()?
            }
            None => Vec::new(),
        };
        given.into_iter().chain(named).try_for_each(|(key, value)| self.insert(state, key, value))
    }

    fn entries(&self) -> Vec<(Value, Value)> {
        self.lock().iter().map(|(key, value)| (key.clone(), value.clone())).collect()
    }
}

/// A number that was a key is text once its map has been JSON, as pillar and `context` have.
fn as_text(key: &Value) -> Option<Value> {
    key.is_number().then(|| convert::text(key).into())
}

fn is_key(key: &Value) -> bool {
    let is_plain = |key: &Value| key.as_object().is_none() && !key.is_undefined();
    is_plain(key) || key.downcast_object_ref::<Tuple>().is_some_and(|key| key.iter().all(is_plain))
}

impl Object for Dict {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.get(key)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::RevKeyValueIter(Box::new(self.entries().into_iter()))
    }

    fn enumerator_len(self: &Arc<Self>) -> Option<usize> {
        Some(self.lock().len())
    }

    fn call_method(
        self: &Arc<Self>,
        state: &mut State<'_, '_>,
        name: &str,
        args: &[Value],
    ) -> Result {
        let entries = || self.entries().into_iter();
        match name {
            "get" | "pop" | "setdefault" => {
                let [key, default] = bind(args, ["key", "default"])?;
                let key = key.value()?;
                match (name, self.get(key)) {
                    ("pop", Some(_)) => {
                        state.consume_fuel(self.lock().len() as u64 / 64)?;
                        let mut entries = self.lock();
                        Ok(entries
                            .shift_remove(key)
                            .or_else(|| entries.shift_remove(&as_text(key)?))
                            .into())
                    }
                    ("pop", None) if !default.is_given() => {
                        Err(fault("the map has no such key to pop"))
                    }
                    (_, Some(found)) => Ok(found),
                    ("setdefault", None) => {
                        self.insert(state, key.clone(), default.or(()))?;
                        Ok(self.get(key).into())
                    }
                    _ => Ok(default.or(())),
                }
            }
            "keys" => Ok(entries().map(|(key, _)| key).collect::<Vec<_>>().into()),
            "values" => Ok(entries().map(|(_, value)| value).collect::<Vec<_>>().into()),
            "items" => Ok(entries().map(Value::from).collect::<Vec<_>>().into()),
            "update" => self.update(state, args).map(Value::from),
            "popitem" => {
                self.lock().pop().map(Value::from).ok_or_else(|| fault("the map is empty"))
            }
            "clear" => {
                self.lock().clear();
                Ok(().into())
            }
            "copy" => dict(state, self.entries()),
            _ => Err(ErrorKind::UnknownMethod.into()),
        }
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&convert::repr(&Value::from_dyn_object(self.clone())))
    }
}
