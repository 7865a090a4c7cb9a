//! One minion of the load generator. It speaks the real protocol, with its own key and connection,
//! and keeps nothing on disk.

use std::time::{Duration, SystemTime};

use anyhow::{Result, bail, ensure};
use brine_harness::standard_resource::Resource;
use brine_transport::{Address, Backoff, Credentials, Incoming, Sender};
use brine_wire::link::sign_on::Port;
use brine_wire::minion::events::{self, Event, EventBatch, EventId, StreamId, StreamOffset};
use brine_wire::minion::jobs::{Claim, PartId, ReturnBatch, ReturnContent, Returns, TargetReturn};
use brine_wire::minion::register::{RegisterCall, RegisterReply, Totals};
use brine_wire::types::packed;
use brine_wire::value::{Map, Value, json};
use brine_wire::{
    Admission, Chunker, Generation, InstanceId, KeyPair, Manifest, MasterIdentity, MinionClaim,
    Probe, Record, ResourceType, Scope, SealedChunk, StoreId, ToMaster, ToMinion, random,
};

pub(crate) const EVENT_TAG: &str = "bench/load";

/// These match a real minion's defaults.
const HEARTBEAT: Duration = Duration::from_secs(5);
const CHUNK_RECORDS: u32 = 10_000;

const ATTEMPTS: u32 = 15;

type Session = brine_transport::Session<ToMaster, ToMinion>;

/// What each minion does besides answering jobs.
#[derive(Debug, Clone, Copy, clap::Args)]
pub(crate) struct Workload {
    pub(crate) resources: u32,
    pub(crate) batches: u32,
    /// The number of events in each batch.
    pub(crate) batch: u32,
}

impl Workload {
    pub(crate) const NONE: Self = Self { resources: 0, batches: 0, batch: 0 };
}

pub(crate) struct Minion {
    credentials: Credentials<MinionClaim>,
    inventories: Vec<(ResourceType, Vec<SealedChunk>)>,
}

impl Minion {
    pub(crate) fn new(id: &str, resources: impl Iterator<Item = Resource>) -> Result<Self> {
        let grains = json!({
            "id": id, "host": id, "fqdn": format!("{id}.example.com"), "os": "Debian",
            "os_family": "Debian", "osrelease": "13", "kernel": "Linux", "cpuarch": "x86_64",
            "num_cpus": 8, "mem_total": 32_000, "machine_id": InstanceId(random()).to_string(),
        });
        let minion_records = vec![grains.to_string()];
        let resources = Vec::from_iter(resources.map(|resource| resource.to_string()));
        let mut inventories = Vec::new();
        for (rtype, records) in
            [(ResourceType::minion(), minion_records), ("vm".parse()?, resources)]
        {
            let scope = Scope { minion: id.parse()?, rtype };
            if !records.is_empty() {
                inventories.push((scope.rtype.clone(), chunks(&scope, &records)?));
            }
        }
        let claim = MinionClaim { id: id.parse()?, instance: Some(InstanceId(random())) };
        let credentials = Credentials::new(Port::Minions, KeyPair::generate(), claim, HEARTBEAT);
        Ok(Self { credentials, inventories })
    }

    /// Signs on with a real minion's backoff, and then answers jobs in the background. Returns how
    /// many attempts failed.
    pub(crate) async fn sign_on(self, master: Address) -> Result<(Sender<ToMaster>, u32)> {
        let (mut backoff, mut failures) = (Backoff::default(), 0);
        let session = loop {
            match self.attempt(&master).await {
                Ok(session) => break session,
                Err(error) if failures == ATTEMPTS => return Err(error),
                Err(_) => failures += 1,
            }
            tokio::time::sleep(backoff.next_wait()).await;
        };
        let sender = session.sender.clone();
        // A dropped session shows up later as an unanswered job or an unacknowledged event.
        tokio::spawn(serve(session));
        Ok((sender, failures))
    }

    async fn attempt(&self, master: &Address) -> Result<Session> {
        let connection = brine_transport::dial(master).await?;
        let (master, mut session): (brine_transport::Remote<MasterIdentity>, Session) =
            self.credentials.initiate(connection, |_| Ok(())).await?;
        let first = session.receive().await?.message;
        ensure!(matches!(first, ToMinion::Admission(Admission::Accepted)), "not let in: {first:?}");
        run_jobs(&session.sender, master.who.store).await?;
        for (rtype, chunks) in &self.inventories {
            register(&session.sender, rtype, chunks).await?;
        }
        Ok(session)
    }
}

/// Sends events on a new stream, with one batch in flight at a time.
pub(crate) async fn send_events(sender: Sender<ToMaster>, work: Workload) -> Result<()> {
    let (stream, mut offset) = (StreamId(random()), None);
    for batch in 0..work.batches {
        let now = SystemTime::UNIX_EPOCH.elapsed()?.as_micros() as u64;
        let event = |n| {
            let data = json!({"number": batch * work.batch + n, "app": "shop", "version": "1.4.2"});
            let content = events::EventContent::new(EVENT_TAG.into(), &data, None);
            let id = EventId::new(now, std::array::from_fn(|_| fastrand::u8(..)));
            Event { id, content: Some(content) }
        };
        let (start, events) =
            (offset.unwrap_or(StreamOffset::ORIGIN), (0..work.batch).map(event).collect());
        let batch = EventBatch { stream, follows: offset, start, lost: 0, events };
        offset = Some(batch.end());
        ensure!(sender.call(batch).await?.offset == offset, "the master did not take a batch");
    }
    Ok(())
}

fn chunks(scope: &Scope, records: &[String]) -> Result<Vec<SealedChunk>> {
    let (mut chunker, mut chunks) = (Chunker::new(scope, CHUNK_RECORDS), Vec::new());
    for record in records {
        let mut grains: Map = serde_json::from_str(record)?;
        let Some(Value::String(id)) = grains.remove("id") else { bail!("it has no id") };
        chunks.extend(chunker.push(Record { id: &id, packed: &packed::pack(&grains) })?);
    }
    chunks.extend(chunker.finish());
    Ok(chunks)
}

async fn register(
    sender: &Sender<ToMaster>,
    rtype: &ResourceType,
    chunks: &[SealedChunk],
) -> Result<()> {
    let offer = |index: usize| RegisterCall {
        chunk_rtype: rtype.clone(),
        generation: Generation(1),
        chunk_index: index as u32,
        chunk: Some(chunks[index].name),
        body: None,
        chunk_final: None,
        functions: None,
        per_host: Some(false),
        since: None,
    };
    for (index, chunk) in chunks.iter().enumerate() {
        let mut reply = sender.call(offer(index)).await?;
        if reply == RegisterReply::SendBody {
            let body = Some(chunk.body.clone());
            reply = sender.call(RegisterCall { body, ..offer(index) }).await?;
        }
        ensure!(reply == RegisterReply::Stored, "a chunk was answered with {reply:?}");
    }
    let manifest = Manifest(chunks.iter().map(|chunk| chunk.name).collect());
    let chunk_final = Some(Totals { count: manifest.count(), manifest: manifest.hash() });
    let reply = sender.call(RegisterCall { chunk_final, ..offer(chunks.len() - 1) }).await?;
    ensure!(reply == RegisterReply::Committed, "the final chunk was answered with {reply:?}");
    Ok(())
}

async fn serve(mut session: Session) -> Result<()> {
    loop {
        let Incoming { message, responder } = session.receive().await?;
        match message {
            ToMinion::JobsAvailable(notice) => run_jobs(&session.sender, notice.origin).await?,
            ToMinion::Probe(_) => responder.reply::<Probe>(&()),
            _ => {}
        }
    }
}

/// Claims the pending jobs and answers them. Only `test.ping` is supported.
async fn run_jobs(sender: &Sender<ToMaster>, origin: StoreId) -> Result<()> {
    let mut batches = Vec::new();
    for dispatch in sender.call(Claim { origin, number: 0, holding: Vec::new() }).await? {
        for part in dispatch.parts {
            let pong = |index| TargetReturn { index, retcode: 0, pieces: 0, json: b"true".into() };
            let content = match dispatch.call.function.as_str() {
                "test.ping" => {
                    ReturnContent::Returns((0..).take(part.ids.lines().count()).map(pong).collect())
                }
                _ => ReturnContent::Unsupported,
            };
            batches.push(ReturnBatch { part: PartId(dispatch.jid, part.number), content });
        }
    }
    if !batches.is_empty() {
        sender.call(Returns { origin, batches, only_copy: false }).await?;
    }
    Ok(())
}
