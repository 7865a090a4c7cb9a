//! All that `salt[...]` offers a pillar's templates. None reaches a process, the network or a file.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use brine_wire::value::{Map, Value, json};
use brine_wire::{Call, ResourceType};
use serde::Deserialize;

use super::{Subject, queries};
use crate::arguments::bind;
use crate::config::fixed_settings;
use crate::data::{self, Fallback, FilterBy};
use crate::target::{Entity, Nodegroups, Target, TargetKind, TargetSpec};
use crate::template::Functions;

/// What is known of the minion while one source is compiled.
pub(super) struct Facts {
    pub(super) subject: Arc<Subject>,
    /// What the earlier sources gave.
    pub(super) pillar: Map,
    pub(super) nodegroups: Arc<Nodegroups>,
}

type Function = fn(&Facts, &Call) -> Result<Value>;

/// Each with its names.
const FUNCTIONS: &[(&str, Function)] = &[
    ("config.get", |facts, call| {
        let ConfigGet { key, default, delimiter } = bind(call)?;
        let sources = [&facts.settings(), &facts.subject.grains, &facts.pillar];
        let found = sources.iter().find_map(|it| data::find(it, &key, delimiter.as_deref()));
        Ok(found.cloned().unwrap_or(default.0))
    }),
    ("config.option", |facts, call| {
        let ConfigOption { value, default } = bind(call)?;
        let sources = [&facts.settings(), &facts.subject.grains, &facts.pillar];
        let found = sources.iter().find_map(|it| it.get(&value));
        Ok(found.cloned().or(default).unwrap_or("".into()))
    }),
    ("grains.filter_by", |facts, call| bind::<FilterBy>(call)?.choose(&facts.subject.grains)),
    ("grains.get", |facts, call| Ok(bind::<data::Get>(call)?.pick(&facts.subject.grains))),
    ("grains.item", |facts, call| Ok(bind::<data::Item>(call)?.pick(&facts.subject.grains))),
    ("grains.items", |facts, _| Ok(facts.subject.grains.clone().into())),
    // Their text is made of pillar, which goes to no log.
    ("log.debug log.info log.warning log.error log.critical", |_, _| Ok(true.into())),
    (
        "match.compound match.glob match.grain match.grain_pcre match.ipcidr match.list match.pcre \
         match.pillar match.pillar_pcre",
        |facts, call| {
            let Match { tgt, delimiter } = bind(call)?;
            let matcher = call.function.trim_start_matches("match.");
            facts.matches(matcher, &tgt.0.join(","), delimiter).map(Value::from)
        },
    ),
    ("pillar.get", |facts, call| Ok(bind::<queries::Get>(call)?.answer(&facts.pillar, false))),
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
    tgt: crate::yaml::OneOrMany<String>,
    delimiter: Option<String>,
}

fn function(name: &str) -> Option<Function> {
    let has = |names: &str| names.split_whitespace().any(|known| known == name);
    FUNCTIONS.iter().find(|(names, _)| has(names)).map(|(_, function)| *function)
}

impl Functions for Facts {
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

impl Facts {
    /// It has none from the files of settings, which may hold the master's secrets.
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
