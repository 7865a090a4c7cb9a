//! `cp.*`: files from the master's file server, or from the local `file_roots` when masterless.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use brine_runtime::function::{Function, Return};
use brine_sls::render;
use brine_sls::tree::{Content, TreePath};
use brine_system::filesystem::{Access, PathAt, PathLock, SymlinkMode};
use serde::Deserialize;

use crate::exec::{CallContext, functions};

functions! {
    impl CacheFile, GetFile, GetFileStr, ListMaster, ListStates;
}

#[derive(Deserialize)]
struct CacheFile {
    path: String,
    saltenv: Option<String>,
}

impl Function<CallContext, Return> for CacheFile {
    const NAME: &str = "cp.cache_file";
    const HELP: &str = "Downloads a salt:// file into the minion's cache, unless it is up to date, and returns its path.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        ctx.blocking(move |ctx| {
            let url = ctx.url(&self.path, self.saltenv)?;
            Ok(Return::ok(ctx.with_files(|files| files.cache(&url))?.to_string_lossy()))
        })
        .await
    }
}

#[derive(Deserialize)]
struct GetFile {
    path: String,
    dest: PathBuf,
    saltenv: Option<String>,
    #[serde(default)]
    makedirs: bool,
}

impl Function<CallContext, Return> for GetFile {
    const NAME: &str = "cp.get_file";
    const HELP: &str = "Atomically writes a salt:// file to `dest`, and returns that path.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        ctx.blocking(move |ctx| {
            let Self { path, mut dest, saltenv, makedirs } = self;
            ensure!(dest.is_absolute(), "dest must be an absolute path");
            let url = ctx.url(&path, saltenv)?;
            let cached = ctx.with_files(|files| files.cache(&url))?;
            if dest.is_dir() || dest.as_os_str().as_encoded_bytes().ends_with(b"/") {
                dest.extend(cached.file_name());
            }
            let _lock = PathLock::acquire(ctx, &dest, SymlinkMode::Follow)?;
            install(&cached, &dest, makedirs)
                .with_context(|| format!("cannot write {}", dest.display()))?;
            Ok(Return::ok(dest.to_string_lossy()))
        })
        .await
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct GetFileStr(CacheFile);

impl Function<CallContext, Return> for GetFileStr {
    const NAME: &str = "cp.get_file_str";
    const HELP: &str = "Returns the text of a salt:// file, or False if there is none.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        ctx.blocking(move |ctx| {
            let url = ctx.url(&self.0.path, self.0.saltenv)?;
            Ok(match ctx.with_files(|files| files.tree(&url.environment)?.read(&url.path))? {
                None => Return::ok(false),
                Some(bytes) => Return::ok(
                    str::from_utf8(&bytes).ok().with_context(|| format!("{url} is not UTF-8"))?,
                ),
            })
        })
        .await
    }
}

#[derive(Deserialize)]
struct ListMaster {
    saltenv: Option<String>,
    #[serde(default)]
    prefix: String,
}

impl Function<CallContext, Return> for ListMaster {
    const NAME: &str = "cp.list_master";
    const HELP: &str = "Lists the files of an environment, or those that begin with `prefix`.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        ctx.blocking(move |ctx| {
            let all = ctx.list_files(self.saltenv)?;
            let paths =
                all.iter().map(TreePath::as_str).filter(|path| path.starts_with(&self.prefix));
            Ok(Return::ok(Vec::from_iter(paths)))
        })
        .await
    }
}

#[derive(Deserialize)]
struct ListStates {
    saltenv: Option<String>,
}

impl Function<CallContext, Return> for ListStates {
    const NAME: &str = "cp.list_states";
    const HELP: &str = "Lists the SLS names of an environment.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        ctx.blocking(move |ctx| Ok(Return::ok(render::sls_names(&ctx.list_files(self.saltenv)?))))
            .await
    }
}

/// Copies a cached file to `dest`. An existing file keeps its owner and mode, and a symlink is
/// followed, not replaced.
fn install(cached: &Path, dest: &Path, makedirs: bool) -> Result<()> {
    if makedirs {
        PathAt::create_parents(dest, &Access::default())?;
    }
    let path_at = PathAt::find(dest, SymlinkMode::Follow)?;
    let path_at = path_at.context("its directory does not exist; pass makedirs=True")?;
    path_at.write(&Content::File(File::open(cached)?), &Access::default())
}
