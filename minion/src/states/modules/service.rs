//! `service.running`, `dead`, `enabled` and `disabled`

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use brine_wire::value::{Map, json};
use serde::Deserialize;

use crate::states::{Context, Outcome, State, StateFunction};
use crate::system::services::{Action, Activity, Boot, ServiceName, Services, services};

pub(super) const STATES: &[StateFunction] = &[
    StateFunction::of::<Running>(),
    StateFunction::of::<Dead>(),
    StateFunction::of::<Enabled>(),
    StateFunction::of::<Disabled>(),
];

#[derive(Deserialize)]
struct Running {
    name: ServiceName,
    enable: Option<bool>,
    #[serde(default)]
    init_delay: Delay,
    #[serde(default)]
    no_block: bool,
    #[serde(default)]
    unmask: bool,
    #[serde(default)]
    reload: bool,
    #[serde(default)]
    force: bool,
    #[serde(default)]
    full_restart: bool,
}

impl State for Running {
    const NAME: &str = "service.running";
    const HELP: &str =
        "Starts a service. What it watches restarts it, or with `reload` reloads it.";
    const REACT: Option<fn(Self, &Context<'_>) -> Result<Outcome>> = Some(Self::renew);

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let service = Service::new(&self.name, context)?.paced(self.init_delay, self.no_block);
        let name = &self.name;
        if let Some(outcome) = service.offline().or(service.missing("started", false)?) {
            return Ok(outcome);
        }
        let must_unmask = self.unmask && service.manager.is_masked(name)?;
        let unmasked = must_unmask.then(|| {
            service.change("unmasked", true, || service.manager.act(Action::Unmask, name))
        });
        let started = match service.activity()? {
            Activity::Running => {
                Outcome::unchanged(format!("The service {name} is already running"))
            }
            _ => service.bring(&[Action::Start], "started", true),
        };
        let outcome = match unmasked {
            Some(unmasked) => join(unmasked, started),
            None => started,
        };
        service.also_at_boot(outcome, self.enable)
    }
}

impl Running {
    fn renew(self, context: &Context<'_>) -> Result<Outcome> {
        let service = Service::new(&self.name, context)?.paced(self.init_delay, self.no_block);
        if let Some(outcome) = service.offline() {
            return Ok(outcome);
        }
        let (actions, done): (&[_], _) = match self {
            _ if service.activity()? != Activity::Running => (&[Action::Start], "started"),
            Self { reload: true, force: true, .. } => (&[Action::ForceReload], "reloaded"),
            Self { reload: true, .. } => (&[Action::Reload], "reloaded"),
            Self { full_restart: true, .. } => (&[Action::Stop, Action::Start], "fully restarted"),
            _ => (&[Action::Restart], "restarted"),
        };
        Ok(service.bring(actions, done, true))
    }
}

#[derive(Deserialize)]
struct Dead {
    name: ServiceName,
    enable: Option<bool>,
    #[serde(default)]
    init_delay: Delay,
    #[serde(default)]
    no_block: bool,
}

impl State for Dead {
    const NAME: &str = "service.dead";
    const HELP: &str = "Stops a service.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let service = Service::new(&self.name, context)?.paced(self.init_delay, self.no_block);
        if let Some(outcome) = service.offline().or(service.missing("stopped", true)?) {
            return Ok(outcome);
        }
        let outcome = match service.activity()? {
            Activity::Stopped => {
                Outcome::unchanged(format!("The service {} is already dead", self.name))
            }
            _ => service.bring(&[Action::Stop], "stopped", false),
        };
        service.also_at_boot(outcome, self.enable)
    }
}

#[derive(Deserialize)]
struct Enabled {
    name: ServiceName,
}

impl State for Enabled {
    const NAME: &str = "service.enabled";
    const HELP: &str = "Has a service start at boot, and does not start it.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let service = Service::new(&self.name, context)?;
        service.missing("enabled", false)?.map_or_else(|| service.at_boot(true), Ok)
    }
}

#[derive(Deserialize)]
struct Disabled {
    name: ServiceName,
}

impl State for Disabled {
    const NAME: &str = "service.disabled";
    const HELP: &str = "Keeps a service from starting at boot, and does not stop it.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let service = Service::new(&self.name, context)?;
        if !service.manager.is_available(&self.name)? {
            return Ok(Outcome::unchanged(service.not_available()));
        }
        service.at_boot(false)
    }
}

/// How long a service is given before it is looked at again.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(try_from = "f64")]
struct Delay(Duration);

impl TryFrom<f64> for Delay {
    type Error = anyhow::Error;

    fn try_from(seconds: f64) -> Result<Self> {
        let length = Duration::try_from_secs_f64(seconds).ok();
        length.map(Self).context("expected a number of seconds, 0 or more")
    }
}

struct Service<'a> {
    name: &'a ServiceName,
    context: &'a Context<'a>,
    manager: Box<dyn Services + 'a>,
    delay: Delay,
    no_block: bool,
}

impl<'a> Service<'a> {
    fn new(name: &'a ServiceName, context: &'a Context<'a>) -> Result<Self> {
        let manager = services(context.work)?;
        Ok(Self { name, context, manager, delay: Delay::default(), no_block: false })
    }

    fn paced(self, delay: Delay, no_block: bool) -> Self {
        Self { delay, no_block, ..self }
    }

    fn activity(&self) -> Result<Activity> {
        self.manager.activity(self.name)
    }

    fn offline(&self) -> Option<Outcome> {
        let warning = format!("{} was left as it is: no service manager is running", self.name);
        let outcome = Outcome::unchanged("The service manager is offline");
        self.manager.is_offline().then_some(Outcome { warnings: vec![warning], ..outcome })
    }

    fn not_available(&self) -> String {
        format!("The named service {} is not available", self.name)
    }

    /// The outcome if there is no such service. In test mode an earlier state may yet bring it.
    fn missing(&self, done: &str, is_fine: bool) -> Result<Option<Outcome>> {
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
    fn bring(&self, actions: &[Action], done: &str, running: bool) -> Outcome {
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

    fn at_boot(&self, enable: bool) -> Result<Outcome> {
        let name = self.name;
        let (action, wanted, done) = match enable {
            true => (Action::Enable, Boot::Enabled, "enabled"),
            false => (Action::Disable, Boot::Disabled, "disabled"),
        };
        Ok(match self.manager.boot(name)? {
            boot if boot == wanted => {
                Outcome::unchanged(format!("Service {name} is already {done}"))
            }
            Boot::Fixed => Outcome::unchanged(format!(
                "Service {name} starts when something needs it, and cannot be {done}"
            )),
            _ => self.change(done, true, || {
                self.manager.act(action, name)?;
                ensure!(self.manager.boot(name)? == wanted, "the command had no effect");
                Ok(())
            }),
        })
    }

    fn also_at_boot(&self, outcome: Outcome, enable: Option<bool>) -> Result<Outcome> {
        let Some(enable) = enable else { return Ok(outcome) };
        Ok(join(outcome, self.at_boot(enable)?))
    }
}

/// The outcome of two steps. The worse result counts.
fn join(first: Outcome, second: Outcome) -> Outcome {
    let result = match (first.result, second.result) {
        (Some(false), _) | (_, Some(false)) => Some(false),
        (first, second) => first.and(second),
    };
    let comment = format!("{}\n{}", first.comment, second.comment);
    Outcome { result, comment, ..first }.with(second.changes)
}
