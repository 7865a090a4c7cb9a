//! The variables of one call of a function, and assignment to them.

use std::cell::RefCell;
use std::rc::Rc;

use super::Activation;
use crate::cycles::{self, Clear};
use crate::syntax::tree::{Body, Slot, SlotInit, Target, Variable};
use crate::value::Object;
use crate::{Result, Value, fail, limits, spend};

pub(super) struct Frame {
    /// `None` is a variable that has no value yet.
    slots: RefCell<Vec<Option<Value>>>,
    outer: Option<Rc<Frame>>,
}

impl Frame {
    pub(super) fn new(slots: usize, outer: Option<Rc<Self>>) -> Result<Rc<Self>> {
        spend(slots * size_of::<Value>())?;
        let frame = Rc::new(Self { slots: vec![None; slots].into(), outer });
        cycles::track(&frame);
        Ok(frame)
    }

    pub(super) fn get(&self, slot: Slot) -> Option<Value> {
        let frame =
            std::iter::successors(Some(self), |frame| frame.outer.as_deref()).nth(slot.up)?;
        frame.slots.borrow().get(slot.index)?.clone()
    }

    /// Sets a slot in this frame. A function never assigns to an outer frame.
    pub(super) fn set(&self, index: usize, value: Option<Value>) {
        if let Some(slot) = self.slots.borrow_mut().get_mut(index) {
            *slot = value;
        }
    }
}

impl Clear for Frame {
    fn clear(&self) {
        drop(self.slots.take());
    }
}

impl Drop for Frame {
    fn drop(&mut self) {
        limits::with_stack(|| self.clear());
    }
}

impl Activation {
    /// Creates the frame for a call of a function nested in this one.
    pub(super) fn inner(&self, slots: usize) -> Result<Self> {
        let frame = Frame::new(slots, Some(self.frame.clone()))?;
        Ok(Self { template: self.template.clone(), context: self.context.clone(), frame })
    }

    /// Initializes a scope's variables, except for its parameters.
    pub(super) fn enter(&self, body: &Body) -> Result<()> {
        for (index, start) in &body.scope {
            let value = match start {
                SlotInit::Parameter => continue,
                SlotInit::Empty => None,
                SlotInit::Copy(outer) => self.frame.get(*outer),
                SlotInit::Lookup(name) => self.context.lookup(name),
            };
            self.frame.set(*index, value);
        }
        spend(8 * body.scope.len())
    }

    pub(super) fn leave(&self, body: &Body) {
        body.scope.iter().for_each(|(index, _)| self.frame.set(*index, None));
    }

    /// Assigns a variable. A top-level assignment is also exported, unless it comes from an import.
    pub(super) fn store(&self, variable: &Variable, value: Value, is_exported: bool) {
        if variable.is_top_level {
            self.context.set(&variable.name, value.clone(), is_exported);
        }
        self.frame.set(variable.slot.index, Some(value));
    }

    pub(super) fn assign(&self, target: &Target, value: Value) -> Result<()> {
        match target {
            Target::Variable(variable) => self.store(variable, value, true),
            Target::Attribute(namespace, name) => {
                match self.frame.get(namespace.slot).as_ref().and_then(Value::as_object) {
                    Some(Object::Namespace(variables)) => {
                        variables.insert(name.clone().into(), value)?
                    }
                    _ => fail!(
                        "`{}` is not a namespace, so its attributes cannot be set",
                        namespace.name
                    ),
                }
            }
            Target::Tuple(targets) => {
                for (target, member) in targets.iter().zip(value.unpack(targets.len())?) {
                    self.assign(target, member)?;
                }
            }
        }
        Ok(())
    }
}
