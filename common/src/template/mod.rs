//! Jinja as Salt runs it, on minijinja.
//!
//! A source is `rewrite`n, line for line, so that its lists and maps are Python's shared
//! `containers` and Salt's tags become plain ones. A template reaches files only through its
//! [`Tree`], and all else only through the [`Functions`] of its [`Scope`].

mod apart;
mod arguments;
mod containers;
mod convert;
mod error;
mod filters;
mod formats;
#[cfg(test)]
mod fuzz;
mod intrinsics;
mod rewrite;
mod salt;
mod strings;
mod survey;
mod tags;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

pub(crate) use apart::{APART_BYTES, Apart, Printed, render_apart};
pub use error::RenderError;
use minijinja::{
    AutoEscape, Environment, OutputSpan, OutputSpanKind, Template, UndefinedBehavior, Value,
};
pub use salt::Functions;
pub use survey::{Lack, Survey};

use self::error::fault;
use crate::panics;
use crate::tree::{LARGEST_BYTES, Tree, TreePath};

/// The most that one render may do, with all that it includes. Making 64 bytes counts as a step,
/// so this bounds memory too.
const STEPS: u64 = 10_000_000;

type Result<T = Value> = std::result::Result<T, minijinja::Error>;

static DIALECT: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut dialect = Environment::new();
    dialect.set_auto_escape_callback(|_| AutoEscape::None);
    dialect.set_undefined_behavior(UndefinedBehavior::Strict);
    dialect.set_debug(true);
    dialect.set_fuel(Some(STEPS));
    dialect.set_formatter(convert::print);
    dialect.set_unknown_method_callback(strings::call_method);
    dialect.set_path_join_callback(|name, parent| match parent.rsplit_once('/') {
        Some((folder, _)) if name.starts_with("./") || name.starts_with("../") => {
            format!("{folder}/{name}").into()
        }
        _ => Cow::Borrowed(name),
    });
    dialect.remove_global("debug");
    intrinsics::install(&mut dialect);
    filters::install(&mut dialect);
    dialect.add_filter("format", formats::filter);
    dialect
});

/// The templates of one tree. Each is compiled once, however many threads render it.
pub struct Templates {
    tree: Arc<dyn Tree>,
    compiled: Environment<'static>,
}

/// The variables of a render. Clones share their lists and maps, as Salt's templates do.
#[derive(Clone)]
pub struct Scope(BTreeMap<String, Value>);

/// A template's output, and where each piece of it came from.
pub struct Rendered {
    pub text: String,
    origins: Vec<OutputSpan>,
}

impl Scope {
    /// `functions` are what `salt[...]` calls.
    pub fn new(functions: Arc<dyn Functions>) -> Self {
        Self([("salt".to_owned(), salt::object(functions))].into())
    }

    pub fn set(&mut self, name: &str, value: &brine_wire::value::Value) {
        self.0.insert(name.to_owned(), convert::from_json(value));
    }

    pub fn set_map(&mut self, name: &str, entries: &brine_wire::value::Map) {
        self.0.insert(name.to_owned(), convert::map_at(0, entries));
    }
}

impl Templates {
    pub fn new(tree: Arc<dyn Tree>) -> Self {
        let (mut compiled, files) = (DIALECT.clone(), tree.clone());
        compiled.set_loader(move |name| {
            let source = TreePath::new(name).and_then(|path| source(&*files, &path));
            let source = source.map_err(|error| fault(format!("{error:#}")))?;
            source.map(|source| rewrite::rewrite(name, &source)).transpose()
        });
        Self { tree, compiled }
    }

    pub fn tree(&self) -> &dyn Tree {
        &*self.tree
    }

    pub fn render(
        &self,
        path: &TreePath,
        scope: &Scope,
    ) -> std::result::Result<Rendered, RenderError> {
        self.run(path, scope, || self.compiled.get_template(path.as_str()))
    }

    /// Renders a template that is not in the tree, though it may import from it. Errors call it
    /// `label`, and show none of its lines, since it may have come from pillar.
    pub fn render_text(
        &self,
        label: &str,
        text: &str,
        scope: &Scope,
    ) -> std::result::Result<String, RenderError> {
        let name = format!("<{}>", label.replace(['/', '\0'], "_"));
        let path = TreePath::new(&name).expect("it is one plain name");
        let source = rewrite::rewrite(&name, &text.replace("\r\n", "\n"));
        let source = source.map_err(|error| error::explain(&error, &path, self.tree()))?;
        let template = || self.compiled.template_from_named_str(&name, &source);
        Ok(self.run(&path, scope, template)?.text)
    }

    /// The files that renders have read so far.
    pub fn loaded(&self) -> Vec<TreePath> {
        self.compiled.templates().flat_map(|(name, _)| TreePath::new(name)).collect()
    }

    fn run<'a>(
        &self,
        path: &TreePath,
        scope: &Scope,
        template: impl FnOnce() -> Result<Template<'a, 'a>>,
    ) -> std::result::Result<Rendered, RenderError> {
        let render = || {
            let template = template()?;
            let variables = scope.0.iter().map(|(name, value)| (name.as_str(), value.clone()));
            let (mut text, origins) = template.render_with_spans(Value::from_pairs(variables))?;
            // Jinja drops the last newline of every file, and Salt puts back that of the outermost.
            text.extend(template.source().ends_with('\n').then_some('\n'));
            Ok(Rendered { text, origins })
        };
        let problem = match panics::contain(render) {
            Ok(Ok(rendered)) if rendered.text.len() <= LARGEST_BYTES => return Ok(rendered),
            Ok(Err(error)) => return Err(error::explain(&error, path, self.tree())),
            Err(cause) if !cause.is::<convert::TooLarge>() => "the template engine failed",
            _ => "the text is larger than the limit of 64 MiB",
        };
        Err(RenderError::new(path, problem))
    }
}

impl Rendered {
    /// The file and line that wrote a place in the text. Lines and columns count from 1.
    pub fn origin(&self, line: usize, column: usize) -> Option<(&str, usize)> {
        self.origin_at(offset(&self.text, line, column))
    }

    /// The same for the place that has so many bytes before it which no expression printed.
    pub(crate) fn origin_of_written(&self, mut before: usize) -> Option<(&str, usize)> {
        for piece in self.origins.iter().filter(|piece| piece.kind() == OutputSpanKind::Raw) {
            match before.checked_sub(piece.output_range().len()) {
                Some(rest) => before = rest,
                None => return self.origin_at(piece.output_range().start + before),
            }
        }
        self.origin_at(self.text.len())
    }

    fn origin_at(&self, offset: usize) -> Option<(&str, usize)> {
        let piece = self.origins.iter().rfind(|piece| piece.output_range().start <= offset)?;
        let range = piece.output_range();
        let before = match piece.kind() {
            OutputSpanKind::Raw => self.text.get(range.start..offset.min(range.end))?,
            _ => "",
        };
        Some((piece.name(), piece.line() + before.matches('\n').count()))
    }
}

/// The bytes before a line and column, which count from 1.
pub(crate) fn offset(text: &str, line: usize, column: usize) -> usize {
    let mut lines = text.split_inclusive('\n');
    let start: usize = lines.by_ref().take(line.saturating_sub(1)).map(str::len).sum();
    let within = lines.next().and_then(|text| text.char_indices().take(column).last());
    start + within.map_or(0, |(offset, _)| offset)
}

/// A file as text, without a byte order mark and with Unix line ends.
pub(crate) fn source(tree: &dyn Tree, path: &TreePath) -> anyhow::Result<Option<String>> {
    let Some(bytes) = tree.read(path)? else { return Ok(None) };
    let text = std::str::from_utf8(&bytes).map_err(|error| {
        let line = 1 + memchr::memchr_iter(b'\n', &bytes[..error.valid_up_to()]).count();
        anyhow::anyhow!("line {line} of {path} is not UTF-8")
    })?;
    Ok(Some(text.strip_prefix('\u{feff}').unwrap_or(text).replace("\r\n", "\n")))
}
