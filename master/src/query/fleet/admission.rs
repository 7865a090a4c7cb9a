//! Checks the hosts and resources that a job's target resolved to against the targets of its
//! user's rules.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Result, bail};
use brine_access::{Denied, Hosts, Rights};
use brine_matchers::{Names, Target, TargetKind, TargetSpec, Term, Test};
use brine_runtime::daemon::blocking;
use brine_runtime::terminal::sanitize;
use brine_wire::{Call, ResourceType, Scope};

use super::{Resolver, TargetQuery};
use crate::query::targeting::Resolved;

/// Hosts and resources, by the scope in which a job would run them.
#[derive(Clone, Default)]
pub(crate) struct Unadmitted(BTreeMap<Scope, BTreeSet<String>>);

impl Unadmitted {
    pub(crate) async fn of(resolved: Resolved) -> Result<(Resolved, Self)> {
        blocking(move || {
            let mut all = Self::default();
            for entity in resolved.iter() {
                let entity = entity?;
                all.0.entry(entity.scope.clone()).or_default().insert(entity.id);
            }
            Ok((resolved, all))
        })
        .await
    }

    pub(crate) fn count(&self) -> usize {
        self.0.values().map(BTreeSet::len).sum()
    }

    /// Each as `id` or `type:id`.
    pub(crate) fn labels(&self) -> impl Iterator<Item = String> {
        self.0.iter().flat_map(|(scope, ids)| {
            ids.iter().map(move |id| match scope.rtype.is_minion() {
                true => id.clone(),
                false => format!("{}:{id}", scope.rtype),
            })
        })
    }
}

impl<'a> FromIterator<(&'a Scope, &'a str)> for Unadmitted {
    fn from_iter<T: IntoIterator<Item = (&'a Scope, &'a str)>>(targets: T) -> Self {
        let mut all = Self::default();
        for (scope, id) in targets {
            all.0.entry(scope.clone()).or_default().insert(id.to_owned());
        }
        all
    }
}

impl Resolver {
    /// Passes `resolved` on if the rules admit `call` on all of it. The job must run on exactly that.
    pub(crate) async fn admit(
        &self,
        rights: &Rights,
        call: &Call,
        resolved: Resolved,
    ) -> Result<Resolved> {
        if rights.hosts_for(call).is_all() {
            return Ok(resolved);
        }
        let (resolved, all) = Unadmitted::of(resolved).await?;
        self.admit_listed(rights, call, all).await.map(|()| resolved)
    }

    /// Like [`admit`](Self::admit), for targets that were resolved earlier.
    pub(crate) async fn admit_listed(
        &self,
        rights: &Rights,
        call: &Call,
        all: Unadmitted,
    ) -> Result<()> {
        if self.outside(&rights.hosts_for(call), all).await?.count() > 0 {
            bail!(Denied(format!(
                "the target has hosts or resources on which no rule admits this call of {:.100}",
                &*sanitize(&call.function)
            )));
        }
        Ok(())
    }

    /// What the first clause that does not admit `all` leaves of it.
    pub(crate) async fn outside(&self, hosts: &Hosts, all: Unadmitted) -> Result<Unadmitted> {
        for clause in hosts.clauses() {
            let mut left = all.clone();
            // A reaction's job takes the first collector of a resource, connected or not.
            for prefers_connected in [true, false] {
                for target in clause {
                    left = self.without_admitted(left, target, prefers_connected).await?;
                }
            }
            if left.count() > 0 {
                return Ok(left);
            }
        }
        Ok(Unadmitted::default())
    }

    /// Removes what a rule's compound target admits: what a job with that target would run on, and
    /// the per-host resources of those hosts. What the target cannot decide is not admitted.
    pub(crate) async fn without_admitted(
        &self,
        mut left: Unadmitted,
        target: &str,
        prefers_connected: bool,
    ) -> Result<Unadmitted> {
        let spec = TargetSpec::new(TargetKind::Compound, target);
        // A token's rule may name a nodegroup that has since been removed.
        let (false, Ok(mut query)) =
            (left.0.is_empty(), TargetQuery::new(&spec, &self.unlimited()))
        else {
            return Ok(left);
        };
        let (mut names, mut per_host) = (Names::default(), BTreeSet::new());
        for (scope, ids) in &left.0 {
            for id in ids {
                names.insert(&scope.rtype, id);
            }
            // An older minion does not say which of its types are per-host.
            let flag = self.sync_digest.with_head(scope, |head| head.per_host).flatten();
            if flag != Some(false) && !scope.rtype.is_minion() {
                names.insert(&ResourceType::minion(), scope.minion.as_str());
                per_host.insert(scope.clone());
            }
        }
        // The names keep the work in proportion to the job, however much the rule selects.
        let rule = query.target.clone();
        let names = Target::Term(Term { text: String::new(), test: Test::Names(Arc::new(names)) });
        query.target = Target::And(vec![names, query.target]);
        query.prefers_connected = prefers_connected;
        let (_, selected) = query.execute(TargetQuery::select_and_read_ids).await?;
        blocking(move || {
            let is_per_host = |scope: &Scope, id: &str| {
                let rest = id.strip_prefix(scope.minion.as_str());
                per_host.contains(scope) && rest.is_some_and(|rest| rest.starts_with('/'))
            };
            let mut hosts = BTreeSet::new();
            for entity in selected.iter() {
                let entity = entity?;
                let Scope { minion, rtype } = entity.scope;
                if rtype.is_minion() {
                    hosts.insert(minion.clone());
                }
                // Otherwise `not db1` would admit the packages of db1.
                let is_meant =
                    !is_per_host(entity.scope, &entity.id) || rule.asks_for(&entity.id, rtype)?;
                if is_meant && let Some(ids) = left.0.get_mut(entity.scope) {
                    ids.remove(&entity.id);
                }
            }
            left.0.retain(|scope, ids| {
                ids.retain(|id| !(is_per_host(scope, id) && hosts.contains(&scope.minion)));
                !ids.is_empty()
            });
            Ok(left)
        })
        .await
    }
}
