//! How long a sign-in session lasts.

use std::collections::BTreeMap;
use std::time::Duration;

use brine_runtime::config::{Seconds, Shown};
use brine_runtime::settings;
use serde::Deserialize;

settings! {
    pub(crate) struct TokenSettings {
        /// How many seconds a sign-in to the API lasts.
        token_expire: Seconds = Seconds::new(12 * 60 * 60),
        /// Who may pass a token_expire of their own when they sign in: true for everyone, or a list
        /// of users for each source of external_auth.
        token_expire_user_override: Override = Override::Everyone(false),
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(untagged, expecting = "expected true, false, or a list of users for each eauth")]
pub(crate) enum Override {
    Everyone(bool),
    Users(BTreeMap<String, Vec<String>>),
}

impl Shown for Override {
    fn shown(&self) -> String {
        matches!(self, Self::Everyone(true)).to_string()
    }
}

impl TokenSettings {
    /// As in Salt, the `wanted` seconds of a user who may not choose are ignored.
    pub(crate) fn lifetime(&self, eauth: &str, user: &str, wanted: Option<u64>) -> Duration {
        let may_choose = match &self.token_expire_user_override {
            Override::Everyone(may) => *may,
            Override::Users(users) => {
                users.get(eauth).is_some_and(|it| it.iter().any(|it| it == user))
            }
        };
        let wanted = wanted.filter(|&seconds| may_choose && seconds > 0).map(Duration::from_secs);
        wanted.unwrap_or(self.token_expire.0)
    }
}
