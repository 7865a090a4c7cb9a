//! The host's packages, services, accounts, crontabs and working copies, as both functions and
//! states see them.

pub(crate) mod accounts;
pub(crate) mod crontab;
pub(crate) mod download;
pub(crate) mod git;
pub(crate) mod packages;
pub(crate) mod services;

use anyhow::{Result, ensure};

/// Declares text that is checked as it is read, so that a program or a file can be given it.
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

/// Checks that `text` is made of letters, digits and `marks`, and cannot be taken for an option.
fn spelled(text: &str, what: &str, marks: &str) -> Result<()> {
    ensure!(
        !text.is_empty()
            && !text.starts_with('-')
            && text.chars().all(|it| it.is_alphanumeric() || marks.contains(it)),
        "{text:?} is not {what}: that has only letters, digits and `{marks}`, and no `-` in front"
    );
    Ok(())
}
