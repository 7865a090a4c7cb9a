//! Decides what each comparison means: by number, by text, or by a collation.

use std::ops::Bound::{Excluded, Included, Unbounded};

use sqlite3_parser::ast::{Expr, Operator};

use super::expressions::{negated, orders_versions};
use super::operand::{Kind, Operand};
use super::{Column, Rewriter};
use crate::datum::{Datum, Form, boolean, is_version, parse_number};
use crate::error::{Result, refuse};
use crate::plan::{NumericUse, Test};

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// Both sides in one form.
    As(Form),
    Collated(&'static str),
    /// By number if both values are numbers, and as text if neither is.
    ByValues,
}

fn is_equality(operator: Operator) -> bool {
    matches!(operator, Operator::Equals | Operator::NotEquals | Operator::Is | Operator::IsNot)
}

fn sign(operator: Operator) -> &'static str {
    match operator {
        Operator::Equals => "=",
        Operator::NotEquals => "<>",
        Operator::Is => "IS",
        Operator::IsNot => "IS NOT",
        Operator::Less => "<",
        Operator::LessEquals => "<=",
        Operator::Greater => ">",
        _ => ">=",
    }
}

fn mode(one: &Operand<'_>, other: &Operand<'_>, is_equality: bool) -> Mode {
    let either = |test: &dyn Fn(&Operand<'_>) -> bool| test(one) || test(other);
    let (has_number, has_any) =
        (either(&|it| it.kind.is_number()), either(&|it| it.kind == Kind::Any));
    let collation =
        one.collation.or(other.collation).filter(|it| !has_number || orders_versions(it));
    let is_boolean = |it: &Operand<'_>| {
        it.kind == Kind::Boolean || (has_any && it.text_literal().and_then(boolean).is_some())
    };
    let is_long_integer = |it: &Operand<'_>| it.kind == Kind::Number && it.text_literal().is_some();
    match collation {
        Some(collation) => Mode::Collated(collation),
        None if either(&|it| it.kind == Kind::Null) => Mode::As(Form::Raw),
        None if is_equality && either(&is_boolean) => Mode::As(Form::Boolean),
        None if is_equality && either(&is_long_integer) => Mode::As(Form::Text),
        None if has_number => Mode::As(if is_equality { Form::NumberOrRaw } else { Form::Number }),
        None if is_equality || !has_any => Mode::As(Form::Text),
        None if either(&|it| {
            it.kind == Kind::Text && it.text_literal().and_then(parse_number).is_none()
        }) =>
        {
            Mode::As(Form::Text)
        }
        None => Mode::ByValues,
    }
}

/// Refuses to order values and a version as text, which would select the wrong hosts. No collation
/// can be the default, since they disagree on epochs and prereleases.
fn check_order(mode: Mode, one: &Operand<'_>, other: &Operand<'_>) -> Result<()> {
    for (bound, value) in [(one, other), (other, one)] {
        if let Some(version) = bound.text_literal().filter(|it| is_version(it))
            && mode == Mode::As(Form::Text)
            && value.literal.is_none()
        {
            refuse!(
                "'{}' looks like a version, and as text 1.9 is more than 1.10; after it, write \
                 COLLATE deb, rpm or version, or COLLATE binary for text",
                version.escape_debug()
            )
        }
    }
    Ok(())
}

/// The members of `(a, b)`, or else the expression alone.
fn members<'a>(expr: &'a Expr<'a>) -> &'a [Expr<'a>] {
    if let Expr::Parenthesized(members) = expr { members } else { std::slice::from_ref(expr) }
}

/// A literal in the form in which it is compared with a column.
fn constant(operand: &Operand<'_>, mode: Mode) -> Option<(Form, Datum<'static>)> {
    let Mode::As(form) = mode else { return None };
    Some((form, form.of(operand.literal.clone()?))).filter(|(_, datum)| *datum != Datum::Null)
}

/// The test for `column OPERATOR value`.
fn test(operator: Operator, (form, value): (Form, Datum<'static>)) -> Option<Test> {
    let within = |from, to| Some(Test::Within { form, from, to });
    match operator {
        Operator::Less => within(Unbounded, Excluded(value)),
        Operator::LessEquals => within(Unbounded, Included(value)),
        Operator::Greater => within(Excluded(value), Unbounded),
        Operator::GreaterEquals => within(Included(value), Unbounded),
        Operator::IsNot => None,
        _ => {
            let is_negated = operator == Operator::NotEquals;
            Some(Test::OneOf { form, values: [value.text().into()].into(), is_negated })
        }
    }
}

impl<'a> Rewriter<'a> {
    /// Rewrites a comparison of two values, or of two lists of them.
    pub(super) fn comparison(
        &mut self,
        left: &'a Expr<'a>,
        operator: Operator,
        right: &'a Expr<'a>,
    ) -> Result<Operand<'a>> {
        let (left, right) = (self.row(left, None)?, members(right));
        let right = self.operands(right, Some(left.len()))?;
        if let ([left], [right]) = (&left[..], &right[..]) {
            return self.compare(left, operator, right);
        }
        let mut rest = String::new();
        for (left, right) in left.iter().zip(&right).rev() {
            let this = self.compare(left, operator, right)?.sql;
            rest = match operator {
                _ if rest.is_empty() => this,
                Operator::Equals | Operator::Is => format!("({this} AND {rest})"),
                Operator::NotEquals | Operator::IsNot => format!("({this} OR {rest})"),
                _ => {
                    let differs = self.compare(left, Operator::NotEquals, right)?.sql;
                    format!("CASE {differs} WHEN 0 THEN {rest} ELSE {this} END")
                }
            };
            self.count_written(&rest)?;
        }
        Ok(Operand::number(rest))
    }

    pub(super) fn compare(
        &mut self,
        left: &Operand<'a>,
        operator: Operator,
        right: &Operand<'a>,
    ) -> Result<Operand<'a>> {
        let mode = mode(left, right, is_equality(operator));
        if !is_equality(operator) {
            check_order(mode, left, right)?;
        }
        self.compare_by(mode, left, operator, right)
    }

    pub(super) fn between(
        &mut self,
        value: &'a Expr<'a>,
        low: &'a Expr<'a>,
        high: &'a Expr<'a>,
    ) -> Result<Operand<'a>> {
        let (value, low, high) =
            (self.expression(value)?, self.expression(low)?, self.expression(high)?);
        let mut modes = [mode(&value, &low, false), mode(&value, &high, false)];
        // A collation that follows the upper bound is meant for both.
        if let Some(collated) = modes.into_iter().find(|it| matches!(it, Mode::Collated(_))) {
            modes = [collated; 2];
        }
        check_order(modes[0], &value, &low)?;
        check_order(modes[1], &value, &high)?;
        if modes[0] != modes[1] || modes[0] == Mode::ByValues {
            let low = self.compare_by(modes[0], &value, Operator::GreaterEquals, &low)?.sql;
            let high = self.compare_by(modes[1], &value, Operator::LessEquals, &high)?.sql;
            return Ok(Operand::number(format!("({low} AND {high})")));
        }
        let [sql, from, to] = [&value, &low, &high].map(|operand| self.side(operand, modes[0]));
        let bounds =
            constant(&low, modes[0]).zip(constant(&high, modes[0])).filter(|_| value.is_column);
        let test = bounds.map(|((form, from), (_, to))| Test::Within {
            form,
            from: Included(from),
            to: Included(to),
        });
        Ok(Operand { test, ..Operand::number(format!("({} BETWEEN {} AND {})", sql?, from?, to?)) })
    }

    pub(super) fn in_list(
        &mut self,
        value: &'a Expr<'a>,
        is_negated: bool,
        list: &'a [Expr<'a>],
    ) -> Result<Operand<'a>> {
        let mut parts = vec!["0".to_owned()];
        if members(value).len() > 1 {
            for item in list {
                parts.push(self.comparison(value, Operator::Equals, item)?.sql);
            }
            return Ok(negated(is_negated, Operand::number(format!("({})", parts.join(" OR ")))));
        }
        // A list may mix numbers and text, so there is one IN for each way to compare.
        let (value, mut lists) = (self.expression(value)?, Vec::<(Mode, Vec<Operand<'a>>)>::new());
        for item in self.operands(list, None)? {
            let mode = mode(&value, &item, true);
            match lists.iter_mut().find(|(known, _)| *known == mode) {
                Some((_, items)) => items.push(item),
                None => lists.push((mode, vec![item])),
            }
        }
        let mut test = None;
        if let ([(mode @ Mode::As(form), items)], true) = (&lists[..], value.is_column) {
            let values =
                items.iter().map(|item| Some(constant(item, *mode)?.1.text().into_owned()));
            test = values.collect::<Option<_>>().map(|values| Test::OneOf {
                form: *form,
                values,
                is_negated,
            });
        }
        for (mode, items) in &lists {
            let items =
                items.iter().map(|item| self.side(item, *mode)).collect::<Result<Vec<_>>>()?;
            parts.push(format!("{} IN ({})", self.side(&value, *mode)?, items.join(", ")));
        }
        let parts = &parts[usize::from(parts.len() > 1)..];
        Ok(Operand {
            test,
            ..negated(is_negated, Operand::number(format!("({})", parts.join(" OR "))))
        })
    }

    /// Rewrites `value IN (SELECT ...)`, given the rewritten subquery.
    pub(super) fn in_table(
        &mut self,
        value: &'a Expr<'a>,
        table: &str,
        columns: &[Column<'a>],
    ) -> Result<Operand<'a>> {
        let (mut left, mut right) = (Vec::new(), Vec::new());
        for (at, value) in self.row(value, Some(columns.len()))?.iter().enumerate() {
            let column = columns[at].value.through(format!("c{at}"));
            let mode = mode(value, &column, true);
            left.push(self.side(value, mode)?);
            right.push(self.side(&column, mode)?);
        }
        Ok(Operand::number(format!(
            "(({}) IN (SELECT {} FROM {table}))",
            left.join(", "),
            right.join(", ")
        )))
    }

    pub(super) fn operands(
        &mut self,
        list: &'a [Expr<'a>],
        expected: Option<usize>,
    ) -> Result<Vec<Operand<'a>>> {
        if let Some(expected) = expected.filter(|&it| it != list.len()) {
            refuse!("cannot compare {} values with {expected}", list.len())
        }
        list.iter().map(|expr| self.expression(expr)).collect()
    }

    fn row(&mut self, expr: &'a Expr<'a>, expected: Option<usize>) -> Result<Vec<Operand<'a>>> {
        self.operands(members(expr), expected)
    }

    fn compare_by(
        &mut self,
        mode: Mode,
        left: &Operand<'a>,
        operator: Operator,
        right: &Operand<'a>,
    ) -> Result<Operand<'a>> {
        let (sides, sign) = ([self.side(left, mode)?, self.side(right, mode)?], sign(operator));
        if mode == Mode::ByValues {
            let unknown = [left, right].into_iter().filter(|it| it.literal.is_none());
            let label = Vec::from_iter(unknown.map(Operand::label)).join(" or ");
            let probe = self.probe(label, NumericUse::Required);
            return Ok(Operand::number(format!(
                "(brine_compare({}, {probe}) {sign} 0)",
                sides.join(", ")
            )));
        }
        // `IS TRUE` is an operator of its own, which any number but 0 passes.
        let is_truth =
            right.kind == Kind::Boolean && matches!(operator, Operator::Is | Operator::IsNot);
        let test = match (left.is_column, right.is_column) {
            (true, _) if !is_truth => constant(right, mode).and_then(|it| test(operator, it)),
            (_, true) if is_equality(operator) => {
                constant(left, mode).and_then(|it| test(operator, it))
            }
            _ => None,
        };
        Ok(Operand { test, ..Operand::number(format!("({} {sign} {})", sides[0], sides[1])) })
    }

    fn side(&mut self, operand: &Operand<'a>, mode: Mode) -> Result<String> {
        match mode {
            Mode::As(form) => self.convert(operand, form),
            Mode::Collated(collation) => {
                Ok(format!("({} COLLATE {collation})", self.collated_text(operand)?))
            }
            Mode::ByValues => self.convert(operand, Form::Raw),
        }
    }
}
