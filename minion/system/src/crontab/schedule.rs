//! The schedule of a cron job.

use std::ops::RangeInclusive;

use anyhow::ensure;

use crate::{check_characters, checked_text};

pub(super) const FIELDS: [&str; 5] = ["minute", "hour", "daymonth", "month", "dayweek"];

/// The ranges that `random` chooses from. Days stop at 28, which every month has.
const RANGES: [RangeInclusive<u8>; 5] = [0..=59, 0..=23, 1..=28, 1..=12, 0..=6];

checked_text!(
    /// The value of one of the five time fields. `random` and `FROM:TO` choose a random value.
    Time,
    |text| check_characters(text, "a time of a crontab", "*,-/~:")
);

checked_text!(Special, |text| {
    let word = text.strip_prefix('@').unwrap_or_default();
    let is_word = !word.is_empty() && word.chars().all(|it| it.is_ascii_alphabetic());
    ensure!(is_word, "{text:?} is not a special time, such as @reboot or @daily");
    Ok(())
});

pub enum Schedule {
    /// A field that is `None` is `*`.
    Fields([Option<Time>; 5]),
    Special(Special),
}

impl Schedule {
    /// Whether a job has these times. Here a field that is `None` or `random` matches any value.
    pub(super) fn matches(&self, times: &[String]) -> bool {
        match self {
            Self::Special(special) => times == [&**special],
            Self::Fields(fields) => fields.iter().enumerate().all(|(index, field)| {
                field.as_deref().is_none_or(|field| {
                    let is_same = |time: &String| time.eq_ignore_ascii_case(field);
                    field == "random" || times.get(index).is_some_and(is_same)
                })
            }),
        }
    }

    /// Returns the time fields to write. A value in `old` that was chosen at random earlier is
    /// kept.
    pub(super) fn to_fields(&self, old: &[String]) -> Vec<String> {
        let fields = match self {
            Self::Special(special) => return vec![special.to_string()],
            Self::Fields(fields) => fields,
        };
        let word = |(index, time): (usize, &Option<Time>)| {
            let time = time.as_deref().unwrap_or("*").to_lowercase();
            let old = old.get(index).filter(|it| old.len() == FIELDS.len() && *it != "*");
            let ends =
                time.split_once(':').and_then(|(a, b)| a.parse::<u8>().ok().zip(b.parse().ok()));
            let (range, kept) = match ends {
                Some((one, other)) => {
                    let range = one.min(other)..=one.max(other);
                    let kept = old.filter(|old| old.parse().is_ok_and(|old| range.contains(&old)));
                    (range, kept)
                }
                None if time == "random" => (RANGES[index].clone(), old),
                None => return time,
            };
            kept.cloned().unwrap_or_else(|| fastrand::u8(range).to_string())
        };
        fields.iter().enumerate().map(word).collect()
    }
}
