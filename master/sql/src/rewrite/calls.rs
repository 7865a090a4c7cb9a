//! Rewrites calls of functions, aggregates and window functions.

use sqlite3_parser::ast::{
    Distinctness, Expr, FrameBound, FrameClause, FrameExclude, FrameMode, FunctionCallOrder,
    FunctionTail, Operator, Over, Window,
};

use super::operand::{Kind, Operand};
use super::order::clause;
use super::{Read, Rewriter};
use crate::catalog::same_name;
use crate::datum::Form;
use crate::error::{Result, refuse};
use crate::syntax::{quote, unquote};

/// The aggregates whose result does not depend on the order of rows.
const UNORDERED_AGGREGATES: [&str; 6] = ["avg", "count", "max", "min", "sum", "total"];
const ORDERED_AGGREGATES: [&str; 6] = [
    "group_concat",
    "json_group_array",
    "json_group_object",
    "jsonb_group_array",
    "jsonb_group_object",
    "string_agg",
];

const TAKE_NUMBERS: [&str; 12] = [
    "abs", "avg", "ceil", "ceiling", "floor", "pow", "power", "round", "sign", "sqrt", "sum",
    "total",
];
const RETURN_NUMBERS: [&str; 15] = [
    "count",
    "cume_dist",
    "dense_rank",
    "instr",
    "json_array_length",
    "json_valid",
    "julianday",
    "length",
    "ntile",
    "octet_length",
    "percent_rank",
    "random",
    "rank",
    "row_number",
    "unixepoch",
];
const TAKE_JSON: [&str; 3] = ["json_array_length", "json_extract", "json_type"];

/// The starts of the names of our own functions, and of those that only some builds of SQLite have.
const UNAVAILABLE: [&str; 4] = ["brine_", "fts", "load_extension", "rtree"];

impl<'a> Rewriter<'a> {
    pub(super) fn call(&mut self, expr: &'a Expr<'a>) -> Result<Operand<'a>> {
        let (name, is_distinct, arguments, order, tail) = match expr {
            Expr::FunctionCall { name, distinctness, args, order_by, filter_over } => {
                let is_distinct = *distinctness == Some(Distinctness::Distinct);
                (name, is_distinct, args.unwrap_or_default(), order_by.as_ref(), filter_over)
            }
            Expr::FunctionCallStar { name, filter_over } => {
                (name, false, &[][..], None, filter_over)
            }
            _ => unreachable!("only calls come here"),
        };
        let name = &*unquote(name.0).to_lowercase();
        if UNAVAILABLE.iter().any(|start| name.starts_with(start)) {
            refuse!("no such function: {name}")
        }
        let is_window = tail.as_ref().is_some_and(|tail| tail.over_clause.is_some());
        let is_ordered = ORDERED_AGGREGATES.contains(&name);
        let is_aggregate =
            is_ordered || (UNORDERED_AGGREGATES.contains(&name) && arguments.len() < 2);
        if is_aggregate || is_window || name.starts_with("random") {
            self.reads.push(Read::Other);
        }
        let scope = self.scope();
        scope.ungrouped.extend((is_window || is_ordered).then(String::new));
        scope.has_aggregate |= is_aggregate && !is_window;
        let was_in_aggregate = scope.is_in_aggregate;
        scope.is_in_aggregate |= is_aggregate;

        let order = match order {
            Some(FunctionCallOrder::SortList(terms)) => self.order(terms, false)?,
            _ => String::new(),
        };
        let end = format!("{order}){}", self.tail(tail.as_ref())?);
        let start = format!("{}({}", quote(name), if is_distinct { "DISTINCT " } else { "" });
        let rewritten = self.apply(name, arguments, is_distinct, &|list| {
            format!("{start}{}{end}", list.join(", "))
        });
        self.scope().is_in_aggregate = was_in_aggregate;
        rewritten
    }

    /// Rewrites a JSON value and the paths that follow it.
    pub(super) fn json_arguments(
        &mut self,
        arguments: impl Iterator<Item = &'a Expr<'a>>,
    ) -> Result<Vec<String>> {
        let operands = arguments.map(|it| self.expression(it)).collect::<Result<Vec<_>>>()?;
        let mut list = Vec::from_iter(operands.iter().map(|it| it.sql.clone()));
        match &operands[..] {
            [json, path]
                if json.origin.is_some()
                    || (json.kind == Kind::Any && path.text_literal() != Some("$")) =>
            {
                list[0] = format!("brine_json({}, {})", json.sql, path.sql);
            }
            [json, ..] if json.origin.is_some() => list[0] = format!("brine_json({})", json.sql),
            _ => {}
        }
        Ok(list)
    }

    /// Converts a function's arguments. `write` makes the call from them.
    fn apply(
        &mut self,
        name: &str,
        arguments: &'a [Expr<'a>],
        is_distinct: bool,
        write: &dyn Fn(Vec<String>) -> String,
    ) -> Result<Operand<'a>> {
        let takes_numbers = TAKE_NUMBERS.contains(&name);
        let mut kind =
            if takes_numbers || RETURN_NUMBERS.contains(&name) { Kind::Number } else { Kind::Any };
        if TAKE_JSON.contains(&name) {
            return Ok(Operand::new(write(self.json_arguments(arguments.iter())?), kind));
        }
        let operands = self.operands(arguments, None)?;
        let shared_kind = operands.iter().fold(Kind::Null, |kind, it| kind.or(it.kind));
        let (mut form, mut collation) = (Form::Raw, None);
        match (name, &operands[..]) {
            _ if takes_numbers => form = Form::Number,
            ("count", [value]) if is_distinct && value.kind == Kind::Any => form = Form::Text,
            ("coalesce" | "ifnull", _) => kind = shared_kind,
            ("nullif", [value, other]) => {
                let is_equal = self.compare(value, Operator::Equals, other)?.sql;
                return Ok(Operand::new(
                    format!("CASE WHEN {is_equal} THEN NULL ELSE {} END", value.sql),
                    value.kind,
                ));
            }
            ("iif" | "if", [condition, values @ ..]) if values.len() <= 2 => {
                let mut list = vec![self.convert(condition, Form::Boolean)?];
                list.extend(values.iter().map(|it| it.sql.clone()));
                return Ok(Operand::new(
                    write(list),
                    values.iter().fold(Kind::Null, |kind, it| kind.or(it.kind)),
                ));
            }
            ("min" | "max", _) => {
                collation = operands.iter().find_map(|it| it.collation);
                (form, kind) = match shared_kind {
                    _ if collation.is_some() => (Form::Text, Kind::Text),
                    _ if operands.iter().any(|it| it.kind.is_number()) => {
                        (Form::Number, Kind::Number)
                    }
                    Kind::Any => return self.extreme(name, &operands, write),
                    kind => (Form::Raw, kind),
                };
            }
            _ => {}
        }
        let list = operands.iter().map(|it| self.convert(it, form)).collect::<Result<_>>()?;
        Ok(Operand { collation, ..Operand::new(write(list), kind) })
    }

    /// The least or greatest number, or if there is none, the least or greatest text.
    fn extreme(
        &mut self,
        name: &str,
        operands: &[Operand<'a>],
        write: &dyn Fn(Vec<String>) -> String,
    ) -> Result<Operand<'a>> {
        let form = if name == "min" { Form::Ascending } else { Form::Descending };
        let keys = operands
            .iter()
            .map(|it| self.convert(&Operand { kind: Kind::Any, ..it.clone() }, form));
        Ok(Operand::new(
            format!("brine_from_key({})", write(keys.collect::<Result<_>>()?)),
            Kind::Any,
        ))
    }

    fn tail(&mut self, tail: Option<&'a FunctionTail<'a>>) -> Result<String> {
        let mut sql = String::new();
        if let Some(condition) = tail.and_then(|tail| tail.filter_clause) {
            sql += &format!(" FILTER (WHERE {})", self.expression_as(condition, Form::Boolean)?);
        }
        // A named window is written out, because its order's form depends on the frame.
        let (mut base, mut windows) = match tail.and_then(|tail| tail.over_clause) {
            None => return Ok(sql),
            Some(Over::Name(name)) => (Some(name), Vec::new()),
            Some(Over::Window(window)) => (window.base.as_ref(), vec![*window]),
        };
        let mut named = self.scope().windows;
        while let Some(name) = base.map(|name| unquote(name.0)) {
            let Some(at) = named.iter().position(|it| same_name(&unquote(it.name.0), &name)) else {
                refuse!("no such window: {name}")
            };
            windows.push(&named[at].window);
            (base, named) = (named[at].window.base.as_ref(), &named[..at]);
        }
        Ok(format!("{sql} OVER ({})", self.window(&windows)?))
    }

    /// Rewrites a window, given with the windows that it extends.
    fn window(&mut self, windows: &[&'a Window<'a>]) -> Result<String> {
        let mut keys = Vec::new();
        for term in windows.iter().find_map(|it| it.partition_by).unwrap_or_default() {
            let operand = self.expression(term)?;
            keys.push(self.group_key(&operand)?);
        }
        let frame = windows.iter().find_map(|it| it.frame_clause.as_ref());
        let is_by_distance = frame.is_some_and(|frame| {
            let mut bounds = frame.end.iter().chain([&frame.start]);
            frame.mode == FrameMode::Range
                && bounds
                    .any(|it| matches!(it, FrameBound::Preceding(_) | FrameBound::Following(_)))
        });
        let order = self
            .order(windows.iter().find_map(|it| it.order_by).unwrap_or_default(), is_by_distance)?;
        let frame = frame.map(|frame| self.frame(frame)).transpose()?.unwrap_or_default();
        Ok(clause("PARTITION BY", &keys) + &order + &frame)
    }

    fn frame(&mut self, frame: &'a FrameClause<'a>) -> Result<String> {
        let mut bound = |bound: Option<&'a FrameBound<'a>>| {
            Result::<_>::Ok(match bound {
                None | Some(FrameBound::CurrentRow) => "CURRENT ROW".into(),
                Some(FrameBound::UnboundedPreceding) => "UNBOUNDED PRECEDING".into(),
                Some(FrameBound::UnboundedFollowing) => "UNBOUNDED FOLLOWING".into(),
                Some(FrameBound::Preceding(count)) => self.expression(count)?.sql + " PRECEDING",
                Some(FrameBound::Following(count)) => self.expression(count)?.sql + " FOLLOWING",
            })
        };
        let (start, end) = (bound(Some(&frame.start))?, bound(frame.end.as_ref())?);
        let mode = match frame.mode {
            FrameMode::Groups => "GROUPS",
            FrameMode::Range => "RANGE",
            FrameMode::Rows => "ROWS",
        };
        let excluded = match frame.exclude {
            None | Some(FrameExclude::NoOthers) => "",
            Some(FrameExclude::CurrentRow) => " EXCLUDE CURRENT ROW",
            Some(FrameExclude::Group) => " EXCLUDE GROUP",
            Some(FrameExclude::Ties) => " EXCLUDE TIES",
        };
        Ok(format!(" {mode} BETWEEN {start} AND {end}{excluded}"))
    }
}
