//! A tree-walking interpreter for templates.
//!
//! A render has a [`Context`] for each file that it runs, and a `Frame` for each function call.
//! Macros and lazy loops keep their [`Activation`], which is all that they need to resume.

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

use context::Context;
pub use context::Variables;
use files::Module;
use macros::Closure;
pub use output::{Output, Span};

use self::frame::Frame;
use crate::cycles::{self, Clear};
use crate::differences::take_difference;
use crate::limits::Budget;
use crate::{Arguments, Dialect, Heap, Result, Template, Value};

/// The interface from a render to the embedding program.
pub trait Host {
    /// Loads the template `name`, as referenced from `importer`. `None` if it does not exist.
    fn load(&self, name: &str, importer: &str) -> Result<Option<Arc<Template>>>;

    /// The variables for the most recently loaded template, when it is run without context.
    fn globals(&self) -> Variables;

    /// The value of a variable that the template reads and nothing has set.
    fn fallback(&self, name: &str) -> Option<Value>;

    /// Called where the result is not what Salt would give.
    fn differs(&self, what: &'static str, file: &str, line: u32);

    /// Runs a function on behalf of a filter or of another function.
    fn call(&self, function: &str, arguments: Arguments) -> Result;

    /// The line end that `wordwrap` writes.
    fn newline(&self) -> &str {
        "\n"
    }

    /// Whether every render of the same input must give the same output, which rules out random
    /// values.
    fn must_be_repeatable(&self) -> bool {
        false
    }

    /// Called before a template is included.
    fn included(&self, _template: &Template) {}

    /// Called with the input and output of each `input | filter`.
    fn filtered(&self, _filter: &str, _input: &Value, _output: &Value) -> Result<()> {
        Ok(())
    }

    /// Called for each printed value. The result is stored in [`Span::value`].
    fn printed(&self, _value: &Value, _text: &str) -> Result<Option<Value>> {
        Ok(None)
    }
}

struct Render {
    host: Rc<dyn Host>,
    dialect: &'static Dialect,
    /// The modules imported without context. Each is executed only once.
    modules: RefCell<HashMap<crate::Text, Rc<Module>>>,
}

impl Clear for Render {
    fn clear(&self) {
        drop(self.modules.take());
    }
}

/// One running call of a template function.
#[derive(Clone)]
struct Activation {
    template: Arc<Template>,
    context: Rc<Context>,
    frame: Rc<Frame>,
}

impl Activation {
    fn report_difference(&self, line: u32) {
        if let Some(what) = take_difference() {
            self.context.render.host.differs(what, &self.template.name, line);
        }
    }
}

/// Renders a template. `heap` must outlive every value in `variables`.
pub fn render(
    template: &Arc<Template>,
    variables: Variables,
    dialect: &'static Dialect,
    host: Rc<dyn Host>,
    heap: &Heap,
) -> Result<Output> {
    let (_budget, _heap) = (Budget::start(), heap.enter());
    // An operation outside any render may have left one.
    take_difference();
    let render = Rc::new(Render { host, dialect, modules: RefCell::default() });
    cycles::track(&render);
    let mut output = Output::with_spans();
    files::run(template, &Context::new(render, variables, template), &mut output).map(|()| output)
}
