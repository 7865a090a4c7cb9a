//! Warns about a target such as `G@Tags:Key:env and G@Tags:Value:prod`. Each term may match a
//! different member of the list, so it selects more than its author means.

use std::collections::HashMap;

use brine_matchers::{KEY_DELIMITER, PAIR_FIELDS, Target, Term, Test};

/// Returns a warning for the first two terms that name a pair's key and its value separately.
pub(crate) fn warning(target: &Target) -> Option<String> {
    match target {
        Target::Term(_) => None,
        Target::Not(inner) => warning(inner),
        Target::Or(parts) => parts.iter().find_map(warning),
        Target::And(parts) => among(parts).or_else(|| parts.iter().find_map(warning)),
    }
}

fn among(parts: &[Target]) -> Option<String> {
    let terms = Vec::from_iter(parts.iter().flat_map(unnegated_terms));
    PAIR_FIELDS.iter().find_map(|(key_field, value_field)| {
        let keys = terms.iter().rev().filter_map(|term| split(term, key_field));
        let keys: HashMap<_, _> = keys.map(|(list, key, term)| (list, (key, term))).collect();
        let mut values = terms.iter().filter_map(|term| split(term, value_field));
        values.find_map(|(list, value, second)| {
            let (key, first) = keys.get(list)?;
            let (path, letter) = (
                format!("{list}:{key}:{value}"),
                if second.text.starts_with('P') { 'P' } else { 'G' },
            );
            let quote = if path.contains(char::is_whitespace) { "\"" } else { "" };
            Some(format!(
                "{} and {} may each match a different member of {list}, which selects too many; \
                 for one member with both, write {letter}@{quote}{path}{quote}",
                first.text, second.text
            ))
        })
    })
}

fn unnegated_terms(target: &Target) -> Vec<&Term> {
    match target {
        Target::Term(term) => vec![term],
        Target::And(parts) | Target::Or(parts) => parts.iter().flat_map(unnegated_terms).collect(),
        Target::Not(_) => Vec::new(),
    }
}

/// Splits a term on `LIST:field:PATTERN` into the list's path and the pattern.
fn split<'a>(term: &'a Term, field: &str) -> Option<(&'a str, &'a str, &'a Term)> {
    let Test::Grain(test) = &term.test else { return None };
    let (list, pattern) = test.whole().text().split_once(&["", field, ""].join(KEY_DELIMITER))?;
    Some((list, pattern, term))
}
