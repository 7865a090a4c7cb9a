//! Beacons: tasks that watch the host, and queue an event for each thing that they find.

mod definition;
mod gauges;
mod inotify;
mod polling;
mod service;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use brine_wire::events::{TAG_BYTES, tag_part};
use brine_wire::value::Value;
pub(crate) use definition::Beacon;
use definition::Kind;
use tokio::sync::{Mutex, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use crate::config::Config;
use crate::orders::{Order, Orders, Source};
use crate::service::Minion;

/// How long new beacons are waited for to be in place. One may hang on a dead mount.
const SETTING_UP: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(crate) struct Beacons(Arc<Mutex<Table>>);

struct Table {
    orders: Orders<Beacon>,
    running: BTreeMap<String, Running>,
}

/// Dropping it stops the beacon.
struct Running {
    beacon: Arc<Beacon>,
    health: watch::Receiver<Health>,
    _task: JoinSet<()>,
}

#[derive(Clone, PartialEq)]
enum Health {
    Starting,
    Well,
    Failing(String),
}

/// Something that a beacon has to tell.
#[derive(Debug, Clone, PartialEq)]
struct Finding {
    /// What follows the beacon's name in the tag.
    subject: String,
    /// A map.
    body: Value,
}

/// Where one beacon works, and how it tells of findings and of trouble.
struct Post {
    minion: Minion,
    name: String,
    health: watch::Sender<Health>,
}

impl Beacons {
    pub(crate) fn new(config: &Config) -> Self {
        let table = Table { orders: config.beacons.afresh(), running: BTreeMap::new() };
        Self(Arc::new(Mutex::new(table)))
    }

    /// Starts the beacons of the settings, and follows the pillar from then on.
    pub(crate) async fn start(minion: &Minion) {
        let (minion, mut pillars) = (minion.clone(), minion.pillar.subscribe());
        minion.beacons.0.lock().await.update(&minion).await;
        tokio::spawn(async move {
            while pillars.changed().await.is_ok() {
                minion.beacons.0.lock().await.update(&minion).await;
            }
        });
    }

    /// What is listed without an error is at work.
    pub(crate) async fn list(&self, minion: &Minion, sources: &[Source], as_yaml: bool) -> Value {
        let mut table = self.0.lock().await;
        table.update(minion).await;
        table.orders.list(sources, as_yaml, |name, _, added| {
            let health = table.running.get(name).map(|running| running.health.borrow().clone());
            if let Some(Health::Failing(why)) = health {
                added.insert("_error", why.into());
            }
            true
        })
    }
}

impl Table {
    async fn update(&mut self, minion: &Minion) {
        self.orders.follow(minion.pillar.part(Beacon::KEY));
        let (mut before, mut started) = (std::mem::take(&mut self.running), Vec::new());
        let wanted =
            self.orders.sound().filter(|(_, it)| it.is_enabled && self.orders.is_enabled());
        for (name, beacon) in wanted {
            let kept = before.remove(name).filter(|old| Arc::ptr_eq(&old.beacon, beacon));
            let running = kept.unwrap_or_else(|| {
                let (health, reports) = watch::channel(Health::Starting);
                let post = Post { minion: minion.clone(), name: name.clone(), health };
                started.push(reports.clone());
                let _task = JoinSet::from_iter([post.keep(beacon.clone())]);
                Running { beacon: beacon.clone(), health: reports, _task }
            });
            self.running.insert(name.clone(), running);
        }
        drop(before);
        let deadline = Instant::now() + SETTING_UP;
        for mut health in started {
            let _ = timeout_at(deadline, health.wait_for(|it| *it != Health::Starting)).await;
        }
    }
}

impl Post {
    async fn keep(self, beacon: Arc<Beacon>) {
        match &beacon.kind {
            Kind::Polled(probe) => polling::keep(probe.clone(), beacon.pace, &self).await,
            Kind::Inotify(files) => inotify::keep(files, beacon.pace, &self).await,
        }
    }

    /// Queues the findings. Trouble is logged once, and is listed until a report has none.
    async fn report(&self, findings: Vec<Finding>, trouble: Option<String>) {
        let (id, name) = (tag_part(&self.minion.config.id), &self.name);
        let event = |Finding { subject, body }| {
            let mut tag =
                format!("salt/beacon/{id}/{name}/{subject}").replace(char::is_control, "?");
            tag.truncate(tag.floor_char_boundary(TAG_BYTES));
            (tag, body)
        };
        let queued =
            self.minion.outbox.enqueue_flat(findings.into_iter().map(event).collect()).await;
        let trouble = queued.err().map(|why| format!("an event is lost: {why:#}")).or(trouble);
        let health = trouble.map_or(Health::Well, Health::Failing);
        if self.health.send_replace(health.clone()) != health
            && let Health::Failing(why) = health
        {
            tracing::warn!("the beacon `{name}`: {why}");
        }
    }
}
