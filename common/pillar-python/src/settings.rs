//! The settings that allow code in pillar, and the order of `ext_pillar`.

use std::time::Duration;

use anyhow::Result;
use brine_runtime::config::{Seconds, Settings};
use brine_sls::pillar::{ExtPillar, Source, Stage};
use brine_wire::value::{Map, Value};

/// The settings that hold Brine's or Salt's own credentials, or may.
const SECRET: &str = "auth.ldap.bindpw auth.oidc.client_secret cluster_secret ext_pillar \
    git_pillar_passphrase git_pillar_password git_pillar_proxy gitfs_passphrase gitfs_password \
    gitfs_proxy gitfs_remotes password proxy_password signing_key_pass";

brine_runtime::settings! {
    struct Options {
        /// Let pillar run code on the host that compiles it: `#!py` files, custom modules and
        /// commands in its templates, and ext_pillar modules.
        pillar_python: bool = false,
        /// Seconds for which one minion's pillar may run code.
        pillar_python_timeout: Seconds = Seconds::new(30),
        /// Further sources of pillar, in order: `- git: [BRANCH URL, ...]` on a master, and with
        /// pillar_python, `- MODULE: ARGUMENTS`.
        ext_pillar: Vec<Map> = Vec::new(),
        /// Merge pillar_roots over ext_pillar, instead of ext_pillar over pillar_roots.
        ext_pillar_first: bool = false,
    }
}

#[derive(Clone)]
pub struct PillarPythonSettings {
    pub is_enabled: bool,
    pub timeout: Duration,
    /// The remotes of every `git` entry of `ext_pillar`.
    pub git_remotes: Vec<Value>,
    /// The other entries, each with the number of remotes that come before it.
    modules: Vec<(usize, ExtPillar)>,
    ext_pillar_first: bool,
}

impl PillarPythonSettings {
    pub fn read(settings: &Settings) -> Result<Self> {
        let Options { pillar_python, pillar_python_timeout, ext_pillar, ext_pillar_first } =
            settings.section()?;
        let (mut git_remotes, mut modules) = (Vec::new(), Vec::new());
        let invalid = |why: &str| Err(settings.invalid("ext_pillar", why));
        for (name, arguments) in ext_pillar.into_iter().flatten() {
            match (name.as_str(), arguments) {
                ("git", Value::Array(remotes)) => git_remotes.extend(remotes),
                ("git", _) => return invalid("git takes a list of remotes, each as BRANCH URL"),
                (name, arguments) if pillar_python => {
                    modules.push((git_remotes.len(), ExtPillar { name: name.into(), arguments }));
                }
                (name, _) => {
                    return invalid(&format!(
                        "there is no {name} pillar without `pillar_python: true`, since it is a \
                         Python module"
                    ));
                }
            }
        }
        let timeout = pillar_python_timeout.0;
        Ok(Self { is_enabled: pillar_python, timeout, git_remotes, modules, ext_pillar_first })
    }

    pub fn has_modules(&self) -> bool {
        !self.modules.is_empty()
    }

    /// Puts the sources in order. Each of `git` has its position in [`Self::git_remotes`].
    pub fn stages(&self, roots: Source, git: Vec<(usize, Source)>) -> Vec<Stage> {
        let modules = self.modules.iter().map(|(before, it)| (*before, Stage::Module(it.clone())));
        let git = git.into_iter().map(|(position, source)| (position, Stage::Files(source)));
        let mut external = Vec::from_iter(modules.chain(git));
        // The sort is stable, so a module stays before the remote that follows it.
        external.sort_by_key(|(position, _)| *position);
        let mut stages = Vec::from_iter(external.into_iter().map(|(_, stage)| stage));
        stages.insert(if self.ext_pillar_first { stages.len() } else { 0 }, Stage::Files(roots));
        stages
    }
}

/// The settings that code finds in `__opts__`: those in the files, where a module's own are, without
/// Brine's credentials.
pub fn python_options(settings: &Settings) -> Map {
    let mut options = settings.values().clone();
    for name in SECRET.split_whitespace() {
        options.remove(name);
    }
    options
}
