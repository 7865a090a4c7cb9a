//! What the rewriter hands to the engine.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Bound;
use std::sync::Arc;

use brine_index::Selection;
use brine_wire::ResourceType;

use crate::catalog::Field;
use crate::datum::{Datum, Form};

#[derive(Default)]
pub(crate) struct Plan {
    /// Scan N is the table `tN` here, and its columns are `c0`, `c1` and so on.
    pub(crate) sql: String,
    pub(crate) scans: Vec<Scan>,
    /// Each result column's name, and where its values come from if they are cells.
    pub(crate) results: Vec<(String, Vec<Origin>)>,
    /// The expressions, other than cells, that are read as numbers. The SQL has their indexes.
    pub(crate) probes: Vec<(String, NumericUse)>,
    pub(crate) warnings: Vec<String>,
}

/// A field of a scan, as indexes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Origin {
    pub(crate) scan: usize,
    pub(crate) field: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum NumericUse {
    /// Text is in order too, so only a mix of numbers and other text deserves a warning.
    Ordering,
    Required,
}

/// One mention of a table.
pub(crate) struct Scan {
    pub(crate) rtype: ResourceType,
    pub(crate) rows: Selection,
    /// The names of all grains of the table.
    pub(crate) keys: Arc<BTreeSet<String>>,
    pub(crate) fields: Vec<Field>,
    /// Each is the index of a field, in one form.
    pub(crate) columns: Vec<(usize, Form)>,
    pub(crate) filters: Vec<Filter>,
    /// By field.
    pub(crate) numeric_uses: BTreeMap<usize, NumericUse>,
    /// Whether the order of rows can show in the result. They then come in the order of their ids,
    /// because that of docs differs between masters.
    pub(crate) is_ordered: bool,
    /// The fields that are grouped by. A group is shown with the cell of its first row.
    pub(crate) grouped: Vec<usize>,
}

/// A condition on one field, which is applied to the scan's rows before the statement runs.
pub(crate) struct Filter {
    pub(crate) field: usize,
    pub(crate) test: Test,
    pub(crate) is_numeric: bool,
}

#[derive(Clone)]
pub(crate) enum Test {
    /// The values are in the form, and then written as text.
    OneOf {
        form: Form,
        values: HashSet<String>,
        is_negated: bool,
    },
    Within {
        form: Form,
        from: Bound<Datum<'static>>,
        to: Bound<Datum<'static>>,
    },
    /// Any other condition, which SQLite evaluates. Text that passes has the prefix, in some case.
    Sql {
        condition: String,
        prefix: String,
    },
}
