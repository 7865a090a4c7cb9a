//! The configured Python: starts workers on it, and remembers whether it has Salt.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, anyhow, ensure};
use brine_runtime::locked::Locked;
use brine_runtime::process::which;
use brine_runtime::storage;
use brine_wire::value::{from_value, text, to_value};
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::store::{self, Store};
use crate::worker::{Patience, Worker};

/// The files of `worker/` and `shim/`.
const EMBEDDED: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/embedded.rs"));

const START_TIMEOUT: Duration = Duration::from_secs(60);

/// The file of the store that holds the last [`Installation`].
const REMEMBERED: &str = "python.json";

#[derive(Debug)]
pub(crate) struct Interpreter {
    /// The setting `python`.
    name: String,
    store: Store,
    known: Mutex<Option<Arc<Installation>>>,
}

/// What a worker found when it started.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Installation {
    pub(crate) has_salt: bool,
    /// The directories that it imports from.
    paths: Vec<PathBuf>,
    /// Changes with the program, and when a package is installed or removed.
    #[serde(default)]
    fingerprint: String,
}

impl Interpreter {
    pub(crate) fn new(name: String, store: Store) -> Self {
        Self { name, store, known: Mutex::default() }
    }

    /// The last installation that was seen, unless it has changed. Without a Python, an empty one.
    pub(crate) fn installation(&self) -> Option<Arc<Installation>> {
        if self.program().is_err() {
            return Some(Arc::default());
        }
        let mut known = self.known.locked();
        if !known.as_ref().is_some_and(|it| self.is_unchanged(it)) {
            *known = self.remembered().filter(|it| self.is_unchanged(it)).map(Arc::new);
        }
        known.clone()
    }

    pub(crate) fn is_unchanged(&self, installation: &Installation) -> bool {
        installation.fingerprint == self.fingerprint(&installation.paths)
    }

    pub(crate) fn start(&self, patience: Patience) -> Result<(Worker, Arc<Installation>), Error> {
        let unavailable = |why: String| {
            Error::Unavailable(format!(
                "cannot run {}: {why}. Install Python 3.8 or later, or name one in the setting \
                 `python`",
                self.name
            ))
        };
        let program = self.program().map_err(|error| unavailable(error.to_string()))?;
        let id = store::hash(EMBEDDED.iter().flat_map(|(name, bytes)| [name.as_bytes(), *bytes]));
        let files = self.store.install(&format!("worker-{id}"), EMBEDDED);
        let files = files.map_err(|error| Error::Unavailable(format!("{error:#}")))?;
        let mut worker = Worker::spawn(&program, files, &self.store.dir.with_file_name("salt"))
            .map_err(|error| unavailable(error.to_string()))?;
        let limit = Patience::at_most(START_TIMEOUT).limit;
        let hello = match worker.exchange(None, Patience { limit, ..patience }) {
            Ok(mut hello) => from_value(hello.remove("value").unwrap_or_default())
                .map_err(|error| error.to_string()),
            Err(Error::Failed(failure)) => {
                Err(worker.last_line().map_or(failure.message, String::from))
            }
            Err(error) => return Err(error),
        };
        match hello {
            Ok(found) => Ok((worker, self.remember(found))),
            Err(why) => {
                // A Python that cannot start is not asked for Salt again, until it changes.
                let fingerprint = self.fingerprint(&[]);
                let broken = Installation { fingerprint, ..Installation::default() };
                *self.known.locked() = Some(Arc::new(broken));
                Err(unavailable(why))
            }
        }
    }

    fn program(&self) -> Result<PathBuf> {
        let path = Path::new(&self.name);
        if !self.name.contains('/') {
            return which(path).ok_or_else(|| anyhow!("it is not in PATH"));
        }
        ensure!(path.is_absolute(), "its path is not absolute");
        path.metadata().map(|_| path.to_owned()).context("it does not exist")
    }

    fn fingerprint(&self, paths: &[PathBuf]) -> String {
        let program = self.program().unwrap_or_default();
        // A virtualenv's program is a link to another Python, and only this file tells them apart.
        let virtualenv = program.with_file_name("../pyvenv.cfg");
        let stamps = paths.iter().chain([&program, &virtualenv]).map(|path| {
            let stamp = path.metadata().ok().map(|it| (it.ino(), it.mtime(), it.mtime_nsec()));
            format!("{path:?} {stamp:?}")
        });
        let variables = ["PYTHONPATH", "PYTHONHOME"].map(|it| format!("{:?}", env::var_os(it)));
        store::hash(Vec::from_iter(stamps.chain(variables)).iter().map(String::as_bytes))
    }

    fn remembered(&self) -> Option<Installation> {
        from_value(text::parse(fs::read(self.store.dir.join(REMEMBERED)).ok()?).ok()?).ok()
    }

    fn remember(&self, found: Installation) -> Arc<Installation> {
        let found = Installation { fingerprint: self.fingerprint(&found.paths), ..found };
        if self.remembered().as_ref() != Some(&found)
            && let Ok(value) = to_value(&found)
            && let Err(error) =
                storage::replace(&self.store.dir.join(REMEMBERED), value.to_string().as_bytes())
        {
            tracing::warn!("{error:#}");
        }
        self.known.locked().insert(Arc::new(found)).clone()
    }
}
