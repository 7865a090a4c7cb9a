//! Tables of functions that users call by name: a minion's functions and a master's runners.

use std::pin::Pin;

use anyhow::{Result, anyhow};
use brine_wire::Call;
use serde::de::DeserializeOwned;

use crate::{arguments, spelling};

/// A callable function, implemented on the struct of its arguments. It runs in a `Context`.
pub trait Function<Context, Output>: DeserializeOwned + 'static {
    const NAME: &'static str;
    const HELP: &'static str;

    fn run(self, context: Context) -> impl Future<Output = Result<Output>> + Send;
}

/// The future of a function whose arguments are bound.
pub type FunctionFuture<Output> = Pin<Box<dyn Future<Output = Result<Output>> + Send>>;

/// A function's entry in a [`Table`].
pub struct FunctionDef<Context, Output> {
    pub name: &'static str,
    help: &'static str,
    parameters: fn() -> &'static [&'static str],
    start: fn(&Call, Context) -> Result<FunctionFuture<Output>>,
}

impl<Context: 'static, Output: 'static> FunctionDef<Context, Output> {
    pub const fn of<F: Function<Context, Output>>() -> Self {
        Self {
            name: F::NAME,
            help: F::HELP,
            parameters: arguments::names::<F>,
            start: |call, context| Ok(Box::pin(arguments::bind::<F>(call)?.run(context))),
        }
    }

    /// What the function does, and the names of its arguments.
    pub fn documentation(&self) -> String {
        documentation(self.help, (self.parameters)())
    }
}

pub fn documentation(help: &str, parameters: &[&str]) -> String {
    match parameters {
        [] => help.to_owned(),
        names => format!("{help}\nArguments: {}", names.join(", ")),
    }
}

/// All functions of one kind, as one slice per module.
pub struct Table<Context: 'static, Output: 'static>(
    pub &'static [&'static [FunctionDef<Context, Output>]],
);

impl<Context, Output> Table<Context, Output> {
    pub fn entries(&self) -> impl Iterator<Item = &'static FunctionDef<Context, Output>> {
        self.0.iter().copied().flatten()
    }

    pub fn find(&self, name: &str) -> Result<&'static FunctionDef<Context, Output>> {
        self.entries().find(|entry| entry.name == name).ok_or_else(|| {
            match spelling::nearest(name, self.entries().map(|entry| entry.name)) {
                Some(nearest) => anyhow!("'{name}' is not available. Did you mean {nearest}?"),
                None => anyhow!("'{name}' is not available."),
            }
        })
    }

    /// Finds the function and binds its arguments. An error here means that nothing has run.
    pub fn start(&self, call: &Call, context: Context) -> Result<FunctionFuture<Output>> {
        (self.find(&call.function)?.start)(call, context)
    }
}

/// The names of the minion's built-in execution modules.
pub const MINION_MODULES: [&str; 29] = [
    "beacons", "cmd", "config", "cp", "cron", "disk", "doctor", "environ", "event", "file", "git",
    "grains", "group", "log", "match", "mine", "network", "pillar", "pkg", "plan", "saltutil",
    "schedule", "service", "slsutil", "state", "status", "sys", "test", "user",
];
