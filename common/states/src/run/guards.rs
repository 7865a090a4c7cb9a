//! The guards `onlyif`, `unless` and `creates`, which are evaluated just before their state runs.

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::python;
use brine_wire::Call;
use brine_wire::value::{Key, Map, Value};

use super::slots;
use crate::compile::Chunk;
use crate::runtime::Runtime;
use crate::state::Outcome;

/// The state arguments that also apply to its guards' commands.
pub(super) const OPTIONS: &[&str] =
    &["cwd", "env", "prepend_path", "runas", "shell", "success_retcodes", "timeout", "umask"];

pub(crate) struct Guards {
    onlyif: Vec<Condition>,
    unless: Vec<Condition>,
    creates: Vec<String>,
    options: Map,
    /// The execution functions that the guards and their slots call.
    pub(crate) functions: Vec<String>,
}

enum Condition {
    Fixed(bool),
    Command(String),
    Function { name: String, args: Vec<Value>, kwargs: Map, get_return: Option<String> },
}

impl Guards {
    pub(super) fn new(
        chunk: &Chunk,
        (onlyif, unless, creates): (Vec<Value>, Vec<Value>, Vec<String>),
        excluded: &[String],
        runtime: &dyn Runtime,
    ) -> Result<Self> {
        let read = |name: &str, all: Vec<Value>| {
            // As in Salt, an empty map does not keep the state from running.
            all.into_iter()
                .filter(|it| !matches!(it, Value::Object(map) if map.is_empty()))
                .map(Condition::parse)
                .collect::<Result<_>>()
                .with_context(|| format!("in `{name}`"))
        };
        // In a `user` state, `shell` is the login shell.
        let is_option = |name: &Key| {
            OPTIONS.contains(&name.as_str())
                && !excluded.iter().any(|it| name == it)
                && (chunk.module != "user" || name != "shell")
        };
        let options = chunk.arguments.iter().filter(|(name, _)| is_option(name));
        let options = options.filter(|(_, value)| !value.is_null());
        let options: Map = options.map(|(name, value)| (name.clone(), value.clone())).collect();
        let has_command = onlyif.iter().chain(&unless).any(Value::is_string);
        let options = if has_command { options } else { Map::new() };
        if has_command && !options.values().any(slots::has_slot) {
            runtime.check_command_options(&options)?;
        }
        let (onlyif, unless): (Vec<_>, Vec<_>) = (read("onlyif", onlyif)?, read("unless", unless)?);
        let mut functions = slots::functions(&creates.as_slice().into())?;
        let mut arguments = Vec::from_iter(options.values());
        for condition in onlyif.iter().chain(&unless) {
            if let Condition::Function { name, args, kwargs, .. } = condition {
                functions.push(name.clone());
                arguments.extend(args.iter().chain(kwargs.values()));
            }
        }
        for argument in arguments {
            functions.extend(slots::functions(argument)?);
        }
        Ok(Self { onlyif, unless, creates, options, functions })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.onlyif.is_empty() && self.unless.is_empty() && self.creates.is_empty()
    }

    /// Returns the state's outcome if a guard skips it. A condition that cannot be evaluated is an
    /// error.
    pub(super) fn evaluate(&self, runtime: &dyn Runtime, test: bool) -> Result<Option<Outcome>> {
        let mut options = self.options.clone();
        for (name, value) in options.iter_mut() {
            *value = slots::resolve_named(name, value, runtime, test)?;
        }
        let guards = [
            ("onlyif", &self.onlyif, false, "onlyif condition is false"),
            ("unless", &self.unless, true, "unless condition is true"),
        ];
        for (name, conditions, skips_if, why) in guards {
            match all_hold(conditions, runtime, &options) {
                Ok(holds) if holds == skips_if && !conditions.is_empty() => {
                    return Ok(Some(Outcome::unchanged(why)));
                }
                Ok(_) => {}
                Err(error) if test && !runtime.can_satisfy_command_options(&options) => {
                    let comment = format!(
                        "`{name}` cannot be run yet, and fails the state unless an earlier one \
                         changes that: {error:#}"
                    );
                    return Ok(Some(Outcome::would_change(comment, Value::Null)));
                }
                Err(error) => return Err(error.context(format!("`{name}` could not be run"))),
            }
        }
        let resolve = |path: &String| slots::resolve(&path.as_str().into(), runtime);
        let creates = self.creates.iter().map(|path| resolve(path).map(|it| python::text(&it)));
        let creates = creates.collect::<Result<Vec<_>>>().context("in `creates`")?;
        let mut is_created = !creates.is_empty();
        for path in &creates {
            is_created = is_created && runtime.path_exists(path).context("in `creates`")?;
        }
        Ok(is_created.then(|| Outcome::unchanged(format!("{} exists", creates.join(", ")))))
    }
}

fn all_hold(conditions: &[Condition], runtime: &dyn Runtime, options: &Map) -> Result<bool> {
    for condition in conditions {
        if !condition.holds(runtime, options)? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Returns the arguments with their slots resolved.
fn resolve_all(arguments: &Map, runtime: &dyn Runtime) -> Result<Map> {
    arguments.iter().map(|(name, value)| Ok((name, slots::resolve(value, runtime)?))).collect()
}

impl Condition {
    fn parse(written: Value) -> Result<Self> {
        Ok(match written {
            Value::Bool(holds) => Self::Fixed(holds),
            Value::String(command) => {
                // The slot's value would be run by a shell.
                ensure!(!slots::is_slot(&command), "a slot cannot be a command; use `fun`");
                Self::Command(command)
            }
            Value::Object(mut kwargs) => {
                let name = python::text(&kwargs.remove("fun").context("a map needs `fun`")?);
                let args = match kwargs.remove("args") {
                    Some(Value::Array(args)) => args,
                    one => Vec::from_iter(one),
                };
                let get_return = kwargs.remove("get_return").map(|path| python::text(&path));
                Self::Function { name, args, kwargs, get_return }
            }
            _ => bail!("expected a command, or a map with `fun`"),
        })
    }

    fn holds(&self, runtime: &dyn Runtime, options: &Map) -> Result<bool> {
        match self {
            Self::Fixed(holds) => Ok(*holds),
            Self::Command(command) => runtime.command_succeeds(command, options),
            Self::Function { name, args, kwargs, get_return } => {
                let args = args.iter().map(|it| slots::resolve(it, runtime).map(Into::into));
                let (args, kwargs) = (args.collect::<Result<_>>()?, resolve_all(kwargs, runtime)?);
                let answer = runtime.call_as_condition(&Call {
                    function: name.clone(),
                    args,
                    kwargs: kwargs.into_iter().map(|(k, v)| (k.into(), v.into())).collect(),
                })?;
                let value = match get_return {
                    Some(path) => path.split(':').try_fold(&answer.value, brine_matchers::walk),
                    None => Some(&answer.value),
                };
                Ok(answer.retcode == 0 && value.is_some_and(python::is_true))
            }
        }
    }
}
