//! Python regexes, anchored at the start of the text as with `re.match`.

use fancy_regex::RegexBuilder;

use super::MatchError;
use super::budget::Budget;
use super::error::{RegexError, SpanError};
use super::regex_syntax::{WordBoundary, translate};

/// The backtracking limit for one regex on one text. Only look-around, back-references and similar
/// features backtrack.
const BACKTRACK_LIMIT: usize = 1_000_000;

#[derive(Debug)]
pub(super) struct Regex {
    source: String,
    prefix: String,
    compiled: fancy_regex::Regex,
    /// In Python, `$` also matches before a final newline. That needs a look-ahead and so the
    /// slower engine, which is used only for texts that end in a newline.
    for_final_newline: Option<fancy_regex::Regex>,
}

impl Regex {
    pub(super) fn new(source: &str, budget: &mut Budget) -> Result<Self, RegexError> {
        let compile = |regex: &str| {
            RegexBuilder::new(regex).backtrack_limit(BACKTRACK_LIMIT).build().map_err(|why| {
                let reason = format!("the regex is too large, or is not supported: {why}");
                RegexError::Unsupported(SpanError::new(0..source.len(), reason))
            })
        };
        let usual = translate(source, r"\z", WordBoundary::Engine, budget)?;
        let exact = source
            .contains('$')
            .then(|| translate(source, r"(?=\n?\z)", WordBoundary::Engine, budget));
        let exact = exact.transpose()?.filter(|exact| exact.regex != usual.regex);
        Ok(Self {
            source: source.to_owned(),
            compiled: compile(&usual.regex)?,
            for_final_newline: exact.map(|exact| compile(&exact.regex)).transpose()?,
            prefix: usual.prefix,
        })
    }

    pub(super) fn matches(&self, text: &str) -> Result<bool, MatchError> {
        let special = self.for_final_newline.as_ref().filter(|_| text.ends_with('\n'));
        let matched = special.unwrap_or(&self.compiled).is_match(text);
        matched.map_err(|_| MatchError { regex: self.source.clone() })
    }

    pub(super) fn prefix(&self) -> &str {
        &self.prefix
    }
}

/// Compiles an unanchored regex, as for `re.search`. Also returns its group names.
pub fn compile_anywhere(
    source: &str,
    words: WordBoundary,
    backtrack_limit: usize,
) -> Result<(fancy_regex::Regex, Vec<String>), String> {
    let read = translate(source, r"(?=\n?\z)", words, &mut Budget::default())
        .map_err(|why| SpanError::from(why).reason)?;
    let anywhere = read.regex.strip_prefix(r"\A").unwrap_or(&read.regex);
    let compiled = RegexBuilder::new(anywhere).backtrack_limit(backtrack_limit).build();
    Ok((compiled.map_err(|_| "the regex is too large, or is not supported")?, read.names))
}

/// Lower-cases a regex, except for the letters that are syntax: those of escapes and of `(?P`.
pub(super) fn lower_case(mut source: &str) -> String {
    let mut lowered = String::new();
    while let Some(at) = source.find(['\\', '(']) {
        let (plain, rest) = source.split_at(at);
        let kept = match rest.strip_prefix('\\') {
            Some(escaped) => 1 + escaped.chars().next().map_or(0, char::len_utf8),
            None if rest.starts_with("(?P") => 3,
            None => 1,
        };
        lowered += &plain.to_lowercase();
        lowered += &rest[..kept];
        source = &rest[kept..];
    }
    lowered + &source.to_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compile(source: &str) -> Result<Regex, RegexError> {
        Regex::new(source, &mut Budget::default())
    }

    #[test]
    fn syntax_means_what_it_means_in_python() {
        for (source, matching, other) in [
            ("a$", "a\n", "a\n\n"),
            ("a$\n", "a\n", "a"),
            ("(?m)a$", "a\nb", "ab"),
            (r"a\Z", "a", "a\n"),
            ("x|b", "b", "ab"),
            ("a{,2}b", "b", "aaab"),
            ("a{,}b{}{x", "aab{}{x", "ab"),
            ("(?P<n>.)(.)(?P=n)\\2", "abab", "abba"),
            (r"(a)\1\060\0", "aa0\0", "aa"),
            ("[[:alpha:]]", "a]", "b"),
            ("[]a&&b~~-]+$", "]&~-", "c"),
            (r"[^\W\d]\<", "é<", "1<"),
            (r"[\b]\x41\u00e9", "\u{8}Aé", "bAé"),
            (r"(?a)\w\b", "aé", "é"),
            (r"\s", "\u{1c}", "a"),
            ("(?x) a [ ] b + # c", "a bb", "ab"),
            ("(?i:a)b(?#c)+$", "Abb", "AB"),
            ("(?i)a(?-i:b)", "Ab", "AB"),
            ("(a)?(?(1)b|c)", "c", "ac"),
            ("a*+b|(?>c+)c", "ab", "cc"),
        ] {
            let regex = compile(source).unwrap();
            assert_eq!(regex.matches(matching), Ok(true), "{source} on {matching:?}");
            assert_eq!(regex.matches(other), Ok(false), "{source} on {other:?}");
            assert!(matching.starts_with(regex.prefix()), "{source}");
        }
    }

    #[test]
    fn what_python_refuses_is_invalid() {
        let sources = r"a** ^* +a a) (a [a [z-a] [\d-z] a{2,1} \p{L} \h \1 (a\1) \x4 \400 a\ (?<n>a)
            (?P<1>a) (?P<n>a)(?P<n>b) (?P=n) a(?i) (?q) (?#a (?-i)";
        for source in sources.split_whitespace() {
            assert!(matches!(compile(source), Err(RegexError::Invalid(_))), "{source}");
        }
    }

    #[test]
    fn a_regex_beyond_the_limits_is_not_taken_for_an_invalid_one() {
        let deep = format!("{}{}", "(".repeat(10_000), ")".repeat(10_000));
        for source in [r"\N{DIGIT ONE}", "(.{1000}){1000}", &deep] {
            assert!(matches!(compile(source), Err(RegexError::Unsupported(_))));
        }
    }

    #[test]
    fn every_match_starts_with_the_prefix() {
        let prefixes = [r"^vm\.a\d", "abc?", "ab(c|d)", "ab|c", "(?i)ab", "a.b"]
            .map(|source| compile(source).unwrap().prefix);
        assert_eq!(prefixes, ["vm.a", "ab", "ab", "", "", "a"]);
    }
}
