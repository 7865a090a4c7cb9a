//! The context of one execution of a template file: its input variables, top-level assignments and
//! blocks.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use super::frame::Frame;
use super::{Activation, Output, Render};
use crate::cycles::{self, Clear};
use crate::syntax::tree::Locals;
use crate::value::caller::CallContext;
use crate::value::{Callable, Object, RenderObject};
use crate::{Arguments, Result, Template, Text, Value, limits, nested, spend};

pub type Variables = HashMap<Text, Value, foldhash::fast::RandomState>;

pub(crate) struct Context {
    pub(super) render: Rc<Render>,
    variables: RefCell<Variables>,
    exports: RefCell<Variables>,
    /// The template, followed by those that it extends. The first that has a block defines it.
    pub(super) inheritance_chain: RefCell<Vec<Arc<Template>>>,
    pub(super) autoescape: Cell<bool>,
}

impl Context {
    pub(super) fn new(
        render: Rc<Render>,
        variables: Variables,
        template: &Arc<Template>,
    ) -> Rc<Self> {
        let context = Rc::new(Self {
            render,
            variables: variables.into(),
            exports: RefCell::default(),
            inheritance_chain: vec![template.clone()].into(),
            autoescape: false.into(),
        });
        cycles::track(&context);
        context
    }

    pub(super) fn lookup(&self, name: &str) -> Option<Value> {
        let function = || self.render.dialect.function(name).map(|it| Object::Function(it).into());
        self.variables.borrow().get(name).cloned().or_else(function)
    }

    pub(super) fn set(&self, name: &Text, value: Value, is_exported: bool) {
        match is_exported {
            true => self.exports.borrow_mut().insert(name.clone(), value.clone()),
            false => self.exports.borrow_mut().remove(name),
        };
        self.variables.borrow_mut().insert(name.clone(), value);
    }

    pub(super) fn export(&self, name: &str) -> Option<Value> {
        self.exports.borrow().get(name).cloned()
    }

    /// The definition of a block, skipping the first `depth` overrides.
    pub(crate) fn block(self: &Rc<Self>, name: &str, depth: usize) -> Option<Value> {
        self.find_block(name, depth).map(Value::render_object)
    }

    pub(super) fn find_block(self: &Rc<Self>, name: &str, depth: usize) -> Option<BlockReference> {
        let inheritance_chain = self.inheritance_chain.borrow();
        let place = |it: &Arc<Template>| {
            Some((it.clone(), it.blocks.iter().position(|block| &*block.name == name)?))
        };
        let (template, index) = inheritance_chain.iter().filter_map(place).nth(depth)?;
        Some(BlockReference { context: self.clone(), template, index, depth })
    }
}

impl CallContext for Context {
    fn call_host(&self, function: &str, arguments: Arguments) -> Result {
        nested(|| self.render.host.call(function, arguments))
    }

    fn variables(&self) -> Vec<(Text, Value)> {
        self.variables.borrow().clone().into_iter().collect()
    }

    fn newline(&self) -> String {
        self.render.host.newline().to_owned()
    }

    fn must_be_repeatable(&self) -> bool {
        self.render.host.must_be_repeatable()
    }
}

impl Clear for Context {
    fn clear(&self) {
        drop((self.variables.take(), self.exports.take()));
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        limits::with_stack(|| self.clear());
    }
}

impl Activation {
    /// The context's variables, overridden by the local variables in scope at a statement.
    pub(super) fn variables(&self, locals: &Locals) -> Result<Variables> {
        let mut all = self.context.variables.borrow().clone();
        all.extend(
            locals.iter().filter_map(|(name, slot)| Some((name.clone(), self.frame.get(*slot)?))),
        );
        spend(all.len() * size_of::<Value>()).map(|()| all)
    }
}

pub(crate) struct BlockReference {
    context: Rc<Context>,
    template: Arc<Template>,
    index: usize,
    depth: usize,
}

impl BlockReference {
    /// `super`
    pub(crate) fn parent(&self) -> Option<Value> {
        self.context.block(&self.template.blocks[self.index].name, self.depth + 1)
    }

    pub(super) fn write(&self, output: &mut Output) -> Result<()> {
        let block = &self.template.blocks[self.index];
        let frame = Frame::new(block.function.slots, None)?;
        let own = block.uses_self.then(|| Value::render_object(self.context.clone()));
        let parent = block
            .uses_super
            .then(|| self.parent().unwrap_or_else(|| Value::Undefined("`super`".into())));
        own.into_iter()
            .chain(parent)
            .enumerate()
            .for_each(|(index, it)| frame.set(index, Some(it)));
        let run =
            Activation { template: self.template.clone(), context: self.context.clone(), frame };
        nested(|| run.function(&block.function, output))
    }
}

impl RenderObject for BlockReference {
    fn kind(&self) -> &'static str {
        "a block"
    }

    fn attribute(&self, name: &str) -> Result<Option<Value>> {
        Ok((name == "super").then(|| self.parent()).flatten())
    }

    fn as_callable(&self) -> Option<&dyn Callable> {
        Some(self)
    }
}

impl Callable for BlockReference {
    fn call(&self, arguments: Arguments) -> Result {
        let ([], mut output) = (arguments.bind([])?, Output::default());
        self.write(&mut output).map(|()| output.into_value(self.context.autoescape.get()))
    }
}

/// The variable `self`.
impl RenderObject for Rc<Context> {
    fn kind(&self) -> &'static str {
        "a template"
    }

    fn attribute(&self, name: &str) -> Result<Option<Value>> {
        Ok(self.block(name, 0))
    }
}
