//! Access to `salt://` files and other URLs from a function.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::url::redact;
use brine_sls::tree::{Content, MAX_BYTES, TreePath};
use brine_states::Url;
use brine_system::download::{self, download};
use brine_system::filesystem::{PathAt, SymlinkMode};

use super::BlockingContext;
use crate::client::FileServer;

/// Where a URL's file is.
enum Location {
    Served(Url),
    Local(PathBuf),
    Web,
}

impl BlockingContext {
    pub(crate) fn open_files(&self) -> Result<FileServer> {
        let (ctx, data) = (&self.call_ctx, &self.call_ctx.settings.paths.data);
        if let Some(host) = ctx.on_host() {
            return FileServer::of_agent(&host.manager, &host.scratch);
        }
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

    /// Opens a URL or an absolute path. Returns `None` if there is no such local or served file.
    pub(crate) fn open_url(&self, url: &str, saltenv: Option<String>) -> Result<Option<Content>> {
        match self.locate(url, saltenv)? {
            Location::Served(url) => {
                self.with_files(|files| files.tree(&url.environment)?.content(&url.path))
            }
            Location::Local(path) => {
                let Some((path_at, _)) = PathAt::existing(&path, SymlinkMode::Follow)? else {
                    return Ok(None);
                };
                let (file, mut bytes) = (path_at.open()?, Vec::new());
                // Files in /proc and /sys report a size of 0 or of one page, whatever they hold.
                if file.metadata()?.len() > 1 << 16 {
                    return Ok(Some(Content::File(file)));
                }
                file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
                ensure!(bytes.len() <= MAX_BYTES, "{path_at} is larger than its size says");
                Ok(Some(Content::Bytes(bytes.into())))
            }
            Location::Web => download::fetch(self, url, true)
                .with_context(|| format!("cannot fetch {}", redact(url)))
                .map(Some),
        }
    }

    /// Caches a URL's file, and returns the path of the copy. A local file is not copied.
    pub(crate) fn cache_file(&self, url: &str, saltenv: Option<String>) -> Result<PathBuf> {
        match self.locate(url, saltenv)? {
            Location::Served(url) => self.with_files(|files| files.cache(&url)),
            Location::Local(path) if path.exists() => Ok(path),
            Location::Local(path) => bail!("there is no file {}", path.display()),
            Location::Web => download::cache(self, url, true, false, None),
        }
    }

    /// The path that [`cache_file`](Self::cache_file) would return.
    pub(crate) fn cache_path(&self, url: &str, saltenv: Option<String>) -> Result<PathBuf> {
        match self.locate(url, saltenv)? {
            Location::Served(url) => self.with_files(|files| files.cache_path(&url)),
            Location::Local(path) => Ok(path),
            Location::Web => Ok(download::cache_path(self, url)),
        }
    }

    fn locate(&self, url: &str, saltenv: Option<String>) -> Result<Location> {
        Ok(match url.strip_prefix("file://").unwrap_or(url) {
            path if path.starts_with('/') => Location::Local(path.into()),
            _ if download::is_http_url(url) => Location::Web,
            _ if url.starts_with("salt://") => Location::Served(self.url(url, saltenv)?),
            _ => {
                bail!("{:?} is not a salt://, http or https URL, or an absolute path", redact(url))
            }
        })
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
