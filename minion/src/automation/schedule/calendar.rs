//! Parses the local times given by `cron`, `when` and `once`, and converts them to instants.

use croner::Cron;
use croner::parser::CronParser;
use jiff::civil::{DateTime, Time};
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};
use jiff::{SignedDuration, Timestamp};

const WEEKDAYS: [&str; 7] =
    ["sunday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday"];
const TIME_FORMATS: [&str; 5] = ["%I:%M:%S%p", "%I:%M%p", "%I%p", "%H:%M:%S", "%H:%M"];

pub(super) struct Calendar {
    /// The schedule as configured.
    pub(super) text: String,
    rules: Vec<Rule>,
}

enum Rule {
    Once(DateTime),
    /// Runs at specific hours. Each time fires once, even if daylight saving repeats or skips it.
    FixedHours(Box<Cron>),
    /// Runs in every hour, including both passes through an hour that daylight saving repeats.
    Hourly(Box<Cron>),
}

impl Calendar {
    pub(super) fn cron(text: &str) -> Result<Self, String> {
        Ok(Self { text: text.into(), rules: vec![Rule::cron(text)?] })
    }

    pub(super) fn when(times: &[String]) -> Result<Self, String> {
        let rule = |text: &String| {
            let expected = || {
                format!(
                    "`{text}` is none of `5:00pm`, `'17:00'`, `Monday 5pm` and `2030-01-31 17:00`"
                )
            };
            Rule::when(text).ok_or_else(expected)
        };
        Ok(Self { text: times.join(","), rules: times.iter().map(rule).collect::<Result<_, _>>()? })
    }

    pub(super) fn once(text: &str, format: Option<&str>) -> Result<Self, String> {
        let time = DateTime::strptime(format.unwrap_or("%Y-%m-%dT%H:%M:%S"), text);
        Ok(Self {
            text: text.into(),
            rules: vec![Rule::Once(time.map_err(|why| why.to_string())?)],
        })
    }

    /// The first scheduled instant after `after`.
    pub(super) fn next(&self, after: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
        let after = Timestamp::from_second(after.as_second()).ok()?;
        let next = |rule: &Rule| match rule {
            Rule::Once(time) => instant(*time, zone).filter(|instant| *instant > after),
            Rule::FixedHours(cron) => next_skipping_repeats(cron, after, zone),
            Rule::Hourly(cron) => {
                let change = zone.following(after).next().and_then(|change| {
                    let just_before =
                        change.timestamp().checked_sub(SignedDuration::from_secs(1)).ok()?;
                    next_at_offset(cron, just_before, change.offset(), zone)
                });
                let same_offset = next_at_offset(cron, after, zone.to_offset(after), zone);
                [next_skipping_repeats(cron, after, zone), same_offset, change]
                    .into_iter()
                    .flatten()
                    .min()
            }
        };
        self.rules.iter().filter_map(next).min()
    }
}

impl Rule {
    fn cron(text: &str) -> Result<Self, String> {
        let mut fields = Vec::from_iter(text.split_whitespace());
        let is_hourly = matches!(fields[..], [_, "*" | "*/1" | "0-23", ..] | ["@hourly"]);
        match fields.len() {
            1 | 5 => {}
            // Salt puts the seconds field last, but the parser expects it first.
            6 => fields.rotate_right(1),
            _ => return Err("expected five fields, or six with the seconds last".into()),
        }
        let cron = CronParser::builder().sloppy_ranges(true).build().parse(&fields.join(" "));
        let cron = Box::new(cron.map_err(|why| match why.to_string() {
            why if why.contains("Range out of bounds") => format!("{why} Write 22-2 as 22-23,0-2."),
            why => why,
        })?);
        next_match(&cron, jiff::civil::date(2000, 1, 1).into())
            .ok_or("the expression matches no date")?;
        Ok(if is_hourly { Self::Hourly(cron) } else { Self::FixedHours(cron) })
    }

    fn when(text: &str) -> Option<Self> {
        let text = text.trim().to_lowercase();
        let parse_time = |text: &str| {
            TIME_FORMATS
                .iter()
                .find_map(|format| Time::strptime(format, text.replace(' ', "")).ok())
        };
        let (first, rest) = text.split_once(' ').unwrap_or((&text, ""));
        let weekday = WEEKDAYS.iter().position(|day| first.len() >= 3 && day.starts_with(first));
        let (day, time) = match (weekday, parse_time(&text)) {
            (Some(weekday), _) => (weekday.to_string(), parse_time(rest)?),
            (None, Some(time)) => ("*".into(), time),
            // Reject a UTC offset or time zone, which the parser would silently ignore.
            _ if text.contains(['+', '[']) || text.matches('-').count() != 2 => return None,
            _ => {
                let on_date = || {
                    Some(first.parse::<jiff::civil::Date>().ok()?.to_datetime(parse_time(rest)?))
                };
                return on_date().or_else(|| text.parse().ok()).map(Self::Once);
            }
        };
        Self::cron(&format!("{} {} * * {day} {}", time.minute(), time.hour(), time.second())).ok()
    }
}

fn next_match(cron: &Cron, after: DateTime) -> Option<DateTime> {
    cron.find_next_occurrence(&after, false).ok()
}

/// The next matching instant, skipping the second pass through a repeated hour.
fn next_skipping_repeats(cron: &Cron, after: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
    let first = next_match(cron, zone.to_datetime(after));
    let mut instants = std::iter::successors(first, |time| next_match(cron, *time))
        .map_while(|time| instant(time, zone));
    instants.find(|instant| *instant > after)
}

/// The next matching instant at a fixed UTC offset, if the zone has that offset at that instant.
fn next_at_offset(
    cron: &Cron,
    after: Timestamp,
    offset: Offset,
    zone: &TimeZone,
) -> Option<Timestamp> {
    let instant = offset.to_timestamp(next_match(cron, offset.to_datetime(after))?).ok()?;
    (zone.to_offset(instant) == offset).then_some(instant)
}

/// The first instant at which the local clock shows `time`, or jumps past it.
fn instant(time: DateTime, zone: &TimeZone) -> Option<Timestamp> {
    let ambiguous = zone.to_ambiguous_timestamp(time);
    let earlier = ambiguous.earlier().ok()?;
    match ambiguous.offset() {
        AmbiguousOffset::Gap { .. } => Some(zone.following(earlier).next()?.timestamp()),
        _ => Some(earlier),
    }
}
