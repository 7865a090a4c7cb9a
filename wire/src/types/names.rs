//! User-chosen names. They are validated once, on input, and are never used as paths.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::limits;

/// Why a string is not a valid id or type name.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum NameError {
    #[error("it is empty")]
    Empty,
    #[error("it has {0} bytes, and the limit is {max}", max = limits::NAME_BYTES)]
    TooLong(usize),
    #[error("it contains the control character {0:?}")]
    Control(char),
    #[error("the name of a type cannot contain {0:?}")]
    Separator(char),
}

/// Checks that an id has 1 to 255 bytes and no control characters.
pub fn check_id(text: &str) -> Result<(), NameError> {
    if text.is_empty() {
        return Err(NameError::Empty);
    }
    if text.len() > limits::NAME_BYTES {
        return Err(NameError::TooLong(text.len()));
    }
    match text.chars().find(|c| c.is_control()) {
        Some(control) => Err(NameError::Control(control)),
        None => Ok(()),
    }
}

/// A type name appears in `T@type:id`, so it cannot contain a colon or whitespace.
fn check_type(text: &str) -> Result<(), NameError> {
    check_id(text)?;
    match text.chars().find(|&c| c == ':' || c.is_whitespace()) {
        Some(separator) => Err(NameError::Separator(separator)),
        None => Ok(()),
    }
}

macro_rules! name {
    ($(#[$doc:meta])* $name:ident, $check:ident) => {
        $(#[$doc])*
        #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
        #[serde(transparent)]
        pub struct $name(Arc<str>);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = NameError;

            fn from_str(text: &str) -> Result<Self, NameError> {
                $check(text).map(|()| Self(text.into()))
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                let text = String::deserialize(from)?;
                text.parse().map_err(|why| {
                    serde::de::Error::custom(format_args!("{text:?} is not a valid name: {why}"))
                })
            }
        }

        impl std::borrow::Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&*self.0, f)
            }
        }
    };
}

name!(
    /// The id under which a minion's key is accepted.
    MinionId,
    check_id
);
name!(
    /// A master's `id` setting, which names it among the members of its cluster.
    MemberId,
    check_id
);
name!(
    /// A `cluster_id` setting.
    ClusterId,
    check_id
);
name!(
    /// The name of a plan.
    PlanName,
    check_id
);
name!(
    /// The type of a resource, such as `vm`.
    ResourceType,
    check_type
);

impl ResourceType {
    const MINION: &str = "minion";

    /// The reserved type of a minion itself. Its own grains are a scope of this type with one
    /// record, so they are registered, replicated and indexed like any inventory.
    pub fn minion() -> Self {
        Self(Self::MINION.into())
    }

    pub fn is_minion(&self) -> bool {
        self.as_str() == Self::MINION
    }

    /// The grain that always equals a record's id, whatever the record itself says.
    pub fn id_grain(&self) -> &'static str {
        if self.is_minion() { "id" } else { "resource_id" }
    }
}

/// One minion's resources of one type: the unit that is registered and replaced as a whole.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Scope {
    pub minion: MinionId,
    pub rtype: ResourceType,
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "type {} of minion {}", self.rtype, self.minion)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_any_text_of_up_to_255_bytes_without_control_characters() {
        assert_eq!(check_id("../Zürich 1:a"), Ok(()));
        assert_eq!(check_id(&"x".repeat(255)), Ok(()));
        assert_eq!(check_id(&"é".repeat(128)), Err(NameError::TooLong(256)));
        assert_eq!(check_id(""), Err(NameError::Empty));
        assert_eq!(check_id("a\u{9b}b"), Err(NameError::Control('\u{9b}')));
    }

    #[test]
    fn a_name_from_the_wire_is_checked() {
        let bytes = rmp_serde::to_vec("vm:x").unwrap();
        assert!(rmp_serde::from_slice::<MinionId>(&bytes).is_ok());
        assert!(rmp_serde::from_slice::<ResourceType>(&bytes).is_err());
    }
}
