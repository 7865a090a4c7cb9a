//! Targeting of per-host resources, such as packages, whose ids are `MINION/ID`. A job selects one
//! only if its target asks for it explicitly, so that `web*` means hosts and not everything
//! installed on them.

use brine_wire::ResourceType;

use super::{Entity, MatchError, Target, Term, Test};

impl Target {
    /// Like [`matches`](Self::matches), but a per-host resource must also be asked for explicitly.
    pub fn matches_for_job(
        &self,
        entity: &Entity<'_>,
        is_per_host: bool,
    ) -> Result<Option<bool>, MatchError> {
        if is_per_host && !self.asks_for(entity.id, entity.rtype)? {
            return Ok(Some(false));
        }
        self.matches(entity)
    }

    /// Whether a term that is not negated matches this per-host resource by its type, or by an id
    /// or a pattern with a `/`.
    pub fn asks_for(&self, id: &str, rtype: &ResourceType) -> Result<bool, MatchError> {
        for term in self.terms_with_polarity(true) {
            let asks = match &term.test {
                Test::Id(pattern) => has_slash(term) && pattern.matches(id)?,
                test => test.names(id, rtype),
            };
            if asks {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The result of [`asks_for`](Self::asks_for) for the whole type, or `None` if it depends on
    /// the id.
    pub fn asks_for_type(&self, rtype: &ResourceType) -> Option<bool> {
        let mut answer = Some(false);
        for term in self.terms_with_polarity(true) {
            match &term.test {
                Test::Type(wanted, None) if wanted == rtype => return Some(true),
                Test::Names(names) if names.ids(rtype).is_some() => return Some(true),
                Test::Type(wanted, Some(_)) if wanted == rtype => answer = None,
                _ if has_slash(term) => answer = None,
                _ => {}
            }
        }
        answer
    }

    /// The terms under an even number of negations if `wanted`, or else under an odd number.
    fn terms_with_polarity(&self, wanted: bool) -> Vec<&Term> {
        match self {
            Self::Term(term) => Vec::from_iter(wanted.then_some(term)),
            Self::Not(inner) => inner.terms_with_polarity(!wanted),
            Self::And(parts) | Self::Or(parts) => {
                parts.iter().flat_map(|part| part.terms_with_polarity(wanted)).collect()
            }
        }
    }
}

fn has_slash(term: &Term) -> bool {
    match &term.test {
        Test::Ids(ids) => ids.keys().any(|id| id.contains('/')),
        Test::Id(_) => term.text.contains('/'),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use brine_wire::value::json;

    use super::*;
    use crate::tests::compound;

    #[test]
    fn only_its_type_or_a_slash_in_a_term_that_matches_asks_for_a_per_host_resource() {
        let (rtype, minion) = ("package".parse().unwrap(), "web1".parse().unwrap());
        let grains = json!({"path": "/bin"});
        let entity = Entity::new("web1/bash", &rtype, &minion, grains.as_object());
        let asking = [
            "T@package",
            "T@package:web1/bash",
            "web1/bash",
            "*/b*",
            "E@.*/",
            "web* and T@package",
        ];
        let others = [
            "*",
            "M@web1",
            "G@path:/bin",
            "not T@vm",
            "not db1/*",
            "web* or db1/bash",
            "web* or T@vm",
        ];
        for (texts, expected) in [(&asking[..], true), (&others[..], false)] {
            for (text, target) in texts.iter().map(|text| (text, compound(text))) {
                assert_eq!(target.matches_for_job(&entity, true), Ok(Some(expected)), "{text}");
                assert_eq!(target.matches_for_job(&entity, false), Ok(Some(true)), "{text}");
                assert_ne!(target.asks_for_type(&rtype), Some(!expected), "{text}");
            }
        }
    }
}
