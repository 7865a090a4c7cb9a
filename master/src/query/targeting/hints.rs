//! Explains why a term matches nothing when that is probably a mistake: the term looks like a
//! comparison, or no record has its key. An empty result could otherwise be read as "all clear".

use std::collections::{BTreeSet, HashSet};

use brine_index::{KeySearch, QueryCost, Snapshot};
use brine_matchers::{KEY_DELIMITER, QUOTES, Target, Term, Test};
use brine_wire::ResourceType;

use super::distributed::DistributedQuery;
use crate::inventory::shards::QueryResult;

const MAX_HINTS: usize = 5;

const OPERATORS: [char; 7] = ['<', '>', '=', '!', '≤', '≥', '≠'];

/// Returns the terms that may need a hint, each with its index among all terms. If the target
/// selected anything, its required terms must have matched and are skipped.
pub(crate) fn suspect_terms(target: &Target, has_selected: bool) -> Vec<(usize, &Term)> {
    let required = if has_selected { required_terms(target) } else { Vec::new() };
    let required: HashSet<_> = required.into_iter().map(std::ptr::from_ref).collect();
    let terms = target.terms().into_iter().enumerate().filter(|&(_, term)| {
        matches!(term.test, Test::Grain(_) | Test::Subnet(_) | Test::PillarResult(..))
            && !required.contains(&std::ptr::from_ref(term))
    });
    terms.collect()
}

fn required_terms(target: &Target) -> Vec<&Term> {
    match target {
        Target::Term(term) => vec![term],
        Target::And(parts) => parts.iter().flat_map(required_terms).collect(),
        Target::Or(parts) if parts.len() == 1 => required_terms(&parts[0]),
        Target::Or(_) | Target::Not(_) => Vec::new(),
    }
}

/// Returns hints, considering only the types that the target's `T@` terms allow. `snapshot` is this
/// master's data. The other masters are queried through `distributed` only for what is not found
/// there.
pub(crate) fn hints(
    (snapshot, distributed): (&Snapshot, Option<&DistributedQuery<'_>>),
    target: &Target,
    has_selected: bool,
) -> QueryResult<Vec<String>> {
    let context = HintContext { snapshot, distributed, target };
    let (mut hints, mut valid_keys) = (Vec::new(), HashSet::new());
    for (index, term) in suspect_terms(target, has_selected) {
        if hints.len() >= MAX_HINTS {
            break;
        }
        let mut reasons = Vec::from_iter(comparison_hint(term).into_iter().chain(quote_hint(term)));
        let (mut keys, pattern) = keys_and_pattern(term);
        let required_keys = keys.len();
        // Against a map, the pattern matches a key. Few records have that key, so searching for it
        // costs more.
        keys.extend(pattern.filter(|_| !has_selected));
        if !keys.is_empty() && !valid_keys.contains(&keys) {
            let search = context.search_keys(&keys)?;
            if search.has_others && (search.depth < required_keys || search.nearest.is_some()) {
                reasons.push(context.missing_key_hint(&keys, search));
            } else {
                valid_keys.insert(keys);
            }
        }
        if !reasons.is_empty() && !context.any_match(index, term)? {
            hints.extend(reasons.iter().map(|why| format!("{} matches nothing: {why}", term.text)));
        }
    }
    Ok(hints)
}

fn words(term: &Term) -> Vec<&str> {
    match &term.test {
        Test::Grain(test) => test.whole().text().split(test.delimiter()).collect(),
        _ => term.text.split(KEY_DELIMITER).collect(),
    }
}

/// Returns the words that can only be keys, up to any wildcard, and the last word if no wildcard
/// was found.
fn keys_and_pattern(term: &Term) -> (Vec<String>, Option<String>) {
    match &term.test {
        Test::Subnet(subnet) => (vec![subnet.grain().to_owned()], None),
        Test::Grain(_) => {
            let words = words(term);
            let keys = words.iter().take_while(|word| **word != "*");
            let mut keys = Vec::from_iter(keys.map(ToString::to_string));
            let pattern = if keys.len() == words.len() { keys.pop() } else { None };
            (keys, pattern)
        }
        _ => (Vec::new(), None),
    }
}

fn comparison_hint(term: &Term) -> Option<String> {
    let is_comparison =
        |pair: &[&str]| pair[0].ends_with(OPERATORS) || pair[1].starts_with(OPERATORS);
    let why = "it looks like a comparison, but a target only matches text against a pattern";
    words(term).windows(2).any(is_comparison).then(|| why.into())
}

fn quote_hint(term: &Term) -> Option<String> {
    let why = "quotes count only around text that has a space, and are otherwise part of the text";
    words(term).iter().any(|word| word.ends_with(QUOTES)).then(|| why.into())
}

struct HintContext<'a> {
    snapshot: &'a Snapshot,
    distributed: Option<&'a DistributedQuery<'a>>,
    target: &'a Target,
}

impl HintContext<'_> {
    fn allows(&self, rtype: &ResourceType) -> bool {
        self.target.matches_type(rtype) != Some(false)
    }

    fn search_keys(&self, keys: &[String]) -> QueryResult<KeySearch> {
        let mut search = self.snapshot.search_keys(keys, |rtype| self.allows(rtype))?;
        // If an owner is unreachable or runs an older release, fall back to the local result.
        if let Some(distributed) = self.distributed.filter(|_| search.depth < keys.len())
            && let Ok(more) = distributed.search_keys(keys, |scope| self.allows(&scope.rtype))
        {
            search.merge(more, keys);
        }
        Ok(search)
    }

    fn any_match(&self, index: usize, term: &Term) -> QueryResult<bool> {
        let is_replicated =
            |scope: &_| self.distributed.is_none_or(|distributed| !distributed.is_sharded(scope));
        let local = self.snapshot.filter_scopes(|it| self.allows(&it.rtype) && is_replicated(it));
        let mut count = local.select(&Target::Term(term.clone()), &mut QueryCost::default())?.len();
        if let Some(distributed) = self.distributed.filter(|_| count == 0) {
            count = distributed.count_term(index, term, |scope| self.allows(&scope.rtype))?.0;
        }
        Ok(count > 0)
    }

    fn missing_key_hint(&self, keys: &[String], search: KeySearch) -> String {
        let scopes = self
            .snapshot
            .scopes()
            .chain(self.distributed.into_iter().flat_map(DistributedQuery::whole_scopes));
        let types = BTreeSet::from_iter(scopes.map(|scope| &scope.rtype));
        let allowed = types.iter().filter(|rtype| self.allows(rtype));
        let allowed = Vec::from_iter(allowed.map(|rtype| rtype.as_str()));
        let records = match allowed.len() {
            all if all == types.len() => "no record".to_owned(),
            ..=3 => format!("no record of type {}", allowed.join(" or ")),
            _ => "no record of the target's types".to_owned(),
        };
        let found =
            String::from_iter(keys[..search.depth].iter().flat_map(|key| [key, KEY_DELIMITER]));
        let advice = search.nearest.map(|key| format!("; did you mean `{found}{key}`?"));
        format!(
            "{records} has the key `{found}{}`{}",
            keys[search.depth],
            advice.unwrap_or_default()
        )
    }
}
