//! The text form of a stream's cursor.

use brine_runtime::cli::UsageError;
use brine_wire::peer::log::LogCursor;

/// The prefix names the syntax. The run comes last and has a fixed width, so a cursor that was cut
/// short is malformed, and not an earlier one.
pub(super) fn text(LogCursor { run, seq, logged }: LogCursor) -> String {
    let logged = logged.map(|logged| format!("{logged:x}")).unwrap_or_default();
    format!("e1.{seq}.{logged}.{run:016x}")
}

pub(super) fn parse(typed: &str) -> Result<LogCursor, UsageError> {
    let read = || {
        let mut parts = typed.strip_prefix("e1.")?.split('.');
        let seq = parts.next()?.parse().ok()?;
        let logged = u64::from_str_radix(parts.next()?, 16).ok();
        Some(LogCursor { seq, logged, run: u64::from_str_radix(parts.next()?, 16).ok()? })
    };
    let cursor = read().filter(|cursor| text(*cursor) == typed);
    cursor.ok_or_else(|| UsageError("the event id is not one that a stream has given".into()))
}
