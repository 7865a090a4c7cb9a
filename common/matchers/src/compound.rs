//! The parser of compound targets and nodegroups.
//!
//! ```text
//! either = both { "or" both }
//! both   = factor { "and" factor | "not" atom }
//! factor = [ "not" ] atom
//! atom   = "(" either ")" | term
//! ```

use std::ops::Range;

use super::budget::Budget;
use super::error::SpanError;
use super::words::{prefixed, spans, unquoted};
use super::{GrainTest, Nodegroups, Pattern, Subnet, Target, TargetError, Term, Test};

/// The deepest nesting of parentheses and nodegroups together.
const MAX_DEPTH: usize = 64;

/// The most terms and groups once nodegroups are expanded, since each level can double them.
const MAX_ATOMS: usize = 50_000;

const OPERATORS: [&str; 5] = ["and", "or", "not", "(", ")"];

pub(super) fn parse(text: &str, nodegroups: &Nodegroups) -> Result<Target, TargetError> {
    Parser::new(nodegroups).expression(&mut Words::new(text, spans(text)))
}

pub(super) fn parse_nodegroup(name: &str, nodegroups: &Nodegroups) -> Result<Target, TargetError> {
    Parser::new(nodegroups).nodegroup(name, name, 0..name.len())
}

/// The unparsed words of a target, as spans.
struct Words<'a> {
    text: &'a str,
    reversed: Vec<Range<usize>>,
}

impl<'a> Words<'a> {
    fn new(text: &'a str, words: impl Iterator<Item = Range<usize>>) -> Self {
        let mut reversed: Vec<_> = words.collect();
        reversed.reverse();
        Self { text, reversed }
    }

    fn peek(&self) -> Option<&'a str> {
        self.reversed.last().map(|span| &self.text[span.clone()])
    }

    /// The span of the next word, or an empty span at the end.
    fn span(&self) -> Range<usize> {
        self.reversed.last().cloned().unwrap_or(self.text.len()..self.text.len())
    }

    fn take(&mut self, word: &str) -> bool {
        self.peek() == Some(word) && self.reversed.pop().is_some()
    }

    /// What to add to an error that a space in a grain's key or value may have caused.
    fn advice(&self) -> &'static str {
        let may_be_cut = self.text.contains("G@")
            && self
                .peek()
                .is_some_and(|word| !OPERATORS.contains(&word) && prefixed(word).is_none());
        if may_be_cut {
            r#"; put text that has a space in quotes, as in G@"Cost Center":42"#
        } else {
            ""
        }
    }

    fn error(&self, reason: impl Into<String>) -> TargetError {
        TargetError::new(self.text, SpanError::new(self.span(), reason))
    }
}

struct Parser<'a> {
    nodegroups: &'a Nodegroups,
    /// The nodegroups that are being expanded.
    open: Vec<String>,
    depth: usize,
    atoms: usize,
    budget: Budget,
}

impl<'a> Parser<'a> {
    fn new(nodegroups: &'a Nodegroups) -> Self {
        Self { nodegroups, open: Vec::new(), depth: 0, atoms: 0, budget: Budget::default() }
    }

    fn expression(&mut self, words: &mut Words<'_>) -> Result<Target, TargetError> {
        let target = self.either(words)?;
        match words.peek() {
            None => Ok(target),
            Some(_) => Err(words.error("this parenthesis closes nothing")),
        }
    }

    /// Reads up to a closing parenthesis or the end.
    fn either(&mut self, words: &mut Words<'_>) -> Result<Target, TargetError> {
        let mut parts = vec![self.both(words)?];
        while words.take("or") {
            parts.push(self.both(words)?);
        }
        if words.peek().is_some_and(|word| word != ")") {
            return Err(
                words.error(format!("'and' or 'or' must come before this word{}", words.advice()))
            );
        }
        Ok(joined(parts, Target::Or))
    }

    fn both(&mut self, words: &mut Words<'_>) -> Result<Target, TargetError> {
        let mut parts = vec![self.factor(words)?];
        while words.take("and") || words.peek() == Some("not") {
            parts.push(self.factor(words)?);
        }
        Ok(joined(parts, Target::And))
    }

    fn factor(&mut self, words: &mut Words<'_>) -> Result<Target, TargetError> {
        if words.take("not") { Ok(Target::Not(self.atom(words)?.into())) } else { self.atom(words) }
    }

    fn atom(&mut self, words: &mut Words<'_>) -> Result<Target, TargetError> {
        self.atoms += 1;
        if self.atoms > MAX_ATOMS {
            return Err(words.error(format!("it has more than {MAX_ATOMS} terms")));
        }
        if self.depth > MAX_DEPTH {
            return Err(words.error(format!("it is nested more than {MAX_DEPTH} levels deep")));
        }
        self.depth += 1;
        let atom = if words.peek() == Some("(") { self.group(words) } else { self.term(words) };
        self.depth -= 1;
        atom
    }

    fn group(&mut self, words: &mut Words<'_>) -> Result<Target, TargetError> {
        let unclosed = SpanError::new(words.span(), "this parenthesis is not closed by a lone ')'");
        words.take("(");
        let inner = self.either(words)?;
        if words.take(")") { Ok(inner) } else { Err(TargetError::new(words.text, unclosed)) }
    }

    fn term(&mut self, words: &mut Words<'_>) -> Result<Target, TargetError> {
        let Some(word) = words.peek().filter(|word| !OPERATORS.contains(word)) else {
            return Err(words.error("a term is missing here"));
        };
        let span = words.span();
        words.take(word);
        if let Some(name) = word.strip_prefix("N@") {
            return self.nodegroup(name, words.text, span);
        }
        let bare = unquoted(word);
        let test = test(&bare, &mut self.budget).map_err(|span_error| {
            let reason = format!("{}{}", span_error.reason, words.advice());
            let marked = if bare == word { span_error.shifted(span.start).span } else { span };
            TargetError::new(words.text, SpanError::new(marked, reason))
        })?;
        Ok(Target::Term(Term { text: word.to_owned(), test }))
    }

    /// Expands the nodegroup that `span` of `text` refers to.
    fn nodegroup(
        &mut self,
        name: &str,
        text: &str,
        span: Range<usize>,
    ) -> Result<Target, TargetError> {
        let refuse = |reason| Err(TargetError::new(text, SpanError::new(span.clone(), reason)));
        let Some(words) = self.nodegroups.words(name) else {
            return refuse(format!("the nodegroups setting has no '{name}'"));
        };
        if self.open.iter().any(|open| open == name) {
            return refuse(format!("the nodegroup '{name}' includes itself"));
        }
        self.open.push(name.to_owned());
        let target = self.definition(words);
        self.open.pop();
        target.map_err(|error| error.in_nodegroup(name, text, span))
    }

    fn definition(&mut self, words: &[String]) -> Result<Target, TargetError> {
        if words.iter().all(|word| is_bare(word)) {
            let ids = words.join(",");
            let (letter, test) = if ids.contains(['(', ')', '[', ']', '{', '}', '\\', '?']) {
                (
                    'E',
                    Test::regex(&ids, &mut self.budget)
                        .map_err(|span_error| TargetError::new(&ids, span_error))?,
                )
            } else {
                ('L', Test::list(&ids))
            };
            return Ok(Target::Term(Term { text: format!("{letter}@{ids}"), test }));
        }
        let mut next = 0;
        let spans = words.iter().map(|word| {
            let start = next;
            next += word.len() + 1;
            start..start + word.len()
        });
        self.expression(&mut Words::new(&words.join(" "), spans))
    }
}

fn joined(mut parts: Vec<Target>, join: fn(Vec<Target>) -> Target) -> Target {
    if parts.len() == 1 { parts.remove(0) } else { join(parts) }
}

/// A nodegroup made only of bare words is one list of ids, or one regex.
fn is_bare(word: &str) -> bool {
    !OPERATORS.contains(&word) && !word.contains('*') && prefixed(word).is_none()
}

fn test(word: &str, budget: &mut Budget) -> Result<Test, SpanError> {
    let Some((letter, delimiter, rest)) = prefixed(word) else { return Test::glob(word, budget) };
    let prefix = word.len() - rest.len();
    let refuse = |reason| Err(SpanError::new(0..prefix, format!("{letter}@ {reason}")));
    let test = match letter {
        'R' => return refuse("asks a range server, which Brine does not support"),
        'G' | 'P' | 'I' | 'J' | 'E' | 'L' | 'S' | 'T' | 'M' if rest.is_empty() => {
            return refuse("must be followed by what to match, with no space");
        }
        'G' => GrainTest::glob(rest, delimiter, budget).map(Test::Grain),
        'P' => GrainTest::regex(rest, delimiter, budget).map(Test::Grain),
        'I' => GrainTest::glob(rest, delimiter, budget).map(Test::Pillar),
        'J' => GrainTest::regex(rest, delimiter, budget).map(Test::Pillar),
        'E' => Test::regex(rest, budget),
        'L' => Ok(Test::list(rest)),
        'S' => Subnet::parse(rest).map(Test::Subnet),
        'T' => Test::of_type(rest),
        'M' => Pattern::glob_within(rest, budget).map(Test::Manager),
        _ => return Test::glob(word, budget),
    };
    test.map_err(|span_error| span_error.shifted(prefix))
}

#[cfg(test)]
mod tests {
    use brine_wire::value::{Map, Value, json};

    use super::*;

    fn parsed(text: &str, nodegroups: Value) -> Result<Target, TargetError> {
        parse(text, &brine_wire::value::from_value(nodegroups).unwrap())
    }

    fn error_for(text: &str, nodegroups: Value) -> String {
        parsed(text, nodegroups).unwrap_err().to_string()
    }

    #[test]
    fn one_invalid_term_fails_the_whole_target_and_is_marked() {
        for (text, mark, reason) in [
            ("a or  not G@site", "            ^^^^", "a key, then ':'"),
            ("T@vm:", "    ^", "an id must follow"),
            ("* not E@", "      ^^", "must be followed"),
            ("not I@ab", "      ^^", "a key, then ':'"),
            ("J|@", "^^^", "must be followed"),
            ("R@%web", "^^", "R@ asks a range server"),
            ("a or E@x(y", "        ^", "not closed"),
            ("a and ( b", "      ^", "not closed"),
            ("a )", "  ^", "closes nothing"),
            ("( a b )", "    ^", "'and' or 'or'"),
            ("G@Cost Center:42", "  ^^^^", "in quotes"),
            ("G@city:São Paulo", "           ^^^^^", "in quotes"),
            ("a or G@'b c'", "     ^^^^^^^", "a key, then ':'"),
            ("not not a", "    ^^^", "a term is missing"),
        ] {
            let shown = error_for(text, json!({}));
            assert!(shown.contains(reason), "{shown}");
            assert!(shown.ends_with(&format!("\n    {text}\n    {mark}")), "{shown}");
        }
    }

    #[test]
    fn a_nodegroup_cycle_is_shown_step_by_step() {
        let expected = "\
the target is malformed: the nodegroup 'a' includes itself
    not N@a
        ^^^
in the nodegroup a:
    x or N@b
         ^^^
in the nodegroup b:
    N@a
    ^^^";
        assert_eq!(error_for("not N@a", json!({"a": ["x", "or", "N@b"], "b": "N@a"})), expected);
    }

    #[test]
    fn a_nodegroup_stands_in_parentheses() {
        let target = parsed("not N@g", json!({"g": "a or b"})).unwrap();
        assert!(matches!(target, Target::Not(inner) if matches!(*inner, Target::Or(_))));
    }

    #[test]
    fn a_lone_grain_term_with_a_delimiter_is_not_taken_for_an_id() {
        let target = parsed("N@g", json!({"g": "G|@a|b"})).unwrap();
        assert!(matches!(target, Target::Term(Term { test: Test::Grain(_), .. })));
    }

    #[test]
    fn nesting_and_expansion_are_bounded() {
        let nested = |levels| format!("{}a{}", "( ".repeat(levels), " )".repeat(levels));
        assert!(parsed(&nested(64), json!({})).is_ok());
        assert!(error_for(&nested(100_000), json!({})).contains("more than 64 levels"));
        let doubling = |n| (format!("g{n}"), format!("N@g{0} or N@g{0}", n + 1).into());
        let mut groups: Map = (0..40).map(doubling).collect();
        groups.insert("g40", "a".into());
        assert!(error_for("N@g0", groups.into()).contains("more than 50000 terms"));
    }
}
