//! Reads one type's source into an inventory file: at startup, on request, when the source file
//! changes, at the refresh interval, and after a failure.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use brine_runtime::clock::Timestamp;
use brine_runtime::daemon::{WarnOnce, blocking};
use brine_runtime::reserve::IsDiskFull;
use brine_wire::minion::register::{Functions, removes_most};
use brine_wire::types::packed;
use brine_wire::{Chunker, Record, Scope, SealedChunk, limits};
use tokio::time::{sleep, timeout};

use super::InventorySettings;
use super::duplicates::{Duplicate, DuplicateFinder};
use super::file::InventoryFile;
use super::renames::Renames;
use super::type_inventory::TypeInventory;
use crate::grains;
use crate::resources::backends;
use crate::resources::readers::error::{Location, ReadError, SinkError, SourceError};
use crate::resources::readers::file::Fingerprint;
use crate::resources::sources::Source;

/// How often a source file is checked for changes. It is read once it has been unchanged for this
/// long, or at once if it was renamed into place.
const FILE_POLL_INTERVAL: Duration = Duration::from_millis(400);

/// How often the files of a `builtin` source, which seldom change, are checked.
const BUILTIN_POLL_INTERVAL: Duration = Duration::from_secs(2);

/// How many times to try reading a file that keeps changing before reporting an error.
const MAX_READ_ATTEMPTS: usize = 5;

/// How long a file may be open for writing before that is reported as a failure.
const WRITER_TIMEOUT: Duration = Duration::from_secs(30);

/// The retry delay after a failed read starts here and doubles up to [`MAX_RETRY_DELAY`].
const MIN_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(300);

/// The maximum retry delay after a read that failed because the disk is full.
const DISK_FULL_RETRY_DELAY: Duration = Duration::from_secs(5);

/// A failure older than this gets a new start time, because masters reject much older timestamps.
const MAX_FAILURE_AGE: Duration = Duration::from_secs(5 * 24 * 60 * 60);

pub(super) enum InventoryOrigin {
    Source(Box<Source>),
    /// The minion's own grains, as a scope of one record.
    Grains(Box<grains::StaticGrains>),
    /// A configuration reload removed the type's source.
    Removed,
}

#[derive(Clone)]
pub(super) struct Discovery {
    pub(super) scope: Scope,
    /// Fixed for the duration of one read.
    pub(super) origin: Arc<InventoryOrigin>,
    pub(super) dir: PathBuf,
    pub(super) settings: InventorySettings,
    pub(super) inventory: Arc<TypeInventory>,
}

#[derive(Debug, thiserror::Error)]
enum DiscoveryError {
    #[error(transparent)]
    Source(#[from] SourceError),
    #[error(transparent)]
    Other(#[from] anyhow::Error),
}

impl DiscoveryError {
    fn requested_pause(&self) -> Option<Duration> {
        if let Self::Source(error) = self { error.retry_after() } else { None }
    }
}

impl Discovery {
    /// Runs forever. Sources are read on a blocking thread, so the minion stays responsive.
    pub(super) async fn run(self) {
        let (mut requests, mut warn_once) =
            (self.inventory.requests.subscribe(), WarnOnce::default());
        let mut failures = 0;
        loop {
            // Skip the wait for a writer if a refresh was requested, so that the caller gets the
            // error immediately.
            if *requests.borrow_and_update() == self.inventory.versions.borrow().completed_request {
                tokio::select! {
                    _ = requests.changed() => {}
                    _ = timeout(WRITER_TIMEOUT, self.wait_for_writer()) => {}
                }
            }
            let request = *requests.borrow_and_update();
            let discovery = Arc::new(Self { origin: self.inventory.origin.get(), ..self.clone() });
            let (fingerprint, renames, outcome) = discovery.read_with_retries().await;
            let failure = outcome.as_ref().err();
            let retry =
                failure.and_then(|error| retry_after(error, failures, fingerprint.is_some()));
            let pause = failure.and_then(DiscoveryError::requested_pause);
            failures = if failure.is_some() { failures.saturating_add(1) } else { 0 };
            discovery.publish(outcome, request, &mut warn_once);
            let interval = discovery.origin.source().and_then(Source::refresh_interval);
            let interval = interval.into_iter().chain(retry).min().max(pause);
            tokio::select! {
                _ = requests.changed() => {}
                () = sleep(interval.unwrap_or_default()), if interval.is_some() => {}
                () = discovery.wait_for_change(&fingerprint, renames), if fingerprint.is_some() => {}
            }
        }
    }

    /// Reads the source, retrying while the file changes or has a writer. Returns the file's
    /// fingerprint from before the last attempt, the renames since then, and that attempt's result.
    async fn read_with_retries(
        self: &Arc<Self>,
    ) -> (Option<Fingerprint>, Renames, Result<Arc<InventoryFile>, DiscoveryError>) {
        let mut attempts = 0;
        loop {
            let origin = self.origin.clone();
            let renames = blocking(move || Some(Renames::onto(origin.source()?.file()?))).await;
            let (fingerprint, discovery) = (self.fingerprint().await, self.clone());
            let outcome = blocking(move || discovery.read()).await;
            attempts += 1;
            let is_unstable = matches!(&outcome, Err(DiscoveryError::Source(it)) if it.is_changed() || it.has_open_writer());
            if !is_unstable || attempts == MAX_READ_ATTEMPTS {
                return (fingerprint, renames.unwrap_or_default(), outcome);
            }
            sleep(FILE_POLL_INTERVAL).await;
        }
    }

    fn publish(
        &self,
        outcome: Result<Arc<InventoryFile>, DiscoveryError>,
        request: u64,
        warn_once: &mut WarnOnce,
    ) {
        let rtype = &self.scope.rtype;
        let outcome = outcome.map_err(|error| match error {
            DiscoveryError::Source(error) => error.to_string(),
            DiscoveryError::Other(error) => format!("{}: {error:#}", self.origin),
        });
        match &outcome {
            Ok(version) => {
                warn_once.clear();
                let (previous, count) = (self.current_count(), record_count(version));
                if removes_most(previous, count) {
                    tracing::warn!(
                        "most resources of type {rtype} are removed: {} gave {count} in place of \
                         {previous}",
                        self.origin
                    );
                }
            }
            Err(error) => warn_once.warn(format!(
                "the discovery of {rtype} failed, and its last inventory is kept: {error}"
            )),
        }
        self.inventory.versions.send_modify(|versions| {
            (versions.draft, versions.completed_request) = (None, request);
            match outcome {
                Ok(version) => (versions.current, versions.error) = (Some(version), None),
                Err(error) => {
                    let now = Timestamp::now();
                    if versions.error.as_deref() != Some(&error)
                        || now.since(versions.failing_since) > MAX_FAILURE_AGE
                    {
                        versions.failing_since = now;
                    }
                    versions.error = Some(error.into());
                }
            }
        });
    }

    fn current(&self) -> Option<Arc<InventoryFile>> {
        self.inventory.versions.borrow().current.clone()
    }

    fn current_count(&self) -> u64 {
        self.current().as_deref().map_or(0, record_count)
    }

    /// Waits while the source is a file that is open for writing.
    async fn wait_for_writer(&self) {
        loop {
            let origin = self.inventory.origin.get();
            if !blocking(move || origin.source().is_some_and(Source::has_open_writer)).await {
                return;
            }
            sleep(FILE_POLL_INTERVAL).await;
        }
    }

    /// Waits until the file's fingerprint differs from `read` and the file is complete: it is
    /// stable, or was renamed into place.
    async fn wait_for_change(self: &Arc<Self>, read: &Option<Fingerprint>, mut renames: Renames) {
        let is_builtin = self.origin.source().is_some_and(Source::is_builtin);
        let idle_interval = if is_builtin { BUILTIN_POLL_INTERVAL } else { FILE_POLL_INTERVAL };
        let mut last = read.clone();
        loop {
            let interval = if last == *read { idle_interval } else { FILE_POLL_INTERVAL };
            let is_renamed = timeout(interval, renames.wait()).await.is_ok();
            let now = self.fingerprint().await;
            if (is_renamed || now == last) && now != *read {
                // An upgrade may take any time, which is no failure.
                if is_builtin {
                    self.wait_for_writer().await;
                }
                return;
            }
            last = now;
        }
    }

    async fn fingerprint(self: &Arc<Self>) -> Option<Fingerprint> {
        let discovery = self.clone();
        blocking(move || discovery.origin.source()?.fingerprint()).await
    }

    fn read(&self) -> Result<Arc<InventoryFile>, DiscoveryError> {
        let generation = self.inventory.next_generation();
        let (version, draft) = InventoryFile::create_draft(&self.dir, &self.scope, generation)?;
        let version = Arc::new(version);
        self.inventory.versions.send_modify(|versions| versions.draft = Some(version.clone()));
        self.read_into(&version)?;
        version.finish(draft, &self.dir, self.current().as_deref())?;
        Ok(version)
    }

    fn read_into(&self, version: &InventoryFile) -> Result<(), DiscoveryError> {
        let mut sink = RecordSink {
            discovery: self,
            version,
            chunker: Chunker::new(&self.scope, self.settings.resource_register_chunk_size.get()),
            duplicates: DuplicateFinder::new(&self.dir).context(SCRATCH_ERROR)?,
            records: 0,
            last: Location::line(0),
        };
        match &*self.origin {
            InventoryOrigin::Removed => {}
            InventoryOrigin::Source(source) => {
                let (minion, previous) = (&self.scope.minion, self.current_count());
                source
                    .read_with_previous(minion, previous, &mut |record, at| sink.push(record, at))?
            }
            InventoryOrigin::Grains(grains) => {
                let packed = packed::pack(&grains.load(&self.scope.minion)?);
                let chunk = sink
                    .chunker
                    .push(Record { id: self.scope.minion.as_str(), packed: &packed })
                    .map_err(anyhow::Error::from)?;
                sink.append_chunk(chunk)?;
            }
        }
        let tail = sink.chunker.finish();
        sink.append_chunk(tail)?;
        if let Some(duplicate) = sink.duplicates.finish().context(SCRATCH_ERROR)? {
            return Err(sink.describe_duplicate(duplicate)?.into());
        }
        Ok(())
    }
}

fn record_count(version: &InventoryFile) -> u64 {
    version.totals().map_or(0, |totals| totals.count)
}

/// The delay before retrying after `error`, given the number of consecutive failures before it.
/// `None` for a watched file with a bad line, which is only read again when it changes.
fn retry_after(error: &DiscoveryError, prior_failures: u32, is_watched: bool) -> Option<Duration> {
    let wait = match error {
        DiscoveryError::Source(error) if error.has_open_writer() => {
            return Some(FILE_POLL_INTERVAL);
        }
        DiscoveryError::Source(error) if error.is_bad_line() && is_watched => return None,
        _ => MIN_RETRY_DELAY.saturating_mul(2_u32.saturating_pow(prior_failures)),
    };
    let longest = if is_disk_full(error) { DISK_FULL_RETRY_DELAY } else { MAX_RETRY_DELAY };
    // Add jitter, so that minions whose sources share a server do not all retry at once.
    Some(wait.min(longest).mul_f64(0.75 + fastrand::f64() / 4.0))
}

fn is_disk_full(error: &DiscoveryError) -> bool {
    match error {
        DiscoveryError::Source(SourceError { kind: ReadError::Io(error), .. }) => {
            error.is_disk_full()
        }
        DiscoveryError::Source(SourceError { kind: ReadError::Aborted(error), .. })
        | DiscoveryError::Other(error) => error.is_disk_full(),
        DiscoveryError::Source(_) => false,
    }
}

pub(super) const SCRATCH_ERROR: &str = "cannot use the scratch file for ids";

/// Chunks a source's records into an inventory file, checking limits and duplicate ids.
struct RecordSink<'a> {
    discovery: &'a Discovery,
    version: &'a InventoryFile,
    chunker: Chunker,
    duplicates: DuplicateFinder,
    records: u64,
    last: Location,
}

impl RecordSink<'_> {
    fn push(&mut self, record: Record<'_>, location: Location) -> Result<(), SinkError> {
        let chunk = self.chunker.push(record).map_err(SinkError::Record)?;
        self.track_id(record.id, location)
            .and_then(|()| self.append_chunk(chunk))
            .map_err(SinkError::Other)
    }

    fn track_id(&mut self, id: &str, location: Location) -> Result<()> {
        (self.records, self.last) = (self.records + 1, location);
        self.version.set_records_read(self.records);
        self.discovery.settings.check_count(self.records)?;
        match self.duplicates.add(id, location.number).context(SCRATCH_ERROR)? {
            Some(duplicate) if self.duplicates.matches(duplicate, id) => {
                Err(duplicate_error(id, duplicate, location))
            }
            Some(duplicate) => Err(self.describe_duplicate(duplicate)?),
            None => Ok(()),
        }
    }

    fn append_chunk(&mut self, chunk: Option<SealedChunk>) -> Result<()> {
        let Some(chunk) = chunk else { return Ok(()) };
        let limit = limits::CHUNKS_PER_SCOPE;
        ensure!(
            self.version.chunks().len() < limit,
            "there are more than {limit} chunks; raise resource_register_chunk_size"
        );
        self.version.append(&chunk)?;
        self.discovery.inventory.versions.send_modify(|_| {});
        Ok(())
    }

    /// Builds the error for a duplicate. Only the id's hash was kept, so this searches the records
    /// for the id.
    fn describe_duplicate(&mut self, duplicate: Duplicate) -> Result<anyhow::Error> {
        let tail = self.chunker.finish();
        self.append_chunk(tail)?;
        for chunk_entry in self.version.chunks().iter() {
            if let Some(record) = self
                .version
                .read(*chunk_entry)?
                .records()
                .find(|record| self.duplicates.matches(duplicate, record.id))
            {
                return Ok(duplicate_error(record.id, duplicate, self.last));
            }
        }
        Ok(anyhow!("lines {} and {} have the same id", duplicate.lines[0], duplicate.lines[1]))
    }
}

/// `any` is any location in the same source.
pub(super) fn duplicate_error(id: &str, duplicate: Duplicate, any: Location) -> anyhow::Error {
    let [first, second] = duplicate.lines.map(|number| any.with_number(number.into()));
    anyhow!("the id {id:?} is given twice, at {first} and at {second}")
}

impl InventoryOrigin {
    pub(super) fn functions(&self) -> Option<Functions> {
        self.source().and_then(backends::functions)
    }

    pub(super) fn is_per_host(&self) -> bool {
        self.source().is_some_and(Source::is_per_host)
    }

    fn source(&self) -> Option<&Source> {
        if let Self::Source(source) = self { Some(source) } else { None }
    }
}

impl fmt::Display for InventoryOrigin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Source(source) => source.fmt(f),
            Self::Grains(_) => f.write_str("the minion's grains"),
            Self::Removed => f.write_str("a source that was removed"),
        }
    }
}
