//! The Raft state machine (keys, plans and reaction claims) and the commands that change it.

use std::collections::BTreeMap;

use brine_wire::MinionId;
use brine_wire::minion::reactions::ReactionKey;
use brine_wire::peer::cluster::Incarnation;
use brine_wire::peer::messages::KeyRecord;
use openraft::type_config::alias::LogIdOf;
use serde::{Deserialize, Serialize};

use super::Types;
use super::claims::{ClaimCommand, Claims};
use super::plans::{PlanChange, PlanCommand, Plans};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct StateMachine {
    /// The latest key record of each minion id. Empty on a standalone master.
    pub(crate) keys: BTreeMap<MinionId, KeyRecord>,
    pub(crate) plans: Plans,
    #[serde(default)]
    pub(crate) claims: Claims,
    /// The incarnation of the log that this state comes from. `applied` is the last entry applied
    /// from that log.
    #[serde(skip)]
    pub(super) incarnation: Option<Incarnation>,
    #[serde(skip)]
    pub(super) applied: Option<LogIdOf<Types>>,
}

/// The payload of a Raft log entry.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum RaftCommand {
    /// Key changes that apply only if no other master changed the key first.
    #[serde(rename = "Decide")]
    CompareAndSwapKeys(Vec<KeyCas>),
    /// Key records that are already in effect: revocations, and the keys that the bootstrapping
    /// master had before it formed the cluster.
    #[serde(rename = "Record")]
    MergeKeys(Vec<(MinionId, KeyRecord)>),
    Plan(PlanCommand),
    Claim(ClaimCommand),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct KeyCas {
    pub(crate) id: MinionId,
    /// The record that the proposer saw. The change fails if the current record is higher.
    #[serde(rename = "over")]
    pub(crate) expected: Option<KeyRecord>,
    pub(crate) record: KeyRecord,
}

/// The result of applying a command.
#[derive(Debug, Default)]
pub(super) struct ApplyResult {
    /// For each compare-and-swap, the record in effect afterwards.
    pub(super) key_records: Vec<KeyRecord>,
    pub(super) changed_keys: Vec<(MinionId, KeyRecord)>,
    pub(super) changed_plan: Option<PlanChange>,
    pub(super) changed_claims: Vec<ReactionKey>,
}

impl StateMachine {
    /// Applying a command twice in a row is harmless, so one with an unknown outcome can be
    /// retried.
    pub(super) fn apply(&mut self, command: RaftCommand) -> ApplyResult {
        let mut result = ApplyResult::default();
        match command {
            RaftCommand::CompareAndSwapKeys(updates) => {
                for KeyCas { id, expected, record } in updates {
                    match self.keys.get(&id) {
                        Some(&first) if Some(first) > expected => result.key_records.push(first),
                        _ => {
                            result.key_records.push(record);
                            result.changed_keys.push((id.clone(), record));
                            self.keys.insert(id, record);
                        }
                    }
                }
            }
            RaftCommand::MergeKeys(mut records) => {
                records.retain(|(id, record)| self.keys.get(id) < Some(record));
                self.keys.extend(records.iter().cloned());
                result.changed_keys = records;
            }
            RaftCommand::Plan(command) => result.changed_plan = self.plans.apply(command),
            RaftCommand::Claim(command) => result.changed_claims = self.claims.apply(command),
        }
        result
    }
}

impl std::fmt::Display for RaftCommand {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::CompareAndSwapKeys(updates) => write!(f, "{} key changes", updates.len()),
            Self::MergeKeys(records) => write!(f, "{} records", records.len()),
            Self::Plan(_) => f.write_str("a plan"),
            Self::Claim(_) => f.write_str("a claim to reactions"),
        }
    }
}

#[cfg(test)]
mod tests {
    use brine_wire::peer::messages::Decision;
    use brine_wire::{Epoch, PublicKey};

    use super::*;

    #[test]
    fn the_first_committed_key_for_an_id_wins_even_if_it_is_lower() {
        let record = |n: u8| KeyRecord {
            requested_at: 0,
            epoch: Epoch(n.into()),
            decision: Decision::Accepted,
            key: PublicKey([n; 32]),
        };
        let mut state = StateMachine::default();
        let mut decide = |expected, record| {
            state.apply(RaftCommand::CompareAndSwapKeys(vec![KeyCas {
                id: "web".parse().unwrap(),
                expected,
                record,
            }]))
        };
        assert_eq!(decide(None, record(1)).key_records, [record(1)]);
        assert_eq!(decide(None, record(2)).key_records, [record(1)]);
        assert_eq!(decide(Some(record(1)), record(2)).key_records, [record(2)]);
    }
}
