//! Salt's `wheel.key.*` reactions, which do what `brine-key` does.

use anyhow::{Result, bail};
use brine_matchers::Pattern;
use brine_runtime::arguments::bind;
use brine_runtime::config::OneOrMany;
use brine_wire::Call;
use serde::Deserialize;

use crate::minions::keys::{Action, IncludedStates, ListedKey};

#[derive(Debug, Clone)]
pub(crate) struct KeyReaction {
    pub(crate) action: Action,
    selection: Selection,
    /// Match ids literally, not as globs. An unauthenticated client chooses the id in a `salt/auth`
    /// event, and may choose `*`.
    is_exact: bool,
}

#[derive(Debug, Clone, Deserialize)]
struct Selection {
    #[serde(rename = "match")]
    ids: OneOrMany<String>,
    #[serde(default)]
    include_accepted: bool,
    #[serde(default)]
    include_rejected: bool,
    #[serde(default)]
    include_denied: bool,
}

impl KeyReaction {
    pub(super) fn new(call: &Call, is_exact: bool) -> Result<Self> {
        let action = match call.function.as_str() {
            "key.accept" => Action::Accept,
            "key.reject" => Action::Reject,
            "key.delete" => Action::Delete,
            other => bail!(
                "`wheel.{other}` is not supported; Brine has key.accept, key.reject and key.delete"
            ),
        };
        Ok(Self { action, selection: bind(call)?, is_exact })
    }

    pub(crate) fn selects(&self, ListedKey { id, state, .. }: &ListedKey) -> bool {
        let included = IncludedStates {
            accepted: self.selection.include_accepted,
            rejected: self.selection.include_rejected,
            denied: self.selection.include_denied,
        };
        let matches_id = |word: &String| match self.is_exact {
            true => word == id.as_str(),
            false => Pattern::glob(word).matches(id.as_str()).unwrap_or(false),
        };
        self.action.selects(*state, included) && self.selection.ids.0.iter().any(matches_id)
    }
}
