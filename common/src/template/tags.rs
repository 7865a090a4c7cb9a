//! Salt's own tags and Jinja's laxer forms, spelt as minijinja reads them, and the bound on how deep an expression goes.

use std::ops::Range;

use minijinja::machinery::{Span, Token, tokenize};

use super::Result;
use super::error::placed;
use crate::tree::TreePath;

/// The parser and the compiler recurse once for each link of a chain such as `a ~ b ~ c`, and for
/// each `elif`.
const LONGEST_CHAIN: usize = 1000;

/// Changes to a source. None adds or removes a line, so that errors name the user's own.
#[derive(Default)]
pub(super) struct Edits(Vec<(Range<usize>, String)>);

impl Edits {
    pub(super) fn replace(&mut self, span: Span, text: impl Into<String>) {
        self.0.push((span.start_offset as usize..span.end_offset as usize, text.into()));
    }

    /// Texts that are inserted at one place keep their order.
    pub(super) fn insert(&mut self, offset: u32, text: impl Into<String>) {
        self.0.push((offset as usize..offset as usize, text.into()));
    }

    /// Adds a statement after the one whose last token ends at `offset`. It takes over the end of
    /// that tag, and with it the control of whitespace.
    pub(super) fn follow(&mut self, offset: u32, statement: &str) {
        self.insert(offset, format!(" %}}{{% {statement} "));
    }

    pub(super) fn apply(mut self, source: &str) -> String {
        self.0.sort_by_key(|(range, _)| (range.start, range.end));
        let (mut edited, mut done) = (String::with_capacity(source.len()), 0);
        for (range, text) in &self.0 {
            edited.extend([&source[done..range.start.max(done)], text]);
            edited.extend(source[range.clone()].matches('\n'));
            done = range.end.max(done);
        }
        edited + &source[done..]
    }
}

/// The tokens up to the first fault, which the parser will report.
pub(super) fn tokens(source: &str) -> Vec<(Token<'_>, Span)> {
    tokenize(source, false, Default::default()).map_while(Result::ok).collect()
}

pub(super) fn expand(name: &str, source: &str) -> Result<String> {
    let tokens = tokens(source);
    check_chains(name, &tokens)?;
    let mut edits = Edits::default();
    edits.insert(0, own_place(name, &tokens).unwrap_or_default());
    for tag in tokens.split(|(token, _)| matches!(token, Token::BlockStart)).skip(1) {
        let end = tag.iter().position(|(token, _)| matches!(token, Token::BlockEnd));
        let [(Token::Ident(keyword), at), rest @ ..] = &tag[..end.unwrap_or(0)] else { continue };
        let rest = match (*keyword, rest) {
            ("if" | "elif" | "else" | "for", [rest @ .., (Token::Colon, colon)]) => {
                edits.replace(*colon, "");
                rest
            }
            _ => rest,
        };
        let has_context =
            matches!(rest, [.., (Token::Ident("with"), _), (Token::Ident("context"), _)]);
        let is_apart = (*keyword == "from" || keyword.starts_with("import")) && !has_context;
        if is_apart {
            edits.insert(at.start_offset, "set __apart = true %}{% ");
        }
        match (*keyword, rest) {
            ("for", _) => {
                if let Some([(_, first), .., (_, last)] | [(_, first @ last)]) = looped_over(rest) {
                    edits.insert(first.start_offset, " __each((");
                    edits.insert(last.end_offset, "))");
                }
            }
            ("do", _) => edits.replace(*at, "set __unused ="),
            ("endload", _) => edits.replace(*at, "endset"),
            (
                "load_yaml" | "load_json" | "load_text",
                [(Token::Ident("as"), word), (_, target)],
            ) => {
                edits.replace(*at, "set");
                edits.replace(*word, "");
                edits.insert(target.end_offset, format!(" | {keyword}"));
            }
            ("import_yaml" | "import_json" | "import_text", [(_, first), .., (_, last)]) => {
                let word = rest.iter().rposition(|(token, _)| matches!(token, Token::Ident("as")));
                let Some([(_, word), (Token::Ident(target), _), ..]) = word.map(|at| &rest[at..])
                else {
                    let problem = format!("expected `{keyword} FILE as NAME`");
                    return Err(placed(name, at.start_line.into(), problem));
                };
                let format = &keyword["import_".len()..];
                edits.replace(*at, "set __file =");
                edits.insert(word.start_offset.max(first.end_offset), " %}{% import __file ");
                let load = format!("set {target} = __load({target}, '{format}', __file)");
                edits.follow(last.end_offset, &load);
            }
            _ => {}
        }
        if let (true, Some((_, last))) = (is_apart, rest.last()) {
            edits.follow(last.end_offset, "set __apart = false");
        }
    }
    Ok(edits.apply(source))
}

/// What a file begins with so that, when it is imported without context, `tpldir` is its own.
fn own_place(name: &str, tokens: &[(Token<'_>, Span)]) -> Option<String> {
    let matters = |word: &str| ["tpl", "import", "include"].iter().any(|it| word.starts_with(it));
    tokens.iter().find(|(token, _)| matches!(token, Token::Ident(word) if matters(word)))?;
    let path = TreePath::new(name).ok()?;
    let folder = if path.folder().is_empty() { "." } else { path.folder() };
    let [file, folder, dotted] = [path.as_str(), folder, &path.folder().replace('/', ".")]
        .map(brine_wire::value::Value::from);
    Some(format!(
        "{{% if __apart is defined and __apart %}}{{% set __apart = false %}}{{% set tplfile = {file} %}}\
         {{% set tpldir = {folder} %}}{{% set tpldot = {dotted} %}}{{% endif %}}"
    ))
}

/// The line of the first print inside a `load_yaml` or `load_json` block.
pub(super) fn print_to_be_loaded(source: &str) -> Option<usize> {
    let mut is_open = false;
    tokens(source).windows(2).find_map(|pair| {
        match (&pair[0].0, &pair[1].0) {
            (Token::BlockStart, Token::Ident("load_yaml" | "load_json")) => is_open = true,
            (Token::BlockStart, Token::Ident("endload")) => is_open = false,
            _ => {}
        }
        (is_open && matches!(pair[1].0, Token::VariableStart))
            .then_some(pair[1].1.start_line.into())
    })
}

/// The tokens of `for TARGET in THESE if TEST recursive`, which may be a tuple without brackets.
fn looped_over<'t, 'a>(tag: &'t [(Token<'a>, Span)]) -> Option<&'t [(Token<'a>, Span)]> {
    let start = 1 + tag.iter().position(|(token, _)| matches!(token, Token::Ident("in")))?;
    let (rest, mut depth) = (&tag[start..], 0);
    let end = rest.windows(2).position(|pair| {
        depth += nesting(&pair[0].0);
        depth == 0
            && matches!(pair[1].0, Token::Ident("if" | "recursive"))
            && ends_operand(&pair[0].0)
    });
    Some(end.map_or(rest, |last| &rest[..=last]))
}

/// After any other token, a word is a name and no keyword.
pub(super) fn ends_operand(token: &Token<'_>) -> bool {
    use Token::{Comma, Float, Ident, Int, Int128, Str, String};
    match token {
        Ident(word) => !["and", "or", "not", "in", "is"].contains(word),
        Str(_) | String(_) | Int(_) | Int128(_) | Float(_) | Comma => true,
        _ => nesting(token) < 0,
    }
}

/// How a token changes the number of open brackets.
pub(super) fn nesting(token: &Token<'_>) -> i32 {
    match token {
        Token::ParenOpen | Token::BracketOpen | Token::BraceOpen => 1,
        Token::ParenClose | Token::BracketClose | Token::BraceClose => -1,
        _ => 0,
    }
}

fn check_chains(name: &str, tokens: &[(Token<'_>, Span)]) -> Result<()> {
    // The length of the chain around each open bracket, and of the `elif`s around each open `if`.
    let (mut brackets, mut branches) = (Vec::new(), Vec::new());
    let (mut chain, mut elifs, mut starts_tag) = (0, 0, false);
    for (token, span) in tokens {
        match token {
            Token::Ident("if") if starts_tag => branches.push(elifs),
            Token::Ident("elif") if starts_tag => elifs += 1,
            Token::Ident("endif") if starts_tag => elifs = branches.pop().unwrap_or(0),
            Token::BlockStart | Token::VariableStart => chain = 0,
            Token::Comma => chain = brackets.last().copied().unwrap_or(0),
            Token::ParenOpen | Token::BracketOpen | Token::BraceOpen => {
                chain += 1;
                brackets.push(chain);
            }
            Token::ParenClose | Token::BracketClose | Token::BraceClose => {
                chain = brackets.pop().unwrap_or(0);
            }
            _ => chain += 1,
        }
        if chain + elifs > LONGEST_CHAIN {
            let problem = format!("this goes deeper than the limit of {LONGEST_CHAIN} terms");
            return Err(placed(name, span.start_line.into(), problem));
        }
        starts_tag = matches!(token, Token::BlockStart);
    }
    Ok(())
}
