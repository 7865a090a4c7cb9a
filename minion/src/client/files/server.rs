//! The file server as seen by one call or state run: a single master, and a fixed commit of each
//! remote.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use brine_matchers::Nodegroups;
use brine_runtime::locked::Locked;
use brine_sls::settings::TreeSettings;
use brine_sls::tree::{Content, EnvironmentRoots, Tree, TreePath, files_below};
use brine_states::Url;
use brine_system::Cancellation;
use brine_wire::minion::files::{FileEnvironment, OpenFiles, OpenJobFiles, OpenedFiles, ViewId};
use brine_wire::minion::pillar::Revision;
use tokio::task::JoinSet;

use super::agent_tree::AgentTree;
use super::cache::Cache;
use super::listing::{self, REQUEST_TIMEOUT};
use super::remote_tree::{FileServerClient, RemoteTree};
use crate::client::request::explain_unpinned;
use crate::client::{MasterClient, MasterSession, with_timeout};
use crate::resources::agent::Manager;
use crate::resources::agent::protocol::Question;

pub(crate) struct FileServer {
    data: PathBuf,
    source: Source,
    /// The environments in top file order, each with its commits.
    environments: Vec<(String, Revision)>,
    trees: Mutex<HashMap<String, OpenTree>>,
}

enum Source {
    Local(EnvironmentRoots),
    Remote(Box<RemoteSource>),
    Agent(Arc<Manager>),
}

struct RemoteSource {
    client: FileServerClient,
    view: Option<ViewId>,
    nodegroups: Option<Nodegroups>,
    tree_settings: TreeSettings,
}

#[derive(Clone)]
enum OpenTree {
    Local(Arc<dyn Tree>),
    Remote(Arc<RemoteTree>),
    Agent(Arc<AgentTree>),
}

impl FileServer {
    /// Serves this host's own directories. `data` is the data directory, which has the cache.
    pub(crate) fn local(roots: &EnvironmentRoots, data: &Path) -> Self {
        let environments =
            roots.environments().into_iter().map(|name| (name, Revision::new())).collect();
        Self {
            data: data.into(),
            source: Source::Local(roots.clone()),
            environments,
            trees: Mutex::default(),
        }
    }

    /// Opens the file server of one master.
    pub(crate) fn remote(
        masters: &MasterClient,
        cancellation: &Cancellation,
        data: &Path,
    ) -> Result<Self> {
        let pinned_part = masters.pinned_part;
        let open = move |session: MasterSession| async move {
            let opened = match pinned_part {
                Some(part) => {
                    with_timeout(REQUEST_TIMEOUT, session.sender.call(OpenJobFiles { part }))
                        .await
                        .map_err(explain_unpinned)?
                }
                None => with_timeout(REQUEST_TIMEOUT, session.sender.call(OpenFiles {})).await?,
            };
            Ok((session, opened))
        };
        let (session, OpenedFiles { view, environments, nodegroups, tree_settings }) =
            cancellation.wait(masters.request_any(open))?;
        let client =
            FileServerClient { session: Arc::new(session), cancellation: cancellation.clone() };
        let nodegroups =
            (nodegroups != "{}").then(|| serde_json::from_str(&nodegroups)).transpose()?;
        let tree_settings = serde_json::from_str(tree_settings.as_deref().unwrap_or("{}"))
            .context("the master's settings for top files cannot be read")?;
        let source =
            Source::Remote(Box::new(RemoteSource { client, view, nodegroups, tree_settings }));
        Ok(Self { data: data.into(), source, environments, trees: Mutex::default() })
    }

    /// Serves an agent's files. `dir` is removed when the agent exits. Blocks.
    pub(crate) fn of_agent(manager: &Arc<Manager>, dir: &Path) -> Result<Self> {
        let (environments, _) = manager.ask(Question::Environments)?;
        let source = Source::Agent(manager.clone());
        Ok(Self { data: dir.into(), source, environments, trees: Mutex::default() })
    }

    pub(crate) fn environments(&self) -> impl Iterator<Item = &str> {
        self.environments.iter().map(|(name, _)| name.as_str())
    }

    /// The commits that an environment is served from.
    pub(crate) fn revision(&self, environment: &str) -> Option<&Revision> {
        self.environments.iter().find(|(name, _)| name == environment).map(|(_, revision)| revision)
    }

    pub(crate) fn tree(&self, environment: &str) -> Result<Arc<dyn Tree>> {
        Ok(match self.trees(environment)? {
            OpenTree::Local(tree) => tree,
            OpenTree::Remote(tree) => tree,
            OpenTree::Agent(tree) => tree,
        })
    }

    /// Lists the files below `directories` in each environment. A master gets all the requests at
    /// once.
    pub(crate) async fn files_below(
        &self,
        environments: &[String],
        directories: &[TreePath],
    ) -> BTreeMap<String, Result<Vec<TreePath>>> {
        let Some(RemoteSource { client, view, .. }) = self.master() else {
            let list = |environment: &str| files_below(&*self.tree(environment)?, directories);
            return environments.iter().map(|name| (name.clone(), list(name))).collect();
        };
        let list = |name: &String| {
            let location = FileEnvironment { view: *view, environment: name.clone() };
            let (name, session, directories) =
                (name.clone(), client.session.clone(), directories.to_vec());
            async move { (name, listing::files_below(&session, &location, &directories).await) }
        };
        JoinSet::from_iter(environments.iter().map(list)).join_all().await.into_iter().collect()
    }

    /// Fetches files that are about to be read, in batched requests.
    pub(crate) fn prefetch(&self, urls: impl IntoIterator<Item = Url>) {
        let mut paths = BTreeMap::<_, Vec<_>>::new();
        urls.into_iter().for_each(|url| paths.entry(url.environment).or_default().push(url.path));
        for (environment, paths) in paths {
            match self.trees(&environment) {
                Ok(OpenTree::Remote(tree)) => tree.prefetch(paths),
                Ok(OpenTree::Agent(tree)) => tree.prefetch(paths),
                Ok(OpenTree::Local(_)) | Err(_) => {}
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
    pub(crate) fn cache(&self, url: &Url) -> Result<PathBuf> {
        let (content, cache) = (self.content(url)?, Cache::new(&self.data, &url.environment));
        // A large file from a master was already downloaded into the cache.
        let is_cached = self.master().is_some() && matches!(content, Content::File(_));
        if !is_cached && cache.open(&url.path).map(|(hash, _)| hash) != Some(content.hash()?) {
            cache.store(&url.path, &content)?;
        }
        Ok(cache.path_of(&url.path))
    }

    /// Where [`cache`](Self::cache) keeps a file.
    pub(crate) fn cache_path(&self, url: &Url) -> Result<PathBuf> {
        self.trees(&url.environment)?;
        Ok(Cache::new(&self.data, &url.environment).path_of(&url.path))
    }

    pub(crate) fn session(&self) -> Option<Arc<MasterSession>> {
        self.master().map(|master| master.client.session.clone())
    }

    pub(crate) fn nodegroups(&self) -> Option<&Nodegroups> {
        self.master()?.nodegroups.as_ref()
    }

    /// How to read these files, given the minion's own settings.
    pub(crate) fn tree_settings(&self, own: &TreeSettings) -> TreeSettings {
        self.master().map_or_else(|| own.clone(), |master| master.tree_settings.over_minions(own))
    }

    /// Whether the files and the pillar use a common git remote. A remote's name is its URL,
    /// preceded by its branch if it has one.
    pub(crate) fn shares_a_remote_with(&self, pillar: &Revision) -> bool {
        let url = |name: &String| name.rsplit(' ').next().map(str::to_owned);
        let mut remote = self.environments.iter().flat_map(|(_, revision)| revision.keys());
        remote.any(|remote| pillar.keys().any(|other| url(remote) == url(other)))
    }

    /// Whether the master's commits have changed since this was opened.
    pub(crate) fn has_new_commits(&self) -> Result<bool> {
        let Some(RemoteSource { client, view, .. }) = self.master() else { return Ok(false) };
        Ok(client.request(OpenFiles {})?.view != *view)
    }

    fn master(&self) -> Option<&RemoteSource> {
        if let Source::Remote(master) = &self.source { Some(master) } else { None }
    }

    fn trees(&self, environment: &str) -> Result<OpenTree> {
        ensure!(
            !matches!(environment, "" | "." | ".."),
            "{environment:?} is not a valid environment name"
        );
        let mut all = self.trees.locked();
        if let Some(known) = all.get(environment) {
            return Ok(known.clone());
        }
        let opened = match &self.source {
            Source::Local(roots) => {
                let tree = roots.open(environment)?;
                let tree =
                    tree.with_context(|| format!("file_roots has no environment {environment:?}"))?;
                OpenTree::Local(Arc::new(tree))
            }
            Source::Agent(manager) => {
                let tree = AgentTree::new(manager.clone(), environment.into(), self.data.clone());
                OpenTree::Agent(Arc::new(tree))
            }
            Source::Remote(master) => {
                let RemoteSource { client, view, .. } = &**master;
                let location = FileEnvironment { view: *view, environment: environment.into() };
                let cache = Cache::new(&self.data, environment);
                OpenTree::Remote(Arc::new(RemoteTree::new(client.clone(), location, cache)))
            }
        };
        Ok(all.entry(environment.into()).or_insert(opened).clone())
    }
}
