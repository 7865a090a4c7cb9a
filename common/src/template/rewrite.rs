//! Rewrites a template, line for line, to call the `intrinsics` where minijinja is not Python.
//!
//! | Written | Becomes |
//! | --- | --- |
//! | `[a]`, `{a: b}` | `__own([a])`, `__dict({a: b})` |
//! | `a * b` | `__own(a * b)` |
//! | `a % b` | `__mod(a, b)` |
//! | `a < b` | `__compare(a, '<', b)` |
//! | `set x = a` | the same, then `set x = __own(x)` |
//! | `set ns.x = a` | `set __value0 = a`, then `do __assign(ns, 'x', __value0)` |
//! | A macro that uses `kwargs` or `varargs` | one that declares them, then `set m = __variadic(m)` |

use std::mem::discriminant;

use minijinja::machinery::ast::{BinOpKind, Call, CallArg, Expr, Macro, Stmt};
use minijinja::machinery::{Span, Token, parse};

use super::Result;
use super::error::placed;
use super::tags::{self, Edits};

pub(super) fn rewrite(name: &str, source: &str) -> Result<String> {
    let source = tags::expand(name, source)?;
    let template = parse(&source, name, Default::default())?;
    let mut rewriter =
        Rewriter { tokens: tags::tokens(&source), edits: Edits::default(), misnamed: None };
    rewriter.statement(&template);
    match rewriter.misnamed {
        Some(at) => Err(placed(name, at.start_line.into(), "an import needs a name after `as`")),
        None => Ok(rewriter.edits.apply(&source)),
    }
}

struct Rewriter<'a> {
    tokens: Vec<(Token<'a>, Span)>,
    edits: Edits,
    /// An import as something else than a name, which the parser takes and the compiler panics on.
    misnamed: Option<Span>,
}

impl<'a> Rewriter<'a> {
    fn body(&mut self, statements: &[Stmt<'_>]) {
        statements.iter().for_each(|statement| self.statement(statement));
    }

    fn statement(&mut self, statement: &Stmt<'_>) {
        match statement {
            Stmt::Template(template) => self.body(&template.children),
            Stmt::EmitExpr(emit) => self.expression(&emit.expr),
            Stmt::ForLoop(each) => {
                self.expressions([&each.iter].into_iter().chain(&each.filter_expr));
                self.body(&each.body);
                self.body(&each.else_body);
            }
            Stmt::IfCond(branch) => {
                self.expression(&branch.expr);
                self.body(&branch.true_body);
                self.body(&branch.false_body);
            }
            Stmt::WithBlock(with) => {
                self.expressions(with.assignments.iter().map(|(_, value)| value));
                self.body(&with.body);
            }
            Stmt::Set(set) => {
                self.expression(&set.expr);
                self.assignment(&set.target, set.span().end_offset, &mut 0);
            }
            Stmt::SetBlock(set) => {
                self.expressions(&set.filter);
                self.body(&set.body);
                self.assignment(&set.target, set.span().end_offset, &mut 0);
            }
            Stmt::AutoEscape(block) => self.body(&block.body),
            Stmt::FilterBlock(block) => {
                self.expression(&block.filter);
                self.body(&block.body);
            }
            Stmt::Block(block) => self.body(&block.body),
            Stmt::Import(import) if !matches!(import.name, Expr::Var(_)) => {
                self.misnamed.get_or_insert(import.span());
            }
            Stmt::Import(import) => self.expression(&import.expr),
            Stmt::FromImport(import) => self.expression(&import.expr),
            Stmt::Extends(extends) => self.expression(&extends.name),
            Stmt::Include(include) => self.expression(&include.name),
            Stmt::Macro(declared) => {
                self.declaration(declared);
                self.extra_arguments(declared.name, declared.span());
            }
            Stmt::CallBlock(block) => {
                self.call(&block.call);
                self.declaration(&block.macro_decl);
            }
            Stmt::Do(statement) => self.call(&statement.call),
            Stmt::EmitRaw(_) | Stmt::Continue(_) | Stmt::Break(_) => {}
        }
    }

    fn declaration(&mut self, declared: &Macro<'_>) {
        self.expressions(&declared.defaults);
        self.body(&declared.body);
    }

    /// `end` is where the statement ends, and `stand_ins` counts the attributes among its targets.
    fn assignment(&mut self, target: &Expr<'_>, end: u32, stand_ins: &mut usize) {
        match target {
            Expr::Var(name) if name.id.starts_with("__") => {}
            Expr::Var(name) => self.edits.follow(end, &format!("set {0} = __own({0})", name.id)),
            Expr::List(targets) => {
                targets.items.iter().for_each(|target| self.assignment(target, end, stand_ins));
            }
            Expr::GetAttr(attribute) => {
                let Expr::Var(owner) = &attribute.expr else { return };
                let whole = Span { end_offset: attribute.span().end_offset, ..owner.span() };
                let (stand_in, name) = (format!("__value{stand_ins}"), attribute.name);
                self.edits.follow(end, &format!("do __assign({}, '{name}', {stand_in})", owner.id));
                self.edits.replace(whole, stand_in);
                *stand_ins += 1;
            }
            _ => {}
        }
    }

    fn extra_arguments(&mut self, name: &str, span: Span) {
        let tokens = self.within(span);
        let header = tokens.iter().position(|(token, _)| matches!(token, Token::BlockEnd));
        let (header, body) = tokens.split_at(header.unwrap_or(0));
        let has = |tokens: &[(Token<'_>, Span)], wanted: &str| {
            tokens.iter().any(|(token, _)| matches!(token, Token::Ident(name) if *name == wanted))
        };
        let extra = ["varargs", "kwargs"].into_iter();
        let extra = Vec::from_iter(extra.filter(|name| has(body, name) && !has(header, name)));
        let [.., (last, _), (Token::ParenClose, close)] = header else { return };
        if extra.is_empty() {
            return;
        }
        let comma = if matches!(last, Token::ParenOpen | Token::Comma) { "" } else { ", " };
        let close = close.start_offset;
        self.edits.insert(close, format!("{comma}{}=none", extra.join("=none, ")));
        self.edits.follow(span.end_offset, &format!("set {name} = __variadic({name}, {extra:?})"));
    }

    fn expressions<'e>(&mut self, all: impl IntoIterator<Item = &'e Expr<'e>>) {
        all.into_iter().for_each(|expression| self.expression(expression));
    }

    fn expression(&mut self, expression: &Expr<'_>) {
        let (span, operator) = (expression.span(), self.operator(expression));
        let wrapper = match (expression, operator) {
            (Expr::List(_), _) => Some(("__own", span.start_offset)),
            // The engine would print a repeated list whole, however large.
            (Expr::BinOp(it), _) if matches!(it.op, BinOpKind::Mul) => {
                Some(("__own", span.start_offset))
            }
            (Expr::Map(_), _) => Some(("__dict", span.start_offset)),
            (_, Some(("%", sign))) => {
                self.edits.replace(sign, ",");
                Some(("__mod", span.start_offset))
            }
            (_, Some((name, sign))) => {
                self.edits.replace(sign, format!(", '{name}', "));
                // The parser begins a comparison's span with the token before it.
                self.within(span).first().map(|(_, before)| ("__compare", before.end_offset))
            }
            _ => None,
        };
        if let Some((wrapper, start)) = wrapper {
            self.edits.insert(start, format!(" {wrapper}("));
        }
        self.operands(expression);
        if wrapper.is_some() {
            self.edits.insert(span.end_offset, ")");
        }
    }

    fn operands(&mut self, expression: &Expr<'_>) {
        match expression {
            Expr::Var(_) | Expr::Const(_) => {}
            Expr::Slice(slice) => {
                self.expression(&slice.expr);
                self.expressions([&slice.start, &slice.stop, &slice.step].into_iter().flatten());
            }
            Expr::UnaryOp(operation) => self.expression(&operation.expr),
            Expr::BinOp(operation) => self.expressions([&operation.left, &operation.right]),
            Expr::Compare(chain) => {
                self.expression(&chain.expr);
                self.expressions(chain.ops.iter().map(|link| &link.expr));
            }
            Expr::IfExpr(choice) => {
                self.expressions([&choice.true_expr, &choice.test_expr]);
                self.expressions(&choice.false_expr);
            }
            Expr::Filter(filter) => {
                self.expressions(&filter.expr);
                self.arguments(&filter.args);
            }
            Expr::Test(test) => {
                self.expression(&test.expr);
                self.arguments(&test.args);
            }
            Expr::GetAttr(attribute) => self.expression(&attribute.expr),
            Expr::GetItem(item) => self.expressions([&item.expr, &item.subscript_expr]),
            Expr::Call(call) => self.call(call),
            Expr::List(list) => self.expressions(&list.items),
            Expr::Tuple(tuple) => self.expressions(&tuple.items),
            Expr::Map(map) => self.expressions(map.keys.iter().chain(&map.values)),
        }
    }

    fn call(&mut self, call: &Call<'_>) {
        self.expression(&call.expr);
        self.arguments(&call.args);
    }

    fn arguments(&mut self, arguments: &[CallArg<'_>]) {
        for argument in arguments {
            let (CallArg::Pos(value)
            | CallArg::Kwarg(_, value)
            | CallArg::PosSplat(value)
            | CallArg::KwargSplat(value)) = argument;
            self.expression(value);
        }
    }

    /// That of an operation which minijinja does otherwise. It is the last one outside any bracket.
    fn operator(&self, expression: &Expr<'_>) -> Option<(&'static str, Span)> {
        let Expr::BinOp(operation) = expression else { return None };
        let (name, wanted) = match operation.op {
            BinOpKind::Rem => ("%", Token::Mod),
            BinOpKind::Lt => ("<", Token::Lt),
            BinOpKind::Lte => ("<=", Token::Lte),
            BinOpKind::Gt => (">", Token::Gt),
            BinOpKind::Gte => (">=", Token::Gte),
            _ => return None,
        };
        let mut depth = 0;
        self.within(expression.span()).iter().rev().find_map(|(token, at)| {
            depth += tags::nesting(token);
            (depth == 0 && discriminant(token) == discriminant(&wanted)).then_some((name, *at))
        })
    }

    fn within(&self, span: Span) -> &[(Token<'a>, Span)] {
        let before = |offset| self.tokens.partition_point(|(_, at)| at.start_offset < offset);
        &self.tokens[before(span.start_offset)..before(span.end_offset)]
    }
}
