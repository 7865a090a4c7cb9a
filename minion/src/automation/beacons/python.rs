//! Beacons that are written in Python: those of the tree's `_beacons`, and Salt's.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use brine_python::{Kind, Request};
use brine_runtime::python::{is_true, text};
use brine_wire::Call;
use brine_wire::value::{Map, Value, json};
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::BeaconEvent;
use super::polling::FUNCTION_TIMEOUT;
use crate::exec::{BlockingContext, CallContext};

#[derive(Clone)]
pub(super) struct PythonBeacon {
    definition: Arc<Definition>,
    /// Set once `validate` has accepted the configuration.
    loaded: Option<Arc<Loaded>>,
}

struct Definition {
    name: String,
    module: String,
    /// A list of maps, without the arguments that every beacon takes.
    config: Vec<Value>,
}

/// Keeps the beacon's `__context__` between polls. Dropping it calls the beacon's `close`.
struct Loaded {
    definition: Arc<Definition>,
    ctx: CallContext,
    has_close: bool,
}

impl PythonBeacon {
    pub(super) fn new(name: &str, module: &str, config: Vec<Map>) -> Self {
        let config = config.into_iter().map(Value::from).collect();
        let definition = Definition { name: name.into(), module: module.into(), config };
        Self { definition: Arc::new(definition), loaded: None }
    }

    /// Calls the beacon once. It is loaded again after a sync has changed the code.
    pub(super) async fn poll(&mut self, ctx: &CallContext) -> Result<Vec<BeaconEvent>> {
        let current = ctx.python();
        self.loaded.take_if(|loaded| loaded.ctx.python().code().id() != current.code().id());
        let loaded = match self.loaded.clone() {
            Some(loaded) => loaded,
            None => {
                let (mut ctx, definition) = (ctx.clone(), self.definition.clone());
                ctx.python = Some(current);
                let loaded = limited(ctx, move |ctx| Loaded::new(definition, ctx)).await?;
                self.loaded.insert(Arc::new(loaded)).clone()
            }
        };
        loaded.ctx.python().forget_data();
        let definition = self.definition.clone();
        let returned =
            limited(loaded.ctx.clone(), move |ctx| definition.call("beacon", ctx)).await?;
        events(returned, ctx.settings.id.as_str())
    }
}

impl Definition {
    fn call(&self, function: &str, ctx: &BlockingContext) -> Result<Value> {
        let mut config = self.config.clone();
        config.extend((function != "validate").then(|| json!({"_beacon_name": self.name})));
        let (function, args) =
            (format!("{}.{function}", self.module), vec![Value::from(config).into()]);
        let call = Call { function, args, kwargs: Vec::new() };
        let answer = ctx.request(&Request::new(Kind::Beacons, &call), None)?;
        Ok(answer.map(|answer| answer.value).unwrap_or_default())
    }
}

impl Loaded {
    fn new(definition: Arc<Definition>, ctx: &BlockingContext) -> Result<Self> {
        let function = ctx.resolve(Kind::Beacons, &format!("{}.beacon", definition.module))?;
        let has_hook = |name: &str| function.iter().flat_map(|it| &it.hooks).any(|it| it == name);
        if has_hook("validate") {
            let answer = definition.call("validate", ctx)?;
            let (is_valid, why) = match answer.as_array().map(Vec::as_slice) {
                Some([is_valid, why]) => (is_true(is_valid), text(why)),
                _ => (is_true(&answer), String::new()),
            };
            ensure!(is_valid, "its `validate` refuses the configuration: {why}");
        }
        Ok(Self { definition, ctx: ctx.call_ctx.clone(), has_close: has_hook("close") })
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        let Some(runtime) = Handle::try_current().ok().filter(|_| self.has_close) else { return };
        let (ctx, definition) = (self.ctx.clone(), self.definition.clone());
        runtime.spawn(async move {
            let name = definition.name.clone();
            if let Err(error) = limited(ctx, move |ctx| definition.call("close", ctx)).await {
                tracing::warn!("the beacon `{name}` was not closed: {error:#}");
            }
        });
    }
}

async fn limited<T: Send + 'static>(
    ctx: CallContext,
    task: impl FnOnce(&BlockingContext) -> Result<T> + Send + 'static,
) -> Result<T> {
    let outcome = timeout(FUNCTION_TIMEOUT, ctx.blocking(task)).await;
    outcome.ok().context("it did not finish within a minute")?
}

fn events(returned: Value, minion: &str) -> Result<Vec<BeaconEvent>> {
    let items = match returned {
        Value::Array(items) => items,
        other if !is_true(&other) => Vec::new(),
        _ => bail!("it must return a list of dicts"),
    };
    let event = |item: Value| {
        let Value::Object(mut body) = item else { bail!("it must return a list of dicts") };
        let tag_suffix = body.remove("tag").map(|tag| text(&tag)).unwrap_or_default();
        body.entry("id").or_insert(minion.into());
        Ok(BeaconEvent { tag_suffix, body: body.into() })
    };
    items.into_iter().map(event).collect()
}
