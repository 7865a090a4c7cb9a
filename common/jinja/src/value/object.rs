//! The values that are not plain data.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::{Dict, Items, List, Value};
use crate::{Arguments, Builtin, Result, fail, limits};

/// A value provided by the embedding program.
pub trait HostObject {
    /// Its attribute or item of this name.
    fn get(&self, name: &str) -> Option<Value>;

    fn call(&self, arguments: Arguments) -> Result;
}

/// A method. Its first argument is the receiver.
pub(crate) type Method = fn(&Value, Arguments) -> Result;

/// An object that refers to the state of a render: a macro, a loop, a block or a template.
pub(crate) trait RenderObject: Any {
    /// The name of the type in messages.
    fn kind(&self) -> &'static str;

    fn attribute(&self, name: &str) -> Result<Option<Value>>;

    fn method(&self, _name: &str) -> Option<Method> {
        None
    }

    fn as_callable(&self) -> Option<&dyn Callable> {
        None
    }

    /// Only a loop has a length, and only a loop counts as iterable.
    fn is_loop(&self) -> bool {
        false
    }

    fn length(&self) -> Option<Result<usize>> {
        None
    }

    /// The name and the output of an imported template.
    fn as_module(&self) -> Option<(&str, &str)> {
        None
    }
}

pub(crate) trait Callable {
    fn call(&self, arguments: Arguments) -> Result;
}

#[expect(private_interfaces, reason = "the type is opaque outside this crate")]
pub enum Object {
    Bytes(Box<[u8]>),
    Range(Range),
    /// `keys()`, `values()` or `items()`
    View(Part, Rc<Dict>),
    /// Its members are the keys.
    Set(Rc<Dict>),
    /// A lazy sequence, which can be read once.
    Iterator(Lazy),
    /// A key and its list, from `groupby`.
    Group(List),
    Namespace(Rc<Dict>),
    Cycler(List, Cell<usize>),
    /// A separator, and whether it has been called.
    Joiner(List, Cell<bool>),
    Function(Builtin),
    /// A bound method. The list's only member is the receiver.
    Method(Method, List),
    Render(Box<dyn RenderObject>),
    Host(Box<dyn HostObject>),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Part {
    Keys,
    Values,
    Items,
}

#[derive(Clone, Copy)]
pub(crate) struct Range {
    pub(crate) start: i64,
    pub(crate) stop: i64,
    pub(crate) step: i64,
}

impl Range {
    pub(crate) fn len(self) -> i128 {
        let [start, stop, step] = [self.start, self.stop, self.step].map(i128::from);
        ((stop - start + step - step.signum()) / step).max(0)
    }

    pub(crate) fn get(self, index: usize) -> Option<i64> {
        let number = i128::from(self.start) + i128::from(self.step) * index as i128;
        ((index as i128) < self.len()).then_some(number as i64)
    }
}

pub(crate) struct Lazy(RefCell<Option<Items>>);

impl Lazy {
    pub(crate) fn new(items: Items) -> Self {
        Self(Some(items).into())
    }

    pub(crate) fn next(&self) -> Result<Option<Value>> {
        let Ok(mut items) = self.0.try_borrow_mut() else { fail!("a lazy sequence reads itself") };
        limits::nested(|| items.as_mut().and_then(Iterator::next).transpose())
    }

    /// Returns the remaining items without consuming them, by buffering them.
    pub(crate) fn remaining(&self) -> Result<Vec<Value>> {
        let rest = std::iter::from_fn(|| self.next().transpose()).collect::<Result<Vec<_>>>()?;
        crate::spend(rest.len() * size_of::<Value>())?;
        self.0.replace(Some(Box::new(rest.clone().into_iter().map(Ok))));
        Ok(rest)
    }
}

impl Drop for Lazy {
    fn drop(&mut self) {
        limits::with_stack(|| drop(self.0.take()));
    }
}

impl Object {
    pub(super) fn kind(&self) -> &'static str {
        match self {
            Self::Bytes(_) => "bytes",
            Self::Range(_) => "a range",
            Self::View(..) => "a view of a map",
            Self::Set(_) => "a set",
            Self::Iterator(_) => "a lazy sequence",
            Self::Group(_) => "a tuple",
            Self::Namespace(_) => "a namespace",
            Self::Cycler(..) => "a cycler",
            Self::Joiner(..) | Self::Function(_) | Self::Host(_) => "a function",
            Self::Method(..) => "a method",
            Self::Render(object) => object.kind(),
        }
    }
}

impl Value {
    pub fn host(object: impl HostObject + 'static) -> Self {
        Object::Host(Box::new(object)).into()
    }

    pub(crate) fn render_object(object: impl RenderObject) -> Self {
        Object::Render(Box::new(object)).into()
    }

    pub(crate) fn as_render_object(&self) -> Option<&dyn RenderObject> {
        if let Object::Render(object) = self.as_object()? { Some(&**object) } else { None }
    }

    pub fn lazy(items: impl Iterator<Item = Result> + 'static) -> Self {
        Object::Iterator(Lazy::new(Box::new(items))).into()
    }

    /// Python's set order is arbitrary. Here it is insertion order.
    pub fn set(members: Vec<Self>) -> Result {
        let keys = Dict::new(members.into_iter().map(|member| (member, Self::None)), false)?;
        Ok(Object::Set(Rc::new(keys)).into())
    }

    pub fn bytes(bytes: impl Into<Box<[u8]>>) -> Self {
        Object::Bytes(bytes.into()).into()
    }

    pub fn as_bytes(&self) -> Option<&[u8]> {
        if let Some(Object::Bytes(bytes)) = self.as_object() { Some(bytes) } else { None }
    }

    pub fn is_lazy(&self) -> bool {
        matches!(self.as_object(), Some(Object::Iterator(_)))
    }

    pub fn is_set(&self) -> bool {
        matches!(self.as_object(), Some(Object::Set(_)))
    }

    pub(crate) fn is_callable(&self) -> bool {
        use Object::{Function, Host, Joiner, Method, Render};
        match self.as_object() {
            Some(Function(_) | Method(..) | Joiner(..) | Host(_)) => true,
            Some(Render(object)) => object.as_callable().is_some(),
            _ => self.is_undefined(),
        }
    }

    pub fn call(&self, arguments: Arguments) -> Result {
        match self.as_object() {
            Some(Object::Function(function)) => function(arguments),
            Some(Object::Method(method, owner)) => {
                let owner = owner.get(0).unwrap_or_default();
                owner.charge_scan().and_then(|()| method(&owner, arguments))
            }
            Some(Object::Render(object)) if let Some(callable) = object.as_callable() => {
                callable.call(arguments)
            }
            Some(Object::Host(host)) => host.call(arguments),
            Some(Object::Joiner(separator, is_used)) => {
                arguments.bind([])?;
                Ok(separator.get(0).filter(|_| is_used.replace(true)).unwrap_or_else(|| "".into()))
            }
            _ => Err(self.mismatch(format_args!("{} cannot be called", self.kind()))),
        }
    }
}
