//! The functions and the states of a driver, within a state run.

use anyhow::{Context as _, Result, bail, ensure};
use brine_runtime::function::Return;
use brine_runtime::python;
use brine_sls::tree::Content;
use brine_states::{Context, ExtraArguments, Outcome, StateFunction, Url};
use brine_wire::Call;
use brine_wire::value::{Map, Value, from_value, json};
use serde::Deserialize;

use super::grants::texts;
use crate::exec::resource::Remote;
use crate::exec::{BlockingContext, CallContext};
use crate::resources::BackendKind;
use crate::resources::driver::StateRequest;
use crate::resources::driver::settings::DriverState;

/// The arguments that Brine uses to render a state's files.
const TEMPLATE_ARGUMENTS: [&str; 3] = ["template", "defaults", "context"];

pub(super) struct DriverRemote;

impl Remote for DriverRemote {
    fn has_function(&self, ctx: &CallContext, name: &str) -> bool {
        let kind = ctx.managed().map(|managed| &managed.backend.kind);
        matches!(kind, Some(BackendKind::Driver(driver)) if driver.may_have(name))
    }

    /// The driver's `error` is an error here too, so that no template or guard takes it for a value.
    fn call(&self, ctx: &BlockingContext, call: &Call) -> Result<Return> {
        let is_listed = self.has_function(&ctx.call_ctx, &call.function);
        request(ctx, call.clone(), None, is_listed)
    }
}

fn request(
    ctx: &BlockingContext,
    call: Call,
    state: Option<StateRequest>,
    is_listed: bool,
) -> Result<Return> {
    let managed = ctx.call_ctx.managed().context("the call is for no resource")?;
    let unavailable = format!("'{}' is not available for {}.", call.function, managed.name);
    let (BackendKind::Driver(driver), true) = (&managed.backend.kind, is_listed) else {
        bail!(unavailable)
    };
    let answer =
        ctx.wait(async { Ok(driver.request(call, state, managed.record.clone()).await) })?;
    let answer = answer.context(unavailable)?;
    match answer.value.as_str().and_then(|text| text.strip_prefix("ERROR: ")) {
        Some(why) if answer.retcode != 0 => bail!("{why}"),
        _ => Ok(answer),
    }
}

pub(super) fn state(
    name: &str,
    declared: DriverState,
    ctx: &BlockingContext,
) -> Box<dyn StateFunction> {
    Box::new(State { name: name.into(), declared, ctx: ctx.clone() })
}

/// A state that the compiler can ask about, and that only a driver could apply.
pub(super) fn described(name: &str, watch: bool, ctx: &BlockingContext) -> Box<dyn StateFunction> {
    state(name, DriverState { watch, ..DriverState::default() }, ctx)
}

struct State {
    name: String,
    declared: DriverState,
    ctx: BlockingContext,
}

#[derive(Deserialize)]
struct Answer {
    result: Value,
    changes: Option<Map>,
    #[serde(default)]
    comment: String,
}

impl State {
    fn run(&self, arguments: &Map, context: &Context<'_>, watch: bool) -> Result<Outcome> {
        let mut pillar = Map::new();
        for key in &self.declared.pillar.0 {
            pillar.extend(context.pillar_at(key, None)?.map(|value| (key.as_str(), value)));
        }
        let mut own = arguments.clone();
        let is_template = !arguments["template"].is_null();
        own.retain(|name, _| !is_template || !TEMPLATE_ARGUMENTS.contains(&name.as_str()));
        let mut files = Map::new();
        for url in own.values().flat_map(texts).filter(|text| text.starts_with("salt://")) {
            files.insert(url, self.file(url, arguments, context)?);
        }
        let kwargs = own.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        let call = Call { function: self.name.clone(), args: Vec::new(), kwargs };
        let state = StateRequest { test: context.test, watch, files, pillar };
        let answer = request(&self.ctx, call, Some(state), true)?;
        let malformed = "the driver must return a map with `result`, `changes` and `comment`";
        ensure!(answer.value.get("result").is_some(), malformed);
        let Answer { result, changes, comment } =
            from_value(answer.value).ok().context(malformed)?;
        let changes = changes.unwrap_or_default();
        let result = match result {
            Value::Bool(true) if answer.retcode != 0 => Some(false),
            Value::Bool(true) if context.test && !changes.is_empty() => None,
            Value::Bool(result) => Some(result),
            Value::Null if context.test => None,
            _ => bail!("the driver's `result` must be true or false, or null in test mode"),
        };
        Ok(Outcome { result, comment, changes, warnings: Vec::new() })
    }

    /// A file's text, or the path of the minion's copy if it is large or is not text.
    fn file(&self, url: &str, arguments: &Map, context: &Context<'_>) -> Result<Value> {
        let missing = || format!("there is no file {url}");
        if !arguments["template"].is_null() {
            let engine = python::text(&arguments["template"]);
            ensure!(engine == "jinja", "a resource's `template` must be jinja, and is {engine}");
            let maps = ["defaults", "context"].map(|name| arguments[name].as_object());
            let variables = Map::from_iter(maps.into_iter().flatten().flat_map(Map::clone));
            return Ok(json!({"text": context.render(url, &variables)?.with_context(missing)?}));
        }
        let content = context.file(url)?.with_context(missing)?;
        if let Some(text) = small_text(&content)? {
            return Ok(json!({"text": text}));
        }
        let url = Url::parse(url, Some(context.chunk.environment.clone()))?;
        let path = self.ctx.with_files(|files| files.cache(&url))?;
        Ok(json!({"path": path.to_string_lossy()}))
    }
}

fn small_text(content: &Content) -> Result<Option<String>> {
    let piece = content.piece(0)?;
    let is_whole = piece.len() as u64 == content.size()?;
    Ok(String::from_utf8(piece).ok().filter(|_| is_whole))
}

impl StateFunction for State {
    fn documentation(&self) -> String {
        String::new()
    }

    fn has_parameter(&self, _: &str) -> bool {
        false
    }

    fn takes_any_argument(&self) -> bool {
        true
    }

    fn extra_arguments(&self) -> ExtraArguments {
        ExtraArguments::Rejected
    }

    fn has_reaction(&self) -> bool {
        self.declared.watch
    }

    fn check(&self, _: &Map) -> Result<()> {
        Ok(())
    }

    fn apply(&self, arguments: &Map, context: &Context<'_>) -> Result<Outcome> {
        self.run(arguments, context, false)
    }

    fn react(&self, arguments: &Map, context: &Context<'_>) -> Option<Result<Outcome>> {
        self.declared.watch.then(|| self.run(arguments, context, true))
    }
}
