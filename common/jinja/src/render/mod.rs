//! Runs a template by walking its tree.
//!
//! A render has a [`Context`] for each file that it runs, and a `Frame` for each call of a function
//! in one. Macros and lazy loops keep their [`Run`], which is all that is needed to go on there.

mod context;
mod expressions;
mod files;
mod frame;
mod loops;
mod macros;
mod output;
mod statements;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

pub use context::Variables;
pub(crate) use context::{BlockReference, Context};
pub(crate) use files::Module;
pub(crate) use loops::Loop;
pub(crate) use macros::Closure;
pub use output::{Output, Piece};

use self::frame::Frame;
use crate::cycles::{self, Clear};
use crate::limits::Budget;
use crate::{Dialect, Heap, Result, Template, Value};

/// What a render needs from the program around it.
pub trait Host {
    /// The template that `importer` calls `name`, if there is one.
    fn load(&self, name: &str, importer: &str) -> Result<Option<Arc<Template>>>;

    /// The variables of the template that was last loaded, if it is run without context.
    fn globals(&self) -> Variables;

    /// Sees what each `input | filter` gives.
    fn filtered(&self, _filter: &str, _input: &Value, _output: &Value) -> Result<()> {
        Ok(())
    }

    /// What [`Piece::value`] is to be for a value that is printed.
    fn printed(&self, _value: &Value, _text: &str) -> Result<Option<Value>> {
        Ok(None)
    }
}

struct Render {
    host: Rc<dyn Host>,
    dialect: &'static Dialect,
    /// The files that have been run without context, each of which is run once.
    modules: RefCell<HashMap<crate::Text, Rc<Module>>>,
}

impl Clear for Render {
    fn clear(&self) {
        drop(self.modules.take());
    }
}

/// A function of a template, while it runs.
#[derive(Clone)]
struct Run {
    template: Arc<Template>,
    context: Rc<Context>,
    frame: Rc<Frame>,
}

/// The template's output. `heap` must last as long as any value in `variables`.
pub fn render(
    template: &Arc<Template>,
    variables: Variables,
    dialect: &'static Dialect,
    host: Rc<dyn Host>,
    heap: &Heap,
) -> Result<Output> {
    let (_budget, _heap) = (Budget::start(), heap.enter());
    let render = Rc::new(Render { host, dialect, modules: RefCell::default() });
    cycles::track(&render);
    let mut output = Output::with_pieces();
    files::run(template, &Context::new(render, variables, template), &mut output).map(|()| output)
}
