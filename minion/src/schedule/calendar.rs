//! The times that `cron`, `when` and `once` name on the host's clock, and the instants that those are.

use croner::Cron;
use croner::parser::CronParser;
use jiff::civil::{DateTime, Time};
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};
use jiff::{SignedDuration, Timestamp};

const WEEKDAYS: [&str; 7] =
    ["sunday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday"];
const CLOCKS: [&str; 5] = ["%I:%M:%S%p", "%I:%M%p", "%I%p", "%H:%M:%S", "%H:%M"];

pub(super) struct Calendar {
    /// As it was written.
    pub(super) text: String,
    rules: Vec<Rule>,
}

enum Rule {
    Once(DateTime),
    /// It names hours of the day, each of which comes once whatever the clock does.
    Hours(Box<Cron>),
    /// It holds in every hour, so it keeps its pace through one that the clock repeats.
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

    /// The first instant that is later than `after`.
    pub(super) fn next(&self, after: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
        let after = Timestamp::from_second(after.as_second()).ok()?;
        let next = |rule: &Rule| match rule {
            Rule::Once(time) => instant(*time, zone).filter(|instant| *instant > after),
            Rule::Hours(cron) => first_pass(cron, after, zone),
            Rule::Hourly(cron) => {
                let change = zone.following(after).next().and_then(|change| {
                    let eve = change.timestamp().checked_sub(SignedDuration::from_secs(1)).ok()?;
                    at_offset(cron, eve, change.offset(), zone)
                });
                let steady = at_offset(cron, after, zone.to_offset(after), zone);
                [first_pass(cron, after, zone), steady, change].into_iter().flatten().min()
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
            // Salt has the seconds last, and the parser wants them first.
            6 => fields.rotate_right(1),
            _ => return Err("expected five fields, or six with the seconds last".into()),
        }
        let cron = CronParser::builder().sloppy_ranges(true).build().parse(&fields.join(" "));
        let cron = Box::new(cron.map_err(|why| match why.to_string() {
            why if why.contains("Range out of bounds") => format!("{why} Write 22-2 as 22-23,0-2."),
            why => why,
        })?);
        following(&cron, jiff::civil::date(2000, 1, 1).into()).ok_or("no day has such a time")?;
        Ok(if is_hourly { Self::Hourly(cron) } else { Self::Hours(cron) })
    }

    fn when(text: &str) -> Option<Self> {
        let text = text.trim().to_lowercase();
        let clock = |text: &str| {
            CLOCKS.iter().find_map(|format| Time::strptime(format, text.replace(' ', "")).ok())
        };
        let (first, rest) = text.split_once(' ').unwrap_or((&text, ""));
        let weekday = WEEKDAYS.iter().position(|day| first.len() >= 3 && day.starts_with(first));
        let (day, time) = match (weekday, clock(&text)) {
            (Some(weekday), _) => (weekday.to_string(), clock(rest)?),
            (None, Some(time)) => ("*".into(), time),
            // An offset would be passed over in silence.
            _ if text.contains(['+', '[']) || text.matches('-').count() != 2 => return None,
            _ => {
                let on_date =
                    || Some(first.parse::<jiff::civil::Date>().ok()?.to_datetime(clock(rest)?));
                return on_date().or_else(|| text.parse().ok()).map(Self::Once);
            }
        };
        Self::cron(&format!("{} {} * * {day} {}", time.minute(), time.hour(), time.second())).ok()
    }
}

fn following(cron: &Cron, after: DateTime) -> Option<DateTime> {
    cron.find_next_occurrence(&after, false).ok()
}

/// The next time, leaving out the second pass through a repeated hour.
fn first_pass(cron: &Cron, after: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
    let first = following(cron, zone.to_datetime(after));
    let mut instants = std::iter::successors(first, |time| following(cron, *time))
        .map_while(|time| instant(time, zone));
    instants.find(|instant| *instant > after)
}

/// The next time on a clock with this offset, if the zone's clock is such then.
fn at_offset(cron: &Cron, after: Timestamp, offset: Offset, zone: &TimeZone) -> Option<Timestamp> {
    let instant = offset.to_timestamp(following(cron, offset.to_datetime(after))?).ok()?;
    (zone.to_offset(instant) == offset).then_some(instant)
}

/// When the clock first shows this time, or jumps over it.
fn instant(time: DateTime, zone: &TimeZone) -> Option<Timestamp> {
    let readings = zone.to_ambiguous_timestamp(time);
    let earlier = readings.earlier().ok()?;
    match readings.offset() {
        AmbiguousOffset::Gap { .. } => Some(zone.following(earlier).next()?.timestamp()),
        _ => Some(earlier),
    }
}
