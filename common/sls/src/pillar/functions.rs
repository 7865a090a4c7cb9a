//! The built-in `salt[...]` functions of pillar templates. None can run a process, use the network, or read
//! a file outside the pillar's trees.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Result, bail};
use brine_matchers::{Entity, Nodegroups, Target, TargetKind, TargetSpec};
use brine_runtime::arguments::bind;
use brine_runtime::config::fixed_settings;
use brine_wire::value::{Map, Value, json};
use brine_wire::{Call, MinionId, ResourceType};
use serde::Deserialize;

use super::{Source, Subject, files, queries};
use crate::data::{self, Fallback, FilterBy};
use crate::template::PortableFunction;

/// The data about the minion that templates and code see during one stage.
pub struct PillarContext {
    pub subject: Arc<Subject>,
    /// The pillar from the earlier stages.
    pub pillar: Map,
    /// The number of stages before this one.
    pub stage: u64,
    pub nodegroups: Arc<Nodegroups>,
    pub(super) sources: Vec<Source>,
    /// A file has asked for code, and there was none to run it.
    pub(super) was_refused: AtomicBool,
}

pub(super) type Function = fn(&PillarContext, &Call) -> Result<Value>;

/// Each function with its space-separated names.
const FUNCTIONS: &[(&str, Function)] = &[
    ("config.get", |context, call| {
        let ConfigGet { key, default, delimiter } = bind(call)?;
        let sources = [
            &context.settings(),
            &context.subject.grains,
            &context.pillar,
            data::module_defaults(),
        ];
        let found = sources.iter().find_map(|it| data::find(it, &key, delimiter.as_deref()));
        Ok(found.cloned().unwrap_or(default.0))
    }),
    ("config.option", |context, call| {
        let ConfigOption { value, default } = bind(call)?;
        let sources = [
            &context.settings(),
            &context.subject.grains,
            &context.pillar,
            data::module_defaults(),
        ];
        let found = sources.iter().find_map(|it| it.get(&value));
        Ok(found.cloned().or(default).unwrap_or("".into()))
    }),
    ("cp.get_file_str", |context, call| files::read_url(&context.sources, call)),
    ("file.directory_exists", |_, call| files::test_path(call, Path::is_dir)),
    ("file.file_exists", |_, call| files::test_path(call, Path::is_file)),
    ("file.is_link", |_, call| files::test_path(call, Path::is_symlink)),
    ("file.read", |context, call| files::read_path(&context.sources, call)),
    ("grains.filter_by", |context, call| bind::<FilterBy>(call)?.choose(&context.subject.grains)),
    ("grains.get", |context, call| Ok(bind::<data::Get>(call)?.lookup(&context.subject.grains))),
    ("grains.has_value", |context, call| {
        let found = bind::<data::Get>(call)?.lookup(&context.subject.grains);
        Ok(brine_runtime::python::is_true(&found).into())
    }),
    ("grains.item", |context, call| Ok(bind::<data::Item>(call)?.lookup(&context.subject.grains))),
    ("grains.items", |context, _| Ok(context.subject.grains.clone().into())),
    // No-ops: the message may contain pillar data, which is never logged.
    ("log.debug log.info log.warning log.error log.critical", |_, _| Ok(true.into())),
    (
        "match.compound match.glob match.grain match.grain_pcre match.ipcidr match.list match.pcre \
         match.pillar match.pillar_pcre",
        |context, call| {
            let (tgt, delimiter, id) = match call.function.as_str() {
                "match.compound" | "match.glob" | "match.list" | "match.pcre" => {
                    let MatchId { tgt, minion_id } = bind(call)?;
                    (tgt, None, minion_id)
                }
                _ => bind(call).map(|Match { tgt, delimiter }| (tgt, delimiter, None))?,
            };
            let id = id.as_ref().unwrap_or(&context.subject.id);
            let matcher = call.function.trim_start_matches("match.");
            context.matches_as(id, matcher, &tgt.0.join(","), delimiter).map(Value::from)
        },
    ),
    ("pillar.file_exists", |context, call| files::is_in_tree(&context.sources, call)),
    (
        "pillar.item",
        |context, call| Ok(bind::<queries::Item>(call)?.lookup(&context.pillar, false)),
    ),
    ("pillar.get", |context, call| Ok(bind::<queries::Get>(call)?.lookup(&context.pillar, false))),
];

#[derive(Deserialize)]
struct ConfigGet {
    key: String,
    #[serde(default)]
    default: Fallback,
    delimiter: Option<String>,
}

#[derive(Deserialize)]
struct ConfigOption {
    value: String,
    default: Option<Value>,
}

#[derive(Deserialize)]
struct Match {
    tgt: brine_runtime::yaml::OneOrMany<String>,
    delimiter: Option<String>,
}

#[derive(Deserialize)]
struct MatchId {
    tgt: brine_runtime::yaml::OneOrMany<String>,
    minion_id: Option<MinionId>,
}

pub(super) fn function(name: &str) -> Option<Function> {
    let has = |names: &str| names.split_whitespace().any(|known| known == name);
    FUNCTIONS.iter().find(|(names, _)| has(names)).map(|(_, function)| *function)
}

impl PillarContext {
    /// A context for code that runs outside any pillar.
    pub fn without_pillar(subject: Subject, nodegroups: Arc<Nodegroups>) -> Self {
        let (pillar, sources, was_refused) = Default::default();
        Self { subject: subject.into(), pillar, nodegroups, sources, stage: 0, was_refused }
    }

    /// Whether the function needs no code.
    pub fn has_builtin(name: &str) -> bool {
        function(name).is_some() || PortableFunction::all().any(|it| it.name == name)
    }

    /// Calls a built-in function that is not portable. `None` if there is no such function.
    pub fn call_own(&self, call: &Call) -> Option<Result<Value>> {
        function(&call.function).map(|function| function(self, call))
    }

    pub fn builtin_names() -> impl Iterator<Item = &'static str> {
        let own = FUNCTIONS.iter().flat_map(|(names, _)| names.split_whitespace());
        own.chain(PortableFunction::all().map(|it| it.name))
    }

    /// The template's `opts`. Excludes the configuration files, which may hold the master's
    /// secrets.
    pub fn settings(&self) -> Map {
        let mut settings = fixed_settings().clone();
        settings.insert("id", self.subject.id.as_str().into());
        settings.insert("pillarenv", json!(self.subject.environment));
        settings.insert("saltenv", Value::Null);
        settings
    }

    pub(super) fn resource(&self) -> Option<Entity<'_>> {
        let name = self.subject.resource.as_ref()?;
        Some(Entity::new(&name.id, &name.rtype, &name.minion, Some(&self.subject.grains)))
    }

    pub(super) fn matches(
        &self,
        matcher: &str,
        target: &str,
        delimiter: Option<String>,
    ) -> Result<bool> {
        self.matches_as(&self.subject.id, matcher, target, delimiter)
    }

    fn matches_as(
        &self,
        id: &MinionId,
        matcher: &str,
        target: &str,
        delimiter: Option<String>,
    ) -> Result<bool> {
        let grains = &self.subject.grains;
        let kind = match matcher.parse() {
            Ok(TargetKind::Nodegroup) if !self.nodegroups.has(target) => return Ok(false),
            Ok(kind) => kind,
            Err(_) => bail!("the matcher `{matcher}` is not supported"),
        };
        let target =
            Target::parse(&TargetSpec { text: target.into(), kind, delimiter }, &self.nodegroups)?;
        // Without a `T@`, a resource has only its qualified id.
        if let Some(resource) = self.resource().filter(|_| target.has_type_term()) {
            return Ok(
                target.matches(&Entity { pillar: Some(&self.pillar), ..resource })? == Some(true)
            );
        }
        let rtype = ResourceType::minion();
        let entity = Entity::new(id.as_str(), &rtype, id, Some(grains));
        Ok(target.matches(&Entity { pillar: Some(&self.pillar), ..entity })? == Some(true))
    }
}
