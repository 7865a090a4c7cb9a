//! `mine.get`

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use brine_common::config::OneOrMany;
use brine_common::function::Function;
use brine_common::target::{TargetKind, TargetSpec};
use brine_wire::MinionId;
use brine_wire::jobs::RETURN_BYTES;
use brine_wire::mine::{MineQuery, MineTarget};
use brine_wire::value::{Map, Value, text};
use serde::Deserialize;

use super::hoard::Hoard;
use crate::functions::matching::selects;
use crate::functions::reach::Way;
use crate::functions::{Host, Return};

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

impl Function<Host, Return> for Get {
    const NAME: &str = "mine.get";
    const HELP: &str = "Answers with the entry `fun` of each minion that the target selects. Several \
        names give a map of such answers.";

    async fn run(self, host: Host) -> Result<Return> {
        let Self { tgt: OneOrMany(tgt), fun, tgt_type, exclude_minion } = self;
        ensure!(tgt.len() == 1 || tgt_type == TargetKind::List, "a list needs tgt_type=list");
        let (by_name, names) = match fun {
            Names::WithCommas(text) => {
                (text.contains(','), text.split(',').map(Into::into).collect())
            }
            Names::List(names) => (true, names),
        };
        let mut found = if super::is_masterless(&host) {
            own(&host, TargetSpec::new(tgt_type, tgt.join(",")), &names).await?
        } else {
            let target = MineTarget { tgt: tgt.join(","), tgt_type: tgt_type.to_string() };
            let query = MineQuery { target, names, from: None };
            host.ask_a_master(move |way| fetch(way, query.clone())).await?
        };
        found.retain(|(minion, _)| !exclude_minion || *minion != host.config.id);
        Ok(Return::ok(arrange(found, by_name)))
    }
}

/// Without a master, the fleet is this minion.
async fn own(host: &Host, target: TargetSpec, names: &[String]) -> Result<Found> {
    let is_selected = selects(host, target, None).await?;
    let entries = Hoard::of(&host.config).read().await?.entries.into_iter();
    let wanted = entries.filter(|(name, _)| is_selected && names.contains(name));
    Ok(vec![(host.config.id.clone(), wanted.map(|(name, entry)| (name, entry.json)).collect())])
}

async fn fetch(way: Way, mut query: MineQuery) -> Result<Found> {
    let (mut found, mut bytes) = (Found::new(), 0);
    loop {
        let page = way.wait(way.sender.call(query.clone())).await?;
        let entries = page.minions.iter().flat_map(|(_, entries)| entries.values());
        bytes += entries.map(String::len).sum::<usize>();
        ensure!(bytes <= RETURN_BYTES, "the answer passes the limit of 64 MiB; narrow the target");
        found.extend(page.minions);
        if page.next <= query.from {
            return Ok(found);
        }
        query.from = page.next;
    }
}

fn arrange(found: Found, by_name: bool) -> Value {
    let mut answer = Value::Object(Map::new());
    for (minion, entries) in found {
        for (name, json) in entries {
            let place = if by_name { &mut answer[name.as_str()] } else { &mut answer };
            match text::decode(&json) {
                Ok(value) => place[minion.as_str()] = value,
                Err(why) => tracing::warn!("{minion}'s entry {name:?} is left out: {why}"),
            }
        }
    }
    answer
}
