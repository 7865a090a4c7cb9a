//! The settings that say where pillar is on disk, which a master and a masterless minion share.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{PillarError, Source};
use crate::config::{OneOrMany, Settings};
use crate::render::{Gpg, Renderer};
use crate::tree::Directory;

const DEFAULT_ROOT: &str = "/srv/pillar";

crate::settings! {
    struct RootSettings {
        /// The folders of each pillar environment. The default is /srv/pillar for base, if it exists.
        pillar_roots: Option<Map<String, Value>> = None,
        /// The keys of the gpg renderer. The default is gpgkeys in the folder of settings.
        gpg_keydir: Option<PathBuf> = None,
    }
}

#[derive(Clone)]
pub struct Roots {
    /// `None` unless they were set.
    folders: Option<IndexMap<String, Vec<PathBuf>>>,
    gpg_keys: PathBuf,
}

impl Roots {
    pub fn read(settings: &Settings) -> Result<Self> {
        let RootSettings { pillar_roots, gpg_keydir } = settings.section()?;
        let environment = |(name, folders): (String, Value)| {
            let folders = OneOrMany::<PathBuf>::deserialize(&crate::yaml::Node::from(&folders));
            match folders.map(|folders| folders.0) {
                _ if name == "__env__" => {
                    Err(settings.invalid("pillar_roots", "`__env__` is not supported"))
                }
                Ok(folders) if folders.iter().all(|folder| folder.is_absolute()) => {
                    Ok((name, folders))
                }
                _ => Err(settings
                    .invalid("pillar_roots", format!("`{name}` takes a list of absolute paths"))),
            }
        };
        let folders =
            pillar_roots.map(|roots| roots.into_iter().map(environment).collect()).transpose()?;
        Ok(Self { folders, gpg_keys: gpg_keydir.unwrap_or_else(|| settings.dir().join("gpgkeys")) })
    }

    /// The files as they are from now on. A folder that was set and cannot be opened is an error,
    /// since a disk that is not mounted must not look like an empty pillar.
    pub fn open(&self) -> Result<Source, PillarError> {
        let folders = self.folders.clone().unwrap_or_else(|| {
            let root = PathBuf::from(DEFAULT_ROOT);
            [("base".into(), Vec::from_iter(root.symlink_metadata().is_ok().then_some(root)))]
                .into()
        });
        let gpg = Gpg::new(self.gpg_keys.clone());
        let open = |(name, folders): (String, Vec<PathBuf>)| match Directory::open(&folders) {
            Ok(tree) => Ok((name, Arc::new(Renderer::new(Arc::new(tree), gpg.clone())))),
            Err(error) => Err(PillarError::Whole(format!("pillar_roots: {error:#}"))),
        };
        Ok(Source { environments: folders.into_iter().map(open).collect::<Result<_, _>>()? })
    }
}
