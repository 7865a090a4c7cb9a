//! The text form of a stream's cursor: the client's place in the log of each member that it has read
//! from, for as long as that matters.

use brine_runtime::cli::UsageError;
use brine_wire::peer::log::LogCursor;

/// More than any cluster has members.
const MAX_PLACES: usize = 1000;

/// The number of places comes first, and a run comes last and has a fixed width, so a cursor that was
/// cut short is malformed, and not an earlier one.
pub(super) fn text(places: impl Iterator<Item = LogCursor>) -> String {
    let places = Vec::from_iter(places.map(|LogCursor { run, seq, logged }| {
        let logged = logged.map(|logged| format!("{logged:x}")).unwrap_or_default();
        format!("{seq}.{logged}.{run:016x}")
    }));
    format!("e{}.{}", places.len(), places.join("-"))
}

pub(super) fn parse(typed: &str) -> Result<Vec<LogCursor>, UsageError> {
    let place = |text: &str| {
        let mut parts = text.split('.');
        let seq = parts.next()?.parse().ok()?;
        let logged = u64::from_str_radix(parts.next()?, 16).ok();
        Some(LogCursor { seq, logged, run: u64::from_str_radix(parts.next()?, 16).ok()? })
    };
    let places: Option<Vec<_>> = typed
        .split_once('.')
        .and_then(|(_, all)| all.split('-').take(MAX_PLACES).map(place).collect());
    let places = places.filter(|places| text(places.iter().copied()) == typed);
    places.ok_or_else(|| UsageError("the event id is not one that a stream has given".into()))
}
