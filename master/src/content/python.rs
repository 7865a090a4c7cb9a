//! The master's Python workers, and the custom modules that pillar and runners use.
//!
//! The modules are read from the file server at each use and are never synced, so that every member
//! of a cluster runs the same code.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use brine_pillar_python::{CodeSources, PillarPythonSettings, Supervisor, python_options};
use brine_python::{Code, Kind, Pool, PythonSettings};
use brine_runtime::config::Settings;
use brine_runtime::daemon::blocking;
use brine_runtime::settings;
use brine_sls::tree::Tree;
use brine_wire::MemberId;
use brine_wire::value::Map;

use super::files::Files;
use super::git::{Commits, GitView};

settings! {
    pub(crate) struct RunnerOptions {
        /// Run the state tree's _runners, and those of runner_dirs, on this master.
        runner_python: bool = false,
    }
}

settings! {
    struct ExtensionOptions {
        /// The server, login and policies with which pillar reads Vault, as saltext.vault takes them.
        vault: Option<Map> = None,
    }
}

pub(crate) struct MasterPythonSettings {
    runners: RunnerOptions,
    python: PythonSettings,
    sources: CodeSources,
    options: Map,
}

impl MasterPythonSettings {
    pub(crate) fn read(settings: &Settings) -> Result<Self> {
        let mut options = python_options(settings);
        options
            .extend(settings.section::<ExtensionOptions>()?.vault.map(|it| ("vault", it.into())));
        let file = settings.dir().join("master");
        options.insert("conf_file", file.to_string_lossy().into_owned().into());
        options.entry("timeout").or_insert(5.into());
        Ok(Self {
            runners: settings.section()?,
            python: settings.section()?,
            sources: CodeSources::read(settings)?,
            options,
        })
    }
}

#[derive(Clone)]
pub(crate) struct MasterPython {
    /// `runner_python`
    pub(crate) has_runners: bool,
    /// `pillar_python`
    pub(crate) has_pillar: bool,
    pub(crate) master_id: MemberId,
    pub(crate) pool: Pool,
    /// The base of `__opts__`.
    pub(crate) options: Arc<Map>,
    pub(crate) sources: Arc<CodeSources>,
    files: Files,
}

impl MasterPython {
    pub(crate) fn new(
        MasterPythonSettings { runners, python, sources, options }: MasterPythonSettings,
        pillar: &PillarPythonSettings,
        master_id: &MemberId,
        data: &Path,
        files: Files,
    ) -> Self {
        Self {
            has_runners: runners.runner_python,
            has_pillar: pillar.is_enabled,
            master_id: master_id.clone(),
            pool: Pool::new(&python, data),
            options: options.into(),
            sources: sources.into(),
            files,
        }
    }

    /// The current files of these kinds. It starts no Python.
    pub(crate) async fn read(&self, kinds: &[Kind]) -> Result<brine_python::Files> {
        let (python, git, kinds) = (self.clone(), self.git().await?, kinds.to_vec());
        blocking(move || python.read_at(git.as_deref(), &kinds)).await
    }

    pub(super) async fn git(&self) -> Result<Option<Arc<GitView>>> {
        self.files.git(None).await
    }

    pub(super) async fn git_at(&self, commits: &Commits) -> Result<Option<Arc<GitView>>> {
        self.files.at(commits).await?.git(None).await
    }

    /// The modules of these kinds, at the commits of `git`. Blocks.
    pub(super) fn code(&self, git: Option<&GitView>, kinds: &[Kind]) -> Result<Code> {
        self.pool.store(&self.read_at(git, kinds)?)
    }

    fn read_at(&self, git: Option<&GitView>, kinds: &[Kind]) -> Result<brine_python::Files> {
        let read = || {
            let tree = self.files.open_tree(self.sources.environment(), None, git)?;
            self.sources.files(tree.as_ref().map(|tree| tree as &dyn Tree), kinds)
        };
        read().context("cannot read the custom modules")
    }
}

/// Tells Python on a blocking thread that its request's future has been dropped.
#[derive(Default)]
pub(crate) struct Cancellation(AtomicBool);

#[derive(Default)]
pub(crate) struct CancelOnDrop(pub(crate) Arc<Cancellation>);

impl Supervisor for Cancellation {
    fn check_cancelled(&self) -> Result<()> {
        ensure!(!self.0.load(Ordering::Relaxed), "it was cancelled");
        Ok(())
    }
}

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.0.store(true, Ordering::Relaxed);
    }
}
