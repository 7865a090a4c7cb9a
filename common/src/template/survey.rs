//! What a template names that Brine lacks. It is read from the tokens, so it covers every branch.

use minijinja::ErrorKind;
use minijinja::machinery::Token;

use super::{DIALECT, Functions, Templates, salt, source, tags};
use crate::tree::TreePath;

#[derive(Debug, Default, PartialEq)]
pub struct Survey {
    pub lacks: Vec<Lack>,
    /// The files that it imports or includes by a fixed name.
    pub imports: Vec<TreePath>,
}

#[derive(Debug, PartialEq)]
pub struct Lack {
    /// `filter`, `test` or `function`.
    pub kind: &'static str,
    pub name: String,
    pub line: usize,
}

const IMPORTS: &str = "extends from import import_json import_text import_yaml include";

impl Templates {
    /// It is empty for a file that is absent.
    pub fn survey(&self, path: &TreePath, functions: &dyn Functions) -> anyhow::Result<Survey> {
        let source = source(self.tree(), path)?.unwrap_or_default();
        let (tokens, spans): (Vec<_>, Vec<_>) = tags::tokens(&source).into_iter().unzip();
        let mut survey = Survey::default();
        for (place, span) in spans.iter().enumerate() {
            let rest = &tokens[place..];
            survey.imports.extend(import(rest, path));
            if let Some((kind, name)) = lack(rest, functions) {
                survey.lacks.push(Lack { kind, name, line: span.start_line as usize });
            }
        }
        Ok(survey)
    }
}

fn lack(tokens: &[Token<'_>], functions: &dyn Functions) -> Option<(&'static str, String)> {
    use Token::{BlockStart, BracketClose, BracketOpen, Dot, Ident, Pipe, Str};

    let mut state = DIALECT.empty_state();
    let function = |name: String| {
        let is_lacking = name.contains('.') && !salt::is_own(&name) && !functions.has(&name);
        is_lacking.then_some(("function", name))
    };
    match tokens {
        [Pipe, Ident(name), ..] | [BlockStart, Ident("filter"), Ident(name), ..] => {
            let fault = state.apply_filter(name, &[]).err()?;
            (fault.kind() == ErrorKind::UnknownFilter).then(|| ("filter", name.to_string()))
        }
        [Ident("is"), Ident("not"), Ident(name), ..] | [Ident("is"), Ident(name), ..] => {
            let fault = state.perform_test(name, &[]).err()?;
            (fault.kind() == ErrorKind::UnknownTest).then(|| ("test", name.to_string()))
        }
        [Ident("salt"), BracketOpen, Str(name), BracketClose, ..] => function(name.to_string()),
        [Ident("salt"), Dot, Ident(module), Dot, Ident(name), ..] => {
            function(format!("{module}.{name}"))
        }
        _ => None,
    }
}

fn import(tokens: &[Token<'_>], importer: &TreePath) -> Option<TreePath> {
    let [Token::BlockStart, Token::Ident(tag), Token::Str(name), ..] = tokens else { return None };
    IMPORTS.split(' ').find(|known| known == tag)?;
    let folder =
        if name.starts_with("./") || name.starts_with("../") { importer.folder() } else { "" };
    TreePath::new(&format!("{folder}/{name}")).ok()
}
