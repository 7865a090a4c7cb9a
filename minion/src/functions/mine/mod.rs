//! `mine.*`: returns that a minion leaves at its masters for other minions to read.

mod get;
mod hoard;
mod recipe;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use brine_common::arguments::{Keywords, Rest};
use brine_common::function::Function;
use brine_common::service::Complaint;
use brine_common::transport::{Backoff, CallError, Sender};
use brine_wire::{Call, ToMaster};
use hoard::{Entries, Hoard};
pub(crate) use recipe::MineSettings;
use recipe::{Recipe, Recipes};
use serde::Deserialize;
use tokio::time::{sleep, timeout};

use super::reach::Way;
use super::{Host, HostFunction, Origin, Return};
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

/// Runs `mine_functions` now and after every `mine_interval`, for as long as the service runs.
pub(crate) async fn keep_mine_filled(minion: Minion) {
    let MineSettings { mine_functions, mine_interval, mine_enabled } = minion.config.mine.clone();
    let (host, mut complaint) = (Host::service(minion, Origin::Itself), Complaint::default());
    if !mine_enabled || mine_functions.0.is_empty() {
        return;
    }
    loop {
        match fill(&host, &mine_functions, false).await {
            Ok(()) => complaint.clear(),
            Err(error) => complaint.warn(format!("mine_functions: {error:#}")),
        }
        sleep(mine_interval.0).await;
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
    mine_functions: Option<Recipes>,
}

impl Function<Host, Return> for Update {
    const NAME: &str = "mine.update";
    const HELP: &str = "Runs `mine_functions`, and returns once the masters have their returns. With \
        `clear`, all other entries are removed.";

    async fn run(self, host: Host) -> Result<Return> {
        let recipes = self.mine_functions.as_ref().unwrap_or(&host.config.mine.mine_functions);
        if recipes.0.is_empty() && !self.clear {
            return Ok(Return::ok(()));
        }
        fill(&host, recipes, self.clear).await.map(|()| Return::ok(true))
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
        under `name`. `allow_tgt` and `allow_tgt_type` say which minions may read it.";

    async fn run(self, host: Host) -> Result<Return> {
        let call = Call { function: self.name.clone(), args: self.args.0, kwargs: self.kwargs.0 };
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

/// An entry whose function fails keeps its last value, and the others are stored all the same.
async fn fill(host: &Host, Recipes(recipes): &Recipes, clear: bool) -> Result<()> {
    let (mut made, mut failures) = (Entries::new(), Vec::new());
    for (name, recipe) in recipes {
        let entry = timeout(FUNCTION_LIMIT, recipe.make(host)).await;
        match entry.unwrap_or_else(|_| Err(anyhow!("it was stopped after {FUNCTION_LIMIT:?}"))) {
            Ok(entry) => drop(made.insert(name.clone(), entry)),
            Err(error) => failures.push(format!("`{name}` was not updated: {error:#}")),
        }
    }
    let recipes = recipes.clone();
    change(host, move |entries| {
        entries.retain(|name, entry| {
            let Some(recipe) = recipes.get(name) else { return !clear };
            entry.readers.clone_from(&recipe.readers);
            true
        });
        entries.extend(made);
    })
    .await?;
    ensure!(failures.is_empty(), failures.join("; "));
    Ok(())
}

async fn change(host: &Host, edit: impl FnOnce(&mut Entries) + Send + 'static) -> Result<Return> {
    let hoard = Hoard::of(&host.config);
    hoard.change(edit).await?;
    let send = move |way: Way| {
        let hoard = hoard.clone();
        async move { way.wait(hoard.send(&way.sender)).await }
    };
    let told = host.tell_masters(send).await;
    told.context("the mine was changed on the minion, which sends it when it next signs on")?;
    Ok(Return::ok(true))
}
