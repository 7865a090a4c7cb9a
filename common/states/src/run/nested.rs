//! A state that another state calls, through Python's `__states__`.

use anyhow::Result;
use brine_runtime::python;
use brine_wire::value::Map;

use super::call::failure;
use super::common_args::BoundChunk;
use crate::context::Context;
use crate::runtime::Runtime;
use crate::state::{Outcome, StateFunction};

impl Context<'_> {
    /// Applies `function`, whose full name is `name`. As in Salt, requisites and guards among the
    /// arguments have no effect.
    pub fn apply_nested(
        &self,
        runtime: &dyn Runtime,
        name: &str,
        function: Box<dyn StateFunction>,
        mut arguments: Map,
        test: bool,
    ) -> Outcome {
        let mut chunk = self.chunk.clone();
        let (module, short_name) = name.split_once('.').unwrap_or_default();
        (chunk.module, chunk.function) = (module.into(), short_name.into());
        if let Some(environment) = arguments.remove("saltenv").filter(|it| !it.is_null()) {
            chunk.environment = python::text(&environment);
        }
        arguments.retain(|key, _| !key.starts_with("__"));
        chunk.name = python::text(&arguments["name"]);
        chunk.arguments = arguments;

        let apply = || -> Result<Outcome> {
            let bound = BoundChunk::with_function(&chunk, function, runtime)?;
            let test = test || bound.common.test;
            let context = Context { chunk: &chunk, extra: &bound.extra, test, ..*self };
            let mut outcome = runtime.track_effects(&chunk, &|| {
                bound.function.apply(&bound.arguments, &context).unwrap_or_else(failure)
            });
            outcome.warnings.extend(bound.warnings.iter().cloned());
            Ok(outcome)
        };
        apply().unwrap_or_else(failure)
    }
}
