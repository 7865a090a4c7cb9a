//! `mine.get`

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use brine_matchers::{TargetKind, TargetSpec};
use brine_runtime::config::OneOrMany;
use brine_runtime::function::{Function, Return};
use brine_wire::MinionId;
use brine_wire::minion::jobs::RETURN_BYTES;
use brine_wire::minion::mine::{MineQuery, MineTarget};
use brine_wire::value::{Map, Value, text};
use serde::Deserialize;

use super::cache::MineCache;
use crate::client::MasterSession;
use crate::exec::CallContext;
use crate::modules::matching::selects;

type Found = Vec<(MinionId, BTreeMap<String, String>)>;

#[derive(Deserialize)]
pub(super) struct Get {
    tgt: OneOrMany<String>,
    fun: Names,
    #[serde(default)]
    tgt_type: TargetKind,
    #[serde(default)]
    exclude_minion: bool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a name or a list of names")]
enum Names {
    WithCommas(String),
    List(Vec<String>),
}

impl Function<CallContext, Return> for Get {
    const NAME: &str = "mine.get";
    const HELP: &str = "Returns the entry `fun` of each minion that the target selects. Several \
        names give a map of such results.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let Self { tgt: OneOrMany(tgt), fun, tgt_type, exclude_minion } = self;
        ensure!(tgt.len() == 1 || tgt_type == TargetKind::List, "a list needs tgt_type=list");
        let (by_name, names) = match fun {
            Names::WithCommas(text) => {
                (text.contains(','), text.split(',').map(Into::into).collect())
            }
            Names::List(names) => (true, names),
        };
        let mut found = if super::is_masterless(&ctx) {
            get_local(&ctx, TargetSpec::new(tgt_type, tgt.join(",")), &names).await?
        } else {
            let target = MineTarget { tgt: tgt.join(","), tgt_type: tgt_type.to_string() };
            let query = MineQuery { target, names, from: None };
            ctx.client().request_any(move |session| fetch(session, query.clone())).await?
        };
        found.retain(|(minion, _)| !exclude_minion || *minion != ctx.settings.id);
        Ok(Return::ok(to_value(found, by_name)))
    }
}

/// Reads the local mine. Without a master, this minion is the only possible match.
async fn get_local(ctx: &CallContext, target: TargetSpec, names: &[String]) -> Result<Found> {
    let is_selected = selects(ctx, target, None).await?;
    let entries = MineCache::new(&ctx.settings.paths).read().await?.entries.into_iter();
    let wanted = entries.filter(|(name, _)| is_selected && names.contains(name));
    Ok(vec![(ctx.settings.id.clone(), wanted.map(|(name, entry)| (name, entry.json)).collect())])
}

async fn fetch(session: MasterSession, mut query: MineQuery) -> Result<Found> {
    let (mut found, mut bytes) = (Found::new(), 0);
    loop {
        let page = session.wait(session.sender.call(query.clone())).await?;
        let entries = page.minions.iter().flat_map(|(_, entries)| entries.values());
        bytes += entries.map(String::len).sum::<usize>();
        ensure!(bytes <= RETURN_BYTES, "the result exceeds the limit of 64 MiB; narrow the target");
        found.extend(page.minions);
        if page.next <= query.from {
            return Ok(found);
        }
        query.from = page.next;
    }
}

fn to_value(found: Found, by_name: bool) -> Value {
    let mut result = Value::Object(Map::new());
    for (minion, entries) in found {
        for (name, json) in entries {
            let slot = if by_name { &mut result[name.as_str()] } else { &mut result };
            match text::decode(&json) {
                Ok(value) => slot[minion.as_str()] = value,
                Err(why) => tracing::warn!("{minion}'s entry {name:?} is left out: {why}"),
            }
        }
    }
    result
}
