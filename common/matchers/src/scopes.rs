//! Evaluates a target for a whole scope, without reading any record.

use brine_wire::{ResourceType, Scope};

use super::{Entity, IdScope, Target, Test};

impl Target {
    /// Whether the target selects the scope's records, or `None` if that depends on their ids or
    /// grains.
    pub fn matches_scope(&self, scope: &Scope) -> Option<bool> {
        let Scope { minion, rtype } = scope;
        if rtype.is_minion() {
            return self.matches(&Entity::new(minion.as_str(), rtype, minion, None)).ok()?;
        }
        self.evaluate_with(&|test| match test {
            Test::Pillar(_) | Test::PillarResult(..) => Some(false),
            Test::Manager(glob) => glob.matches(minion.as_str()).ok(),
            Test::Ids(ids) if ids.values().all(|&id_scope| id_scope != IdScope::Any) => Some(false),
            test => by_type(test, rtype),
        })
    }

    /// Whether the target selects the type's records, or `None` if `T@` terms alone do not decide
    /// that.
    pub fn matches_type(&self, rtype: &ResourceType) -> Option<bool> {
        self.evaluate_with(&|test| by_type(test, rtype))
    }

    /// Combines the terms' results in three-valued logic, where `None` is unknown.
    fn evaluate_with(&self, answer: &impl Fn(&Test) -> Option<bool>) -> Option<bool> {
        let (parts, decisive) = match self {
            Self::Term(term) => return answer(&term.test),
            Self::Not(inner) => return inner.evaluate_with(answer).map(|matched| !matched),
            Self::And(parts) => (parts, false),
            Self::Or(parts) => (parts, true),
        };
        let answers = Vec::from_iter(parts.iter().map(|part| part.evaluate_with(answer)));
        match answers.contains(&Some(decisive)) {
            true => Some(decisive),
            false => (!answers.contains(&None)).then_some(!decisive),
        }
    }
}

fn by_type(test: &Test, rtype: &ResourceType) -> Option<bool> {
    match test {
        Test::Type(wanted, id) if wanted != rtype || id.is_none() => Some(wanted == rtype),
        Test::Names(names) if names.ids(rtype).is_none() => Some(false),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::compound;

    #[test]
    fn a_scope_is_ruled_out_only_if_the_target_cannot_select_in_it() {
        let scope = Scope { minion: "edge".parse().unwrap(), rtype: "vm".parse().unwrap() };
        let evaluate = |text| {
            let mut target = compound(text);
            target.reserve_minion_ids(&|id| id == "web");
            target.matches_scope(&scope)
        };
        for text in ["web", "T@minion", "T@disk:a", "G@a:b and M@core", "not ( T@vm or a* )"] {
            assert_eq!(evaluate(text), Some(false), "{text}");
        }
        for text in ["L@web,a", "T@vm:a", "not T@vm:a", "T@disk or G@a:b", "not web", "M@e*"] {
            assert_ne!(evaluate(text), Some(false), "{text}");
        }
    }
}
