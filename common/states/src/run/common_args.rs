//! Separates the arguments that every state accepts from those of its function.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use brine_runtime::arguments::{self, bind_named};
use brine_runtime::config::OneOrMany;
use brine_runtime::python;
use brine_wire::value::{Map, Value};
use serde::Deserialize;

use super::guards::{self, Guards};
use crate::compile::{Chunk, is_requisite};
use crate::runtime::Runtime;
use crate::state::ExtraArguments::{IgnoredExcept, IgnoredOnly, PassedExcept, Rejected};
use crate::state::StateFunction;

/// A chunk whose arguments have been validated.
pub(crate) struct BoundChunk {
    pub(super) function: Box<dyn StateFunction>,
    /// The arguments of the state function.
    pub(super) arguments: Map,
    /// See [`PassedExcept`].
    pub(super) extra: Vec<(String, Value)>,
    /// The names of the arguments that have no effect.
    pub(crate) ignored: Vec<String>,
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
    pub(super) reload_grains: bool,
    order: Value,
    parallel: bool,
    aggregate: bool,
    reload_pillar: bool,
    /// Ignored: there are no modules to reload.
    #[serde(rename = "reload_modules")]
    _reload_modules: bool,
    /// These three also apply to a state that does not run, so the run reads them from the chunk.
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
        let name = chunk.full_function();
        let function = runtime.find_state(&name)?;
        let (mut arguments, mut common) = (Map::new(), Map::new());
        let (mut extra, mut ignored) = (Vec::new(), Vec::new());
        for (argument, value) in &chunk.arguments {
            ensure!(
                !has_slot(value),
                "{name}: the argument `{argument}` has a slot, and slots are not supported"
            );
            match consumer(argument, chunk, &*function) {
                Consumer::Function => _ = arguments.insert(argument.clone(), value.clone()),
                Consumer::Common => _ = common.insert(argument.clone(), value.clone()),
                Consumer::Extra => extra.push((argument.as_str().to_owned(), value.clone())),
                Consumer::Ignored => ignored.push(argument.as_str().to_owned()),
                Consumer::Unsupported => {
                    ensure!(value.is_null(), "{name}: the argument `{argument}` is not supported");
                }
                Consumer::Requisites | Consumer::Guards => {}
            }
        }
        function.check(&arguments)?;
        let mut common: CommonArgs = bind_named(&name, &common)?;
        common.check().map_err(|error| error.context(name))?;
        let [onlyif, unless] =
            [&mut common.onlyif, &mut common.unless].map(|it| std::mem::take(&mut it.0));
        let (creates, OneOrMany(excluded)) =
            (std::mem::take(&mut common.creates.0), &common.cmd_opts_exclude);
        let guards = Guards::new(chunk, (onlyif, unless, creates), excluded, runtime)?;
        Ok(Self { function, arguments, extra, ignored, common, guards })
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

#[derive(PartialEq)]
enum Consumer {
    Function,
    Common,
    Requisites,
    Guards,
    Extra,
    Ignored,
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
        _ if has_guard
            && guards::OPTIONS.contains(&argument)
            && !applies_to_file(argument, chunk)
            && !function.takes_any_argument() =>
        {
            Consumer::Guards
        }
        _ if is_requisite(argument) || function.takes_any_argument() => Consumer::Function,
        _ => match function.extra_arguments() {
            IgnoredOnly(names) if names.contains(&argument) => Consumer::Ignored,
            IgnoredExcept(names) | PassedExcept(names) if names.contains(&argument) => {
                Consumer::Unsupported
            }
            IgnoredExcept(_) => Consumer::Ignored,
            PassedExcept(_) => Consumer::Extra,
            // Binding fails, and suggests a similar name.
            Rejected | IgnoredOnly(_) => Consumer::Function,
        },
    }
}

/// In Salt, `umask` also sets a new file's mode, and `runas` the user of its `check_cmd`. Passing
/// them only to the guards would silently give a different result.
fn applies_to_file(argument: &str, chunk: &Chunk) -> bool {
    chunk.module == "file"
        && (argument == "umask" || argument == "runas" && chunk.arguments.contains_key("check_cmd"))
}

fn has_slot(value: &Value) -> bool {
    match value {
        Value::String(text) => text.starts_with("__slot__:"),
        Value::Array(members) => members.iter().any(has_slot),
        Value::Object(entries) => entries.values().any(has_slot),
        _ => false,
    }
}

impl CommonArgs {
    fn check(&self) -> Result<()> {
        let is_order = self.order.is_null()
            || self.order.is_number()
            || self.order == "first"
            || self.order == "last";
        ensure!(is_order, "`order` must be a number, first or last");
        ensure!(!self.parallel, "`parallel` is not supported; without it the state runs in order");
        ensure!(!self.aggregate, "`aggregate` is not supported; name the packages in one `pkgs`");
        ensure!(
            !self.reload_pillar,
            "`reload_pillar` is not supported, since a run has one pillar"
        );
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
