//! `salt.state`

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use brine_matchers::TargetKind;
use brine_runtime::config::{OneOrMany, Seconds};
use brine_runtime::python;
use brine_states::{Chunk, Context, ExtraArguments, Outcome, State};
use brine_wire::Call;
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use super::targets::{Dispatch, listed, may_fail};
use crate::step::Step;

#[derive(Deserialize)]
pub(super) struct ApplyStates {
    #[serde(rename = "name")]
    _name: String,
    tgt: OneOrMany<String>,
    tgt_type: Option<TargetKind>,
    #[serde(default)]
    ssh: bool,
    #[serde(default)]
    highstate: bool,
    sls: Option<OneOrMany<String>>,
    top: Option<String>,
    test: Option<bool>,
    pillar: Option<Map>,
    pillarenv: Option<String>,
    exclude: Option<Value>,
    expect_minions: Option<bool>,
    #[serde(default)]
    fail_minions: OneOrMany<String>,
    #[serde(default)]
    allow_fail: usize,
    concurrent: Option<bool>,
    queue: Option<Value>,
    timeout: Option<Seconds>,
    batch: Option<String>,
    subset: Option<u64>,
    failhard: Option<bool>,
}

impl State<Step> for ApplyStates {
    const NAME: &'static str = "salt.state";
    const HELP: &'static str = "Applies the highstate, a top file or SLS files to a target.";
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredExcept(&[]);

    fn check(&self) -> Result<()> {
        self.selection()?;
        self.dispatch().check()
    }

    fn apply(self, context: &Context<'_, Step>) -> Result<Outcome> {
        let call = ("state", self.call(context.chunk, context.test)?);
        let tally = self.dispatch().run(context, call, self.expect_minions.or(Some(true)))?;
        if let Some(failure) = tally.nobody("No minions returned") {
            return Ok(failure);
        }
        let allowed = tally.allowed_failures(self.allow_fail);
        let (mut changes, mut unchanged) = (Map::new(), Vec::new());
        let mut failures = BTreeMap::<String, Option<String>>::new();
        for (label, (value, retcode)) in tally.returns {
            let mut results = value.as_object().into_iter().flat_map(Map::values);
            if !value.is_object() {
                let errors = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
                let errors = Vec::from_iter(errors.iter().map(python::text)).join("; ");
                let detail = format!("Minion {label} returned errors: {errors}");
                failures.insert(label.clone(), Some(detail));
            } else if retcode != 0 {
                failures.insert(label.clone(), None);
            } else if !results.any(|result| python::is_true(&result["changes"])) {
                unchanged.push(label);
                continue;
            }
            changes.insert(label, value.clone());
        }
        for (label, why) in tally.missing {
            changes.insert(label.clone(), false.into());
            failures.insert(label, Some(why));
        }
        failures.retain(|label, _| !may_fail(&self.fail_minions, label));

        let mut outcome = Outcome::unchanged("States ran successfully.");
        if failures.len() > allowed {
            let failed = listed(failures.keys().map(String::as_str));
            let mut lines = vec![format!("Run failed on minions: {failed}")];
            lines.extend(failures.into_values().flatten());
            outcome = Outcome::failed(lines.join("\n"));
        } else {
            if !changes.is_empty() {
                let changed = listed(changes.keys().map(|label| label.as_str()));
                outcome.comment += &format!(" Updating {changed}.");
                outcome.result = (!context.test && self.test != Some(true)).then_some(true);
            }
            if !unchanged.is_empty() {
                outcome.comment += &format!(" No changes made to {}.", unchanged.join(", "));
            }
        }
        outcome.warnings = tally.warnings;
        Ok(outcome.with_changes(
            (!changes.is_empty()).then(|| json!({"out": "highstate", "ret": changes})),
        ))
    }
}

impl ApplyStates {
    /// The step's own `test: False` cannot turn off the run's `test`.
    pub(super) fn call(&self, chunk: &Chunk, test: bool) -> Result<Call> {
        let (function, argument) = self.selection()?;
        let keywords: [(&str, Value); 7] = [
            ("test", if test { true.into() } else { self.test.into() }),
            ("pillar", self.pillar.clone().filter(|pillar| !pillar.is_empty()).into()),
            ("pillarenv", self.pillarenv.clone().into()),
            ("saltenv", chunk.names_environment.then(|| chunk.environment.clone()).into()),
            ("exclude", self.exclude.clone().into()),
            ("queue", self.queue.clone().into()),
            ("concurrent", self.concurrent.into()),
        ];
        let given = keywords.into_iter().filter(|(_, value)| !value.is_null());
        Ok(Call {
            function: function.into(),
            args: argument.into_iter().map(|text| Value::from(text).into()).collect(),
            kwargs: given.map(|(name, value)| (name.into(), value.into())).collect(),
        })
    }

    fn selection(&self) -> Result<(&'static str, Option<String>)> {
        Ok(match (&self.top, &self.sls) {
            _ if self.highstate => ("state.highstate", None),
            (Some(top), _) => ("state.top", Some(top.clone())),
            (None, Some(names)) if !names.0.is_empty() => ("state.sls", Some(names.0.join(","))),
            _ => bail!("salt.state needs `highstate: True`, `top` or `sls`"),
        })
    }

    fn dispatch(&self) -> Dispatch<'_> {
        let Self { tgt_type, ssh, timeout, subset, failhard, .. } = *self;
        let (tgt, batch) = (&self.tgt, self.batch.as_deref());
        Dispatch { tgt, tgt_type, ssh, timeout, batch, subset, failhard }
    }
}
