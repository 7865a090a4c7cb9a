//! Turns the first column of a query into a target.
//!
//! A value that is neither a minion's id nor an `srn` fails the whole target. It is probably the
//! bare id of a resource, and then another value may equal the id of an unrelated minion.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use brine_matchers::{Names, Target, TargetKind, TargetSpec, Term, Test};
use brine_runtime::cli::UsageError;
use brine_runtime::ipc::TooLarge;
use brine_sql::Sink;
use brine_wire::value::Value;
use brine_wire::{MinionId, ResourceType};

use super::RowSink;
use super::tables::TableSource;
use crate::inventory::shards::QueryResult;
use crate::query::fleet::{Resolver, TargetQuery, abbreviated_list};

/// The memory that one name takes, excluding its text.
const NAME_BYTES: u64 = 48;

impl TargetQuery {
    /// Like [`new`](Self::new), but also takes an SQL query, which it runs. Use it only for the
    /// master's own users: a query can read all grains in the resolver's reach.
    pub(crate) async fn evaluate(spec: &TargetSpec, resolver: &Resolver) -> Result<Self> {
        Self::evaluate_with(spec, resolver, true).await
    }

    /// Like [`evaluate`](Self::evaluate), for [`resolve_deterministic`](Self::resolve_deterministic).
    pub(crate) async fn evaluate_deterministic(
        spec: &TargetSpec,
        resolver: &Resolver,
    ) -> Result<Self> {
        Self::evaluate_with(spec, resolver, false).await
    }

    async fn evaluate_with(
        spec: &TargetSpec,
        resolver: &Resolver,
        prefers_connected: bool,
    ) -> Result<Self> {
        if spec.kind != TargetKind::Query {
            return Self::new(spec, resolver);
        }
        let mut source = TableSource::for_statement(&spec.text, resolver).await?;
        source.prefers_connected = prefers_connected;
        let (cloned, accepted) = (resolver.clone(), resolver.accepted()?);
        let new_sink = move || FirstColumn::new(&cloned, accepted.clone());
        let (column, warnings) =
            resolver.execute(&spec.text, source, &resolver.sql.target_slots, new_sink).await?;
        let names = Arc::new(column.names);
        let target =
            Target::Term(Term { text: spec.text.clone(), test: Test::Names(names.clone()) });
        let query = Self::of_target(target, Vec::new(), resolver.nodegroups.get(), resolver);
        let (mut query, unknown) = query.execute(move |query| query.unknown_among(&names)).await?;
        query.sql_warnings = warnings;
        if !unknown.is_empty() {
            query.sql_warnings.push(format!("left out, because they do not exist: {unknown}"));
        }
        Ok(query)
    }

    /// Lists the names that select nothing. A resource may have been removed since the query ran.
    fn unknown_among(&self, names: &Names) -> QueryResult<String> {
        let resolved = self.select()?;
        if resolved.len() >= names.count() as u64 {
            return Ok(String::new());
        }
        let mut unknown = names.clone();
        for entity in resolved.iter() {
            let entity = entity?;
            unknown.remove(&entity.scope.rtype, &entity.id);
        }
        Ok(abbreviated_list(unknown.iter().map(|(rtype, id)| format!("{rtype}:{id}"))))
    }
}

struct FirstColumn {
    names: Names,
    bytes: u64,
    max_bytes: u64,
    /// The types that an `srn` can have, including `minion`.
    types: BTreeSet<ResourceType>,
    accepted: Arc<BTreeSet<MinionId>>,
}

impl FirstColumn {
    fn new(resolver: &Resolver, accepted: Arc<BTreeSet<MinionId>>) -> Self {
        let mut types = resolver.sync_digest.types();
        types.insert(ResourceType::minion());
        let max_bytes = resolver.sql.memory;
        Self { names: Names::default(), bytes: 0, max_bytes, types, accepted }
    }
}

impl Sink for FirstColumn {
    fn columns(&mut self, _: &[String]) -> Result<()> {
        Ok(())
    }

    fn row(&mut self, row: Vec<Value>) -> Result<()> {
        let text = match row.into_iter().next().unwrap_or_default() {
            Value::String(text) => text,
            number if number.is_integer() => number.to_string(),
            Value::Null => bail!(not_a_target("NULL", "leave such rows out with IS NOT NULL")),
            _ => bail!(not_a_target("a value that is not text", "select id or srn first")),
        };
        let srn = text.split_once(':').and_then(|(rtype, id)| Some((self.types.get(rtype)?, id)));
        let minion = self.types.get("minion").filter(|_| self.accepted.contains(text.as_str()));
        let (rtype, id) = match (srn, minion) {
            (Some(name), None) => name,
            (None, Some(minion)) => (minion, text.as_str()),
            (Some(_), Some(_)) => bail!(UsageError(format!(
                "{text:?} is both a minion's id and an srn; target it with -L or T@ instead"
            ))),
            (None, None) => bail!(not_a_target(
                &format!("{:?}", &text[..text.floor_char_boundary(300)]),
                "select srn for resources, or join with the table minion"
            )),
        };
        if self.names.insert(rtype, id) {
            self.bytes += NAME_BYTES + id.len() as u64;
        }
        ensure!(
            self.bytes <= self.max_bytes,
            TooLarge(
                "the query's targets exceed its memory limit; see the setting query_max_bytes"
                    .into()
            )
        );
        Ok(())
    }
}

impl RowSink for FirstColumn {
    fn has_sent(&self) -> bool {
        false
    }
}

fn not_a_target(what: &str, advice: &str) -> UsageError {
    UsageError(format!(
        "the query's first column has {what}, which is neither a minion's id nor a resource's \
         srn; {advice}"
    ))
}
