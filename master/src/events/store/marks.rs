//! How far the log has come in each minion's streams. A mark outlives the events below it.

use anyhow::Result;
use brine_wire::events::{EventBatch, EventReply, Mark, News, StreamId};
use brine_wire::{Epoch, MinionId, codec};
use redb::{ReadableTable, Table, TableDefinition, WriteTransaction};
use serde::{Deserialize, Serialize};

use super::Superseded;

const MARKS: TableDefinition<&str, &[u8]> = TableDefinition::new("marks");

/// Past this, the stream that has been still for longest is forgotten. Should it go on after all,
/// the ids in the log keep its events from being logged twice.
const STREAMS_PER_MINION: usize = 16;

#[derive(Default, Serialize, Deserialize)]
struct Streams {
    epoch: Epoch,
    /// The one that advanced last comes first.
    marks: Vec<(StreamId, Mark)>,
}

pub(super) struct Marks<'t>(Table<'t, &'static str, &'static [u8]>);

impl<'t> Marks<'t> {
    pub(super) fn open(transaction: &'t WriteTransaction) -> Result<Self> {
        Ok(Self(transaction.open_table(MARKS)?))
    }

    /// Gives `log` the part of the batch that is new, and moves the stream's mark past it.
    pub(super) fn advance<'b>(
        &mut self,
        minion: &MinionId,
        epoch: Epoch,
        batch: &'b EventBatch,
        log: impl FnOnce(News<'b>) -> Result<()>,
    ) -> Result<Result<EventReply, Superseded>> {
        let Streams { epoch: latest, mut marks } = self.get(minion)?;
        if epoch < latest {
            return Ok(Err(Superseded));
        }
        let known = marks.iter().position(|(stream, _)| *stream == batch.stream);
        let mark = known.map(|index| marks.remove(index).1);
        let Some(news) = batch.after(mark) else { return Ok(Ok(EventReply { mark })) };
        log(news)?;
        marks.insert(0, (batch.stream, batch.end()));
        marks.truncate(STREAMS_PER_MINION);
        self.0.insert(minion.as_str(), codec::encode(&Streams { epoch, marks }).as_slice())?;
        Ok(Ok(EventReply { mark: Some(batch.end()) }))
    }

    /// Removes the marks, unless a later epoch than this has written since.
    pub(super) fn forget(&mut self, minion: &MinionId, epoch: Epoch) -> Result<()> {
        if self.get(minion)?.epoch <= epoch {
            self.0.remove(minion.as_str())?;
        }
        Ok(())
    }

    fn get(&self, minion: &MinionId) -> Result<Streams> {
        let row = self.0.get(minion.as_str())?;
        Ok(row.map(|row| codec::decode(row.value())).transpose()?.unwrap_or_default())
    }
}
