//! A state that another state calls, through Python's `__states__` or `state.single`.

use anyhow::Result;
use brine_runtime::python;
use brine_wire::value::{Map, Value};

use super::call::{CallMode, StateCall, failure};
use super::common_args::BoundChunk;
use crate::compile::Chunk;
use crate::context::Context;
use crate::runtime::Runtime;
use crate::state::{Outcome, StateFunction};

impl Context<'_> {
    /// Applies the state function `name`, with its guards, slots and retries, and returns what
    /// `state.single` does.
    pub fn apply_single(&self, runtime: &dyn Runtime, name: &str, arguments: Map) -> Value {
        let mut chunk = self.nested_chunk(name, arguments);
        chunk.id.clone_from(&chunk.name);
        let context = Context { chunk: &chunk, required: &[], changed: &[], ..*self };
        let called = StateCall::new(&chunk, CallMode::Apply, runtime).run(runtime, context);
        let mut result = called.outcome.into_value(chunk.arguments["name"].clone());
        result["__id__"] = chunk.id.as_str().into();
        result["__sls__"] = Value::Null;
        result["__run_num__"] = 0_u64.into();
        Value::from_iter([(chunk.tag(), result)])
    }

    /// Applies `function`, whose full name is `name`. As in Salt, requisites and guards among the
    /// arguments have no effect.
    pub fn apply_nested(
        &self,
        runtime: &dyn Runtime,
        name: &str,
        function: Box<dyn StateFunction>,
        arguments: Map,
        test: bool,
    ) -> Outcome {
        let chunk = self.nested_chunk(name, arguments);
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

    fn nested_chunk(&self, name: &str, mut arguments: Map) -> Chunk {
        let mut chunk = self.chunk.clone();
        let (module, short_name) = name.split_once('.').unwrap_or_default();
        (chunk.module, chunk.function) = (module.into(), short_name.into());
        if let Some(environment) = arguments.remove("saltenv").filter(|it| !it.is_null()) {
            chunk.environment = python::text(&environment);
        }
        arguments.retain(|key, _| !key.starts_with("__"));
        chunk.name = python::text(&arguments["name"]);
        chunk.arguments = arguments;
        chunk
    }
}
