//! A render that separates the output of `{{ }}` expressions from the template's literal text.
//!
//! Only prints that reach the final text are separated. The output of a macro or a `set` block is
//! an ordinary string, which counts as one print if it is printed later.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;

use brine_jinja::{Arguments, Error, Host, Result, Template, Value, Variables, fail};
use brine_wire::value::Value as Data;

use super::convert::{self, Order};
use super::loader::{Compiled, Loader};
use super::salt::RENDERER;
use super::{RenderError, Scope, Templates};
use crate::tree::{Tree, TreePath};

/// The most output of a split render, literal and printed.
pub const SPLIT_BYTES: usize = 16 << 20;

const TOO_LARGE: &str = "the text is larger than the limit of 16 MiB";

/// The minimum size charged for a print.
const PRINT_BYTES: usize = 16;

#[derive(Default)]
pub struct SplitOutput {
    /// The literal text.
    pub written: String,
    pub printed: Vec<Printed>,
    /// A hash of the content of each file that was read, without the names.
    pub digest: blake3::Hasher,
}

pub struct Printed {
    /// Its offset in the literal text.
    pub at: usize,
    pub text: String,
    /// The value that the text represents, unless that is just the text.
    pub value: Option<Data>,
}

#[derive(Default)]
struct LoadedFiles {
    seen: HashSet<brine_jinja::Text>,
    digest: blake3::Hasher,
}

struct Recorder {
    loader: Loader,
    files: Rc<RefCell<LoadedFiles>>,
    bytes: Cell<usize>,
    /// The values behind the strings that filters such as `json` returned. Keyed by address, so
    /// that an equal string from elsewhere does not match. Each string is retained so that its
    /// address is not reused.
    source_values: RefCell<HashMap<*const u8, (Value, Value)>>,
}

pub fn render_split(
    tree: &Arc<dyn Tree>,
    path: &TreePath,
    scope: &Scope,
) -> std::result::Result<SplitOutput, RenderError> {
    let (templates, files) = (Templates::new(tree.clone()), Rc::<RefCell<LoadedFiles>>::default());
    let compiled = templates.0.outermost(path, scope).and_then(|it| files.borrow_mut().admit(it));
    let recorder = |loader| -> Rc<dyn Host> {
        Rc::new(Recorder {
            loader,
            files: files.clone(),
            bytes: 0.into(),
            source_values: RefCell::default(),
        })
    };
    let rendered = templates.run(path, compiled, scope, recorder)?;
    if rendered.text.len() > SPLIT_BYTES {
        return Err(RenderError::new(path, TOO_LARGE));
    }
    let mut split = SplitOutput { digest: files.take().digest, ..SplitOutput::default() };
    for (piece, text) in rendered.pieces() {
        if piece.is_literal {
            split.written.push_str(text);
        } else {
            let value = piece.value.as_ref().and_then(|value| convert::to_data(value).ok());
            split.printed.push(Printed { at: split.written.len(), text: text.into(), value });
        }
    }
    Ok(split)
}

impl LoadedFiles {
    fn admit(&mut self, compiled: Compiled) -> Result<Compiled> {
        let template = &compiled.template;
        if let Some(line) = template.print_in_load_block {
            let why = "a print in a `load_` block would be read as YAML; build the map with `set`";
            return Err(Error::new(why).at(&template.name, line));
        }
        if self.seen.insert(template.name.clone()) {
            self.digest.update(compiled.digest.as_bytes());
        }
        Ok(compiled)
    }
}

impl Recorder {
    /// For a string, the value that a filter serialized into it, if any. For any other value, a
    /// snapshot.
    fn source_value(&self, value: &Value) -> Option<Value> {
        match value.as_str() {
            Some(text) => self
                .source_values
                .borrow()
                .get(&text.as_ptr())
                .map(|(_, source_value)| source_value.clone()),
            None => snapshot(value).ok(),
        }
    }
}

fn snapshot(value: &Value) -> Result {
    convert::to_data(value).map(|data| convert::from_data(&data, Order::Insertion))
}

impl Host for Recorder {
    fn load(&self, name: &str, importer: &str) -> Result<Option<Arc<Template>>> {
        let found = self.loader.find(name, importer)?;
        found.map(|it| Ok(self.files.borrow_mut().admit(it)?.template)).transpose()
    }

    fn globals(&self) -> Variables {
        self.loader.globals()
    }

    fn fallback(&self, name: &str) -> Option<Value> {
        self.loader.fallback(name)
    }

    fn differs(&self, what: &'static str, file: &str, line: u32) {
        self.loader.differs(what, file, line);
    }

    fn call(&self, function: &str, arguments: Arguments) -> Result {
        if function == RENDERER {
            fail!(
                "{RENDERER} cannot be used here, since it would run untrusted text as a template"
            );
        }
        self.loader.call(function, arguments)
    }

    fn newline(&self) -> &str {
        self.loader.newline()
    }

    /// Several masters render the same reaction, and must agree on it for it to run once.
    fn must_be_repeatable(&self) -> bool {
        true
    }

    fn filtered(&self, filter: &str, input: &Value, output: &Value) -> Result<()> {
        let Some(text) = output.as_str() else { return Ok(()) };
        let source_value = match filter {
            "json" | "tojson" | "yaml" | "yaml_encode" => Some(snapshot(input)?),
            "yaml_dquote" | "yaml_squote" => Some(input.text()?.into()),
            "indent" => self.source_value(input),
            _ => None,
        };
        self.source_values.borrow_mut().extend(
            source_value.map(|source_value| (text.as_ptr(), (output.clone(), source_value))),
        );
        Ok(())
    }

    fn printed(&self, value: &Value, text: &str) -> Result<Option<Value>> {
        self.bytes.set(self.bytes.get() + text.len().max(PRINT_BYTES));
        if self.bytes.get() > SPLIT_BYTES {
            fail!("{TOO_LARGE}");
        }
        Ok(self.source_value(value))
    }
}
