//! Lists and maps, which are mutable and shared. None is borrowed while template code runs.

use std::cell::{Cell, RefCell};
use std::hash::{Hash, Hasher};
use std::rc::Rc;

use indexmap::{Equivalent, IndexMap};

use super::{Number, Object, Value};
use crate::cycles::{self, Clear};
use crate::{Result, limits, nested, spend};

#[derive(Default)]
pub struct List {
    members: RefCell<Vec<Value>>,
    is_tracked: Cell<bool>,
}

impl List {
    pub(crate) fn new(members: Vec<Value>) -> Self {
        Self { members: members.into(), is_tracked: false.into() }
    }

    pub fn len(&self) -> usize {
        self.members.borrow().len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn get(&self, index: usize) -> Option<Value> {
        self.members.borrow().get(index).cloned()
    }

    /// Iterates by index, so it sees changes made during iteration.
    pub fn iter(&self) -> impl Iterator<Item = Value> {
        (0..).map_while(|index| self.get(index))
    }

    /// Mutates the list. `change` must not inspect any value, since the list is borrowed.
    pub fn change<T>(self: &Rc<Self>, change: impl FnOnce(&mut Vec<Value>) -> T) -> T {
        if !self.is_tracked.replace(true) {
            cycles::track(self);
        }
        change(&mut self.members.borrow_mut())
    }
}

type Entries = IndexMap<Key, Value, foldhash::fast::RandomState>;

#[derive(Default)]
pub struct Dict {
    entries: RefCell<Entries>,
    is_tracked: Cell<bool>,
    /// It is an `OrderedDict`: `yaml` does not sort it.
    pub is_ordered: bool,
}

impl Dict {
    pub fn new(
        entries: impl IntoIterator<Item = (Value, Value)>,
        is_ordered: bool,
    ) -> Result<Self> {
        let entries = entries.into_iter().map(|(key, value)| Ok((Key::new(key)?, value)));
        let entries = entries.collect::<Result<Entries>>()?.into();
        Ok(Self { entries, is_tracked: false.into(), is_ordered })
    }

    pub fn len(&self) -> usize {
        self.entries.borrow().len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn get(&self, key: &Value) -> Result<Option<Value>> {
        match key.as_str() {
            Some(text) => Ok(self.get_str(text)),
            None => Ok(self.entries.borrow().get(&Key::new(key.clone())?).cloned()),
        }
    }

    pub fn get_str(&self, key: &str) -> Option<Value> {
        self.entries.borrow().get(key).cloned()
    }

    pub(crate) fn entry_at(&self, index: usize) -> Option<(Value, Value)> {
        self.entries.borrow().get_index(index).map(|(key, value)| (key.0.clone(), value.clone()))
    }

    pub fn iter(&self) -> impl Iterator<Item = (Value, Value)> {
        (0..).map_while(|index| self.entry_at(index))
    }

    pub fn insert(self: &Rc<Self>, key: Value, value: Value) -> Result<()> {
        let key = Key::new(key)?;
        spend(limits::STEP)?;
        if !self.is_tracked.replace(true) {
            cycles::track(self);
        }
        let replaced = self.entries.borrow_mut().insert(key, value);
        replaced.into_iter().for_each(Value::release);
        Ok(())
    }

    pub(crate) fn remove(&self, key: &Value) -> Result<Option<Value>> {
        let key = Key::new(key.clone())?;
        let removed = self.entries.borrow_mut().shift_remove_full(&key);
        spend(removed.as_ref().map_or(0, |(place, ..)| self.len() - place))?;
        Ok(removed.map(|(.., value)| value))
    }

    pub fn copy(&self) -> Self {
        let entries = self.entries.clone();
        Self { entries, is_tracked: false.into(), is_ordered: self.is_ordered }
    }
}

macro_rules! freed {
    ($($container:ident.$content:ident),*) => {$(
        impl Clear for $container {
            fn clear(&self) {
                drop(self.$content.take());
            }
        }

        /// Grows the stack if necessary, since a template controls how deeply values nest.
        impl Drop for $container {
            fn drop(&mut self) {
                limits::with_stack(|| self.clear());
            }
        }
    )*};
}
freed!(List.members, Dict.entries);

/// A value that Python can hash. `1`, `1.0` and `True` are one key.
#[derive(Clone)]
struct Key(Value);

impl Key {
    fn new(value: Value) -> Result<Self> {
        value.check_hashable().map(|()| Self(value))
    }
}

impl Value {
    /// Whether Python has a hash for its type. A tuple has one, though a member may not.
    pub fn is_hashable(&self) -> bool {
        use super::Part::{Items, Keys};
        !matches!(self, Self::List(_) | Self::Dict(_))
            && !matches!(self.as_object(), Some(Object::Set(_) | Object::View(Keys | Items, _)))
    }

    fn check_hashable(&self) -> Result<()> {
        match self.usable()?.as_tuple() {
            Some(tuple) => nested(|| {
                tuple.iter().try_for_each(|member| spend(8).and_then(|()| member.check_hashable()))
            }),
            None if self.is_hashable() => Ok(()),
            None => Err(self.mismatch(format_args!("{} cannot be a key", self.kind()))),
        }
    }
}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        if let Some(text) = self.0.as_str() {
            text.hash(state);
        } else if let Some(bytes) = self.0.as_bytes() {
            bytes.hash(state);
        } else if let Some(number) = Number::of(&self.0) {
            // Adding zero makes -0.0 the same as 0.0.
            (number.to_f64().unwrap_or(f64::INFINITY) + 0.0).to_bits().hash(state);
        } else if let Some(tuple) = self.0.as_tuple() {
            limits::with_stack(|| tuple.iter().for_each(|member| Self(member).hash(state)));
        }
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        // An exhausted budget is reported at the next step.
        self.0.equals(&other.0).unwrap_or(false)
    }
}

impl Eq for Key {}

impl Equivalent<Key> for str {
    fn equivalent(&self, key: &Key) -> bool {
        key.0.as_str() == Some(self)
    }
}
