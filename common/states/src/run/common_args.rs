//! Separates the arguments that every state accepts from those of its function.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::arguments::{self, bind_named};
use brine_runtime::config::OneOrMany;
use brine_runtime::python;
use brine_wire::value::{Map, Value};
use serde::Deserialize;

use super::guards::{self, Guards};
use super::slots;
use crate::compile::{Chunk, is_requisite};
use crate::runtime::Runtime;
use crate::state::ExtraArguments::{IgnoredExcept, IgnoredOnly, PassedExcept, Rejected};
use crate::state::StateFunction;

/// The modules whose states create no file and run no command in Salt, so that neither `umask` nor
/// `runas` affects them.
const WITHOUT_EFFECTS: &[&str] = &["environ", "event", "http", "plan", "test"];

/// More modules whose states run no command in Salt.
const WITHOUT_COMMANDS: &[&str] = &["alias", "file", "grains", "host", "ini", "schedule"];

/// A chunk whose arguments have been validated.
pub(crate) struct BoundChunk {
    pub(super) function: Box<dyn StateFunction>,
    /// The arguments of the state function.
    pub(super) arguments: Map,
    /// See [`PassedExcept`].
    pub(crate) extra: Vec<(String, Value)>,
    /// The execution functions that the slots of both call.
    pub(crate) slot_functions: Vec<String>,
    /// One for each argument that is [`ignored`].
    pub(super) warnings: Vec<String>,
    pub(super) common: CommonArgs,
    pub(crate) guards: Guards,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct CommonArgs {
    onlyif: OneOrMany<Value>,
    unless: OneOrMany<Value>,
    creates: OneOrMany<String>,
    cmd_opts_exclude: OneOrMany<String>,
    pub(super) check_cmd: OneOrMany<String>,
    #[serde(deserialize_with = "Retry::read")]
    pub(super) retry: Option<Retry>,
    /// Forces test mode for this state. `False` cannot turn off a run's test mode.
    pub(super) test: bool,
    order: Value,
    parallel: bool,
    /// The rest are only validated here. The run reads them from the chunk.
    #[serde(rename = "reload_modules")]
    _reload_modules: bool,
    #[serde(rename = "force_reload_modules")]
    _force_reload_modules: bool,
    #[serde(rename = "aggregate")]
    _aggregate: Value,
    #[serde(rename = "onfail_stop")]
    _onfail_stop: bool,
    #[serde(rename = "reload_grains")]
    _reload_grains: bool,
    #[serde(rename = "reload_pillar")]
    _reload_pillar: bool,
    #[serde(rename = "failhard")]
    _failhard: bool,
    #[serde(rename = "fire_event")]
    _fire_event: String,
    #[serde(rename = "no_log")]
    _no_log: bool,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Retry {
    pub(super) attempts: u32,
    /// The result that stops the retries.
    pub(super) until: bool,
    interval: f64,
    splay: u32,
}

impl BoundChunk {
    pub(crate) fn new(chunk: &Chunk, runtime: &dyn Runtime) -> Result<Self> {
        Self::with_function(chunk, runtime.find_state(&chunk.full_function())?, runtime)
    }

    pub(super) fn with_function(
        chunk: &Chunk,
        function: Box<dyn StateFunction>,
        runtime: &dyn Runtime,
    ) -> Result<Self> {
        let name = chunk.full_function();
        let (mut arguments, mut common) = (Map::new(), Map::new());
        let (mut extra, mut slot_functions, mut warnings) = (Vec::new(), Vec::new(), Vec::new());
        for (argument, value) in &chunk.arguments {
            let consumer = consumer(argument, chunk, &*function);
            if matches!(consumer, Consumer::Function | Consumer::Extra) {
                let found = slots::functions(value);
                slot_functions.extend(found.with_context(|| format!("{name}: in `{argument}`"))?);
            }
            match consumer {
                Consumer::Function => _ = arguments.insert(argument.clone(), value.clone()),
                Consumer::Common => {
                    let is_guard = ["onlyif", "unless", "creates"].contains(&argument.as_str());
                    ensure!(
                        is_guard || !slots::has_slot(value),
                        "{name}: the argument `{argument}` cannot have a slot"
                    );
                    common.insert(argument.clone(), value.clone());
                }
                Consumer::Extra => extra.push((argument.as_str().to_owned(), value.clone())),
                Consumer::Ignored(why) => {
                    warnings.push(format!("The argument `{argument}` {why}."))
                }
                Consumer::Unsupported => {
                    ensure!(value.is_null(), "{name}: the argument `{argument}` is not supported");
                }
                Consumer::Requisites | Consumer::Guards => {}
            }
        }
        // Arguments with slots are checked when the function is called.
        if slot_functions.is_empty() {
            function.check(&arguments)?;
        }
        let mut common: CommonArgs = bind_named(&name, &common)?;
        common.check().map_err(|error| error.context(name))?;
        let [onlyif, unless] =
            [&mut common.onlyif, &mut common.unless].map(|it| std::mem::take(&mut it.0));
        let (creates, OneOrMany(excluded)) =
            (std::mem::take(&mut common.creates.0), &common.cmd_opts_exclude);
        let guards = Guards::new(chunk, (onlyif, unless, creates), excluded, runtime)?;
        Ok(Self { function, arguments, extra, slot_functions, warnings, common, guards })
    }

    /// Whether the state, once its requisites allow it, simply applies its arguments as written.
    pub(super) fn is_unconditional(&self) -> bool {
        let CommonArgs { check_cmd, test, parallel, .. } = &self.common;
        let is_plain = check_cmd.0.is_empty() && !test && !parallel && self.extra.is_empty();
        is_plain && self.guards.is_empty() && self.slot_functions.is_empty()
    }
}

/// The arguments of a chunk that neither its function nor the engine accepts.
pub(crate) fn unsupported<'a>(chunk: &'a Chunk, function: &dyn StateFunction) -> Vec<&'a str> {
    let is_unknown = |name: &&str| match consumer(name, chunk, function) {
        Consumer::Function => !function.takes_any_argument() && !function.has_parameter(name),
        Consumer::Unsupported => !chunk.arguments[*name].is_null(),
        _ => false,
    };
    chunk.arguments.keys().map(|key| key.as_str()).filter(is_unknown).collect()
}

/// The arguments of a chunk that its function does not get, each with the end of a sentence that
/// says so.
pub(crate) fn ignored<'a>(
    chunk: &'a Chunk,
    function: &dyn StateFunction,
) -> Vec<(&'a str, &'static str)> {
    let ignored = |name: &'a str| match consumer(name, chunk, function) {
        Consumer::Ignored(why) => Some((name, why)),
        _ => None,
    };
    chunk.arguments.keys().map(|key| key.as_str()).filter_map(ignored).collect()
}

/// Whether the engine takes this argument, unless the state's function has a parameter of its name.
pub fn is_engine_argument(name: &str) -> bool {
    is_requisite(name) || arguments::names::<CommonArgs>().contains(&name)
}

const NO_EFFECT: Consumer = Consumer::Ignored("has no effect, and was ignored");

enum Consumer {
    Function,
    Common,
    Requisites,
    Guards,
    Extra,
    Ignored(&'static str),
    Unsupported,
}

fn consumer(argument: &str, chunk: &Chunk, function: &dyn StateFunction) -> Consumer {
    let has_guard = ["onlyif", "unless"].iter().any(|guard| chunk.arguments.contains_key(guard));
    match argument {
        _ if function.has_parameter(argument) => Consumer::Function,
        _ if arguments::names::<CommonArgs>().contains(&argument) => Consumer::Common,
        // `use` and the `_in` requisites work only on a whole declaration, not on one of its
        // `names`.
        _ if is_requisite(argument) && !argument.ends_with("_in") && argument != "use" => {
            Consumer::Requisites
        }
        _ if is_requisite(argument) || function.takes_any_argument() => Consumer::Function,
        "runas" | "umask" => process_option(argument, chunk, has_guard),
        _ if has_guard && guards::OPTIONS.contains(&argument) => Consumer::Guards,
        // Salt overwrites the first two, and uses the last only on Windows.
        "fun" | "state" | "runas_password" => NO_EFFECT,
        // In Salt, these choose another execution module and another file environment.
        "provider" => Consumer::Unsupported,
        "env" if chunk.arguments[argument].is_string() => Consumer::Unsupported,
        _ => match function.extra_arguments() {
            IgnoredOnly(names) if names.contains(&argument) => NO_EFFECT,
            IgnoredExcept(names) | PassedExcept(names) if names.contains(&argument) => {
                Consumer::Unsupported
            }
            IgnoredExcept(_) => NO_EFFECT,
            // A file state's extra arguments are only for its template.
            PassedExcept(_)
                if chunk.module == "file" && !python::is_true(&chunk.arguments["template"]) =>
            {
                NO_EFFECT
            }
            PassedExcept(_) => Consumer::Extra,
            // Binding fails, and suggests a similar name.
            Rejected | IgnoredOnly(_) => Consumer::Function,
        },
    }
}

/// `runas` or `umask` on a function without that parameter. In Salt, they apply to every command
/// that the state runs, and `umask` also to the files that it creates.
fn process_option(argument: &str, chunk: &Chunk, has_guard: bool) -> Consumer {
    let module = chunk.module.as_str();
    let has_command = chunk.arguments.contains_key("check_cmd") || chunk.function == "patch";
    let is_inert = match argument {
        "runas" if chunk.arguments[argument] == "root" => true,
        "runas" if WITHOUT_COMMANDS.contains(&module) => !has_command,
        _ => WITHOUT_EFFECTS.contains(&module),
    };
    match (is_inert, has_guard) {
        (true, true) => Consumer::Guards,
        (true, false) => NO_EFFECT,
        (false, true) if module != "file" => {
            Consumer::Ignored("applies only to `onlyif` and `unless`")
        }
        (false, _) => Consumer::Unsupported,
    }
}

impl CommonArgs {
    fn check(&self) -> Result<()> {
        let is_order = self.order.is_null()
            || self.order.is_number()
            || self.order == "first"
            || self.order == "last";
        ensure!(is_order, "`order` must be a number, first or last");
        if let Some(Retry { interval, .. }) = self.retry
            && Duration::try_from_secs_f64(interval).is_err()
        {
            bail!("the `interval` of `retry` must be a number of seconds");
        }
        Ok(())
    }
}

impl Default for Retry {
    fn default() -> Self {
        Self { attempts: 2, until: true, interval: 30.0, splay: 0 }
    }
}

impl Retry {
    /// `True` selects the defaults.
    fn read<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Option<Self>, D::Error> {
        match Value::deserialize(from)? {
            wanted @ Value::Bool(_) => Ok(python::is_true(&wanted).then(Self::default)),
            given => {
                brine_runtime::yaml::convert(&given).map(Some).map_err(serde::de::Error::custom)
            }
        }
    }

    pub(super) fn delay(&self) -> Duration {
        Duration::from_secs_f64(self.interval)
            .saturating_add(Duration::from_secs(fastrand::u32(..=self.splay).into()))
    }
}
