//! Opens a state run, with the Python and the custom grains of the run's own commit.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use brine_python::{Code, Kind};
use brine_runtime::python::{is_true, text};
use brine_sls::tree::TreePath;
use brine_states::{Options, Selection, StateCommand, Url};
use brine_wire::Call;
use brine_wire::value::Map;

use super::runtime::HostRuntime;
use crate::client::{CallOrigin, CompiledPillar, FileServer};
use crate::exec::python::{self, Extensions, KINDS};
use crate::exec::{BlockingContext, Process, RunInputs, RunRequest, SnapshotError, grains, pillar};
use crate::grains::CustomGrains;

/// The files of each environment that are in the directories of Python.
pub(crate) type Listing = BTreeMap<String, Result<Vec<TreePath>>>;

/// One attempt to open a run.
struct Opener<'a> {
    ctx: &'a BlockingContext,
    options: &'a Options,
    request: &'a RunRequest,
    files: Arc<FileServer>,
    listing: Listing,
    /// The minion's grains before the sync, and the pillar that was compiled for them.
    grains: Map,
    pillar: Option<Result<CompiledPillar>>,
}

/// The code that a run has synced, without that of `module_dirs`.
#[derive(Default)]
struct Synced {
    code: Code,
    environments: Vec<String>,
    /// The top files failed, so the environments are not the ones that they select.
    has_top_error: bool,
}

pub(super) fn open_run(
    ctx: &BlockingContext,
    command: &StateCommand,
    options: &Options,
) -> Result<HostRuntime, SnapshotError> {
    let settings = &ctx.call_ctx.settings;
    let request = RunRequest {
        saltenv: command.saltenv(options, &settings.states),
        pillarenv: options.pillarenv(&settings.states),
        overrides: options.pillar.clone(),
        test: options.test,
    };
    let runtime = |run| -> Result<HostRuntime> {
        let mut runtime = HostRuntime::new(run)?;
        runtime.is_check = matches!(command, StateCommand::Check);
        Ok(runtime)
    };
    let is_asked = is_true(&options.sync_mods);
    if !settings.extensions.settings.autoload_dynamic_modules && !is_asked {
        return Ok(runtime(ctx.with_snapshot(&request)?)?);
    }
    let earlier = settings.extensions.environments();
    let (run, synced) = open(ctx, command, options, &request, &earlier)?;
    let runtime = runtime(run)?;
    if !command.applies_states() {
        return Ok(runtime);
    }
    // As in Salt, a highstate decides the code of later jobs. Another run only brings it up to
    // date, and does not take it from another environment.
    let is_highstate = matches!(command.selection(), Some(Selection::Top));
    let is_update = match earlier.is_empty() {
        true => options.saltenv(&Default::default()).is_none_or(|name| name == "base"),
        false => synced.as_ref().is_some_and(|it| it.environments == earlier),
    };
    let is_kept = is_highstate || is_asked || is_update && !runtime.snapshot.test;
    if let Some(synced) = synced.filter(|it| is_kept && !it.has_top_error)
        && let Err(error) = keep(ctx, &synced, runtime.snapshot.custom_grains())
    {
        runtime.warn(format!("later jobs may not get this run's Python and grains: {error:#}"));
    }
    Ok(runtime)
}

/// The environments in which the top files give this minion states, or else base.
pub(crate) fn top_environments(ctx: &BlockingContext) -> Result<Vec<String>> {
    let (options, request) = (Options::default(), RunRequest::default());
    let earlier = ctx.call_ctx.settings.extensions.environments();
    let (_, synced) = open(ctx, &StateCommand::ShowTop, &options, &request, &earlier)?;
    let Synced { environments, has_top_error, .. } = synced.unwrap_or_default();
    ensure!(
        !has_top_error,
        "the top files fail, as state.show_top shows; fix them, or give `saltenv`"
    );
    Ok(environments)
}

/// The listed files of these environments, in their order.
pub(crate) fn urls(listing: &Listing, environments: &[String]) -> Result<Vec<Url>> {
    let mut urls = Vec::new();
    for environment in environments {
        let Some(paths) = listing.get(environment) else { continue };
        let paths = paths.as_ref().map_err(|error| anyhow!("{error:#}"))?;
        let url = |path: &TreePath| Url { environment: environment.clone(), path: path.clone() };
        urls.extend(paths.iter().map(url));
    }
    Ok(urls)
}

/// Runs one of the built-in `saltutil.refresh_*` functions, which the daemon runs if there is one.
pub(crate) fn refresh(ctx: &BlockingContext, what: &str) -> Result<()> {
    let call = Call { function: format!("saltutil.refresh_{what}"), ..Call::default() };
    let outside = ctx.call_ctx.for_origin(CallOrigin::Internal);
    // Without masters every call is local, and the daemon would not be told otherwise.
    let forwarded = match outside.settings.masters.are_disabled {
        true => ctx.wait(outside.call_daemon(Arc::new(call.clone())))?,
        false => None,
    };
    let outcome = forwarded.map_or_else(|| ctx.wait(outside.start_builtin(&call)?), Ok)?;
    ensure!(outcome.retcode == 0, "{}", text(&outcome.value));
    Ok(())
}

/// Gives a run's code and grains to later jobs.
fn keep(ctx: &BlockingContext, synced: &Synced, grains: Option<CustomGrains>) -> Result<()> {
    let settings = &ctx.call_ctx.settings;
    let old = settings.extensions.pool.current().unwrap_or_default();
    settings.extensions.publish(&synced.code, &synced.environments)?;
    if let Some(grains) = grains {
        let last = settings.grains.custom()?;
        if grains != last {
            settings.grains.save_custom(&grains)?;
        }
        if grains.values != last.values {
            refresh(ctx, "grains")?;
        }
    }
    if old.id() != synced.code.id() && (old.has(Kind::Beacons) || synced.code.has(Kind::Beacons)) {
        refresh(ctx, "beacons")?;
    }
    Ok(())
}

/// `earlier` are the environments of the minion's last sync. Nothing is synced if the command needs
/// no files and they cannot be listed.
fn open(
    ctx: &BlockingContext,
    command: &StateCommand,
    options: &Options,
    request: &RunRequest,
    earlier: &[String],
) -> Result<(BlockingContext, Option<Synced>), SnapshotError> {
    let reads_top = match command.selection() {
        Some(selection) => matches!(selection, Selection::Top),
        None => !matches!(command, StateCommand::Check),
    };
    let needs_files =
        !matches!(command.selection(), Some(Selection::Data(_) | Selection::Source { .. }));
    let directories = KINDS.iter().map(|kind| TreePath::new(kind.directory()));
    let directories = directories.collect::<Result<Vec<_>>>()?;
    let mut synced = None;
    let run = ctx.with_one_commit(&mut |ctx, files| {
        let own = request.saltenv.clone().unwrap_or_else(|| "base".into());
        let mut environments = match (reads_top, &request.saltenv) {
            (true, None) => Vec::from_iter(files.environments().map(str::to_owned)),
            (true, Some(_)) => vec![own],
            // SLS files may rely on modules that the minion has from its other environments.
            (false, _) if earlier.contains(&own) => earlier.to_vec(),
            (false, _) => [earlier, &[own]].concat(),
        };
        environments.retain(|name| files.revision(name).is_some());

        // The listing costs no round trip of its own, since it overlaps the pillar's.
        let grains = ctx.wait(grains::last(&ctx.call_ctx))?;
        let fetch =
            pillar::fetch_for(&ctx.call_ctx, grains.clone(), false, request.pillarenv.clone());
        let list = files.files_below(&environments, &directories);
        let (listing, pillar) = ctx.wait(async { Ok(tokio::join!(list, fetch)) })?;
        let pillar = Some(pillar.map_err(anyhow::Error::from));
        let mut opener = Opener { ctx, options, request, files, listing, grains, pillar };

        if !needs_files && opener.listing.values().any(Result::is_err) {
            synced = None;
            return opener.with_code(ctx.call_ctx.python().code().clone(), Vec::new());
        }
        let has_python = opener.listing.values().any(|it| !it.as_ref().is_ok_and(Vec::is_empty));
        let asks_top = reads_top && request.saltenv.is_none() && environments.len() > 1;
        let (run, code) = match (asks_top, has_python) {
            (true, true) => opener.sync_from_top(earlier)?,
            (true, false) => opener.sync(Vec::new())?,
            (false, _) => opener.sync(environments)?,
        };
        synced = Some(code);
        Ok(run)
    })?;
    Ok((run, synced))
}

impl Opener<'_> {
    /// Syncs from the environments that the top files select. Those files may need Python
    /// themselves, which at first comes from base and the `earlier` environments.
    fn sync_from_top(
        &mut self,
        earlier: &[String],
    ) -> Result<(BlockingContext, Synced), SnapshotError> {
        let tree = self.files.tree_settings(&self.ctx.call_ctx.settings.tree);
        let base = tree.state_top_saltenv.unwrap_or_else(|| "base".into());
        let mut all = earlier.to_vec();
        if !all.contains(&base) {
            all.insert(0, base.clone());
        }
        all.retain(|name| self.listing.contains_key(name));
        let mut first = self.sync(all.clone())?;
        let Some(top) = self.top(&first.0)? else {
            first.1.has_top_error = true;
            return Ok(first);
        };
        let mut selected = Vec::from_iter(top.keys().map(|name| name.to_string()));
        if selected.is_empty() {
            selected.push(base);
        }
        selected.retain(|name| self.listing.contains_key(name));
        if selected == all {
            return Ok(first);
        }
        if let Ok(second) = self.sync(selected.clone())
            && self.top(&second.0)?.as_ref() == Some(&top)
        {
            return Ok(second);
        }
        // The selection, or the pillar, depends on code of an environment that is not selected.
        all.retain(|name| !selected.contains(name));
        self.sync([all, selected].concat())
    }

    /// The SLS names that the top files give this minion, by environment. `None` if they fail.
    fn top(&self, run: &BlockingContext) -> Result<Option<Map>> {
        let (runtime, settings) =
            (Arc::new(HostRuntime::new(run.clone())?), &run.call_ctx.settings);
        let top =
            brine_states::execute(&StateCommand::ShowTop, self.options, &settings.states, runtime);
        Ok(top.ok().and_then(|top| top.value.as_object().cloned()))
    }

    fn sync(
        &mut self,
        environments: Vec<String>,
    ) -> Result<(BlockingContext, Synced), SnapshotError> {
        let ctx = self.ctx;
        let extensions = &ctx.call_ctx.settings.extensions;
        let urls = urls(&self.listing, &environments)?;
        let code = extensions
            .store(&KINDS, Extensions::download(&self.files, urls, &extensions.lists)?)?;
        let run = self.with_code(extensions.with_local(code.clone())?, environments.clone())?;
        Ok((run, Synced { code, environments, has_top_error: false }))
    }

    /// A run with this code, the grains that it gives, and their pillar.
    fn with_code(
        &mut self,
        code: Code,
        code_environments: Vec<String>,
    ) -> Result<BlockingContext, SnapshotError> {
        let mut ctx = self.ctx.clone();
        let (settings, none) = (ctx.call_ctx.settings.clone(), CustomGrains::default());
        let last = settings.grains.custom()?;
        let is_daemon = matches!(ctx.call_ctx.process, Process::Daemon(_));
        let custom = match is_daemon && last.code == code.id() && last.failures.is_empty() {
            true => last.clone(),
            false => python::grains::collect(&ctx, &code, &last)?,
        };
        let custom_grains = (custom != none || last != none).then_some(custom);
        let grains = match &custom_grains {
            Some(custom) => settings.grains.load_with(&settings.id, &custom.values)?,
            None => self.grains.clone(),
        };
        let has_other_grains = custom_grains.is_some() && grains != self.grains;
        let pillar = match self.pillar.take_if(|_| !has_other_grains) {
            Some(pillar) => pillar.map_err(SnapshotError::NoPillar)?,
            None => ctx.compile_pillar(self.request, grains.clone(), has_other_grains)?,
        };
        ctx.call_ctx.python = Some(ctx.call_ctx.python().with_code(code));
        let files = self.files.clone();
        let inputs = RunInputs { files, grains, pillar, custom_grains, code_environments };
        Ok(ctx.with_inputs(self.request, inputs))
    }
}
