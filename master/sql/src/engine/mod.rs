//! Runs a plan in a private SQLite connection that has no file.

mod filter;
mod functions;
mod groups;
mod json;
pub(crate) mod memory;
mod reader;
mod table;
mod warnings;

use std::sync::Arc;

use brine_index::Snapshot;
use brine_wire::value::{Value, text};
use rusqlite::limits::Limit;
use rusqlite::{Connection, ErrorCode};

use self::reader::{Kinds, Source};
use self::warnings::Probes;
use crate::budget::Budget;
use crate::datum::Datum;
use crate::error::{Error, Result};
use crate::plan::Plan;

/// SQLite calls back after this many instructions.
const INSTRUCTIONS_PER_CHECK: i32 = 1000;

/// SQLite cannot interrupt a function, so its arguments are bounded.
const MAX_VALUE_BYTES: i32 = 16 << 20;
const MAX_PATTERN_BYTES: i32 = 4096;

/// Receives the result.
pub trait Sink {
    /// Called once, before any row. Names may repeat.
    fn columns(&mut self, names: &[String]) -> anyhow::Result<()>;
    fn row(&mut self, row: Vec<Value>) -> anyhow::Result<()>;
}

pub(crate) fn run(
    snapshot: &Arc<Snapshot>,
    plan: Plan,
    budget: &Arc<Budget>,
    sink: &mut dyn Sink,
) -> Result<Vec<String>> {
    let Plan { sql, scans, results, probes, mut warnings } = plan;
    let explain = |error| explain(error, budget);
    // First, so that it is dropped when all else has been freed.
    let _allowance = memory::Allowance::new(budget.limits.memory);
    memory::install()?;
    let mut database = Connection::open_in_memory().map_err(explain)?;
    let probes = Arc::new(Probes::new(probes));
    configure(&mut database, budget, &probes).map_err(explain)?;

    let mut filtered = Vec::new();
    for (index, scan) in scans.into_iter().enumerate() {
        let mut source = Source { snapshot: snapshot.clone(), scan, budget: budget.clone() };
        warnings.extend(warnings::of_containers(&source)?);
        let before_numeric = filter::apply(&mut source, index, &database)?;
        warnings.extend(warnings::of_cells(&source, &before_numeric)?);
        filtered.push(source);
    }
    let mut order_shows = false;
    if filtered.iter().any(|it| !it.scan.is_ordered) {
        for source in &filtered {
            order_shows |= source.may_mix_types_in_a_group()?;
        }
    }
    let mut sources = Vec::new();
    for (index, mut source) in filtered.into_iter().enumerate() {
        source.scan.is_ordered |= order_shows;
        sources.push(Arc::new(source));
        table::create(&database, index, sources[index].clone()).map_err(explain)?;
    }

    let mut statement = database.prepare(&sql).map_err(explain)?;
    let (names, origins): (Vec<_>, Vec<_>) = results.into_iter().unzip();
    let mut kinds = vec![None; names.len()];
    let mut rows = statement.raw_query();
    // The first step does the sorting and grouping, so most errors come before any output.
    let mut next = rows.next().map_err(explain)?;
    budget.take_cause()?;
    budget.wait(|| sink.columns(&names))?;
    while let Some(row) = next {
        let mut values = Vec::with_capacity(names.len());
        for (index, origins) in origins.iter().enumerate() {
            let datum = Datum::from(row.get_ref(index).map_err(explain)?);
            if kinds[index].is_none() && may_be_encoded(&datum) {
                let mut found = Kinds::default();
                origins
                    .iter()
                    .try_for_each(|it| sources[it.scan].add_kinds(it.field, &mut found))?;
                kinds[index] = Some(found);
            }
            values.push(decode(datum, kinds[index].unwrap_or_default()));
        }
        budget.wait(|| sink.row(values))?;
        budget.tick()?;
        next = rows.next().map_err(explain)?;
        budget.take_cause()?;
    }
    warnings.extend(probes.warnings());
    let mut seen = std::collections::HashSet::new();
    warnings.retain(|warning| seen.insert(warning.clone()));
    Ok(warnings)
}

fn configure(
    database: &mut Connection,
    budget: &Arc<Budget>,
    probes: &Arc<Probes>,
) -> rusqlite::Result<()> {
    database.execute_batch("PRAGMA temp_store = MEMORY; PRAGMA query_only = ON")?;
    database.set_limit(Limit::SQLITE_LIMIT_ATTACHED, 0)?;
    database.set_limit(Limit::SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)?;
    database.set_limit(Limit::SQLITE_LIMIT_LIKE_PATTERN_LENGTH, MAX_PATTERN_BYTES)?;
    functions::register(database, budget, probes)?;
    let budget = budget.clone();
    let should_stop = move || budget.check().map_err(|cause| budget.stop(cause)).is_err();
    database.progress_handler(INSTRUCTIONS_PER_CHECK, Some(should_stop))
}

fn explain(error: rusqlite::Error, budget: &Budget) -> Error {
    if let Err(cause) = budget.take_cause() {
        return cause;
    }
    let (code, message) = match error {
        rusqlite::Error::SqlInputError { error, msg, .. } => (error.code, msg),
        rusqlite::Error::SqliteFailure(error, message) => {
            (error.code, message.unwrap_or_else(|| error.to_string()))
        }
        other => return Error::Other(other.into()),
    };
    match code {
        ErrorCode::OutOfMemory => Error::Memory(budget.limits.memory),
        ErrorCode::TooBig => Error::Query("a value is longer than the limit of 16 MiB".into()),
        ErrorCode::Unknown | ErrorCode::TypeMismatch | ErrorCode::ConstraintViolation => {
            Error::Query(message)
        }
        _ => Error::Other(anyhow::anyhow!("SQLite failed: {message}")),
    }
}

/// Whether this could be a boolean, a list or a map, for which SQLite has no types.
fn may_be_encoded(datum: &Datum<'_>) -> bool {
    matches!(datum, Datum::Integer(0 | 1))
        || matches!(datum, Datum::Text(text) if json::is_container(text))
}

/// Gives a cell the type that it has in its record, going by the kinds that its column has.
fn decode(datum: Datum<'_>, kinds: Kinds) -> Value {
    match &datum {
        Datum::Integer(n) if kinds.has_booleans && !kinds.has_integers => Value::Bool(*n == 1),
        Datum::Text(json) if kinds.has_containers && json::is_container(json) => {
            text::parse(json.as_bytes()).unwrap_or_else(|_| datum.into_value())
        }
        _ => datum.into_value(),
    }
}
