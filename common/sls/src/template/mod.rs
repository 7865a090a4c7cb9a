//! Jinja as Salt runs it: [`brine_jinja`] with Salt's `filters`, its `header` line and its `salt`
//! variable.
//!
//! A template reads files only through its [`Tree`], and has other effects only through the
//! [`Functions`] of its [`Scope`].

mod convert;
mod differences;
mod error;
mod filters;
#[cfg(test)]
mod fuzz;
mod header;
mod job;
mod lint;
mod loader;
mod python;
mod renderer;
mod salt;
mod scope;
mod split;
#[cfg(test)]
mod tests;
mod traverse;

use std::rc::Rc;
use std::sync::Arc;

use brine_jinja::{Host, Output, Span};
use brine_runtime::text::{self, InvalidText};
pub use differences::{Difference, Differences};
pub use error::RenderError;
pub(crate) use header::with_options;
pub use header::{JinjaOptions, has_header};
pub use lint::{TemplateLint, Unsupported};
pub use python::PythonSource;
pub use salt::{Functions, PortableFunction};
pub use scope::Scope;
pub use split::{Printed, SPLIT_BYTES, SplitOutput, render_split};

use brine_runtime::panics;

use self::loader::{Compiled, Loader, TemplateCache};
use crate::tree::{Tree, TreePath};

/// The templates of one tree. Each is compiled once, however many threads render it.
pub struct Templates(Arc<TemplateCache>);

/// A template's output, and where each piece of it came from.
pub struct Rendered {
    pub text: String,
    pieces: Vec<Span>,
}

impl Templates {
    pub fn new(tree: Arc<dyn Tree>) -> Self {
        Self::with_options(tree, JinjaOptions::default())
    }

    pub fn with_options(tree: Arc<dyn Tree>, options: JinjaOptions) -> Self {
        Self(Arc::new(TemplateCache::new(tree, options)))
    }

    pub(crate) fn options(&self) -> &JinjaOptions {
        &self.0.options
    }

    pub fn tree(&self) -> &dyn Tree {
        &*self.0.tree
    }

    pub fn render(&self, path: &TreePath, scope: &Scope) -> Result<Rendered, RenderError> {
        // YAML skips a byte order mark, in Salt too.
        if !path.as_str().ends_with(".sls") {
            self.0.check_byte_order_mark(path);
        }
        self.run(path, self.0.outermost(path, scope), scope, |loader| Rc::new(loader))
    }

    /// Renders a template that is not in the tree, though it may import from it. Errors call it
    /// `label`, and show none of its lines, since it may have come from pillar.
    pub fn render_text(
        &self,
        label: &str,
        text: &str,
        scope: &Scope,
    ) -> Result<String, RenderError> {
        let name = format!("<{}>", label.replace(['/', '\0'], "_"));
        let path = TreePath::new(&name).expect("it is one plain name");
        let compiled = Compiled::outermost(&path, text, self.options().get(scope.is_of_sls()));
        Ok(self.run(&path, compiled, scope, |loader| Rc::new(loader))?.text)
    }

    /// Where renders have given another result than Salt would.
    pub fn differences(&self) -> &Differences {
        &self.0.differences
    }

    /// The files that renders have read so far.
    pub fn loaded(&self) -> Vec<TreePath> {
        self.0.paths()
    }

    fn run(
        &self,
        path: &TreePath,
        compiled: brine_jinja::Result<Compiled>,
        scope: &Scope,
        host: impl FnOnce(Loader) -> Rc<dyn Host>,
    ) -> Result<Rendered, RenderError> {
        let render = || {
            let compiled = compiled?;
            let host = host(Loader::new(self.0.clone(), &compiled, scope));
            let Output { mut text, mut spans, .. } = brine_jinja::render(
                &compiled.template,
                scope.variables(),
                &filters::DIALECT,
                host,
                scope.heap(),
            )?;
            // Jinja drops the last newline of every file, and Salt restores that of the top-level
            // template.
            if compiled.ends_line {
                let (file, line) = (compiled.template.name.clone(), compiled.last_line);
                spans.push(Span { start: text.len(), file, line, is_literal: true, value: None });
                text.push('\n');
            }
            Ok(Rendered { text, pieces: spans })
        };
        match panics::catch_silently(render) {
            Ok(rendered) => {
                rendered.map_err(|error| error::to_render_error(&error, path, self.tree()))
            }
            Err(_) => Err(RenderError::new(path, "the template engine failed")),
        }
    }
}

impl Rendered {
    /// The source file and line of a position in the output. Lines and columns count from 1.
    pub fn origin(&self, line: usize, column: usize) -> Option<(&str, usize)> {
        self.origin_at(offset(&self.text, line, column))
    }

    /// Like [`origin`](Self::origin), for the position after `before` bytes of literal text.
    pub fn origin_of_written(&self, mut before: usize) -> Option<(&str, usize)> {
        for (piece, text) in self.pieces().filter(|(piece, _)| piece.is_literal) {
            match before.checked_sub(text.len()) {
                Some(rest) => before = rest,
                None => return self.origin_at(piece.start + before),
            }
        }
        self.origin_at(self.text.len())
    }

    fn origin_at(&self, offset: usize) -> Option<(&str, usize)> {
        let piece = &self.pieces
            [self.pieces.partition_point(|piece| piece.start <= offset).checked_sub(1)?];
        let before = if piece.is_literal { self.text.get(piece.start..offset)? } else { "" };
        Some((&piece.file, piece.line as usize + before.matches('\n').count()))
    }

    /// Each piece with its text.
    fn pieces(&self) -> impl Iterator<Item = (&Span, &str)> {
        let ends = self.pieces.iter().skip(1).map(|next| next.start).chain([self.text.len()]);
        self.pieces.iter().zip(ends).map(|(piece, end)| (piece, &self.text[piece.start..end]))
    }
}

/// The byte offset of a line and column, which count from 1.
pub fn offset(text: &str, line: usize, column: usize) -> usize {
    let mut lines = text.split_inclusive('\n');
    let start: usize = lines.by_ref().take(line.saturating_sub(1)).map(str::len).sum();
    let within = lines.next().and_then(|text| text.char_indices().take(column).last());
    start + within.map_or(0, |(offset, _)| offset)
}

/// Reads a file as text, and converts line ends to `\n`.
pub fn source(tree: &dyn Tree, path: &TreePath) -> anyhow::Result<Option<String>> {
    let Some(bytes) = tree.read(path)? else { return Ok(None) };
    let text = text::decode(&bytes).map_err(|InvalidText { line, encoding }| {
        anyhow::anyhow!("line {line} of {path} is not {encoding}")
    })?;
    Ok(Some(text.replace("\r\n", "\n").replace('\r', "\n")))
}
