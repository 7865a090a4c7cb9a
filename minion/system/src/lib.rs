//! Operations on the local host: commands, files, packages, services, accounts, crontabs and git
//! working copies. Execution functions and states both use them, through an [`Exec`].

pub mod accounts;
pub mod aliases;
pub mod alternatives;
pub mod apache;
pub mod archive;
pub mod argument_types;
pub mod command;
pub mod crontab;
pub mod download;
mod exec;
pub mod filesystem;
pub mod git;
pub mod hosts;
pub mod http;
pub mod ini;
pub mod iptables;
pub mod kmod;
pub mod line_file;
pub mod locale;
pub mod mounts;
pub mod packages;
pub mod pip;
pub mod script;
pub mod services;
pub mod ssh;
pub mod sysctl;
pub mod timezone;

use anyhow::{Result, ensure};

pub use exec::{Cancellation, Exec};

/// Declares a string newtype that is validated on deserialization, so that it is safe to pass to a
/// program or write to a file.
#[macro_export]
macro_rules! checked_text {
    ($(#[$doc:meta])* $name:ident, $check:expr) => {
        $(#[$doc])*
        #[derive(Clone, PartialEq, Eq, serde::Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(String);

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
