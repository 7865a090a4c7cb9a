//! A render that keeps what `{{ }}` prints apart from what the template's author wrote.
//!
//! Only what reaches the final text is kept apart. Inside a macro or a `set` block all is ordinary
//! text, which is one printed value if it is printed later.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;

use brine_jinja::{Error, Host, Result, Template, Value, Variables, fail};
use brine_wire::value::Value as Data;

use super::convert::{self, Order};
use super::loader::{Compiled, Loader};
use super::{RenderError, Scope, Templates};
use crate::tree::{Tree, TreePath};

/// The most that such a render may write and print.
pub(crate) const APART_BYTES: usize = 16 << 20;

const TOO_LARGE: &str = "the text is larger than the limit of 16 MiB";

/// What a print counts as at the least.
const PRINT_BYTES: usize = 16;

#[derive(Default)]
pub(crate) struct Apart {
    /// What the author wrote.
    pub(crate) written: String,
    pub(crate) printed: Vec<Printed>,
    /// Of the content of each file that was read, and of no name.
    pub(crate) digest: blake3::Hasher,
}

pub(crate) struct Printed {
    /// Where in the written text it belongs.
    pub(crate) at: usize,
    pub(crate) text: String,
    /// What the text stands for, if that is not the text itself.
    pub(crate) value: Option<Data>,
}

#[derive(Default)]
struct Files {
    seen: HashSet<brine_jinja::Text>,
    digest: blake3::Hasher,
}

struct Recorder {
    loader: Loader,
    files: Rc<RefCell<Files>>,
    bytes: Cell<usize>,
    /// What the texts of filters such as `json` stand for. They go by their address, so that an equal
    /// text from elsewhere is not taken for one, and are kept so that no other gets that address.
    meanings: RefCell<HashMap<*const u8, (Value, Value)>>,
}

pub(crate) fn render_apart(
    tree: &Arc<dyn Tree>,
    path: &TreePath,
    scope: &Scope,
) -> std::result::Result<Apart, RenderError> {
    let (templates, files) = (Templates::new(tree.clone()), Rc::<RefCell<Files>>::default());
    let compiled = templates.0.outermost(path).and_then(|it| files.borrow_mut().admit(it));
    let recorder = |loader| -> Rc<dyn Host> {
        Rc::new(Recorder {
            loader,
            files: files.clone(),
            bytes: 0.into(),
            meanings: RefCell::default(),
        })
    };
    let rendered = templates.run(path, compiled, scope, recorder)?;
    if rendered.text.len() > APART_BYTES {
        return Err(RenderError::new(path, TOO_LARGE));
    }
    let mut apart = Apart { digest: files.take().digest, ..Apart::default() };
    for (piece, text) in rendered.pieces() {
        if piece.is_written {
            apart.written.push_str(text);
        } else {
            let value = piece.value.as_ref().and_then(|value| convert::to_data(value).ok());
            apart.printed.push(Printed { at: apart.written.len(), text: text.into(), value });
        }
    }
    Ok(apart)
}

impl Files {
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
    /// Text means only what a filter has said, and any other value what it holds now.
    fn meaning(&self, value: &Value) -> Option<Value> {
        match value.as_str() {
            Some(text) => {
                self.meanings.borrow().get(&text.as_ptr()).map(|(_, meaning)| meaning.clone())
            }
            None => snapshot(value).ok(),
        }
    }
}

fn snapshot(value: &Value) -> Result {
    convert::to_data(value).map(|data| convert::from_data(&data, Order::Kept))
}

impl Host for Recorder {
    fn load(&self, name: &str, importer: &str) -> Result<Option<Arc<Template>>> {
        let found = self.loader.find(name, importer)?;
        found.map(|it| Ok(self.files.borrow_mut().admit(it)?.template)).transpose()
    }

    fn globals(&self) -> Variables {
        self.loader.globals()
    }

    fn filtered(&self, filter: &str, input: &Value, output: &Value) -> Result<()> {
        let Some(text) = output.as_str() else { return Ok(()) };
        let meaning = match filter {
            "json" | "tojson" | "yaml" | "yaml_encode" => Some(snapshot(input)?),
            "yaml_dquote" | "yaml_squote" => Some(input.text()?.into()),
            "indent" => self.meaning(input),
            _ => None,
        };
        self.meanings
            .borrow_mut()
            .extend(meaning.map(|meaning| (text.as_ptr(), (output.clone(), meaning))));
        Ok(())
    }

    fn printed(&self, value: &Value, text: &str) -> Result<Option<Value>> {
        self.bytes.set(self.bytes.get() + text.len().max(PRINT_BYTES));
        if self.bytes.get() > APART_BYTES {
            fail!("{TOO_LARGE}");
        }
        Ok(self.meaning(value))
    }
}
