//! Rewrites a statement for SQLite.
//!
//! SQLite compares by the stored type, so the text `'9'` is more than `'16'`, and any text is more
//! than any number. The rewritten statement converts each operand to the [`Form`] that its use
//! needs. It has only generated names, so it can reach nothing but its scans.

mod calls;
mod comparisons;
mod expressions;
mod joins;
mod names;
mod operand;
mod order;
mod select;

use std::rc::Rc;

use sqlite3_parser::Bump;

use self::names::{CommonTable, Scope};
use self::operand::Operand;
use self::select::Purpose;
use crate::budget::Budget;
use crate::catalog::{Table, Tables};
#[cfg(doc)]
use crate::datum::Form;
use crate::error::{Result, refuse};
use crate::plan::{Origin, Plan};
use crate::syntax;

/// A little less than SQLite's own limit, which the conversions count against.
const MAX_DEPTH: usize = 900;

/// Rewriting repeats some operands, so nesting can multiply a statement's size.
const MAX_WRITTEN_BYTES: usize = 64 << 20;

struct Rewriter<'a> {
    tables: &'a Tables,
    budget: &'a Budget,
    plan: Plan,
    opened: Vec<Rc<Table>>,
    /// The `SELECT`s that enclose the current expression, innermost last.
    scopes: Vec<Scope<'a>>,
    common_tables: Vec<CommonTable<'a>>,
    /// What the expressions so far depend on, which tells whether a condition can be a filter.
    reads: Vec<Read>,
    generated_names: usize,
    depth: usize,
    written_bytes: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Read {
    Cell(Origin),
    /// The last cell is needed as a number.
    AsNumber,
    /// Anything that is not a function of one cell.
    Other,
}

/// A result column, or a column of a subquery.
#[derive(Clone)]
struct Column<'a> {
    name: String,
    value: Operand<'a>,
}

pub(crate) fn plan(tables: &Tables, sql: &str, budget: &Budget) -> Result<Plan> {
    let arena = Bump::new();
    let select = syntax::parse(&arena, sql)?;
    let mut rewriter = Rewriter {
        tables,
        budget,
        plan: Plan::default(),
        opened: Vec::new(),
        scopes: Vec::new(),
        common_tables: Vec::new(),
        reads: Vec::new(),
        generated_names: 0,
        depth: 0,
        written_bytes: 0,
    };
    let (sql, columns) = rewriter.select(select, Purpose::Result(&syntax::result_texts(sql)))?;
    let results = columns.into_iter().map(|it| (it.name, it.value.origins())).collect();
    Ok(Plan { sql, results, ..rewriter.plan })
}

impl Rewriter<'_> {
    fn nested<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth == MAX_DEPTH {
            refuse!("the query nests more than {MAX_DEPTH} levels; write a long OR as IN (...)")
        }
        self.depth += 1;
        let outcome = work(self);
        self.depth -= 1;
        outcome
    }

    fn count_written(&mut self, sql: &str) -> Result<()> {
        self.written_bytes += sql.len();
        if self.written_bytes > MAX_WRITTEN_BYTES {
            refuse!("the query is too complex")
        }
        self.budget.tick()
    }

    fn generate_name(&mut self) -> String {
        self.generated_names += 1;
        format!("s{}", self.generated_names)
    }
}
