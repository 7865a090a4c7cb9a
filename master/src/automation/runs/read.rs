//! Lists, shows and follows runs, whichever member owns them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use brine_matchers::Pattern;
use brine_runtime::cli::UsageError;
use brine_runtime::ipc::NotFound;
use brine_runtime::locked::Locked;
use brine_wire::minion::jobs::Jid;
use brine_wire::value::{Value, text};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::Runs;
use super::record::Record;
use super::run::Run;
use super::store::Stored;
use super::view::{RunList, RunQuery, RunView};
use crate::cluster::ownership::Owner;

const MAX_PAGE_RUNS: usize = 10_000;

/// How often another member's run is fetched again.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// The least time between two views of a run on this master.
const MIN_INTERVAL: Duration = Duration::from_millis(10);

/// Yields a run's view whenever it has changed.
pub(crate) struct Follower {
    runs: Runs,
    jid: Jid,
    /// The run, while this master executes it.
    owned: Option<(Arc<Run>, watch::Receiver<()>)>,
    stored: Option<Stored>,
    last: Option<RunView>,
}

pub(super) fn no_such_run(jid: Jid) -> NotFound {
    NotFound(format!("there is no run {jid}; one that has ended is kept for keep_jobs_seconds"))
}

impl Runs {
    /// With `only_of`, it lists that account's runs.
    pub(crate) async fn list(&self, query: RunQuery, only_of: Option<&str>) -> Result<RunList> {
        let cursor = query.cursor.as_deref().map(str::parse::<Jid>).transpose();
        let cursor = cursor.map_err(|_| UsageError("the cursor is not one of runs".into()))?;
        let [user, name] = [&query.user, &query.name].map(|it| it.as_deref().map(Pattern::glob));
        let matches = |glob: &Option<Pattern>, text: &str| {
            glob.as_ref().is_none_or(|glob| glob.matches(text).unwrap_or(false))
        };
        let mut list = RunList { runs: Vec::new(), next: None };
        for (jid, head) in self.store.heads().await?.into_iter().rev() {
            let mut summary = match self.owned(jid) {
                Some(run) => run.view().summary,
                None => head.summary,
            };
            if cursor.is_some_and(|cursor| jid >= cursor)
                || query.since.is_some_and(|since| jid.0 < since.0)
                || only_of.is_some_and(|account| account != head.account)
                || query.status.is_some_and(|status| status != summary.status)
                || !matches(&user, &summary.user)
                || !matches(&name, &summary.name)
            {
                continue;
            }
            if list.runs.len() == query.limit.clamp(1, MAX_PAGE_RUNS) {
                list.next = list.runs.last().map(|last| last.jid.clone());
                break;
            }
            if !summary.status.has_ended() && summary.reason.is_none() {
                summary.reason = self.absence(head.owner);
            }
            list.runs.push(summary);
        }
        Ok(list)
    }

    /// With `only_of`, another account's run does not exist.
    pub(crate) async fn follow(&self, jid: Jid, only_of: Option<&str>) -> Result<Follower> {
        let mut follower =
            Follower { runs: self.clone(), jid, owned: None, stored: None, last: None };
        if let Some(account) = only_of {
            let owner = match self.owned(jid) {
                Some(run) => run.principal.account(),
                None => {
                    follower.stored.insert(self.load(jid, None).await?).record.principal.account()
                }
            };
            if owner != account {
                return Err(no_such_run(jid).into());
            }
        }
        Ok(follower)
    }

    /// Waits for the end of a run, and gives the return of `state.orchestrate`.
    pub(crate) async fn answer(&self, jid: Jid) -> Result<Value> {
        let mut follower = self.follow(jid, None).await?;
        while !follower.next().await?.summary.status.has_ended() {}
        Ok(text::decode(follower.answer())?)
    }

    /// Whether the run exists and has not ended.
    pub(crate) async fn is_active(&self, jid: Jid) -> Result<bool> {
        Ok(self.find(jid).await?.is_some_and(|record| record.end.is_none()))
    }

    /// Fails if an unreachable member may have it.
    pub(super) async fn find(&self, jid: Jid) -> Result<Option<Record>> {
        match self.load(jid, None).await {
            Err(error) if error.is::<NotFound>() => Ok(None),
            loaded => Ok(Some(loaded?.record)),
        }
    }

    /// The run as the reachable members have it.
    pub(super) async fn load(&self, jid: Jid, earlier: Option<Stored>) -> Result<Stored> {
        let fetched = self.store.fetch(jid).await;
        match self.store.read(jid, earlier).await? {
            Some(stored) => Ok(stored),
            None => Err(fetched.err().unwrap_or_else(|| no_such_run(jid).into())),
        }
    }

    fn absence(&self, owner: Owner) -> Option<String> {
        let is_reachable = self.ownership.is_local(owner)
            || self.cluster.with_view(|view| view.is_reachable(owner.store));
        (!is_reachable).then(|| "its master is unreachable".into())
    }
}

impl Follower {
    /// The first view comes at once.
    pub(crate) async fn next(&mut self) -> Result<RunView> {
        loop {
            if self.last.is_some() {
                self.wait().await;
            }
            let view = self.current().await?;
            if self.last.as_ref() != Some(&view) {
                return Ok(self.last.insert(view).clone());
            }
        }
    }

    /// The return of a run whose last view has ended, as text.
    pub(crate) fn answer(&self) -> String {
        let answer = match (&self.owned, &self.stored) {
            (Some((run, _)), _) => {
                run.state.locked().record.end.as_ref().map(|end| end.answer.clone())
            }
            (None, Some(stored)) => stored.record.end.as_ref().map(|end| end.answer.clone()),
            (None, None) => None,
        };
        answer.unwrap_or_default()
    }

    async fn wait(&mut self) {
        match &mut self.owned {
            Some((_, changed)) => {
                let _ = tokio::join!(
                    sleep(MIN_INTERVAL),
                    timeout(POLL_INTERVAL * 5, changed.changed())
                );
            }
            None => sleep(POLL_INTERVAL).await,
        }
    }

    async fn current(&mut self) -> Result<RunView> {
        self.owned = self.runs.owned(self.jid).map(|run| (run.clone(), run.changed.subscribe()));
        if let Some((run, _)) = &self.owned {
            let view = run.view();
            // Whoever is told of the end may stop the master, or resume the run on another.
            if !view.summary.status.has_ended() || run.commit().await.is_ok() {
                return Ok(view);
            }
            self.owned = None;
        }
        let stored = self.runs.load(self.jid, self.stored.take()).await?;
        let view = stored.record.view(&stored.progress, self.runs.absence(stored.record.owner));
        self.stored = Some(stored);
        Ok(view)
    }
}
