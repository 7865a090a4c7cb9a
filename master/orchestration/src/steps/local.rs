//! Any other state, which runs on the master's own host.

use anyhow::Result;
use brine_states::{Context, ExtraArguments, Outcome, StateFunction};
use brine_wire::value::{Map, Value};

use crate::step::Step;

pub(super) struct LocalState(pub(super) Step);

impl LocalState {
    fn run(&self, arguments: &Map, context: &Context<'_>, reacts: bool) -> Result<Outcome> {
        let (inputs, chunk) = (&self.0.execution().inputs, context.chunk);
        let result: Value = self.0.perform("apply", !context.test, || {
            let local = inputs.local(&format!("the state {}", chunk.full_function()))?;
            let pillar = &inputs.data()?.pillar.0.pillar;
            Ok(local.apply(chunk, arguments, pillar, context.test, reacts)?.into_value(Value::Null))
        })?;
        Ok(Outcome::of_result(&result))
    }
}

impl StateFunction for LocalState {
    fn documentation(&self) -> String {
        String::new()
    }

    /// A file state runs its `check_cmd` itself, on the new content.
    fn has_parameter(&self, name: &str) -> bool {
        name == "check_cmd"
    }

    fn takes_any_argument(&self) -> bool {
        true
    }

    fn extra_arguments(&self) -> ExtraArguments {
        ExtraArguments::Rejected
    }

    fn has_reaction(&self) -> bool {
        false
    }

    /// Only `brine-call` knows the state's arguments.
    fn check(&self, _: &Map) -> Result<()> {
        Ok(())
    }

    fn apply(&self, arguments: &Map, context: &Context<'_>) -> Result<Outcome> {
        self.run(arguments, context, !context.changed.is_empty())
    }

    /// After a `watch`, the journal gives the outcome of `apply`, which has already reacted.
    fn react(&self, arguments: &Map, context: &Context<'_>) -> Option<Result<Outcome>> {
        Some(self.run(arguments, context, true))
    }
}
