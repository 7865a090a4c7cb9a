//! The wheel's `key.*` functions.

use anyhow::{Context, Result, ensure};
use brine_access::{Denied, Need};
use brine_runtime::key_file;
use brine_wire::value::{Map, Value, json};
use brine_wire::{KeyPair, MinionId, PublicKey};

use super::Wheel;
use crate::api::Master;
use crate::automation::wheel::Selection;
use crate::minions::keys::lists::{MASTER_KEY_NAME, details, ids};
use crate::minions::keys::{Action, IncludedStates, KeyState, ListedKey};

impl Wheel<'_> {
    pub(super) async fn list_all(&self) -> Result<Value> {
        let mut lists = ids(&self.keys().await?, |_, _| true);
        lists["local"] = json!([MASTER_KEY_NAME]);
        Ok(lists)
    }

    pub(super) async fn list(&self, wanted: KeyState) -> Result<Value> {
        Ok(ids(&self.keys().await?, |state, _| state == wanted))
    }

    pub(super) async fn matching_ids(&self, selection: &Selection) -> Result<Value> {
        Ok(ids(&self.matching(selection).await?, |_, is_non_empty| is_non_empty))
    }

    pub(super) async fn print(&self, selection: &Selection) -> Result<Value> {
        Ok(details(&self.matching(selection).await?, PublicKey::to_string).into())
    }

    pub(super) async fn finger(&self, selection: &Selection) -> Result<Value> {
        let mut lists = details(&self.matching(selection).await?, PublicKey::fingerprint);
        if let Some(key) = self.master.cluster.public_key()
            && selection.matcher()(MASTER_KEY_NAME)
        {
            lists.insert("local", json!({MASTER_KEY_NAME: key.fingerprint()}));
        }
        Ok(lists.into())
    }

    pub(super) fn master_key(&self, detail: fn(&PublicKey) -> String) -> Result<Value> {
        let key = self.master.cluster.public_key();
        let key = key.context("this master has no key until it has joined a cluster")?;
        Ok(json!({"local": {MASTER_KEY_NAME: detail(&key)}}))
    }

    /// As in Salt, the return lists the selected keys as they are afterwards.
    pub(super) async fn change(
        &self,
        action: Action,
        selection: &Selection,
        included: IncludedStates,
    ) -> Result<Value> {
        let mut chosen = selection.choose(self.keys().await?)?;
        chosen.retain(|key| action.selects(key.state, included));
        // An id can have only one accepted key. If two match, keep the first.
        chosen.dedup_by(|later, first| action == Action::Accept && later.id == first.id);
        if matches!(selection, Selection::Patterns(_))
            && !self.rights.may_wheel(&self.call.function)
        {
            chosen.iter().try_for_each(|key| self.check_limits(key))?;
        }
        self.apply(action, chosen).await?;
        self.matching_ids(selection).await
    }

    /// As in Salt, the return is empty if the id has a key and `force` is not set.
    pub(super) async fn generate_accepted(&self, id: MinionId, force: bool) -> Result<Value> {
        let keys = self.keys().await?;
        let is_taken = keys.iter().any(|key| key.id == id && key.state != KeyState::Denied);
        if is_taken && !force {
            return Ok(Map::new().into());
        }
        let (key, files) = generate();
        let state = if is_taken { KeyState::Denied } else { KeyState::Pending };
        let accepted = self.apply(Action::Accept, vec![ListedKey { id, state, key }]).await?;
        ensure!(!accepted.is_empty(), "the id's key was changed meanwhile");
        Ok(files)
    }

    /// Applies a rule's limit on `match` to a key that the pattern selected. Otherwise a limit of
    /// `web.*` would admit `web1,db1`.
    fn check_limits(&self, key: &ListedKey) -> Result<(), Denied> {
        let mut call = self.call.clone();
        let by_name = call.kwargs.iter_mut().find(|(name, _)| name == "match").map(|it| &mut it.1);
        if let Some(argument) = by_name.or(call.args.first_mut()) {
            *argument = Value::from(key.id.as_str()).into();
        }
        self.rights.wheel(&call, Need::Granted)
    }

    async fn keys(&self) -> Result<Vec<ListedKey>> {
        let Master { keys, cluster, raft, .. } = self.master;
        keys.import_preseeded(raft, self.sink).await?;
        keys.list(cluster, self.sink).await
    }

    async fn matching(&self, selection: &Selection) -> Result<Vec<ListedKey>> {
        let mut keys = self.keys().await?;
        let matches = selection.matcher();
        keys.retain(|key| matches(key.id.as_str()));
        Ok(keys)
    }

    async fn apply(&self, action: Action, chosen: Vec<ListedKey>) -> Result<Vec<ListedKey>> {
        let Master { keys, cluster, raft, .. } = self.master;
        keys.apply_action(self.principal, action, chosen, cluster, raft, self.sink).await
    }
}

/// A new key, with the contents of a minion's `minion.pem` and `minion.pub`.
pub(super) fn generate() -> (PublicKey, Value) {
    let pair = KeyPair::generate();
    let (secret, public) = key_file::pair_as_text(&pair);
    (pair.public(), json!({"priv": secret, "pub": public}))
}
