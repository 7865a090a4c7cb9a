//! The queue of returns: a line for each master, in which parcels wait until it has them on disk.
//!
//! A parcel is sent from memory, and goes to a file only if it is still waiting a moment later. So a
//! quick job costs no sync, and a minion whose disk is full can still say so.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use brine_common::clock::Timestamp;
use brine_common::config::Seconds;
use brine_common::service::{Complaint, blocking};
use brine_common::settings;
use brine_common::stored::{self, Format};
use brine_wire::StoreId;
use brine_wire::cluster::FoundingId;
use brine_wire::jobs::{Content, Parcel, PartId};
use tokio::sync::{Mutex, watch};
use tokio::time::Instant;

const FORMAT: Format = Format::RETURN;

/// How long a parcel may wait in memory alone.
const UNSAVED: Duration = Duration::from_millis(100);

/// Beyond this much in memory, whoever adds a parcel first writes them all to disk.
const MEMORY_BYTES: usize = 8 << 20;

/// No parcel is added to a request that has this much.
const REQUEST_BYTES: usize = 1 << 20;

settings! {
    pub(crate) struct ReturnSettings {
        /// For how many seconds a job's return waits for a master that is away.
        return_queue_max_age: Seconds = Seconds::new(24 * 60 * 60),
        /// How many bytes the waiting returns may take.
        return_queue_max_bytes: usize = 256 << 20,
    }
}

/// What becomes of a parcel that has waited too long.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Expired {
    /// A notice of its loss takes its place.
    Reported,
    /// No master waits for it.
    Forgotten,
}

/// A master's store, and a number that orders its line.
type Place = (StoreId, u64);

/// A file's content: when the parcel was queued, and its master's cluster.
type Record<P> = (Timestamp, Option<FoundingId>, P);

#[derive(Clone)]
struct Waiting {
    part: PartId,
    bytes: usize,
    queued: Timestamp,
    cluster: Option<FoundingId>,
    /// `None` once it is in a file.
    parcel: Option<Arc<Parcel>>,
}

#[derive(Default)]
struct Lines {
    waiting: BTreeMap<Place, Waiting>,
    last_number: u64,
    bytes: usize,
    bytes_in_memory: usize,
}

#[derive(Clone)]
pub(super) struct ReturnQueue(Arc<Shared>);

struct Shared {
    dir: PathBuf,
    settings: ReturnSettings,
    lines: watch::Sender<Lines>,
    /// Held while parcels are written.
    saving: Mutex<Complaint>,
}

impl ReturnQueue {
    pub(super) fn open(dir: PathBuf, settings: ReturnSettings, expired: Expired) -> Result<Self> {
        stored::private_dir(&dir)?;
        let mut lines = Lines::default();
        for entry in fs::read_dir(&dir).with_context(|| format!("cannot list {}", dir.display()))? {
            let path = entry?.path();
            let name = path.file_name().and_then(|name| name.to_str()?.split_once('-'));
            let Some(place) =
                name.and_then(|(store, number)| StoreId::from_hex(store).zip(number.parse().ok()))
            else {
                // A draft that a crash left.
                let _ = fs::remove_file(path);
                continue;
            };
            lines.last_number = lines.last_number.max(place.1);
            match FORMAT.load::<Record<Parcel>>(&path) {
                Ok(found) => found.into_iter().for_each(|(queued, cluster, parcel)| {
                    lines.set(
                        place,
                        Some(Waiting {
                            part: parcel.part,
                            bytes: size(&parcel),
                            queued,
                            cluster,
                            parcel: None,
                        }),
                    );
                }),
                Err(error) => tracing::warn!("a job's return is lost: {error:#}"),
            }
        }
        let queue = Self(Arc::new(Shared {
            dir,
            settings,
            lines: watch::Sender::new(lines),
            saving: Mutex::default(),
        }));
        tokio::spawn(queue.clone().keep_up(expired));
        Ok(queue)
    }

    /// Why a return of this size cannot be queued, if it cannot. Each master is sure of a quarter of
    /// the limit, so that what waits for a dead one costs no other its returns.
    pub(super) fn refusal(&self, master: StoreId, bytes: usize) -> Option<String> {
        let (limit, lines) = (self.0.settings.return_queue_max_bytes, self.0.lines.borrow());
        let own = || lines.line(master, None).map(|(_, waiting)| waiting.bytes).sum::<usize>();
        (lines.bytes + bytes > limit && own() + bytes > limit / 4)
            .then(|| format!("its return does not fit the minion's queue of {limit} bytes; raise return_queue_max_bytes"))
    }

    pub(super) async fn push(&self, master: StoreId, cluster: Option<FoundingId>, parcel: Parcel) {
        if self.0.lines.borrow().bytes_in_memory > MEMORY_BYTES {
            self.save(Duration::ZERO).await;
        }
        self.0.lines.send_modify(|lines| {
            lines.last_number += 1;
            lines.set((master, lines.last_number), Some(Waiting::new(parcel, cluster)));
        });
    }

    /// The parts that have a parcel waiting for this master.
    pub(super) fn parts(&self, master: StoreId) -> Vec<PartId> {
        self.0.lines.borrow().line(master, None).map(|(_, waiting)| waiting.part).collect()
    }

    /// The masters that are owed returns, each with its cluster.
    pub(super) fn askers(&self) -> BTreeMap<StoreId, Option<FoundingId>> {
        let lines = self.0.lines.borrow();
        lines.waiting.iter().map(|((master, _), waiting)| (*master, waiting.cluster)).collect()
    }

    /// Waits until the master's line has a parcel with a higher number than `after`.
    pub(super) async fn wait_for(&self, master: StoreId, after: Option<u64>) {
        let has_any = |lines: &Lines| lines.line(master, after).next().is_some();
        let _ = self.0.lines.subscribe().wait_for(has_any).await;
    }

    /// As many of the parcels after that number as fit a request, with their numbers.
    pub(super) async fn next(
        &self,
        master: StoreId,
        after: Option<u64>,
    ) -> (Vec<u64>, Vec<Parcel>) {
        let (first, mut parcels) = (self.0.lines.borrow().first(master, after), Vec::new());
        for (place, waiting) in &first {
            parcels.push(self.read(*place, waiting).await);
        }
        (first.into_iter().map(|((_, number), _)| number).collect(), parcels)
    }

    pub(super) fn remove(&self, master: StoreId, numbers: &[u64]) {
        numbers.iter().for_each(|&number| self.replace((master, number), None));
    }

    /// Moves the parcels that have waited this long from memory to disk.
    pub(super) async fn save(&self, waited: Duration) {
        let mut complaint = self.0.saving.lock().await;
        let due = self.those(|waiting| {
            waiting.parcel.is_some() && Timestamp::now().since(waiting.queued) >= waited
        });
        for (place, waiting) in due {
            let (path, record) =
                (self.path(place), (waiting.queued, waiting.cluster, waiting.parcel.clone()));
            if let Err(error) = blocking(move || FORMAT.save(&path, &record)).await {
                return complaint.warn(format!("returns wait in memory alone: {error:#}"));
            }
            complaint.clear();
            let mut is_waiting = false;
            self.0.lines.send_if_modified(|lines| {
                is_waiting = lines.waiting.contains_key(&place);
                lines.set(place, is_waiting.then_some(Waiting { parcel: None, ..waiting }));
                false
            });
            if !is_waiting {
                let _ = fs::remove_file(self.path(place));
            }
        }
    }

    async fn keep_up(self, expired: Expired) {
        let (mut lines, max_age) =
            (self.0.lines.subscribe(), self.0.settings.return_queue_max_age.0);
        let mut next_expiry = Instant::now();
        while lines.wait_for(|lines| !lines.waiting.is_empty()).await.is_ok() {
            tokio::time::sleep(UNSAVED / 2).await;
            if self.0.lines.borrow().bytes_in_memory > 0 {
                self.save(UNSAVED / 2).await;
            }
            if Instant::now() < next_expiry {
                continue;
            }
            next_expiry = Instant::now() + (max_age / 100);
            for (place, old) in self.those(|waiting| {
                waiting.bytes > 0 && Timestamp::now().since(waiting.queued) > max_age
            }) {
                tracing::warn!(
                    "a return of job {} is dropped: its master was away for return_queue_max_age",
                    old.part.0
                );
                let notice = lost(
                    old.part,
                    "its return waited on the minion for longer than return_queue_max_age",
                );
                // It weighs nothing, so it is not dropped in its turn.
                let notice = Waiting { bytes: 0, ..Waiting::new(notice, old.cluster) };
                self.replace(place, (expired == Expired::Reported).then_some(notice));
            }
        }
    }

    async fn read(&self, place: Place, waiting: &Waiting) -> Parcel {
        if let Some(parcel) = &waiting.parcel {
            return Parcel::clone(parcel);
        }
        let path = self.path(place);
        match blocking(move || FORMAT.load::<Record<Parcel>>(&path)).await {
            Ok(Some((.., parcel))) => parcel,
            _ => lost(waiting.part, "its return was damaged on the minion's disk"),
        }
    }

    fn replace(&self, place: Place, waiting: Option<Waiting>) {
        let mut replaced = None;
        self.0.lines.send_modify(|lines| replaced = lines.set(place, waiting));
        if replaced.is_some_and(|replaced| replaced.parcel.is_none()) {
            let _ = fs::remove_file(self.path(place));
        }
    }

    fn those(&self, wanted: impl Fn(&Waiting) -> bool) -> Vec<(Place, Waiting)> {
        let lines = self.0.lines.borrow();
        lines
            .waiting
            .iter()
            .filter(|(_, waiting)| wanted(waiting))
            .map(|(place, waiting)| (*place, waiting.clone()))
            .collect()
    }

    fn path(&self, (master, number): Place) -> PathBuf {
        self.0.dir.join(format!("{master}-{number}"))
    }
}

impl Lines {
    fn line(
        &self,
        master: StoreId,
        after: Option<u64>,
    ) -> impl Iterator<Item = (&Place, &Waiting)> {
        self.waiting.range((master, after.map_or(0, |after| after + 1))..=(master, u64::MAX))
    }

    /// As much of the head of a line as fits a request.
    fn first(&self, master: StoreId, after: Option<u64>) -> Vec<(Place, Waiting)> {
        let mut bytes = 0;
        let fitting = self.line(master, after).take_while(|(_, waiting)| {
            bytes += waiting.bytes;
            bytes - waiting.bytes < REQUEST_BYTES
        });
        fitting.map(|(place, waiting)| (*place, waiting.clone())).collect()
    }

    fn set(&mut self, place: Place, waiting: Option<Waiting>) -> Option<Waiting> {
        let in_memory = |waiting: &Waiting| waiting.parcel.as_ref().map_or(0, |_| waiting.bytes);
        let replaced = self.waiting.remove(&place);
        if let Some(old) = &replaced {
            self.bytes -= old.bytes;
            self.bytes_in_memory -= in_memory(old);
        }
        if let Some(new) = waiting {
            self.bytes += new.bytes;
            self.bytes_in_memory += in_memory(&new);
            self.waiting.insert(place, new);
        }
        replaced
    }
}

impl Waiting {
    fn new(parcel: Parcel, cluster: Option<FoundingId>) -> Self {
        Self {
            cluster,
            part: parcel.part,
            bytes: size(&parcel),
            queued: Timestamp::now(),
            parcel: Some(Arc::new(parcel)),
        }
    }
}

/// About what a parcel takes, in memory or as a file.
fn size(parcel: &Parcel) -> usize {
    256 + match &parcel.content {
        Content::Answers(answers) => answers.iter().map(|answer| 16 + answer.json.len()).sum(),
        Content::Piece { json, .. } => json.len(),
        Content::Unasked(run) => brine_wire::codec::encode(run).len(),
        Content::Lacking | Content::Lost(_) => 0,
    }
}

fn lost(part: PartId, why: &str) -> Parcel {
    Parcel { part, content: Content::Lost(why.to_owned()) }
}
