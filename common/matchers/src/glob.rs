//! Globs, with the rules of Python's `fnmatch`. Every string is a valid glob.

use std::ops::RangeInclusive;

#[derive(Debug, Clone)]
pub(super) struct Glob(Vec<Part>);

#[derive(Debug, Clone)]
enum Part {
    Text(String),
    Star,
    /// One character. `?` is the negation of an empty set.
    Set {
        negated: bool,
        members: Vec<RangeInclusive<char>>,
    },
}

impl Glob {
    pub(super) fn new(mut text: &str) -> Self {
        let (mut parts, mut may_close) = (Vec::new(), true);
        while let Some(c) = text.chars().next() {
            text = &text[c.len_utf8()..];
            match (c, parts.last_mut()) {
                ('*', Some(Part::Star)) => {}
                ('*', _) => parts.push(Part::Star),
                ('?', _) => parts.push(Part::Set { negated: true, members: Vec::new() }),
                ('[', _) if may_close && let Some(set) = take_set(&mut text) => {
                    parts.push(set);
                    continue;
                }
                (_, Some(Part::Text(run))) => run.push(c),
                _ => parts.push(Part::Text(c.into())),
            }
            // If one `[` is never closed, no later one is, and searching again would take quadratic
            // time.
            may_close &= c != '[';
        }
        Self(parts)
    }

    /// Estimates the compiled glob's size in memory.
    pub(super) fn bytes(text: &str) -> usize {
        text.bytes().map(|byte| if b"*?[".contains(&byte) { 128 } else { 16 }).sum()
    }

    /// On a mismatch only the latest star backtracks, so the time is O(text × pattern).
    pub(super) fn matches(&self, mut text: &str) -> bool {
        let mut parts = self.0.as_slice();
        let mut latest_star = None;
        loop {
            let rest = match parts {
                [] if text.is_empty() => return true,
                [] => None,
                [Part::Star] => return true,
                [Part::Star, Part::Text(end)] => return text.ends_with(end),
                [Part::Star, after @ ..] => {
                    latest_star = Some((after, text.chars()));
                    Some(text)
                }
                [Part::Text(run), ..] => text.strip_prefix(run),
                [Part::Set { negated, members }, ..] => {
                    text.strip_prefix(|c| members.iter().any(|set| set.contains(&c)) != *negated)
                }
            };
            if let Some(rest) = rest {
                (parts, text) = (&parts[1..], rest);
                continue;
            }
            let Some((after, untaken)) = &mut latest_star else { return false };
            if untaken.next().is_none() {
                return false;
            }
            (parts, text) = (after, untaken.as_str());
        }
    }

    pub(super) fn literal(&self) -> Option<&str> {
        match self.0.as_slice() {
            [] => Some(""),
            [Part::Text(text)] => Some(text),
            _ => None,
        }
    }

    pub(super) fn is_prefix(&self) -> bool {
        matches!(self.0.as_slice(), [Part::Star] | [Part::Text(_), Part::Star])
    }

    pub(super) fn prefix(&self) -> &str {
        self.0.first().map_or("", Part::text)
    }

    pub(super) fn suffix(&self) -> &str {
        self.0.last().map_or("", Part::text)
    }

    pub(super) fn needle(&self) -> &str {
        self.0.iter().skip(1).map(Part::text).max_by_key(|run| run.len()).unwrap_or("")
    }
}

impl Part {
    fn text(&self) -> &str {
        if let Self::Text(text) = self { text } else { "" }
    }
}

/// Parses the set after a `[`. `None` if it is never closed.
fn take_set(text: &mut &str) -> Option<Part> {
    let (negated, body) = text.strip_prefix('!').map_or((false, *text), |body| (true, body));
    let (end, _) = body.char_indices().skip(1).find(|&(_, c)| c == ']')?;
    *text = &body[end + 1..];
    let chars: Vec<char> = body[..end].chars().collect();
    let (mut rest, mut members) = (chars.as_slice(), Vec::new());
    loop {
        let (member, taken) = match *rest {
            [low, '-', high, ..] => (low..=high, 3),
            [only, ..] => (only..=only, 1),
            [] => return Some(Part::Set { negated, members }),
        };
        members.push(member);
        rest = &rest[taken..];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sets_and_stars_follow_fnmatch() {
        for (glob, matching, other) in [
            ("a*b*c", "a\nbbc", "acb"),
            ("*ab?", "aabaabé", "aabab"),
            ("*a*a", "aa", "a"),
            ("[]-]", "]", "a"),
            ("[!]]", "a", "]"),
            ("[^a]", "^", "b"),
            ("[a-c-e]", "-", "d"),
            ("[z-ax]", "x", "z"),
            ("[!z-a]", "m", ""),
            ("[!]", "[!]", "a"),
            (r"\*", r"\x", "*"),
        ] {
            assert!(Glob::new(glob).matches(matching), "{glob} on {matching}");
            assert!(!Glob::new(glob).matches(other), "{glob} on {other}");
        }
    }

    #[test]
    fn sets_that_are_never_closed_do_not_take_quadratic_time() {
        let text = "[".repeat(500_000);
        assert_eq!(Glob::new(&text).literal(), Some(&*text));
    }

    #[test]
    fn many_stars_do_not_take_exponential_time() {
        assert!(!Glob::new(&format!("{}b?", "*a".repeat(100))).matches(&"a".repeat(1000)));
    }
}
