//! The settings for pillar on disk, shared by the master and a masterless minion.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use brine_runtime::config::Settings;
use brine_wire::value::Map;

use super::{PillarError, Rules, Source};
use crate::render::{Gpg, Renderer};
use crate::tree::EnvironmentRoots;

const DEFAULT_ROOT: &str = "/srv/pillar";

brine_runtime::settings! {
    struct RootSettings {
        /// The directories of each pillar environment. The default is /srv/pillar for base, if it
        /// exists.
        pillar_roots: Option<Map> = None,
        /// The key directory of the gpg renderer. The default is gpgkeys in the configuration
        /// directory.
        gpg_keydir: Option<PathBuf> = None,
    }
}

#[derive(Clone)]
pub struct Roots {
    dirs: EnvironmentRoots,
    gpg_keys: PathBuf,
    /// These apply to the other sources too.
    pub rules: Rules,
}

impl Roots {
    pub fn read(settings: &Settings) -> Result<Self> {
        let RootSettings { pillar_roots, gpg_keydir } = settings.section()?;
        let dirs = EnvironmentRoots::new(settings, ("pillar_roots", pillar_roots), DEFAULT_ROOT)?;
        let gpg_keys = gpg_keydir.unwrap_or_else(|| settings.dir().join("gpgkeys"));
        Ok(Self { dirs, gpg_keys, rules: Rules::read(settings)? })
    }

    /// A new decryptor with an empty cache.
    pub fn gpg(&self) -> Gpg {
        Gpg::new(self.gpg_keys.clone())
    }

    /// Opens a fresh view of the files.
    pub fn open(&self) -> Result<Source, PillarError> {
        let (gpg, mut environments) = (self.gpg(), Vec::new());
        for name in self.dirs.environments() {
            let tree =
                self.dirs.open(&name).map_err(|why| PillarError::General(format!("{why:#}")))?;
            environments.extend(tree.map(|tree| {
                (
                    name,
                    Arc::new(Renderer::new(Arc::new(tree), gpg.clone(), self.rules.jinja.clone())),
                )
            }));
        }
        Ok(Source { environments, origin: None })
    }
}
