//! Takes the runs that minions made unasked into the job cache, each as a job that has ended.

use std::time::Duration;

use brine_common::clock::Timestamp;
use brine_wire::jobs::{About, Answer, Jid, PIECE_BYTES, Part, PartId, UnaskedRun};
use brine_wire::reactions::ReactionKey;
use brine_wire::value::json;
use brine_wire::{Epoch, MinionId, ResourceType, StoreId, codec};

use super::CALL_BYTES;
use super::announce::{Announcement, EVENT_BYTES, TRIMMED};
use super::recent_keys::RecentKeys;
use super::report::{Header, Pace, PlannedPart, Report};
use super::results::parse_return;
use super::store::{Activity, Store, Write, group};
use crate::banks::Pin;

#[derive(Default)]
pub(super) struct Adoptions {
    /// A minion that missed the acknowledgement repeats its runs.
    known: RecentKeys,
    unsaved: (Vec<Write>, Vec<Pin>),
}

impl Adoptions {
    pub(super) fn recall(stored: &[(Jid, Activity)]) -> Self {
        let mut adoptions = Self::default();
        for key in stored.iter().filter_map(|(_, activity)| activity.adopted) {
            adoptions.known.insert(key);
        }
        adoptions
    }

    /// The key of a run that is new and within the limits. `own` is the minion's id for it.
    pub(super) fn admit(
        &mut self,
        minion: &MinionId,
        own: Jid,
        run: &UnaskedRun,
    ) -> Option<ReactionKey> {
        let key =
            ReactionKey::first_at(Duration::from_micros(own.0)).and(codec::encode(&(minion, own)));
        let bytes = codec::encode(&(&run.call, &run.schedule, &run.metadata)).len();
        (bytes <= CALL_BYTES && !run.json.is_empty() && self.known.insert(key)).then_some(key)
    }

    /// As in Salt, the run has an event for its return and none for its start. The key is the same
    /// on every master, so that their reactors answer it once.
    pub(super) fn adopt(
        &mut self,
        (jid, asker, key): (Jid, StoreId, ReactionKey),
        (minion, epoch): (&MinionId, Epoch),
        UnaskedRun { call, schedule, metadata, retcode, json }: UnaskedRun,
        store: &Store,
    ) -> Announcement {
        let value = if json.len() <= EVENT_BYTES { parse_return(&json) } else { TRIMMED.into() };
        let mut body = json!({
            "cmd": "_return", "id": minion, "success": retcode == 0, "return": value, "retcode": retcode,
            "jid": jid.to_string(), "fun": call.function, "fun_args": call.as_list(),
            "arg": call.as_list(), "tgt": minion, "tgt_type": "glob", "reaction_key": key.to_string(),
        });
        schedule.into_iter().for_each(|name| body["schedule"] = name.into());
        metadata.into_iter().for_each(|metadata| body["metadata"] = metadata.into());

        let pace = Pace {
            timeout: Duration::ZERO,
            queue: None,
            batch_wait: Duration::ZERO,
            failhard: false,
        };
        let about = About {
            tgt: minion.to_string(),
            tgt_type: "glob".into(),
            user: "root".into(),
            once: None,
        };
        let header = Header {
            call,
            about,
            targets: 1,
            skipped: Default::default(),
            unknown: Default::default(),
            batch: None,
            share: None,
            has_spares: false,
            pace,
        };
        let part = Part {
            number: 0,
            rtype: ResourceType::minion(),
            chunk: None,
            ids: format!("{minion}\n"),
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
        let mut pieces = Vec::from_iter(json.chunks(PIECE_BYTES).map(<[u8]>::to_vec));
        let json = pieces.pop().unwrap_or_default();
        let answer = Answer { index: 0, retcode, pieces: pieces.len() as u8, json };
        let activity = Activity {
            asker,
            is_open: false,
            is_owed: false,
            is_cancelled: false,
            last: Timestamp::now(),
            adopted: Some(key),
        };

        let (writes, pins) = &mut self.unsaved;
        pins.push(store.0.pin(&group(jid)));
        writes.extend([Write::Header(jid, codec::encode(&header)), Write::Part(jid, planned)]);
        writes.extend(
            (0..).zip(pieces).map(|(number, json)| Write::Piece(PartId(jid, 0), 0, number, json)),
        );
        writes.extend([
            Write::Report(jid, 0, Report::Answers(0, vec![answer])),
            Write::Activity(jid, activity),
        ]);
        Announcement::Adopted(format!("salt/job/{jid}/ret/{minion}"), body)
    }

    /// The pins must be kept until the writes are made.
    pub(super) fn take_unsaved(&mut self) -> (Vec<Write>, Vec<Pin>) {
        std::mem::take(&mut self.unsaved)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_is_admitted_once_even_after_a_restart() {
        let run = UnaskedRun {
            call: Default::default(),
            schedule: None,
            metadata: None,
            retcode: 0,
            json: b"1".into(),
        };
        let admit =
            |to: &mut Adoptions, minion: &str| to.admit(&minion.parse().unwrap(), Jid(7), &run);
        let mut first = Adoptions::default();
        let adopted = admit(&mut first, "web");
        assert!(adopted.is_some() && admit(&mut first, "web").is_none());

        let (asker, last) = (StoreId(brine_wire::random()), Timestamp(0));
        let stored =
            Activity { asker, is_open: false, is_owed: false, is_cancelled: false, last, adopted };
        let mut second = Adoptions::recall(&[(Jid(9), stored)]);
        assert!(admit(&mut second, "web").is_none() && admit(&mut second, "db").is_some());
    }
}
