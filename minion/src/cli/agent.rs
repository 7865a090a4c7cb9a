//! `--agent`: the program as a minion's agent on a roster's host.
//!
//! It runs from `DIR/BUILD/`. `DIR/data` has what a minion would keep, such as file backups, and
//! each process has a scratch directory for its copies of files.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use brine_runtime::config::{Role, Settings};
use brine_runtime::daemon::{self, blocking};
use brine_runtime::function::Return;
use brine_runtime::{secrets, storage};
use brine_wire::minion::resource_states::ResourceName;
use brine_wire::value::{Map, from_value, json, to_value};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::sleep;

use crate::daemon::Config;
use crate::exec::resource::{OnHost, ResourceSide};
use crate::exec::{BlockingContext, CallContext, Process, RunRequest};
use crate::resources::agent::protocol::{FromAgent, Identity, Order, RunChoices, VERSION};
use crate::resources::agent::{BUILD_PREFIX, FLAG, Manager, UPLOAD_PREFIX};
use crate::states::declared_states;
use crate::states::resources::apply_as_agent;

const SCRATCH_PREFIX: &str = "run-";

/// How long each kind of entry in the directory is kept after its last use.
const RETENTION: [(&str, Duration); 3] = [
    (BUILD_PREFIX, Duration::from_secs(7 * 86_400)),
    (UPLOAD_PREFIX, Duration::from_secs(86_400)),
    (SCRATCH_PREFIX, Duration::from_secs(5)),
];

/// Time for a stopped run's thread to kill its command and remove its temporary files.
const CLEANUP_DELAY: Duration = Duration::from_millis(300);

struct Agent {
    manager: Arc<Manager>,
    build: PathBuf,
    dir: PathBuf,
    scratch: PathBuf,
    ctx: Option<CallContext>,
}

/// Runs the agent if the command line asks for it. It must be called before any thread starts.
pub(super) fn run_if_requested() -> Option<Result<ExitCode>> {
    let mut arguments = std::env::args_os();
    // Under a loader that was sent along, `current_exe` would be that loader.
    let program = PathBuf::from(arguments.next()?);
    arguments.next().filter(|flag| flag == FLAG)?;
    Some(run(&program).map(|()| ExitCode::SUCCESS))
}

fn run(program: &Path) -> Result<()> {
    let is_build = |dir: &&Path| {
        dir.file_name().is_some_and(|it| it.to_string_lossy().starts_with(BUILD_PREFIX))
    };
    let build = program.parent().filter(is_build).context("only a minion can start an agent")?;
    let dir = build.parent().context("only a minion can start an agent")?;
    let _ = File::open(build).and_then(|build| build.set_modified(SystemTime::now()));
    remove_unused(dir);
    let scratch = tempfile::Builder::new().prefix(SCRATCH_PREFIX).tempdir_in(dir)?;
    let _lock = storage::lock_dir(scratch.path())?;
    let (manager, orders) = Manager::connect()?;
    let (build, dir) = (build.to_owned(), dir.to_owned());
    let agent = Agent { manager, build, dir, scratch: scratch.path().into(), ctx: None };
    daemon::run(1, serve(agent, orders))
}

/// Removes old builds, and what killed processes have left.
fn remove_unused(dir: &Path) {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let age = entry.metadata().ok().and_then(|it| it.modified().ok()?.elapsed().ok());
        let is_old = RETENTION.iter().any(|&(it, kept)| name.starts_with(it) && age > Some(kept));
        if is_old && File::open(entry.path()).is_ok_and(|it| it.try_lock().is_ok()) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

/// An order that has begun is finished even if the connection ends. Only another order stops it.
async fn serve(mut agent: Agent, mut orders: UnboundedReceiver<Order>) -> Result<()> {
    let (manager, mut heartbeat) = (agent.manager.clone(), Duration::from_secs(1));
    while let Some(order) = orders.recv().await {
        match order {
            Order::Stop => break,
            Order::Hello { heartbeat_ms, .. } => heartbeat = Duration::from_millis(heartbeat_ms),
            _ => {}
        }
        let mut work = Box::pin(agent.execute(order));
        let outcome = loop {
            tokio::select! {
                outcome = &mut work => break Some(outcome),
                Some(_) = orders.recv() => break None,
                () = sleep(heartbeat) => drop(manager.send(&FromAgent::Alive)),
            }
        };
        drop(work);
        let Some(outcome) = outcome else {
            sleep(CLEANUP_DELAY).await;
            break;
        };
        manager.send(&FromAgent::Done(outcome.map_err(|error| format!("{error:#}"))))?;
    }
    Ok(())
}

impl Agent {
    async fn execute(&mut self, order: Order) -> Result<Return> {
        let ctx = self.ctx.clone().context("the agent was not started");
        match order {
            Order::Hello { files, .. } => {
                let build = self.build.clone();
                let hashes =
                    blocking(move || files.iter().map(|it| hash(&build.join(it))).collect());
                let identity = Identity { version: VERSION.into(), hashes: hashes.await };
                Ok(Return::ok(to_value(identity)?))
            }
            Order::Start { name, settings, run } => {
                let ctx = self.context(name, settings)?;
                let Some(RunChoices { saltenv, pillarenv, test }) = run else {
                    self.ctx = Some(ctx);
                    return Ok(Return::ok(()));
                };
                let request =
                    RunRequest { saltenv, pillarenv, test: Some(test), overrides: Map::new() };
                let open = move |ctx: &BlockingContext| {
                    let run = ctx.with_snapshot(&request)?;
                    anyhow::Ok((run.grains()?, run.call_ctx))
                };
                let (grains, ctx) = ctx.blocking(open).await?;
                self.ctx = Some(ctx);
                Ok(Return::ok(Map::clone(&grains)))
            }
            Order::Call(call) => ctx?.start(&call)?.await,
            Order::Apply { run, secrets, queue } => {
                secrets::register(secrets);
                apply_as_agent(from_value(run)?, queue, ctx?).await
            }
            Order::Stop => Ok(Return::ok(())),
        }
    }

    /// The context of a masterless call, which reads none of the host's own configuration.
    fn context(&self, name: ResourceName, given: Map) -> Result<CallContext> {
        let data = self.dir.join("data");
        storage::private_dir(&data)?;
        let mut settings = Settings::load(Some(&data), Role::Minion)?;
        given.into_iter().for_each(|(key, value)| settings.set(&key, value));
        for key in ["cachedir", "pki_dir", "sock_dir"] {
            settings.set(key, data.to_string_lossy().into());
        }
        settings.set("id", name.id.as_str().into());
        settings.set("master_type", json!("disable"));
        let config = Config::read(settings)?;
        let process = Process::OneShot { local: true, timeout: Duration::ZERO };
        let mut ctx = CallContext::new(config.exec, config.functions, declared_states(), process);
        let host = OnHost { name, manager: self.manager.clone(), scratch: self.scratch.clone() };
        ctx.resource = Some(Arc::new(ResourceSide::Agent(host)));
        ctx.python = Some(ctx.python());
        Ok(ctx)
    }
}

fn hash(path: &Path) -> Option<String> {
    let mut hasher = blake3::Hasher::new();
    hasher.update_reader(File::open(path).ok()?).ok()?;
    Some(hasher.finalize().to_hex().to_string())
}
