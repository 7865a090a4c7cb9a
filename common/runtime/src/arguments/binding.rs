//! Binds a call's arguments to the fields of a struct, by Python's rules for parameters.

use brine_wire::value::{Key, Map, Value};
use brine_wire::{Argument, Call};
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, DeserializeOwned, DeserializeSeed, Error as _, IntoDeserializer, Visitor};
use serde::{Deserialize, Deserializer, Serialize, forward_to_deserialize_any};

use crate::spelling;
use crate::yaml::{Mismatch, Node};

const REST: &str = "args";
const KEYWORDS: &str = "kwargs";

/// The type of a field named `args`, which collects the remaining positional arguments. Later
/// fields are keyword-only.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
pub struct Rest(pub Vec<Argument>);

/// The type of a field named `kwargs`, which collects the keywords that match no other field.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
pub struct Keywords(pub Vec<(String, Argument)>);

/// The arguments do not fit the function's parameters.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{function}: {problem}")]
pub struct ArgumentError {
    function: String,
    problem: String,
}

/// Fills `T`'s fields from positional arguments in declaration order, and from keywords by name. A
/// string field gets the argument as it was typed.
///
/// `T` is a struct that derives `Deserialize`. It cannot use `flatten` or `alias`, with which serde
/// no longer lists one name per field.
pub fn bind<T: DeserializeOwned>(call: &Call) -> Result<T, ArgumentError> {
    let fail = |problem| ArgumentError { function: call.function.clone(), problem };
    let fields = names::<T>();
    let given = assign(call, fields).map_err(fail)?;
    let bound = match fields {
        // Null deserializes as both an empty struct and a unit.
        [] => T::deserialize(&Node::from(&Value::Null)),
        _ => T::deserialize(MapAccessDeserializer::new(Fields(given))),
    };
    bound.map_err(|why| match why.path.as_str() {
        "" => fail(format!("{why}; the arguments are `{}`", fields.join("`, `"))),
        path => fail(format!("argument `{path}`: {why}")),
    })
}

/// Fills `T`'s fields by name only, as for a state. `args` and `kwargs` are not special here, and a
/// `T` with no named fields receives every argument.
pub fn bind_named<T: DeserializeOwned>(function: &str, given: &Map) -> Result<T, ArgumentError> {
    let fail = |problem| ArgumentError { function: function.into(), problem };
    let fields = names::<T>();
    let is_unknown = |name: &&Key| !fields.is_empty() && !fields.contains(&name.as_str());
    if let Some(name) = given.keys().find(is_unknown) {
        let advice = spelling::suggestion(name, fields);
        return Err(fail(format!("the argument `{name}` is not supported; {advice}")));
    }
    T::deserialize(&Node::from(&Value::Object(given.clone()))).map_err(|why| {
        fail(match why.path.strip_prefix('.') {
            Some(path) => format!("argument `{path}`: {why}"),
            None => why.to_string(),
        })
    })
}

/// The names of `T`'s fields, in order.
pub fn names<T: DeserializeOwned>() -> &'static [&'static str] {
    let mut fields: &[&str] = &[];
    let _ = T::deserialize(FieldNames(&mut fields));
    fields
}

enum FieldValue<'a> {
    One(&'a Argument),
    Rest(&'a [Argument]),
    Keywords(Vec<&'a (String, Argument)>),
}

fn assign<'a>(
    call: &'a Call,
    fields: &[&'a str],
) -> Result<Vec<(&'a str, FieldValue<'a>)>, String> {
    let is_named = |field: &&str| ![REST, KEYWORDS].contains(field);
    let named: Vec<_> = fields.iter().copied().filter(is_named).collect();
    let positions = fields.iter().copied().take_while(is_named);
    let mut given: Vec<_> = positions.zip(call.args.iter().map(FieldValue::One)).collect();

    let taken = given.len();
    if fields.contains(&REST) {
        given.push((REST, FieldValue::Rest(&call.args[taken..])));
    } else if taken < call.args.len() {
        let count = call.args.len();
        return Err(match &fields[..taken] {
            [] => format!("it takes no positional argument, and got {count}"),
            most => format!(
                "too many arguments: it takes `{}`, and got {count}; quote text that contains spaces",
                most.join("`, `")
            ),
        });
    }

    let mut unknown = Vec::new();
    for keyword @ (name, argument) in &call.kwargs {
        if !named.contains(&name.as_str()) {
            unknown.push(keyword);
        } else if given.iter().any(|(field, _)| field == name) {
            return Err(format!("argument `{name}` is given twice"));
        } else {
            given.push((name, FieldValue::One(argument)));
        }
    }
    if fields.contains(&KEYWORDS) {
        given.push((KEYWORDS, FieldValue::Keywords(unknown)));
    } else if let Some((name, _)) = unknown.first() {
        return Err(format!("unknown argument `{name}`; {}", spelling::suggestion(name, &named)));
    }
    Ok(given)
}

/// Yields the fields from last to first.
struct Fields<'a>(Vec<(&'a str, FieldValue<'a>)>);

impl<'de> de::MapAccess<'de> for Fields<'_> {
    type Error = Mismatch;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Mismatch> {
        self.0.last().map(|(name, _)| seed.deserialize(name.into_deserializer())).transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Mismatch> {
        let (name, given) = self.0.pop().ok_or_else(|| Mismatch::custom("a value has no name"))?;
        let value = match given {
            FieldValue::One(Argument { value, typed }) => {
                let node = Node::from(value);
                seed.deserialize(&Node { written: typed.clone().or(node.written), ..node })
            }
            FieldValue::Rest(arguments) => deserialize_via_value(arguments, seed),
            FieldValue::Keywords(keywords) => deserialize_via_value(keywords, seed),
        };
        value.map_err(|why| why.inside(name, None))
    }
}

/// The field's type is not known here, so the arguments must be copied through serde.
fn deserialize_via_value<'de, S: DeserializeSeed<'de>>(
    arguments: impl Serialize,
    seed: S,
) -> Result<S::Value, Mismatch> {
    brine_wire::value::to_value(arguments)
        .and_then(|all| seed.deserialize(all))
        .map_err(Mismatch::custom)
}

/// A deserializer that records a struct's field names, and then fails.
struct FieldNames<'a>(&'a mut &'static [&'static str]);

impl<'de> Deserializer<'de> for FieldNames<'_> {
    type Error = Mismatch;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Mismatch> {
        Err(Mismatch::custom("only the names are wanted"))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Mismatch> {
        *self.0 = fields;
        self.deserialize_any(visitor)
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option
        unit unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use brine_wire::MinionId;
    use brine_wire::value::json;

    use super::*;
    use crate::arguments::parse;

    #[derive(Debug, PartialEq, Deserialize)]
    struct Run {
        cmd: String,
        #[serde(rename = "type")]
        minion: Option<MinionId>,
        #[serde(default)]
        timeout: u16,
        #[serde(default)]
        env: BTreeMap<String, String>,
    }

    #[derive(Debug, Deserialize)]
    struct Open {
        first: Value,
        args: Rest,
        flag: Option<bool>,
        kwargs: Keywords,
    }

    #[derive(Debug, Deserialize)]
    struct Nothing {}

    fn bound<T: DeserializeOwned>(words: &[&str]) -> Result<T, String> {
        let words: Vec<_> = words.iter().map(|&word| word.to_owned()).collect();
        bind(&parse("f", &words)).map_err(|error| error.to_string())
    }

    #[test]
    fn fields_are_filled_by_position_and_by_name() {
        let expected = Run {
            cmd: "ls".into(),
            minion: "007".parse().ok(),
            timeout: 5,
            env: [("A".into(), "1".into())].into(),
        };
        assert_eq!(bound(&["timeout=5", "ls", "007", "env={A: 1}"]), Ok(expected));
        assert_eq!(bound::<Run>(&["ls", "type=None"]).unwrap().minion, None);
        assert_eq!(names::<Run>(), ["cmd", "type", "timeout", "env"]);
        assert!(bound::<Nothing>(&[]).is_ok());
    }

    #[test]
    fn a_field_that_wants_text_gets_what_was_typed() {
        for word in ["true", "1.10", "None", "12:30", "[ -f x ]", "{a}"] {
            assert_eq!(bound::<Run>(&[word]).unwrap().cmd, word);
        }
    }

    #[test]
    fn args_and_kwargs_take_what_is_left() {
        let open: Open = bound(&["None", "02", "~", "flag=yes", "args=x"]).unwrap();
        assert_eq!((open.first, open.flag), (Value::Null, Some(true)));
        assert_eq!(open.args.0, parse("f", &["02".into(), "~".into()]).args);
        assert_eq!(open.kwargs.0, [("args".into(), json!("x").into())]);
    }

    #[test]
    fn an_error_names_the_function_and_the_argument() {
        let problem = |words: &[&str]| bound::<Run>(words).unwrap_err();
        assert_eq!(
            problem(&["a", "timout=1"]),
            "f: unknown argument `timout`; did you mean `timeout`?"
        );
        assert_eq!(problem(&["a", "cmd=b"]), "f: argument `cmd` is given twice");
        assert_eq!(
            problem(&["a", "env={A: []}"]),
            "f: argument `env.A`: expected text, found a list"
        );
        assert!(problem(&[]).starts_with("f: `cmd` is missing"));
        assert!(problem(&["a"; 5]).starts_with("f: too many arguments"));
        assert_eq!(
            bound::<Nothing>(&["a"]).unwrap_err(),
            "f: it takes no positional argument, and got 1"
        );
    }
}
