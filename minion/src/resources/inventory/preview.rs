//! Reads a source with every check of a registration, and keeps only its first records.

use std::io::{BufRead, BufReader, BufWriter, Seek, Write};

use anyhow::{Context, Result, anyhow};
use brine_wire::Scope;
use brine_wire::value::Map;

use super::InventorySettings;
use super::discovery::{SCRATCH_ERROR, duplicate_error};
use super::duplicates::DuplicateFinder;
use crate::resources::readers::error::{Location, SinkError};
use crate::resources::sources::Source;

/// Returns the id and the grains of the first `limit` records.
pub(crate) fn preview(
    source: &Source,
    scope: &Scope,
    settings: &InventorySettings,
    limit: usize,
) -> Result<Vec<(String, Map)>> {
    let mut duplicates = DuplicateFinder::new(&std::env::temp_dir()).context(SCRATCH_ERROR)?;
    // The finder keeps only hashes, and an error names the id.
    let mut ids = BufWriter::new(tempfile::tempfile().context(SCRATCH_ERROR)?);
    let (mut first, mut count, mut last, mut duplicate) = (Vec::new(), 0, Location::line(0), None);
    let outcome = source.read(&scope.minion, &mut |record, location| {
        record.check(&mut Vec::new()).map_err(SinkError::Record)?;
        if first.len() < limit {
            first.push((record.id.to_owned(), record.grains(&scope.rtype)));
        }
        (count, last) = (count + 1, location);
        settings.check_count(count).map_err(SinkError::Other)?;
        let added = writeln!(ids, "{}", record.id)
            .and_then(|()| duplicates.add(record.id, location.number));
        duplicate = added.context(SCRATCH_ERROR).map_err(SinkError::Other)?;
        duplicate.map_or(Ok(()), |_| Err(SinkError::Other(anyhow!("an id is given twice"))))
    });
    if duplicate.is_none() {
        outcome?;
        duplicate = duplicates.finish().context(SCRATCH_ERROR)?;
    }
    let Some(duplicate) = duplicate else { return Ok(first) };
    let mut ids = ids.into_inner()?;
    ids.rewind()?;
    let mut lines = BufReader::new(ids).lines().map_while(Result::ok);
    let id = lines.find(|id| duplicates.matches(duplicate, id)).context(SCRATCH_ERROR)?;
    Err(duplicate_error(&id, duplicate, last).context(source.to_string()))
}
