//! The file server as seen by one call or state run: a single master, and a fixed commit of each
//! remote.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use brine_matchers::Nodegroups;
use brine_runtime::locked::Locked;
use brine_runtime::url::redact;
use brine_sls::tree::{Content, Tree, TreePath};
use brine_wire::minion::files::{FileEnvironment, OpenFiles, OpenedFiles, ViewId};
use brine_wire::minion::pillar::Revision;

use super::cache::Cache;
use super::served::{FileServerClient, REQUEST_TIMEOUT, RemoteTree};
use crate::config::Config;
use crate::modules::BlockingContext;
use crate::modules::request::{MasterSession, with_timeout};

/// `salt://PATH`, or `salt://PATH?saltenv=NAME`.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Url {
    pub(crate) environment: String,
    pub(crate) path: TreePath,
}

pub(crate) struct FileServer {
    config: Arc<Config>,
    /// `None` if the files are local.
    master: Option<Master>,
    /// The environments in top file order, each with its commits.
    environments: Vec<(String, Revision)>,
    opened: Mutex<HashMap<String, OpenTree>>,
}

struct Master {
    client: FileServerClient,
    view: Option<ViewId>,
    nodegroups: Option<Nodegroups>,
}

#[derive(Clone)]
enum OpenTree {
    Local(Arc<dyn Tree>),
    Remote(Arc<RemoteTree>),
}

impl Url {
    pub(crate) fn parse(text: &str, saltenv: Option<String>) -> Result<Self> {
        let rest = text
            .strip_prefix("salt://")
            .with_context(|| format!("{:?} does not begin with salt://", redact(text)))?;
        let (path, named) = rest
            .rsplit_once("?saltenv=")
            .map_or((rest, None), |(path, it)| (path, Some(it.into())));
        let environment = named.or(saltenv).unwrap_or_else(|| "base".into());
        Ok(Self { environment, path: TreePath::new(path)? })
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "salt://{} in the environment {}", self.path, self.environment)
    }
}

impl FileServer {
    pub(in crate::modules) fn open(ctx: &BlockingContext) -> Result<Self> {
        let (config, opened) = (ctx.call_ctx.config.clone(), Mutex::default());
        if ctx.call_ctx.has_local_files() {
            let names = config.file_roots.environments().into_iter();
            let environments = names.map(|name| (name, Revision::new())).collect();
            return Ok(Self { config, master: None, environments, opened });
        }
        let open = |session: MasterSession| async move {
            let opened = with_timeout(REQUEST_TIMEOUT, session.sender.call(OpenFiles {})).await?;
            Ok((session, opened))
        };
        let (session, OpenedFiles { view, environments, nodegroups }) =
            ctx.wait(ctx.call_ctx.request_any(open))?;
        let client =
            FileServerClient { session: Arc::new(session), cancellation: ctx.cancellation.clone() };
        let nodegroups =
            (nodegroups != "{}").then(|| serde_json::from_str(&nodegroups)).transpose()?;
        Ok(Self { config, master: Some(Master { client, view, nodegroups }), environments, opened })
    }

    pub(crate) fn environments(&self) -> impl Iterator<Item = &str> {
        self.environments.iter().map(|(name, _)| name.as_str())
    }

    /// The commits that an environment is served from.
    pub(crate) fn revision(&self, environment: &str) -> Option<&Revision> {
        self.environments.iter().find(|(name, _)| name == environment).map(|(_, revision)| revision)
    }

    pub(crate) fn tree(&self, environment: &str) -> Result<Arc<dyn Tree>> {
        Ok(match self.opened(environment)? {
            OpenTree::Local(tree) => tree,
            OpenTree::Remote(tree) => tree,
        })
    }

    /// Fetches files that are about to be read, in batched requests.
    pub(crate) fn prefetch(&self, urls: impl IntoIterator<Item = Url>) {
        let mut paths = BTreeMap::<_, Vec<_>>::new();
        urls.into_iter().for_each(|url| paths.entry(url.environment).or_default().push(url.path));
        for (environment, paths) in paths {
            if let Ok(OpenTree::Remote(tree)) = self.opened(&environment) {
                tree.prefetch(paths);
            }
        }
    }

    /// Returns a file's content, or an error if it does not exist.
    pub(crate) fn content(&self, url: &Url) -> Result<Content> {
        self.tree(&url.environment)?
            .content(&url.path)?
            .with_context(|| format!("there is no file {url}"))
    }

    /// Ensures that the cache has a complete, current copy, and returns its path.
    pub(super) fn cache(&self, url: &Url) -> Result<PathBuf> {
        let (content, cache) =
            (self.content(url)?, Cache::new(&self.config.paths.data, &url.environment));
        // A large file from a master was already downloaded into the cache.
        let is_cached = self.master.is_some() && matches!(content, Content::File(_));
        if !is_cached && cache.open(&url.path).map(|(hash, _)| hash) != Some(content.hash()?) {
            cache.store(&url.path, &content)?;
        }
        Ok(cache.path_of(&url.path))
    }

    pub(in crate::modules) fn session(&self) -> Option<Arc<MasterSession>> {
        self.master.as_ref().map(|master| master.client.session.clone())
    }

    pub(in crate::modules) fn nodegroups(&self) -> Option<&Nodegroups> {
        self.master.as_ref()?.nodegroups.as_ref()
    }

    /// Whether the files and the pillar use a common git remote. A remote's name is its URL,
    /// preceded by its branch if it has one.
    pub(in crate::modules) fn shares_a_remote_with(&self, pillar: &Revision) -> bool {
        let url = |name: &String| name.rsplit(' ').next().map(str::to_owned);
        let mut own = self.environments.iter().flat_map(|(_, revision)| revision.keys());
        own.any(|own| pillar.keys().any(|other| url(own) == url(other)))
    }

    /// Whether the master's commits have changed since this was opened.
    pub(in crate::modules) fn has_new_commits(&self) -> Result<bool> {
        let Some(Master { client, view, .. }) = &self.master else { return Ok(false) };
        Ok(client.request(OpenFiles {})?.view != *view)
    }

    fn opened(&self, environment: &str) -> Result<OpenTree> {
        ensure!(!matches!(environment, "" | "." | ".."), "{environment:?} is no environment");
        let mut all = self.opened.locked();
        if let Some(known) = all.get(environment) {
            return Ok(known.clone());
        }
        let opened = match &self.master {
            None => {
                let tree = self.config.file_roots.open(environment)?;
                let tree =
                    tree.with_context(|| format!("file_roots has no environment {environment:?}"))?;
                OpenTree::Local(Arc::new(tree))
            }
            Some(Master { client, view, .. }) => {
                let shelf = FileEnvironment { view: *view, environment: environment.into() };
                let cache = Cache::new(&self.config.paths.data, environment);
                OpenTree::Remote(Arc::new(RemoteTree::new(client.clone(), shelf, cache)))
            }
        };
        Ok(all.entry(environment.into()).or_insert(opened).clone())
    }
}

impl BlockingContext {
    /// Calls `task` with the enclosing state run's file server, or else with a newly opened one.
    pub(in crate::modules) fn with_files<T>(
        &self,
        task: impl FnOnce(&FileServer) -> Result<T>,
    ) -> Result<T> {
        match &self.call_ctx.snapshot {
            Some(run) => task(&run.files),
            None => task(&FileServer::open(self)?),
        }
    }

    pub(in crate::modules) fn list_files(
        &self,
        saltenv: Option<String>,
    ) -> Result<Arc<[TreePath]>> {
        let Url { environment, .. } = self.url("salt://", saltenv)?;
        self.with_files(|files| files.tree(&environment)?.list())
    }

    /// Parses a `salt://` URL. The environment defaults to the state run's, and then to the
    /// minion's `saltenv`.
    pub(in crate::modules) fn url(&self, text: &str, saltenv: Option<String>) -> Result<Url> {
        let run_env = self.call_ctx.snapshot.as_ref().and_then(|run| run.saltenv.clone());
        Url::parse(
            text,
            saltenv.or(run_env).or_else(|| self.call_ctx.config.states.saltenv.clone()),
        )
    }
}
