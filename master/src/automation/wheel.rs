//! Parses calls of Salt's wheel functions, which come from reactions and from the API.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use brine_runtime::arguments::bind;
use brine_runtime::clock::Timestamp;
use brine_runtime::config::OneOrMany;
use brine_runtime::function::not_available;
use brine_wire::minion::jobs::Jid;
use brine_wire::{Call, MinionId};
use serde::Deserialize;

use crate::minions::keys::lists::{LISTS, check_unambiguous, matcher};
use crate::minions::keys::{Action, IncludedStates, KeyState, ListedKey};

type Parser = fn(&WheelCall) -> Result<Operation>;

const FUNCTIONS: &[(&str, Parser)] = &[
    ("config.values", |it| it.without_arguments(Operation::Settings)),
    ("key.accept", |it| it.change(Action::Accept, Selection::of_words)),
    ("key.accept_dict", |it| it.change(Action::Accept, Selection::of_lists)),
    ("key.delete", |it| it.change(Action::Delete, Selection::of_words)),
    ("key.delete_dict", |it| it.change(Action::Delete, Selection::of_lists)),
    ("key.finger", WheelCall::finger),
    ("key.finger_master", WheelCall::finger_master),
    ("key.gen", |it| Ok(bind::<Generate>(&it.call).map(|_| Operation::Generate)?)),
    ("key.gen_accept", WheelCall::generate_accepted),
    ("key.glob_match", |it| it.selection().map(Operation::Match)),
    ("key.list", WheelCall::list),
    ("key.list_all", |it| it.without_arguments(Operation::ListAll)),
    ("key.master_key_str", |it| it.without_arguments(Operation::PrintMaster)),
    ("key.name_match", |it| it.selection().map(Operation::Match)),
    ("key.print", |it| it.selection().map(Operation::Print)),
    ("key.reject", |it| it.change(Action::Reject, Selection::of_words)),
    ("key.reject_dict", |it| it.change(Action::Reject, Selection::of_lists)),
    ("minions.connected", |it| it.without_arguments(Operation::Connected)),
];

pub(crate) fn function_names() -> Vec<&'static str> {
    FUNCTIONS.iter().map(|(name, _)| *name).collect()
}

#[derive(Debug, Clone)]
pub(crate) struct WheelCall {
    /// The function's name has no `wheel.`.
    pub(crate) call: Call,
    pub(crate) jid: Jid,
    /// Match ids literally, not as globs. An unauthenticated client chooses the id in a `salt/auth`
    /// event, and may choose `*`.
    pub(crate) is_exact: bool,
}

pub(crate) enum Operation {
    Settings,
    Connected,
    ListAll,
    List(KeyState),
    Match(Selection),
    Print(Selection),
    PrintMaster,
    Finger(Selection),
    FingerMaster,
    Change(Action, Selection, IncludedStates),
    Generate,
    GenerateAccepted { id: MinionId, force: bool },
}

/// The keys that the argument `match` names.
pub(crate) enum Selection {
    Patterns(Vec<String>),
    Ids(Vec<String>),
    /// Ids, each in one of Salt's lists.
    Lists(Vec<(KeyState, String)>),
}

#[derive(Deserialize)]
struct Match<Keys> {
    #[serde(rename = "match")]
    keys: Keys,
}

#[derive(Deserialize)]
struct Change<Keys> {
    #[serde(rename = "match")]
    keys: Keys,
    /// By position, this is Salt's `include_accepted` for a rejection.
    #[serde(default)]
    include_rejected: bool,
    #[serde(default)]
    include_denied: bool,
    #[serde(default)]
    include_accepted: bool,
}

#[derive(Deserialize)]
struct Finger {
    #[serde(rename = "match")]
    keys: OneOrMany<String>,
    hash_type: Option<String>,
}

#[derive(Deserialize)]
struct FingerMaster {
    hash_type: Option<String>,
}

/// Brine's keys have one size, so `keysize` is only accepted.
#[derive(Deserialize)]
struct Generate {
    id_: Option<String>,
    #[serde(rename = "keysize")]
    _keysize: Option<u32>,
    #[serde(default)]
    force: bool,
}

#[derive(Deserialize)]
struct NoArguments {}

impl WheelCall {
    pub(crate) fn new(call: Call) -> Self {
        Self { call, jid: Jid(Timestamp::now().0), is_exact: false }
    }

    pub(crate) fn parse(&self) -> Result<Operation> {
        match FUNCTIONS.iter().find(|(name, _)| *name == self.call.function) {
            Some((_, parse)) => parse(self),
            None => Err(not_available(&self.call.function, FUNCTIONS.iter().map(|it| it.0))),
        }
    }

    fn without_arguments(&self, operation: Operation) -> Result<Operation> {
        bind::<NoArguments>(&self.call)?;
        Ok(operation)
    }

    fn selection(&self) -> Result<Selection> {
        let Match { keys } = bind(&self.call)?;
        Selection::of_words(keys, self.is_exact)
    }

    fn change<Keys: serde::de::DeserializeOwned>(
        &self,
        action: Action,
        select: fn(Keys, bool) -> Result<Selection>,
    ) -> Result<Operation> {
        let change: Change<Keys> = bind(&self.call)?;
        let is_positional = self.call.args.len() > 1;
        let included = IncludedStates {
            accepted: change.include_accepted || (is_positional && change.include_rejected),
            rejected: change.include_rejected,
            denied: change.include_denied,
        };
        Ok(Operation::Change(action, select(change.keys, self.is_exact)?, included))
    }

    fn list(&self) -> Result<Operation> {
        let Match::<String> { keys: list } = bind(&self.call)?;
        let starts = |prefix: &str| list.starts_with(prefix);
        Ok(match () {
            () if starts("all") => Operation::ListAll,
            () if starts("acc") => Operation::List(KeyState::Accepted),
            () if starts("den") => Operation::List(KeyState::Denied),
            () if starts("pre") || starts("un") => Operation::List(KeyState::Pending),
            () if starts("rej") => Operation::List(KeyState::Rejected),
            () => bail!(
                "there is no list {list:?}; choose accepted, unaccepted, rejected, denied or all"
            ),
        })
    }

    fn finger(&self) -> Result<Operation> {
        let Finger { keys, hash_type } = bind(&self.call)?;
        check_hash_type(hash_type)?;
        Selection::of_words(keys, self.is_exact).map(Operation::Finger)
    }

    fn finger_master(&self) -> Result<Operation> {
        let FingerMaster { hash_type } = bind(&self.call)?;
        check_hash_type(hash_type).map(|()| Operation::FingerMaster)
    }

    fn generate_accepted(&self) -> Result<Operation> {
        let Generate { id_: Some(id), force, .. } = bind(&self.call)? else {
            bail!("key.gen_accept: the argument `id_` is missing");
        };
        Ok(Operation::GenerateAccepted { id: id.parse()?, force })
    }
}

impl Selection {
    /// Returns a test of ids. A key that [`Self::Lists`] names passes in any list.
    pub(crate) fn matcher(&self) -> Box<dyn Fn(&str) -> bool + Send + Sync + '_> {
        match self {
            Self::Patterns(patterns) => {
                let matchers = Vec::from_iter(patterns.iter().map(|pattern| matcher(pattern)));
                Box::new(move |id| matchers.iter().any(|matches| matches(id)))
            }
            Self::Ids(ids) => Box::new(move |id| ids.iter().any(|it| it == id)),
            Self::Lists(listed) => Box::new(move |id| listed.iter().any(|(_, it)| it == id)),
        }
    }

    /// The keys to change. Fails if a pattern is also the id of a key.
    pub(crate) fn choose(&self, mut keys: Vec<ListedKey>) -> Result<Vec<ListedKey>> {
        match self {
            Self::Patterns(patterns) => {
                patterns.iter().try_for_each(|pattern| check_unambiguous(pattern, &keys))?;
            }
            Self::Ids(_) => {}
            Self::Lists(listed) => keys.retain(|key| {
                listed.iter().any(|(state, id)| *state == key.state && id == key.id.as_str())
            }),
        }
        let matches = self.matcher();
        keys.retain(|key| matches(key.id.as_str()));
        Ok(keys)
    }

    fn of_words(OneOrMany(words): OneOrMany<String>, is_exact: bool) -> Result<Self> {
        Ok(if is_exact { Self::Ids(words) } else { Self::Patterns(words) })
    }

    fn of_lists(lists: BTreeMap<String, OneOrMany<String>>, _is_exact: bool) -> Result<Self> {
        let mut listed = Vec::new();
        for (name, OneOrMany(ids)) in lists {
            let Some((state, ..)) = LISTS.into_iter().find(|list| list.1 == name) else {
                let names = LISTS.map(|list| list.1).join(", ");
                bail!("there is no list {name:?}; the lists are {names}");
            };
            listed.extend(ids.into_iter().map(|id| (state, id)));
        }
        Ok(Self::Lists(listed))
    }
}

fn check_hash_type(hash_type: Option<String>) -> Result<()> {
    ensure!(hash_type.is_none_or(|it| it == "blake3"), "Brine's only hash_type is blake3");
    Ok(())
}
