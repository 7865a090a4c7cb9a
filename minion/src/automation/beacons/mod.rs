//! Beacons: tasks that monitor the host and queue events in the outbox.

mod definition;
mod functions;
mod gauges;
mod inotify;
mod polling;
mod python;
mod service;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use brine_outbox::Outbox;
use brine_wire::minion::events::{TAG_BYTES, escape_tag_part};
use brine_wire::value::Value;
use tokio::sync::{Mutex, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use super::entries::{ConfigEntries, ConfigEntry, Source};
use crate::client::CallOrigin;
use crate::exec::{CallContext, PillarCache};
use definition::BeaconKind;

pub(crate) use definition::Beacon;
pub(crate) use functions::register_functions;

/// How long to wait for new beacons to start. One may hang on a dead mount.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(crate) struct Beacons(Arc<Mutex<BeaconsInner>>);

struct BeaconsInner {
    entries: ConfigEntries<Beacon>,
    running: BTreeMap<String, RunningBeacon>,
    pillar: PillarCache,
    outbox: Outbox,
}

/// A beacon's task. Dropping it stops the beacon.
struct RunningBeacon {
    beacon: Arc<Beacon>,
    health: watch::Receiver<Health>,
    _task: JoinSet<()>,
}

#[derive(Clone, PartialEq)]
enum Health {
    Starting,
    Healthy,
    Failing(String),
}

/// An event produced by a beacon.
#[derive(Debug, Clone, PartialEq)]
struct BeaconEvent {
    /// The part of the tag after the beacon's name.
    tag_suffix: String,
    /// The event's data, which is always a map.
    body: Value,
}

/// A running beacon's handle for calling into the minion and reporting events and health.
struct BeaconContext {
    ctx: CallContext,
    outbox: Outbox,
    name: String,
    health: watch::Sender<Health>,
}

impl Beacons {
    pub(crate) fn new(entries: ConfigEntries<Beacon>, pillar: PillarCache, outbox: Outbox) -> Self {
        let inner = BeaconsInner { entries, running: BTreeMap::new(), pillar, outbox };
        Self(Arc::new(Mutex::new(inner)))
    }

    /// Starts the configured beacons, and updates them whenever the pillar changes.
    pub(crate) async fn start(self, ctx: CallContext) {
        let mut pillars = self.0.lock().await.pillar.subscribe();
        self.0.lock().await.update(&ctx).await;
        tokio::spawn(async move {
            while pillars.changed().await.is_ok() {
                self.0.lock().await.update(&ctx).await;
            }
        });
    }

    /// Starts the beacons that a sync has made valid.
    async fn refresh(&self, ctx: &CallContext) {
        self.0.lock().await.update(ctx).await;
    }

    /// Lists the beacons. A failing one has an `_error` entry.
    pub(crate) async fn list(&self, ctx: &CallContext, sources: &[Source], as_yaml: bool) -> Value {
        let mut inner = self.0.lock().await;
        inner.update(ctx).await;
        inner.entries.list(sources, as_yaml, |name, _, added| {
            let health = inner.running.get(name).map(|running| running.health.borrow().clone());
            if let Some(Health::Failing(why)) = health {
                added.insert("_error", why.into());
            }
            true
        })
    }
}

impl BeaconsInner {
    async fn update(&mut self, ctx: &CallContext) {
        self.entries.update_from_pillar(self.pillar.get_key(Beacon::KEY), &ctx.catalog());
        let (mut before, mut started) = (std::mem::take(&mut self.running), Vec::new());
        let wanted =
            self.entries.valid().filter(|(_, it)| it.is_enabled && self.entries.is_enabled());
        for (name, beacon) in wanted {
            let kept = before.remove(name).filter(|old| Arc::ptr_eq(&old.beacon, beacon));
            let running = kept.unwrap_or_else(|| {
                let (health, reports) = watch::channel(Health::Starting);
                let context = BeaconContext {
                    ctx: ctx.for_origin(CallOrigin::Internal),
                    outbox: self.outbox.clone(),
                    name: name.clone(),
                    health,
                };
                started.push(reports.clone());
                let _task = JoinSet::from_iter([context.run(beacon.clone())]);
                RunningBeacon { beacon: beacon.clone(), health: reports, _task }
            });
            self.running.insert(name.clone(), running);
        }
        drop(before);
        let deadline = Instant::now() + STARTUP_TIMEOUT;
        for mut health in started {
            let _ = timeout_at(deadline, health.wait_for(|it| *it != Health::Starting)).await;
        }
    }
}

impl BeaconContext {
    async fn run(self, beacon: Arc<Beacon>) {
        match &beacon.kind {
            BeaconKind::Polled(probe) => polling::run(probe.clone(), beacon.options, &self).await,
            BeaconKind::Inotify(files) => inotify::run(files, beacon.options, &self).await,
        }
    }

    /// Queues the events. A warning is logged once, and shows in the beacon list until a later
    /// report has none.
    async fn report(&self, events: Vec<BeaconEvent>, warning: Option<String>) {
        let (id, name) = (escape_tag_part(&self.ctx.settings.id), &self.name);
        let to_event = |BeaconEvent { tag_suffix, body }| {
            let mut tag =
                format!("salt/beacon/{id}/{name}/{tag_suffix}").replace(char::is_control, "?");
            tag.truncate(tag.floor_char_boundary(TAG_BYTES));
            (tag, body)
        };
        let queued = self.outbox.enqueue_flat(events.into_iter().map(to_event).collect()).await;
        let warning = queued.err().map(|why| format!("an event is lost: {why:#}")).or(warning);
        let health = warning.map_or(Health::Healthy, Health::Failing);
        if self.health.send_replace(health.clone()) != health
            && let Health::Failing(why) = health
        {
            tracing::warn!("the beacon `{name}`: {why}");
        }
    }
}
