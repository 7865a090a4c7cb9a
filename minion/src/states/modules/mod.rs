//! The state functions, with one file for each state module.

mod cmd;
mod cron;
mod event;
mod file;
mod git;
mod grains;
mod group;
mod module;
mod pkg;
mod pkgrepo;
mod plan;
mod service;
mod test;
mod user;

use anyhow::{Result, anyhow};
use brine_runtime::spelling;
pub(super) use file::ensure_no_self_source;
pub(super) use module::called_functions;

use super::StateFunction;

const STATES: &[&[StateFunction]] = &[
    cmd::STATES,
    cron::STATES,
    event::STATES,
    file::STATES,
    git::STATES,
    grains::STATES,
    group::STATES,
    module::STATES,
    pkg::STATES,
    pkgrepo::STATES,
    plan::STATES,
    service::STATES,
    test::STATES,
    user::STATES,
];

pub(crate) fn functions() -> impl Iterator<Item = &'static StateFunction> {
    STATES.iter().copied().flatten()
}

pub(super) fn find(name: &str) -> Result<&'static StateFunction> {
    functions().find(|function| function.name == name).ok_or_else(|| {
        match spelling::nearest(name, functions().map(|function| function.name)) {
            Some(nearest) => anyhow!("State '{name}' is not available. Did you mean {nearest}?"),
            None => anyhow!("State '{name}' is not available."),
        }
    })
}

/// Declares a `wait` state, which does nothing when applied, and runs another state when a watched
/// state changes.
macro_rules! waiting {
    ($type:ident($other:ty), $name:literal, $help:literal) => {
        #[derive(serde::Deserialize)]
        #[serde(transparent)]
        struct $type($other);

        impl State for $type {
            const NAME: &str = $name;
            const HELP: &str = $help;
            const REACT: Option<fn(Self, &Context<'_>) -> Result<Outcome>> =
                Some(|waiting, context| waiting.0.apply(context));

            fn apply(self, _: &Context<'_>) -> Result<Outcome> {
                Ok(Outcome::unchanged(""))
            }

            fn check(&self) -> Result<()> {
                self.0.check()
            }
        }
    };
}
use waiting;
