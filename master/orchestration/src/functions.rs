//! The execution functions of an orchestration's templates, slots and guards.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::arguments::{Keywords, Rest, bind};
use brine_runtime::function::Return;
use brine_runtime::python;
use brine_sls::pillar::PillarContext;
use brine_sls::render::sls_names;
use brine_sls::template::{Functions, PortableFunction, Scope, Templates};
use brine_sls::tree::Layers;
use brine_states::{Url, is_read_only};
use brine_wire::value::{Map, Value};
use brine_wire::{Argument, Call};
use serde::Deserialize;

use crate::inputs::Inputs;
use crate::salt_arguments;

const OWN: &[&str] = &[
    "cp.get_file_str",
    "cp.list_master",
    "cp.list_states",
    "mine.get",
    "pillar.items",
    "pillar.raw",
    "saltutil.cmd",
    "saltutil.runner",
    "saltutil.wheel",
    "test.echo",
    "test.false",
    "test.ping",
    "test.true",
];

/// The runners and wheel functions that change nothing.
const READERS: &str = "\
    cache.grains cluster.members cluster.status config.values fileserver.envs fileserver.file_list \
    jobs.active jobs.exit_success jobs.last_run jobs.list_job jobs.list_jobs jobs.lookup_jid \
    key.finger key.list key.list_all key.name_match key.print manage.alived manage.down \
    manage.present manage.status manage.up manage.versions mine.get minions.connected \
    pillar.show_pillar plan.list plan.show resource.count resource.list resource.list_grains \
    resource.query resource.schema resource.show_grains state.orchestrate_status test.arg";

/// The arguments of `saltutil.runner` and `saltutil.wheel`.
#[derive(Deserialize)]
struct PassedOn {
    name: String,
    args: Rest,
    arg: Option<Vec<Value>>,
    kwarg: Option<Map>,
    kwargs: Keywords,
}

#[derive(Deserialize)]
struct InTree {
    path: String,
    saltenv: Option<String>,
}

#[derive(Deserialize)]
struct Listing {
    saltenv: Option<String>,
    #[serde(default)]
    prefix: String,
}

/// Whether the function needs nothing of the master's own host.
pub(crate) fn is_builtin(name: &str) -> bool {
    let reads_host = name.starts_with("file.") || name == "pillar.file_exists";
    OWN.contains(&name)
        || portable(name).is_some()
        || PillarContext::has_builtin(name) && !reads_host
}

/// Whether the call may change something.
pub(crate) fn has_effects(call: &Call) -> bool {
    match call.function.as_str() {
        "saltutil.runner" | "saltutil.wheel" => passed_on(call).is_ok_and(|inner| {
            let removes_keys = inner.function == "manage.down" && !inner.args.is_empty()
                || inner
                    .kwargs
                    .iter()
                    .any(|it| it.0 == "removekeys" && python::is_true(&it.1.value));
            match inner.function.as_str() {
                "salt.execute" => job_has_effects(&inner),
                name => removes_keys || !READERS.split_whitespace().any(|it| it == name),
            }
        }),
        "saltutil.cmd" => job_has_effects(call),
        name => !is_builtin(name) && !is_read_only(call),
    }
}

/// `call` has the arguments of Salt's `LocalClient.cmd`.
fn job_has_effects(call: &Call) -> bool {
    let named = call.kwargs.iter().find(|it| it.0 == "fun").map(|it| &it.1);
    let function = call.args.get(1).or(named).map(|it| python::text(&it.value)).unwrap_or_default();
    // `file.find` deletes with some arguments, and a comma joins several functions.
    let is_plain = function != "file.find" && !function.contains(',');
    let is_test = ["test.ping", "test.echo"].contains(&function.as_str());
    !(is_test || is_plain && is_read_only(&Call { function, ..Call::default() }))
}

pub(crate) fn call(inputs: &Inputs, call: &Call, as_condition: bool) -> Result<Return> {
    let (host, name) = (&*inputs.host, call.function.as_str());
    let environment = |given: Option<String>| {
        given.or_else(|| inputs.options.saltenv.clone()).unwrap_or_else(|| "base".into())
    };
    let value = match name {
        "saltutil.runner" => host.runner(&passed_on(call)?)?,
        "saltutil.wheel" => host.wheel(&passed_on(call)?)?,
        "saltutil.cmd" => host.job(call)?,
        "mine.get" => match host.runner(call)? {
            Value::Null => Map::new().into(),
            entries => entries,
        },
        "pillar.items" | "pillar.raw" if call.args.is_empty() => {
            inputs.data()?.pillar.0.pillar.clone().into()
        }
        "cp.get_file_str" => {
            let InTree { path, saltenv } = bind(call)?;
            let url = Url::parse(&path, Some(environment(saltenv)))?;
            match host.files(&url.environment)?.read(&url.path)? {
                Some(bytes) => std::str::from_utf8(&bytes).context("the file is not text")?.into(),
                None => false.into(),
            }
        }
        "cp.list_master" | "cp.list_states" => {
            let Listing { saltenv, prefix } = bind(call)?;
            let files = host.files(&environment(saltenv))?.list()?;
            let mut names = match name {
                "cp.list_states" => sls_names(&files),
                _ => files.iter().map(ToString::to_string).collect(),
            };
            names.retain(|name| name.starts_with(&prefix));
            names.into()
        }
        "test.echo" => call.args.first().context("test.echo needs a text")?.value.clone(),
        "test.ping" | "test.true" => true.into(),
        "test.false" => false.into(),
        _ if !is_builtin(name) => {
            let local = inputs.local(&format!("the function {name}"))?;
            return local.call(call, &inputs.data()?.pillar.0.pillar, as_condition);
        }
        _ => match portable(name) {
            Some(function) => {
                let templates = Templates::new(Arc::new(Layers::default()));
                function.call(call, &templates, &Scope::new(Arc::new(NoFunctions)))?
            }
            None => {
                let answer = inputs.data()?.pillar.0.call_own(call);
                answer.with_context(|| format!("{name} takes no argument here"))??
            }
        },
    };
    Ok(Return::ok(value))
}

/// Refuses a call that may change something, for a run that must not.
pub(crate) fn ensure_harmless(call: &Call) -> Result<()> {
    ensure!(
        !has_effects(call),
        "this call of {} may change something, so it is not made with test=True or to show a file",
        call.function
    );
    Ok(())
}

fn portable(name: &str) -> Option<&'static PortableFunction> {
    PortableFunction::all().find(|function| function.name == name)
}

fn passed_on(call: &Call) -> Result<Call> {
    let PassedOn { name, args, arg, kwarg, kwargs } = bind(call)?;
    let mut passed = salt_arguments::call(name, arg.unwrap_or_default(), kwarg);
    // In Salt, the second and third arguments of `saltutil.runner` are `arg` and `kwarg`.
    for (index, argument) in args.0.into_iter().enumerate() {
        match (call.function.as_str(), index, argument.value) {
            ("saltutil.runner", 0, Value::Array(arg)) => {
                passed.args.extend(arg.into_iter().map(Argument::from))
            }
            ("saltutil.runner", 1, Value::Object(kwarg)) => passed.kwargs.extend(
                kwarg.into_iter().map(|(name, it)| (String::from(name), Argument::from(it))),
            ),
            (_, _, value) => passed.args.push(value.into()),
        }
    }
    passed.kwargs.extend(kwargs.0);
    Ok(passed)
}

pub(crate) struct NoFunctions;

impl Functions for NoFunctions {
    fn has(&self, _: &str) -> bool {
        false
    }

    fn call(&self, call: &Call) -> Result<Value> {
        bail!("{} cannot be called from a slot's template", call.function)
    }
}
