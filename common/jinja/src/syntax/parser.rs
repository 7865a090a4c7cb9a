//! The parser's state and token helpers. The grammar is in `statements` and `expressions`.

use super::lexer::{Located, Token};
use super::tree::{Block, Body, Function};
use super::{Template, Use, UseKind};
use crate::error::Result;
use crate::{Error, Text, fail, limits};

/// The maximum nesting depth of brackets and tags.
const MAX_NESTING: usize = 100;

pub(super) struct Parser<'a> {
    pub(super) source: &'a str,
    pub(super) tokens: Vec<Located<'a>>,
    pub(super) at: usize,
    pub(super) place: Place,
    pub(super) uses: Vec<Use>,
    pub(super) blocks: Vec<Block>,
    /// Each variable reference so far, and whether it is a read rather than an assignment.
    /// References inside blocks are removed.
    pub(super) mentions: Vec<(&'a str, bool)>,
    pub(super) print_in_load_block: Option<u32>,
    nesting: usize,
}

/// What kinds of tag enclose the current statement.
#[derive(Clone, Copy, Default)]
pub(super) struct Place {
    pub(super) is_conditional: bool,
    pub(super) is_in_scope: bool,
    pub(super) is_in_loop: bool,
    pub(super) is_escaped: bool,
    pub(super) is_in_load_block: bool,
}

pub(super) fn parse(name: Text, source: &str, tokens: Vec<Located<'_>>) -> Result<Template> {
    let mut parser = Parser {
        source,
        tokens,
        at: 0,
        place: Place::default(),
        uses: Vec::new(),
        blocks: Vec::new(),
        mentions: Vec::new(),
        print_in_load_block: None,
        nesting: 0,
    };
    let (statements, _) = parser.statements(&[]).map_err(|error| error.at(&name, parser.line()))?;
    Ok(Template {
        name,
        root: Function { slots: 0, body: Body { scope: Vec::new(), statements } },
        uses_self: parser.reads("self", 0),
        uses: parser.uses,
        blocks: parser.blocks,
        print_in_load_block: parser.print_in_load_block,
    })
}

impl<'a> Parser<'a> {
    pub(super) fn peek(&self) -> &Token<'a> {
        self.peek_at(0)
    }

    pub(super) fn peek_at(&self, ahead: usize) -> &Token<'a> {
        self.tokens.get(self.at + ahead).map_or(&Token::End, |next| &next.token)
    }

    pub(super) fn line(&self) -> u32 {
        self.tokens[self.at.min(self.tokens.len() - 1)].line
    }

    pub(super) fn skip(&mut self, token: Token<'_>) -> bool {
        let is_there = *self.peek() == token;
        self.at += usize::from(is_there);
        is_there
    }

    pub(super) fn skip_word(&mut self, word: &str) -> bool {
        self.skip(Token::Name(word))
    }

    pub(super) fn skip_words(&mut self, first: &str, second: &str) -> bool {
        let are_there =
            *self.peek() == Token::Name(first) && *self.peek_at(1) == Token::Name(second);
        self.at += if are_there { 2 } else { 0 };
        are_there
    }

    pub(super) fn skip_symbol(&mut self, symbol: &'static str) -> bool {
        self.skip(Token::Symbol(symbol))
    }

    pub(super) fn expect(&mut self, token: Token<'_>) -> Result<()> {
        if self.skip(token.clone()) { Ok(()) } else { Err(self.expected(&describe(&token))) }
    }

    pub(super) fn name(&mut self) -> Result<&'a str> {
        let &Token::Name(name) = self.peek() else { return Err(self.expected("a name")) };
        self.at += 1;
        Ok(name)
    }

    pub(super) fn expected(&self, what: &str) -> Error {
        Error::new(format!("expected {what}, and found {}", describe(self.peek())))
    }

    /// Parses comma-separated items up to `closing`. A trailing comma is allowed.
    pub(super) fn separated<T>(
        &mut self,
        closing: &'static str,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.skip_symbol(closing) {
            items.push(item(self)?);
            if *self.peek() != Token::Symbol(closing) && !self.skip_symbol(",") {
                return Err(self.expected(&format!("`,` or `{closing}`")));
            }
        }
        Ok(items)
    }

    pub(super) fn nested<T>(&mut self, inner: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.nesting == MAX_NESTING {
            fail!("brackets and tags go deeper than the limit of {MAX_NESTING} levels");
        }
        self.nesting += 1;
        let result = limits::with_stack(|| inner(self));
        self.nesting -= 1;
        result
    }

    pub(super) fn within<T>(
        &mut self,
        place: Place,
        inner: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let outer = std::mem::replace(&mut self.place, place);
        let result = inner(self);
        self.place = outer;
        result
    }

    /// Whether the first reference to `name`, from index `after` on, is a read.
    pub(super) fn reads(&self, name: &str, after: usize) -> bool {
        self.mentions[after..].iter().find(|it| it.0 == name).is_some_and(|&(_, reads)| reads)
    }

    pub(super) fn record_use(&mut self, kind: UseKind, name: &str, line: u32) {
        let is_conditional = self.place.is_conditional;
        self.uses.push(Use { kind, name: name.into(), line, is_conditional });
    }
}

fn describe(token: &Token<'_>) -> String {
    match token {
        Token::Name(word) => format!("`{word}`"),
        Token::Symbol(symbol) => format!("`{symbol}`"),
        Token::Text(_) | Token::String(_) => "text".into(),
        Token::Int(_) | Token::Float(_) => "a number".into(),
        Token::PrintStart | Token::TagStart => "a tag".into(),
        Token::PrintEnd | Token::TagEnd => "the end of the tag".into(),
        Token::End => "the end of the file".into(),
    }
}
