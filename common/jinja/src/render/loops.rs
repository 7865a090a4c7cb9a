//! `for`, and its variable `loop`.

use std::any::Any;
use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use super::statements::Flow;
use super::{Activation, Output};
use crate::syntax::tree::{For, Target};
use crate::value::{Callable, Items, Lazy, Method, RenderObject};
use crate::{Arguments, List, Result, Value, fail, nested};

/// The `loop` variable. It reads ahead only when the template needs it to, since a loop's condition
/// may depend on its body.
pub(crate) struct Loop {
    items: Lazy,
    /// The iterated value, if the loop has no condition and so has the same length.
    source: Option<Value>,
    /// How many items have been taken.
    index: Cell<usize>,
    length: Cell<Option<usize>>,
    depth: usize,
    /// Indexed by [`LoopSlot`]. An item may refer to its loop, so they are stored in a list that is
    /// tracked for cycles.
    slots: Rc<List>,
    is_set: [Cell<bool>; 4],
    /// The loop and the function around it, if it is recursive.
    recursion: Option<(Arc<For>, Activation)>,
}

#[derive(Clone, Copy)]
enum LoopSlot {
    Previous,
    Current,
    Next,
    /// The arguments of the last `loop.changed`.
    Changed,
}

impl Activation {
    pub(super) fn for_loop(&self, each: &Arc<For>, output: &mut Output) -> Result<Flow> {
        self.loop_over(each, &self.evaluate(&each.over)?, 0, output)
    }

    fn loop_over(
        &self,
        each: &Arc<For>,
        source: &Value,
        depth: usize,
        output: &mut Output,
    ) -> Result<Flow> {
        let own =
            each.recursive_slots.map_or_else(|| Ok(self.clone()), |slots| self.inner(slots))?;
        let (mut items, mut state) = (self.filter_items(each, source.items()?)?, None);
        if each.state.is_some() {
            let object = Value::render_object(Loop {
                items: Lazy::new(items),
                source: each.condition.is_none().then(|| source.clone()),
                index: 0.into(),
                length: None.into(),
                depth,
                slots: Rc::new(List::new(vec![Value::None; 4])),
                is_set: Default::default(),
                recursion: each.recursive_slots.map(|_| (each.clone(), self.clone())),
            });
            let value = state.insert(object).clone();
            items = Box::new(std::iter::from_fn(move || Loop::of(&value).advance().transpose()));
        }
        // As in Jinja, `else` runs unless at least one iteration reached the end of the body.
        let mut has_finished_body = false;
        for item in items {
            own.assign(&each.target, item?)?;
            if let Some(variable) = &each.state {
                own.frame.set(variable.slot.index, state.clone());
            }
            own.enter(&each.body)?;
            crate::spend(crate::limits::STEP)?;
            match own.statements(&each.body.statements, output)? {
                Flow::Next => has_finished_body = true,
                Flow::Continue => {}
                Flow::Break => break,
            }
        }
        own.leave(&each.body);
        if has_finished_body { Ok(Flow::Next) } else { own.scoped(&each.otherwise, output) }
    }

    /// The items for which the loop's condition holds.
    fn filter_items(&self, each: &Arc<For>, items: Items) -> Result<Items> {
        let Some(condition) = &each.condition else { return Ok(items) };
        let (run, each) = (self.inner(condition.function.slots)?, each.clone());
        run.enter(&condition.function.body)?;
        let check = move |mut item: Value| {
            let Some(condition) = &each.condition else { return Ok(Some(item)) };
            if let Target::Tuple(all) = &condition.target {
                item = Value::tuple(item.unpack(all.len())?);
            }
            run.assign(&condition.target, item.clone())?;
            Ok(run.is_truthy(&condition.test)?.then_some(item))
        };
        Ok(Box::new(items.filter_map(move |item| item.and_then(&check).transpose())))
    }
}

impl Loop {
    fn of(value: &Value) -> &Self {
        value
            .as_render_object()
            .and_then(|object| (object as &dyn Any).downcast_ref())
            .expect("it was made as a loop")
    }

    fn get(&self, which: LoopSlot) -> Option<Value> {
        self.slots.get(which as usize).filter(|_| self.is_set[which as usize].get())
    }

    fn set(&self, which: LoopSlot, value: Option<Value>) {
        self.is_set[which as usize].set(value.is_some());
        self.slots
            .change(|all| all.get_mut(which as usize).map(|it| *it = value.unwrap_or_default()));
    }

    fn peek(&self) -> Result<Option<Value>> {
        if self.get(LoopSlot::Next).is_none() {
            self.set(LoopSlot::Next, self.items.next()?);
        }
        Ok(self.get(LoopSlot::Next))
    }

    fn advance(&self) -> Result<Option<Value>> {
        let Some(item) = self.peek()? else { return Ok(None) };
        self.set(LoopSlot::Previous, self.get(LoopSlot::Current));
        self.set(LoopSlot::Current, Some(item.clone()));
        self.set(LoopSlot::Next, None);
        self.index.set(self.index.get() + 1);
        Ok(Some(item))
    }

    fn count(&self) -> Result<usize> {
        let length = match self.length.get().or_else(|| self.source.as_ref()?.size()) {
            Some(length) => length,
            None => {
                self.items.remaining()?.len()
                    + self.index.get()
                    + usize::from(self.get(LoopSlot::Next).is_some())
            }
        };
        self.length.set(Some(length));
        Ok(length)
    }

    fn cycle(&self, arguments: Arguments) -> Result {
        let mut choices = arguments.only_positional()?;
        let Some(place) = (self.index.get() - 1).checked_rem(choices.len()) else {
            fail!("`loop.cycle` needs values")
        };
        Ok(choices.swap_remove(place))
    }

    fn has_changed(&self, arguments: Arguments) -> Result<bool> {
        let now = Value::tuple(arguments.only_positional()?);
        let is_same =
            self.get(LoopSlot::Changed).map_or(Ok(false), |before| before.equals(&now))?;
        self.set(LoopSlot::Changed, Some(now));
        Ok(!is_same)
    }

    /// `loop(items)`
    fn recurse(&self, source: &Value) -> Result {
        let Some((each, outer)) = &self.recursion else {
            fail!("only a `recursive` loop can be called")
        };
        let mut output = Output::default();
        nested(|| outer.loop_over(each, source, self.depth + 1, &mut output))?;
        Ok(output.into_value(outer.context.autoescape.get()))
    }
}

impl RenderObject for Loop {
    fn kind(&self) -> &'static str {
        "a loop"
    }

    fn attribute(&self, name: &str) -> Result<Option<Value>> {
        let index = self.index.get() as i64;
        Ok(Some(match name {
            "index" => index.into(),
            "index0" => (index - 1).into(),
            "revindex" => (self.count()? as i64 - index + 1).into(),
            "revindex0" => (self.count()? as i64 - index).into(),
            "first" => (index == 1).into(),
            "last" => self.peek()?.is_none().into(),
            "length" => self.count()?.into(),
            "depth" => (self.depth + 1).into(),
            "depth0" => self.depth.into(),
            "previtem" => return Ok(self.get(LoopSlot::Previous)),
            "nextitem" => return self.peek(),
            _ => return Ok(None),
        }))
    }

    fn method(&self, name: &str) -> Option<Method> {
        match name {
            "cycle" => Some(|state, arguments| Self::of(state).cycle(arguments)),
            "changed" => {
                Some(|state, arguments| Self::of(state).has_changed(arguments).map(Value::from))
            }
            _ => None,
        }
    }

    fn as_callable(&self) -> Option<&dyn Callable> {
        Some(self)
    }

    fn is_loop(&self) -> bool {
        true
    }

    fn length(&self) -> Option<Result<usize>> {
        Some(self.count())
    }
}

impl Callable for Loop {
    fn call(&self, arguments: Arguments) -> Result {
        self.recurse(&arguments.one()?)
    }
}
