//! `mine.*`: returns that a minion leaves at its masters for other minions to read.

mod definitions;
mod get;
mod hoard;
mod recipe;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use brine_common::arguments::{Keywords, Rest};
use brine_common::function::Function;
use brine_common::service::Complaint;
use brine_common::transport::{Backoff, CallError, Sender};
use brine_wire::{Call, ToMaster};
use definitions::Definitions;
pub(crate) use definitions::mine_faults;
use hoard::{Entries, Hoard};
pub(crate) use recipe::MineSettings;
use recipe::Recipe;
use serde::Deserialize;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::reach::Way;
use super::{Host, HostFunction, Origin, Return, pillar, restrictions};
use crate::config::Config;
use crate::service::Minion;

pub(super) const FUNCTIONS: &[HostFunction] = &[
    HostFunction::of::<Delete>(),
    HostFunction::of::<Flush>(),
    HostFunction::of::<get::Get>(),
    HostFunction::of::<SendOne>(),
    HostFunction::of::<Update>(),
];

/// So that one function that hangs does not freeze the whole mine.
const FUNCTION_LIMIT: Duration = Duration::from_secs(300);

/// A longer one could overflow the clock.
const LONGEST_INTERVAL: Duration = Duration::from_secs(u32::MAX as u64);

/// Runs `mine_functions` now and after every `mine_interval`, for as long as the service runs. Those
/// that a new pillar adds or changes run at once.
pub(crate) async fn keep_mine_filled(minion: Minion) {
    let MineSettings { mine_functions: own, mine_interval, mine_enabled } =
        minion.config.mine.clone();
    if !mine_enabled {
        return;
    }
    let (host, held) = (Host::service(minion.clone(), Origin::Itself), minion.pillar);
    let (mut pillars, mut complaint) = (held.subscribe(), Complaint::default());
    let (mut all, mut done, mut due) = (own.clone(), Definitions::default(), Instant::now());
    loop {
        let mut problems = Vec::new();
        match held.kept().map(|pillar| own.with_pillar(&pillar.values)) {
            Some(Ok(current)) => all = current,
            Some(Err(error)) => problems.push(format!("{error:#}")),
            None => {}
        }
        let is_due = Instant::now() >= due;
        let mut wanted = all.clone();
        wanted.0.retain(|name, definition| is_due || done.0.get(name) != Some(definition));
        let has_run =
            !wanted.0.is_empty() && restrictions::check_blackout(Update::NAME, &host).await.is_ok();
        if has_run {
            // The reason may quote a value of the pillar, which goes to no log.
            let problem = |(name, why): (String, String)| match own.0.contains_key(&name) {
                true => why,
                false => format!("`{name}` in pillar was not updated; mine.update says why"),
            };
            match fill(&host, &wanted, false).await {
                Ok(failures) => problems.extend(failures.into_iter().map(problem)),
                Err(error) => problems.push(format!("{error:#}")),
            }
        }
        if has_run || wanted.0.is_empty() {
            done = all.clone();
        }
        if !problems.is_empty() {
            complaint.warn(format!("mine_functions: {}", problems.join("; ")));
        } else if is_due {
            complaint.clear();
        }
        if is_due {
            due = Instant::now() + mine_interval.0.min(LONGEST_INTERVAL);
        }
        let _ = timeout_at(due, pillars.changed()).await;
    }
}

/// Gives the mine to the master of a new session, which may have missed a change or lost its disk.
pub(crate) async fn offer_mine(config: Arc<Config>, master: Sender<ToMaster>) {
    let (mut backoff, mut complaint) = (Backoff::default(), Complaint::default());
    while let Err(error) = Hoard::of(&config).send(&master).await {
        if let Some(CallError::Link(_) | CallError::Unsupported) = error.downcast_ref() {
            return;
        }
        complaint.warn(format!("cannot give the mine to a master: {error:#}"));
        sleep(backoff.next_wait()).await;
    }
}

#[derive(Deserialize)]
struct Update {
    #[serde(default)]
    clear: bool,
    mine_functions: Option<Definitions>,
}

impl Function<Host, Return> for Update {
    const NAME: &str = "mine.update";
    const HELP: &str = "Runs the `mine_functions` of the settings and of the pillar, and returns once the \
        masters have their returns. With `clear`, all other entries are removed.";

    async fn run(self, host: Host) -> Result<Return> {
        let own = &host.config.mine.mine_functions;
        let all = match self.mine_functions.filter(|given| !given.0.is_empty()) {
            Some(given) => Ok(given),
            None => defined(&host).await,
        };
        let (definitions, clear) = all.as_ref().map_or((own, false), |all| (all, self.clear));
        if definitions.0.is_empty() && !clear {
            return all.map(|_| Return::ok(()));
        }
        let mut failures = Vec::from_iter(fill(&host, definitions, clear).await?.into_values());
        failures.extend(all.err().map(|why| format!("the pillar's were not run: {why:#}")));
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

impl Function<Host, Return> for SendOne {
    const NAME: &str = "mine.send";
    const HELP: &str = "Runs the function `name`, or `mine_function`, and leaves its return in the mine \
        under `name`, which may also be an alias from `mine_functions`. `allow_tgt` and `allow_tgt_type` say which minions may read it.";

    async fn run(self, host: Host) -> Result<Return> {
        let mut call =
            Call { function: self.name.clone(), args: self.args.0, kwargs: self.kwargs.0 };
        let names_function = call.kwargs.iter().any(|(name, _)| name == "mine_function");
        if !names_function && let Err(unknown) = super::find(&self.name) {
            let all = defined(&host).await.context(unknown)?;
            call = all.resolve_alias(call)?;
        }
        let entry = Recipe::new(call)?.make(&host).await?;
        change(&host, |entries| drop(entries.insert(self.name, entry))).await
    }
}

#[derive(Deserialize)]
struct Delete {
    fun: String,
}

impl Function<Host, Return> for Delete {
    const NAME: &str = "mine.delete";
    const HELP: &str = "Removes one of this minion's entries from the mine.";

    async fn run(self, host: Host) -> Result<Return> {
        change(&host, move |entries| drop(entries.remove(&self.fun))).await
    }
}

#[derive(Deserialize)]
struct Flush {}

impl Function<Host, Return> for Flush {
    const NAME: &str = "mine.flush";
    const HELP: &str = "Removes all of this minion's entries from the mine.";

    async fn run(self, host: Host) -> Result<Return> {
        change(&host, Entries::clear).await
    }
}

/// Those of the settings and of the pillar.
async fn defined(host: &Host) -> Result<Definitions> {
    host.config.mine.mine_functions.with_pillar(&pillar::current(host, None).await?.values)
}

/// An entry that cannot be made keeps its last value, and the others are stored all the same. Returns
/// the reason for each such entry.
async fn fill(host: &Host, all: &Definitions, clear: bool) -> Result<BTreeMap<String, String>> {
    let (mut made, mut readers, mut failures) = (Entries::new(), BTreeMap::new(), BTreeMap::new());
    for (name, definition) in &all.0 {
        let make = async {
            let recipe = Recipe::defined(name, definition)?;
            readers.insert(name.clone(), recipe.readers.clone());
            recipe.make(host).await
        };
        let entry = timeout(FUNCTION_LIMIT, make).await;
        match entry.unwrap_or_else(|_| Err(anyhow!("it was stopped after {FUNCTION_LIMIT:?}"))) {
            Ok(entry) => drop(made.insert(name.to_string(), entry)),
            Err(error) => {
                failures.insert(name.to_string(), format!("`{name}` was not updated: {error:#}"));
            }
        }
    }
    let all = all.clone();
    change(host, move |entries| {
        entries.retain(|name, entry| {
            if let Some(readers) = readers.remove(name) {
                entry.readers = readers;
            }
            !clear || all.0.contains_key(name)
        });
        entries.extend(made);
    })
    .await?;
    Ok(failures)
}

/// With `--local`, or with `file_client: local` and no `master`, the mine stays on this host.
fn is_masterless(host: &Host) -> bool {
    let config = &host.config;
    host.is_local() || config.pillar.is_local() && config.settings.values()["master"].is_null()
}

async fn change(host: &Host, edit: impl FnOnce(&mut Entries) + Send + 'static) -> Result<Return> {
    let hoard = Hoard::of(&host.config);
    hoard.change(edit).await?;
    if is_masterless(host) {
        return Ok(Return::ok(true));
    }
    let send = move |way: Way| {
        let hoard = hoard.clone();
        async move { way.wait(hoard.send(&way.sender)).await }
    };
    let told = host.tell_masters(send).await;
    told.context("the mine was changed on the minion, which sends it when it next signs on")?;
    Ok(Return::ok(true))
}
