//! A render that keeps what `{{ }}` prints apart from what the template's author wrote.
//!
//! Only what reaches the final text is kept apart. Inside a macro or a `set` block all is ordinary
//! text, which is one printed value if it is printed later.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use brine_wire::value::Value as Json;
use minijinja::value::ValueKind;
use minijinja::{Environment, Output, State, Value};

use super::error::{explain, fault, placed};
use super::{DIALECT, RenderError, Result, Scope, convert, filters, rewrite, source, tags};
use crate::locked::Locked;
use crate::panics;
use crate::tree::{Tree, TreePath};

/// The most that such a render may write and print.
pub(crate) const APART_BYTES: usize = 16 << 20;

/// The filters whose text stands for their input.
const SERIALIZERS: [&str; 4] = ["json", "tojson", "yaml", "yaml_encode"];

/// The filters whose text stands for their input as a text.
const QUOTERS: [&str; 2] = ["yaml_dquote", "yaml_squote"];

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
    pub(crate) value: Option<Json>,
}

#[derive(Default)]
struct Notes {
    apart: Apart,
    bytes: usize,
    /// The prints that are under way, each with what has reached the final text of it.
    printing: Vec<Option<Vec<u8>>>,
    serialized: HashMap<String, Json>,
}

#[derive(Clone, Default)]
struct Recorder(Arc<Mutex<Notes>>);

pub(crate) fn render_apart(
    tree: &Arc<dyn Tree>,
    path: &TreePath,
    scope: &Scope,
) -> std::result::Result<Apart, RenderError> {
    let recorder = Recorder::default();
    let environment = recorder.environment(tree.clone());
    let render = || {
        let template = environment.get_template(path.as_str())?;
        let variables = scope.0.iter().map(|(name, value)| (name.as_str(), value.clone()));
        template.render_captured_to(Value::from_pairs(variables), recorder.clone())?;
        Ok(template.source().ends_with('\n'))
    };
    let outcome = panics::contain(render);
    let Notes { mut apart, bytes, .. } = std::mem::take(&mut *recorder.notes());
    match outcome {
        _ if bytes > APART_BYTES => {
            Err(RenderError::new(path, "the text is larger than the limit of 16 MiB"))
        }
        Ok(Ok(ends_line)) => {
            apart.written.extend(ends_line.then_some('\n'));
            Ok(apart)
        }
        Ok(Err(error)) => Err(explain(&error, path, &**tree)),
        Err(_) => Err(RenderError::new(path, "the template engine failed")),
    }
}

impl Recorder {
    fn environment(&self, tree: Arc<dyn Tree>) -> Environment<'static> {
        let (mut environment, recorder) = (DIALECT.clone(), self.clone());
        environment.set_loader(move |name| {
            let source = TreePath::new(name).and_then(|path| source(&*tree, &path));
            let Some(source) = source.map_err(|error| fault(format!("{error:#}")))? else {
                return Ok(None);
            };
            recorder.notes().apart.digest.update(blake3::hash(source.as_bytes()).as_bytes());
            if let Some(line) = tags::print_to_be_loaded(&source) {
                let why =
                    "a print in a `load_` block would be read as YAML; build the map with `set`";
                return Err(placed(name, line, why));
            }
            rewrite::rewrite(name, &source).map(Some)
        });
        let recorder = self.clone();
        environment.set_formatter(move |out, state, value| recorder.print(out, state, value));
        for name in SERIALIZERS.into_iter().chain(QUOTERS).chain(["indent"]) {
            let recorder = self.clone();
            filters::follow(&mut environment, name, move |state, input, output| {
                recorder.note_meaning(name, state, input, output)
            });
        }
        environment
    }

    /// Marks a filter's output, so that an equal text from elsewhere is not taken for it.
    fn note_meaning(
        &self,
        filter: &str,
        state: &State<'_, '_>,
        input: &Value,
        output: Value,
    ) -> Result {
        let meaning = match filter {
            _ if SERIALIZERS.contains(&filter) => Some(convert::to_json(state, input)?),
            _ if QUOTERS.contains(&filter) => Some(convert::text(input).into()),
            _ => self.meaning(input),
        };
        let Some(meaning) = meaning else { return Ok(output) };
        self.notes().serialized.insert(output.to_string(), meaning);
        Ok(Value::from_safe_string(output.to_string()))
    }

    fn meaning(&self, value: &Value) -> Option<Json> {
        self.notes().serialized.get(value.as_str().filter(|_| value.is_safe())?).cloned()
    }

    fn print(&self, out: &mut Output<'_>, state: &mut State<'_, '_>, value: &Value) -> Result<()> {
        // An `if` without an `else` has printed nothing, which is not the same as an empty text.
        if value.is_undefined() {
            return Ok(());
        }
        self.notes().printing.push(None);
        let outcome =
            out.write_str("").map_err(Into::into).and_then(|()| convert::print(out, state, value));
        let Some(text) = self.notes().printing.pop().flatten() else { return outcome };
        let value = match value.kind() {
            ValueKind::String => self.meaning(value),
            _ => convert::to_json(state, value).ok(),
        };
        let (text, apart) = (String::from_utf8_lossy(&text).into_owned(), &mut self.notes().apart);
        apart.printed.push(Printed { at: apart.written.len(), text, value });
        outcome
    }

    fn notes(&self) -> MutexGuard<'_, Notes> {
        self.0.locked()
    }
}

/// Takes the final text.
impl io::Write for Recorder {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_all(bytes).map(|()| bytes.len())
    }

    /// Even an empty write shows that a print reaches the final text.
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        let notes = &mut *self.notes();
        notes.bytes += bytes.len().max(16);
        match notes.printing.last_mut() {
            _ if notes.bytes > APART_BYTES => return Err(io::ErrorKind::FileTooLarge.into()),
            Some(text) => text.get_or_insert_default().extend(bytes),
            None => notes.apart.written.push_str(&String::from_utf8_lossy(bytes)),
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
