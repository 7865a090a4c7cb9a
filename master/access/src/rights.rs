//! What one principal may do at this moment.

use std::sync::Arc;

use brine_matchers::Nodegroups;
use brine_runtime::arguments::compound;
use brine_runtime::terminal::sanitize;
use brine_wire::Call;
use brine_wire::value::Value;

use crate::patterns::BarredPattern;
use crate::rule::{Kind, Rule, Subject};
use crate::{Denied, Hosts, Perms};

/// What a runner or a wheel function requires of its caller.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// Any rule at all.
    SignedIn,
    /// `@runner` or `@wheel` is enough, because the function gives nobody more than they have.
    Granted,
    /// A rule that names the function or its module, or full rights.
    Named,
    /// `.*` on all hosts, `@runner` and `@wheel`.
    Full,
}

#[derive(Debug, Clone)]
pub struct Rights {
    /// The rules within a layer add up, and every layer must admit a request. A user's rules are
    /// one layer, and the `perms` of a token are another. A layer with full rights is left out.
    layers: Vec<Vec<Perms>>,
    pub(crate) barred_functions: Option<Arc<[BarredPattern]>>,
    pub(crate) is_barred_from_jobs: bool,
}

impl Rights {
    pub fn full() -> Self {
        Self { layers: Vec::new(), barred_functions: None, is_barred_from_jobs: false }
    }

    pub fn none() -> Self {
        Self::full().within(Vec::new())
    }

    /// Keeps what one of the lists admits too.
    pub fn within(mut self, layer: Vec<Perms>) -> Self {
        let everything =
            [Subject::AllHosts, Subject::Every(Kind::Runner), Subject::Every(Kind::Wheel)];
        if !everything.iter().all(|it| rules(&layer).any(|rule| rule.admits_everything_of(it))) {
            self.layers.push(layer);
        }
        self
    }

    /// `publisher_acl_blacklist` applies to the jobs of those with full rights too.
    pub fn is_full(&self) -> bool {
        self.layers.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.layers.iter().any(|layer| rules(layer).next().is_none())
    }

    /// The rules in Salt's form: the token's if it has any, and else the user's.
    pub fn shown(&self) -> Vec<Value> {
        match self.layers.last() {
            Some(layer) => rules(layer).map(|rule| rule.text.clone()).collect(),
            None => [".*", "@runner", "@wheel", "@jobs"].map(Value::from).into(),
        }
    }

    /// The hosts on which any function may run.
    pub fn reach(&self) -> Hosts {
        let mut hosts = Hosts::all();
        for layer in &self.layers {
            hosts.narrow(rules(layer).filter(|rule| rule.is_for_jobs()));
        }
        hosts
    }

    /// The hosts on which a job may make this call. A compound call needs each of its functions.
    pub fn hosts_for(&self, call: &Call) -> Hosts {
        if self.is_barred(call) {
            return Hosts::none();
        }
        let mut hosts = Hosts::all();
        if !self.is_full() {
            for call in simple_calls(call) {
                for layer in &self.layers {
                    hosts.narrow(rules(layer).filter(|rule| rule.admits_job(&call)));
                }
            }
        }
        hosts
    }

    /// For a call without arguments.
    pub fn hosts_for_function(&self, function: &str) -> Hosts {
        self.hosts_for(&bare_call(function))
    }

    /// Whether `publisher_acl_blacklist` refuses this job.
    pub fn is_barred(&self, call: &Call) -> bool {
        let is_listed = |patterns: &Arc<[BarredPattern]>| {
            call.function.split(',').any(|name| patterns.iter().any(|it| it.matches(name)))
        };
        self.is_barred_from_jobs || self.barred_functions.as_ref().is_some_and(is_listed)
    }

    pub fn runner(&self, call: &Call, need: Need) -> Result<(), Denied> {
        self.on_master(Kind::Runner, call, need)
    }

    pub fn wheel(&self, call: &Call, need: Need) -> Result<(), Denied> {
        self.on_master(Kind::Wheel, call, need)
    }

    /// For a call without arguments.
    pub fn may_run(&self, runner: &str, need: Need) -> bool {
        self.runner(&bare_call(runner), need).is_ok()
    }

    /// For a call without arguments.
    pub fn may_wheel(&self, function: &str) -> bool {
        self.wheel(&bare_call(function), Need::Granted).is_ok()
    }

    fn on_master(&self, kind: Kind, call: &Call, need: Need) -> Result<(), Denied> {
        let admits = |must_name| {
            let admits = |rule: &Rule| rule.admits_on_master(kind, call, must_name);
            self.layers.iter().all(|layer| rules(layer).any(admits))
        };
        let is_admitted = match need {
            Need::SignedIn => !self.is_empty(),
            Need::Granted => admits(false),
            Need::Named => admits(true),
            Need::Full => self.is_full(),
        };
        if is_admitted {
            return Ok(());
        }
        let name = format!("{:.100}", sanitize(&call.function).to_string());
        Err(Denied(match (need, kind) {
            (Need::Full, _) => format!("{name} needs full rights: `.*`, `@runner` and `@wheel`"),
            (Need::Named, _) if admits(false) => {
                format!("{name} needs full rights, or a rule that names it or its module")
            }
            (_, Kind::Runner) => format!("no rule admits this call of the runner {name}"),
            (_, Kind::Wheel) => format!("no rule admits this call of the wheel function {name}"),
        }))
    }
}

impl Perms {
    /// Fails unless a user with `rights` may give these to a token.
    pub fn check_for(&self, rights: &Rights, nodegroups: &Nodegroups) -> anyhow::Result<()> {
        self.check_given(rights.hosts_for_function("pillar.items") == rights.reach(), nodegroups)
    }

    /// The rules that admit a function of this job on their targets.
    pub fn admitting_job(&self, call: &Call) -> Vec<&Rule> {
        let calls = simple_calls(call);
        self.0.iter().filter(|rule| calls.iter().any(|call| rule.admits_job(call))).collect()
    }

    pub fn admitting_runner(&self, call: &Call) -> Vec<&Rule> {
        self.0.iter().filter(|rule| rule.admits_on_master(Kind::Runner, call, false)).collect()
    }

    pub fn admitting_wheel(&self, call: &Call) -> Vec<&Rule> {
        self.0.iter().filter(|rule| rule.admits_on_master(Kind::Wheel, call, false)).collect()
    }
}

fn rules(layer: &[Perms]) -> impl Iterator<Item = &Rule> {
    layer.iter().flat_map(|perms| perms.0.iter())
}

fn simple_calls(call: &Call) -> Vec<Call> {
    compound::split(call).unwrap_or_else(|| vec![call.clone()])
}

fn bare_call(function: &str) -> Call {
    Call { function: function.into(), ..Call::default() }
}
