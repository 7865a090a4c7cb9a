//! Binds call arguments as Python does, by position or by name.

use std::rc::Rc;

use super::caller::CallContext;
use crate::{Dialect, Error, Result, Text, Value, fail};

/// A filter, a test or a function. The input of a filter or a test is its first argument.
pub type Builtin = fn(Arguments) -> Result;

#[derive(Clone)]
pub struct Arguments {
    pub positional: Vec<Value>,
    pub named: Vec<(Text, Value)>,
    pub(crate) dialect: &'static Dialect,
    /// Whether the call is inside `{% autoescape true %}`.
    pub(crate) autoescape: bool,
    pub(crate) context: Rc<dyn CallContext>,
}

impl Arguments {
    pub fn bind<const N: usize>(self, names: [&'static str; N]) -> Result<[Argument; N]> {
        if self.positional.len() > N {
            fail!("too many arguments; expected ({})", names.join(", "));
        }
        let mut positional = self.positional.into_iter();
        let mut bound = names.map(|name| Argument { name, given: positional.next() });
        for (name, value) in self.named {
            match bound.iter_mut().find(|argument| argument.name == &*name) {
                Some(Argument { given: given @ None, .. }) => *given = Some(value),
                Some(_) => fail!("the argument `{name}` is given twice"),
                None => fail!("the argument `{name}` is not supported"),
            }
        }
        Ok(bound)
    }

    /// Binds exactly one argument, and returns it.
    pub fn one(self) -> Result {
        let [value] = self.bind(["value"])?;
        value.take()
    }

    /// Removes the first positional argument.
    pub fn shift(&mut self, name: &str) -> Result {
        if self.positional.is_empty() {
            fail!("the argument `{name}` is missing");
        }
        Ok(self.positional.remove(0))
    }

    pub fn remove_named(&mut self, name: &str) -> Option<Value> {
        let place = self.named.iter().position(|(given, _)| &**given == name)?;
        Some(self.named.remove(place).1)
    }

    /// Returns a copy with `first` prepended to the positional arguments.
    pub(crate) fn with_first(&self, first: Value) -> Self {
        let mut arguments = self.clone();
        arguments.positional.insert(0, first);
        arguments
    }

    /// Returns the positional arguments, and fails if there are named ones.
    pub fn only_positional(self) -> Result<Vec<Value>> {
        match self.named.first() {
            Some((name, _)) => fail!("the argument `{name}` is not supported"),
            None => Ok(self.positional),
        }
    }
}

pub struct Argument {
    name: &'static str,
    given: Option<Value>,
}

impl Argument {
    /// The value of a required argument. It may be undefined.
    pub fn value(&self) -> Result<&Value> {
        self.given.as_ref().ok_or_else(|| self.missing())
    }

    pub fn take(mut self) -> Result {
        self.given.take().ok_or_else(|| self.missing())
    }

    pub fn or(&self, default: impl Into<Value>) -> Value {
        self.given.clone().unwrap_or_else(|| default.into())
    }

    pub fn is_given(&self) -> bool {
        self.given.is_some()
    }

    /// The argument, unless it is absent or `None`.
    pub fn non_none(&self) -> Option<&Self> {
        (!matches!(self.given, None | Some(Value::None))).then_some(self)
    }

    pub fn flag(&self, default: bool) -> Result<bool> {
        self.given.as_ref().map_or(Ok(default), Value::is_true)
    }

    /// The `reverse` of a sort, for which Python takes only a boolean or a whole number.
    pub(crate) fn sort_flag(&self) -> Result<bool> {
        if !matches!(self.given, None | Some(Value::Bool(_) | Value::Int(_))) {
            crate::note_difference("a `reverse` that is not a boolean, which fails in Salt");
        }
        self.flag(false)
    }

    pub fn text(&self) -> Result<&str> {
        self.value()?.as_str().ok_or_else(|| self.expected("text"))
    }

    pub fn text_or<'a>(&'a self, default: &'a str) -> Result<&'a str> {
        if self.is_given() { self.text() } else { Ok(default) }
    }

    pub fn integer(&self) -> Result<i64> {
        self.value()?.as_i64().ok_or_else(|| self.expected("a whole number of up to 64 bits"))
    }

    pub fn integer_or(&self, default: i64) -> Result<i64> {
        if self.is_given() { self.integer() } else { Ok(default) }
    }

    pub fn expected(&self, what: &str) -> Error {
        let given = self.or(());
        given.mismatch(format_args!("`{}` must be {what}, and is {}", self.name, given.kind()))
    }

    fn missing(&self) -> Error {
        Error::new(format!("the argument `{}` is missing", self.name))
    }
}
