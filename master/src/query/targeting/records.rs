//! Reads a selection's grains from the chunks, which unlike the index preserve letter case.

use std::borrow::Cow;
use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use brine_matchers::{KEY_DELIMITER, list_index, walk};
use brine_runtime::python;
use brine_wire::types::packed::{self, Reader, Token};
use brine_wire::value::{Map, Value};
use brine_wire::{Record, Scope};

use super::{Resolved, distributed};

/// Memory limit for the distinct values of one count.
const MAX_COUNT_BYTES: usize = 64 << 20;

/// Memory overhead per distinct value, excluding its text.
const ENTRY_BYTES: usize = 64;

/// How many selected entities have each value of a grain.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct GrainCounts {
    /// Values are formatted as in Python. A list counts once for each distinct member.
    pub(crate) values: BTreeMap<String, u64>,
    /// How many do not have the grain, or have an empty list.
    pub(crate) missing: u64,
}

impl Resolved {
    /// Visits each entity once, in no particular order, with only a few chunks in memory at a time.
    /// A minion that has sent no grains has an empty record. Stops at the first error from `visit`.
    pub(crate) fn for_each_record(
        &self,
        mut visit: impl FnMut(&Scope, Record<'_>) -> Result<()>,
    ) -> Result<()> {
        let packed = &packed::pack(&Map::new());
        for scope in &self.unindexed.selected {
            visit(scope, Record { id: scope.minion.as_str(), packed })?;
        }
        if let Some(scatter) = &self.scatter {
            distributed::read_remote(scatter, (&self.snapshot, &self.selection), &mut visit)?;
        }
        let mut picks = self.snapshot.picks(&self.selection);
        picks.try_for_each(|pick| pick.read(|_, record| visit(pick.chunk.scope(), record)))
    }

    /// Counts by the grain at a path such as `owner:team`.
    pub(crate) fn count_by_grain(&self, path: &str) -> Result<GrainCounts> {
        let (mut counts, mut bytes) = (GrainCounts::default(), 0);
        let (key, subpath) = first_step(path);
        self.for_each_record(|scope, record| {
            let top = if key == scope.rtype.id_grain() {
                Some(record.id.into())
            } else {
                grain(record, key)
            };
            let mut values = match top.as_ref().and_then(|top| value_at(top, subpath)).as_deref() {
                Some(Value::Array(members)) => members.iter().map(python::text).collect(),
                other => Vec::from_iter(other.map(python::text)),
            };
            values.sort_unstable();
            values.dedup();
            counts.missing += u64::from(values.is_empty());
            for value in values {
                *counts.values.entry(value).or_insert_with_key(|value| {
                    bytes += ENTRY_BYTES + value.len();
                    0
                }) += 1;
            }
            ensure!(
                bytes <= MAX_COUNT_BYTES,
                "the grain {path:?} has too many different values to count them; narrow the \
                 target, or list them with resource.list"
            );
            Ok(())
        })?;
        Ok(counts)
    }
}

/// Returns the value at a path such as `owner:team`, or `value` itself if there is no path. A key
/// applied to a list of maps yields one list of all their values for it, because a target matches
/// any of them.
pub(crate) fn value_at<'a>(value: &'a Value, path: Option<&str>) -> Option<Cow<'a, Value>> {
    let Some(path) = path else { return Some(Cow::Borrowed(value)) };
    let (step, rest) = first_step(path);
    let is_index = list_index(step).is_some() && walk(value, step).is_some();
    let Some(members) = value.as_array().filter(|_| !is_index) else {
        return value_at(walk(value, step)?, rest);
    };
    let mut all = None::<Vec<Value>>;
    for found in members.iter().filter_map(|it| value_at(it.as_object()?.get(step)?, rest)) {
        match found.into_owned() {
            Value::Array(values) => all.get_or_insert_default().extend(values),
            one => all.get_or_insert_default().push(one),
        }
    }
    all.map(|all| Cow::Owned(all.into()))
}

fn first_step(path: &str) -> (&str, Option<&str>) {
    path.split_once(KEY_DELIMITER).map_or((path, None), |(step, rest)| (step, Some(rest)))
}

/// Reads one top-level grain without unpacking the others.
fn grain(record: Record<'_>, key: &str) -> Option<Value> {
    let mut reader = Reader::new(record.packed);
    let Ok(Token::Map(len)) = reader.token() else { return None };
    for _ in 0..len {
        if reader.key().ok()? == key {
            return reader.value().ok();
        }
        reader.skip().ok()?;
    }
    None
}
