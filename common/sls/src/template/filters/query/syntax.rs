//! Parses a JMESPath expression, by the precedence of its operators.

use brine_jinja::{Error, Result, Value, fail, nested};
use brine_wire::value::text;

use crate::template::convert::{self, Order};

/// It also bounds the depth of the tree.
const MAX_BYTES: usize = 2000;

/// The punctuation, longest first, with how tightly each binds the expression before it.
const SYMBOLS: [(&str, u8); 24] = [
    ("[]", 9),
    ("[?", 21),
    ("||", 2),
    ("&&", 3),
    ("==", 5),
    ("!=", 5),
    ("<=", 5),
    (">=", 5),
    ("<", 5),
    (">", 5),
    ("|", 1),
    ("*", 20),
    (".", 40),
    ("!", 45),
    ("{", 50),
    ("[", 55),
    ("(", 60),
    ("]", 0),
    ("}", 0),
    (")", 0),
    (",", 0),
    (":", 0),
    ("@", 0),
    ("&", 0),
];

/// An operator that binds less tightly than this ends a projection.
const PROJECTION: u8 = 10;

pub(super) enum Node {
    Current,
    Literal(Value),
    Field(String),
    Index(i64),
    Slice([Value; 3]),
    /// The values of a map.
    Values,
    Flatten,
    /// The members for which a condition holds.
    Filter(Box<Node>),
    /// Applies an expression to each member, and drops the nulls.
    Each(Box<Node>),
    /// Applies the second to the result of the first.
    Then(Box<Node>, Box<Node>),
    List(Vec<Node>),
    Map(Vec<(String, Node)>),
    Not(Box<Node>),
    /// A comparison, `&&` or `||`.
    Binary(&'static str, Box<Node>, Box<Node>),
    Call(String, Vec<Node>),
    /// `&expression`, as the argument of a function.
    Reference(Box<Node>),
}

enum Token {
    Symbol(&'static str),
    Name(String),
    Number(i64),
    Literal(Value),
}

pub(super) fn parse(query: &str) -> Result<Node> {
    if query.len() > MAX_BYTES {
        fail!("the query is longer than the limit of {MAX_BYTES} bytes");
    }
    let (mut rest, mut tokens) = (query.trim_start(), Vec::new());
    while !rest.is_empty() {
        let (token, length) = token(rest).ok_or_else(invalid)?;
        tokens.push(token);
        rest = rest[length..].trim_start();
    }
    tokens.reverse();
    let mut parser = Parser(tokens);
    let node = parser.expression(0)?;
    if parser.0.is_empty() { Ok(node) } else { Err(invalid()) }
}

fn invalid() -> Error {
    Error::new("the query is not valid JMESPath")
}

/// The first token, and its length.
fn token(text: &str) -> Option<(Token, usize)> {
    if let Some((symbol, _)) = SYMBOLS.iter().find(|(symbol, _)| text.starts_with(symbol)) {
        return Some((Token::Symbol(symbol), symbol.len()));
    }
    let first = text.chars().next().filter(char::is_ascii)?;
    if !matches!(first, '"' | '\'' | '`') {
        let is_end = |c: char| !c.is_ascii_alphanumeric() && c != '_';
        let word = &text[..text[1..].find(is_end).map_or(text.len(), |at| at + 1)];
        let is_name = first == '_' || first.is_ascii_alphabetic();
        let token =
            if is_name { Token::Name(word.into()) } else { Token::Number(word.parse().ok()?) };
        return Some((token, word.len()));
    }
    let mut is_escaped = false;
    let end = 1 + text[1..].find(|c| {
        let is_end = c == first && !is_escaped;
        is_escaped = c == '\\' && !is_escaped;
        is_end
    })?;
    let inside = text[1..end].replace(&format!("\\{first}"), &first.to_string());
    let token = match first {
        '"' => Token::Name(text::parse(&text[..=end]).ok()?.as_str()?.into()),
        '\'' => Token::Literal(inside.into()),
        // An older form of the language allows text without quotes here.
        _ => Token::Literal(match text::parse(&inside) {
            Ok(data) => convert::from_data(&data, Order::Sorted),
            Err(_) => inside.trim_start().into(),
        }),
    };
    Some((token, end + 1))
}

fn power(symbol: &str) -> u8 {
    SYMBOLS.iter().find(|(known, _)| *known == symbol).map_or(0, |(_, power)| *power)
}

fn then(first: Node, second: Node) -> Node {
    Node::Then(first.into(), second.into())
}

/// The tokens that are left, with the next one last.
struct Parser(Vec<Token>);

impl Parser {
    /// The symbol that comes after `ahead` tokens, or the empty string.
    fn peek(&self, ahead: usize) -> &'static str {
        match self.0.iter().rev().nth(ahead) {
            Some(Token::Symbol(symbol)) => symbol,
            _ => "",
        }
    }

    fn takes(&mut self, symbol: &str) -> bool {
        self.peek(0) == symbol && self.0.pop().is_some()
    }

    fn expect(&mut self, symbol: &str) -> Result<()> {
        if self.takes(symbol) { Ok(()) } else { Err(invalid()) }
    }

    fn expression(&mut self, least: u8) -> Result<Node> {
        nested(|| {
            let mut node = self.prefix()?;
            while power(self.peek(0)) > least {
                node = self.suffix(node)?;
            }
            Ok(node)
        })
    }

    fn enclosed(&mut self, close: &str) -> Result<Node> {
        let node = self.expression(0)?;
        self.expect(close).map(|()| node)
    }

    fn prefix(&mut self) -> Result<Node> {
        let is_list = !matches!(self.0.iter().rev().nth(1), Some(Token::Number(_)))
            && !matches!((self.peek(1), self.peek(2)), (":", _) | ("*", "]"));
        if matches!(self.peek(0), "[]" | "[?") || self.peek(0) == "[" && !is_list {
            return self.suffix(Node::Current);
        }
        Ok(match self.0.pop().ok_or_else(invalid)? {
            Token::Literal(value) => Node::Literal(value),
            Token::Name(name) if self.peek(0) == "(" => {
                self.0.pop();
                Node::Call(name, if self.takes(")") { Vec::new() } else { self.list(")")? })
            }
            Token::Name(name) => Node::Field(name),
            Token::Symbol("@") => Node::Current,
            Token::Symbol("*") => then(Node::Values, self.projection(power("*"))?),
            Token::Symbol("(") => self.enclosed(")")?,
            Token::Symbol("!") => Node::Not(self.expression(power("!"))?.into()),
            Token::Symbol("&") => Node::Reference(self.expression(0)?.into()),
            Token::Symbol("[") => Node::List(self.list("]")?),
            Token::Symbol("{") => self.map()?,
            _ => return Err(invalid()),
        })
    }

    fn suffix(&mut self, left: Node) -> Result<Node> {
        let symbol = self.peek(0);
        self.0.pop();
        let right = match symbol {
            "." if self.peek(0) == "*" => {
                self.0.pop();
                then(Node::Values, self.projection(power("."))?)
            }
            "." => self.after_dot(power("."))?,
            "|" => self.expression(power("|"))?,
            "[]" => then(Node::Flatten, self.projection(power("[]"))?),
            "[?" => {
                let condition = Node::Filter(self.enclosed("]")?.into());
                then(condition, self.projection(power("[?"))?)
            }
            "[" => self.subscript()?,
            _ if power(symbol) <= power("==") => {
                return Ok(Node::Binary(
                    symbol,
                    left.into(),
                    self.expression(power(symbol))?.into(),
                ));
            }
            _ => return Err(invalid()),
        };
        Ok(then(left, right))
    }

    /// What follows `[`: `*`, an index or a slice.
    fn subscript(&mut self) -> Result<Node> {
        if self.takes("*") {
            return self.expect("]").and_then(|()| self.projection(power("*")));
        }
        let (mut bounds, mut colons) = (<[Value; 3]>::default(), 0);
        loop {
            match self.0.pop() {
                Some(Token::Symbol("]")) => break,
                Some(Token::Symbol(":")) if colons < 2 => colons += 1,
                Some(Token::Number(number)) if matches!(bounds[colons], Value::None) => {
                    bounds[colons] = number.into();
                }
                _ => return Err(invalid()),
            }
        }
        match colons {
            0 => bounds[0].as_i64().map(Node::Index).ok_or_else(invalid),
            _ => Ok(then(Node::Slice(bounds), self.projection(power("*"))?)),
        }
    }

    fn projection(&mut self, least: u8) -> Result<Node> {
        let each = match self.peek(0) {
            next if power(next) < PROJECTION => Node::Current,
            "[" | "[?" => self.expression(least)?,
            _ => self.expect(".").and_then(|()| self.after_dot(least))?,
        };
        Ok(Node::Each(each.into()))
    }

    fn after_dot(&mut self, least: u8) -> Result<Node> {
        if self.takes("[") {
            self.list("]").map(Node::List)
        } else if self.takes("{") {
            self.map()
        } else if matches!(self.0.last(), Some(Token::Name(_) | Token::Symbol("*"))) {
            self.expression(least)
        } else {
            Err(invalid())
        }
    }

    fn list(&mut self, close: &str) -> Result<Vec<Node>> {
        let mut members = vec![self.expression(0)?];
        while self.takes(",") {
            members.push(self.expression(0)?);
        }
        self.expect(close).map(|()| members)
    }

    fn map(&mut self) -> Result<Node> {
        let mut entries = Vec::new();
        while entries.is_empty() || self.takes(",") {
            let Some(Token::Name(key)) = self.0.pop() else { return Err(invalid()) };
            self.expect(":")?;
            entries.push((key, self.expression(0)?));
        }
        self.expect("}").map(|()| Node::Map(entries))
    }
}
