//! Render errors, with an excerpt of the user's file.

use std::fmt;
use std::sync::LazyLock;

use brine_runtime::terminal::sanitize;
use regex::Regex;

use super::source;
use crate::tree::{Tree, TreePath};

/// The lines shown on each side of an error, and the characters shown per line.
const CONTEXT_LINES: usize = 2;
const WIDTH: usize = 160;

const HIDDEN: &str = "***";

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub struct RenderError {
    pub file: String,
    pub line: Option<usize>,
    pub problem: String,
    /// Each line's number and text, and whether it is inside a YAML block scalar.
    excerpt: Vec<(usize, String, bool)>,
}

impl RenderError {
    pub fn new(file: &TreePath, problem: impl fmt::Display) -> Self {
        let problem = format!("{problem:#}");
        Self { file: file.to_string(), line: None, problem, excerpt: Vec::new() }
    }

    /// Sets the error's line, and reads the excerpt around it.
    pub fn at(self, line: usize, tree: &dyn Tree) -> Self {
        let text = TreePath::new(&self.file).and_then(|path| source(tree, &path));
        let text = text.ok().flatten().unwrap_or_default();
        let near =
            (1usize..).zip(with_blocks(&text)).filter(|(at, _)| at.abs_diff(line) <= CONTEXT_LINES);
        let excerpt =
            near.map(|(at, (text, in_block))| (at, text.chars().take(WIDTH).collect(), in_block));
        let excerpt = excerpt.collect();
        Self { line: Some(line), excerpt, ..self }
    }

    /// Redacts the excerpt of a file with secrets: only the keys and the structure of Jinja tags
    /// remain.
    pub fn without_values(mut self) -> Self {
        for (_, text, in_block) in &mut self.excerpt {
            *text = hide_values(text, *in_block);
        }
        self
    }

    /// Such as `users/init.sls, line 4`.
    pub fn location(&self) -> String {
        let line = self.line.map(|line| format!(", line {line}")).unwrap_or_default();
        format!("{}{line}", sanitize(&self.file))
    }
}

impl fmt::Display for RenderError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.location(), sanitize(&self.problem))?;
        for (number, text, _) in &self.excerpt {
            let mark = if Some(*number) == self.line { '>' } else { ' ' };
            write!(f, "\n{mark} {number:>4} | {}", sanitize(text))?;
        }
        Ok(())
    }
}

/// Yields each line, and whether it is inside a `|` or `>` block scalar.
fn with_blocks(text: &str) -> impl Iterator<Item = (&str, bool)> {
    let mut opened_at = None;
    text.lines().map(move |line| {
        let (indent, is_neutral) = (
            line.len() - line.trim_start().len(),
            line.trim().is_empty() || line.starts_with("{%"),
        );
        let in_block = opened_at.is_some_and(|outer| indent > outer || is_neutral);
        if !in_block {
            let mut words = line.split_whitespace();
            opened_at =
                words.any(|word| word.len() <= 3 && word.starts_with(['|', '>'])).then_some(indent);
        }
        (line, in_block)
    })
}

fn hide_values(line: &str, in_block: bool) -> String {
    static PARTS: LazyLock<[Regex; 3]> = LazyLock::new(|| {
        [
            r"^\s*(- +)*([\w.-]+:( +|$))?",
            r"\{\{.*?\}\}|\{%.*?%\}",
            r#"'(\\.|[^'\\])*('|$)|"(\\.|[^"\\])*("|$)|\b\d[\w.]*"#,
        ]
        .map(|pattern| Regex::new(pattern).expect("a fixed pattern"))
    });
    let [key, tag, literal] = &*PARTS;
    let hide = |text: &str| if text.trim().is_empty() { text.to_owned() } else { HIDDEN.into() };
    let (kept, rest) =
        line.split_at(key.find(line).filter(|_| !in_block).map_or(0, |key| key.end()));
    let (mut shown, mut done) = (kept.to_owned(), 0);
    for tag in tag.find_iter(rest) {
        shown += &hide(&rest[done..tag.start()]);
        shown += &literal.replace_all(tag.as_str(), HIDDEN);
        done = tag.end();
    }
    shown + &hide(&rest[done..])
}

pub(super) fn to_render_error(
    error: &brine_jinja::Error,
    path: &TreePath,
    tree: &dyn Tree,
) -> RenderError {
    match error.location() {
        Some((file, line)) => {
            RenderError::new(&TreePath::new(file).unwrap_or_else(|_| path.clone()), error)
                .at(line as usize, tree)
        }
        None => RenderError::new(path, error),
    }
}
