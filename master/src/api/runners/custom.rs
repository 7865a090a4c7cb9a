//! Runs the runners that are written in Python, and describes them in `doc.runner`.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use brine_pillar_python::{Environment, PythonRun};
use brine_python::{Code, Error, Kind, Request};
use brine_runtime::cli::UsageError;
use brine_runtime::daemon::blocking;
use brine_runtime::function::{Function, Return, documentation};
use brine_sls::pillar::{PillarContext, Subject};
use brine_wire::Call;
use brine_wire::value::{Map, Value};
use serde::Deserialize;

use super::{Lossless, Need, ReplyItem, Runner, RunnerContext, exists};
use crate::api::for_python;
use crate::content::python::CancelOnDrop;

pub(super) const RUNNERS: &[Runner] = &[Runner::of::<Documentation>(Need::Granted)];

/// The kinds that a runner can use.
const KINDS: &[Kind] = &[Kind::Runners, Kind::Modules, Kind::Utils];

/// Runs the call if a custom module has its function. Returns whether one has.
pub(super) async fn try_run(call: &Call, run: &RunnerContext) -> Result<bool> {
    let (name, is_builtin) = (&call.function, exists(&call.function));
    if !run.master.python.has_runners {
        if !is_builtin
            && run.master.python.read(&[Kind::Runners]).await.is_ok_and(|it| !it.is_empty())
        {
            let unknown = super::RUNNERS.find(name).err().map(|why| why.to_string());
            let why = unknown.unwrap_or_default() + " Custom runners need `runner_python: true`.";
            bail!(UsageError(why));
        }
        return Ok(false);
    }
    let code = match code(run).await {
        // The built-in runners are how a broken file server is examined and repaired.
        Err(error) if is_builtin => {
            return run.sink.warn(format!("{error:#}")).await.map(|()| false);
        }
        code => code?,
    };
    if !code.may_provide(Kind::Runners, name, is_builtin) {
        return Ok(false);
    }
    // Python runs as the master does, also where it replaces a built-in runner.
    run.rights.runner(call, Need::Named)?;
    let (call, jid) = (call.clone(), run.jid.to_string());
    let outcome = in_python(run, code, move |python, context| {
        let mut request = Request::new(Kind::Runners, &call);
        request.variables.insert("__tag__", format!("salt/run/{jid}").into());
        request.variables.insert("__jid__", jid.into());
        python.invoke_custom(context, &request)
    });
    match outcome.await? {
        Ok(returned) => reply(run, returned).await.map(|()| true),
        Err(Error::Absent { .. }) if is_builtin => Ok(false),
        Err(absent @ Error::Absent { .. }) => bail!(UsageError(absent.to_string())),
        Err(error) => Err(error.into()),
    }
}

/// The current modules of the runners.
pub(super) async fn code(run: &RunnerContext) -> Result<Code> {
    let (files, pool) = (run.master.python.read(KINDS).await?, run.master.python.pool.clone());
    blocking(move || pool.store(&files)).await
}

/// Runs `work` on a blocking thread. Its Python is killed if the caller disconnects.
pub(super) async fn in_python<T: Send + 'static>(
    run: &RunnerContext,
    code: Code,
    work: impl FnOnce(&PythonRun, &Arc<PillarContext>) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (master, cancel) = (&run.master, CancelOnDrop::default());
    let environment = Environment {
        pool: master.python.pool.clone(),
        options: master.python.options.clone(),
        api: Some(for_python(master, run.principal.clone())),
        supervisor: Some(cancel.0.clone()),
        timeout: None,
        is_runner: true,
    };
    let id = master.python.master_id.as_str();
    let grains = Map::from_iter([("id", Value::from(id)), ("kernel", "Linux".into())]);
    let subject = Subject::minion(id.parse()?, grains, None);
    let context = Arc::new(PillarContext::without_pillar(subject, master.nodegroups.get()));
    blocking(move || work(&PythonRun::new(environment, code), &context)).await
}

pub(super) async fn reply(run: &RunnerContext, Return { value, retcode }: Return) -> Result<()> {
    run.sink.send(ReplyItem::Value(Lossless(value))).await?;
    ensure!(retcode == 0, "the runner's retcode is {retcode}");
    Ok(())
}

#[derive(Deserialize)]
struct Documentation {}

impl Function<RunnerContext, ()> for Documentation {
    const NAME: &str = "doc.runner";
    const HELP: &str = "Describes every runner, with the custom ones.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let builtin = super::RUNNERS.entries().map(|it| (it.name, it.documentation().into()));
        let mut all: Map = builtin.collect();
        let code = if run.master.python.has_runners { code(&run).await? } else { Code::default() };
        if code.has(Kind::Runners) {
            let custom =
                in_python(&run, code, |python, context| python.list(context, Kind::Runners));
            for function in custom.await? {
                let names = Vec::from_iter(function.parameters.iter().map(|it| it.name.as_str()));
                let text = documentation(function.doc.trim(), &names);
                all.insert(function.name.as_str(), text.trim_start().into());
            }
        }
        all.sort_keys();
        run.reply(Value::from(all)).await
    }
}
