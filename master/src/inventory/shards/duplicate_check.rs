//! Checks a registration for resource ids that also occur in chunks on other masters.
//!
//! The chunks reused from the previous inventory were already checked against each other, and the
//! index checks the local ones. That leaves the new chunks to be checked against the reused chunks
//! stored elsewhere.

use super::{Filter, QueryError, QueryResult, ScatterGather};
use crate::cluster::membership::Cluster;
use crate::inventory::placement::Shard;
use crate::inventory::registry::{CheckError, DuplicateCheck, Registry};

/// Runs the check. Blocks on the disk and on peers.
pub(super) fn run(check: DuplicateCheck, registry: &Registry, cluster: &Cluster) {
    let result = match find_duplicate_id(&check, &ScatterGather::new(registry, cluster)) {
        Ok(duplicate) => duplicate.map(CheckError::DuplicateId).map_or(Ok(()), Err),
        Err(QueryError::Unavailable(it)) => Err(CheckError::Unreachable(it.chunks)),
        Err(error) => Err(CheckError::Failed(format!("{:#}", anyhow::Error::from(error)))),
    };
    (check.on_done)(registry, result);
}

fn find_duplicate_id(
    check: &DuplicateCheck,
    reader: &ScatterGather,
) -> QueryResult<Option<String>> {
    let scope = &check.scope;
    let reused = Vec::from_iter(check.remote.iter().map(|&chunk| Shard { scope, chunk }));
    let (mut ids, mut new) = (Vec::new(), check.new.iter().peekable());
    while let Some(chunk) = new.next() {
        ids.extend(
            chunk.read().map_err(QueryError::Other)?.records().map(|record| record.id.to_owned()),
        );
        while ids.len() >= Filter::MAX_IDS || (new.peek().is_none() && !ids.is_empty()) {
            let batch = ids.split_off(ids.len().saturating_sub(Filter::MAX_IDS));
            let found = reader.ids(&reused, &Filter::Ids(batch))?;
            if let Some(run) = found.runs(&found.select_all()).next() {
                return Ok(run.ids()?.into_iter().next());
            }
        }
    }
    Ok(None)
}
