//! Manages the host's packages, services, accounts, crontabs and git working copies, for both
//! functions and states.

pub(crate) mod accounts;
pub(crate) mod crontab;
pub(crate) mod download;
pub(crate) mod git;
pub(crate) mod packages;
pub(crate) mod services;

use anyhow::{Result, ensure};

/// Declares a string newtype that is validated on deserialization, so that it is safe to pass to a
/// program or write to a file.
macro_rules! checked_text {
    ($(#[$doc:meta])* $name:ident, $check:expr) => {
        $(#[$doc])*
        #[derive(Clone, PartialEq, Eq, serde::Deserialize)]
        #[serde(try_from = "String")]
        pub(crate) struct $name(String);

        impl TryFrom<String> for $name {
            type Error = anyhow::Error;

            fn try_from(text: String) -> anyhow::Result<Self> {
                let check: fn(&str) -> anyhow::Result<()> = $check;
                check(&text).map(|()| Self(text))
            }
        }

        impl std::ops::Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}
pub(crate) use checked_text;

/// Checks that `text` has only letters, digits and `punctuation`, and cannot be mistaken for an
/// option.
fn check_characters(text: &str, what: &str, punctuation: &str) -> Result<()> {
    ensure!(
        !text.is_empty()
            && !text.starts_with('-')
            && text.chars().all(|it| it.is_alphanumeric() || punctuation.contains(it)),
        "{text:?} is not {what}: that has only letters, digits and `{punctuation}`, and no `-` in front"
    );
    Ok(())
}
