//! Selects keys by pattern, and groups them into Salt's lists, for `brine-key` and the wheel.

use anyhow::{Result, bail};
use brine_matchers::Pattern;
use brine_runtime::cli::UsageError;
use brine_runtime::key_file;
use brine_wire::PublicKey;
use brine_wire::value::{Map, Value, json};

use super::{KeyState, ListedKey};

/// Salt's key lists: the state, its name in structured output, and its heading in text output.
pub(crate) const LISTS: [(KeyState, &str, &str); 4] = [
    (KeyState::Accepted, "minions", "Accepted Keys"),
    (KeyState::Denied, "minions_denied", "Denied Keys"),
    (KeyState::Pending, "minions_pre", "Unaccepted Keys"),
    (KeyState::Rejected, "minions_rejected", "Rejected Keys"),
];

/// The name under which the master's own key is shown.
pub(crate) const MASTER_KEY_NAME: &str = "master.pub";

/// Rejects a pattern that is also the id of a key. An unauthenticated client chooses its own id: if
/// `web*` meant that key, the client could be accepted instead of the intended minions, and if it
/// meant the glob, deleting the client would delete them too.
pub(crate) fn check_unambiguous(pattern: &str, keys: &[ListedKey]) -> Result<()> {
    if pattern.contains(['*', '?', '[', ',']) && keys.iter().any(|key| key.id.as_str() == pattern) {
        bail!(UsageError(format!(
            "{pattern:?} is both a pattern and the id of a key; for that key alone write {}, and \
             for the pattern put a comma after it",
            key_file::quote_id(pattern)
        )));
    }
    Ok(())
}

/// Matches ids against a comma-separated list of globs.
pub(crate) fn matcher(pattern: &str) -> impl Fn(&str) -> bool + use<> {
    let mut in_brackets = false;
    let words = pattern.split(|c| {
        in_brackets = c == '[' || (in_brackets && c != ']');
        c == ',' && !in_brackets
    });
    let globs: Vec<_> = words.map(Pattern::glob).collect();
    move |id| globs.iter().any(|glob| glob.matches(id).unwrap_or(false))
}

/// Groups key ids by list, keeping the lists for which `wanted(state, is_non_empty)` is true.
pub(crate) fn ids(keys: &[ListedKey], wanted: impl Fn(KeyState, bool) -> bool) -> Value {
    let lists = LISTS.into_iter().filter_map(|(state, name, _)| {
        let ids: Vec<_> = keys.iter().filter(|key| key.state == state).map(|key| &key.id).collect();
        wanted(state, !ids.is_empty()).then(|| (name.to_owned(), json!(ids)))
    });
    Value::Object(lists.collect())
}

/// Groups a detail of each key by list and id, leaving out the empty lists.
pub(crate) fn details(keys: &[ListedKey], detail: fn(&PublicKey) -> String) -> Map {
    let lists = LISTS.into_iter().filter_map(|(state, name, _)| {
        let found = keys.iter().filter(|key| key.state == state);
        let found: Map = found.map(|key| (key.id.to_string(), detail(&key.key).into())).collect();
        (!found.is_empty()).then(|| (name.to_owned(), found.into()))
    });
    lists.collect()
}
