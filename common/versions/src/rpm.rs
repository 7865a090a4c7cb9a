//! Compares RPM versions, `[epoch:]version[-release]`.

use std::cmp::Ordering;

/// A total order, in which a version without a release comes before every release of it.
pub fn compare(one: &str, other: &str) -> Ordering {
    compare_parts(parts(one).into_iter().zip(parts(other)))
}

/// As in RPM's dependencies, a version without a release equals every release of it.
pub fn compare_loosely(one: &str, other: &str) -> Ordering {
    let pairs = parts(one).into_iter().zip(parts(other));
    compare_parts(pairs.filter(|(one, other)| !one.is_empty() && !other.is_empty()))
}

fn compare_parts<'a>(pairs: impl Iterator<Item = (&'a str, &'a str)>) -> Ordering {
    pairs.fold(Ordering::Equal, |order, (one, other)| {
        order.then_with(|| segments(one).cmp(&segments(other)))
    })
}

/// Drops an epoch of 0, which the programs print or omit as they like.
pub fn canonical(version: &str) -> String {
    version.strip_prefix("0:").unwrap_or(version).into()
}

fn parts(version: &str) -> [&str; 3] {
    let (epoch, rest) = version.split_once(':').unwrap_or(("0", version));
    let (version, release) = rest.rsplit_once('-').unwrap_or((rest, ""));
    [epoch, version, release]
}

/// The variants are in RPM's order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Segment<'a> {
    Tilde,
    End,
    Caret,
    Letters(&'a str),
    /// The digits without leading zeros, after their count.
    Number(usize, &'a str),
}

/// Any other character only separates segments.
pub(crate) fn segments(mut rest: &str) -> Vec<Segment<'_>> {
    let mut all = Vec::new();
    while let Some(first) = rest.chars().next() {
        let after = match first {
            '0'..='9' => rest.trim_start_matches(|it: char| it.is_ascii_digit()),
            'a'..='z' | 'A'..='Z' => rest.trim_start_matches(|it: char| it.is_ascii_alphabetic()),
            _ => &rest[first.len_utf8()..],
        };
        let text = rest[..rest.len() - after.len()].trim_start_matches('0');
        all.extend(match first {
            '~' => Some(Segment::Tilde),
            '^' => Some(Segment::Caret),
            '0'..='9' => Some(Segment::Number(text.len(), text)),
            _ => first.is_ascii_alphabetic().then_some(Segment::Letters(text)),
        });
        rest = after;
    }
    all.push(Segment::End);
    all
}
