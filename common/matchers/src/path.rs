//! Follows key paths, such as `owner:team` or `Tags:env`, through grains.

use std::borrow::Cow;

use brine_wire::value::Value;

/// The default separator between keys. Inside a map it applies even with a custom delimiter.
pub const KEY_DELIMITER: &str = ":";

/// The fields that hold the key and the value of a [`pair`], in order of precedence.
pub const PAIR_FIELDS: [(&str, &str); 4] =
    [("Key", "Value"), ("key", "value"), ("name", "value"), ("Name", "Value")];

/// Looks up one path segment. In a list, an integer is an index, and any other segment is a key of
/// the first member that has it.
pub fn walk<'a>(value: &'a Value, segment: &str) -> Option<&'a Value> {
    let Value::Array(members) = value else { return value.as_object()?.get(segment) };
    match list_index(segment) {
        Some(index @ 0..) => members.get(index.unsigned_abs()),
        Some(index) => members.get(members.len().checked_add_signed(index)?),
        None => members.iter().find_map(|member| member.as_object()?.get(segment)),
    }
}

/// The segment as an index into a list, counted from the end if it is negative.
pub fn list_index(segment: &str) -> Option<isize> {
    segment.parse().ok()
}

/// Returns the key and the value of a list member such as `{Key: env, Value: prod}`, which is how
/// clouds write tags. It may have other fields too.
pub fn pair(member: &Value) -> Option<(&str, &Value)> {
    let map = member.as_object()?;
    PAIR_FIELDS.iter().find_map(|&(key, value)| Some((map.get(key)?.as_str()?, map.get(value)?)))
}

/// The values of the pairs with this key, if `list` is a list.
pub(super) fn pair_values<'a>(list: &'a Value, key: &str) -> impl Iterator<Item = &'a Value> {
    let pairs = list.as_array().into_iter().flatten().filter_map(pair);
    pairs.filter(move |(found, _)| *found == key).map(|(_, value)| value)
}

/// Returns the value at a path such as `owner:team`, or `value` itself if there is no path. A key
/// applied to a list of maps yields one list of all their values for it, because a target matches
/// any of them. The key of exactly one [`pair`] yields that pair's value. The last key may have
/// colons, as in `Tags:aws:cloudformation:stack-name`.
pub fn value_at<'a>(value: &'a Value, path: Option<&str>) -> Option<Cow<'a, Value>> {
    let Some(path) = path else { return Some(Cow::Borrowed(value)) };
    let (step, rest) = first_step(path);
    value_after(value, step, rest).or_else(|| rest.and_then(|_| value_after(value, path, None)))
}

fn value_after<'a>(value: &'a Value, step: &str, rest: Option<&str>) -> Option<Cow<'a, Value>> {
    let is_index = list_index(step).is_some() && walk(value, step).is_some();
    let Some(members) = value.as_array().filter(|_| !is_index) else {
        return value_at(walk(value, step)?, rest);
    };
    let mut next = Vec::from_iter(members.iter().filter_map(|it| it.as_object()?.get(step)));
    if next.is_empty() {
        next.extend(pair_values(value, step));
        if let [only] = next[..] {
            return value_at(only, rest);
        }
    }
    let mut all = None::<Vec<Value>>;
    for found in next.into_iter().filter_map(|it| value_at(it, rest)) {
        match found.into_owned() {
            Value::Array(values) => all.get_or_insert_default().extend(values),
            one => all.get_or_insert_default().push(one),
        }
    }
    all.map(|all| Cow::Owned(all.into()))
}

/// Splits a path into its first key and the rest.
pub fn first_step(path: &str) -> (&str, Option<&str>) {
    path.split_once(KEY_DELIMITER).map_or((path, None), |(step, rest)| (step, Some(rest)))
}
