//! The remotes at one moment, as the trees of each environment.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail, ensure};
use brine_common::locked::Locked;
use brine_common::pillar::Source;
use brine_common::render::{Gpg, Renderer};
use brine_common::tree::{Layers, Tree, TreePath};
use brine_wire::pillar::Revision;
use gix_hash::ObjectId;

use super::commit::Commit;
use super::mirror::{Fetched, Mirror};
use super::settings::Mount;

pub(crate) struct GitView {
    mounts: Arc<[(Mount, Arc<Mirror>)]>,
    /// For each mount.
    fetched: Vec<Arc<Fetched>>,
    includes: bool,
    /// They are kept, so that a template is compiled once for a commit.
    renderers: Mutex<HashMap<Stack, Arc<Renderer>>>,
}

/// The mounts that a renderer reads, each by its place and with its commit.
type Stack = Vec<(usize, ObjectId)>;

/// A tree, with where it is mounted.
type Layer = (TreePath, Arc<dyn Tree>);

/// A mount, by its place, with the commit that it has for some environment.
#[derive(Clone)]
struct Chosen<'a>(usize, &'a Mount, Arc<Commit>);

impl Mount {
    pub(super) fn name(&self) -> String {
        let branch = self.branch.as_ref().map(|branch| format!("{branch} ")).unwrap_or_default();
        format!("{branch}{}", self.remote)
    }

    /// `None` if it has nothing for an environment which it was never said to have.
    pub(super) fn commit(
        &self,
        environment: &str,
        fetched: &Fetched,
    ) -> Result<Option<Arc<Commit>>> {
        let promised = self.branch.as_deref().or((environment == "base").then_some(&self.base));
        let found = fetched.commit(promised.unwrap_or(environment));
        match (found.or_else(|| fetched.commit(self.fallback.as_ref()?)), promised) {
            (None, Some(name)) => bail!("{} has no branch or tag {name}", self.remote),
            (found, _) => Ok(found),
        }
    }

    pub(super) fn check(&self, fetched: &Fetched) -> Result<()> {
        self.commit("base", fetched)?.map_or(Ok(()), |commit| self.tree(&commit).map(drop))
    }

    fn tree(&self, commit: &Arc<Commit>) -> Result<Layer> {
        let (id, Self { remote, root, .. }) = (commit.id, self);
        self.layer(commit)?.with_context(|| format!("commit {id} of {remote} has no folder {root}"))
    }

    /// `None` if the commit does not have the root.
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

    pub(super) fn is_of(&self, fetched: &[Arc<Fetched>]) -> bool {
        self.fetched.iter().zip(fetched).all(|(own, other)| Arc::ptr_eq(own, other))
    }

    /// The pillar's sources for a `pillarenv`, and the commits behind them. Each remote that is not
    /// mounted below the root is one, with the others of its environment behind it.
    pub(crate) fn pillar(
        &self,
        wanted: Option<&str>,
        gpg: &Gpg,
    ) -> Result<(Vec<Source>, Revision)> {
        let mut all = Vec::new();
        for (place, (mount, fetched)) in self.each().enumerate() {
            let asked = wanted.unwrap_or("base");
            let environment = mount.environment.as_deref().unwrap_or(asked);
            if wanted.is_none_or(|wanted| wanted == environment) {
                let commit = mount.commit(asked, fetched)?;
                let commit = commit
                    .with_context(|| format!("{} has no branch or tag {asked}", mount.remote))?;
                all.push((environment, Chosen(place, mount, commit)));
            }
        }
        let (mut sources, mut topped) = (Vec::new(), BTreeMap::new());
        for (environment, own) in &all {
            let has_top = topped.entry(*environment).or_insert(false);
            if !own.1.mountpoint.as_str().is_empty() {
                continue;
            }
            let others = all
                .iter()
                .filter(|(its, other)| self.includes && its == environment && other.0 != own.0);
            let renderer = self
                .renderer(Vec::from_iter([own].into_iter().chain(others.map(|it| &it.1))), gpg)?;
            let Chosen(_, mount, commit) = own;
            let has_own =
                !matches!(mount.tree(commit)?.1.read(&TreePath::new("top.sls")?), Ok(None));
            let origin = format!("commit {:.10} of {}", commit.id.to_string(), mount.remote);
            ensure!(has_own || self.includes, "{origin} has no top.sls");
            *has_top |= has_own;
            let environments = vec![(environment.to_string(), renderer)];
            sources.push(Source { environments, origin: Some(origin) });
        }
        if let Some((environment, _)) = topped.iter().find(|(_, has_top)| !**has_top) {
            bail!("no git remote of the pillar environment {environment} has a top.sls");
        }
        let revision =
            all.iter().map(|(_, Chosen(_, mount, commit))| (mount.name(), commit.id.to_string()));
        Ok((sources, revision.collect()))
    }

    /// The file server's environments.
    pub(crate) fn environments(&self) -> BTreeSet<String> {
        let each = self.each().flat_map(|(mount, fetched)| {
            let names = fetched.names().filter(|_| mount.branch.is_none());
            let names = names.map(|name| if name == mount.base { "base" } else { name });
            names.chain(mount.branch.as_ref().map(|_| "base"))
        });
        each.map(str::to_owned).collect()
    }

    /// The commits behind one environment of files.
    pub(crate) fn revision(&self, environment: &str) -> Revision {
        let commit = |(mount, fetched): (&Mount, &Fetched)| {
            Some((mount.name(), mount.commit(environment, fetched).ok()??.id.to_string()))
        };
        self.each().filter_map(commit).collect()
    }

    /// The files of one environment, or `None` if no remote has it.
    pub(crate) fn files(&self, environment: &str) -> Result<Option<Layers>> {
        let (mut layers, mut is_known) = (Vec::new(), false);
        for (mount, fetched) in self.each() {
            if let Some(commit) = mount.commit(environment, fetched)? {
                is_known = true;
                // Another remote's file must not stand in for one of a root that has gone.
                let is_promised = environment == "base" || mount.branch.is_some();
                layers.extend(if is_promised {
                    Some(mount.tree(&commit)?)
                } else {
                    mount.layer(&commit)?
                });
            }
        }
        Ok(is_known.then_some(Layers(layers)))
    }

    fn renderer(&self, chosen: Vec<&Chosen<'_>>, gpg: &Gpg) -> Result<Arc<Renderer>> {
        let key = Vec::from_iter(chosen.iter().map(|Chosen(place, _, commit)| (*place, commit.id)));
        let mut renderers = self.renderers.locked();
        if let Some(known) = renderers.get(&key) {
            return Ok(known.clone());
        }
        let layers = chosen.into_iter().map(|Chosen(_, mount, commit)| mount.tree(commit));
        let layers = layers.collect::<Result<_>>()?;
        let renderer = Renderer::new(Arc::new(Layers(layers)), gpg.clone());
        Ok(renderers.entry(key).or_insert(renderer.into()).clone())
    }

    fn each(&self) -> impl Iterator<Item = (&Mount, &Fetched)> {
        self.mounts.iter().zip(&self.fetched).map(|((mount, _), fetched)| (mount, &**fetched))
    }
}
