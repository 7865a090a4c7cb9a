//! `strftime`, which Salt also calls `date_format`.

use brine_jinja::{Arguments, Error, Result, Table, Value, note_difference, parse_float, spend};
use jiff::civil::{DateTime, Time};
use jiff::fmt::strtime;
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp, ZonedDateTime};

pub(super) const FILTERS: Table = &[("strftime", format), ("date_format", format)];

const DATES: [&str; 9] = [
    "%Y-%m-%d",
    "%m/%d/%Y",
    "%Y/%m/%d",
    "%d.%m.%Y",
    "%Y%m%d",
    "%d %B %Y",
    "%d %b %Y",
    "%B %d, %Y",
    "%b %d, %Y",
];

fn format(arguments: Arguments) -> Result {
    let [date, format] = arguments.bind(["date", "format"])?;
    let time = match date.or(()) {
        Value::None => Some(ZonedDateTime::now()),
        date if let Some(time) = date.as_str().and_then(|text| parse(text.trim())) => {
            time.to_zoned_datetime(TimeZone::UTC).ok()
        }
        date => from_seconds(&date)?,
    };
    let time = time.ok_or_else(|| {
        Error::new("this is not a date such as 2024-02-29 12:30, `now`, `2 days ago` or seconds")
    })?;
    let format = with_pythons_directives(format.text_or("%Y-%m-%d")?);
    spend(format.len().saturating_mul(64))?;
    let text = strtime::format(format, &time);
    text.map(Value::from).map_err(|_| Error::new("the format has an unknown `%` directive"))
}

/// Seconds since 1970, in the local time zone.
fn from_seconds(date: &Value) -> Result<Option<ZonedDateTime>> {
    if let Some(text) = date.as_str()
        && text.get(..6).is_some_and(|start| strtime::parse("%H%M%S", start).is_ok())
    {
        note_difference("seconds since 1970 as text, which Salt may read as a time of day");
    }
    let seconds = parse_float(date)?.filter(|seconds| seconds.is_finite());
    let time = seconds.and_then(|it| Timestamp::from_microsecond((it * 1e6).round() as i64).ok());
    Ok(time.map(|time| time.to_zoned_datetime(TimeZone::system())))
}

/// As in Salt, an offset is ignored, and `now` is in UTC.
fn parse(text: &str) -> Option<DateTime> {
    if let Some(seconds) = text.strip_prefix('@') {
        return Some(
            TimeZone::UTC.to_datetime(Timestamp::from_second(seconds.parse().ok()?).ok()?),
        );
    }
    DATES.iter().find_map(|format| absolute(format, text)).or_else(|| relative(text))
}

fn absolute(format: &str, text: &str) -> Option<DateTime> {
    let (date, length) = strtime::BrokenDownTime::parse_prefix(format, text).ok()?;
    let date = date.to_date().ok().filter(|date| date.year() >= 1000)?;
    let time = match text.get(length..)? {
        "" => Time::midnight(),
        rest => {
            let time = rest.strip_prefix(['T', ' '])?.split(['Z', '+', '-', ' ']).next()?;
            let read = |format: &str| strtime::parse(format, time).ok()?.to_time().ok();
            read("%H:%M:%S%.f").or_else(|| read("%H:%M"))?
        }
    };
    Some(date.to_datetime(time))
}

fn relative(text: &str) -> Option<DateTime> {
    let now = TimeZone::UTC.to_datetime(Timestamp::now());
    let span = match text.to_lowercase().as_str() {
        "now" => return Some(now),
        "today" => return Some(now.start_of_day()),
        "tomorrow" => return now.start_of_day().tomorrow().ok(),
        "yesterday" => return now.start_of_day().yesterday().ok(),
        text if text.contains(' ') => text.parse::<Span>().ok()?,
        _ => return None,
    };
    // A day that the new month lacks counts on into the next, as in Salt.
    let in_month = now.first_of_month().checked_add(span).ok()?;
    in_month.checked_add(Span::new().days(now.day() - 1)).ok()
}

/// Rewrites the directives that mean something else in Python, where the time has no zone and the
/// locale is C.
fn with_pythons_directives(format: &str) -> String {
    let (mut out, mut chars) = (String::new(), format.chars());
    while let Some(c) = chars.next() {
        if c != '%' {
            out.push(c);
            continue;
        }
        match chars.next() {
            Some('z' | 'Z') => {}
            Some('f') => out.push_str("%6f"),
            Some('c') => out.push_str("%a %b %e %H:%M:%S %Y"),
            Some('r') => out.push_str("%I:%M:%S %p"),
            Some('x') => out.push_str("%m/%d/%y"),
            Some('X') => out.push_str("%H:%M:%S"),
            other => out.extend(['%', other.unwrap_or('%')]),
        }
    }
    out
}
