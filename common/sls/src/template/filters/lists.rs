//! Salt's filters on lists and maps.

use brine_jinja::{Arguments, Dict, Result, Table, Value, fail, nested, parse_float};

use super::unless_undefined;
use crate::template::traverse::traverse;

pub(super) const FILTERS: Table = &[
    ("unique", |arguments| match arguments.bind(["values"])?[0].value()? {
        values if values.is_hashable() => Value::set(values.members()?),
        values => unique(values.members()?),
    }),
    ("union", |arguments| combine(arguments, |_, _| true)),
    ("intersect", |arguments| combine(arguments, |in_first, in_second| in_first && in_second)),
    ("difference", |arguments| combine(arguments, |in_first, in_second| in_first && !in_second)),
    ("symmetric_difference", |arguments| {
        combine(arguments, |in_first, in_second| in_first != in_second)
    }),
    ("min", |arguments| extreme(arguments, |best, next| next.is_less(best))),
    ("max", |arguments| extreme(arguments, |best, next| best.is_less(next))),
    ("flatten", |arguments| {
        let ([data, levels, nulls], mut flat) =
            (arguments.bind(["data", "levels", "preserve_nulls"])?, Vec::new());
        let levels = levels.non_none().map_or(Ok(i64::MAX), |levels| levels.integer())?;
        flatten(data.value()?, levels, nulls.flag(false)?, &mut flat).map(|()| Value::list(flat))
    }),
    ("is_iter", |arguments| is_collection(arguments.bind(["thing"])?[0].value()?).map(Value::from)),
    ("is_list", is_list),
    ("sequence", |arguments| match arguments.bind(["data"])?[0].value()? {
        all if all.as_sequence().is_some() || all.as_dict().is_some() || all.is_set() => {
            Ok(all.clone())
        }
        one => Ok(Value::list(vec![one.clone()])),
    }),
    ("traverse", |arguments| {
        let [data, path, default, delimiter] =
            arguments.bind(["data", "key", "default", "delimiter"])?;
        Ok(traverse(data.value()?, path.value()?, delimiter.text_or(":")?)?
            .unwrap_or_else(|| default.or(())))
    }),
    ("to_bool", |arguments| {
        Ok(Value::from(match arguments.bind(["val"])?[0].value()? {
            Value::Str(text) | Value::Markup(text) => {
                ["yes", "1", "true"].contains(&text.to_lowercase().as_str())
            }
            number @ (Value::Bool(_) | Value::Int(_) | Value::Big(_)) => {
                Value::Int(0).is_less(number)?
            }
            other => !other.is_hashable() && other.is_true()?,
        }))
    }),
    ("zip", |arguments| unless_undefined(arguments, zip)),
    ("avg", average),
    ("exactly_n_true", |arguments| {
        let [all, amount] = arguments.bind(["iterable", "amount"])?;
        Ok((count_true(all.value()?)? == amount.integer_or(1)?.max(0)).into())
    }),
    ("exactly_one_true", |arguments| Ok((count_true(&arguments.one()?)? == 1).into())),
    ("sorted_ignorecase", |arguments| {
        let key = |member: &Value| match member.as_str() {
            Some(text) => Ok(text.to_lowercase().into()),
            None => fail!("`sorted_ignorecase` needs texts, and is given {}", member.kind()),
        };
        Value::sorted(arguments.one()?.members()?, false, key).map(Value::list)
    }),
    ("substring_in_list", |arguments| {
        let [part, all] = arguments.bind(["string_to_search_for", "list_to_search"])?;
        let is_in = |found: bool, member: Result| Ok(found || member?.contains(part.value()?)?);
        all.value()?.items()?.try_fold(false, is_in).map(Value::from)
    }),
    ("method_call", |mut arguments| {
        let (object, name) = (arguments.shift("obj")?, arguments.shift("f_name")?);
        object.attribute(&name.text()?)?.map_or(Ok(Value::None), |method| method.call(arguments))
    }),
    ("python", |arguments| {
        unless_undefined(arguments, |arguments| {
            let (caller, value) = (arguments.caller(), arguments.one()?);
            Ok(Value::Markup(caller.filter("pprint", &[value])?.text()?))
        })
    }),
];

/// As in Salt, a single number or its text is its own average.
fn average(arguments: Arguments) -> Result {
    let all = arguments.one()?;
    let (sum, count) = match all.is_hashable() {
        true => (all, 1),
        false => (all.items()?.try_fold(Value::Int(0), |sum, it| sum.plus(&it?))?, all.length()?),
    };
    match parse_float(&sum)? {
        Some(sum) if count > 0 => Ok((sum / count as f64).into()),
        _ => fail!("`avg` needs a list with at least one number"),
    }
}

fn count_true(all: &Value) -> Result<i64> {
    all.items()?.map(|member| member?.is_true().map(i64::from)).sum()
}

pub(super) fn is_list(arguments: Arguments) -> Result {
    Ok(matches!(arguments.one()?, Value::List(_)).into())
}

fn is_collection(value: &Value) -> Result<bool> {
    if matches!(value, Value::Undefined(_)) {
        value.defined()?;
    }
    Ok(value.is_iterable() && value.as_str().is_none())
}

pub(super) fn zip(arguments: Arguments) -> Result {
    let mut all =
        arguments.only_positional()?.iter().map(Value::items).collect::<Result<Vec<_>>>()?;
    Ok(Value::lazy(std::iter::from_fn(move || {
        let row = all
            .iter_mut()
            .map(Iterator::next)
            .map(Option::transpose)
            .collect::<Result<Option<Vec<_>>>>();
        row.map(|row| row.filter(|row| !row.is_empty()).map(Value::tuple)).transpose()
    })))
}

/// A set of values. Strings and numbers are hashed, and the rest is searched linearly.
#[derive(Default)]
struct Seen {
    hashed: std::rc::Rc<Dict>,
    others: Vec<Value>,
}

impl Seen {
    fn of(members: &[Value]) -> Result<Self> {
        let mut seen = Self::default();
        members.iter().try_for_each(|member| seen.add(member).map(drop)).map(|()| seen)
    }

    fn has(&self, value: &Value) -> Result<bool> {
        if let Ok(found) = self.hashed.get(value) {
            return Ok(found.is_some());
        }
        self.others
            .iter()
            .try_fold(false, |found, other| Ok(found || other.is_same_or_equal(value)?))
    }

    /// Returns whether the value is new.
    fn add(&mut self, value: &Value) -> Result<bool> {
        let is_new = !self.has(value)?;
        if is_new && self.hashed.insert(value.clone(), Value::None).is_err() {
            self.others.push(value.clone());
        }
        Ok(is_new)
    }
}

fn unique(members: Vec<Value>) -> Result {
    let mut seen = Seen::default();
    let new = members
        .into_iter()
        .filter_map(|it| seen.add(&it).map(|is_new| is_new.then_some(it)).transpose());
    new.collect::<Result<_>>().map(Value::list)
}

/// The distinct members of two lists, in order, for which `keep(in_first, in_second)` is true. As
/// in Salt, two strings, tuples or lazy sequences give a set.
fn combine(arguments: Arguments, keep: fn(bool, bool) -> bool) -> Result {
    let [first, second] = arguments.bind(["lst1", "lst2"])?;
    let (first, second) = (first.take()?, second.take()?);
    let gives_set = first.is_hashable() && second.is_hashable();
    let (own, other) = (first.members()?, second.members()?);
    let (in_first, in_second) = (Seen::of(&own)?, Seen::of(&other)?);
    // If the second operand is a string, membership is a substring test.
    let in_text = second.as_str().is_some() && !gives_set;
    let mut kept = Vec::new();
    for member in own.into_iter().chain(other.into_iter().filter(|_| keep(false, true))) {
        let is_in_second =
            if in_text { second.contains(&member)? } else { in_second.has(&member)? };
        kept.extend(keep(in_first.has(&member)?, is_in_second).then_some(member));
    }
    if gives_set { Value::set(kept) } else { unique(kept) }
}

/// Unlike Jinja's, Salt's `min` and `max` are case-sensitive.
fn extreme(arguments: Arguments, is_better: fn(&Value, &Value) -> Result<bool>) -> Result {
    let mut items = arguments.bind(["obj"])?[0].value()?.items()?;
    let Some(first) = items.next() else {
        fail!("an empty sequence has no least or greatest item")
    };
    items.try_fold(first?, |best, next| {
        next.and_then(|next| Ok(if is_better(&best, &next)? { next } else { best }))
    })
}

fn flatten(data: &Value, levels: i64, keeps_nulls: bool, flat: &mut Vec<Value>) -> Result<()> {
    for member in data.items()? {
        let member = member?;
        let is_null =
            matches!(member, Value::None) || matches!(member.as_str(), Some("None" | "null"));
        if is_collection(&member)? && levels > 0 {
            nested(|| flatten(&member, levels - 1, keeps_nulls, flat))?;
        } else if keeps_nulls || !is_null {
            flat.push(member);
        }
    }
    Ok(())
}
