//! The `salt[...]` functions of pillar templates. None can run a process, or access the network or
//! a file.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use brine_matchers::{Entity, Nodegroups, Target, TargetKind, TargetSpec};
use brine_runtime::arguments::bind;
use brine_runtime::config::fixed_settings;
use brine_wire::value::{Map, Value, json};
use brine_wire::{Call, ResourceType};
use serde::Deserialize;

use super::{Subject, queries};
use crate::data::{self, Fallback, FilterBy};
use crate::template::Functions;

/// The data about the minion that templates see while one source is compiled.
pub(super) struct PillarContext {
    pub(super) subject: Arc<Subject>,
    /// The pillar from the earlier sources.
    pub(super) pillar: Map,
    pub(super) nodegroups: Arc<Nodegroups>,
}

type Function = fn(&PillarContext, &Call) -> Result<Value>;

/// Each function with its space-separated names.
const FUNCTIONS: &[(&str, Function)] = &[
    ("config.get", |context, call| {
        let ConfigGet { key, default, delimiter } = bind(call)?;
        let sources = [&context.settings(), &context.subject.grains, &context.pillar];
        let found = sources.iter().find_map(|it| data::find(it, &key, delimiter.as_deref()));
        Ok(found.cloned().unwrap_or(default.0))
    }),
    ("config.option", |context, call| {
        let ConfigOption { value, default } = bind(call)?;
        let sources = [&context.settings(), &context.subject.grains, &context.pillar];
        let found = sources.iter().find_map(|it| it.get(&value));
        Ok(found.cloned().or(default).unwrap_or("".into()))
    }),
    ("grains.filter_by", |context, call| bind::<FilterBy>(call)?.choose(&context.subject.grains)),
    ("grains.get", |context, call| Ok(bind::<data::Get>(call)?.lookup(&context.subject.grains))),
    ("grains.item", |context, call| Ok(bind::<data::Item>(call)?.lookup(&context.subject.grains))),
    ("grains.items", |context, _| Ok(context.subject.grains.clone().into())),
    // No-ops: the message may contain pillar data, which is never logged.
    ("log.debug log.info log.warning log.error log.critical", |_, _| Ok(true.into())),
    (
        "match.compound match.glob match.grain match.grain_pcre match.ipcidr match.list match.pcre \
         match.pillar match.pillar_pcre",
        |context, call| {
            let Match { tgt, delimiter } = bind(call)?;
            let matcher = call.function.trim_start_matches("match.");
            context.matches(matcher, &tgt.0.join(","), delimiter).map(Value::from)
        },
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

fn function(name: &str) -> Option<Function> {
    let has = |names: &str| names.split_whitespace().any(|known| known == name);
    FUNCTIONS.iter().find(|(names, _)| has(names)).map(|(_, function)| *function)
}

impl Functions for PillarContext {
    fn has(&self, name: &str) -> bool {
        function(name).is_some()
    }

    fn call(&self, call: &Call) -> Result<Value> {
        let name = &call.function;
        let function =
            function(name).with_context(|| format!("a pillar's templates cannot call {name}"))?;
        function(self, call)
    }
}

impl PillarContext {
    /// The template's `opts`. Excludes the configuration files, which may hold the master's
    /// secrets.
    pub(super) fn settings(&self) -> Map {
        let mut settings = fixed_settings().clone();
        settings.insert("id", self.subject.id.as_str().into());
        settings.insert("pillarenv", json!(self.subject.environment));
        settings.insert("saltenv", Value::Null);
        settings
    }

    pub(super) fn matches(
        &self,
        matcher: &str,
        target: &str,
        delimiter: Option<String>,
    ) -> Result<bool> {
        let Subject { id, grains, .. } = &*self.subject;
        let kind = match matcher.parse() {
            Ok(TargetKind::Nodegroup) if !self.nodegroups.has(target) => return Ok(false),
            Ok(kind) => kind,
            Err(_) => bail!("the matcher `{matcher}` is not supported"),
        };
        let target =
            Target::parse(&TargetSpec { text: target.into(), kind, delimiter }, &self.nodegroups)?;
        let rtype = ResourceType::minion();
        let entity = Entity::new(id.as_str(), &rtype, id, Some(grains));
        Ok(target.matches(&Entity { pillar: Some(&self.pillar), ..entity })? == Some(true))
    }
}
