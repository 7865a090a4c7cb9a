//! The steps that the service states are made of. Each has an outcome of its own.

use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use brine_wire::value::{Map, json};
use serde::Deserialize;

use crate::states::{Context, Outcome};
use crate::system::services::{Action, Activity, Need, Scope, ServiceName, Services, services};

/// How long a service is given before it is looked at again.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(try_from = "f64")]
pub(super) struct Delay(Duration);

impl TryFrom<f64> for Delay {
    type Error = anyhow::Error;

    fn try_from(seconds: f64) -> Result<Self> {
        let length = Duration::try_from_secs_f64(seconds).ok();
        length.map(Self).context("expected a number of seconds, 0 or more")
    }
}

pub(super) struct Service<'a> {
    name: &'a ServiceName,
    context: &'a Context<'a>,
    pub(super) manager: Box<dyn Services + 'a>,
    delay: Delay,
    no_block: bool,
}

impl<'a> Service<'a> {
    pub(super) fn new(name: &'a ServiceName, context: &'a Context<'a>) -> Result<Self> {
        let manager = services(context.work)?;
        Ok(Self { name, context, manager, delay: Delay::default(), no_block: false })
    }

    pub(super) fn paced(self, delay: Delay, no_block: bool) -> Self {
        Self { delay, no_block, ..self }
    }

    pub(super) fn activity(&self) -> Result<Activity> {
        self.manager.activity(self.name)
    }

    pub(super) fn is_masked(&self) -> Result<bool> {
        Ok(self.manager.is_masked(self.name, Scope::Persistent)?
            || self.manager.is_masked(self.name, Scope::Runtime)?)
    }

    pub(super) fn was_deleted_while_enabled(&self) -> Result<bool> {
        self.manager.was_deleted_while_enabled(self.name)
    }

    pub(super) fn offline(&self) -> Option<Outcome> {
        let warning = format!("{} was left as it is: no service manager is running", self.name);
        let outcome = Outcome::unchanged("The service manager is offline");
        self.manager.is_offline().then_some(Outcome { warnings: vec![warning], ..outcome })
    }

    pub(super) fn not_available(&self) -> String {
        format!("The named service {} is not available", self.name)
    }

    /// The outcome if there is no such service. In test mode an earlier state may yet bring it.
    pub(super) fn missing(&self, done: &str, is_fine: bool) -> Result<Option<Outcome>> {
        Ok(if self.manager.is_available(self.name)? {
            None
        } else if self.context.test {
            let comment = format!("{}; if this run adds it, it is {done}", self.not_available());
            Some(Outcome::would(comment, Map::new()))
        } else if is_fine {
            Some(Outcome::unchanged(self.not_available()))
        } else {
            Some(Outcome::failed(self.not_available()))
        })
    }

    /// Does something to the service, and reports `value` as its change.
    fn change(&self, done: &str, value: bool, act: impl FnOnce() -> Result<()>) -> Outcome {
        let name = &**self.name;
        if self.context.test {
            return Outcome::would(format!("Service {name} is set to be {done}"), Map::new());
        }
        match act() {
            Ok(()) => Outcome::changed(format!("Service {name} was {done}"), json!({name: value})),
            Err(error) => Outcome::failed(format!("Service {name} was not {done}: {error:#}")),
        }
    }

    /// Acts, and sees to it that the service then runs, or does not.
    pub(super) fn bring(&self, actions: &[Action], done: &str, running: bool) -> Outcome {
        self.change(done, running, || {
            for (index, &action) in actions.iter().enumerate() {
                if self.no_block && index + 1 == actions.len() {
                    self.manager.begin(action, self.name)?;
                } else {
                    self.manager.act(action, self.name)?;
                }
            }
            self.context.work.sleep(self.delay.0)?;
            let runs = self.activity()? == Activity::Running;
            let problem = if runs { "it still runs" } else { "it does not stay running" };
            ensure!(self.no_block || runs == running, problem);
            Ok(())
        })
    }

    /// `None` if it has no mask in those scopes.
    pub(super) fn unmask(&self, scopes: &[Scope]) -> Result<Option<Outcome>> {
        let (name, mut masked) = (self.name, Vec::new());
        for &scope in scopes {
            match self.manager.need_to_unmask(name, scope)? {
                Need::Change => masked.push(Action::Unmask(scope)),
                Need::Impossible(why) => bail!("Service {name} cannot be unmasked: {why}"),
                Need::Nothing | Need::OnDemand => {}
            }
        }
        let unmask = || masked.iter().try_for_each(|&action| self.manager.act(action, name));
        Ok((!masked.is_empty()).then(|| self.change("unmasked", true, unmask)))
    }

    pub(super) fn at_boot(&self, enable: bool) -> Result<Outcome> {
        let name = self.name;
        let (action, done) = match enable {
            true => (Action::Enable, "enabled"),
            false => (Action::Disable, "disabled"),
        };
        let need = match !enable && self.was_deleted_while_enabled()? {
            true => Need::Change,
            false => self.manager.need_at_boot(name, enable)?,
        };
        Ok(match need {
            Need::Nothing => Outcome::unchanged(format!("Service {name} is already {done}")),
            Need::OnDemand => Outcome::unchanged(format!(
                "Service {name} starts when something needs it, and cannot be {done}"
            )),
            Need::Impossible(why) => {
                Outcome::failed(format!("Service {name} cannot be {done}: {why}"))
            }
            Need::Change => self.change(done, true, || {
                self.manager.act(action, name)?;
                let left = self.manager.need_at_boot(name, enable)?;
                ensure!(
                    matches!(left, Need::Nothing | Need::OnDemand),
                    "the command had no effect"
                );
                Ok(())
            }),
        })
    }

    pub(super) fn also_at_boot(&self, outcome: Outcome, enable: Option<bool>) -> Outcome {
        let Some(enable) = enable else { return outcome };
        let failed = |error| Outcome::failed(format!("{error:#}"));
        join(outcome, self.at_boot(enable).unwrap_or_else(failed))
    }
}

/// The outcome of two steps. The worse result counts.
pub(super) fn join(first: Outcome, second: Outcome) -> Outcome {
    let result = match (first.result, second.result) {
        (Some(false), _) | (_, Some(false)) => Some(false),
        (first, second) => first.and(second),
    };
    let comment = format!("{}\n{}", first.comment, second.comment);
    Outcome { result, comment, ..first }.with(second.changes)
}
