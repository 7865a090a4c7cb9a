//! The arguments of `state.orchestrate` and of its siblings.

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::arguments::{Keywords, bind};
use brine_runtime::config::OneOrMany;
use brine_states::Selection;
use brine_wire::Call;
use brine_wire::value::{Map, Value, json};
use serde::{Deserialize, Serialize};

const ALIAS: &str = "An alias of state.orchestrate.";

/// The runners that start a run, each with its help.
pub const STARTERS: &[(&str, &str)] = &[
    (
        "state.orchestrate",
        "Runs the steps of these SLS files, as a run that is stored. It takes mods, saltenv, test, \
         exclude, pillar, pillarenv and pillar_enc.",
    ),
    ("state.orch", ALIAS),
    ("state.sls", ALIAS),
    ("state.orchestrate_single", "Runs one step, given its function, its name and its arguments."),
    ("state.orchestrate_high", "Runs the steps in `data`, which is what an SLS file renders to."),
];

pub fn starts_run(runner: &str) -> bool {
    STARTERS.iter().any(|(name, _)| *name == runner)
}

pub fn takes_files(starter: &str) -> bool {
    !matches!(starter, "state.orchestrate_single" | "state.orchestrate_high")
}

/// What to compile, and how.
#[derive(Clone)]
pub struct Request {
    source: Source,
    pub(crate) exclude: Vec<Value>,
    pub(crate) options: RunOptions,
}

#[derive(Clone)]
enum Source {
    Named(Vec<String>),
    Data(Value),
}

/// The part of a request that still matters once it is compiled.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct RunOptions {
    pub(crate) test: bool,
    pub(crate) saltenv: Option<String>,
    pub(crate) pillarenv: Option<String>,
    /// Merged over the master's pillar.
    pub(crate) pillar: Map,
    /// `pillar` has PGP messages to decrypt.
    pub(crate) is_encrypted: bool,
}

#[derive(Deserialize)]
struct Orchestrate {
    mods: OneOrMany<String>,
    saltenv: Option<String>,
    test: Option<bool>,
    exclude: Option<OneOrMany<Value>>,
    pillar: Option<Map>,
    pillarenv: Option<String>,
    pillar_enc: Option<String>,
}

#[derive(Deserialize)]
struct Show {
    mods: OneOrMany<String>,
    saltenv: Option<String>,
    test: Option<bool>,
    #[serde(rename = "queue")]
    _queue: Option<bool>,
    pillar: Option<Map>,
    pillarenv: Option<String>,
    pillar_enc: Option<String>,
}

#[derive(Deserialize)]
struct Single {
    fun: String,
    name: String,
    test: Option<bool>,
    #[serde(rename = "queue")]
    _queue: Option<bool>,
    pillar: Option<Map>,
    kwargs: Keywords,
}

#[derive(Deserialize)]
struct High {
    data: Map,
    test: Option<bool>,
    #[serde(rename = "queue")]
    _queue: Option<bool>,
    pillar: Option<Map>,
    saltenv: Option<String>,
    pillarenv: Option<String>,
}

impl Request {
    /// `call` is of one of the [`STARTERS`], or of `state.orchestrate_show_sls`.
    pub fn parse(call: &Call) -> Result<Self> {
        match call.function.as_str() {
            "state.orchestrate_single" => {
                let Single { fun, name, test, pillar, kwargs, .. } = bind(call)?;
                let (module, function) =
                    fun.split_once('.').context("`fun` must be such as salt.function")?;
                let arguments =
                    kwargs.0.into_iter().map(|(name, it)| Value::from_iter([(name, it.value)]));
                let mut lines = Vec::from_iter(arguments);
                lines.extend([json!({"name": name.as_str()}), Value::from(function)]);
                // As in Salt, `pillar` is also an argument of the step.
                if ["salt.state", "salt.rollout", "salt.runner"].contains(&fun.as_str()) {
                    lines.extend(
                        pillar.clone().map(|it| Value::from_iter([("pillar", Value::from(it))])),
                    );
                }
                let step = Value::from_iter([(module, Value::from(lines))]);
                Ok(Self::of_data(Value::from_iter([(name, step)]), test, pillar))
            }
            "state.orchestrate_high" => {
                let High { data, test, pillar, saltenv, pillarenv, .. } = bind(call)?;
                let mut request = Self::of_data(data.into(), test, pillar);
                (request.options.saltenv, request.options.pillarenv) = (saltenv, pillarenv);
                Ok(request)
            }
            "state.orchestrate_show_sls" | "state.orch_show_sls" => {
                let Show { mods, saltenv, pillar, pillarenv, pillar_enc, test, .. } = bind(call)?;
                let exclude = None;
                Self::of_files(Orchestrate {
                    mods,
                    saltenv,
                    test,
                    exclude,
                    pillar,
                    pillarenv,
                    pillar_enc,
                })
            }
            _ => Self::of_files(bind(call)?),
        }
    }

    fn of_data(data: Value, test: Option<bool>, pillar: Option<Map>) -> Self {
        let (test, pillar) = (test.unwrap_or_default(), pillar.unwrap_or_default());
        let options = RunOptions { test, pillar, ..RunOptions::default() };
        Self { source: Source::Data(data), exclude: Vec::new(), options }
    }

    fn of_files(given: Orchestrate) -> Result<Self> {
        let names = given.mods.0.iter().flat_map(|names| names.split(',')).map(str::trim);
        let names = Vec::from_iter(names.filter(|name| !name.is_empty()).map(String::from));
        ensure!(!names.is_empty(), "`mods` names no SLS file");
        let is_encrypted = match given.pillar_enc.as_deref() {
            None => false,
            Some("gpg") => true,
            Some(_) => bail!("the only `pillar_enc` is gpg"),
        };
        let options = RunOptions {
            test: given.test.unwrap_or_default(),
            saltenv: given.saltenv,
            pillarenv: given.pillarenv,
            pillar: given.pillar.unwrap_or_default(),
            is_encrypted,
        };
        let exclude = given.exclude.unwrap_or_default().0;
        Ok(Self { source: Source::Named(names), exclude, options })
    }

    pub(crate) fn selection(&self) -> Selection {
        match &self.source {
            Source::Named(names) => Selection::Named(names.clone()),
            Source::Data(data) => Selection::Data(data.clone()),
        }
    }
}
