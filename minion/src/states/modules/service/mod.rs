//! The `service.running`, `service.dead`, `service.enabled` and `service.disabled` states, and
//! those of [`masks`].

mod masks;
mod steps;

use anyhow::Result;
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::services::{Action, Activity, MaskScope, ServiceName};
use serde::Deserialize;

use crate::exec::BlockingContext;
use crate::exec::arguments::Flag;
use crate::states::table::{Context, states};
use steps::{Delay, Service, join};

states!(Running, Dead, Enabled, Disabled, masks::Masked, masks::Unmasked);

/// Salt acts on these, or for `enabled` fails. It ignores others, such as `restart` and, with
/// systemd, `sig`.
const EXTRA: ExtraArguments =
    ExtraArguments::IgnoredExcept(&["beacon", "enabled", "root", "runas", "umask"]);

#[derive(Deserialize)]
struct Running {
    name: ServiceName,
    enable: Option<Flag>,
    #[serde(default)]
    init_delay: Delay,
    #[serde(default)]
    no_block: bool,
    #[serde(default)]
    unmask: bool,
    #[serde(default)]
    unmask_runtime: bool,
    #[serde(default)]
    reload: Flag,
    #[serde(default)]
    force: Flag,
    #[serde(default)]
    full_restart: Flag,
}

impl State<BlockingContext> for Running {
    const NAME: &str = "service.running";
    const HELP: &str =
        "Starts a service. A change in a watched state restarts it, or with `reload` reloads it.";
    const EXTRA: ExtraArguments = EXTRA;
    const REACT: Option<fn(Self, &Context<'_>) -> Result<Outcome>> =
        Some(|state, context| state.restart_or_reload(context));

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let service =
            Service::new(&self.name, context)?.with_timing(self.init_delay, self.no_block);
        let name = &self.name;
        if let Some(outcome) = service.offline().or(service.missing("started", false)?) {
            return Ok(outcome);
        }
        let scopes = MaskScope::to_remove(self.unmask, self.unmask_runtime);
        let was_running = service.activity()? == Activity::Running;
        let unmasked = match service.unmask(scopes)? {
            // While the service is masked, the remaining steps can be neither run nor predicted.
            Some(outcome) if outcome.result != Some(true) => return Ok(outcome),
            unmasked => unmasked,
        };
        let started = match was_running {
            true => Outcome::unchanged(format!("The service {name} is already running")),
            false if service.is_masked()? => Outcome::failed(format!(
                "Service {name} is masked; `unmask: True` removes the mask"
            )),
            false => service.transition(&[Action::Start], "started", true),
        };
        let outcome = unmasked.into_iter().fold(started, |started, it| join(it, started));
        let outcome = service.then_set_enabled(outcome, self.enable.map(|it| it.0));
        // The engine skips the watch action of a state that changed or failed. Here that came only
        // from enabling or unmasking, and the running service still has to be restarted or
        // reloaded.
        let must_react = was_running && !context.changed.is_empty();
        if must_react && (outcome.has_changes() || outcome.has_failed()) {
            return Ok(join(outcome, self.restart_or_reload(context)?));
        }
        Ok(outcome)
    }
}

impl Running {
    fn restart_or_reload(&self, context: &Context<'_>) -> Result<Outcome> {
        let service =
            Service::new(&self.name, context)?.with_timing(self.init_delay, self.no_block);
        if let Some(outcome) = service.offline() {
            return Ok(outcome);
        }
        let (actions, done): (&[_], _) = match self {
            _ if service.activity()? != Activity::Running => (&[Action::Start], "started"),
            Self { reload: Flag(true), force: Flag(true), .. } => {
                (&[Action::ForceReload], "reloaded")
            }
            Self { reload: Flag(true), .. } => (&[Action::Reload], "reloaded"),
            Self { full_restart: Flag(true), .. } => {
                (&[Action::Stop, Action::Start], "fully restarted")
            }
            _ => (&[Action::Restart], "restarted"),
        };
        Ok(service.transition(actions, done, true))
    }
}

#[derive(Deserialize)]
struct Dead {
    name: ServiceName,
    enable: Option<Flag>,
    #[serde(default)]
    init_delay: Delay,
    #[serde(default)]
    no_block: bool,
}

impl State<BlockingContext> for Dead {
    const NAME: &str = "service.dead";
    const HELP: &str = "Stops a service.";
    const EXTRA: ExtraArguments = EXTRA;
    const REACT: Option<fn(Self, &Context<'_>) -> Result<Outcome>> = Some(Self::apply);

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let service =
            Service::new(&self.name, context)?.with_timing(self.init_delay, self.no_block);
        if let Some(outcome) = service.offline() {
            return Ok(outcome);
        } else if let Some(outcome) = service.missing("stopped", true)? {
            let disables =
                matches!(self.enable, Some(Flag(false))) && service.was_deleted_while_enabled()?;
            return Ok(service.then_set_enabled(outcome, disables.then_some(false)));
        }
        let outcome = match service.activity()? {
            Activity::Stopped => {
                Outcome::unchanged(format!("The service {} is already dead", self.name))
            }
            _ => service.transition(&[Action::Stop], "stopped", false),
        };
        Ok(service.then_set_enabled(outcome, self.enable.map(|it| it.0)))
    }
}

#[derive(Deserialize)]
struct Enabled {
    name: ServiceName,
    #[serde(default)]
    unmask: bool,
    #[serde(default)]
    unmask_runtime: bool,
    /// Does not check first that the service exists.
    #[serde(default)]
    skip_verify: bool,
}

impl State<BlockingContext> for Enabled {
    const NAME: &str = "service.enabled";
    const HELP: &str = "Enables a service at boot, without starting it.";
    const EXTRA: ExtraArguments = EXTRA;

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let service = Service::new(&self.name, context)?;
        if !self.skip_verify
            && let Some(outcome) = service.missing("enabled", false)?
        {
            return Ok(outcome);
        }
        match service.unmask(MaskScope::to_remove(self.unmask, self.unmask_runtime))? {
            None => service.set_enabled(true),
            Some(unmasked) if unmasked.result != Some(true) => Ok(unmasked),
            Some(unmasked) => Ok(service.then_set_enabled(unmasked, Some(true))),
        }
    }
}

#[derive(Deserialize)]
struct Disabled {
    name: ServiceName,
}

impl State<BlockingContext> for Disabled {
    const NAME: &str = "service.disabled";
    const HELP: &str = "Disables a service at boot, without stopping it.";
    const EXTRA: ExtraArguments = EXTRA;

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let service = Service::new(&self.name, context)?;
        if !service.manager.is_available(&self.name)? && !service.was_deleted_while_enabled()? {
            return Ok(Outcome::unchanged(service.not_available()));
        }
        service.set_enabled(false)
    }
}
