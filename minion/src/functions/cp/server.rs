//! The file server as one call or one state run sees it: one master, and one commit of each remote.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use brine_common::locked::Locked;
use brine_common::target::Nodegroups;
use brine_common::tree::{Content, Tree, TreePath};
use brine_common::url::shown;
use brine_wire::files::{OpenFiles, OpenedFiles, Shelf, ViewId};
use brine_wire::pillar::Revision;

use super::cache::Cache;
use super::served::{Line, PATIENCE, ServedTree};
use crate::config::Config;
use crate::functions::Work;
use crate::functions::reach::{Way, within};

/// `salt://PATH`, or `salt://PATH?saltenv=NAME`.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Url {
    pub(crate) environment: String,
    pub(crate) path: TreePath,
}

pub(crate) struct FileServer {
    config: Arc<Config>,
    /// `None` if the files are this host's own.
    master: Option<Master>,
    /// In the order in which their top files count, each with the commits behind it.
    environments: Vec<(String, Revision)>,
    opened: Mutex<HashMap<String, Opened>>,
}

struct Master {
    line: Line,
    view: Option<ViewId>,
    nodegroups: Option<Nodegroups>,
}

#[derive(Clone)]
enum Opened {
    Own(Arc<dyn Tree>),
    Served(Arc<ServedTree>),
}

impl Url {
    pub(crate) fn parse(text: &str, saltenv: Option<String>) -> Result<Self> {
        let rest = text
            .strip_prefix("salt://")
            .with_context(|| format!("{:?} does not begin with salt://", shown(text)))?;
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
    pub(in crate::functions) fn open(work: &Work) -> Result<Self> {
        let (config, opened) = (work.host.config.clone(), Mutex::default());
        if work.host.has_local_files() {
            let names = config.file_roots.environments().into_iter();
            let environments = names.map(|name| (name, Revision::new())).collect();
            return Ok(Self { config, master: None, environments, opened });
        }
        let open = |way: Way| async move {
            let opened = within(PATIENCE, way.sender.call(OpenFiles {})).await?;
            Ok((way, opened))
        };
        let (way, OpenedFiles { view, environments, nodegroups }) =
            work.wait(work.host.ask_a_master(open))?;
        let line = Line { way: Arc::new(way), waiter: work.waiter.clone() };
        let nodegroups =
            (nodegroups != "{}").then(|| serde_json::from_str(&nodegroups)).transpose()?;
        Ok(Self { config, master: Some(Master { line, view, nodegroups }), environments, opened })
    }

    pub(crate) fn environments(&self) -> impl Iterator<Item = &str> {
        self.environments.iter().map(|(name, _)| name.as_str())
    }

    /// The commits behind an environment.
    pub(crate) fn revision(&self, environment: &str) -> Option<&Revision> {
        self.environments.iter().find(|(name, _)| name == environment).map(|(_, revision)| revision)
    }

    pub(crate) fn tree(&self, environment: &str) -> Result<Arc<dyn Tree>> {
        Ok(match self.opened(environment)? {
            Opened::Own(tree) => tree,
            Opened::Served(tree) => tree,
        })
    }

    /// Says that these files will be read, so that the master is asked for them together.
    pub(crate) fn prefetch(&self, urls: impl IntoIterator<Item = Url>) {
        let mut paths = BTreeMap::<_, Vec<_>>::new();
        urls.into_iter().for_each(|url| paths.entry(url.environment).or_default().push(url.path));
        for (environment, paths) in paths {
            if let Ok(Opened::Served(tree)) = self.opened(&environment) {
                tree.prefetch(paths);
            }
        }
    }

    /// A file that must exist.
    pub(crate) fn content(&self, url: &Url) -> Result<Content> {
        self.tree(&url.environment)?
            .content(&url.path)?
            .with_context(|| format!("there is no file {url}"))
    }

    /// The path of a whole and current copy.
    pub(super) fn cache(&self, url: &Url) -> Result<PathBuf> {
        let (content, cache) =
            (self.content(url)?, Cache::new(&self.config.paths.data, &url.environment));
        // A master's large file comes by way of the cache.
        let is_there = self.master.is_some() && matches!(content, Content::File(_));
        if !is_there && cache.open(&url.path).map(|(hash, _)| hash) != Some(content.hash()?) {
            cache.store(&url.path, &content)?;
        }
        Ok(cache.place(&url.path))
    }

    pub(in crate::functions) fn way(&self) -> Option<Arc<Way>> {
        self.master.as_ref().map(|master| master.line.way.clone())
    }

    pub(in crate::functions) fn nodegroups(&self) -> Option<&Nodegroups> {
        self.master.as_ref()?.nodegroups.as_ref()
    }

    /// A remote's name is its URL, after its branch if it has one.
    pub(in crate::functions) fn shares_a_remote_with(&self, pillar: &Revision) -> bool {
        let url = |name: &String| name.rsplit(' ').next().map(str::to_owned);
        let mut own = self.environments.iter().flat_map(|(_, revision)| revision.keys());
        own.any(|own| pillar.keys().any(|other| url(own) == url(other)))
    }

    /// Whether the master serves other commits by now.
    pub(in crate::functions) fn has_moved(&self) -> Result<bool> {
        let Some(Master { line, view, .. }) = &self.master else { return Ok(false) };
        Ok(line.ask(OpenFiles {})?.view != *view)
    }

    fn opened(&self, environment: &str) -> Result<Opened> {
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
                Opened::Own(Arc::new(tree))
            }
            Some(Master { line, view, .. }) => {
                let shelf = Shelf { view: *view, environment: environment.into() };
                let cache = Cache::new(&self.config.paths.data, environment);
                Opened::Served(Arc::new(ServedTree::new(line.clone(), shelf, cache)))
            }
        };
        Ok(all.entry(environment.into()).or_insert(opened).clone())
    }
}

impl Work {
    /// The files of the state run that this is part of, or else those of this moment.
    pub(in crate::functions) fn with_files<T>(
        &self,
        task: impl FnOnce(&FileServer) -> Result<T>,
    ) -> Result<T> {
        match &self.host.pinned {
            Some(run) => task(&run.files),
            None => task(&FileServer::open(self)?),
        }
    }

    pub(in crate::functions) fn list_files(
        &self,
        saltenv: Option<String>,
    ) -> Result<Arc<[TreePath]>> {
        let Url { environment, .. } = self.url("salt://", saltenv)?;
        self.with_files(|files| files.tree(&environment)?.list())
    }

    /// Its environment is by default that of the state run, or else the minion's `saltenv`.
    pub(in crate::functions) fn url(&self, text: &str, saltenv: Option<String>) -> Result<Url> {
        let of_run = self.host.pinned.as_ref().and_then(|run| run.saltenv.clone());
        Url::parse(text, saltenv.or(of_run).or_else(|| self.host.config.states.saltenv.clone()))
    }
}
