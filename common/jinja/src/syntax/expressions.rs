//! The grammar of expressions, from the loosest binding to the tightest.

use super::lexer::{Located, Token};
use super::parser::Parser;
use super::tree::{
    CallArguments, Comparison, Expression, ExpressionKind as Kind, Literal, Operator,
};
use super::{UseKind, uses};
use crate::error::Result;
use crate::{Text, fail};

/// The maximum number of terms in a chain such as `a + b + c`. Tree walks recurse once per term.
const MAX_HEIGHT: usize = 1000;

/// The maximum length of an expression quoted in an error.
const SUBJECT_BYTES: usize = 120;

const COMPARISONS: [(&str, Comparison); 6] = [
    ("==", Comparison::Equal),
    ("!=", Comparison::NotEqual),
    ("<", Comparison::Less),
    ("<=", Comparison::LessOrEqual),
    (">", Comparison::Greater),
    (">=", Comparison::GreaterOrEqual),
];

type Level<'a> = fn(&mut Parser<'a>) -> Result<Expression>;

pub(super) fn node(mut kind: Kind, line: u32) -> Result<Expression> {
    let mut height = 0;
    kind.each_child(&mut |child| height = height.max(child.height + 1));
    if height > MAX_HEIGHT {
        fail!("this goes deeper than the limit of {MAX_HEIGHT} terms");
    }
    Ok(Expression { kind: Box::new(kind), line, height })
}

pub(super) fn variable(name: &str) -> Kind {
    Kind::Variable { variable: name.into(), subject: format!("`{name}`").into() }
}

pub(super) fn constant(name: &str) -> Option<Literal> {
    match name {
        "true" | "True" => Some(Literal::Bool(true)),
        "false" | "False" => Some(Literal::Bool(false)),
        "none" | "None" => Some(Literal::None),
        _ => None,
    }
}

impl<'a> Parser<'a> {
    /// One item, or a tuple of them without brackets.
    pub(super) fn items(&mut self, item: Level<'a>) -> Result<Expression> {
        let (line, first) = (self.line(), item(self)?);
        if *self.peek() != Token::Symbol(",") {
            return Ok(first);
        }
        let mut items = vec![first];
        while self.skip_symbol(",")
            && !matches!(self.peek(), Token::PrintEnd | Token::TagEnd | Token::Symbol(")"))
        {
            items.push(item(self)?);
        }
        node(Kind::Tuple(items), line)
    }

    pub(super) fn expression(&mut self) -> Result<Expression> {
        self.nested(|parser| {
            let (line, uses) = (parser.line(), parser.uses.len());
            let mut then = parser.or()?;
            while parser.skip_word("if") {
                let test = parser.or()?;
                let otherwise =
                    parser.skip_word("else").then(|| parser.expression()).transpose()?;
                then = node(Kind::If { test, then, otherwise }, line)?;
                parser.uses[uses..].iter_mut().for_each(|used| used.is_conditional = true);
            }
            Ok(then)
        })
    }

    /// An expression without an `if`.
    pub(super) fn or(&mut self) -> Result<Expression> {
        let (line, mut left) = (self.line(), self.and()?);
        while self.skip_word("or") {
            left = node(Kind::Or(left, self.and()?), line)?;
        }
        Ok(left)
    }

    fn and(&mut self) -> Result<Expression> {
        let (line, mut left) = (self.line(), self.not()?);
        while self.skip_word("and") {
            left = node(Kind::And(left, self.not()?), line)?;
        }
        Ok(left)
    }

    fn not(&mut self) -> Result<Expression> {
        let line = self.line();
        let count = std::iter::repeat_with(|| self.skip_word("not")).take_while(|&not| not).count();
        (0..count).try_fold(self.comparison()?, |operand, _| node(Kind::Not(operand), line))
    }

    fn comparison(&mut self) -> Result<Expression> {
        let (line, first, mut rest) = (self.line(), self.sum()?, Vec::new());
        loop {
            let comparison = match COMPARISONS.iter().find(|(symbol, _)| self.skip_symbol(symbol)) {
                Some(&(_, comparison)) => comparison,
                None if self.skip_word("in") => Comparison::In,
                None if self.skip_words("not", "in") => Comparison::NotIn,
                None if rest.is_empty() => return Ok(first),
                None => return node(Kind::Compare(first, rest), line),
            };
            rest.push((comparison, self.sum()?));
        }
    }

    fn sum(&mut self) -> Result<Expression> {
        self.arithmetic(&[("+", Operator::Add), ("-", Operator::Subtract)], Self::concat)
    }

    fn concat(&mut self) -> Result<Expression> {
        let (line, first) = (self.line(), self.product()?);
        if *self.peek() != Token::Symbol("~") {
            return Ok(first);
        }
        let mut parts = vec![first];
        while self.skip_symbol("~") {
            parts.push(self.product()?);
        }
        node(Kind::Concat { parts, is_escaped: self.place.is_escaped }, line)
    }

    fn product(&mut self) -> Result<Expression> {
        use Operator::{Divide, FloorDivide, Modulo, Multiply};
        let operators = [("*", Multiply), ("/", Divide), ("//", FloorDivide), ("%", Modulo)];
        self.arithmetic(&operators, Self::power)
    }

    /// Unlike in Python, `**` is left-associative.
    fn power(&mut self) -> Result<Expression> {
        self.arithmetic(&[("**", Operator::Power)], Self::filtered)
    }

    fn arithmetic(
        &mut self,
        operators: &[(&'static str, Operator)],
        operand: Level<'a>,
    ) -> Result<Expression> {
        let (line, mut left) = (self.line(), operand(self)?);
        while let Some(&(_, operator)) = operators.iter().find(|it| self.skip_symbol(it.0)) {
            left = node(Kind::Arithmetic(operator, left, operand(self)?), line)?;
        }
        Ok(left)
    }

    fn filtered(&mut self) -> Result<Expression> {
        let mut value = self.signed()?;
        loop {
            let line = self.line();
            value = if self.skip_symbol("|") {
                let (name, arguments) = self.filter()?;
                node(Kind::Filter(value, name, arguments), line)?
            } else if self.skip_word("is") {
                self.test(value, line)?
            } else if self.skip_symbol("(") {
                node(Kind::Call(value, self.arguments()?), line)?
            } else {
                return Ok(value);
            };
        }
    }

    pub(super) fn filter(&mut self) -> Result<(Text, CallArguments)> {
        let (line, name) = (self.line(), self.dotted_name(UseKind::Filter)?);
        let arguments =
            self.skip_symbol("(").then(|| self.arguments()).transpose()?.unwrap_or_default();
        let named = match &*name {
            "map" => Some((UseKind::Filter, 0)),
            "select" | "reject" => Some((UseKind::Test, 0)),
            "selectattr" | "rejectattr" => Some((UseKind::Test, 1)),
            _ => None,
        };
        if let Some((kind, place)) = named
            && let Some(inner) = arguments.positional.get(place).and_then(|it| it.kind.as_text())
        {
            self.uses.push(super::Use { kind, name: inner.clone(), line, is_conditional: true });
        }
        Ok((name, arguments))
    }

    fn test(&mut self, value: Expression, line: u32) -> Result<Expression> {
        let (is_negated, name) = (self.skip_word("not"), self.dotted_name(UseKind::Test)?);
        let arguments = match self.peek() {
            Token::Name("is") => fail!("one `is` cannot follow another"),
            Token::Name("else" | "or" | "and") => CallArguments::default(),
            Token::Name(_)
            | Token::String(_)
            | Token::Int(_)
            | Token::Float(_)
            | Token::Symbol("[" | "{") => {
                CallArguments { positional: vec![self.postfix()?], ..CallArguments::default() }
            }
            _ => self.skip_symbol("(").then(|| self.arguments()).transpose()?.unwrap_or_default(),
        };
        let test = node(Kind::Test(value, name, arguments), line)?;
        if is_negated { node(Kind::Not(test), line) } else { Ok(test) }
    }

    fn dotted_name(&mut self, kind: UseKind) -> Result<Text> {
        let (line, mut name) = (self.line(), self.name()?.to_owned());
        while self.skip_symbol(".") {
            name.extend([".", self.name()?]);
        }
        self.record_use(kind, &name, line);
        Ok(name.into())
    }

    fn signed(&mut self) -> Result<Expression> {
        let (line, is_minus) = (self.line(), self.skip_symbol("-"));
        if !is_minus && !self.skip_symbol("+") {
            return self.postfix();
        }
        node(Kind::Sign { is_minus, operand: self.nested(Self::signed)? }, line)
    }

    fn postfix(&mut self) -> Result<Expression> {
        let first = self.at;
        for (kind, name) in uses::at_start(std::array::from_fn(|ahead| self.peek_at(ahead))) {
            self.record_use(kind, &name, self.line());
        }
        let mut of = self.primary()?;
        loop {
            let line = self.line();
            let kind = if self.skip_symbol(".") {
                match *self.peek() {
                    Token::Int(_) => {
                        Kind::Item { of, key: self.primary()?, subject: self.subject(first) }
                    }
                    _ => {
                        let name = self.name()?;
                        if *self.peek() == Token::Symbol("(") {
                            self.record_use(UseKind::Method, name, line);
                        }
                        Kind::Attribute { of, name: name.into(), subject: self.subject(first) }
                    }
                }
            } else if self.skip_symbol("[") {
                self.subscript(of, first)?
            } else if self.skip_symbol("(") {
                Kind::Call(of, self.arguments()?)
            } else {
                return Ok(of);
            };
            of = node(kind, line)?;
        }
    }

    /// The source from token `first` to the current one, without literals and arguments, which may
    /// be secrets.
    fn subject(&self, first: usize) -> Text {
        let (mut subject, mut depth) = (String::new(), 0);
        for (place, Located { token, bytes, .. }) in self.tokens[first..self.at].iter().enumerate()
        {
            let opens = matches!(token, Token::Symbol("(" | "[" | "{"));
            let hides = opens && (depth > 0 || place == 0 || *token == Token::Symbol("("));
            depth -= usize::from(depth > 0 && matches!(token, Token::Symbol(")" | "]" | "}")));
            let is_literal = !subject.contains(['.', '['])
                && !matches!(token, Token::Name(_) | Token::Symbol(_));
            if subject.len() + bytes.len() > SUBJECT_BYTES {
                subject.push_str("...");
                break;
            } else if depth == 0 {
                subject.push_str(if is_literal { "***" } else { &self.source[bytes.clone()] });
            }
            depth += usize::from(hides);
        }
        format!("`{subject}`").into()
    }

    fn subscript(&mut self, of: Expression, first: usize) -> Result<Kind> {
        let bound = |parser: &mut Self| {
            let is_absent = matches!(parser.peek(), Token::Symbol(":" | "]"));
            (!is_absent).then(|| parser.expression()).transpose()
        };
        let (line, start) = (self.line(), bound(self)?);
        if self.skip_symbol(":") {
            let stop = bound(self)?;
            let step = if self.skip_symbol(":") { bound(self)? } else { None };
            self.expect(Token::Symbol("]"))?;
            return Ok(Kind::Slice(of, [start, stop, step]));
        }
        let mut keys = Vec::from_iter(start);
        while self.skip_symbol(",") {
            keys.push(self.expression()?);
        }
        self.expect(Token::Symbol("]"))?;
        let key = if keys.len() == 1 { keys.remove(0) } else { node(Kind::Tuple(keys), line)? };
        Ok(Kind::Item { of, key, subject: self.subject(first) })
    }

    /// Parses a call's arguments, after the `(`.
    fn arguments(&mut self) -> Result<CallArguments> {
        let mut all = CallArguments::default();
        self.separated(")", |parser| {
            if all.more_named.is_some() {
                fail!("`**` must be the last argument");
            } else if parser.skip_symbol("**") {
                all.more_named = Some(parser.expression()?);
            } else if let (&Token::Name(name), Token::Symbol("=")) =
                (parser.peek(), parser.peek_at(1))
            {
                parser.at += 2;
                all.named.push((name.into(), parser.expression()?));
            } else if all.more_positional.is_none() && parser.skip_symbol("*") {
                all.more_positional = Some(parser.expression()?);
            } else if all.more_positional.is_none() && all.named.is_empty() {
                all.positional.push(parser.expression()?);
            } else {
                fail!("an argument without a name cannot follow one with a name, or `*`");
            }
            Ok(())
        })?;
        Ok(all)
    }

    fn primary(&mut self) -> Result<Expression> {
        let (line, token) = (self.line(), self.peek().clone());
        self.at += 1;
        let kind = match token {
            Token::Name(name) => constant(name).map(Kind::Literal).unwrap_or_else(|| {
                self.mentions.push((name, true));
                variable(name)
            }),
            Token::String(mut text) => {
                while let Token::String(more) = self.peek() {
                    text.push_str(more);
                    self.at += 1;
                }
                Kind::Literal(Literal::Text(text.into()))
            }
            Token::Int(number) => {
                Kind::Literal(i64::try_from(&number).map_or(Literal::Big(number), Literal::Int))
            }
            Token::Float(number) => Kind::Literal(Literal::Float(number)),
            Token::Symbol("(") if self.skip_symbol(")") => Kind::Tuple(Vec::new()),
            Token::Symbol("(") => {
                let inner = self.items(Self::expression)?;
                return self.expect(Token::Symbol(")")).map(|()| inner);
            }
            Token::Symbol("[") => Kind::List(self.separated("]", Self::expression)?),
            Token::Symbol("{") => Kind::Dict(self.separated("}", |parser| {
                let key = parser.expression()?;
                parser.expect(Token::Symbol(":"))?;
                Ok((key, parser.expression()?))
            })?),
            _ => {
                self.at -= 1;
                return Err(self.expected("an expression"));
            }
        };
        node(kind, line)
    }
}
