//! The host's time zone.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use brine_runtime::locked::Locked;
use jiff::tz::TimeZone;

/// Like [`TimeZone::system`], which first lists every zone that is installed.
pub fn local() -> TimeZone {
    read_within(Duration::ZERO)
}

/// The zone as it was at most `max_age` ago.
pub(crate) fn read_within(max_age: Duration) -> TimeZone {
    static PARSED: Mutex<Option<(Instant, Vec<u8>, TimeZone)>> = Mutex::new(None);

    if std::env::var_os("TZ").is_some() {
        return TimeZone::system();
    }
    let mut parsed = PARSED.locked();
    if let Some((_, _, zone)) = parsed.as_ref().filter(|(read, ..)| read.elapsed() < max_age) {
        return zone.clone();
    }
    let data = std::fs::read("/etc/localtime").unwrap_or_default();
    let zone = match parsed.take() {
        Some((_, known, zone)) if known == data => zone,
        _ => TimeZone::tzif("local", &data).unwrap_or(TimeZone::UTC),
    };
    *parsed = Some((Instant::now(), data, zone.clone()));
    zone
}
