//! `saltutil.sync_*` and the other functions that manage the tree's Python on this minion.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use brine_python::{Code, Kind, NameLists, module_name};
use brine_runtime::arguments::{Keywords, bind, names};
use brine_runtime::config::OneOrMany;
use brine_runtime::function::{Return, documentation};
use brine_runtime::locked::Locked;
use brine_sls::tree::TreePath;
use brine_wire::Call;
use brine_wire::value::{Map, Value};
use serde::Deserialize;

use crate::client::FileServer;
use crate::exec::python::{Extensions, KINDS};
use crate::exec::{BlockingContext, CallContext, HostRegistry, functions};
use crate::states::sync::{refresh, top_environments, urls};

/// The kinds in the return of `saltutil.sync_all`.
const ALL: &str = "beacons clouds engines executors grains log_handlers matchers modules output \
    proxymodules renderers resources returners sdb serializers states thorium utils";

/// The kinds that have a function, and that Salt adds only without a master.
const MASTERLESS: &str = "pillar tops wrapper";

functions! {
    /// Lists the names of the synced Python files, by kind.
    "saltutil.list_extmods"(ctx) {
        let mut all = BTreeMap::<String, BTreeSet<String>>::new();
        for path in ctx.call_ctx.settings.extensions.pool.current()?.hashes().keys() {
            let name = module_name(path);
            let (kind, stem) = (name.split('.').next(), name.rsplit('.').next());
            all.entry(kind.unwrap_or_default().into()).or_default().extend(stem.map(String::from));
        }
        Ok(all)
    }

    /// Loads Python modules again for the rest of this job or state run. Every job loads them anew.
    async "saltutil.refresh_modules"(ctx, kwargs: Keywords) {
        let mut unknown = kwargs.0.iter().filter(|(name, _)| name != "async");
        ensure!(unknown.next().is_none(), "the only argument is `async`, which has no effect");
        ctx.python().reload();
        Ok(true)
    }

    /// The same as saltutil.refresh_modules.
    async "sys.reload_modules"(ctx) {
        ctx.python().reload();
        Ok(true)
    }
}

#[derive(Deserialize)]
struct Arguments {
    saltenv: Option<OneOrMany<String>>,
    refresh: Option<bool>,
    extmod_whitelist: Option<Value>,
    extmod_blacklist: Option<Value>,
    /// Ignored: the master compiles a new pillar for every request.
    #[serde(rename = "clean_pillar_cache")]
    _clean_pillar_cache: Option<bool>,
}

pub(crate) fn register_functions(registry: &HostRegistry) {
    let kinds = ALL.split_whitespace().chain(MASTERLESS.split_whitespace());
    for kind in kinds.chain(["all", "outputters"]) {
        let help = move || match kind {
            "all" => {
                "Syncs every kind of the tree's Python, and returns the changed files by kind."
                    .into()
            }
            _ if loaded_kind(kind).is_some() => {
                format!("Syncs the tree's `_{kind}`, and returns the changed files.")
            }
            _ => "Returns an empty list, since a minion syncs no modules of this kind.".into(),
        };
        registry.insert(
            format!("saltutil.sync_{kind}"),
            move || documentation(&help(), names::<Arguments>()),
            move |call: &Call, ctx: CallContext| {
                let arguments: Arguments = bind(call)?;
                Ok(Box::pin(ctx.blocking(move |ctx| arguments.run(kind, ctx).map(Return::ok))))
            },
        );
    }
}

fn loaded_kind(name: &str) -> Option<Kind> {
    KINDS.into_iter().find(|kind| kind.name() == name)
}

fn directory(kind: &str) -> Result<TreePath> {
    TreePath::new(&match kind {
        "proxymodules" => "_proxy".into(),
        "outputters" => "_output".into(),
        kind => format!("_{kind}"),
    })
}

impl Arguments {
    fn run(self, kind: &str, ctx: &BlockingContext) -> Result<Value> {
        let is_masterless = ctx.call_ctx.is_local() || ctx.call_ctx.settings.pillar.is_local();
        let mut names = vec![kind];
        if kind == "all" {
            let masterless = MASTERLESS.split_whitespace().filter(|_| is_masterless);
            names = ALL.split_whitespace().chain(masterless).collect();
        }
        let (old, new) = self.sync(&names, ctx)?;
        if self.refresh != Some(false) {
            refresh_after(kind, [&old, &new], ctx)?;
        }

        let changed =
            new.hashes().iter().filter(|(path, hash)| old.hashes().get(*path) != Some(*hash));
        let changed = Vec::from_iter(changed.map(|(path, _)| module_name(path)));
        let of_kind = |kind: &str| {
            let names = changed.iter().filter(|name| name.split('.').next() == Some(kind));
            Value::from_iter(names.map(String::as_str))
        };
        Ok(match kind {
            "all" => Map::from_iter(names.into_iter().map(|kind| (kind, of_kind(kind)))).into(),
            _ => of_kind(kind),
        })
    }

    /// Returns the minion's code before and after.
    fn sync(&self, names: &[&str], ctx: &BlockingContext) -> Result<(Code, Code)> {
        /// A sync of one kind keeps the others, so two at once could undo each other.
        static SYNCING: Mutex<()> = Mutex::new(());

        let extensions = &ctx.call_ctx.settings.extensions;
        let (lists, kinds) = (
            self.lists(extensions)?,
            Vec::from_iter(names.iter().filter_map(|it| loaded_kind(it))),
        );
        let directories = names.iter().map(|name| directory(name)).collect::<Result<Vec<_>>>()?;
        let (environments, files) = ctx.with_files(|files| {
            let environments = self.environments(files, ctx)?;
            let listing =
                ctx.wait(async { Ok(files.files_below(&environments, &directories).await) })?;
            let (loaded, others): (Vec<_>, Vec<_>) =
                urls(&listing, &environments)?.into_iter().partition(|url| {
                    kinds.iter().any(|it| url.path.dir().split('/').next() == Some(it.directory()))
                });
            let is_ignored = |path: &str| path.ends_with(".py") && !path.starts_with("_pillar/");
            for url in others.iter().filter(|url| is_ignored(url.path.as_str())) {
                tracing::warn!("{url} was not synced: Brine loads no modules of its kind");
            }
            Ok((environments, Extensions::download(files, loaded, &lists)?))
        })?;

        let _syncing = SYNCING.locked();
        let old = extensions.pool.current().unwrap_or_default();
        if kinds.is_empty() {
            return Ok((old.clone(), old));
        }
        let new = extensions.store(&kinds, files)?;
        extensions.publish(&new, &environments)?;
        Ok((old, new))
    }

    fn lists(&self, extensions: &Extensions) -> Result<NameLists> {
        let mut lists = extensions.lists.clone();
        if let Some(list) = &self.extmod_whitelist {
            lists.whitelist = NameLists::parse(list).context("`extmod_whitelist`")?;
        }
        if let Some(list) = &self.extmod_blacklist {
            lists.blacklist = NameLists::parse(list).context("`extmod_blacklist`")?;
        }
        Ok(lists)
    }

    /// Those of the call, of the enclosing run, of the settings, or else of the top file.
    fn environments(&self, files: &FileServer, ctx: &BlockingContext) -> Result<Vec<String>> {
        let served = Vec::from_iter(files.environments().map(str::to_owned));
        let chosen =
            match (&self.saltenv, &ctx.call_ctx.snapshot, &ctx.call_ctx.settings.states.saltenv) {
                (Some(OneOrMany(names)), ..) => names
                    .iter()
                    .flat_map(|it| it.split(','))
                    .map(|it| it.trim().to_owned())
                    .collect(),
                (_, Some(run), _) if !run.code_environments.is_empty() => {
                    run.code_environments.clone()
                }
                (_, _, Some(name)) => vec![name.clone()],
                _ if served.len() <= 1 => served.clone(),
                (_, Some(_), _) => vec![ctx.url("salt://", None)?.environment],
                _ => top_environments(ctx)?,
            };
        // A mistyped name must not remove the minion's code.
        for name in &chosen {
            ensure!(served.contains(name), "the file server has no environment {name:?}");
        }
        Ok(chosen)
    }
}

/// Updates what depends on the code that a sync of `kind` has replaced.
fn refresh_after(kind: &str, codes: [&Code; 2], ctx: &BlockingContext) -> Result<()> {
    let has = |kind: Kind| codes.iter().any(|code| code.has(kind));
    let refreshes_pillar = matches!(kind, "all" | "grains" | "pillar");
    if refreshes_pillar && has(Kind::Grains) {
        refresh(ctx, "grains")
            .context("the files were synced, but the grains were not refreshed")?;
    } else if refreshes_pillar && let Err(error) = refresh(ctx, "pillar") {
        tracing::warn!("the files were synced, but {error:#}");
    }
    if matches!(kind, "all" | "beacons") && has(Kind::Beacons) {
        refresh(ctx, "beacons")
            .context("the files were synced, but the beacons were not refreshed")?;
    }
    Ok(())
}
