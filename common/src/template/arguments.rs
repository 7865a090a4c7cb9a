//! Arguments as Python binds them: each by position or by name.

use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{State, Value};

use super::Result;
use super::error::fault;

/// A filter or a function. Keywords come last, in one value.
pub(super) type Callable = fn(&mut State<'_, '_>, &[Value]) -> Result;

pub(super) fn adapt(
    callable: Callable,
) -> impl Fn(&mut State<'_, '_>, Rest<ValueOrKwargs>) -> Result + Send + Sync {
    move |state, arguments| callable(state, &arguments.into_values())
}

/// The positional arguments, and the named ones.
pub(super) fn split(arguments: &[Value]) -> (&[Value], Vec<(Value, Value)>) {
    match arguments.split_last() {
        Some((last, positional)) if last.is_kwargs() => {
            (positional, entries(last).unwrap_or_default())
        }
        _ => (arguments, Vec::new()),
    }
}

pub(super) fn bind<const N: usize>(
    arguments: &[Value],
    names: [&'static str; N],
) -> Result<[Argument; N]> {
    let (positional, named) = split(arguments);
    if positional.len() > N {
        return Err(fault(format!("too many arguments; expected ({})", names.join(", "))));
    }
    let mut positional = positional.iter().cloned();
    let mut bound = names.map(|name| Argument { name, given: positional.next() });
    for (name, value) in named {
        match bound.iter_mut().find(|argument| Some(argument.name) == name.as_str()) {
            Some(Argument { given: given @ None, .. }) => *given = Some(value),
            Some(_) => return Err(fault(format!("the argument `{name}` is given twice"))),
            None => return Err(fault(format!("the argument `{name}` is not supported"))),
        }
    }
    Ok(bound)
}

pub(super) struct Argument {
    name: &'static str,
    given: Option<Value>,
}

impl Argument {
    /// A value that must be given, and be defined.
    pub(super) fn value(&self) -> Result<&Value> {
        match &self.given {
            Some(value) if value.is_undefined() => Err(super::error::undefined(value)),
            Some(value) => Ok(value),
            None => Err(fault(format!("the argument `{}` is missing", self.name))),
        }
    }

    /// What was given, even if that is undefined.
    pub(super) fn or(&self, default: impl Into<Value>) -> Value {
        self.given.clone().unwrap_or_else(|| default.into())
    }

    /// The argument, unless it is absent or `None`.
    pub(super) fn some(&self) -> Option<&Self> {
        self.given.as_ref().is_some_and(|value| !value.is_none()).then_some(self)
    }

    pub(super) fn is_given(&self) -> bool {
        self.given.is_some()
    }

    pub(super) fn flag(&self, default: bool) -> bool {
        self.given.as_ref().map_or(default, Value::is_true)
    }

    pub(super) fn text(&self) -> Result<&str> {
        self.value()?.as_str().ok_or_else(|| self.expected("text"))
    }

    pub(super) fn text_or<'a>(&'a self, default: &'a str) -> Result<&'a str> {
        self.some().map_or(Ok(default), Self::text)
    }

    pub(super) fn integer(&self) -> Result<i64> {
        self.value()?.as_i64().ok_or_else(|| self.expected("a whole number"))
    }

    pub(super) fn integer_or(&self, default: i64) -> Result<i64> {
        self.some().map_or(Ok(default), Self::integer)
    }

    /// A number of characters to make, which is paid for in steps before they are made.
    pub(super) fn width_or(&self, default: i64, state: &State<'_, '_>) -> Result<usize> {
        let width = self.integer_or(default)?.max(0).unsigned_abs();
        state.consume_fuel(width / 64).map(|()| width as usize)
    }

    pub(super) fn members(&self, state: &State<'_, '_>) -> Result<Vec<Value>> {
        if self.value()?.is_none() {
            return Err(self.expected("a list"));
        }
        let members = self.value()?.try_iter()?.checked();
        members.map(|member| state.consume_fuel(1).and(member)).collect()
    }

    pub(super) fn expected(&self, what: &str) -> minijinja::Error {
        let kind = self.or(()).kind();
        fault(format!("`{}` must be {what}, and is of the kind {kind}", self.name))
    }
}

/// The entries of a map, or `None` for anything else.
pub(super) fn entries(value: &Value) -> Option<Vec<(Value, Value)>> {
    let map = value.as_object().filter(|_| value.kind() == ValueKind::Map)?;
    Some(map.try_iter_pairs()?.collect())
}
