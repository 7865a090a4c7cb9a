//! The settings that say where pillar is on disk, which a master and a masterless minion share.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use brine_wire::value::Map;

use super::{PillarError, Source};
use crate::config::Settings;
use crate::render::{Gpg, Renderer};
use crate::tree::Folders;

const DEFAULT_ROOT: &str = "/srv/pillar";

crate::settings! {
    struct RootSettings {
        /// The folders of each pillar environment. The default is /srv/pillar for base, if it exists.
        pillar_roots: Option<Map> = None,
        /// The keys of the gpg renderer. The default is gpgkeys in the folder of settings.
        gpg_keydir: Option<PathBuf> = None,
    }
}

#[derive(Clone)]
pub struct Roots {
    folders: Folders,
    gpg_keys: PathBuf,
}

impl Roots {
    pub fn read(settings: &Settings) -> Result<Self> {
        let RootSettings { pillar_roots, gpg_keydir } = settings.section()?;
        let folders = Folders::new(settings, ("pillar_roots", pillar_roots), DEFAULT_ROOT)?;
        Ok(Self { folders, gpg_keys: gpg_keydir.unwrap_or_else(|| settings.dir().join("gpgkeys")) })
    }

    /// A new one, which remembers nothing that it has decrypted.
    pub fn gpg(&self) -> Gpg {
        Gpg::new(self.gpg_keys.clone())
    }

    /// The files as they are from now on.
    pub fn open(&self) -> Result<Source, PillarError> {
        let (gpg, mut environments) = (self.gpg(), Vec::new());
        for name in self.folders.environments() {
            let tree =
                self.folders.open(&name).map_err(|why| PillarError::Whole(format!("{why:#}")))?;
            environments.extend(
                tree.map(|tree| (name, Arc::new(Renderer::new(Arc::new(tree), gpg.clone())))),
            );
        }
        Ok(Source { environments, origin: None })
    }
}
