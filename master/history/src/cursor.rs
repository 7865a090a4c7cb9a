//! A reader's place in the history, and its text form.

use std::fmt::{self, Write};
use std::str::FromStr;

use brine_wire::peer::history::{EntryId, Position, StreamId};

/// Starts the text form. It names the syntax, and keeps YAML from reading a cursor as a number.
const PREFIX: &str = "c1";

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Cursor {
    pub(crate) position: Position,
    /// An entry that the position does not cover, and how many of its changes have been read.
    pub(crate) partial: Option<(EntryId, u64)>,
    pub(crate) oldest: Option<Oldest>,
}

/// Marks a read that began at the oldest change kept. What had been trimmed by then is no gap.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Oldest {
    /// The stream of the member that began the read, since each member trims on its own.
    pub(crate) member: StreamId,
    pub(crate) started: u64,
    /// The tick of the last entry whose earlier changes were unknown then.
    pub(crate) until: u64,
}

#[derive(Debug, thiserror::Error)]
#[error("it is not a whole cursor")]
pub struct MalformedCursor;

impl Cursor {
    pub fn position(&self) -> &Position {
        &self.position
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::from(PREFIX);
        for EntryId { stream, tick } in self.position.ends() {
            write!(text, ".{:x}-{tick:x}", stream.0)?;
        }
        if let Some((EntryId { stream, tick }, read)) = self.partial {
            write!(text, ".p{:x}-{tick:x}-{read:x}", stream.0)?;
        }
        if let Some(Oldest { member, started, until }) = self.oldest {
            write!(text, ".o{:x}-{started:x}-{until:x}", member.0)?;
        }
        write!(f, "{text}.{:04x}", checksum(&text))
    }
}

impl FromStr for Cursor {
    type Err = MalformedCursor;

    fn from_str(text: &str) -> Result<Self, MalformedCursor> {
        parse(text).ok_or(MalformedCursor)
    }
}

fn parse(text: &str) -> Option<Cursor> {
    let (text, sum) = text.rsplit_once('.')?;
    let mut parts = text.split('.');
    if sum != format!("{:04x}", checksum(text)) || parts.next() != Some(PREFIX) {
        return None;
    }
    let mut cursor = Cursor::default();
    for part in parts {
        let (kind, numbers) = part.split_at(usize::from(part.starts_with(['p', 'o'])));
        let numbers = numbers.split('-').map(|number| u64::from_str_radix(number, 16).ok());
        let numbers: Vec<u64> = numbers.collect::<Option<_>>()?;
        let stream = StreamId(u32::try_from(*numbers.first()?).ok()?);
        match (kind, &numbers[1..]) {
            ("", &[tick]) => cursor.position.advance(EntryId { stream, tick }),
            ("p", &[tick, read]) => cursor.partial = Some((EntryId { stream, tick }, read)),
            ("o", &[started, until]) => {
                cursor.oldest = Some(Oldest { member: stream, started, until });
            }
            _ => return None,
        }
    }
    Some(cursor)
}

/// Without it, a cursor that was cut short could be a valid and earlier one.
fn checksum(text: &str) -> u16 {
    crc32fast::hash(text.as_bytes()) as u16
}
