//! `event.*`: sends events to the masters through the outbox.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use brine_outbox::{NewEvent, Until};
use brine_runtime::arguments::Keywords;
use brine_runtime::daemon::blocking;
use brine_runtime::function::{Function, Return};
use brine_wire::value::{Map, Value};
use serde::Deserialize;

use crate::client::{self, Link};
use crate::exec::{CallContext, DaemonHandles, ExecSettings, Process, functions};

functions! {
    impl FireMaster, SendEvent;
}

/// How long a job waits for a connected master to acknowledge its event.
const JOB_ACK_TIMEOUT: Duration = Duration::from_secs(10);

const QUEUED: &str = "no master has the event yet; it is queued, and the daemon or the next call \
                      will deliver it";

#[derive(Deserialize)]
struct SendEvent {
    tag: String,
    data: Option<Map>,
    preload: Option<Map>,
    #[serde(default)]
    with_env: Selection,
    #[serde(default)]
    with_grains: Selection,
    #[serde(default)]
    with_pillar: Selection,
    with_env_opts: Option<bool>,
    event_id: Option<String>,
    masters: Option<Recipients>,
    kwargs: Keywords,
}

impl Function<CallContext, Return> for SendEvent {
    const NAME: &str = "event.send";
    const HELP: &str = "Sends an event to each master, once. Other NAME=VALUE arguments are added to its data. \
        event_id=KEY makes a retry harmless for 24 hours, and masters=one sends it to a single master. \
        preload and with_pillar are refused.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let why = "with_pillar is not supported: events are logged, and pillar goes to no log";
        ensure!(self.with_pillar.is_nothing(), why);
        let mut data = Map::new();
        if !self.with_env.is_nothing() {
            data.insert("environ", self.with_env.select(environment(&ctx)));
        }
        if !self.with_grains.is_nothing() {
            let settings = ctx.settings.clone();
            let grains = blocking(move || settings.grains.load(&settings.id)).await?;
            data.insert("grains", self.with_grains.select(grains));
        }
        if self.with_env_opts == Some(true) {
            data.insert("saltenv", ctx.settings.states.saltenv.clone().into());
            data.insert("pillarenv", ctx.settings.pillar.environment().into());
        }
        data.extend(self.kwargs.0.into_iter().map(|(name, argument)| (name, argument.value)));
        data.extend(self.data.unwrap_or_default());
        let Self { tag, preload, event_id, masters, .. } = self;
        FireMaster { data: data.into(), tag, preload, event_id, masters }.run(ctx).await
    }
}

#[derive(Deserialize)]
struct FireMaster {
    data: Value,
    tag: String,
    preload: Option<Map>,
    event_id: Option<String>,
    masters: Option<Recipients>,
}

impl Function<CallContext, Return> for FireMaster {
    const NAME: &str = "event.fire_master";
    const HELP: &str = "Sends an event to each master, once, with its data exactly as given.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let Self { data, tag, preload, event_id: key, masters } = self;
        ensure!(preload.is_none(), "preload is not supported");
        let event = NewEvent { tag, data, key, one_master: masters == Some(Recipients::One) };
        let delivered = match ctx.process {
            Process::Daemon(daemon) => return send_from_daemon(&daemon, event).await,
            Process::OneShot { local: true, .. } => {
                tracing::error!("--local uses no master, so the event was neither sent nor queued");
                false
            }
            Process::OneShot { timeout, .. } => {
                send_from_one_shot(&ctx.settings, event, timeout).await?
            }
        };
        Ok(Return { value: delivered.into(), retcode: (!delivered).into() })
    }
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Recipients {
    All,
    One,
}

/// Which entries of a map to include in an event.
#[derive(Default, Deserialize)]
#[serde(try_from = "Value")]
enum Selection {
    #[default]
    Nothing,
    Everything,
    Named(Vec<String>),
}

impl TryFrom<Value> for Selection {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        match value {
            Value::Null | Value::Bool(false) => Ok(Self::Nothing),
            Value::Bool(true) => Ok(Self::Everything),
            Value::String(name) => Ok(Self::Named(vec![name])),
            names => match brine_wire::value::from_value::<Vec<String>>(names) {
                Ok(names) if names.is_empty() => Ok(Self::Nothing),
                Ok(names) => Ok(Self::Named(names)),
                Err(_) => Err("expected True, False or a list of names"),
            },
        }
    }
}

impl Selection {
    fn is_nothing(&self) -> bool {
        matches!(self, Self::Nothing)
    }

    fn select(&self, mut entries: Map) -> Value {
        if let Self::Named(names) = self {
            entries.retain(|name, _| names.iter().any(|wanted| name == wanted));
        }
        entries.into()
    }
}

fn environment(ctx: &CallContext) -> Map {
    ctx.environment.variables().into_iter().map(|(name, value)| (name, value.into())).collect()
}

/// Queues the event for the daemon's links to send, and waits for a master to acknowledge it.
async fn send_from_daemon(daemon: &DaemonHandles, event: NewEvent) -> Result<Return> {
    let event = daemon.outbox.enqueue(event).await?;
    let time_limit =
        if daemon.links.connected().is_empty() { Duration::ZERO } else { JOB_ACK_TIMEOUT };
    Ok(match daemon.outbox.await_any_master(event, time_limit).await? {
        true => Return::ok(true),
        false => Return::failure(QUEUED.into()),
    })
}

/// Queues the event, and delivers each master's backlog up to and including it. Returns whether any
/// master has the event.
async fn send_from_one_shot(
    settings: &ExecSettings,
    event: NewEvent,
    timeout: Duration,
) -> Result<bool> {
    let outbox = settings.open_outbox()?;
    let event = outbox.enqueue(event).await?;
    let sending = outbox.clone();
    let deliver = move |Link { address, master, session }| {
        let outbox = sending.clone();
        async move {
            let session = session;
            Ok(outbox.deliver(&address, &master, &session.sender, Until::Delivered(event)).await?)
        }
    };
    let outcomes = client::with_masters(&settings.masters, timeout, deliver)
        .await
        .context("the event is queued")?;
    // The daemon, or another address of the same master, may have succeeded where this call failed.
    let status = outbox.delivery_status(event).await?;
    for (address, outcome) in outcomes {
        if let Err(why) = outcome
            && status.is_pending_for(&address)
        {
            tracing::warn!("the event is still queued for the master at {address}: {why:#}");
        }
    }
    if status.dropped {
        bail!("the event expired before any master had it (event_outbox_max_age)");
    }
    if !status.delivered {
        tracing::error!("{QUEUED}");
    }
    Ok(status.delivered)
}
