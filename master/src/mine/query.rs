//! Answers `mine.get`, a page at a time, with what the asking minion may read.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use brine_common::target::{Entity, Target, TargetSpec};
use brine_wire::mine::{MinePage, MineQuery, MineTarget, PAGE_BYTES};
use brine_wire::{MinionId, ResourceType, codec};
use serde_json::{Map, Value};

use super::store::Store;
use crate::inquiry::Inquiry;
use crate::service::Master;
use crate::targeting;

/// It reads the disk.
pub(super) fn page(
    reader: &MinionId,
    MineQuery { target, names, from }: &MineQuery,
    store: &Store,
    master: &Master,
) -> Result<MinePage> {
    let target = Inquiry::new(&spec(target)?, master)?.and("T@minion")?.target;
    let selected =
        targeting::resolve(master.registry.snapshot(), &master.keys.accepted(), &target)?;
    let minions = selected.iter().map(|member| &member.scope.minion);
    let (epochs, mut reader) = (master.keys.epochs(), Reader::new(reader, master)?);
    let (mut page, mut bytes) = (MinePage::default(), 0);
    for minion in minions.filter(|&minion| Some(minion) >= from.as_ref()) {
        if bytes >= PAGE_BYTES {
            page.next = Some(minion.clone());
            break;
        }
        let row = store.get(minion)?.filter(|row| epochs.of(minion) == Some(row.epoch));
        let entries: BTreeMap<_, _> = (row.into_iter().flat_map(|row| row.mine.entries))
            .filter(|(name, _)| names.contains(name))
            .filter(|(_, entry)| entry.readers.as_ref().is_none_or(|those| reader.is_among(those)))
            .map(|(name, entry)| (name, entry.json))
            .collect();
        if !entries.is_empty() {
            bytes += codec::encode(&(minion, &entries)).len();
            page.minions.push((minion.clone(), entries));
        }
    }
    Ok(page)
}

fn spec(MineTarget { tgt, tgt_type }: &MineTarget) -> Result<TargetSpec> {
    Ok(TargetSpec::new(tgt_type.parse()?, tgt))
}

/// The asking minion, as `allow_tgt` judges it.
struct Reader<'a> {
    id: &'a MinionId,
    /// `None` if it has sent none.
    grains: Option<Map<String, Value>>,
    master: &'a Master,
    /// A fleet's entries mostly share a few targets.
    verdicts: HashMap<MineTarget, bool>,
}

impl<'a> Reader<'a> {
    fn new(id: &'a MinionId, master: &'a Master) -> Result<Self> {
        let mut found = master.registry.snapshot().find(&ResourceType::minion(), id.as_str())?;
        let grains = found.pop().map(|(_, grains)| grains);
        Ok(Self { id, grains, master, verdicts: HashMap::new() })
    }

    /// A target that cannot be judged admits nobody, and spoils no other minion's entry.
    fn is_among(&mut self, readers: &MineTarget) -> bool {
        if let Some(&verdict) = self.verdicts.get(readers) {
            return verdict;
        }
        let verdict = self.judge(readers).unwrap_or_else(|error| {
            tracing::warn!("an entry of the mine is withheld, for its allow_tgt: {error:#}");
            false
        });
        self.verdicts.insert(readers.clone(), verdict);
        verdict
    }

    fn judge(&self, readers: &MineTarget) -> Result<bool> {
        let (minion, rtype) = (self.id, &ResourceType::minion());
        let entity = Entity { id: minion.as_str(), rtype, minion, grains: self.grains.as_ref() };
        Ok(Target::parse(&spec(readers)?, &self.master.nodegroups)?.matches(&entity)? == Some(true))
    }
}
