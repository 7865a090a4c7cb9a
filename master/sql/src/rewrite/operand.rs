//! A rewritten expression, with what is known about its values, and its conversions.

use brine_index::Kind as CellKind;
use sqlite3_parser::ast::Expr;

use super::{Read, Rewriter};
use crate::catalog::Field;
use crate::datum::{Datum, Form};
use crate::error::Result;
use crate::plan::{NumericUse, Origin, Test};

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Kind {
    /// The keyword NULL.
    Null,
    Number,
    /// The keyword TRUE or FALSE.
    Boolean,
    /// Text that the author means as text: a string, a cast or a concatenation.
    Text,
    /// A cell, or anything else that may be a number written as text.
    #[default]
    Any,
}

#[derive(Clone, Default)]
pub(super) struct Operand<'a> {
    /// Needs no parentheses.
    pub(super) sql: String,
    pub(super) kind: Kind,
    pub(super) collation: Option<&'static str>,
    /// The field whose cells these are, unchanged.
    pub(super) origin: Option<Origin>,
    /// For a column of a compound: the fields whose cells these are, if all parts have cells.
    pub(super) compound_origins: Vec<Origin>,
    /// Whether `sql` is the column of the origin's scan, which can then serve other forms too.
    pub(super) is_column: bool,
    /// SQL for [`Form::Text`] that is better than a function call.
    pub(super) text_sql: Option<String>,
    pub(super) literal: Option<Datum<'static>>,
    /// For a condition on a column: a quicker way to test it.
    pub(super) test: Option<Test>,
    /// What the user wrote, for warnings.
    pub(super) source: Option<&'a Expr<'a>>,
}

impl Kind {
    /// The kind of an expression that may be either.
    pub(super) fn or(self, other: Self) -> Self {
        match (self, other) {
            (Self::Null, kind) | (kind, Self::Null) => kind,
            _ if self == other => self,
            _ if self.is_number() && other.is_number() => Self::Number,
            _ => Self::Any,
        }
    }

    pub(super) fn is_number(self) -> bool {
        matches!(self, Self::Number | Self::Boolean)
    }
}

impl Operand<'_> {
    pub(super) fn new(sql: String, kind: Kind) -> Self {
        Self { sql, kind, ..Self::default() }
    }

    pub(super) fn number(sql: String) -> Self {
        Self::new(sql, Kind::Number)
    }

    /// The same values, as a subquery gives them.
    pub(super) fn through(&self, sql: String) -> Self {
        let Self { kind, collation, origin, source, .. } = *self;
        let compound_origins = self.compound_origins.clone();
        Self { sql, kind, collation, origin, compound_origins, source, ..Self::default() }
    }

    /// The values of both, as a compound gives them.
    pub(super) fn union(&self, other: &Self) -> Self {
        let are_cells =
            [self, other].iter().all(|it| it.kind == Kind::Null || !it.origins().is_empty());
        let mut compound_origins = Vec::new();
        for origin in [self.origins(), other.origins()].concat().into_iter().filter(|_| are_cells) {
            index_or_push(&mut compound_origins, origin);
        }
        Self {
            kind: self.kind.or(other.kind),
            origin: None,
            compound_origins,
            ..self.through(String::new())
        }
    }

    pub(super) fn origins(&self) -> Vec<Origin> {
        self.origin.iter().chain(&self.compound_origins).copied().collect()
    }

    pub(super) fn text_literal(&self) -> Option<&str> {
        if let Some(Datum::Text(text)) = &self.literal { Some(text) } else { None }
    }

    pub(super) fn label(&self) -> String {
        let text = self.source.map_or("an expression".into(), Expr::to_string);
        format!("{text:.60}")
    }
}

impl<'a> Rewriter<'a> {
    /// Returns SQL for the operand in a form, and arranges a warning if that needs numbers.
    pub(super) fn convert(&mut self, operand: &Operand<'a>, form: Form) -> Result<String> {
        let usage = match form {
            Form::Number | Form::NumberOrRaw => Some(NumericUse::Required),
            Form::Ascending | Form::Descending => Some(NumericUse::Ordering),
            Form::Raw | Form::Text | Form::Boolean => None,
        };
        self.convert_for(operand, form, usage)
    }

    /// Returns SQL that is equal for the operand's equal values, and puts them in order.
    pub(super) fn group_key(&mut self, operand: &Operand<'a>) -> Result<String> {
        self.convert_for(operand, Form::Ascending, None)
    }

    /// Rewrites an expression and converts it.
    pub(super) fn expression_as(&mut self, expr: &'a Expr<'a>, form: Form) -> Result<String> {
        let operand = self.expression(expr)?;
        self.convert(&operand, form)
    }

    /// Returns the SQL of a scan's column, and adds it if it is new.
    pub(super) fn scan_column(&mut self, Origin { scan, field }: Origin, form: Form) -> String {
        let columns = &mut self.plan.scans[scan].columns;
        format!("t{scan}.c{}", index_or_push(columns, (field, form)))
    }

    /// Adds a tally of an expression's values, and returns its index.
    pub(super) fn probe(&mut self, label: String, usage: NumericUse) -> usize {
        // A filter would evaluate it for each distinct value, and not for each row.
        self.reads.push(Read::Other);
        self.plan.probes.push((label, usage));
        self.plan.probes.len() - 1
    }

    /// Whether some of the operand's values may be numbers, and others text.
    pub(super) fn may_mix_types(&self, operand: &Operand<'a>) -> Result<bool> {
        let origins = operand.origins();
        let (mut has_text, mut has_numbers) = (origins.is_empty(), origins.is_empty());
        for Origin { scan, field } in origins {
            let scan = &self.plan.scans[scan];
            match &scan.fields[field] {
                Field::Grain { key, path: None } => {
                    for kind in self.tables.snapshot.kinds(&scan.rows, key)?.into_keys() {
                        has_text |= kind == CellKind::Text;
                        has_numbers |= matches!(kind, CellKind::Integer | CellKind::Float);
                    }
                }
                Field::Grain { .. } => (has_text, has_numbers) = (true, true),
                _ => has_text = true,
            }
        }
        Ok(operand.kind == Kind::Any && has_text && has_numbers)
    }

    fn convert_for(
        &mut self,
        operand: &Operand<'a>,
        form: Form,
        usage: Option<NumericUse>,
    ) -> Result<String> {
        let Operand { sql, kind, origin, .. } = operand;
        self.count_written(sql)?;
        let is_unchanged = match kind {
            Kind::Null => true,
            Kind::Number | Kind::Boolean => form != Form::Text,
            Kind::Text => !matches!(form, Form::Number | Form::NumberOrRaw | Form::Boolean),
            Kind::Any => form == Form::Raw,
        };
        if is_unchanged {
            return Ok(sql.clone());
        }
        let mut probe = String::new();
        match (usage, origin) {
            (Some(usage), Some(origin)) => {
                let noted =
                    self.plan.scans[origin.scan].numeric_uses.entry(origin.field).or_insert(usage);
                *noted = usage.max(*noted);
                self.reads.push(Read::AsNumber);
            }
            (Some(usage), None) => probe = format!(", {}", self.probe(operand.label(), usage)),
            (None, _) => {}
        }
        Ok(match (origin.filter(|_| operand.is_column), &operand.text_sql) {
            (Some(origin), _) => self.scan_column(origin, form),
            (_, Some(text)) if form == Form::Text => text.clone(),
            _ => format!("{}({sql}{probe})", form.function()),
        })
    }
}

pub(super) fn index_or_push<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|it| *it == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}
