//! Access to `salt://` files from a function.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use brine_sls::tree::TreePath;
use brine_states::Url;
use brine_system::download::download;

use super::BlockingContext;
use crate::client::FileServer;

impl BlockingContext {
    pub(super) fn open_files(&self) -> Result<FileServer> {
        let (ctx, data) = (&self.call_ctx, &self.call_ctx.settings.paths.data);
        match ctx.has_local_files() {
            true => Ok(FileServer::local(&ctx.settings.file_roots, data)),
            false => FileServer::remote(&ctx.client(), &self.cancellation, data),
        }
    }

    /// Calls `task` with the enclosing state run's file server, or else with a newly opened one.
    pub(crate) fn with_files<T>(&self, task: impl FnOnce(&FileServer) -> Result<T>) -> Result<T> {
        match &self.call_ctx.snapshot {
            Some(run) => task(&run.files),
            None => task(&self.open_files()?),
        }
    }

    /// Copies a URL or an absolute path to `file`. `saltenv` is for a `salt://` URL.
    pub(crate) fn download(&self, url: &str, saltenv: Option<String>, file: &Path) -> Result<()> {
        if !url.starts_with("salt://") {
            return download(self, url, file);
        }
        let url = self.url(url, saltenv)?;
        download(self, &self.with_files(|files| files.cache(&url))?.to_string_lossy(), file)
    }

    pub(crate) fn list_files(&self, saltenv: Option<String>) -> Result<Arc<[TreePath]>> {
        let Url { environment, .. } = self.url("salt://", saltenv)?;
        self.with_files(|files| files.tree(&environment)?.list())
    }

    /// Parses a `salt://` URL. The environment defaults to the state run's, and then to the
    /// minion's `saltenv`.
    pub(crate) fn url(&self, text: &str, saltenv: Option<String>) -> Result<Url> {
        let run_env = self.call_ctx.snapshot.as_ref().and_then(|run| run.saltenv.clone());
        Url::parse(
            text,
            saltenv.or(run_env).or_else(|| self.call_ctx.settings.states.saltenv.clone()),
        )
    }
}
