//! Reads the log: where a cursor starts, its next step, and the versions at a past time.

use brine_wire::peer::history::{Base, Entry, EntryId, Position};
use brine_wire::{Manifest, ManifestHash, Scope};

use crate::cursor::Oldest;
use crate::log::has_gap;
use crate::{Cursor, Log};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum CursorError {
    #[error("the cursor is too old: changes after it have left the history")]
    TooOld,
    #[error("the cursor names changes that this master does not have")]
    Unknown,
}

/// The history does not reach back to a time.
#[derive(Debug, PartialEq, Eq)]
pub struct TooEarly {
    /// The earliest time that it does reach.
    pub earliest: u64,
}

/// The move of one scope to a higher version.
#[derive(Debug, Clone)]
pub struct Step {
    pub entry: Entry,
    /// The entry that was the reader's state of the scope. With none, the scope was empty.
    pub before: Option<EntryId>,
    pub before_manifest: ManifestHash,
    /// The changes are unknown, so there is nothing to compare.
    pub is_gap: bool,
    /// How many of the changes the reader has already.
    pub read: u64,
    from: Cursor,
    /// The cursor after all of the changes.
    pub to: Cursor,
}

impl Step {
    /// The cursor after the first `read` changes.
    pub fn within(&self, read: u64) -> Cursor {
        Cursor { partial: Some((self.entry.id, read)), ..self.from.clone() }
    }
}

impl Log {
    /// A cursor that reads only what is added from now on.
    pub fn cursor_at_end(&self) -> Cursor {
        Cursor { position: self.extent.end.clone(), ..Cursor::default() }
    }

    /// A cursor that reads every change that is kept.
    pub fn cursor_at_oldest(&self, now: u64) -> Cursor {
        self.cursor_from(self.extent.floor.clone(), now)
    }

    /// A cursor that reads the changes from `time` on. Fails if some of a wanted scope were trimmed.
    pub fn cursor_at(
        &self,
        time: u64,
        now: u64,
        wants: &dyn Fn(&Scope) -> bool,
    ) -> Result<Cursor, TooEarly> {
        self.check_reach(time, 0, &|base| base.base != Some(Base::Initial) && wants(&base.scope))?;
        let mut position = self.extent.floor.clone();
        self.entries().filter(|it| it.time < time).for_each(|it| position.advance(it.id));
        Ok(self.cursor_from(position, now))
    }

    /// The entry that was current at `time` for each wanted scope that had records.
    pub fn at(&self, time: u64, wants: &dyn Fn(&Scope) -> bool) -> Result<Vec<&Entry>, TooEarly> {
        self.check_reach(time, self.extent.began, &|base| wants(&base.scope))?;
        let scopes = self.scopes().filter(|scope| wants(scope));
        let current = scopes.filter_map(|scope| self.versions(scope).rfind(|it| it.time <= time));
        Ok(current.filter(|entry| entry.chunks > 0).collect())
    }

    /// Must pass before each use of [`next_step`](Self::next_step) on a log that has changed.
    pub fn check(&self, cursor: &Cursor) -> Result<(), CursorError> {
        let is_known = |id| {
            self.entries.contains_key(&id)
                || (self.extent.trimmed.covers(id) && self.extent.end.covers(id))
        };
        if !cursor.position.ends().chain(cursor.partial.map(|(id, _)| id)).all(is_known) {
            return Err(CursorError::Unknown);
        }
        let has_partial = cursor.partial.is_none_or(|(id, _)| self.entries.contains_key(&id));
        let is_kept = has_partial && cursor.position.covers_all(&self.extent.floor);
        is_kept.then_some(()).ok_or(CursorError::TooOld)
    }

    /// Finds a wanted scope that has lost changes after the cursor. A reader whose cursors may go to
    /// other members must stop at once: those would cover trimmed entries that it never read, and
    /// a member that still has them would see no gap.
    pub fn gap_ahead(&self, cursor: &Cursor, wants: &dyn Fn(&Entry) -> bool) -> Option<Step> {
        if cursor.position.covers_all(&self.extent.trimmed) {
            return None;
        }
        let lowest = self.scopes().filter_map(|scope| self.versions(scope).next());
        let mut trimmed = lowest.filter(|entry| entry.previous.is_some() && wants(entry));
        trimmed.find_map(|entry| self.step(entry, cursor).filter(|step| step.is_gap))
    }

    /// Moves a cursor that is [too old](CursorError::TooOld) to where it can go on.
    pub fn skip_to_floor(&self, cursor: &mut Cursor) {
        cursor.position.merge(&self.extent.floor);
        cursor.partial.take_if(|(id, _)| cursor.position.covers(*id) || self.get(*id).is_none());
    }

    /// Moves the cursor past the next wanted entry that changes its scope, and returns that step.
    /// Without one, the cursor moves to the last entry.
    pub fn next_step(&self, cursor: &mut Cursor, wants: &dyn Fn(&Entry) -> bool) -> Option<Step> {
        loop {
            let partial = cursor.partial.take().and_then(|(id, read)| Some((self.get(id)?, read)));
            let (entry, read) =
                partial.or_else(|| Some((self.first_after(&cursor.position)?, 0)))?;
            let step = wants(entry).then(|| self.step(entry, cursor)).flatten();
            cursor.position.advance(entry.id);
            cursor.oldest.take_if(|oldest| entry.id.tick > oldest.until);
            if let Some(step) = step {
                return Some(Step { read, to: cursor.clone(), ..step });
            }
        }
    }

    fn step(&self, entry: &Entry, cursor: &Cursor) -> Option<Step> {
        let state = self.state(&entry.scope, &cursor.position);
        if state.is_some_and(|state| state.version >= entry.version) {
            return None;
        }
        let is_start = |entry: &Entry| {
            cursor.oldest.is_some_and(|oldest| match entry.base {
                Some(Base::Trimmed(time)) => oldest.member == self.stream && time <= oldest.started,
                base => base.is_some(),
            })
        };
        if state.is_none() && is_start(entry) {
            return None;
        }
        // The reader's state may be a trimmed version that the writer of this entry did not know.
        let lowest = self.versions(&entry.scope).next()?;
        let is_state_unknown = state.is_none() && lowest.previous.is_some() && !is_start(lowest);
        let mut from = cursor.clone();
        from.oldest.take_if(|oldest| entry.id.tick > oldest.until);
        Some(Step {
            entry: entry.clone(),
            before: state.map(|state| state.id),
            before_manifest: state
                .map_or_else(|| Manifest::default().hash(), |it| it.version.manifest),
            is_gap: is_state_unknown || has_gap(state.map(|state| state.version), entry),
            read: 0,
            from,
            to: Cursor::default(),
        })
    }

    fn cursor_from(&self, position: Position, now: u64) -> Cursor {
        let bases = self.entries().filter(|it| it.base.is_some() && !position.covers(it.id));
        let until = bases.map(|entry| entry.id.tick).max();
        let oldest = until.map(|until| Oldest { member: self.stream, started: now, until });
        Cursor { position, partial: None, oldest }
    }

    /// Fails if `time` is before `start`, the floor, or the first entry of a scope that counts and
    /// whose earlier changes are unknown.
    fn check_reach(
        &self,
        time: u64,
        start: u64,
        counts: &dyn Fn(&Entry) -> bool,
    ) -> Result<(), TooEarly> {
        let firsts = self.scopes().filter_map(|scope| self.versions(scope).next());
        let bases = firsts.filter(|first| has_gap(None, first) && counts(first));
        let earliest = bases.map(|it| it.time).fold(start.max(self.extent.floor_time), u64::max);
        if time < earliest { Err(TooEarly { earliest }) } else { Ok(()) }
    }
}
