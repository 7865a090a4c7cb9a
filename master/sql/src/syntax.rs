//! Parses a statement, and reads what its syntax tree leaves out.

use std::collections::BTreeSet;

use sqlite3_parser::ast::{Cmd, Select, Stmt};
use sqlite3_parser::dialect::TokenType::{self, *};
use sqlite3_parser::lexer::Scanner;
use sqlite3_parser::lexer::sql::{Error as SyntaxError, Parser, ParserError, Tokenizer};
use sqlite3_parser::{Bump, FallibleIterator};

use crate::error::{Error, Result, refuse};

const MAX_STATEMENT_BYTES: usize = 1 << 20;
const MAX_PATH_STEPS: usize = 64;

/// Enough for the deepest statement, in the rewriter and in SQLite. Only the used part is resident.
pub(crate) const STACK_BYTES: usize = 64 << 20;

/// The names that a statement has. It reads no other table or grain.
pub struct Mentions {
    /// In lower case.
    names: BTreeSet<String>,
    /// The names that stand where a table can, in lower case.
    tables: BTreeSet<String>,
    has_all_grains: bool,
}

impl Mentions {
    pub fn table(&self, name: &str) -> bool {
        self.tables.contains(&name.to_lowercase())
    }

    pub fn grain(&self, key: &str) -> bool {
        self.has_all_grains || self.names.contains(&key.to_lowercase())
    }
}

struct Token {
    kind: TokenType,
    start: usize,
    end: usize,
}

/// Checks a statement's syntax, and finds its names without a snapshot.
pub fn mentions(sql: &str) -> Result<Mentions> {
    stacker::grow(STACK_BYTES, || parse(&Bump::new(), sql).map(drop))?;
    let sql = without_mark(sql);
    let mut found =
        Mentions { names: BTreeSet::new(), tables: BTreeSet::new(), has_all_grains: false };
    let (mut previous, mut is_in_from, mut enclosing) = (TK_EOF, false, Vec::new());
    for Token { kind, start, end } in tokens(sql) {
        let name = unquote(&sql[start..end]).to_lowercase();
        let is_star = kind == TK_STAR
            && matches!(previous, TK_SELECT | TK_DISTINCT | TK_ALL | TK_COMMA | TK_DOT);
        found.has_all_grains |= is_star || name == "grains" || name == "natural";
        for path in [Some(&*name), name.strip_prefix("grains:")].into_iter().flatten() {
            let keys = path.match_indices(':').take(MAX_PATH_STEPS).map(|(at, _)| &path[..at]);
            found.names.extend(keys.chain([path]).map(String::from));
        }
        let may_be_table = is_in_from && matches!(previous, TK_FROM | TK_JOIN | TK_COMMA | TK_LP);
        match kind {
            TK_FROM if previous != TK_DISTINCT => is_in_from = true,
            TK_SELECT | TK_WHERE | TK_GROUP | TK_ORDER => is_in_from = false,
            TK_LP => enclosing.push(std::mem::replace(&mut is_in_from, may_be_table)),
            TK_RP => is_in_from = enclosing.pop().unwrap_or_default(),
            _ => found.tables.extend(may_be_table.then_some(name)),
        }
        previous = kind;
    }
    Ok(found)
}

/// Parses exactly one `SELECT`.
pub(crate) fn parse<'a>(arena: &'a Bump, sql: &'a str) -> Result<&'a Select<'a>> {
    if sql.len() > MAX_STATEMENT_BYTES {
        refuse!("the query is longer than the limit of 1 MiB")
    }
    if sql.contains('\0') {
        refuse!("the query contains a NUL character; save it as UTF-8")
    }
    let sql = without_mark(sql);
    let all = Vec::from_iter(tokens(sql));
    let statements = all.split(|token| token.kind == TK_SEMI).filter(|it| !it.is_empty());
    if statements.count() > 1 {
        refuse!("a query is one statement, but this has several")
    }
    if let Some(name) =
        all.iter().find(|it| it.kind == TK_ID && is_too_deep(&sql[it.start..it.end]))
    {
        refuse!("a name has more than {MAX_PATH_STEPS} colons: {:.40}...", &sql[name.start..])
    }
    let is_select =
        all.first().is_none_or(|it| matches!(it.kind, TK_SELECT | TK_WITH | TK_VALUES | TK_ID));
    let parsed = is_select.then(|| Parser::new(arena, sql.as_bytes()).next().map_err(explain));
    match parsed.transpose()? {
        Some(Some(Cmd::Stmt(Stmt::Select(select)))) => Ok(select),
        Some(None) => refuse!("the query is empty"),
        _ => refuse!("a query can only read, so it must be a SELECT"),
    }
}

/// The text of each result column of the statement, which is its name unless it has an alias.
pub(crate) fn result_texts(sql: &str) -> Vec<&str> {
    let sql = without_mark(sql);
    let (mut texts, mut depth, mut is_in_list) = (Vec::new(), 0, false);
    let (mut span, mut previous) = (None, TK_EOF);
    for Token { kind, start, end } in tokens(sql) {
        match kind {
            _ if depth > 0 || kind == TK_LP => {
                depth += i32::from(kind == TK_LP) - i32::from(kind == TK_RP);
            }
            TK_SELECT | TK_DISTINCT | TK_ALL if span.is_none() => {
                is_in_list = true;
                continue;
            }
            TK_COMMA => {
                texts.extend(span.take().map(|(start, end)| &sql[start..end]));
                continue;
            }
            TK_FROM if previous == TK_DISTINCT => {}
            TK_FROM | TK_WHERE | TK_GROUP | TK_HAVING | TK_ORDER | TK_LIMIT | TK_UNION
            | TK_EXCEPT | TK_INTERSECT | TK_SEMI => break,
            _ => {}
        }
        if is_in_list {
            span = Some((span.map_or(start, |(start, _)| start), end));
        }
        previous = kind;
    }
    texts.extend(span.map(|(start, end)| &sql[start..end]));
    texts
}

/// The content of a name or a string.
pub(crate) fn unquote(token: &str) -> String {
    let inner = token.get(1..token.len().saturating_sub(1));
    match (token.get(..1), inner) {
        (Some("["), Some(inner)) => inner.into(),
        (Some(mark @ ("\"" | "'" | "`")), Some(inner)) => inner.replace(&mark.repeat(2), mark),
        _ => token.into(),
    }
}

/// Writes a name for SQLite. Unlike double quotes, these never make a string.
pub(crate) fn quote(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

fn is_too_deep(name: &str) -> bool {
    name.matches(':').count() > MAX_PATH_STEPS
}

fn without_mark(sql: &str) -> &str {
    sql.trim_start_matches('\u{feff}')
}

/// Ends at the first malformed token.
fn tokens(sql: &str) -> impl Iterator<Item = Token> {
    let mut scanner = Scanner::new(Tokenizer::new());
    std::iter::from_fn(move || {
        let (start, token, end) = scanner.scan(sql.as_bytes()).ok()?;
        token.map(|(_, kind)| Token { kind, start, end })
    })
}

fn explain(error: SyntaxError) -> Error {
    let (problem, position) = match &error {
        SyntaxError::ParserError(ParserError::SyntaxError(_), _) => {
            let hint = "a name needs double quotes if it is a keyword, or has a space or a sign";
            return Error::Query(format!("{error}; {hint}"));
        }
        SyntaxError::UnterminatedLiteral(at) | SyntaxError::UnterminatedBracket(at) => {
            ("a quote is not closed", at)
        }
        SyntaxError::UnterminatedBlockComment(at) => ("a comment is not closed", at),
        SyntaxError::BadNumber(at) | SyntaxError::MalformedHexInteger(at) => {
            ("a number is malformed", at)
        }
        SyntaxError::UnrecognizedToken(at)
        | SyntaxError::BadVariableName(at)
        | SyntaxError::ExpectedEqualsSign(at)
        | SyntaxError::MalformedBlobLiteral(at) => ("unrecognized token", at),
        _ => return Error::Query(error.to_string()),
    };
    Error::Query(position.as_ref().map_or(problem.into(), |at| format!("{problem} at {at}")))
}
