//! Answers `mine.get`, a page at a time, with what the asking minion may read.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::Result;
use brine_common::service::blocking;
use brine_common::target::{Entity, Target, TargetSpec};
use brine_wire::banks::Row;
use brine_wire::mine::{MineEntry, MinePage, MineQuery, MineTarget, PAGE_BYTES};
use brine_wire::value::Map;
use brine_wire::{Epoch, MinionId, ResourceType, codec};

use crate::banks::group;
use crate::inquiry::{self, Inquiry};
use crate::service::Master;

/// The most minions that are named in one question to the other masters.
const MINIONS_AT_ONCE: usize = 1000;

/// One query, and who asks it.
struct Question {
    reader: MinionId,
    query: MineQuery,
    master: Master,
}

/// A page that is being filled, with its size.
type Draft = (MinePage, usize);

pub(super) async fn page(reader: MinionId, query: MineQuery, master: Master) -> Result<MinePage> {
    let question = Arc::new(Question { reader, query, master });
    let asked = question.clone();
    let selected = blocking(move || asked.selected()).await?;
    let (mut draft, mut rest) = (Draft::default(), &selected[..]);
    while !rest.is_empty() && draft.0.next.is_none() {
        let some = &rest[..rest.len().min(MINIONS_AT_ONCE)];
        let bank = &question.master.banks.mine;
        let mut picked = bank.pick(&bank.rows_of(some.iter().map(group))).await?;
        let count =
            picked.next.map_or(some.len(), |next| some.partition_point(|id| group(id) < next));
        let row = |id: &MinionId| Some((id.clone(), picked.rows.remove(&group(id))?));
        let (rows, asked) = (some[..count].iter().filter_map(row).collect(), question.clone());
        draft = blocking(move || asked.fill(draft, rows)).await?;
        rest = &rest[count..];
    }
    Ok(draft.0)
}

impl Question {
    /// In order, from where the page begins. It reads the disk.
    fn selected(&self) -> Result<Vec<MinionId>> {
        let (MineQuery { target, from, .. }, master) = (&self.query, &self.master);
        // By trying patterns, a minion could spell out the secrets of others.
        let inquiry = Inquiry::new(&spec(target)?, master)?.without_pillar("mine.get")?;
        let selected = inquiry.and("T@minion")?.resolve_blocking()?;
        Ok(selected.minions().into_iter().filter(|id| Some(id) >= from.as_ref()).collect())
    }

    /// It reads the disk.
    fn fill(&self, (mut page, mut bytes): Draft, rows: Vec<(MinionId, Row)>) -> Result<Draft> {
        let (epochs, mut reader) =
            (self.master.keys.epochs(), Reader::new(&self.reader, &self.master)?);
        for (minion, row) in rows {
            if bytes >= PAGE_BYTES {
                page.next = Some(minion);
                break;
            }
            if epochs.of(&minion) != Some(Epoch(row.mark.0.0)) {
                continue;
            }
            let all: BTreeMap<String, MineEntry> = codec::decode(&row.value)?;
            let entries: BTreeMap<_, _> = (all.into_iter())
                .filter(|(name, _)| self.query.names.contains(name))
                .filter(|(_, entry)| {
                    entry.readers.as_ref().is_none_or(|those| reader.is_among(those))
                })
                .map(|(name, entry)| (name, entry.json))
                .collect();
            if !entries.is_empty() {
                bytes += codec::encode(&(&minion, &entries)).len();
                page.minions.push((minion, entries));
            }
        }
        Ok((page, bytes))
    }
}

fn spec(MineTarget { tgt, tgt_type }: &MineTarget) -> Result<TargetSpec> {
    Ok(TargetSpec::new(tgt_type.parse()?, tgt))
}

/// The asking minion, as `allow_tgt` judges it.
struct Reader<'a> {
    id: &'a MinionId,
    /// `None` if it has sent none.
    grains: Option<Map>,
    master: &'a Master,
    /// A fleet's entries mostly share a few targets.
    verdicts: HashMap<MineTarget, bool>,
}

impl<'a> Reader<'a> {
    fn new(id: &'a MinionId, master: &'a Master) -> Result<Self> {
        let mut found = inquiry::find(&ResourceType::minion(), id.as_str(), master)?;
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
        let entity = Entity::new(minion.as_str(), rtype, minion, self.grains.as_ref());
        Ok(Target::parse(&spec(readers)?, &self.master.nodegroups.get())?.matches(&entity)?
            == Some(true))
    }
}
