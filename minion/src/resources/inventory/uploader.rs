//! Uploads one resource type's inventory to one master.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use brine_runtime::clock::Timestamp;
use brine_runtime::daemon::{WarnOnce, blocking};
use brine_transport::{Address, Backoff, CallError, PendingReply, Sender};
use brine_wire::minion::register::{
    InventoryHead, Refusal, RegisterCall, RegisterReply, SourceFailure, Totals,
};
use brine_wire::{Generation, Manifest, ResourceType, ToMaster};
use tokio::sync::watch;

use super::file::InventoryFile;
use super::lease::{ReplicationWait, UploadLease};
use super::type_inventory::{TypeInventory, Versions};
use super::upload::{Step, Upload};

/// What the master last reported for this type.
#[derive(Clone, Default)]
pub(super) struct MasterState {
    pub(super) head: Option<InventoryHead>,
    pub(super) window_ttl: Duration,
}

/// How far this master is in sync.
#[derive(Default)]
pub(super) struct Progress {
    /// The value of [`Versions::completed_request`] whose result the master has committed or
    /// refused.
    pub(super) completed_request: u64,
    pub(super) refusal: Option<Arc<str>>,
    /// The generation of the latest inventory that the master has.
    pub(super) generation: Option<Generation>,
}

/// Why an upload ended without a commit.
enum UploadError {
    Refused(Refusal),
    /// The source failed, so the draft will never be complete.
    SourceFailed,
    /// The inventory file cannot be read from the minion's disk.
    Unreadable(anyhow::Error),
    SessionEnded,
}

impl From<CallError> for UploadError {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Link(_) => Self::SessionEnded,
            other => Self::Refused(Refusal::Invalid(other.to_string())),
        }
    }
}

pub(super) struct Uploader {
    rtype: ResourceType,
    inventory: Arc<TypeInventory>,
    sender: Sender<ToMaster>,
    address: Address,
    progress: watch::Sender<Progress>,
    lease: UploadLease,
    /// Set while waiting for another cluster member to replicate a complete inventory to this
    /// master.
    wait: Option<ReplicationWait>,
    master_state: MasterState,
    /// The last inventory that the master committed or permanently refused, with the reason if
    /// refused.
    last_outcome: Option<(Arc<InventoryFile>, Option<Arc<str>>)>,
    /// The last source error that was reported to the master.
    reported_error: Option<Arc<str>>,
    backoff: Backoff,
    warn_once: WarnOnce,
}

impl Uploader {
    pub(super) fn new(
        rtype: &ResourceType,
        inventory: &Arc<TypeInventory>,
        sender: &Sender<ToMaster>,
        address: &Address,
        progress: watch::Sender<Progress>,
        lease: UploadLease,
    ) -> Self {
        Self {
            rtype: rtype.clone(),
            inventory: inventory.clone(),
            sender: sender.clone(),
            address: address.clone(),
            progress,
            lease,
            wait: None,
            master_state: MasterState::default(),
            last_outcome: None,
            reported_error: None,
            backoff: Backoff::default(),
            warn_once: WarnOnce::default(),
        }
    }

    pub(super) async fn run(mut self, mut master_updates: watch::Receiver<Option<MasterState>>) {
        let mut versions_rx = self.inventory.versions.subscribe();
        if master_updates.wait_for(Option::is_some).await.is_err() {
            return;
        }
        master_updates.mark_changed();
        // Claim the lease before there is work, so that one member receives all types.
        self.lease.claim();
        while !self.sender.is_closed() {
            if master_updates.has_changed().unwrap_or(false) {
                let master_state = master_updates.borrow_and_update().clone().unwrap_or_default();
                self.master_state.window_ttl = master_state.window_ttl;
                self.set_head(master_state.head);
            }
            let versions = versions_rx.borrow_and_update().clone();
            // Upload the complete inventory before the draft, so that a master with no data need
            // not wait for a slow source.
            let current = versions.current.as_ref().filter(|current| self.needs_upload(current));
            if current.is_none() {
                self.wait = None;
                self.report(&versions).await;
            }
            let to_upload =
                current.or(versions.draft.as_ref().filter(|draft| self.needs_upload(draft)));
            if let Some(version) = to_upload.filter(|_| self.lease.claim()) {
                self.sync_version(version, &mut versions_rx).await;
                continue;
            }
            // If replication from the lease holder's master does not arrive in time, upload to this
            // member directly.
            let overdue = async {
                let current = current?;
                let begin = || ReplicationWait::new(current.generation, current.chunks().len());
                self.lease.wait_until_overdue(self.wait.get_or_insert_with(begin)).await;
                Some(current)
            };
            tokio::select! {
                _ = versions_rx.changed() => {}
                _ = master_updates.changed() => master_updates.mark_changed(),
                () = self.lease.wait_until_free(), if to_upload.is_some() => {}
                Some(current) = overdue => self.sync_version(current, &mut versions_rx).await,
            }
        }
    }

    /// Whether this version must be uploaded to the master. A newer generation with the same
    /// content counts too, so that the master knows the time of the last discovery.
    fn needs_upload(&self, version: &Arc<InventoryFile>) -> bool {
        let master_has =
            self.master_state.head.as_ref().zip(version.totals()).is_some_and(|(head, totals)| {
                head.manifest == totals.manifest && head.generation >= version.generation
            });
        let is_finished = self.last_outcome.as_ref().is_some_and(|(last, refusal)| {
            last.generation > version.generation
                || (Arc::ptr_eq(last, version) && refusal.is_some())
        });
        !master_has && !is_finished
    }

    async fn sync_version(
        &mut self,
        version: &Arc<InventoryFile>,
        versions_rx: &mut watch::Receiver<Versions>,
    ) {
        // Use a generation above the master's, so that a wiped or restored minion is never ignored.
        let floor = self.master_state.head.as_ref().map(|head| head.generation.next());
        let generation = version.generation.max(floor.unwrap_or_default());
        self.inventory.observe_generation(generation);
        self.wait = None;
        let outcome = self.upload(version, generation, versions_rx).await;
        if matches!(outcome, Ok(_) | Err(UploadError::Refused(Refusal::Invalid(_)))) {
            self.lease.record_finished(version.generation);
        }
        match outcome {
            Ok(totals) => {
                tracing::debug!(
                    "registered {} of type {} at {}",
                    totals.count,
                    self.rtype,
                    self.address
                );
                self.set_head(Some(InventoryHead {
                    rtype: self.rtype.clone(),
                    generation,
                    manifest: totals.manifest,
                }));
                (self.last_outcome, self.reported_error, self.backoff) =
                    (Some((version.clone(), None)), None, Backoff::default());
                self.warn_once.clear();
            }
            Err(UploadError::SourceFailed | UploadError::SessionEnded) => {}
            Err(UploadError::Unreadable(error)) => {
                let why = format!("{}: {error:#}; it is read again", self.inventory.origin.get());
                self.warn_once.warn(format!("{} was not registered: {why}", self.rtype));
                self.last_outcome = Some((version.clone(), Some(why.into())));
                tokio::time::sleep(self.backoff.next_wait()).await;
                self.inventory.request_refresh();
            }
            Err(UploadError::Refused(Refusal::Invalid(why))) => {
                self.last_outcome = Some((version.clone(), Some(self.warn_refused(&why))))
            }
            Err(UploadError::Refused(transient)) => {
                match transient {
                    Refusal::Superseded(head) => self.set_head(Some(head)),
                    Refusal::Unavailable(why) => {
                        self.lease.release();
                        let refusal = Some(self.warn_refused(&why));
                        let Versions { current, completed_request, .. } =
                            versions_rx.borrow().clone();
                        // Report the refusal only if there is no later version, which the master
                        // might still accept.
                        if current.is_none_or(|it| it.generation <= version.generation) {
                            self.progress.send_replace(Progress {
                                completed_request,
                                refusal,
                                generation: None,
                            });
                        }
                    }
                    _ => {}
                }
                tokio::time::sleep(self.backoff.next_wait()).await;
            }
        }
    }

    async fn upload(
        &self,
        version: &Arc<InventoryFile>,
        generation: Generation,
        versions_rx: &mut watch::Receiver<Versions>,
    ) -> Result<Totals, UploadError> {
        let (mut upload, mut replies) = (Upload::default(), VecDeque::new());
        let mut ticks = tokio::time::interval(
            (self.master_state.window_ttl / 4).max(Duration::from_millis(10)),
        );
        let mut records_read = version.records_read();
        loop {
            // Read in this order: a successful draft gets its totals before it stops being the
            // draft, and gets all its chunks before its totals.
            let is_draft = versions_rx
                .borrow_and_update()
                .draft
                .as_ref()
                .is_some_and(|draft| Arc::ptr_eq(draft, version));
            let totals = version.totals();
            match totals {
                Some(totals) if upload.is_committed() => return Ok(totals),
                None if !is_draft => return Err(UploadError::SourceFailed),
                _ => {}
            }
            let step = upload.poll_step(&version.chunks(), totals.is_some());
            let step = match step {
                Some(step) => Some(step),
                None => tokio::select! {
                    reply = oldest(&mut replies) => upload.handle_reply(reply?).map(|()| None).map_err(UploadError::Refused)?,
                    _ = versions_rx.changed() => None,
                    _ = ticks.tick() => {
                        let before = std::mem::replace(&mut records_read, version.records_read());
                        if before < records_read { upload.poll_keepalive() } else { None }
                    }
                },
            };
            if let Some(step) = step {
                self.lease.record_activity();
                replies.push_back(
                    self.sender.start(self.build_call(version, generation, step).await?).await?,
                );
            }
        }
    }

    async fn build_call(
        &self,
        version: &Arc<InventoryFile>,
        generation: Generation,
        step: Step,
    ) -> Result<RegisterCall, UploadError> {
        let index = match step {
            Step::Offer(index) | Step::Body(index) => index,
            Step::Final => version.chunks().len().saturating_sub(1),
        };
        let chunk_entry = version.chunks().get(index).copied();
        let mut body = None;
        if let (Step::Body(_), Some(chunk_entry)) = (step, chunk_entry) {
            let version = version.clone();
            let read = blocking(move || version.body(chunk_entry)).await;
            body = Some(read.map_err(UploadError::Unreadable)?);
        }
        Ok(RegisterCall {
            chunk_rtype: self.rtype.clone(),
            generation,
            chunk_index: index as u32,
            chunk: chunk_entry.map(|chunk_entry| chunk_entry.name),
            body,
            chunk_final: version.totals().filter(|_| step == Step::Final),
            functions: (step == Step::Final)
                .then(|| self.inventory.origin.get().functions())
                .flatten(),
            per_host: (step == Step::Final).then(|| self.inventory.origin.get().is_per_host()),
            since: Some(version.since()),
        })
    }

    /// Reports a source error to the master, then publishes progress for callers that wait on a
    /// refresh.
    async fn report(&mut self, versions: &Versions) {
        if let Some(error) = &versions.error
            && !self.reported_error.as_ref().is_some_and(|reported| Arc::ptr_eq(reported, error))
        {
            self.reported_error = Some(error.clone());
            let (rtype, since) = (self.rtype.clone(), Some(versions.failing_since.0));
            // If the session has ended, the next session reports the error.
            let _ =
                self.sender.call(SourceFailure { rtype, error: error.to_string(), since }).await;
        }
        let last_outcome = self.last_outcome.as_ref().zip(versions.current.as_ref());
        let refusal = last_outcome
            .filter(|((last_outcome, _), current)| last_outcome.generation >= current.generation);
        let refusal = refusal.and_then(|((_, refusal), _)| refusal.clone());
        let generation = versions.current.as_ref().map(|current| current.generation);
        self.progress.send_replace(Progress {
            completed_request: versions.completed_request,
            refusal,
            generation,
        });
    }

    fn set_head(&mut self, head: Option<InventoryHead>) {
        if let Some(head) = &head {
            self.inventory.observe_generation(head.generation);
        }
        // A changed head shows that replication is reaching this member, so restart the wait.
        if self.master_state.head != head {
            self.wait = None;
        }
        self.master_state.head = head;
    }

    fn warn_refused(&mut self, why: &str) -> Arc<str> {
        let refusal = format!(
            "{}: the master at {} refused it: {why}",
            self.inventory.origin.get(),
            self.address
        );
        self.warn_once.warn(format!("{} was not registered: {refusal}", self.rtype));
        refusal.into()
    }
}

/// Replaces the master's inventory with an empty one, for a type that the minion no longer has.
pub(super) async fn remove_inventory(
    head: InventoryHead,
    since: Timestamp,
    sender: Sender<ToMaster>,
) {
    let call = RegisterCall {
        chunk_rtype: head.rtype,
        generation: head.generation.next(),
        chunk_index: 0,
        chunk: None,
        body: None,
        chunk_final: Some(Totals { count: 0, manifest: Manifest::default().hash() }),
        functions: None,
        per_host: None,
        since: Some(since.0),
    };
    // If a peer replicates a later generation, the master sends the new head, and that is removed
    // too.
    let mut backoff = Backoff::default();
    while let Ok(RegisterReply::Refused(Refusal::Unavailable(_))) = sender.call(call.clone()).await
    {
        tokio::time::sleep(backoff.next_wait()).await;
    }
}

/// Waits for the reply to the oldest pending call. Cancel-safe.
async fn oldest(
    replies: &mut VecDeque<PendingReply<RegisterReply>>,
) -> Result<RegisterReply, CallError> {
    let Some(oldest) = replies.front_mut() else { return std::future::pending().await };
    let reply = oldest.await;
    replies.pop_front();
    reply
}
