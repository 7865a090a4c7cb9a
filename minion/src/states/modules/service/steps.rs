//! The steps that make up the service states. Each has its own outcome.

use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use brine_states::Outcome;
use brine_system::Exec;
use brine_system::services::{
    Action, Activity, MaskScope, Requirement, ServiceManager, ServiceName, services,
};
use brine_wire::value::{Map, json};
use serde::Deserialize;

use crate::states::table::Context;

/// The `init_delay` argument: how long to wait before checking a service's status again.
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
    pub(super) manager: Box<dyn ServiceManager + 'a>,
    delay: Delay,
    no_block: bool,
}

impl<'a> Service<'a> {
    pub(super) fn new(name: &'a ServiceName, context: &'a Context<'a>) -> Result<Self> {
        let manager = services(context.host)?;
        Ok(Self { name, context, manager, delay: Delay::default(), no_block: false })
    }

    pub(super) fn with_timing(self, delay: Delay, no_block: bool) -> Self {
        Self { delay, no_block, ..self }
    }

    pub(super) fn activity(&self) -> Result<Activity> {
        self.manager.activity(self.name)
    }

    pub(super) fn is_masked(&self) -> Result<bool> {
        Ok(self.manager.is_masked(self.name, MaskScope::Persistent)?
            || self.manager.is_masked(self.name, MaskScope::Runtime)?)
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

    /// Returns an outcome if the service does not exist. In test mode an earlier state may still
    /// add it.
    pub(super) fn missing(&self, done: &str, missing_is_ok: bool) -> Result<Option<Outcome>> {
        Ok(if self.manager.is_available(self.name)? {
            None
        } else if self.context.test {
            let comment = format!("{}; if this run adds it, it is {done}", self.not_available());
            Some(Outcome::would_change(comment, Map::new()))
        } else if missing_is_ok {
            Some(Outcome::unchanged(self.not_available()))
        } else {
            Some(Outcome::failed(self.not_available()))
        })
    }

    /// Runs an action on the service, and reports `value` as its change.
    fn change(&self, done: &str, value: bool, act: impl FnOnce() -> Result<()>) -> Outcome {
        let name = &**self.name;
        if self.context.test {
            return Outcome::would_change(
                format!("Service {name} is set to be {done}"),
                Map::new(),
            );
        }
        match act() {
            Ok(()) => Outcome::changed(format!("Service {name} was {done}"), json!({name: value})),
            Err(error) => Outcome::failed(format!("Service {name} was not {done}: {error:#}")),
        }
    }

    /// Runs `actions`, then checks that the service is running or stopped as `running` requires.
    pub(super) fn transition(&self, actions: &[Action], done: &str, running: bool) -> Outcome {
        self.change(done, running, || {
            for (index, &action) in actions.iter().enumerate() {
                if self.no_block && index + 1 == actions.len() {
                    self.manager.perform_no_block(action, self.name)?;
                } else {
                    self.manager.perform(action, self.name)?;
                }
            }
            self.context.host.sleep(self.delay.0)?;
            let runs = self.activity()? == Activity::Running;
            let problem = if runs { "it still runs" } else { "it does not stay running" };
            ensure!(self.no_block || runs == running, problem);
            Ok(())
        })
    }

    /// Returns `None` if the service is not masked in any of `scopes`.
    pub(super) fn unmask(&self, scopes: &[MaskScope]) -> Result<Option<Outcome>> {
        let (name, mut masked) = (self.name, Vec::new());
        for &scope in scopes {
            match self.manager.unmask_requirement(name, scope)? {
                Requirement::Change => masked.push(Action::Unmask(scope)),
                Requirement::Impossible(why) => bail!("Service {name} cannot be unmasked: {why}"),
                Requirement::Satisfied | Requirement::OnDemand => {}
            }
        }
        let unmask = || masked.iter().try_for_each(|&action| self.manager.perform(action, name));
        Ok((!masked.is_empty()).then(|| self.change("unmasked", true, unmask)))
    }

    pub(super) fn set_enabled(&self, enable: bool) -> Result<Outcome> {
        let name = self.name;
        let (action, done) = match enable {
            true => (Action::Enable, "enabled"),
            false => (Action::Disable, "disabled"),
        };
        let requirement = match !enable && self.was_deleted_while_enabled()? {
            true => Requirement::Change,
            false => self.manager.boot_requirement(name, enable)?,
        };
        Ok(match requirement {
            Requirement::Satisfied => {
                Outcome::unchanged(format!("Service {name} is already {done}"))
            }
            Requirement::OnDemand => Outcome::unchanged(format!(
                "Service {name} starts when something needs it, and cannot be {done}"
            )),
            Requirement::Impossible(why) => {
                Outcome::failed(format!("Service {name} cannot be {done}: {why}"))
            }
            Requirement::Change => self.change(done, true, || {
                self.manager.perform(action, name)?;
                let remaining = self.manager.boot_requirement(name, enable)?;
                ensure!(
                    matches!(remaining, Requirement::Satisfied | Requirement::OnDemand),
                    "the command had no effect"
                );
                Ok(())
            }),
        })
    }

    pub(super) fn then_set_enabled(&self, outcome: Outcome, enable: Option<bool>) -> Outcome {
        let Some(enable) = enable else { return outcome };
        let failed = |error| Outcome::failed(format!("{error:#}"));
        join(outcome, self.set_enabled(enable).unwrap_or_else(failed))
    }
}

/// Combines the outcomes of two steps. The worse result wins.
pub(super) fn join(first: Outcome, second: Outcome) -> Outcome {
    let result = match (first.result, second.result) {
        (Some(false), _) | (_, Some(false)) => Some(false),
        (first, second) => first.and(second),
    };
    let comment = format!("{}\n{}", first.comment, second.comment);
    Outcome { result, comment, ..first }.with_changes(second.changes)
}
