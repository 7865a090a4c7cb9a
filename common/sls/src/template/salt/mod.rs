//! `salt['module.function']` and `salt.module.function`.
//!
//! Lookups of grains and pillar, and the `portable` functions, work on a template's own lists and
//! maps. All others go to the scope's [`Functions`], with copied arguments.

mod hashutil;
mod lookups;
mod matching;
mod merges;
mod network;
mod paths;
mod portable;
mod random;
mod slsutil;

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use brine_jinja::{Arguments, Error, HostObject, Result, Value, Variables};
use brine_wire::Call;
use brine_wire::value::Value as Data;

pub use self::portable::PortableFunction;
pub(super) use self::slsutil::RENDERER;
use super::PythonSource;
use super::convert::{self, Order};

/// The functions that a template can call through `salt`.
pub trait Functions: Send + Sync {
    fn has(&self, name: &str) -> bool;

    /// Also called for an unknown name, in which case the error says why it is unavailable.
    fn call(&self, call: &Call) -> anyhow::Result<Data>;

    /// Whether a custom module may replace this function. Then [`call`](Self::call) gets it, even if
    /// templates have their own.
    fn may_override(&self, _name: &str) -> bool {
        false
    }

    /// The `py` renderer. Returns what the file's `run()` does.
    fn run_python(&self, _source: &PythonSource<'_>) -> anyhow::Result<Data> {
        anyhow::bail!("the renderer `py` is not supported here")
    }
}

pub(super) struct Salt {
    pub(super) functions: Arc<dyn Functions>,
    /// `grains`, `pillar` and `opts`.
    shared: RefCell<Variables>,
}

impl Salt {
    pub(super) fn new(functions: Arc<dyn Functions>) -> Self {
        Self { functions, shared: RefCell::default() }
    }

    /// The variable `salt`.
    pub(super) fn value(self: &Rc<Self>) -> Value {
        Value::host(Name { salt: Rc::downgrade(self), name: String::new() })
    }

    pub(super) fn share(&self, name: &str, map: Value) {
        self.shared.borrow_mut().insert(name.into(), map);
    }

    fn shared(&self, name: &str) -> Option<Value> {
        self.shared.borrow().get(name).cloned()
    }

    pub(super) fn all_shared(&self) -> Variables {
        self.shared.borrow().clone()
    }

    pub(super) fn upgrade(weak: &Weak<Self>) -> Result<Rc<Self>> {
        weak.upgrade().ok_or_else(|| Error::new("`salt` belongs to a run that has ended"))
    }

    pub(super) fn call(&self, function: &str, arguments: Arguments) -> Result {
        if !self.functions.may_override(function) {
            if let Some(portable) = PortableFunction::find(function) {
                return (portable.run)(arguments);
            }
            if let Some(answer) = lookups::try_call(self, function, &arguments)? {
                return Ok(answer);
            }
        }
        let argument = |value| convert::to_data(value).map(Into::into);
        let named =
            arguments.named.iter().map(|(name, value)| Ok((name.to_string(), argument(value)?)));
        let answer = self.call_host(&Call {
            function: function.into(),
            args: arguments.positional.iter().map(argument).collect::<Result<_>>()?,
            kwargs: named.collect::<Result<_>>()?,
        })?;
        if lookups::may_change_grains(function) {
            self.share(
                "grains",
                self.call_host(&Call { function: "grains.items".into(), ..Call::default() })?,
            );
        }
        Ok(answer)
    }

    fn call_host(&self, call: &Call) -> Result {
        let answer = self.functions.call(call).map_err(|error| Error::new(format!("{error:#}")))?;
        let order =
            if lookups::returns_pillar(self, call) { Order::Insertion } else { Order::Sorted };
        convert::from_data_metered(&answer, order)
    }
}

/// `salt` itself, a module or a function, depending on the number of parts in the name.
struct Name {
    salt: Weak<Salt>,
    name: String,
}

impl HostObject for Name {
    fn get(&self, part: &str) -> Option<Value> {
        let name = if self.name.is_empty() { part.into() } else { format!("{}.{part}", self.name) };
        let salt = self.salt.upgrade()?;
        if !name.contains('.')
            || salt.functions.has(&name)
            || PortableFunction::find(&name).is_some()
        {
            return Some(Value::host(Self { salt: self.salt.clone(), name }));
        }
        let why = salt.functions.call(&Call { function: name.clone(), ..Call::default() }).err()?;
        let why = format!("{why:#}");
        let separator = if why.ends_with(['.', '?']) { "" } else { ":" };
        Some(Value::Undefined(format!("{why}{separator} `salt['{name}']`").into()))
    }

    fn call(&self, arguments: Arguments) -> Result {
        if self.name != "get" {
            return Salt::upgrade(&self.salt)?.call(&self.name, arguments);
        }
        let [name, default] = arguments.bind(["key", "default"])?;
        let root = Self { salt: self.salt.clone(), name: String::new() };
        let is_function = name.text()?.contains('.');
        let found = root.get(name.text()?).filter(|it| is_function && !it.is_undefined());
        Ok(found.unwrap_or_else(|| default.or(())))
    }
}
