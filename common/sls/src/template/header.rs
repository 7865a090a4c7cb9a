//! Jinja's options: those of the settings, and the line `#jinja2: {...}`, with which a file changes
//! them for its whole render.

use std::ops::Range;
use std::sync::Arc;

use brine_jinja::{Error, Result, Syntax, fail};
use brine_runtime::python;
use brine_wire::value::{Map, Value, text};

/// The options of a template that has no header.
#[derive(Clone, Default)]
pub struct JinjaOptions {
    pub(crate) of_sls: Arc<Syntax>,
    pub(crate) of_others: Arc<Syntax>,
}

impl JinjaOptions {
    pub(super) fn get(&self, is_sls: bool) -> &Arc<Syntax> {
        if is_sls { &self.of_sls } else { &self.of_others }
    }

    pub(crate) fn are_default(&self) -> bool {
        let default = Syntax::default();
        *self.of_sls == default && *self.of_others == default
    }
}

/// Finds the header, on the first line or after the renderer line, and parses its options. As in
/// Salt, `#jinja2:` without a JSON object is ordinary text.
fn find(source: &str) -> Option<(Range<usize>, Map)> {
    let first = first_line(source);
    let start = if first.starts_with("#!") && !first.starts_with("#!/") { first.len() } else { 0 };
    let line = first_line(&source[start..]);
    let Value::Object(options) = text::parse(line.strip_prefix("#jinja2:")?).ok()? else {
        return None;
    };
    Some((start..start + line.len(), options))
}

/// The line includes its end, which is LF, CRLF or CR.
fn first_line(text: &str) -> &str {
    let Some(end) = text.find(['\r', '\n']) else { return text };
    &text[..end + if text[end..].starts_with("\r\n") { 2 } else { 1 }]
}

pub fn has_header(source: &str) -> bool {
    find(source).is_some()
}

/// Returns the options and the source without the header line, or `None` if there is no header.
pub(super) fn split(source: &str, defaults: &Syntax) -> Result<Option<(Syntax, String)>> {
    let Some((line, options)) = find(source) else { return Ok(None) };
    let rest = [&source[..line.start], &source[line.end..]].concat();
    Ok(Some((with_options(defaults.clone(), &options)?, rest)))
}

pub(crate) fn with_options(mut syntax: Syntax, options: &Map) -> Result<Syntax> {
    for (name, value) in options {
        let text = || {
            let text = value.as_str().filter(|text| !text.is_empty()).map(str::to_owned);
            text.ok_or_else(|| {
                Error::new(format!("the option `{name}` takes text that is not empty"))
            })
        };
        let prefix = || (!value.is_null()).then(text).transpose();
        match name.to_lowercase().as_str() {
            "block_start_string" => syntax.block_start_string = text()?,
            "block_end_string" => syntax.block_end_string = text()?,
            "variable_start_string" => syntax.variable_start_string = text()?,
            "variable_end_string" => syntax.variable_end_string = text()?,
            "comment_start_string" => syntax.comment_start_string = text()?,
            "comment_end_string" => syntax.comment_end_string = text()?,
            "line_statement_prefix" => syntax.line_statement_prefix = prefix()?,
            "line_comment_prefix" => syntax.line_comment_prefix = prefix()?,
            "trim_blocks" => syntax.trim_blocks = python::is_true(value),
            "lstrip_blocks" => syntax.lstrip_blocks = python::is_true(value),
            "keep_trailing_newline" => syntax.keep_trailing_newline = python::is_true(value),
            "newline_sequence" if ["\n", "\r\n", "\r"].contains(&&*text()?) => {
                syntax.newline_sequence = text()?
            }
            "newline_sequence" => fail!("the option `{name}` takes \"\\n\", \"\\r\\n\" or \"\\r\""),
            _ => tracing::warn!("`{name}` is not an option of Jinja, and is ignored as in Salt"),
        }
    }
    let Syntax {
        block_start_string: block,
        variable_start_string: print,
        comment_start_string: comment,
        ..
    } = &syntax;
    if block == print || print == comment || block == comment {
        fail!("the start strings of blocks, variables and comments must differ");
    }
    Ok(syntax)
}
