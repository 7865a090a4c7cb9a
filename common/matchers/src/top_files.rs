//! Targets in top files, which reach a resource only through `T@`.

use super::{Entity, MatchError, Target, Term, Test};

impl Target {
    /// Whether the target selects the resource because of a `T@` that is not negated. `None` if
    /// that depends on unknown grains.
    pub fn matches_in_top(&self, resource: &Entity<'_>) -> Result<Option<bool>, MatchError> {
        let any = |parts: &[Self]| -> Result<Option<bool>, MatchError> {
            let mut answer = Some(false);
            for part in parts {
                match part.matches_in_top(resource)? {
                    Some(true) => return Ok(Some(true)),
                    Some(false) => {}
                    None => answer = None,
                }
            }
            Ok(answer)
        };
        match self {
            Self::Term(Term { test: Test::Type(..), .. }) => self.matches(resource),
            Self::Term(_) | Self::Not(_) => Ok(Some(false)),
            Self::Or(parts) => any(parts),
            Self::And(parts) => match any(parts)? {
                Some(true) => self.matches(resource),
                Some(false) => Ok(Some(false)),
                None => Ok(self.matches(resource)?.filter(|matches| !matches)),
            },
        }
    }

    /// Whether any term is a `T@`.
    pub fn has_type_term(&self) -> bool {
        self.terms().iter().any(|term| matches!(term.test, Test::Type(..)))
    }
}

#[cfg(test)]
mod tests {
    use brine_wire::value::json;

    use super::*;
    use crate::tests::compound;

    #[test]
    fn only_the_type_term_that_matches_reaches_a_resource() {
        let (rtype, minion) = ("vm".parse().unwrap(), "edge".parse().unwrap());
        let grains = json!({"os": "x"});
        let entity = Entity::new("a", &rtype, &minion, grains.as_object());
        for text in ["T@vm", "T@vm:a", "G@os:x and T@vm", "web* or T@vm", "T@vm and not b"] {
            assert_eq!(compound(text).matches_in_top(&entity), Ok(Some(true)), "{text}");
        }
        let others = ["*", "a", "M@edge", "not T@disk", "T@disk or *", "( T@vm and b ) or G@os:x"];
        for text in others {
            assert_eq!(compound(text).matches_in_top(&entity), Ok(Some(false)), "{text}");
        }
        let unknown = Entity { grains: None, ..entity };
        assert_eq!(compound("T@vm and G@os:x").matches_in_top(&unknown), Ok(None));
        assert_eq!(compound("T@disk and G@os:x").matches_in_top(&unknown), Ok(Some(false)));
    }
}
