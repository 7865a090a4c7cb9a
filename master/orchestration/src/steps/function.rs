//! `salt.function`

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use brine_matchers::TargetKind;
use brine_runtime::config::{OneOrMany, Seconds};
use brine_runtime::python;
use brine_states::{Chunk, Context, ExtraArguments, Outcome, State, has_slot};
use brine_wire::Call;
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use super::targets::{Dispatch, listed, may_fail};
use crate::step::Step;
use crate::{functions, salt_arguments};

#[derive(Deserialize)]
pub(super) struct RunFunction {
    name: String,
    tgt: OneOrMany<String>,
    tgt_type: Option<TargetKind>,
    #[serde(default)]
    ssh: bool,
    arg: Option<Value>,
    kwarg: Option<Map>,
    expect_minions: Option<bool>,
    #[serde(default)]
    fail_minions: OneOrMany<String>,
    #[serde(default)]
    allow_fail: usize,
    fail_function: Option<String>,
    timeout: Option<Seconds>,
    batch: Option<String>,
    subset: Option<u64>,
    failhard: Option<bool>,
}

impl State<Step> for RunFunction {
    const NAME: &'static str = "salt.function";
    const HELP: &'static str = "Runs an execution function on a target.";
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredExcept(&[]);

    fn check(&self) -> Result<()> {
        ensure!(self.name.contains('.'), "`name` must be a function, such as test.ping");
        ensure!(!self.arg.as_ref().is_some_and(Value::is_object), "`arg` takes a list");
        self.dispatch().check()
    }

    fn apply(self, context: &Context<'_, Step>) -> Result<Outcome> {
        let name = &self.name;
        if context.test {
            let target = self.dispatch().spec()?.text;
            let comment = format!("Function {name} would be executed on target {target}");
            return Ok(Outcome::would_change(comment, Value::Null));
        }
        let chunk = context.chunk;
        let is_this = |it: &&Chunk| it.id == chunk.id && it.module == chunk.module;
        let call = self.call(context.chunks.iter().find(is_this).unwrap_or(chunk));
        let tally = self.dispatch().run(context, ("function", call), self.expect_minions)?;
        if let Some(failure) = tally.nobody("No minions responded") {
            return Ok(failure);
        }
        let allowed = tally.allowed_failures(self.allow_fail);
        let (mut returns, mut failures) = (Map::new(), BTreeMap::<String, Option<String>>::new());
        for (label, (value, retcode)) in tally.returns {
            if retcode != 0 || value == false || !self.passes(context.host, &label, &value)? {
                failures.insert(label.clone(), None);
            }
            returns.insert(label, value);
        }
        let ran_on = listed(returns.keys().map(|label| label.as_str()));
        for (label, why) in tally.missing {
            returns.insert(label.clone(), false.into());
            failures.insert(label, Some(why));
        }
        failures.retain(|label, _| !may_fail(&self.fail_minions, label));

        let mut outcome = Outcome::unchanged("Function ran successfully.");
        if failures.len() > allowed {
            let failed = listed(failures.keys().map(String::as_str));
            outcome =
                Outcome::failed(format!("Running function {name} failed on minions: {failed}"));
        }
        if !ran_on.is_empty() {
            outcome.comment += &format!(" Function {name} ran on {ran_on}.");
        }
        for why in failures.into_values().flatten() {
            outcome.comment += &format!("\n{why}");
        }
        outcome.warnings = tally.warnings;
        Ok(outcome.with_changes(json!({"ret": returns})))
    }
}

impl RunFunction {
    /// `written` is the step before its slots were resolved. A slot's value may come from a minion,
    /// so it is one positional argument, even if it looks like several or like a keyword.
    pub(super) fn call(&self, written: &Chunk) -> Call {
        let written = &written.arguments["arg"];
        let arg = match self.arg.clone() {
            None => Vec::new(),
            Some(Value::Array(arg)) => arg,
            Some(Value::String(words)) if !has_slot(written) => {
                words.split_whitespace().map(Value::from).collect()
            }
            Some(one) => vec![one],
        };
        let mut call = Call { function: self.name.clone(), ..Call::default() };
        let mut keywords = Vec::new();
        for (index, value) in arg.into_iter().enumerate() {
            let source = written.as_array().and_then(|all| all.get(index)).unwrap_or(written);
            let is_positional = source.is_string() && has_slot(source)
                || salt_arguments::call(String::new(), vec![value.clone()], None).kwargs.is_empty();
            if is_positional { call.args.push(value.into()) } else { keywords.push(value) }
        }
        call.kwargs = salt_arguments::call(String::new(), keywords, self.kwarg.clone()).kwargs;
        call
    }

    /// Whether the `fail_function`, if there is one, accepts a return.
    fn passes(&self, step: &Step, label: &str, value: &Value) -> Result<bool> {
        let Some(function) = self.fail_function.clone() else { return Ok(true) };
        let call = Call { function, args: vec![value.clone().into()], kwargs: Vec::new() };
        step.perform(&format!("fail_function/{label}"), functions::has_effects(&call), || {
            Ok(python::is_true(&functions::call(&step.execution().inputs, &call, false)?.value))
        })
    }

    fn dispatch(&self) -> Dispatch<'_> {
        let Self { tgt_type, ssh, timeout, subset, failhard, .. } = *self;
        let (tgt, batch) = (&self.tgt, self.batch.as_deref());
        Dispatch { tgt, tgt_type, ssh, timeout, batch, subset, failhard }
    }
}
