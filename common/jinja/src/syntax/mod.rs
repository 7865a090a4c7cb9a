//! Compiles source text to a [`Template`]: the `lexer` produces tokens, the `parser` builds a
//! `tree`, and `scopes` assigns each variable a slot.

mod expressions;
mod lexer;
mod literals;
mod parser;
mod scopes;
mod statements;
pub(crate) mod tree;
mod uses;

use self::tree::{Block, Function};
use crate::Text;
use crate::error::Result;

/// Jinja's lexer options.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Syntax {
    pub block_start_string: String,
    pub block_end_string: String,
    pub variable_start_string: String,
    pub variable_end_string: String,
    pub comment_start_string: String,
    pub comment_end_string: String,
    pub line_statement_prefix: Option<String>,
    pub line_comment_prefix: Option<String>,
    pub trim_blocks: bool,
    pub lstrip_blocks: bool,
    pub newline_sequence: String,
    pub keep_trailing_newline: bool,
}

impl Default for Syntax {
    fn default() -> Self {
        Self {
            block_start_string: "{%".into(),
            block_end_string: "%}".into(),
            variable_start_string: "{{".into(),
            variable_end_string: "}}".into(),
            comment_start_string: "{#".into(),
            comment_end_string: "#}".into(),
            line_statement_prefix: None,
            line_comment_prefix: None,
            trim_blocks: false,
            lstrip_blocks: false,
            newline_sequence: "\n".into(),
            keep_trailing_newline: false,
        }
    }
}

pub struct Template {
    pub name: Text,
    /// The filters, tests, functions, grains and templates that it references in any branch, in
    /// order.
    pub uses: Vec<Use>,
    /// The line of its first `{{ }}` inside `load_yaml` or `load_json`.
    pub print_in_load_block: Option<u32>,
    pub(crate) root: Function,
    pub(crate) blocks: Vec<Block>,
    pub(crate) uses_self: bool,
}

pub struct Use {
    pub kind: UseKind,
    pub name: Text,
    pub line: u32,
    /// If true, an unknown name is an error only when this use is executed.
    pub(crate) is_conditional: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum UseKind {
    Filter,
    Test,
    /// `value.name()`
    Method,
    /// `salt['a.b']`, `salt.a.b` or `'a.b' in salt`
    SaltFunction,
    /// `grains.name`, `grains['name']`, or a path passed to `grains.get` or a similar function.
    Grain,
    /// A file that is imported, included or extended by a fixed name.
    Template,
}

impl Template {
    /// Errors count lines from `first_line`.
    pub fn compile(name: &str, source: &str, syntax: &Syntax, first_line: u32) -> Result<Self> {
        let name = Text::from(name);
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        let source =
            source.strip_suffix('\n').filter(|_| !syntax.keep_trailing_newline).unwrap_or(&source);
        let tokens = lexer::tokenize(&name, source, syntax, first_line)?;
        let mut template = parser::parse(name, source, tokens)?;
        scopes::resolve(&mut template);
        Ok(template)
    }
}
