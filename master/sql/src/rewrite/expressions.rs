//! Rewrites literals, operators, `CASE` and subqueries.

use sqlite3_parser::ast::{Expr, LikeOperator, Literal, Operator, Select, UnaryOperator};

use super::operand::{Kind, Operand};
use super::select::Purpose;
use super::{Column, Read, Rewriter};
use crate::catalog::hint;
use crate::datum::{Datum, Form, parse_number};
use crate::error::{Result, refuse};
use crate::plan::Test;
use crate::syntax::unquote;

/// Those of versions come first.
const COLLATIONS: [&str; 6] = ["deb", "rpm", "version", "binary", "nocase", "rtrim"];

pub(super) fn orders_versions(collation: &str) -> bool {
    COLLATIONS[..3].contains(&collation)
}

pub(super) fn negated(is_negated: bool, condition: Operand<'_>) -> Operand<'_> {
    if is_negated { Operand::number(format!("(NOT {})", condition.sql)) } else { condition }
}

impl<'a> Rewriter<'a> {
    pub(super) fn expression(&mut self, expr: &'a Expr<'a>) -> Result<Operand<'a>> {
        let operand = self.nested(|this| this.by_syntax(expr))?;
        self.count_written(&operand.sql)?;
        Ok(Operand { source: Some(expr), ..operand })
    }

    pub(super) fn collate(&mut self, operand: Operand<'a>, name: &str) -> Result<Operand<'a>> {
        let name = unquote(name).to_lowercase();
        let Some(collation) = COLLATIONS.into_iter().find(|it| *it == name) else {
            refuse!("no such collation: {name}; {}", hint(&name, &COLLATIONS))
        };
        if operand.kind.is_number() && !orders_versions(collation) {
            return Ok(operand);
        }
        let sql = format!("({} COLLATE {collation})", self.collated_text(&operand)?);
        Ok(Operand { collation: Some(collation), ..Operand::new(sql, Kind::Text) })
    }

    /// Under a collation, the number `3.10` is the version as it was written.
    pub(super) fn collated_text(&mut self, operand: &Operand<'a>) -> Result<String> {
        match operand.source {
            Some(Expr::Literal(Literal::Numeric(digits))) if operand.literal.is_some() => {
                Ok(format!("'{digits}'"))
            }
            _ => self.convert(operand, Form::Text),
        }
    }

    pub(super) fn subquery(
        &mut self,
        select: &'a Select<'a>,
        purpose: Purpose<'_>,
    ) -> Result<(String, Vec<Column<'a>>)> {
        self.reads.push(Read::Other);
        self.scope().ungrouped.push(String::new());
        self.select(select, purpose)
    }

    fn by_syntax(&mut self, expr: &'a Expr<'a>) -> Result<Operand<'a>> {
        Ok(match expr {
            Expr::Literal(it) => literal(it),
            Expr::Id(name) => self.column(None, name.0)?,
            Expr::Name(name) => self.column(None, name.0)?,
            Expr::Qualified(table, name) => self.column(Some(table.0), name.0)?,
            Expr::Parenthesized(inner) if inner.len() == 1 => self.expression(&inner[0])?,
            Expr::Collate(inner, name) => {
                let operand = self.expression(inner)?;
                self.collate(operand, name)?
            }
            Expr::Cast { expr, type_name } => {
                let (name, kind) = affinity(type_name.as_ref().map_or("", |it| it.name));
                Operand::new(format!("CAST({} AS {name})", self.expression(expr)?.sql), kind)
            }
            Expr::Unary(operator, inner) => self.unary(*operator, inner)?,
            Expr::Binary(left, operator, right) => self.binary(left, *operator, right)?,
            Expr::IsNull(inner) => {
                Operand::number(format!("({} ISNULL)", self.expression(inner)?.sql))
            }
            Expr::NotNull(inner) => {
                Operand::number(format!("({} NOTNULL)", self.expression(inner)?.sql))
            }
            Expr::Between { lhs, not, start, end } => negated(*not, self.between(lhs, start, end)?),
            Expr::InList { lhs, not, rhs } => self.in_list(lhs, *not, rhs.unwrap_or_default())?,
            Expr::InSelect { lhs, not, rhs } => {
                let (sql, columns) = self.subquery(rhs, Purpose::Set)?;
                negated(*not, self.in_table(lhs, &format!("({sql})"), &columns)?)
            }
            Expr::InTable { rhs, .. } => {
                refuse!("write IN (SELECT ... FROM {rhs}), or IN (...) for a list")
            }
            Expr::Like { lhs, not, op, rhs, escape } => {
                negated(*not, self.like(lhs, *op, rhs, *escape)?)
            }
            Expr::Case { base, when_then_pairs, else_expr } => {
                self.case(*base, when_then_pairs, *else_expr)?
            }
            Expr::Exists(select) => {
                Operand::number(format!("EXISTS ({})", self.subquery(select, Purpose::Set)?.0))
            }
            Expr::Subquery(select) => {
                let (sql, columns) = self.subquery(select, Purpose::Value)?;
                let [column] = &columns[..] else {
                    refuse!("a subquery that is a value must have one column")
                };
                Operand { collation: None, ..column.value.through(format!("({sql})")) }
            }
            Expr::FunctionCall { .. } | Expr::FunctionCallStar { .. } => self.call(expr)?,
            Expr::Parenthesized(_) => {
                refuse!("a list in parentheses can only be compared with another")
            }
            Expr::DoublyQualified(..) => {
                refuse!("no such column: {expr}; a name with a dot needs double quotes")
            }
            Expr::Variable(_) => refuse!("a query has no parameters, but this has {expr}"),
            Expr::Raise(..) => refuse!("RAISE is only for triggers"),
        })
    }

    fn unary(&mut self, operator: UnaryOperator, inner: &'a Expr<'a>) -> Result<Operand<'a>> {
        let (sign, form) = match operator {
            UnaryOperator::Not => ("NOT", Form::Boolean),
            UnaryOperator::BitwiseNot => ("~", Form::Number),
            UnaryOperator::Negative => ("-", Form::Number),
            UnaryOperator::Positive => return self.expression(inner),
        };
        let operand = self.expression(inner)?;
        let literal = match (operator, &operand.literal) {
            (UnaryOperator::Negative, Some(Datum::Integer(n))) => {
                n.checked_neg().map(Datum::Integer)
            }
            (UnaryOperator::Negative, Some(Datum::Real(n))) => Some(Datum::Real(-n)),
            _ => None,
        };
        Ok(Operand {
            literal,
            ..Operand::number(format!("({sign} {})", self.convert(&operand, form)?))
        })
    }

    fn binary(
        &mut self,
        left: &'a Expr<'a>,
        operator: Operator,
        right: &'a Expr<'a>,
    ) -> Result<Operand<'a>> {
        let (sign, form) = match operator {
            Operator::And => ("AND", Form::Boolean),
            Operator::Or => ("OR", Form::Boolean),
            Operator::Concat => ("||", Form::Raw),
            Operator::Add => ("+", Form::Number),
            Operator::Subtract => ("-", Form::Number),
            Operator::Multiply => ("*", Form::Number),
            Operator::Divide => ("/", Form::Number),
            Operator::Modulus => ("%", Form::Number),
            Operator::BitwiseAnd => ("&", Form::Number),
            Operator::BitwiseOr => ("|", Form::Number),
            Operator::LeftShift => ("<<", Form::Number),
            Operator::RightShift => (">>", Form::Number),
            Operator::ArrowRightShift if let Some(grain) = self.grain_column(left, right)? => {
                return Ok(grain);
            }
            Operator::ArrowRight | Operator::ArrowRightShift => {
                let sign = if operator == Operator::ArrowRight { " -> " } else { " ->> " };
                let operands = self.json_arguments([left, right].into_iter())?;
                return Ok(Operand::new(format!("({})", operands.join(sign)), Kind::Any));
            }
            _ => return self.comparison(left, operator, right),
        };
        let sql = format!(
            "({} {sign} {})",
            self.expression_as(left, form)?,
            self.expression_as(right, form)?
        );
        Ok(Operand::new(sql, if operator == Operator::Concat { Kind::Text } else { Kind::Number }))
    }

    fn like(
        &mut self,
        text: &'a Expr<'a>,
        operator: LikeOperator,
        pattern: &'a Expr<'a>,
        escape: Option<&'a Expr<'a>>,
    ) -> Result<Operand<'a>> {
        let (keyword, wildcards) = match operator {
            LikeOperator::Like => ("LIKE", "%_"),
            LikeOperator::Glob => ("GLOB", "*?["),
            LikeOperator::Regexp => ("REGEXP", ""),
            LikeOperator::Match => refuse!("MATCH is not supported; use LIKE, GLOB or REGEXP"),
        };
        let (text, pattern) = (self.expression(text)?, self.expression(pattern)?);
        let escape = escape
            .map(|it| self.expression(it))
            .transpose()?
            .map(|it| format!(" ESCAPE {}", it.sql));
        let sql =
            format!("({} {keyword} {}{})", text.sql, pattern.sql, escape.as_deref().unwrap_or(""));
        let has_prefix = text.is_column && escape.is_none() && operator != LikeOperator::Regexp;
        let prefix = pattern.text_literal().filter(|_| has_prefix).and_then(|pattern| {
            pattern.split(|it: char| wildcards.contains(it) || !it.is_ascii()).next()
        });
        let test = prefix
            .filter(|it| !it.is_empty())
            .map(|it| Test::Sql { condition: sql.clone(), prefix: it.into() });
        Ok(Operand { test, ..Operand::number(sql) })
    }

    fn case(
        &mut self,
        base: Option<&'a Expr<'a>>,
        branches: &'a [(Expr<'a>, Expr<'a>)],
        otherwise: Option<&'a Expr<'a>>,
    ) -> Result<Operand<'a>> {
        let (mut sql, mut kind) = ("CASE".to_owned(), Kind::Null);
        let base = base.map(|base| self.expression(base)).transpose()?;
        // A number stays the base, so that one such as `random() % 2` is evaluated once.
        if let Some(base) = base.as_ref().filter(|base| base.kind == Kind::Number) {
            sql += &format!(" {}", base.sql);
        }
        for (when, then) in branches {
            let when = self.expression(when)?;
            let when = match &base {
                None => self.convert(&when, Form::Boolean)?,
                Some(base) if base.kind == Kind::Number => {
                    self.convert(&when, Form::NumberOrRaw)?
                }
                Some(base) => self.compare(base, Operator::Equals, &when)?.sql,
            };
            let then = self.expression(then)?;
            sql += &format!(" WHEN {when} THEN {}", then.sql);
            kind = kind.or(then.kind);
        }
        if let Some(otherwise) = otherwise {
            let otherwise = self.expression(otherwise)?;
            sql += &format!(" ELSE {}", otherwise.sql);
            kind = kind.or(otherwise.kind);
        }
        Ok(Operand::new(sql + " END", kind))
    }
}

fn literal<'a>(literal: &Literal<'_>) -> Operand<'a> {
    let text = |sql: &str| Operand::new(sql.into(), Kind::Text);
    match literal {
        Literal::Numeric(digits) if is_long_integer(digits) => Operand {
            literal: Some(Datum::Text((*digits).to_owned().into())),
            text_sql: Some(format!("'{digits}'")),
            ..Operand::number((*digits).into())
        },
        Literal::Numeric(digits) => {
            Operand { literal: parse_number(digits), ..Operand::number((*digits).into()) }
        }
        Literal::String(quoted) => {
            Operand { literal: Some(Datum::Text(unquote(quoted).into())), ..text(quoted) }
        }
        Literal::Blob(digits) => text(&format!("x'{digits}'")),
        Literal::CurrentDate => text("CURRENT_DATE"),
        Literal::CurrentTime => text("CURRENT_TIME"),
        Literal::CurrentTimestamp => text("CURRENT_TIMESTAMP"),
        Literal::Null | Literal::Keyword(_) => Operand::new("NULL".into(), Kind::Null),
    }
}

/// SQLite rounds an integer beyond 64 bits, such as a serial number, so its neighbours would equal it.
fn is_long_integer(digits: &str) -> bool {
    digits.bytes().all(|it| it.is_ascii_digit()) && digits.parse::<i64>().is_err()
}

/// The type that SQLite takes a type's name for.
fn affinity(name: &str) -> (&'static str, Kind) {
    let name = name.to_lowercase();
    let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
    if has(&["int"]) {
        ("INTEGER", Kind::Number)
    } else if has(&["char", "clob", "text"]) {
        ("TEXT", Kind::Text)
    } else if has(&["blob"]) {
        ("BLOB", Kind::Text)
    } else {
        (if has(&["real", "floa", "doub"]) { "REAL" } else { "NUMERIC" }, Kind::Number)
    }
}
