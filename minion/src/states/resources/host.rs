//! Calls and state runs on a roster's host, through its agent.

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, anyhow, bail};
use brine_runtime::function::Return;
use brine_runtime::locked::Locked;
use brine_runtime::{python, secrets};
use brine_sls::tree::TreePath;
use brine_states::CompiledRun;
use brine_wire::Call;
use brine_wire::value::{Map, Value, json, to_value};

use super::answers::Answers;
use super::grants::{Use, could_name_a_file};
use crate::exec::resource::Remote;
use crate::exec::{BlockingContext, CallContext, RunRequest};
use crate::resources::BackendKind;
use crate::resources::agent::protocol::{Order, RunChoices, ToAgent};
use crate::resources::ssh::{Agent, Reply};

pub(super) struct HostRemote {
    session: Mutex<Session>,
    /// See [`Order::Apply`].
    queue: Option<bool>,
}

struct Session {
    agent: Agent,
    answers: Answers,
}

/// Runs a job's function on the host.
pub(super) fn call_once(ctx: &BlockingContext, call: &Call) -> Result<Return> {
    Session::start(ctx, None)?.0.call(ctx, call)
}

impl HostRemote {
    /// Starts the agent, and gives the run all the grains that a minion on the host would have.
    pub(super) fn for_run(
        ctx: &BlockingContext,
        request: &RunRequest,
        queue: Option<bool>,
    ) -> Result<Self> {
        let run = ctx.call_ctx.snapshot.as_ref().context("the run has no files")?;
        let (saltenv, pillarenv) = (request.saltenv.clone(), request.pillarenv.clone());
        let (session, grains) =
            Session::start(ctx, Some(RunChoices { saltenv, pillarenv, test: run.test }))?;
        *run.cached_grains() = Some(Arc::new(grains));
        Ok(Self { session: session.into(), queue })
    }
}

impl Remote for HostRemote {
    fn has_function(&self, ctx: &CallContext, name: &str) -> bool {
        ctx.functions.contains(name)
    }

    fn call(&self, ctx: &BlockingContext, call: &Call) -> Result<Return> {
        self.session.locked().call(ctx, call)
    }

    fn apply(&self, ctx: &BlockingContext, run: &CompiledRun) -> Option<Result<Return>> {
        Some(Ok(self.session.locked().apply(ctx, run, self.queue).unwrap_or_else(failure)))
    }
}

impl Session {
    /// Returns the host's grains too, for a run.
    fn start(ctx: &BlockingContext, run: Option<RunChoices>) -> Result<(Self, Map)> {
        let managed = ctx.call_ctx.managed().context("the call is for no resource")?;
        let BackendKind::Ssh(ssh) = &managed.backend.kind else { bail!("the type has no roster") };
        let (name, minion) = (managed.name.clone(), &ctx.call_ctx.settings);
        let host = ssh.roster().hosts()?.get(&name.id).cloned();
        let host = host.context("the roster no longer has this host")?;

        // The host cannot choose these.
        let mut fixed = host.grains.clone();
        fixed.extend([
            ("id", json!(name.id)),
            ("resource_id", json!(name.id)),
            ("resource_type", json!(name.rtype)),
        ]);
        let mut settings = Map::new();
        if let Some(snapshot) = &ctx.call_ctx.snapshot
            && let Value::Object(tree) = to_value(snapshot.files.tree_settings(&minion.tree))?
        {
            settings = tree;
        }
        settings
            .extend([("grains", fixed.clone().into()), ("saltenv", json!(minion.states.saltenv))]);
        settings.retain(|_, value| !value.is_null());

        let mut answers = Answers::default();
        answers.pillarenv = run.as_ref().and_then(|run| run.pillarenv.clone());
        let mut session = Self { agent: ctx.wait(ssh.start_agent(&host))?, answers };
        let extra = Value::from(ssh.extra_files());
        let environments = match &ctx.call_ctx.snapshot {
            Some(run) => Vec::from_iter(run.files.environments().map(str::to_owned)),
            None => vec![default_environment(ctx)?],
        };
        for environment in &environments {
            let all = Use { environment, sls: &TreePath::new("")?, takes_directories: true };
            session.answers.grants.add(&extra, all);
        }
        let own = session.order(ctx, Order::Start { name, settings, run })?.value;
        let mut grains = managed.grains.clone();
        grains.extend(own.as_object().cloned().unwrap_or_default());
        grains.retain(|_, value| !could_name_a_file(value));
        grains.extend(fixed);
        Ok((session, grains))
    }

    fn call(&mut self, ctx: &BlockingContext, call: &Call) -> Result<Return> {
        let arguments = Value::from(call.as_list());
        let saltenv = call.kwargs.iter().find(|(name, _)| name == "saltenv");
        let saltenv = saltenv.map(|(_, given)| brine_sls::data::text(given));
        let environment = &saltenv.map_or_else(|| default_environment(ctx), Ok)?;
        let takes_directories = call.function.ends_with("_dir");
        let sls = &TreePath::new("")?;
        self.answers.grants.add(&arguments, Use { environment, sls, takes_directories });
        self.order(ctx, Order::Call(call.clone()))
    }

    fn apply(
        &mut self,
        ctx: &BlockingContext,
        run: &CompiledRun,
        queue: Option<bool>,
    ) -> Result<Return> {
        let default = default_environment(ctx)?;
        for chunk in run.chunks() {
            let arguments = Value::from(chunk.arguments.clone());
            let takes_directories = chunk.function == "recurse" || chunk.module == "module";
            // The functions that a `module` state calls do not know its environment.
            let others = (chunk.module == "module").then_some(&default);
            for environment in [&chunk.environment].into_iter().chain(others) {
                let all = Use { environment, sls: &chunk.file, takes_directories };
                self.answers.grants.add(&arguments, all);
            }
            // A state that listens sends a second event.
            self.answers.events += 2 * usize::from(python::is_true(&arguments["fire_event"]));
        }
        let run = to_value(run)?;
        let secrets = secrets::within(&run);
        self.order(ctx, Order::Apply { run, secrets, queue })
    }

    /// Sends an order, and answers the agent's questions until it is done.
    fn order(&mut self, ctx: &BlockingContext, order: Order) -> Result<Return> {
        let lost = match order {
            Order::Apply { .. } => {
                "the host gave no result, and may have applied some or all states"
            }
            Order::Call(_) => "the host gave no result, and may have run the function",
            _ => "Brine's agent did not start on the host",
        };
        let (mut message, mut bytes) = (ToAgent::Order(order), Vec::new());
        loop {
            let agent = &mut self.agent;
            let exchange = async {
                agent.send(&message, &bytes).await?;
                agent.receive().await
            };
            let question = match ctx.wait(exchange).context(lost)? {
                Reply::Done(outcome) => return outcome.map_err(|why| anyhow!(why)),
                Reply::Question(question) => question,
            };
            (message, bytes) = match self.answers.answer(ctx, question) {
                Ok((answer, bytes)) => (ToAgent::Answer(Ok(answer)), bytes),
                Err(error) => (ToAgent::Answer(Err(format!("{error:#}"))), Vec::new()),
            };
            self.agent.add_waste(std::mem::take(&mut self.answers.waste)).context(lost)?;
        }
    }
}

/// The return for a failure outside the compiler. A list of errors would be shown as a failure to compile.
pub(super) fn failure(error: anyhow::Error) -> Return {
    Return::failure(format!("ERROR: {error:#}"))
}

fn default_environment(ctx: &BlockingContext) -> Result<String> {
    Ok(ctx.url("salt://", None)?.environment)
}
