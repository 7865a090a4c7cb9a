//! Helpers for messages: plurals and "did you mean" suggestions.

/// `1 target`, `2 targets`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The known name with the smallest edit distance from `word`, if any is close. Otherwise, the
/// shortest that starts with `word`.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    let length = word.chars().count();
    let allowed = (length / 3).max(1);
    let rank = |name: &str| {
        let name = name.to_lowercase();
        // Compare lengths first, so that a huge word costs no more than a short one.
        let distance = (name.chars().count().abs_diff(length) <= allowed)
            .then(|| strsim::osa_distance(&word, &name))
            .filter(|&distance| distance <= allowed);
        distance.or_else(|| (length >= 3 && name.starts_with(&word)).then_some(name.len()))
    };
    known.into_iter().filter_map(|name| Some((rank(name)?, name))).min().map(|(_, name)| name)
}

/// A hint for an error about an unknown `word`: the nearest name, or else all known names.
pub fn suggestion(word: &str, known: &[&str]) -> String {
    match nearest(word, known.iter().copied()) {
        Some(name) => format!("did you mean `{name}`?"),
        None if known.is_empty() => "none is expected".into(),
        None => format!("use one of `{}`", known.join("`, `")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_close_name_is_suggested() {
        let nearest = |word| nearest(word, ["id", "ret_port", "refresh_interval", "test.ping"]);
        assert_eq!(nearest("ret_prot"), Some("ret_port"));
        assert_eq!(nearest("ID"), Some("id"));
        assert_eq!(nearest("refresh"), Some("refresh_interval"));
        assert_eq!(nearest("colour"), None);
        assert_eq!(nearest(""), None);
    }
}
