//! Stores the runs that minions started themselves, such as scheduled ones and those of
//! `brine-call`, in the job cache as finished jobs.

use std::time::Duration;

use brine_wire::minion::jobs::{
    Jid, JobMeta, LocalRunReport, PIECE_BYTES, Part, PartId, TargetReturn,
};
use brine_wire::minion::reactions::ReactionKey;
use brine_wire::value::json;
use brine_wire::{Call, Epoch, MinionId, ResourceType, StoreId, codec};

use super::MAX_CALL_BYTES;
use super::job_events::{MAX_EVENT_BYTES, PendingEvent, TRIMMED, minion_return};
use super::recent_keys::RecentKeys;
use super::report::{JobHeader, JobOptions, PlannedPart, Report};
use super::results::parse_return;
use super::store::{JobState, Store, Write, group};
use crate::audit::masked_call;
use crate::cluster::banks::Pin;

#[derive(Default)]
pub(super) struct LocalRuns {
    /// Detects duplicates: a minion that missed the acknowledgement resends its runs.
    seen: RecentKeys,
    unsaved: (Vec<Write>, Vec<Pin>),
}

impl LocalRuns {
    pub(super) fn from_stored(stored: &[(Jid, JobState)]) -> Self {
        let mut local_runs = Self::default();
        for key in stored.iter().filter_map(|(_, job_state)| job_state.local_run_key) {
            local_runs.seen.insert(key);
        }
        local_runs
    }

    /// Returns the run's key if the run is new and within the size limits. `minion_jid` is the
    /// minion's own id for it.
    pub(super) fn admit(
        &mut self,
        minion: &MinionId,
        minion_jid: Jid,
        run: &LocalRunReport,
    ) -> Option<ReactionKey> {
        let key = ReactionKey::first_at(Duration::from_micros(minion_jid.0))
            .derive(codec::encode(&(minion, minion_jid)));
        let bytes = codec::encode(&(&run.call, &run.schedule, &run.metadata)).len();
        (bytes <= MAX_CALL_BYTES && !run.json.is_empty() && self.seen.insert(key)).then_some(key)
    }

    /// Buffers the writes for a run and returns its event. As in Salt, there is a return event but
    /// no `new` event. The key is the same on every master, so the event triggers only one
    /// reaction.
    pub(super) fn record(
        &mut self,
        (jid, origin, key): (Jid, StoreId, ReactionKey),
        (minion, epoch): (&MinionId, Epoch),
        LocalRunReport { call, schedule, metadata, retcode, json }: LocalRunReport,
        store: &Store,
    ) -> PendingEvent {
        // What was typed for `brine-call` has not been on the master before.
        let call = if schedule.is_none() { masked_call(&call) } else { call };
        let value =
            if json.len() <= MAX_EVENT_BYTES { parse_return(&json) } else { TRIMMED.into() };
        let (tag, mut body) = minion_return(jid, minion, &call, retcode, value);
        body["arg"] = json!(call.as_list());
        body["tgt"] = json!(minion);
        body["tgt_type"] = "glob".into();
        body["reaction_key"] = key.to_string().into();
        schedule.into_iter().for_each(|name| body["schedule"] = name.into());
        metadata.into_iter().for_each(|metadata| body["metadata"] = metadata.into());

        let meta = JobMeta {
            tgt: minion.to_string(),
            tgt_type: "glob".into(),
            user: "root".into(),
            dedup: None,
        };
        let job_state = JobState { local_run_key: Some(key), ..JobState::closed(origin) };
        let (writes, pins) = &mut self.unsaved;
        pins.push(store.0.pin_for_write(&group(jid)));
        writes.extend(definition(jid, &single_target_header(call, meta), (minion, epoch)));
        writes.extend(only_return((jid, 0), retcode, &json));
        writes.push(Write::State(jid, job_state));
        PendingEvent::LocalRun(tag, body)
    }

    /// Takes the buffered writes. Keep the pins until the writes are committed.
    pub(super) fn take_unsaved(&mut self) -> (Vec<Write>, Vec<Pin>) {
        std::mem::take(&mut self.unsaved)
    }
}

/// The header of a job that was not dispatched, and that has one target.
pub(super) fn single_target_header(call: Call, meta: JobMeta) -> JobHeader {
    JobHeader {
        call,
        meta,
        account: None,
        targets: 1,
        skipped: Default::default(),
        unknown: Default::default(),
        batch: None,
        percent_batch: None,
        has_spares: false,
        options: JobOptions::default(),
        run: None,
        reaction_depth: None,
    }
}

/// The rows of such a job's header and target.
pub(super) fn definition(
    jid: Jid,
    header: &JobHeader,
    (minion, epoch): (&MinionId, Epoch),
) -> [Write; 2] {
    let part = Part {
        number: 0,
        rtype: ResourceType::minion(),
        chunk: None,
        chunks: Vec::new(),
        ids: format!("{minion}\n"),
        is_named: false,
    };
    let planned = PlannedPart {
        minion: minion.clone(),
        epoch,
        size: 1,
        named: true,
        qualified: false,
        is_uncertain: false,
        part,
    };
    [Write::JobHeader(jid, codec::encode(header)), Write::Part(jid, planned)]
}

/// The rows of such a job's return, as its report number `index`.
pub(super) fn only_return((jid, index): (Jid, u32), retcode: i32, json: &[u8]) -> Vec<Write> {
    let mut pieces = Vec::from_iter(json.chunks(PIECE_BYTES).map(<[u8]>::to_vec));
    let json = pieces.pop().unwrap_or_default();
    let target_return = TargetReturn { index: 0, retcode, pieces: pieces.len() as u8, json };
    let report = Write::Report(jid, index, Report::Returns(0, vec![target_return]));
    let pieces = (0..).zip(pieces);
    let pieces = pieces.map(|(number, json)| Write::Piece(PartId(jid, 0), 0, number, json));
    pieces.chain([report]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_is_admitted_once_even_after_a_restart() {
        let run = LocalRunReport {
            call: Default::default(),
            schedule: None,
            metadata: None,
            retcode: 0,
            json: b"1".into(),
        };
        let admit =
            |to: &mut LocalRuns, minion: &str| to.admit(&minion.parse().unwrap(), Jid(7), &run);
        let mut first = LocalRuns::default();
        let key = admit(&mut first, "web");
        assert!(key.is_some() && admit(&mut first, "web").is_none());

        let closed = JobState::closed(StoreId(brine_wire::random()));
        let stored = JobState { local_run_key: key, ..closed };
        let mut second = LocalRuns::from_stored(&[(Jid(9), stored)]);
        assert!(admit(&mut second, "web").is_none() && admit(&mut second, "db").is_some());
    }
}
