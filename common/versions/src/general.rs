//! Compares versions as most projects write them, such as `v1.10`, `2.0.0-rc1` and `1.1.1k`.

use std::cmp::Ordering;

use crate::rpm::{Segment, segments};

/// The words that put a version before its release, in their order.
const PRERELEASES: [&str; 7] = ["dev", "snapshot", "alpha", "beta", "pre", "preview", "rc"];

/// Ignores letter case, a leading `v`, and trailing zeros: `v1.2` equals `1.2.0`.
pub fn compare(one: &str, other: &str) -> Ordering {
    key(&one.to_ascii_lowercase()).cmp(&key(&other.to_ascii_lowercase()))
}

/// The dotted numbers at the start, and then the rest.
fn key(version: &str) -> (Vec<Segment<'_>>, Vec<(usize, Segment<'_>)>) {
    let version = version.strip_prefix('v').unwrap_or(version);
    let rest = version.trim_start_matches(|it: char| it.is_ascii_digit() || it == '.');
    let mut numbers = segments(&version[..version.len() - rest.len()]);
    while matches!(numbers.last(), Some(Segment::End | Segment::Number(0, _))) {
        numbers.pop();
    }
    let ranked = segments(rest).into_iter().map(|segment| {
        let rank = PRERELEASES.iter().position(|word| segment == Segment::Letters(word));
        (rank.unwrap_or(PRERELEASES.len()), segment)
    });
    (numbers, ranked.collect())
}
