//! Filters on lists and maps. Filters that are generators in Jinja are lazy here too.

use std::iter;

use super::Table;
use crate::methods::strings;
use crate::value::{Items, Object, Part};
use crate::{Argument, Arguments, List, Result, Value, fail, spend};

pub(super) const FILTERS: Table = &[
    ("default", default),
    ("d", default),
    ("length", length),
    ("count", length),
    ("list", |arguments| arguments.one()?.members().map(Value::list)),
    ("first", |arguments| {
        Ok(arguments.one()?.items()?.next().transpose()?.unwrap_or_else(no_item))
    }),
    ("last", |arguments| match arguments.one()? {
        all if all.is_indexed() => Ok(all.item(&Value::Int(-1))?.unwrap_or_else(no_item)),
        all => Ok(all.members()?.pop().unwrap_or_else(no_item)),
    }),
    ("reverse", reverse),
    ("items", |arguments| {
        let map = arguments.one()?;
        Ok(generator(move || match map {
            Value::Dict(dict) => Value::from(Object::View(Part::Items, dict)).items(),
            _ if map.is_undefined() => Value::Blank.items(),
            _ => fail!("`items` needs a map, and is given {}", map.kind()),
        }))
    }),
    ("attr", |arguments| {
        let [value, name] = arguments.bind(["obj", "name"])?;
        Ok(value.value()?.attribute(name.text()?)?.unwrap_or_else(no_attribute))
    }),
    ("join", join),
    ("sum", |arguments| {
        let [all, attribute, start] = arguments.bind(["iterable", "attribute", "start"])?;
        if start.or(()).as_str().is_some() {
            fail!("`sum` cannot add texts; use `join`");
        }
        let path = AttributePath::new(attribute.or(()));
        all.value()?.items()?.try_fold(start.or(0_i64), |sum, item| sum.plus(&path.get(item?)?))
    }),
    ("sort", sort),
    ("dictsort", sort_map),
    ("groupby", group_by),
    ("map", |arguments| transform_lazily(arguments, map)),
    ("select", |arguments| {
        transform_lazily(arguments, |rest| select(rest, AttributePath::new(Value::None), true))
    }),
    ("reject", |arguments| {
        transform_lazily(arguments, |rest| select(rest, AttributePath::new(Value::None), false))
    }),
    ("selectattr", |arguments| transform_lazily(arguments, |rest| select_by_attribute(rest, true))),
    ("rejectattr", |arguments| {
        transform_lazily(arguments, |rest| select_by_attribute(rest, false))
    }),
    ("batch", batch),
    ("slice", slice),
];

fn no_item() -> Value {
    Value::Undefined("an item of an empty sequence".into())
}

fn no_attribute() -> Value {
    Value::Undefined("the attribute that a filter asks for".into())
}

fn default(arguments: Arguments) -> Result {
    let [value, default, boolean] = arguments.bind(["value", "default_value", "boolean"])?;
    let value = value.take()?;
    let is_missing = value.is_undefined() || boolean.flag(false)? && !value.is_true()?;
    Ok(if is_missing { default.or("") } else { value })
}

fn length(arguments: Arguments) -> Result {
    arguments.one()?.length().map(Value::from)
}

fn reverse(arguments: Arguments) -> Result {
    let all = arguments.one()?;
    if all.as_str().is_some() {
        return all.slice([Value::None, Value::None, Value::Int(-1)]);
    }
    let reversed = all.members()?.into_iter().rev();
    let is_reversible = !matches!(all.as_object(), Some(Object::Iterator(_) | Object::Set(_)));
    Ok(if is_reversible { Value::lazy(reversed.map(Ok)) } else { Value::list(reversed.collect()) })
}

/// A lazy sequence whose `start` runs at the first read.
fn generator(start: impl FnOnce() -> Result<Items> + 'static) -> Value {
    let failed = |error| Box::new(iter::once(Err(error))) as Items;
    Value::lazy(iter::once_with(start).flat_map(move |items| items.unwrap_or_else(failed)))
}

/// A parsed `attribute` argument: a dotted path of keys and indexes.
struct AttributePath {
    steps: Vec<Value>,
    default: Value,
    ignores_case: bool,
}

impl AttributePath {
    fn new(attribute: Value) -> Self {
        let step = |name: &str| {
            let index = name.parse().ok().filter(|_| name.bytes().all(|c| c.is_ascii_digit()));
            index.map_or_else(|| name.into(), Value::Int)
        };
        let steps = match attribute {
            Value::None => Vec::new(),
            _ if let Some(path) = attribute.as_str() => path.split('.').map(step).collect(),
            _ => vec![attribute],
        };
        Self { steps, default: Value::None, ignores_case: false }
    }

    fn get(&self, mut value: Value) -> Result {
        spend(self.steps.len() * size_of::<Value>())?;
        for step in &self.steps {
            value = value.item_or_attribute(step)?.unwrap_or_else(no_attribute);
            if value.is_undefined() && !matches!(self.default, Value::None) {
                value = self.default.clone();
            }
        }
        match value.as_str().filter(|_| self.ignores_case) {
            Some(text) => Value::from(text.to_lowercase()).charged(),
            None => Ok(value),
        }
    }
}

fn join(arguments: Arguments) -> Result {
    let autoescape = arguments.autoescape;
    let [all, separator, attribute] = arguments.bind(["value", "d", "attribute"])?;
    let (path, separator) = (AttributePath::new(attribute.or(())), separator.or("").stringified()?);
    let texts = all.value()?.items()?.map(|item| path.get(item?)?.stringified());
    let texts = texts.collect::<Result<Vec<_>>>()?;
    let is_markup =
        autoescape && texts.iter().chain([&separator]).any(|it| matches!(it, Value::Markup(_)));
    strings::join(
        &if is_markup { Value::Markup(separator.escaped()?) } else { separator.text()?.into() },
        &texts,
    )
}

fn sort(arguments: Arguments) -> Result {
    let [all, reverse, case, attribute] =
        arguments.bind(["value", "reverse", "case_sensitive", "attribute"])?;
    let (attribute, ignores_case) = (attribute.or(()), !case.flag(false)?);
    let attributes = attribute
        .as_str()
        .map_or(vec![attribute.clone()], |all| all.split(',').map(Value::from).collect());
    let paths = Vec::from_iter(
        attributes.into_iter().map(|it| AttributePath { ignores_case, ..AttributePath::new(it) }),
    );
    let key = |item: &Value| {
        paths.iter().map(|path| path.get(item.clone())).collect::<Result<_>>().map(Value::list)
    };
    Value::sorted(all.value()?.members()?, reverse.sort_flag()?, key).map(Value::list)
}

fn sort_map(arguments: Arguments) -> Result {
    let [map, case, by, reverse] = arguments.bind(["value", "case_sensitive", "by", "reverse"])?;
    let Some(place) =
        ["key", "value"].iter().position(|it| by.text_or("key").is_ok_and(|by| by == *it))
    else {
        fail!("`by` must be key or value");
    };
    let dict = map.value()?.as_dict().ok_or_else(|| map.expected("a map"))?;
    let pairs = Value::from(Object::View(Part::Items, dict.clone())).members()?;
    let path =
        AttributePath { ignores_case: !case.flag(false)?, ..AttributePath::new(place.into()) };
    Value::sorted(pairs, reverse.sort_flag()?, |pair| path.get(pair.clone())).map(Value::list)
}

fn group_by(arguments: Arguments) -> Result {
    let [all, attribute, default, case] =
        arguments.bind(["value", "attribute", "default", "case_sensitive"])?;
    let shown = AttributePath { default: default.or(()), ..AttributePath::new(attribute.take()?) };
    let compared = AttributePath {
        ignores_case: !case.flag(false)?,
        steps: shown.steps.clone(),
        default: default.or(()),
    };
    let mut groups: Vec<(Value, Vec<Value>)> = Vec::new();
    for item in Value::sorted(all.value()?.members()?, false, |item| compared.get(item.clone()))? {
        let key = compared.get(item.clone())?;
        match groups.last_mut() {
            Some((last, items)) if last.is_same_or_equal(&key)? => items.push(item),
            _ => groups.push((key, vec![item])),
        }
    }
    let group = |(_, items): (Value, Vec<Value>)| {
        Ok(Object::Group(List::new(vec![shown.get(items[0].clone())?, Value::list(items)])).into())
    };
    groups.into_iter().map(group).collect::<Result<_>>().map(Value::list)
}

/// Maps an item to its output, or to `None` to drop it.
type ItemFn = Box<dyn Fn(Value) -> Result<Option<Value>>>;

/// Lazily applies the function that `step` builds from the other arguments. A falsy input has no
/// items.
fn transform_lazily(mut arguments: Arguments, step: fn(Arguments) -> Result<ItemFn>) -> Result {
    let all = arguments.shift("value")?;
    Ok(generator(move || {
        if !all.is_true()? {
            return Value::Blank.items();
        }
        let step = step(arguments)?;
        Ok(Box::new(all.items()?.filter_map(move |item| item.and_then(&step).transpose())))
    }))
}

fn map(mut arguments: Arguments) -> Result<ItemFn> {
    if arguments.positional.is_empty() && !arguments.named.is_empty() {
        let [attribute, default] = arguments.bind(["attribute", "default"])?;
        let path =
            AttributePath { default: default.or(()), ..AttributePath::new(attribute.take()?) };
        return Ok(Box::new(move |item| path.get(item).map(Some)));
    }
    let name = arguments.shift("filter")?;
    Ok(Box::new(move |item| {
        item.charge_scan()?;
        arguments.dialect.filter(&name.text()?)?(arguments.with_first(item))?.charged().map(Some)
    }))
}

fn select_by_attribute(mut arguments: Arguments, wanted: bool) -> Result<ItemFn> {
    let path = AttributePath::new(arguments.shift("attribute")?);
    select(arguments, path, wanted)
}

fn select(mut arguments: Arguments, path: AttributePath, wanted: bool) -> Result<ItemFn> {
    let name = arguments.shift("test").ok();
    Ok(Box::new(move |item| {
        let mut result = path.get(item.clone())?;
        if let Some(name) = &name {
            result = arguments.dialect.test(&name.text()?)?(arguments.with_first(result))?;
        }
        Ok((result.is_true()? == wanted).then_some(item))
    }))
}

fn lists(all: Vec<Vec<Value>>) -> Result<Items> {
    Ok(Box::new(all.into_iter().map(|members| Ok(Value::list(members)))))
}

fn filler(fill: &Argument, count: usize) -> Result<impl Iterator<Item = Value>> {
    let count = if fill.non_none().is_some() { count } else { 0 };
    spend(count.saturating_mul(size_of::<Value>())).map(|()| iter::repeat_n(fill.or(()), count))
}

fn batch(arguments: Arguments) -> Result {
    let [all, size, fill] = arguments.bind(["value", "linecount", "fill_with"])?;
    let (all, size) = (all.take()?, size.integer()?);
    Ok(generator(move || {
        let (mut rows, mut row) = (Vec::new(), Vec::new());
        for item in all.items()? {
            if row.len() as i64 == size {
                rows.push(std::mem::take(&mut row));
            }
            row.push(item?);
        }
        if !row.is_empty() {
            row.extend(filler(&fill, (size.max(0) as usize).saturating_sub(row.len()))?);
            rows.push(row);
        }
        lists(rows)
    }))
}

fn slice(arguments: Arguments) -> Result {
    let [all, count, fill] = arguments.bind(["value", "slices", "fill_with"])?;
    let (all, count) = (all.take()?, count.integer()?);
    Ok(generator(move || {
        let (mut rest, columns) = (all.members()?.into_iter(), count.max(0) as usize);
        if count == 0 {
            fail!("`slices` cannot be 0");
        }
        spend(columns.saturating_mul(crate::limits::STEP))?;
        let (size, longer) = (rest.len() / columns.max(1), rest.len() % columns.max(1));
        let column = |place| {
            let filled = filler(&fill, usize::from(place >= longer))?;
            Ok(rest.by_ref().take(size + usize::from(place < longer)).chain(filled).collect())
        };
        lists((0..columns).map(column).collect::<Result<_>>()?)
    }))
}
