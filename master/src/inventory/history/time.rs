//! Times as users write and read them.

use std::time::Duration;

use anyhow::{Result, bail};
use brine_runtime::cli::UsageError;
use brine_runtime::clock::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;

const UNITS: [(char, f64); 5] =
    [('s', 1.0), ('m', 60.0), ('h', 3600.0), ('d', 86_400.0), ('w', 604_800.0)];

/// How far ahead a time may be, since the clock that it was read from may differ.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(60);

/// The forms of a job's `StartTime` that Salt's manual uses.
const SALT_FORMATS: [&str; 4] =
    ["%Y, %b %d %H:%M:%S%.f", "%Y, %b %d %H:%M", "%Y %b %d %H:%M:%S%.f", "%Y %b %d %H:%M"];

/// Like [`parse_any_time`], for a time that must be past.
pub(crate) fn parse_time(text: &str) -> Result<Timestamp> {
    let time = parse_any_time(text)?;
    if time.since(Timestamp::now()) > CLOCK_TOLERANCE {
        bail!(UsageError(format!("{text} is in the future; a time without an offset is in UTC")));
    }
    Ok(time)
}

/// Reads a number with a unit, such as `90m` or `7d`.
pub(crate) fn parse_age(text: &str) -> Option<Duration> {
    UNITS.iter().find_map(|&(unit, seconds)| {
        let count = text.strip_suffix(unit)?.parse::<f64>().ok().filter(|&count| count >= 0.0)?;
        Some(Duration::from_micros((count * seconds * 1e6) as u64))
    })
}

/// Reads an age, or a date and time. One without an offset is in UTC.
pub(crate) fn parse_any_time(text: &str) -> Result<Timestamp> {
    let by_age =
        parse_age(text).map(|age| Timestamp::now().0.saturating_sub(age.as_micros() as u64));
    let as_salt = || SALT_FORMATS.iter().find_map(|format| DateTime::strptime(format, text).ok());
    let in_utc =
        || TimeZone::UTC.to_timestamp(text.parse::<DateTime>().ok().or_else(as_salt)?).ok();
    let by_date = || text.parse::<jiff::Timestamp>().ok().or_else(in_utc);
    let micros = by_age.or_else(|| Some(by_date()?.as_microsecond().max(0) as u64));
    let time = micros.map(Timestamp).ok_or_else(|| {
        UsageError(format!(
            "{text:?} is neither an age, such as 90m, 24h or 7d, nor a time, such as \
             2026-12-31T10:00:00Z"
        ))
    })?;
    Ok(time)
}

/// Formats microseconds since 1970 so that [`parse_time`] gives them back.
pub(crate) fn format_time(micros: u64) -> String {
    format!("{:.6}", jiff::Timestamp::from_microsecond(micros as i64).unwrap_or_default())
}
