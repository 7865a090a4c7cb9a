//! The built-in tests, used with `is`.

use super::Table;
use crate::methods::strings::has_only_case;
use crate::syntax::tree::Comparison;
use crate::value::Number;
use crate::{Arguments, Result, Value};

macro_rules! is {
    ($pattern:pat) => {
        |arguments| Ok(matches!(arguments.one()?, $pattern).into())
    };
}

macro_rules! compares {
    ($comparison:ident) => {
        |arguments| both(arguments, |value, other| value.satisfies(Comparison::$comparison, other))
    };
}

pub(super) const TESTS: Table = &[
    ("defined", |arguments| Ok((!arguments.one()?.is_undefined()).into())),
    ("undefined", is!(Value::Undefined(_) | Value::Blank)),
    ("none", is!(Value::None)),
    ("boolean", is!(Value::Bool(_))),
    ("true", is!(Value::Bool(true))),
    ("false", is!(Value::Bool(false))),
    ("integer", is!(Value::Int(_) | Value::Big(_))),
    ("float", is!(Value::Float(_))),
    ("number", |arguments| Ok(Number::of(&arguments.one()?).is_some().into())),
    ("string", is!(Value::Str(_) | Value::Markup(_))),
    ("escaped", is!(Value::Markup(_))),
    ("mapping", is!(Value::Dict(_))),
    ("sequence", |arguments| {
        let value = arguments.one()?;
        Ok((value.is_indexed() || matches!(value, Value::Dict(_) | Value::Blank)).into())
    }),
    ("iterable", |arguments| Ok(arguments.one()?.usable()?.is_iterable().into())),
    ("callable", |arguments| Ok(arguments.one()?.is_callable().into())),
    ("lower", |arguments| Ok(has_only_case(&arguments.one()?.text()?, char::is_lowercase).into())),
    ("upper", |arguments| Ok(has_only_case(&arguments.one()?.text()?, char::is_uppercase).into())),
    ("odd", |arguments| has_remainder(&arguments.one()?, &Value::Int(2), 1).map(Value::from)),
    ("even", |arguments| has_remainder(&arguments.one()?, &Value::Int(2), 0).map(Value::from)),
    ("divisibleby", |arguments| {
        let [value, divisor] = arguments.bind(["value", "num"])?;
        has_remainder(value.value()?, divisor.value()?, 0).map(Value::from)
    }),
    ("filter", |arguments| {
        let dialect = arguments.dialect;
        Ok(arguments.one()?.as_str().is_some_and(|name| dialect.filter(name).is_ok()).into())
    }),
    ("test", |arguments| {
        let dialect = arguments.dialect;
        Ok(arguments.one()?.as_str().is_some_and(|name| dialect.test(name).is_ok()).into())
    }),
    ("sameas", |arguments| both(arguments, |value, other| Ok(value.is_same(other)))),
    ("in", |arguments| {
        let [value, all] = arguments.bind(["value", "seq"])?;
        all.value()?.contains(value.value()?).map(Value::from)
    }),
    ("==", compares!(Equal)),
    ("eq", compares!(Equal)),
    ("equalto", compares!(Equal)),
    ("!=", compares!(NotEqual)),
    ("ne", compares!(NotEqual)),
    ("<", compares!(Less)),
    ("lt", compares!(Less)),
    ("lessthan", compares!(Less)),
    ("<=", compares!(LessOrEqual)),
    ("le", compares!(LessOrEqual)),
    (">", compares!(Greater)),
    ("gt", compares!(Greater)),
    ("greaterthan", compares!(Greater)),
    (">=", compares!(GreaterOrEqual)),
    ("ge", compares!(GreaterOrEqual)),
];

fn both(arguments: Arguments, test: fn(&Value, &Value) -> Result<bool>) -> Result {
    let [value, other] = arguments.bind(["value", "other"])?;
    test(value.value()?, other.value()?).map(Value::from)
}

fn has_remainder(value: &Value, divisor: &Value, remainder: i64) -> Result<bool> {
    crate::format::modulo(value, divisor)?.equals(&remainder.into())
}
