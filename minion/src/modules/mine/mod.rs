//! `mine.*`: function returns that a minion publishes to its masters for other minions to read.

mod cache;
mod definitions;
mod function;
mod get;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use brine_python::Kind;
use brine_runtime::arguments::{Keywords, Rest};
use brine_runtime::config::Paths;
use brine_runtime::daemon::WarnOnce;
use brine_runtime::function::{Function, Return};
use brine_transport::{Backoff, CallError, Sender};
use brine_wire::{Call, ToMaster};
use serde::Deserialize;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::client::MasterSession;
use crate::exec::{BlockingContext, CallContext, PillarCache, functions, pillar, restrictions};
use cache::{Entries, MineCache, SendError};
use definitions::Definitions;
use function::MineFunction;

pub(crate) use definitions::mine_errors;
pub(crate) use function::MineSettings;

functions! {
    impl Delete, Flush, get::Get, SendOne, Update;

    /// Returns the `mine_functions` that can run, or None if there are none at all.
    async "mine.valid"(ctx) {
        let all = load_definitions(&ctx).await?;
        Ok((!all.0.is_empty()).then(|| all.valid(&ctx.catalog())))
    }
}

/// Timeout for each function, so that one that hangs does not block the whole mine.
const FUNCTION_TIMEOUT: Duration = Duration::from_secs(300);

/// A longer interval could overflow `Instant`.
const MAX_INTERVAL: Duration = Duration::from_secs(u32::MAX as u64);

/// Runs `mine_functions` at startup and then every `mine_interval`. Functions that a new pillar
/// adds or changes run immediately.
pub(crate) async fn run_updates(
    settings: MineSettings,
    ctx: CallContext,
    pillar_cache: PillarCache,
) {
    let MineSettings { mine_functions: configured, mine_interval, mine_enabled } = settings;
    if !mine_enabled {
        return;
    }

    let (mut pillars, mut warn_once) = (pillar_cache.subscribe(), WarnOnce::default());
    let (mut all, mut done, mut next_run) =
        (configured.clone(), Definitions::default(), Instant::now());
    loop {
        let mut problems = Vec::new();
        match pillar_cache.get().map(|pillar| configured.with_pillar(&pillar.values)) {
            Some(Ok(current)) => all = current,
            Some(Err(error)) => problems.push(format!("{error:#}")),
            None => {}
        }
        let is_due = Instant::now() >= next_run;
        let mut wanted = all.clone();
        wanted.0.retain(|name, definition| is_due || done.0.get(name) != Some(definition));
        let has_run =
            !wanted.0.is_empty() && restrictions::check_blackout(Update::NAME, &ctx).await.is_ok();
        if has_run {
            // The error may quote a pillar value, which must not be logged.
            let problem = |(name, why): (String, String)| match configured.0.contains_key(&name) {
                true => why,
                false => format!("`{name}` in pillar was not updated; mine.update says why"),
            };
            match update_entries(&ctx, &wanted, false).await {
                Ok(failures) => problems.extend(failures.into_iter().map(problem)),
                Err(error) => problems.push(format!("{error:#}")),
            }
        }
        if has_run || wanted.0.is_empty() {
            done = all.clone();
        }
        if !problems.is_empty() {
            warn_once.warn(format!("mine_functions: {}", problems.join("; ")));
        } else if is_due {
            warn_once.clear();
        }
        if is_due {
            next_run = Instant::now() + mine_interval.0.min(MAX_INTERVAL);
        }
        let _ = timeout_at(next_run, pillars.changed()).await;
    }
}

/// Sends the mine at the start of a session, since the master may have missed a change or lost its
/// disk.
pub(crate) async fn sync(paths: Paths, master: Sender<ToMaster>) {
    let (mut backoff, mut warn_once) = (Backoff::default(), WarnOnce::default());
    while let Err(error) = MineCache::new(&paths).send(&master).await {
        if let SendError::Call(CallError::Link(_) | CallError::Unsupported) = error {
            return;
        }
        warn_once.warn(format!("cannot send the mine to a master: {error:#}"));
        sleep(backoff.next_wait()).await;
    }
}

#[derive(Deserialize)]
struct Update {
    #[serde(default)]
    clear: bool,
    mine_functions: Option<Definitions>,
}

impl Function<CallContext, Return> for Update {
    const NAME: &str = "mine.update";
    const HELP: &str = "Runs the `mine_functions` of the settings and of the pillar, and returns once the \
        masters have their returns. With `clear`, all other entries are removed.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let configured = &configured(&ctx)?;
        let all = match self.mine_functions.filter(|given| !given.0.is_empty()) {
            Some(given) => Ok(given),
            None => load_definitions(&ctx).await,
        };
        let (definitions, clear) =
            all.as_ref().map_or((configured, false), |all| (all, self.clear));
        if definitions.0.is_empty() && !clear {
            return all.map(|_| Return::ok(()));
        }
        let mut failures =
            Vec::from_iter(update_entries(&ctx, definitions, clear).await?.into_values());
        failures.extend(
            all.err().map(|why| format!("the pillar's mine_functions were not run: {why:#}")),
        );
        ensure!(failures.is_empty(), failures.join("; "));
        Ok(Return::ok(true))
    }
}

#[derive(Deserialize)]
struct SendOne {
    name: String,
    args: Rest,
    kwargs: Keywords,
}

impl Function<CallContext, Return> for SendOne {
    const NAME: &str = "mine.send";
    const HELP: &str = "Runs the function `name`, or `mine_function`, and stores its return in the mine \
        under `name`, which may also be an alias from `mine_functions`. `allow_tgt` and `allow_tgt_type` say which minions may read it.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let mut call =
            Call { function: self.name.clone(), args: self.args.0, kwargs: self.kwargs.0 };
        let names_function = call.kwargs.iter().any(|(name, _)| name == "mine_function");
        let name = self.name.clone();
        let resolve = move |ctx: &BlockingContext| ctx.resolve(Kind::Modules, &name);
        if !names_function && let Err(unknown) = ctx.clone().blocking(resolve).await {
            let all = load_definitions(&ctx).await.context(unknown)?;
            call = all.resolve_alias(call)?;
        }
        let entry = MineFunction::new(call)?.evaluate(&ctx).await?;
        change(&ctx, |entries| drop(entries.insert(self.name, entry))).await
    }
}

#[derive(Deserialize)]
struct Delete {
    fun: String,
}

impl Function<CallContext, Return> for Delete {
    const NAME: &str = "mine.delete";
    const HELP: &str = "Removes one of this minion's entries from the mine.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        change(&ctx, move |entries| drop(entries.remove(&self.fun))).await
    }
}

#[derive(Deserialize)]
struct Flush {}

impl Function<CallContext, Return> for Flush {
    const NAME: &str = "mine.flush";
    const HELP: &str = "Removes all of this minion's entries from the mine.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        change(&ctx, Entries::clear).await
    }
}

fn configured(ctx: &CallContext) -> Result<Definitions> {
    Ok(ctx.settings.raw.section::<MineSettings>()?.mine_functions)
}

/// Returns the definitions from the settings and the pillar.
async fn load_definitions(ctx: &CallContext) -> Result<Definitions> {
    configured(ctx)?.with_pillar(&pillar::current(ctx, None).await?.values)
}

/// Runs the functions and stores their returns. An entry whose function fails keeps its previous
/// value, and the others are still stored. Returns the error for each failed entry.
async fn update_entries(
    ctx: &CallContext,
    all: &Definitions,
    clear: bool,
) -> Result<BTreeMap<String, String>> {
    let (mut updated, mut readers, mut failures) =
        (Entries::new(), BTreeMap::new(), BTreeMap::new());
    for (name, definition) in &all.0 {
        let evaluate = async {
            let mine_function = MineFunction::from_definition(name, definition)?;
            readers.insert(name.clone(), mine_function.readers.clone());
            mine_function.evaluate(ctx).await
        };
        let entry = timeout(FUNCTION_TIMEOUT, evaluate).await;
        match entry.unwrap_or_else(|_| Err(anyhow!("it was stopped after {FUNCTION_TIMEOUT:?}"))) {
            Ok(entry) => drop(updated.insert(name.to_string(), entry)),
            Err(error) => {
                failures.insert(name.to_string(), format!("`{name}` was not updated: {error:#}"));
            }
        }
    }
    let all = all.clone();
    change(ctx, move |entries| {
        entries.retain(|name, entry| {
            if let Some(readers) = readers.remove(name) {
                entry.readers = readers;
            }
            !clear || all.0.contains_key(name)
        });
        entries.extend(updated);
    })
    .await?;
    Ok(failures)
}

/// With `--local`, or with `file_client: local` and no `master`, the mine stays on this host.
fn is_masterless(ctx: &CallContext) -> bool {
    let settings = &ctx.settings;
    ctx.is_local() || settings.pillar.is_local() && settings.raw.values()["master"].is_null()
}

async fn change(
    ctx: &CallContext,
    edit: impl FnOnce(&mut Entries) + Send + 'static,
) -> Result<Return> {
    let cache = MineCache::new(&ctx.settings.paths);
    cache.change(edit).await?;
    if is_masterless(ctx) {
        return Ok(Return::ok(true));
    }
    let send = move |session: MasterSession| {
        let cache = cache.clone();
        async move { session.wait(cache.send(&session.sender)).await }
    };
    let sent = ctx.client().update_masters(send).await;
    sent.context("the mine was changed on the minion, which sends it when it next signs on")?;
    Ok(Return::ok(true))
}
