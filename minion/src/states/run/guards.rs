//! `onlyif`, `unless` and `creates`, which are asked just before their state would run.

use std::path::Path;

use anyhow::{Context, Result, bail};
use brine_common::python;
use brine_wire::Call;
use brine_wire::value::{Key, Map, Value};

use crate::functions::Work;
use crate::states::Outcome;
use crate::states::compile::Chunk;

/// The arguments of a state that its guards' commands run with.
pub(super) const OPTIONS: &[&str] =
    &["cwd", "env", "prepend_path", "runas", "shell", "success_retcodes", "timeout", "umask"];

pub(in crate::states) struct Guards {
    onlyif: Vec<Condition>,
    unless: Vec<Condition>,
    creates: Vec<String>,
    options: Map,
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
        left_out: &[String],
    ) -> Result<Self> {
        let read = |name: &str, all: Vec<Value>| {
            all.into_iter()
                .map(Condition::read)
                .collect::<Result<_>>()
                .with_context(|| format!("in `{name}`"))
        };
        // The `shell` of a user is theirs to log in with.
        let is_option = |name: &Key| {
            OPTIONS.contains(&name.as_str())
                && !left_out.iter().any(|it| name == it)
                && (chunk.module != "user" || name != "shell")
        };
        let options = chunk.arguments.iter().filter(|(name, _)| is_option(name));
        let options = options.filter(|(_, value)| !value.is_null());
        let options: Map = options.map(|(name, value)| (name.clone(), value.clone())).collect();
        if onlyif.iter().chain(&unless).any(Value::is_string) {
            Work::check_shell_options(&options)?;
        }
        Ok(Self {
            onlyif: read("onlyif", onlyif)?,
            unless: read("unless", unless)?,
            creates,
            options,
        })
    }

    /// The minion's functions that they call.
    pub(in crate::states) fn functions(&self) -> impl Iterator<Item = &str> {
        self.onlyif.iter().chain(&self.unless).filter_map(|condition| match condition {
            Condition::Function { name, .. } => Some(name.as_str()),
            _ => None,
        })
    }

    /// The outcome of the state if it is not to run. A condition that gives no answer is an error.
    pub(super) fn objection(&self, work: &Work, test: bool) -> Result<Option<Outcome>> {
        let guards = [
            ("onlyif", &self.onlyif, false, "onlyif condition is false"),
            ("unless", &self.unless, true, "unless condition is true"),
        ];
        for (name, conditions, skips_if, why) in guards {
            match self.all_hold(conditions, work) {
                Ok(holds) if holds == skips_if && !conditions.is_empty() => {
                    return Ok(Some(Outcome::unchanged(why)));
                }
                Ok(_) => {}
                Err(error) if test && !work.meets_shell_options(&self.options) => {
                    let comment = format!(
                        "`{name}` cannot be run yet, and fails the state unless an earlier one \
                         changes that: {error:#}"
                    );
                    return Ok(Some(Outcome::would(comment, Value::Null)));
                }
                Err(error) => return Err(error.context(format!("`{name}` could not be run"))),
            }
        }
        let is_created =
            !self.creates.is_empty() && self.creates.iter().all(|path| Path::new(path).exists());
        Ok(is_created.then(|| Outcome::unchanged(format!("{} exists", self.creates.join(", ")))))
    }

    fn all_hold(&self, conditions: &[Condition], work: &Work) -> Result<bool> {
        for condition in conditions {
            if !condition.holds(work, &self.options)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl Condition {
    fn read(written: Value) -> Result<Self> {
        Ok(match written {
            Value::Bool(holds) => Self::Fixed(holds),
            Value::String(command) => Self::Command(command),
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

    fn holds(&self, work: &Work, options: &Map) -> Result<bool> {
        match self {
            Self::Fixed(holds) => Ok(*holds),
            Self::Command(command) => succeeds(work, command, options),
            Self::Function { name, args, kwargs, get_return } => {
                let answer = work.call_as_condition(&Call {
                    function: name.clone(),
                    args: args.iter().cloned().map(Into::into).collect(),
                    kwargs: kwargs.clone().into_iter().map(|(k, v)| (k.into(), v.into())).collect(),
                })?;
                let value = match get_return {
                    Some(path) => {
                        path.split(':').try_fold(&answer.value, brine_common::target::walk)
                    }
                    None => Some(&answer.value),
                };
                Ok(answer.retcode == 0 && value.is_some_and(python::is_true))
            }
        }
    }
}

/// Runs a command in a shell. It is an error if that does not finish.
pub(super) fn succeeds(work: &Work, command: &str, options: &Map) -> Result<bool> {
    let ran = work.shell(command, options)?;
    ran.ensure_finished()?;
    Ok(ran.succeeded())
}
