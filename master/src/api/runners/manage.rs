//! The `manage.*` and `cache.grains` runners, which report on minions.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use brine_access::Denied;
use brine_matchers::{TargetKind, TargetSpec};
use brine_runtime::RELEASE;
use brine_runtime::config::Seconds;
use brine_runtime::function::Function;
use brine_wire::MinionId;
use brine_wire::peer::relay::PingMinions;
use brine_wire::value::{Value, json};
use serde::Deserialize;

use super::{MapWriter, Need, Runner, RunnerContext};
use crate::api::Master;
use crate::cluster::membership::{Cluster, Peer};
use crate::minions::keys::Action;
use crate::query::fleet::TargetQuery;
use crate::query::targeting::Resolved;

pub(super) const RUNNERS: &[Runner] = &[
    Runner::of::<Grains>(Need::Granted),
    Runner::of::<Down>(Need::Granted),
    Runner::of::<Status>(Need::Granted),
    Runner::of::<Up>(Need::Granted),
    Runner::of::<Versions>(Need::Granted),
];

const PING_TIMEOUT: Duration = Duration::from_secs(5);

/// Twice the longest pause between a minion's attempts to connect.
const RECONNECT_TIME: Duration = Duration::from_secs(20);

const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// Each minion's release, or `None` if it did not answer.
type PingResults = BTreeMap<MinionId, Option<String>>;

/// The arguments of the `manage.*` runners.
#[derive(Deserialize)]
struct Ping {
    tgt: Option<String>,
    tgt_type: Option<TargetKind>,
    timeout: Option<Seconds>,
}

impl Ping {
    async fn send(self, run: &RunnerContext) -> Result<PingResults> {
        let limit = self.timeout.map_or(PING_TIMEOUT, |Seconds(limit)| limit);
        let selected = minions(self.tgt, self.tgt_type, run).await?;
        Ok(run.master.connections.ping_minions(selected.minions(), limit).await)
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Up(Ping);

impl Function<RunnerContext, ()> for Up {
    const NAME: &str = "manage.up";
    const HELP: &str = "Lists the minions that answer.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let results = self.0.send(&run).await?;
        run.reply(filter_by_up(&results, true)).await
    }
}

#[derive(Deserialize)]
struct Down {
    tgt: Option<String>,
    tgt_type: Option<TargetKind>,
    timeout: Option<Seconds>,
    #[serde(default)]
    removekeys: bool,
}

impl Function<RunnerContext, ()> for Down {
    const NAME: &str = "manage.down";
    const HELP: &str = "Lists the accepted minions that do not answer. With removekeys=True it deletes their keys.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let Self { tgt, tgt_type, timeout, removekeys } = self;
        if removekeys && !run.rights.may_wheel("key.delete") {
            bail!(Denied("removekeys=True needs a rule for the wheel function key.delete".into()));
        }
        let ping = Ping { tgt, tgt_type, timeout };
        let results =
            if removekeys { remove_down(ping, &run).await? } else { ping.send(&run).await? };
        run.reply(filter_by_up(&results, false)).await
    }
}

/// Deletes the keys of the minions that stay down for the whole timeout. One ping is not enough,
/// since running minions look down until they reconnect to a master that has restarted.
async fn remove_down(ping: Ping, run: &RunnerContext) -> Result<PingResults> {
    let Master { keys, cluster, raft, connections, .. } = &run.master;
    // Listing first leaves alone a key that is accepted during the ping.
    let mut listed = keys.list(cluster, &run.sink).await?;
    // A key that was accepted ahead of its host's first start is still needed.
    let awaited = minions(ping.tgt.clone(), ping.tgt_type, run).await?.without_grains();
    listed.retain(|key| !awaited.contains(&key.id));
    ensure_peers_answer(cluster).await?;
    let (started, wait) = (Instant::now(), ping.timeout.as_ref().map_or(RECONNECT_TIME, |it| it.0));
    let mut results = Ping { timeout: None, ..ping }.send(run).await?;
    loop {
        let down = Vec::from_iter(filter_by_up(&results, false).into_iter().cloned());
        let left = wait.saturating_sub(started.elapsed());
        if down.is_empty() || left.is_zero() {
            break;
        }
        tokio::time::sleep(RETRY_INTERVAL).await;
        results.extend(connections.ping_minions(down, left.max(PING_TIMEOUT)).await);
    }
    ensure_peers_answer(cluster).await?;
    listed.retain(|key| results.get(&key.id).is_some_and(Option::is_none));
    keys.apply_action(&run.principal, Action::Delete, listed, cluster, raft, &run.sink).await?;
    Ok(results)
}

/// The minions of a master that is cut off look down, but may be running.
async fn ensure_peers_answer(cluster: &Cluster) -> Result<()> {
    let ask = async |peer: Peer| {
        let nobody = PingMinions { minions: Vec::new(), limit_ms: 0 };
        Ok(tokio::time::timeout(PING_TIMEOUT, peer.sender.call(nobody)).await??)
    };
    let (_, absent) = cluster.broadcast(ask).await;
    ensure!(
        absent.is_empty(),
        "no key was deleted, since minions may be connected to {absent}, which did not answer"
    );
    Ok(())
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Status(Ping);

impl Function<RunnerContext, ()> for Status {
    const NAME: &str = "manage.status";
    const HELP: &str = "Lists the minions that are up and those that are down.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let results = self.0.send(&run).await?;
        run.reply(
            json!({"up": filter_by_up(&results, true), "down": filter_by_up(&results, false)}),
        )
        .await
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Versions(Ping);

impl Function<RunnerContext, ()> for Versions {
    const NAME: &str = "manage.versions";
    const HELP: &str = "Compares each minion's release with the master's.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let results = self.0.send(&run).await?;
        run.reply(versions(&results)).await
    }
}

#[derive(Deserialize)]
struct Grains {
    tgt: Option<String>,
    tgt_type: Option<TargetKind>,
}

impl Function<RunnerContext, ()> for Grains {
    const NAME: &str = "cache.grains";
    const HELP: &str = "Shows the grains that the master has for each minion, without asking it.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let minions = minions(self.tgt, self.tgt_type, &run).await?;
        let list = move |entries: &mut MapWriter| {
            minions.for_each_record(|scope, record| {
                entries.add(record.id.to_owned(), record.grains(&scope.rtype).into())
            })
        };
        run.reply_with_map(list).await
    }
}

async fn minions(
    tgt: Option<String>,
    tgt_type: Option<TargetKind>,
    run: &RunnerContext,
) -> Result<Resolved> {
    let spec =
        TargetSpec::new(tgt_type.unwrap_or(TargetKind::Glob), tgt.unwrap_or_else(|| "*".into()));
    let query = TargetQuery::evaluate(&spec, &run.master.resolver).await?;
    query.and("T@minion")?.resolve(&run.sink).await
}

fn filter_by_up(results: &PingResults, up: bool) -> Vec<&MinionId> {
    results.iter().filter(|(_, release)| release.is_some() == up).map(|(id, _)| id).collect()
}

fn versions(results: &PingResults) -> Value {
    let numbers = |release: &str| {
        Vec::from_iter(release.split('.').map_while(|part| part.parse::<u64>().ok()))
    };
    let mut groups = json!({"Master": RELEASE});
    for (id, release) in results {
        let group = match release.as_deref().map(|release| numbers(release).cmp(&numbers(RELEASE)))
        {
            None => "Minion offline",
            Some(Ordering::Less) => "Minion requires update",
            Some(Ordering::Equal) => "Up to date",
            Some(Ordering::Greater) => "Minion newer than master",
        };
        groups[group][id.as_str()] = release.as_deref().map_or(false.into(), Value::from);
    }
    groups
}
