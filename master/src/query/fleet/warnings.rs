//! Warnings that accompany a query's result: what was omitted, and why the result may be empty.

use anyhow::Result;
use brine_runtime::daemon::blocking;
use brine_runtime::ipc::ReplySink;
use brine_runtime::spelling::counted;
use brine_wire::MinionId;

use super::{TargetQuery, abbreviated_list};
use crate::inventory::shards::QueryResult;
use crate::query::targeting::{Conflict, Resolved, hints, split_pairs};

impl TargetQuery {
    /// A job that a reaction or a custom runner starts has no client that shows warnings.
    pub(super) fn log_sql_warnings(&self) {
        for warning in &self.sql_warnings {
            tracing::warn!("in the query of a target: {warning}");
        }
    }

    /// `undecided` lists the minions whose match depends on grains that they have not sent.
    pub(super) async fn warn(
        mut self,
        undecided: &[MinionId],
        has_selected: bool,
        sink: &ReplySink,
    ) -> Result<()> {
        if self.resolver.has_no_reach() {
            return self.resolver.warn_if_no_reach(sink).await;
        }
        self.includes_hidden = false;
        for warning in &self.sql_warnings {
            sink.warn(warning.clone()).await?;
        }
        let reach = self.resolver.hosts().await?;
        let missing_grains =
            undecided.iter().filter(|it| reach.contains(it) && !self.missing_pillar.contains(*it));
        let missing_grains = abbreviated_list(missing_grains.map(MinionId::to_string));
        if !missing_grains.is_empty() {
            let why = "left out, because their grains are not yet known";
            sink.warn(format!("{why}: {missing_grains}")).await?;
        }
        if !self.missing_pillar.is_empty() {
            let readable = self.resolver.pillar_hosts().await?;
            let unreadable = self.missing_pillar.iter().filter(|it| !readable.contains(it));
            let unreadable = abbreviated_list(unreadable.map(MinionId::to_string));
            self.missing_pillar.retain(|it| readable.contains(it));
            if !unreadable.is_empty() {
                let why = "left out, because testing their pillar needs a rule for pillar.items";
                sink.warn(format!("{why}: {unreadable}")).await?;
            }
        }
        if !self.missing_pillar.is_empty() {
            let minions = abbreviated_list(self.missing_pillar.iter().map(MinionId::to_string));
            let advice = "run saltutil.refresh_pillar on them, or see the master's log";
            let why = "left out, because their pillar is not known";
            sink.warn(format!("{why}: {minions}; {advice}")).await?;
        }
        if let Some(warning) = split_pairs::warning(&self.target) {
            sink.warn(warning).await?;
        }
        if !has_selected || !hints::suspect_terms(&self.target, has_selected).is_empty() {
            for hint in blocking(move || self.hints(has_selected)).await {
                sink.warn(hint).await?;
            }
        }
        Ok(())
    }

    /// Hints are best effort: one that cannot be computed is omitted.
    fn hints(self, has_selected: bool) -> Vec<String> {
        let target = &self.target;
        let term_hints = self.resolver.registry.index().with_retries(|| {
            self.dispatch(
                |snapshot, _, _| hints::hints((&snapshot, None), target, has_selected),
                |distributed| {
                    hints::hints(
                        (&distributed.local_snapshot(), Some(&distributed)),
                        target,
                        has_selected,
                    )
                },
            )
        });
        let mut hints = term_hints.unwrap_or_default();
        if self.is_for_job && !has_selected {
            let counts = self.including_per_host().count_blocking().map(|counts| counts.by_type);
            hints.extend(counts.into_iter().flatten().map(|(rtype, count)| {
                format!(
                    "left out {} of the per-host type {rtype}; a job selects those only with \
                     T@{rtype} or an id with a / in its target",
                    counted(count, "resource")
                )
            }));
        }
        hints
    }
}

/// Warns about resources that several minions claim. Each is listed only once, so it would appear
/// to belong to the first claimant.
pub(crate) async fn warn_of_conflicts(resolved: Resolved, sink: &ReplySink) -> Result<()> {
    let names = blocking(move || conflict_names(&resolved)).await?;
    if names.is_empty() {
        return Ok(());
    }
    let warning = "claimed by several minions, so a job fails on them unless M@ picks one";
    sink.warn(format!("{warning}: {names}")).await
}

/// Lists the first few conflicts. Blocks on the disk.
pub(super) fn conflict_names(resolved: &Resolved) -> QueryResult<String> {
    let mut failure = Ok(());
    let conflicts = resolved.conflicts().map_while(|it| it.map_err(|why| failure = Err(why)).ok());
    let names = abbreviated_list(
        conflicts.map(|Conflict { rtype, id, .. }| format!("{rtype}:{id}")).fuse(),
    );
    failure.map(|()| names)
}
