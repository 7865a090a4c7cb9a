//! `cp.*`: files from the file server, or without a master from this host's own `file_roots`.

mod cache;
mod served;
mod server;

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use brine_common::render;
use brine_common::tree::{Content, TreePath};
use serde::Deserialize;
pub(crate) use server::{FileServer, Url};

use super::{Blocking, HostFunction, Return, Task, Work};
use crate::filesystem::{Access, Link, PathLock, Place};

pub(super) const FUNCTIONS: &[HostFunction] = &[
    HostFunction::of::<Blocking<CacheFile>>(),
    HostFunction::of::<Blocking<GetFile>>(),
    HostFunction::of::<Blocking<GetFileStr>>(),
    HostFunction::of::<Blocking<ListMaster>>(),
    HostFunction::of::<Blocking<ListStates>>(),
];

#[derive(Deserialize)]
struct CacheFile {
    path: String,
    saltenv: Option<String>,
}

impl Task for CacheFile {
    const NAME: &str = "cp.cache_file";
    const HELP: &str = "Brings a salt:// file into the minion's cache, unless it is there unchanged, and answers with its path.";

    fn run(self, work: &Work) -> Result<Return> {
        let url = work.url(&self.path, self.saltenv)?;
        Ok(Return::ok(work.with_files(|files| files.cache(&url))?.to_string_lossy()))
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

impl Task for GetFile {
    const NAME: &str = "cp.get_file";
    const HELP: &str = "Puts a salt:// file at `dest` in one step, and answers with that path.";

    fn run(self, work: &Work) -> Result<Return> {
        let Self { path, mut dest, saltenv, makedirs } = self;
        ensure!(dest.is_absolute(), "dest must be an absolute path");
        let url = work.url(&path, saltenv)?;
        let cached = work.with_files(|files| files.cache(&url))?;
        if dest.is_dir() || dest.as_os_str().as_encoded_bytes().ends_with(b"/") {
            dest.extend(cached.file_name());
        }
        let _lock = PathLock::acquire(work, &dest, Link::Followed)?;
        install(&cached, &dest, makedirs)
            .with_context(|| format!("cannot write {}", dest.display()))?;
        Ok(Return::ok(dest.to_string_lossy()))
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct GetFileStr(CacheFile);

impl Task for GetFileStr {
    const NAME: &str = "cp.get_file_str";
    const HELP: &str = "Answers with the text of a salt:// file, or False if there is none.";

    fn run(self, work: &Work) -> Result<Return> {
        let url = work.url(&self.0.path, self.0.saltenv)?;
        Ok(match work.with_files(|files| files.tree(&url.environment)?.read(&url.path))? {
            None => Return::ok(false),
            Some(bytes) => Return::ok(
                str::from_utf8(&bytes).ok().with_context(|| format!("{url} is not UTF-8"))?,
            ),
        })
    }
}

#[derive(Deserialize)]
struct ListMaster {
    saltenv: Option<String>,
    #[serde(default)]
    prefix: String,
}

impl Task for ListMaster {
    const NAME: &str = "cp.list_master";
    const HELP: &str = "Lists the files of an environment, or those that begin with `prefix`.";

    fn run(self, work: &Work) -> Result<Return> {
        let all = work.list_files(self.saltenv)?;
        let paths = all.iter().map(TreePath::as_str).filter(|path| path.starts_with(&self.prefix));
        Ok(Return::ok(Vec::from_iter(paths)))
    }
}

#[derive(Deserialize)]
struct ListStates {
    saltenv: Option<String>,
}

impl Task for ListStates {
    const NAME: &str = "cp.list_states";
    const HELP: &str = "Lists the SLS names of an environment.";

    fn run(self, work: &Work) -> Result<Return> {
        Ok(Return::ok(render::sls_names(&work.list_files(self.saltenv)?)))
    }
}

/// A file that is there already keeps its owner and mode, and a link to it stays a link.
fn install(cached: &Path, dest: &Path, makedirs: bool) -> Result<()> {
    if makedirs {
        Place::make_way(dest, &Access::default())?;
    }
    let place = Place::find(dest, Link::Followed)?;
    let place = place.context("its folder does not exist; pass makedirs=True")?;
    place.write(&Content::File(File::open(cached)?), &Access::default())
}
