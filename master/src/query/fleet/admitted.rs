//! Tells which records the targets of some rules admit: what each target selects, and the per-host
//! resources of the hosts that it selects. What a target cannot decide is not admitted.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use brine_index::{QueryCost, Selection, Snapshot};
use brine_matchers::python_regex::escape;
use brine_matchers::{Entity, Nodegroups, Target, TargetKind, TargetSpec};
use brine_wire::{MinionId, ResourceType, Scope};

use crate::cluster::membership::SyncDigest;
use crate::inventory::placement::Shard;
use crate::inventory::shards::{Filter, QueryResult, QuerySpec, ShardLimit};

/// The target of one rule.
pub(super) struct RuleTarget {
    pub(super) spec: TargetSpec,
    pub(super) target: Target,
    /// The minions that it selects by their grains or pillar.
    pub(super) minions: BTreeSet<MinionId>,
}

/// An evaluated [`Hosts`](brine_access::Hosts).
#[derive(Clone)]
pub(crate) struct Admitted {
    /// Each must have a target that admits a record.
    pub(super) clauses: Arc<[Vec<Arc<RuleTarget>>]>,
    pub(super) nodegroups: Arc<Nodegroups>,
    pub(super) sync_digest: SyncDigest,
}

/// The admitted records of one scope.
pub(crate) enum Share {
    All,
    Nothing,
    Matching(Target),
}

/// What a record of some scope must meet. Most scopes have one of a few conditions, so their
/// records are searched together.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Condition {
    Known(bool),
    /// A target, by its clause and its place in that.
    Rule(usize, usize),
    /// The id is that of a per-host resource of this minion.
    OnHost(MinionId),
    Not(Box<Condition>),
    All(Vec<Condition>),
}

impl Condition {
    fn all(parts: impl IntoIterator<Item = Self>) -> Self {
        let mut parts = Vec::from_iter(parts.into_iter().filter(|it| *it != Self::Known(true)));
        match parts.len() {
            _ if parts.contains(&Self::Known(false)) => Self::Known(false),
            0 => Self::Known(true),
            1 => parts.remove(0),
            _ => Self::All(parts),
        }
    }

    fn any(parts: impl IntoIterator<Item = Self>) -> Self {
        Self::all(parts.into_iter().map(Self::negated)).negated()
    }

    fn negated(self) -> Self {
        match self {
            Self::Known(known) => Self::Known(!known),
            Self::Not(inner) => *inner,
            other => Self::Not(other.into()),
        }
    }
}

impl RuleTarget {
    fn has(&self, minion: &MinionId) -> bool {
        let rtype = ResourceType::minion();
        self.minions.contains(minion)
            || self.target.matches(&Entity::new(minion.as_str(), &rtype, minion, None))
                == Ok(Some(true))
    }
}

impl Share {
    /// `None` if that depends on grains, and the entity has none.
    pub(crate) fn has(&self, entity: &Entity<'_>) -> Option<bool> {
        match self {
            Self::All => Some(true),
            Self::Nothing => Some(false),
            Self::Matching(target) => target.matches(entity).unwrap_or(Some(false)),
        }
    }
}

impl Admitted {
    pub(crate) fn is_all(&self) -> bool {
        self.clauses.is_empty()
    }

    pub(crate) fn contains(&self, minion: &MinionId) -> bool {
        self.clauses.iter().all(|clause| clause.iter().any(|rule| rule.has(minion)))
    }

    pub(crate) fn has_all_of(&self, scope: &Scope) -> bool {
        self.condition(scope) == Condition::Known(true)
    }

    pub(crate) fn may_have_any_of(&self, scope: &Scope) -> bool {
        self.condition(scope) != Condition::Known(false)
    }

    pub(crate) fn share(&self, scope: &Scope) -> Share {
        match self.condition(scope) {
            Condition::Known(true) => Share::All,
            Condition::Known(false) => Share::Nothing,
            condition => Share::Matching(self.target(&condition)),
        }
    }

    /// Whether a rule names the type with `T@`, so that its existence is no secret.
    pub(crate) fn names_type(&self, rtype: &ResourceType) -> bool {
        let mut rules = self.clauses.iter().flatten();
        self.is_all() || rules.any(|rule| rule.target.asks_for_type(rtype) == Some(true))
    }

    /// Returns a snapshot with only the admitted records. May read chunks.
    pub(super) fn restrict(&self, snapshot: &Snapshot) -> QueryResult<Snapshot> {
        let (everything, mut conditions) = (snapshot.select_all(), HashMap::new());
        let mut groups = HashMap::<Condition, Selection>::new();
        for run in snapshot.runs(&everything) {
            let condition =
                conditions.entry(run.scope()).or_insert_with(|| self.condition(run.scope()));
            run.add_to(groups.entry(condition.clone()).or_insert_with(|| snapshot.select_none()));
        }
        let mut admitted = snapshot.select_none();
        for (condition, docs) in groups {
            match condition {
                Condition::Known(true) => admitted |= &docs,
                Condition::Known(false) => {}
                _ => {
                    let among = snapshot.restricted_to(&docs, |_| false);
                    admitted |=
                        &among.select(&self.target(&condition), &mut QueryCost::default())?;
                }
            }
        }
        Ok(snapshot.restricted_to(&admitted, |scope| self.may_have_any_of(scope)))
    }

    fn condition(&self, scope: &Scope) -> Condition {
        if self.is_all() || scope.rtype.is_minion() {
            return Condition::Known(self.contains(&scope.minion));
        }
        let is_per_host = self.sync_digest.with_head(scope, |head| head.per_host).flatten();
        Condition::all(self.clauses.iter().enumerate().map(|(clause, rules)| {
            let any_rule = |must_ask: bool| {
                Condition::any(rules.iter().enumerate().map(|(index, rule)| {
                    // Otherwise `not db1` would admit the packages of db1.
                    if must_ask && rule.target.asks_for_type(&scope.rtype) == Some(false) {
                        return Condition::Known(false);
                    }
                    let known = rule.target.matches_scope(scope);
                    known.map_or(Condition::Rule(clause, index), Condition::Known)
                }))
            };
            let per_host = || match rules.iter().any(|rule| rule.has(&scope.minion)) {
                true => Condition::Known(true),
                false => any_rule(true),
            };
            match is_per_host {
                Some(true) => per_host(),
                Some(false) => any_rule(false),
                // An older minion does not say, nor does the history of a scope that is gone.
                None => match (per_host(), any_rule(false)) {
                    (per_host, other) if per_host == other => other,
                    (per_host, other) => {
                        let on_host = Condition::OnHost(scope.minion.clone());
                        Condition::any([
                            Condition::all([on_host.clone(), per_host]),
                            Condition::all([on_host.negated(), other]),
                        ])
                    }
                },
            }
        }))
    }

    fn target(&self, condition: &Condition) -> Target {
        match condition {
            Condition::Known(true) => Target::And(Vec::new()),
            Condition::Known(false) => Target::Or(Vec::new()),
            Condition::Rule(clause, index) => self.clauses[*clause][*index].target.clone(),
            Condition::OnHost(minion) => Target::parse(&on_host(minion), &self.nodegroups)
                .expect("an escaped id is a valid regex"),
            Condition::Not(inner) => Target::Not(self.target(inner).into()),
            Condition::All(parts) => Target::And(parts.iter().map(|it| self.target(it)).collect()),
        }
    }

    /// The same as [`target`](Self::target), for the owners of chunks.
    fn filter(&self, condition: &Condition) -> Filter {
        let of = |spec: TargetSpec| {
            Filter::Target(QuerySpec::new(&[spec], &self.nodegroups, &self.target(condition)))
        };
        match condition {
            Condition::Known(true) => Filter::And(Vec::new()),
            Condition::Known(false) => Filter::Ids(Vec::new()),
            Condition::Rule(clause, index) => of(self.clauses[*clause][*index].spec.clone()),
            Condition::OnHost(minion) => of(on_host(minion)),
            Condition::Not(inner) => Filter::Not(self.filter(inner).into()),
            Condition::All(parts) => Filter::And(parts.iter().map(|it| self.filter(it)).collect()),
        }
    }
}

impl ShardLimit for Admitted {
    fn split<'a>(&self, shards: &[Shard<'a>]) -> Vec<(Vec<Shard<'a>>, Option<Filter>)> {
        let mut groups = HashMap::<_, Vec<Shard<'a>>>::new();
        for of_scope in shards.chunk_by(|one, next| one.scope == next.scope) {
            groups.entry(self.condition(of_scope[0].scope)).or_default().extend(of_scope);
        }
        groups.remove(&Condition::Known(false));
        let with_filter = groups.into_iter().map(|(condition, shards)| {
            (shards, (condition != Condition::Known(true)).then(|| self.filter(&condition)))
        });
        with_filter.collect()
    }

    fn is_whole(&self, scope: &Scope) -> bool {
        self.has_all_of(scope)
    }
}

fn on_host(minion: &MinionId) -> TargetSpec {
    TargetSpec::new(TargetKind::Pcre, format!("{}/", escape(minion.as_str())))
}
