//! Functions that users call by name: a minion's functions and a master's runners.

use std::borrow::Cow;
use std::pin::Pin;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use anyhow::{Result, anyhow};
use brine_wire::Call;
use brine_wire::value::Value;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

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

    /// Binds the arguments. An error here means that nothing has run.
    pub fn start(&self, call: &Call, context: Context) -> Result<FunctionFuture<Output>> {
        (self.start)(call, context)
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
        let found = self.entries().find(|entry| entry.name == name);
        found.ok_or_else(|| not_available(name, self.entries().map(|entry| entry.name)))
    }

    /// Finds the function and binds its arguments. An error here means that nothing has run.
    pub fn start(&self, call: &Call, context: Context) -> Result<FunctionFuture<Output>> {
        (self.find(&call.function)?.start)(call, context)
    }
}

/// A set of functions that is filled at run time. Clones share the entries, which are sorted by name.
pub struct Registry<Context: 'static, Output: 'static>(Arc<RwLock<Vec<Entry<Context, Output>>>>);

/// Nearly all functions are static, and take no allocation of their own.
enum Entry<Context: 'static, Output: 'static> {
    Static(&'static FunctionDef<Context, Output>),
    Dynamic(Arc<Dynamic<Context, Output>>),
}

type Start<Context, Output> =
    dyn Fn(&Call, Context) -> Result<FunctionFuture<Output>> + Send + Sync;

struct Dynamic<Context, Output> {
    name: Cow<'static, str>,
    documentation: Box<dyn Fn() -> String + Send + Sync>,
    start: Box<Start<Context, Output>>,
}

impl<Context, Output> Entry<Context, Output> {
    fn name(&self) -> &str {
        match self {
            Self::Static(function) => function.name,
            Self::Dynamic(function) => &function.name,
        }
    }
}

impl<Context: 'static, Output: 'static> Registry<Context, Output> {
    /// Adds a function, or replaces the one of that name. `start` binds the arguments, and must
    /// leave all other work to its future. `documentation` is only called when a user asks for it.
    pub fn insert(
        &self,
        name: impl Into<Cow<'static, str>>,
        documentation: impl Fn() -> String + Send + Sync + 'static,
        start: impl Fn(&Call, Context) -> Result<FunctionFuture<Output>> + Send + Sync + 'static,
    ) {
        self.put(Entry::Dynamic(Arc::new(Dynamic {
            name: name.into(),
            documentation: Box::new(documentation),
            start: Box::new(start),
        })));
    }

    pub fn add(&self, function: &'static FunctionDef<Context, Output>) {
        self.put(Entry::Static(function));
    }

    fn put(&self, entry: Entry<Context, Output>) {
        let mut entries = self.0.write().unwrap_or_else(PoisonError::into_inner);
        match entries.binary_search_by_key(&entry.name(), Entry::name) {
            Ok(position) => entries[position] = entry,
            Err(position) => entries.insert(position, entry),
        }
    }

    /// Adds a function that receives a clone of `handle` with its context.
    pub fn add_with<F, Handle>(&self, handle: Handle)
    where
        F: Function<(Context, Handle), Output>,
        Handle: Clone + Send + Sync + 'static,
    {
        self.insert(
            F::NAME,
            || documentation(F::HELP, arguments::names::<F>()),
            move |call, context| {
                Ok(Box::pin(arguments::bind::<F>(call)?.run((context, handle.clone()))))
            },
        );
    }

    /// Removes the functions whose names `keeps` refuses.
    pub fn retain(&self, keeps: &dyn Fn(&str) -> bool) {
        self.0.write().unwrap_or_else(PoisonError::into_inner).retain(|it| keeps(it.name()));
    }

    pub fn contains(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// Fails if there is no such function. The error suggests a similar name.
    pub fn ensure_contains(&self, name: &str) -> Result<()> {
        self.find(name).map(drop)
    }

    /// The names, in sorted order.
    pub fn names(&self) -> Vec<String> {
        self.entries().iter().map(|entry| entry.name().to_owned()).collect()
    }

    /// What a function does, and the names of its arguments.
    pub fn documentation(&self, name: &str) -> Option<String> {
        Some(match self.get(name)? {
            Entry::Static(function) => function.documentation(),
            Entry::Dynamic(function) => (function.documentation)(),
        })
    }

    /// Finds the function and binds its arguments. An error here means that nothing has run.
    pub fn start(&self, call: &Call, context: Context) -> Result<FunctionFuture<Output>> {
        match self.find(&call.function)? {
            Entry::Static(function) => (function.start)(call, context),
            Entry::Dynamic(function) => (function.start)(call, context),
        }
    }

    fn find(&self, name: &str) -> Result<Entry<Context, Output>> {
        self.get(name).ok_or_else(|| not_available(name, self.entries().iter().map(Entry::name)))
    }

    fn get(&self, name: &str) -> Option<Entry<Context, Output>> {
        let entries = self.entries();
        Some(match &entries[entries.binary_search_by_key(&name, Entry::name).ok()?] {
            Entry::Static(function) => Entry::Static(*function),
            Entry::Dynamic(function) => Entry::Dynamic(function.clone()),
        })
    }

    fn entries(&self) -> RwLockReadGuard<'_, Vec<Entry<Context, Output>>> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<Context, Output> Default for Registry<Context, Output> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<Context, Output> Clone for Registry<Context, Output> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// The error for an unknown name, which suggests the nearest `known` one.
pub fn not_available<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> anyhow::Error {
    match spelling::nearest(name, known) {
        Some(nearest) => anyhow!("'{name}' is not available. Did you mean {nearest}?"),
        None => anyhow!("'{name}' is not available."),
    }
}

/// A function's result. A nonzero `retcode` is a failure.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Return {
    pub value: Value,
    pub retcode: i32,
}

impl Return {
    pub fn ok(value: impl Into<Value>) -> Self {
        Self { value: value.into(), retcode: 0 }
    }

    pub fn failure(text: String) -> Self {
        Self { value: text.into(), retcode: 1 }
    }
}
