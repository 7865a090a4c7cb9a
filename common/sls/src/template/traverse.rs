//! Follows a path such as `a:b:0` into a template's value.

use brine_jinja::{Result, Value, fail, spend};
use brine_runtime::yaml;

use super::convert::{self, Order};

/// The value at a path, which is text with delimiters, a number, or a list of keys.
pub(super) fn traverse(data: &Value, path: &Value, delimiter: &str) -> Result<Option<Value>> {
    let steps = match path.as_str() {
        Some(_) if delimiter.is_empty() => fail!("the delimiter is empty"),
        Some(path) => path.split(delimiter).map(Value::from).collect(),
        None if path.as_i64().is_some() => vec![path.clone()],
        None => path.members()?,
    };
    let mut found = data.clone();
    for key in steps {
        spend(64)?;
        let Some(next) = step(&found, &key)? else { return Ok(None) };
        found = next;
    }
    Ok(Some(found))
}

/// Looks up one key, also trying it as a number or boolean. In a list, it is first tried as a key
/// of the member maps, and then as an index.
fn step(data: &Value, key: &Value) -> Result<Option<Value>> {
    match data {
        Value::List(members) => {
            let index = key.as_i64().or_else(|| key.as_str()?.trim().parse().ok()).map(Value::Int);
            spend(members.len())?;
            let maps = members.iter().filter_map(|member| member.as_dict().cloned());
            match (
                maps.filter_map(|map| map.get(index.as_ref().unwrap_or(key)).transpose()).next(),
                &index,
            ) {
                (None, Some(index)) => data.item(index),
                (found, _) => found.transpose(),
            }
        }
        Value::Dict(map) => match (
            map.get(key)?,
            key.as_str().filter(|it| !it.is_empty()).and_then(yaml::scalar::resolve),
        ) {
            (None, Some(scalar)) => map.get(&convert::from_data(&scalar, Order::Insertion)),
            (found, _) => Ok(found),
        },
        _ => data.item(key),
    }
}
