//! A snapshot of the remotes, exposed as file trees for each environment.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::locked::Locked;
use brine_sls::pillar::Source;
use brine_sls::render::{Gpg, Renderer};
use brine_sls::template::JinjaOptions;
use brine_sls::tree::{Layers, Tree, TreePath};
use brine_wire::minion::pillar::Revision;
use gix_hash::ObjectId;

use super::commit::Commit;
use super::mirror::{Fetched, Mirror};
use super::settings::Mount;

pub(crate) struct GitView {
    mounts: Arc<[(Mount, Arc<Mirror>)]>,
    /// One for each mount.
    fetched: Vec<Arc<Fetched>>,
    includes: bool,
    /// Cached, so that a template is compiled once per commit.
    renderers: Mutex<HashMap<RendererKey, Arc<Renderer>>>,
}

/// The mounts that a renderer reads, as mount index and commit id.
type RendererKey = Vec<(usize, ObjectId)>;

/// A mountpoint and the tree mounted there.
type Layer = (TreePath, Arc<dyn Tree>);

/// A mount's index, the mount, and its commit for some environment.
#[derive(Clone)]
struct MountCommit<'a>(usize, &'a Mount, Arc<Commit>);

impl Mount {
    pub(super) fn name(&self) -> String {
        let branch = self.branch.as_ref().map(|branch| format!("{branch} ")).unwrap_or_default();
        format!("{branch}{}", self.remote)
    }

    /// Returns the commit for `environment`, or `None` if no ref has that name. A missing
    /// configured branch or base is an error.
    pub(super) fn commit(
        &self,
        environment: &str,
        fetched: &Fetched,
    ) -> Result<Option<Arc<Commit>>> {
        let required = self.branch.as_deref().or((environment == "base").then_some(&self.base));
        let found = fetched.commit(required.unwrap_or(environment));
        match (found.or_else(|| fetched.commit(self.fallback.as_ref()?)), required) {
            (None, Some(name)) => bail!("{} has no branch or tag {name}", self.remote),
            (Some(commit), _) if fetched.lacks(&commit) => bail!(
                "the run began with commit {} of {}, which this master cannot fetch",
                commit.id,
                self.remote
            ),
            (found, _) => Ok(found),
        }
    }

    pub(super) fn check(&self, fetched: &Fetched) -> Result<()> {
        self.commit("base", fetched)?.map_or(Ok(()), |commit| self.tree(&commit).map(drop))
    }

    fn tree(&self, commit: &Arc<Commit>) -> Result<Layer> {
        let (id, Self { remote, root, .. }) = (commit.id, self);
        self.layer(commit)?
            .with_context(|| format!("commit {id} of {remote} has no directory {root}"))
    }

    /// Returns `None` if the commit does not have the root directory.
    fn layer(&self, commit: &Arc<Commit>) -> Result<Option<Layer>> {
        let tree =
            commit.subtree(&self.root).with_context(|| format!("cannot read {}", self.remote))?;
        Ok(tree.map(|tree| (self.mountpoint.clone(), Arc::new(tree) as _)))
    }
}

impl GitView {
    pub(super) fn new(
        mounts: Arc<[(Mount, Arc<Mirror>)]>,
        fetched: Vec<Arc<Fetched>>,
        includes: bool,
    ) -> Self {
        Self { mounts, fetched, includes, renderers: Mutex::default() }
    }

    pub(super) fn is_built_from(&self, fetched: &[Arc<Fetched>]) -> bool {
        self.fetched.iter().zip(fetched).all(|(own, other)| Arc::ptr_eq(own, other))
    }

    /// Returns the pillar sources for a `pillarenv`, each with its remote's position, and their
    /// commits. Each remote without a mountpoint is a source, with the other remotes of its
    /// environment layered beneath it.
    pub(crate) fn pillar(
        &self,
        wanted: Option<&str>,
        top: &TreePath,
        gpg: &Gpg,
        jinja: &JinjaOptions,
    ) -> Result<(Vec<(usize, Source)>, Revision)> {
        let mut all = Vec::new();
        for (index, (mount, fetched)) in self.mount_states().enumerate() {
            let requested = wanted.unwrap_or("base");
            let environment = mount.environment.as_deref().unwrap_or(requested);
            if wanted.is_none_or(|wanted| wanted == environment) {
                let commit = mount.commit(requested, fetched)?;
                let commit = commit.with_context(|| {
                    format!("{} has no branch or tag {requested}", mount.remote)
                })?;
                all.push((environment, MountCommit(index, mount, commit)));
            }
        }
        let (mut sources, mut has_top_by_env) = (Vec::new(), BTreeMap::new());
        for (environment, primary) in &all {
            let has_top = has_top_by_env.entry(*environment).or_insert(false);
            if !primary.1.mountpoint.as_str().is_empty() {
                continue;
            }
            let others = all.iter().filter(|(other_env, other)| {
                self.includes && other_env == environment && other.0 != primary.0
            });
            let renderer = self.renderer(
                Vec::from_iter([primary].into_iter().chain(others.map(|it| &it.1))),
                gpg,
                jinja,
            )?;
            let MountCommit(index, mount, commit) = primary;
            let has_top_file = !matches!(mount.tree(commit)?.1.read(top), Ok(None));
            let origin = format!("commit {:.10} of {}", commit.id.to_string(), mount.remote);
            ensure!(has_top_file || self.includes, "{origin} has no {top}");
            *has_top |= has_top_file;
            let environments = vec![(environment.to_string(), renderer)];
            sources.push((*index, Source { environments, origin: Some(origin) }));
        }
        if let Some((environment, _)) = has_top_by_env.iter().find(|(_, has_top)| !**has_top) {
            bail!("no git remote of the pillar environment {environment} has a {top}");
        }
        let revision = all
            .iter()
            .map(|(_, MountCommit(_, mount, commit))| (mount.name(), commit.id.to_string()));
        Ok((sources, revision.collect()))
    }

    /// The file server's environments.
    pub(crate) fn environments(&self) -> BTreeSet<String> {
        let all_names = self.mount_states().flat_map(|(mount, fetched)| {
            let names = fetched.ref_names().filter(|_| mount.branch.is_none());
            let names = names.map(|name| if name == mount.base { "base" } else { name });
            names.chain(mount.branch.as_ref().map(|_| "base"))
        });
        all_names.map(str::to_owned).collect()
    }

    /// The commits from which an environment's files are served.
    pub(crate) fn revision(&self, environment: &str) -> Revision {
        let commit = |(mount, fetched): (&Mount, &Fetched)| {
            Some((mount.name(), mount.commit(environment, fetched).ok()??.id.to_string()))
        };
        self.mount_states().filter_map(commit).collect()
    }

    /// The files of one environment, or `None` if no remote has it.
    pub(crate) fn files(&self, environment: &str) -> Result<Option<Layers>> {
        let (mut layers, mut is_known) = (Vec::new(), false);
        for (mount, fetched) in self.mount_states() {
            if let Some(commit) = mount.commit(environment, fetched)? {
                is_known = true;
                // A missing root is an error here, or another remote's file could be served
                // instead.
                let is_required = environment == "base" || mount.branch.is_some();
                layers.extend(if is_required {
                    Some(mount.tree(&commit)?)
                } else {
                    mount.layer(&commit)?
                });
            }
        }
        Ok(is_known.then_some(Layers(layers)))
    }

    fn renderer(
        &self,
        mount_commits: Vec<&MountCommit<'_>>,
        gpg: &Gpg,
        jinja: &JinjaOptions,
    ) -> Result<Arc<Renderer>> {
        let key = Vec::from_iter(
            mount_commits.iter().map(|MountCommit(index, _, commit)| (*index, commit.id)),
        );
        let mut renderers = self.renderers.locked();
        if let Some(cached) = renderers.get(&key) {
            return Ok(cached.clone());
        }
        let layers =
            mount_commits.into_iter().map(|MountCommit(_, mount, commit)| mount.tree(commit));
        let layers = layers.collect::<Result<_>>()?;
        let renderer = Renderer::new(Arc::new(Layers(layers)), gpg.clone(), jinja.clone());
        Ok(renderers.entry(key).or_insert(renderer.into()).clone())
    }

    fn mount_states(&self) -> impl Iterator<Item = (&Mount, &Fetched)> {
        self.mounts.iter().zip(&self.fetched).map(|((mount, _), fetched)| (mount, &**fetched))
    }
}
