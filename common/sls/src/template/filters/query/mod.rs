//! `json_query`: JMESPath on a template's own values.
//!
//! The `jmespath` crate sorts every map and returns floats from `sum` and `abs`, which would change
//! the files that templates write.

mod syntax;

use brine_jinja::{
    Arguments, Caller, Dict, Error, Result, Table, Value, fail, nested, parse_float, spend,
};

use self::syntax::Node;
use super::words::to_number;

pub(super) const FILTERS: Table = &[("json_query", query)];

fn query(arguments: Arguments) -> Result {
    let (caller, [data, query]) = (arguments.caller(), arguments.bind(["data", "expr"])?);
    Search(caller).evaluate(&syntax::parse(query.text()?)?, data.value()?.defined()?)
}

struct Search(Caller);

/// Unlike in Python, 0 is true.
fn is_true(value: &Value) -> Result<bool> {
    Ok(is_number(value) || value.is_true()?)
}

fn is_number(value: &Value) -> bool {
    matches!(value, Value::Int(_) | Value::Big(_) | Value::Float(_))
}

fn values(map: &Dict) -> Value {
    Value::list(map.iter().map(|(_, value)| value).collect())
}

fn compare(operator: &str, left: &Value, right: &Value) -> Result {
    let is_comparable = |value: &Value| is_number(value) || value.as_str().is_some();
    let is_equal = is_number(left) == is_number(right) && left.equals(right)?;
    Ok(Value::from(match operator {
        "==" => is_equal,
        "!=" => !is_equal,
        _ if !is_comparable(left) || !is_comparable(right) => return Ok(Value::None),
        "<" => left.is_less(right)?,
        ">" => right.is_less(left)?,
        "<=" => left.is_less(right)? || is_equal,
        _ => right.is_less(left)? || is_equal,
    }))
}

impl Search {
    fn evaluate(&self, node: &Node, data: &Value) -> Result {
        spend(64)?;
        nested(|| self.step(node, data))
    }

    fn evaluate_all(&self, nodes: &[Node], data: &Value) -> Result<Vec<Value>> {
        nodes.iter().map(|node| self.evaluate(node, data)).collect()
    }

    fn for_each(&self, node: &Node, list: &Value) -> Result<Vec<Value>> {
        list.items()?.map(|member| self.evaluate(node, &member?)).collect()
    }

    /// An expression that does not apply to the type of `data` gives null.
    fn step(&self, node: &Node, data: &Value) -> Result {
        Ok(match (node, data) {
            (Node::Current, _) => data.clone(),
            (Node::Literal(value), _) => value.clone(),
            (Node::Field(name), Value::Dict(map)) => map.get_str(name).unwrap_or_default(),
            (Node::Values, Value::Dict(map)) => values(map),
            (Node::Index(at), Value::List(_)) => data.item(&(*at).into())?.unwrap_or_default(),
            (Node::Slice(bounds), Value::List(_)) => data.slice(bounds.clone())?,
            (Node::Flatten, Value::List(list)) => {
                let inner =
                    |it: Value| if let Value::List(_) = it { it.members() } else { Ok(vec![it]) };
                Value::list(list.iter().map(inner).collect::<Result<Vec<_>>>()?.concat())
            }
            (Node::Filter(condition), Value::List(list)) => {
                let mut kept = Vec::new();
                for member in list.iter() {
                    kept.extend(is_true(&self.evaluate(condition, &member)?)?.then_some(member));
                }
                Value::list(kept)
            }
            (Node::Each(each), Value::List(_)) => {
                let all = self.for_each(each, data)?.into_iter();
                Value::list(all.filter(|it| !matches!(it, Value::None)).collect())
            }
            (Node::Then(first, second), _) => {
                self.evaluate(second, &self.evaluate(first, data)?)?
            }
            (Node::List(_) | Node::Map(_), Value::None) => Value::None,
            (Node::List(members), _) => Value::list(self.evaluate_all(members, data)?),
            (Node::Map(entries), _) => {
                let entry = |(key, node): &(String, Node)| {
                    Ok((key.as_str().into(), self.evaluate(node, data)?))
                };
                Dict::new(entries.iter().map(entry).collect::<Result<Vec<_>>>()?, false)?.into()
            }
            (Node::Not(operand), _) => (!is_true(&self.evaluate(operand, data)?)?).into(),
            (Node::Binary(operator, left, right), _) => {
                match (*operator, self.evaluate(left, data)?) {
                    ("||" | "&&", left) if is_true(&left)? == (*operator == "||") => left,
                    ("||" | "&&", _) => self.evaluate(right, data)?,
                    (_, left) => compare(operator, &left, &self.evaluate(right, data)?)?,
                }
            }
            (Node::Call(name, arguments), _) => self.call(name, arguments, data)?,
            (Node::Reference(_), _) => fail!("only map, sort_by, min_by and max_by take `&`"),
            _ => Value::None,
        })
    }

    fn call(&self, name: &str, arguments: &[Node], data: &Value) -> Result {
        let (key, list) = match (name, arguments) {
            ("map", [Node::Reference(key), list])
            | ("sort_by" | "min_by" | "max_by", [list, Node::Reference(key)]) => (key, list),
            _ => return self.call_with_values(name, &self.evaluate_all(arguments, data)?),
        };
        let list @ Value::List(_) = self.evaluate(list, data)? else { return Err(misused(name)) };
        let keys = self.for_each(key, &list)?;
        if name == "map" {
            return Ok(Value::list(keys));
        }
        ordered(name, keys, list.members()?)
    }

    fn call_with_values(&self, name: &str, arguments: &[Value]) -> Result {
        let filter = |name| self.0.filter(name, arguments);
        let is_text = |value: &Value| value.as_str().is_some();
        let is_sequence = |value: &Value| is_text(value) || matches!(value, Value::List(_));
        Ok(match (name, arguments) {
            ("abs", [number]) if is_number(number) => filter("abs")?,
            ("ceil" | "floor", [number]) if is_number(number) => match number {
                Value::Float(it) => {
                    to_number(&if name == "ceil" { it.ceil() } else { it.floor() }.into())?
                }
                whole => whole.clone(),
            },
            ("avg", [Value::List(all)]) if all.is_empty() => Value::None,
            ("avg" | "sum", [Value::List(all)]) if all.iter().all(|it| is_number(&it)) => {
                filter(name)?
            }
            ("contains", [all, part]) if is_sequence(all) => all.contains(part)?.into(),
            ("starts_with" | "ends_with", [text, part])
                if let (Some(text), Some(part)) = (text.as_str(), part.as_str()) =>
            {
                if name == "ends_with" { text.ends_with(part) } else { text.starts_with(part) }
                    .into()
            }
            ("join", [glue, list @ Value::List(all)])
                if is_text(glue) && all.iter().all(|it| is_text(&it)) =>
            {
                self.0.filter("join", &[list.clone(), glue.clone()])?
            }
            ("keys", [Value::Dict(_)]) => filter("list")?,
            ("values", [Value::Dict(map)]) => values(map),
            ("length", [all]) if is_sequence(all) || all.as_dict().is_some() => filter("length")?,
            ("sort" | "min" | "max", [list @ Value::List(_)]) => {
                ordered(name, list.members()?, list.members()?)?
            }
            ("merge", [_, ..]) if arguments.iter().all(|it| it.as_dict().is_some()) => {
                let maps = arguments.iter().filter_map(Value::as_dict);
                spend(64 * maps.clone().map(|map| map.len()).sum::<usize>())?;
                Dict::new(maps.flat_map(|map| map.iter()), false)?.into()
            }
            ("not_null", [_, ..]) => {
                arguments.iter().find(|it| !matches!(it, Value::None)).cloned().unwrap_or_default()
            }
            ("reverse", [all]) if is_sequence(all) => {
                all.slice([().into(), ().into(), Value::Int(-1)])?
            }
            ("to_array", [list @ Value::List(_)]) => list.clone(),
            ("to_array", [_]) => Value::list(arguments.to_vec()),
            ("to_string", [text]) if is_text(text) => text.clone(),
            ("to_string", [_]) => {
                let mut call = self.0.arguments(arguments);
                call.named.push(("separators".into(), Value::tuple([",".into(), ":".into()])));
                super::json::dumps(call, "obj", true)?.into()
            }
            ("to_number", [number]) if is_number(number) => number.clone(),
            ("to_number", [text]) if is_text(text) && parse_float(text)?.is_some() => {
                to_number(text)?
            }
            ("to_number", [_]) => Value::None,
            ("type", [value]) => Value::from(match value {
                Value::Bool(_) => "boolean",
                Value::List(_) => "array",
                Value::Dict(_) => "object",
                _ if is_text(value) => "string",
                _ if is_number(value) => "number",
                _ => "null",
            }),
            _ => return Err(misused(name)),
        })
    }
}

/// Sorts the members by their keys for `sort`, and picks one for `min` and `max`.
fn ordered(name: &str, keys: Vec<Value>, members: Vec<Value>) -> Result {
    if !keys.iter().all(is_number) && !keys.iter().all(|key| key.as_str().is_some()) {
        return Err(misused(name));
    }
    let pairs = Vec::from_iter(keys.into_iter().zip(members));
    let sorted = Value::sorted(pairs, name.starts_with("max"), |(key, _)| Ok(key.clone()))?;
    let mut members = sorted.into_iter().map(|(_, member)| member);
    Ok(match name.starts_with("sort") {
        true => Value::list(members.collect()),
        false => members.next().unwrap_or_default(),
    })
}

fn misused(name: &str) -> Error {
    Error::new(format!("JMESPath has no function `{name}` that takes these arguments"))
}
