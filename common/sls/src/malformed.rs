//! Decides whether a top file's compound target could select a minion, although it is malformed.
//!
//! Each malformed part has an unknown value, written `None`, and the operators use three-valued
//! logic. A malformed part is an invalid or missing term, terms with no operator between them, or a
//! group whose parenthesis is not closed.

use std::iter::Peekable;

use brine_matchers::compound_words;
use brine_wire::limits::DEPTH;

/// Whether some value of the malformed parts would make the target hold. `term` evaluates one word.
pub fn could_hold(target: &str, term: &dyn Fn(&str) -> Option<bool>) -> bool {
    let mut parser =
        Parser { words: Vec::from_iter(compound_words(target)).into_iter().peekable(), term };
    let value = parser.either(0);
    // A parenthesis that closes nothing could have been opened anywhere.
    value != Some(false) || parser.words.peek().is_some()
}

struct Parser<'a> {
    words: Peekable<std::vec::IntoIter<&'a str>>,
    term: &'a dyn Fn(&str) -> Option<bool>,
}

impl Parser<'_> {
    fn either(&mut self, depth: usize) -> Option<bool> {
        let mut value = self.both(depth);
        while self.take("or") {
            value = combine(value, self.both(depth), true);
        }
        value
    }

    fn both(&mut self, depth: usize) -> Option<bool> {
        let mut value = self.factor(depth);
        while self.take("and") || self.words.peek() == Some(&"not") {
            value = combine(value, self.factor(depth), false);
        }
        value
    }

    fn factor(&mut self, depth: usize) -> Option<bool> {
        let is_negated = self.take("not");
        let mut atoms = Vec::new();
        while let Some(word) = self.words.next_if(|it| !["and", "or", "not", ")"].contains(it)) {
            atoms.push(match word {
                "(" if depth < DEPTH => {
                    let (value, is_closed) = (self.either(depth + 1), self.take(")"));
                    value.filter(|_| is_closed)
                }
                "(" => None,
                _ => (self.term)(word),
            });
        }
        match atoms[..] {
            [only] => only.map(|holds| holds != is_negated),
            _ => None,
        }
    }

    fn take(&mut self, word: &str) -> bool {
        self.words.next_if(|next| *next == word).is_some()
    }
}

/// `or` if `decisive` is true, and `and` otherwise.
fn combine(left: Option<bool>, right: Option<bool>, decisive: bool) -> Option<bool> {
    if [left, right].contains(&Some(decisive)) { Some(decisive) } else { left.and(right) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_false_term_that_decides_the_target_rules_a_minion_out() {
        let holds = |target: &&str| could_hold(target, &|word| word.parse().ok());
        let ruled_out = [
            "false and bad",
            "not bad and false",
            "false and",
            "false and true true",
            "false and ( true or true",
            "false and ( bad or bad ) and true",
            "( bad or true ) and not true",
            "false not not true",
            "false and bad or false",
        ];
        assert_eq!(ruled_out.into_iter().find(holds), None);
        let possible =
            ["bad", "not bad", "true and bad", "false or bad", "false false", "false )", "( false"];
        assert_eq!(possible.into_iter().find(|target| !holds(target)), None);
        assert!(holds(&"( ".repeat(100_000).as_str()));
    }
}
