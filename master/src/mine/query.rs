//! Answers `mine.get` one page at a time, with only the entries that the requesting minion may
//! read.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::Result;
use brine_matchers::{Entity, Target, TargetSpec};
use brine_runtime::daemon::blocking;
use brine_wire::minion::mine::{MineEntry, MinePage, MineQuery, MineTarget, PAGE_BYTES};
use brine_wire::peer::banks::Row;
use brine_wire::value::Map;
use brine_wire::{Epoch, MinionId, ResourceType, codec};

use super::Mine;
use crate::cluster::banks::group;
use crate::query::fleet::{Resolver, TargetQuery};

/// Maximum minions in one request to the other masters.
const MAX_BATCH: usize = 1000;

/// A query, with the minion that sent it, if any.
struct PageRequest {
    reader: Option<MinionId>,
    query: MineQuery,
    mine: Mine,
}

/// A page being filled, with its size in bytes.
type PartialPage = (MinePage, usize);

pub(super) async fn page(
    reader: Option<MinionId>,
    query: MineQuery,
    mine: Mine,
) -> Result<MinePage> {
    let request = Arc::new(PageRequest { reader, query, mine });
    let cloned = request.clone();
    let selected = blocking(move || cloned.selected()).await?;
    let (mut partial, mut rest) = (PartialPage::default(), &selected[..]);
    while !rest.is_empty() && partial.0.next.is_none() {
        let batch = &rest[..rest.len().min(MAX_BATCH)];
        let bank = &request.mine.bank;
        let mut picked = bank.pick(&bank.pick_for(batch.iter().map(group))).await?;
        let count =
            picked.next.map_or(batch.len(), |next| batch.partition_point(|id| group(id) < next));
        let row = |id: &MinionId| Some((id.clone(), picked.rows.remove(&group(id))?));
        let (rows, cloned) = (batch[..count].iter().filter_map(row).collect(), request.clone());
        partial = blocking(move || cloned.fill(partial, rows)).await?;
        rest = &rest[count..];
    }
    Ok(partial.0)
}

impl PageRequest {
    /// Returns the targeted minions in order, from the start of the page. Blocks on the disk.
    fn selected(&self) -> Result<Vec<MinionId>> {
        let (MineQuery { target, from, .. }, resolver) = (&self.query, &self.mine.resolver);
        // Pillar targets are rejected: by trying patterns, a minion could recover other minions'
        // secrets.
        let target_query = TargetQuery::new(&spec(target)?, resolver)?.reject_pillar("mine.get")?;
        let selected = target_query.and("T@minion")?.resolve_blocking()?;
        Ok(selected.minions().into_iter().filter(|id| Some(id) >= from.as_ref()).collect())
    }

    /// Adds the readable entries of `rows` to the page. Blocks on the disk.
    fn fill(
        &self,
        (mut page, mut bytes): PartialPage,
        rows: Vec<(MinionId, Row)>,
    ) -> Result<PartialPage> {
        let Mine { epochs, resolver, .. } = &self.mine;
        let mut reader = self.reader.as_ref().map(|id| Reader::new(id, resolver)).transpose()?;
        let mut may_read =
            |target: &MineTarget| reader.as_mut().is_some_and(|it| it.is_allowed_by(target));
        for (minion, row) in rows {
            if bytes >= PAGE_BYTES {
                page.next = Some(minion);
                break;
            }
            if epochs.of(&minion) != Some(Epoch(row.stamp.0.0)) {
                continue;
            }
            let all: BTreeMap<String, MineEntry> = codec::decode(&row.value)?;
            let entries: BTreeMap<_, _> = (all.into_iter())
                .filter(|(name, _)| self.query.names.contains(name))
                .filter(|(_, entry)| entry.readers.as_ref().is_none_or(&mut may_read))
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

/// The requesting minion, to be matched against `allow_tgt`.
struct Reader<'a> {
    id: &'a MinionId,
    /// `None` if the minion has sent no grains.
    grains: Option<Map>,
    resolver: &'a Resolver,
    /// Cached results, since most entries share a few targets.
    cache: HashMap<MineTarget, bool>,
}

impl<'a> Reader<'a> {
    fn new(id: &'a MinionId, resolver: &'a Resolver) -> Result<Self> {
        let mut found = resolver.find(&ResourceType::minion(), id.as_str())?;
        let grains = found.pop().map(|(_, grains)| grains);
        Ok(Self { id, grains, resolver, cache: HashMap::new() })
    }

    /// Whether the minion matches `readers`. A target that fails to evaluate denies access to its
    /// own entry only.
    fn is_allowed_by(&mut self, readers: &MineTarget) -> bool {
        if let Some(&is_allowed) = self.cache.get(readers) {
            return is_allowed;
        }
        let is_allowed = self.evaluate(readers).unwrap_or_else(|error| {
            tracing::warn!(
                "a mine entry is withheld because its allow_tgt cannot be evaluated: {error:#}"
            );
            false
        });
        self.cache.insert(readers.clone(), is_allowed);
        is_allowed
    }

    fn evaluate(&self, readers: &MineTarget) -> Result<bool> {
        let (minion, rtype) = (self.id, &ResourceType::minion());
        let entity = Entity::new(minion.as_str(), rtype, minion, self.grains.as_ref());
        Ok(Target::parse(&spec(readers)?, &self.resolver.nodegroups.get())?.matches(&entity)?
            == Some(true))
    }
}
