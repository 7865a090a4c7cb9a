//! Python's values, as far as a sandboxed template can observe them.

mod access;
pub(crate) mod arguments;
mod arithmetic;
pub(crate) mod caller;
mod compare;
mod containers;
pub(crate) mod dialect;
mod iteration;
mod object;
mod repr;

use std::fmt::Display;
use std::rc::Rc;
use std::sync::Arc;

pub(crate) use arithmetic::Number;
pub use containers::{Dict, List};
pub(crate) use iteration::Items;
use num_bigint::BigInt;
pub use object::HostObject;
pub(crate) use object::{Callable, Lazy, Method, Object, Part, Range, RenderObject};

use crate::{Error, Text, fail, limits, spend, text};

/// The result of an evaluation.
pub type Result<T = Value> = crate::error::Result<T>;

#[derive(Clone, Default)]
pub enum Value {
    /// An undefined value. Almost any use is an error, which names it by this text.
    Undefined(Text),
    /// The result of `x if y` when `y` is false: undefined, but usable as an empty string or list.
    Blank,
    #[default]
    None,
    Bool(bool),
    Int(i64),
    /// An integer beyond 64 bits.
    Big(Rc<BigInt>),
    Float(f64),
    Str(Text),
    /// Text that counts as HTML, so that plain text is escaped when it is joined to it.
    Markup(Text),
    List(Rc<List>),
    Tuple(Rc<List>),
    Dict(Rc<Dict>),
    Object(Rc<Object>),
}

impl Value {
    pub fn list(members: Vec<Self>) -> Self {
        Self::List(Rc::new(List::new(members)))
    }

    pub fn tuple(members: impl Into<Vec<Self>>) -> Self {
        Self::Tuple(Rc::new(List::new(members.into())))
    }

    pub fn big(number: BigInt) -> Result {
        if number.bits() > limits::INTEGER_BITS {
            fail!("a number has more than the limit of 4300 digits");
        }
        Ok(i64::try_from(&number).map_or_else(|_| Self::Big(Rc::new(number)), Self::Int))
    }

    /// The type's name in error messages.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Undefined(_) | Self::Blank => "undefined",
            Self::None => "None",
            Self::Bool(_) => "a boolean",
            Self::Int(_) | Self::Big(_) => "a whole number",
            Self::Float(_) => "a decimal number",
            Self::Str(_) | Self::Markup(_) => "text",
            Self::List(_) => "a list",
            Self::Tuple(_) => "a tuple",
            Self::Dict(_) => "a map",
            Self::Object(object) => object.kind(),
        }
    }

    /// The error for an operation that this type does not support. For an undefined value, it
    /// reports that instead.
    pub fn mismatch(&self, problem: impl Display) -> Error {
        Error::new(match self {
            Self::Undefined(subject) => format!("{subject} is undefined"),
            Self::Blank => "an `if` without an `else` was false, and gave no value".into(),
            _ => problem.to_string(),
        })
    }

    pub fn is_undefined(&self) -> bool {
        matches!(self, Self::Undefined(_) | Self::Blank)
    }

    pub fn defined(&self) -> Result<&Self> {
        if self.is_undefined() { Err(self.mismatch("")) } else { Ok(self) }
    }

    /// As [`defined`](Self::defined), but [`Blank`](Self::Blank) passes.
    pub(crate) fn usable(&self) -> Result<&Self> {
        if matches!(self, Self::Undefined(_)) { self.defined() } else { Ok(self) }
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Self::Str(text) | Self::Markup(text) = self { Some(text) } else { None }
    }

    /// A boolean is 0 or 1.
    pub fn as_i64(&self) -> Option<i64> {
        match self {
            Self::Int(number) => Some(*number),
            Self::Bool(flag) => Some((*flag).into()),
            _ => None,
        }
    }

    pub fn as_dict(&self) -> Option<&Rc<Dict>> {
        if let Self::Dict(dict) = self { Some(dict) } else { None }
    }

    pub(crate) fn as_object(&self) -> Option<&Object> {
        if let Self::Object(object) = self { Some(object) } else { None }
    }

    /// The members of a tuple, or of a group, which is one.
    pub(crate) fn as_tuple(&self) -> Option<&List> {
        match (self, self.as_object()) {
            (Self::Tuple(members), _) => Some(members),
            (_, Some(Object::Group(pair))) => Some(pair),
            _ => None,
        }
    }

    /// The members of a list or a tuple.
    pub fn as_sequence(&self) -> Option<&List> {
        if let Self::List(members) = self { Some(members) } else { self.as_tuple() }
    }

    /// The name and the output of an imported template.
    pub fn as_module(&self) -> Option<(&str, &str)> {
        self.as_render_object()?.as_module()
    }

    /// `bool(value)`
    pub fn is_true(&self) -> Result<bool> {
        Ok(match self.usable()? {
            Self::None => false,
            Self::Bool(flag) => *flag,
            Self::Int(number) => *number != 0,
            Self::Float(number) => *number != 0.0,
            Self::Str(text) | Self::Markup(text) => !text.is_empty(),
            other => other.size() != Some(0),
        })
    }

    /// Wraps `text` as the same string type as `self`: plain or markup.
    pub(crate) fn same_kind(&self, text: impl Into<Text>) -> Self {
        if matches!(self, Self::Markup(_)) {
            Self::Markup(text.into())
        } else {
            Self::Str(text.into())
        }
    }

    /// As text. Markup stays markup.
    pub(crate) fn stringified(&self) -> Result {
        Ok(self.same_kind(self.text()?))
    }

    /// As HTML.
    pub(crate) fn escaped(&self) -> Result<Text> {
        match self {
            Self::Markup(html) => Ok(html.clone()),
            _ if let Some((_, html)) = self.as_module() => Ok(html.into()),
            _ => Ok(text::html_escaped(&self.text()?).into()),
        }
    }

    /// Charges for the top level of a newly created value.
    pub(crate) fn charged(self) -> Result {
        spend(self.unshared_bytes()).map(|()| self)
    }

    /// Drops a consumed or replaced value and refunds its cost, so that a string or list can be
    /// built by repeated appending.
    pub(crate) fn release(self) {
        if matches!(self, Self::Str(_) | Self::List(_)) {
            limits::refund(self.unshared_bytes());
        }
    }

    fn unshared_bytes(&self) -> usize {
        match self {
            Self::Str(text) | Self::Markup(text) if Arc::strong_count(text) == 1 => text.len(),
            Self::List(list) | Self::Tuple(list) if Rc::strong_count(list) == 1 => {
                list.len() * size_of::<Self>()
            }
            Self::Dict(dict) if Rc::strong_count(dict) == 1 => dict.len() * limits::STEP,
            Self::Big(number) => number.bits() as usize,
            _ if let Some(bytes) = self.as_bytes() => bytes.len(),
            _ => 0,
        }
    }
}

macro_rules! conversions {
    ($($from:ty => $convert:expr;)*) => {$(
        impl From<$from> for Value {
            fn from(from: $from) -> Self {
                let convert: fn($from) -> Self = $convert;
                convert(from)
            }
        }
    )*};
}

conversions! {
    () => |()| Self::None;
    bool => Self::Bool;
    i64 => Self::Int;
    usize => |number| Self::Int(number as i64);
    f64 => Self::Float;
    &str => |text| Self::Str(text.into());
    String => |text| Self::Str(text.into());
    Text => Self::Str;
    Dict => |dict| Self::Dict(Rc::new(dict));
    Object => |object| Self::Object(Rc::new(object));
}
