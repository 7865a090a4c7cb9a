//! The host's time zone.

use std::sync::Mutex;

use brine_runtime::locked::Locked;
use jiff::tz::TimeZone;

/// Like [`TimeZone::system`], which first lists every zone that is installed.
pub fn local() -> TimeZone {
    static PARSED: Mutex<Option<(Vec<u8>, TimeZone)>> = Mutex::new(None);

    if std::env::var_os("TZ").is_some() {
        return TimeZone::system();
    }
    let data = std::fs::read("/etc/localtime").unwrap_or_default();
    let mut parsed = PARSED.locked();
    parsed.take_if(|(known, _)| *known != data);
    let (_, zone) = parsed.get_or_insert_with(|| {
        let zone = TimeZone::tzif("local", &data).unwrap_or(TimeZone::UTC);
        (data, zone)
    });
    zone.clone()
}
