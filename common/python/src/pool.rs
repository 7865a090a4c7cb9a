//! A process's use of Python: the stored code, and the workers that no session is using.

use std::borrow::Cow;
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result};
use brine_runtime::config::Seconds;
use brine_runtime::locked::Locked;
use brine_runtime::storage;
use brine_wire::value::{Map, Value, from_value, text, to_value};

use crate::code::{Code, Hashes, Index};
use crate::error::Error;
use crate::interpreter::{Installation, Interpreter};
use crate::store::{self, Files, Lease, Store};
use crate::worker::{Patience, Worker};

brine_runtime::settings! {
    pub struct PythonSettings {
        /// The Python, 3.8 or later, that runs custom modules and `#!py` files: a name in PATH, or
        /// an absolute path. If it has Salt, Salt's modules supply what Brine lacks.
        python: String = String::from("python3"),
        /// How many seconds an idle Python process waits for another job.
        python_idle_timeout: Seconds = Seconds::new(60),
    }
}

const MAX_IDLE_WORKERS: usize = 4;

/// How long a new session waits for a worker to clean up after its last one.
const CLEANUP_TIMEOUT: Duration = Duration::from_millis(250);

const INDEX_TIMEOUT: Duration = Duration::from_secs(60);

/// How long code stays without an index before Python is tried again.
const INDEX_RETRY: Duration = Duration::from_secs(10);

// The files that are stored with a tree's own. A new format takes a new name.
const HASHES: &str = "hashes.json";
const INDEX: &str = "index.json";

/// Clones share the workers.
#[derive(Debug, Clone)]
pub struct Pool(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    store: Store,
    interpreter: Interpreter,
    idle_timeout: Duration,
    idle: Mutex<Idle>,
    /// The code that was last opened, and until when it may be reused.
    opened: Mutex<(Code, Option<Instant>)>,
}

#[derive(Debug, Default)]
struct Idle {
    /// Each with the time at which it became idle, the latest last.
    workers: Vec<(Pooled, Instant)>,
    has_timer: bool,
}

/// A worker, and the packages that it started with.
#[derive(Debug)]
pub(crate) struct Pooled {
    pub(crate) worker: Worker,
    installation: Arc<Installation>,
}

impl Pool {
    /// Touches no disk and starts nothing.
    pub fn new(settings: &PythonSettings, data_dir: &Path) -> Self {
        let store = Store { dir: data_dir.join("extmods") };
        Self(Arc::new(Shared {
            interpreter: Interpreter::new(settings.python.clone(), store.clone()),
            store,
            idle_timeout: settings.python_idle_timeout.0,
            idle: Mutex::default(),
            opened: Mutex::default(),
        }))
    }

    /// Writes and indexes the files, unless that has been done.
    pub fn store(&self, files: &Files) -> Result<Code> {
        if files.is_empty() {
            return Ok(Code::default());
        }
        let files = Vec::from_iter(files.iter().map(|(name, bytes)| (name, readable(name, bytes))));
        let hashed = files.iter().map(|(name, bytes)| ((*name).clone(), store::hash([&bytes[..]])));
        let hashes = Hashes::from_iter(hashed);
        let listing = to_value(&hashes)?.to_string();
        let id = store::hash([listing.as_bytes()]);
        if let Some(code) = self.reusable(&id) {
            return Ok(code);
        }
        let own = files.iter().map(|(name, bytes)| (name.as_str(), &bytes[..]));
        let all = Vec::from_iter(own.chain([(HASHES, listing.as_bytes())]));
        Ok(self.open(&id, self.0.store.install(&id, &all)?, hashes))
    }

    /// Records the code as the last that was synced, for all processes of this data directory.
    pub fn set_current(&self, code: &Code) -> Result<()> {
        self.0.store.set_current(Some(code.id()).filter(|_| !code.is_empty()))
    }

    /// The code that was last synced. It is empty if there is none.
    pub fn current(&self) -> Result<Code> {
        let Some(id) = self.0.store.current() else { return Ok(Code::default()) };
        if let Some(code) = self.reusable(&id) {
            return Ok(code);
        }
        let Some(lease) = self.0.store.open(&id)? else { return Ok(Code::default()) };
        let path = lease.path.join(HASHES);
        let hashes = read_json(&path).and_then(|value| Ok(from_value(value)?));
        let hashes = hashes.with_context(|| format!("cannot read {}", path.display()))?;
        Ok(self.open(&id, lease, hashes))
    }

    /// Whether the Python has Salt. It is started only if it has changed since it was last asked.
    pub fn has_salt(&self) -> bool {
        let interpreter = &self.0.interpreter;
        let start = || Some(interpreter.start(Patience::at_most(Duration::MAX)).ok()?.1);
        interpreter.installation().or_else(start).is_some_and(|found| found.has_salt)
    }

    fn reusable(&self, id: &str) -> Option<Code> {
        let (code, until) = self.0.opened.locked().clone();
        let is_fresh = until.is_none_or(|until| Instant::now() < until);
        (code.id() == id && is_fresh && code.is_intact()).then_some(code)
    }

    fn open(&self, id: &str, lease: Lease, hashes: Hashes) -> Code {
        let (path, lease) = (lease.path.join(INDEX), Arc::new(lease));
        let build = || -> Result<Index> {
            let code = Code::new(id, lease.clone(), hashes.clone(), Index::new());
            let summaries = self.summarise(&code)?;
            storage::replace(&path, summaries.to_string().as_bytes())?;
            Ok(from_value(summaries)?)
        };
        let stored = read_json(&path).and_then(|value| Ok(from_value::<Index>(value)?));
        let index = stored.or_else(|_| build());
        let index = index.inspect_err(|error| tracing::debug!("cannot index {id}: {error:#}")).ok();
        let until = index.is_none().then(|| Instant::now() + INDEX_RETRY);
        let code = Code::new(id, lease, hashes, index.unwrap_or_default());
        *self.0.opened.locked() = (code.clone(), until);
        code
    }

    /// Has a worker read each module's source. None of the tree's code runs.
    fn summarise(&self, code: &Code) -> Result<Value> {
        let patience = Patience::at_most(INDEX_TIMEOUT);
        let mut pooled = self.take(patience)?;
        let request = Map::from_iter([
            ("request", "index".into()),
            ("begin", pooled.worker.begin(code.root())?),
            ("paths", code.all_paths().collect()),
        ]);
        let mut reply = pooled.worker.exchange(Some(&request), patience)?;
        self.release(pooled);
        reply.remove("value").with_context(|| format!("Python replied {reply:?}"))
    }

    /// An idle worker, or else a new one.
    pub(crate) fn take(&self, patience: Patience) -> Result<Pooled, Error> {
        let latest = || self.0.idle.locked().workers.pop();
        while let Some((mut pooled, _)) = latest() {
            if self.is_current(&pooled)
                && pooled.worker.exchange(None, Patience::at_most(CLEANUP_TIMEOUT)).is_ok()
            {
                return Ok(pooled);
            }
        }
        let (worker, installation) = self.0.interpreter.start(patience)?;
        Ok(Pooled { worker, installation })
    }

    /// Whether no package has been installed or removed since the worker started.
    pub(crate) fn is_current(&self, pooled: &Pooled) -> bool {
        self.0.interpreter.is_unchanged(&pooled.installation)
    }

    /// Ends the worker's session, and keeps it for another. It does not block.
    pub(crate) fn release(&self, mut pooled: Pooled) {
        if pooled.worker.end().is_err() {
            return;
        }
        let mut idle = self.0.idle.locked();
        if idle.workers.len() == MAX_IDLE_WORKERS {
            idle.workers.remove(0);
        }
        idle.workers.push((pooled, Instant::now()));
        if !idle.has_timer {
            let shared = Arc::downgrade(&self.0);
            let timer = thread::Builder::new().name("python-idle".into());
            idle.has_timer = timer.spawn(move || end_idle_workers(&shared)).is_ok();
        }
    }
}

/// Runs for as long as any worker is idle.
fn end_idle_workers(shared: &Weak<Shared>) {
    loop {
        thread::sleep(Duration::from_millis(500));
        let Some(shared) = shared.upgrade() else { return };
        let mut idle = shared.idle.locked();
        idle.workers.retain_mut(|(pooled, since)| {
            since.elapsed() < shared.idle_timeout && pooled.worker.is_running()
        });
        if idle.workers.is_empty() {
            idle.has_timer = false;
            return;
        }
    }
}

/// Converts source that was saved as UTF-16, which Python does not read.
fn readable<'a>(name: &str, bytes: &'a [u8]) -> Cow<'a, [u8]> {
    let decoded = name.ends_with(".py").then(|| brine_runtime::text::decode(bytes).ok()).flatten();
    decoded.map_or(bytes.into(), |source| source.into_bytes().into())
}

fn read_json(path: &Path) -> Result<Value> {
    Ok(text::parse(fs::read(path)?)?)
}
