//! Chunks: immutable, compressed runs of one scope's records.
//!
//! A chunk's *body* is a format byte, the unpacked length (u32, little-endian) and one LZ4 block.
//! Unpacked, each record is the id's length (u8), the id, the grains' length (u32) and the
//! [packed](super::packed) grains. The hash covers the unpacked bytes and is keyed by the scope, so
//! no minion can probe for, or adopt, a chunk of another.

use serde::{Deserialize, Serialize};

use super::ids::byte_id;
use super::packed::{self, PackedError, Reader, Token};
use crate::value::{Map, Value};
use crate::{NameError, ResourceType, Scope, check_id, limits};

const FORMAT: u8 = 1;

/// A chunk is cut once it is this large, which leaves room under the limit for one more record.
const FULL_BYTES: usize = 4 << 20;

/// The average chunk is this fraction of a full one. Fewer than one chunk in fifty then reaches the
/// limit, where the cut depends on position and an insertion changes the next chunk too.
const AVERAGE_FRACTION: u64 = 4;

byte_id!(
    /// Identifies a chunk within its scope.
    ChunkHash,
    32
);

/// A manifest's entry for one chunk.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ChunkRef {
    pub hash: ChunkHash,
    pub records: u32,
}

/// Why a record cannot go into a chunk.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum RecordError {
    #[error("the id is not valid: {0}")]
    Id(#[from] NameError),
    #[error("the record has {0} bytes, and the limit is 1 MiB")]
    TooLarge(usize),
    #[error(transparent)]
    Grains(#[from] PackedError),
}

/// Why a chunk body failed validation.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ChunkError {
    #[error("the chunk has format {0}, which is newer than this program")]
    Format(u8),
    #[error("the chunk is not well-formed")]
    Malformed,
    #[error("the chunk unpacks to {0} bytes, and the limit is 8 MiB")]
    TooLarge(usize),
    #[error("the chunk does not have the hash that names it")]
    WrongHash,
    #[error("the chunk has {found} records, not the {claimed} that it claims")]
    WrongCount { claimed: u32, found: u32 },
    #[error("a minion's own grains must carry its own id")]
    ForeignMinion,
    #[error("in record {0:?}, {1}")]
    Record(String, RecordError),
}

/// One resource, or a minion's own grains.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Record<'a> {
    pub id: &'a str,
    /// The grains as the source gave them, without the [id grain](ResourceType::id_grain) forced.
    pub packed: &'a [u8],
}

impl<'a> Record<'a> {
    /// Unpacks the grains, and sets the id grain to the record's id.
    pub fn grains(&self, rtype: &ResourceType) -> Map {
        let mut grains = match Reader::new(self.packed).value() {
            Ok(Value::Object(grains)) => grains,
            _ => Map::new(),
        };
        grains.insert(rtype.id_grain().to_owned(), self.id.into());
        grains
    }

    /// Iterates over the keys and packed values of the top-level grains, as the source gave them.
    pub fn entries(&self) -> impl Iterator<Item = (&'a str, &'a [u8])> + use<'a> {
        let mut reader = Reader::new(self.packed);
        let len = if let Ok(Token::Map(len)) = reader.token() { len } else { 0 };
        (0..len).map_while(move |_| Some((reader.key().ok()?, reader.packed_value().ok()?)))
    }

    pub fn check(&self, scratch: &mut Vec<&'a str>) -> Result<(), RecordError> {
        check_id(self.id)?;
        if self.packed.len() > limits::RECORD_BYTES {
            return Err(RecordError::TooLarge(self.packed.len()));
        }
        Ok(packed::check_with(self.packed, scratch)?)
    }
}

/// A finished chunk, ready to be stored or sent.
#[derive(Debug, Clone)]
pub struct SealedChunk {
    pub name: ChunkRef,
    pub body: Vec<u8>,
}

/// Splits a stream of records into content-defined chunks. A record's id decides whether a chunk
/// ends after it, so an insertion or a removal changes only the chunk that it falls in.
pub struct Chunker {
    key: [u8; 32],
    max_records: u32,
    unpacked: Vec<u8>,
    records: u32,
}

impl Chunker {
    pub fn new(scope: &Scope, max_records: u32) -> Self {
        Self { key: scope_key(scope), max_records, unpacked: Vec::new(), records: 0 }
    }

    /// Validates and adds a record. Returns a chunk if the record completes one.
    pub fn push(&mut self, record: Record<'_>) -> Result<Option<SealedChunk>, RecordError> {
        record.check(&mut Vec::with_capacity(16))?;
        self.unpacked.push(record.id.len() as u8);
        self.unpacked.extend_from_slice(record.id.as_bytes());
        self.unpacked.extend_from_slice(&(record.packed.len() as u32).to_le_bytes());
        self.unpacked.extend_from_slice(record.packed);
        self.records += 1;
        let full = self.records >= self.max_records || self.unpacked.len() >= FULL_BYTES;
        Ok(if full || self.is_boundary_after(record) { self.finish() } else { None })
    }

    /// Seals the buffered records into a chunk, if there are any.
    pub fn finish(&mut self) -> Option<SealedChunk> {
        if self.records == 0 {
            return None;
        }
        let hash = ChunkHash(*blake3::keyed_hash(&self.key, &self.unpacked).as_bytes());
        let body = [&[FORMAT][..], &lz4_flex::compress_prepend_size(&self.unpacked)].concat();
        self.unpacked.clear();
        Some(SealedChunk {
            name: ChunkRef { hash, records: std::mem::take(&mut self.records) },
            body,
        })
    }

    /// The probability of a boundary is proportional to the record's share of a full chunk, by
    /// count or by bytes.
    fn is_boundary_after(&self, record: Record<'_>) -> bool {
        let by_count = (1 << 32) / u64::from(self.max_records.max(1));
        let by_bytes = ((record.packed.len() as u64) << 32) / FULL_BYTES as u64;
        u64::from(hash_id(record.id)) < AVERAGE_FRACTION * by_count.max(by_bytes)
    }
}

/// A decompressed chunk whose hash has been verified.
#[derive(Debug)]
pub struct Chunk {
    name: ChunkRef,
    unpacked: Vec<u8>,
}

impl Chunk {
    /// Opens a body from another machine, and validates every record in it.
    pub fn receive(scope: &Scope, name: ChunkRef, body: &[u8]) -> Result<Self, ChunkError> {
        let chunk = Self::open(scope, name, body)?;
        let (mut records, mut scratch, mut found) = (Records(&chunk.unpacked), Vec::new(), 0);
        for record in &mut records {
            record.check(&mut scratch).map_err(|why| ChunkError::Record(record.id.into(), why))?;
            if scope.rtype.is_minion() && record.id != scope.minion.as_str() {
                return Err(ChunkError::ForeignMinion);
            }
            found += 1;
        }
        if !records.0.is_empty() || found == 0 {
            return Err(ChunkError::Malformed);
        }
        if found != name.records {
            return Err(ChunkError::WrongCount { claimed: name.records, found });
        }
        Ok(chunk)
    }

    /// Opens a body whose records were validated before it was stored. The hash detects corruption.
    pub fn open(scope: &Scope, name: ChunkRef, body: &[u8]) -> Result<Self, ChunkError> {
        let (&format, rest) = body.split_first().ok_or(ChunkError::Malformed)?;
        if format != FORMAT {
            return Err(ChunkError::Format(format));
        }
        let (len, block) = rest.split_first_chunk().ok_or(ChunkError::Malformed)?;
        let len = u32::from_le_bytes(*len) as usize;
        if len > limits::MESSAGE_BYTES {
            return Err(ChunkError::TooLarge(len));
        }
        let unpacked = lz4_flex::decompress(block, len).map_err(|_| ChunkError::Malformed)?;
        if blake3::keyed_hash(&scope_key(scope), &unpacked) != name.hash.0 {
            return Err(ChunkError::WrongHash);
        }
        Ok(Self { name, unpacked })
    }

    pub fn name(&self) -> ChunkRef {
        self.name
    }

    /// Reads a body's [`unpacked_len`](Self::unpacked_len) without decompressing it.
    pub fn unpacked_len_of(body: &[u8]) -> usize {
        let len = body.get(1..).and_then(<[u8]>::first_chunk);
        len.map_or(0, |len| u32::from_le_bytes(*len) as usize)
    }

    /// The chunk's size in memory.
    pub fn unpacked_len(&self) -> usize {
        self.unpacked.len()
    }

    pub fn records(&self) -> impl Iterator<Item = Record<'_>> {
        Records(&self.unpacked)
    }
}

/// Iterates over records. Stops at the end, or before the first malformed record.
struct Records<'a>(&'a [u8]);

impl<'a> Iterator for Records<'a> {
    type Item = Record<'a>;

    #[inline]
    fn next(&mut self) -> Option<Record<'a>> {
        let (&id_len, rest) = self.0.split_first()?;
        let (id, rest) = rest.split_at_checked(id_len.into())?;
        let (packed_len, rest) = rest.split_first_chunk()?;
        let (packed, rest) = rest.split_at_checked(u32::from_le_bytes(*packed_len) as usize)?;
        let id = str::from_utf8(id).ok()?;
        self.0 = rest;
        Some(Record { id, packed })
    }
}

pub(crate) fn scope_key(scope: &Scope) -> [u8; 32] {
    // Names contain no control characters, so NUL is a safe separator.
    let names = [scope.minion.as_str(), scope.rtype.as_str()].join("\0");
    blake3::derive_key("brine chunk 1", names.as_bytes())
}

/// FNV-1a with a final mix. It must never change, or every chunk of every inventory would.
fn hash_id(id: &str) -> u32 {
    let hash = id.bytes().fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
    });
    ((hash ^ (hash >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::value::json;

    fn scope(minion: &str, rtype: &str) -> Scope {
        Scope { minion: minion.parse().unwrap(), rtype: rtype.parse().unwrap() }
    }

    fn chunks(scope: &Scope, ids: impl Iterator<Item = String>) -> Vec<SealedChunk> {
        let packed =
            packed::pack(json!({"resource_id": "forged", "env": "prod"}).as_object().unwrap());
        let mut chunker = Chunker::new(scope, 400);
        let mut chunks: Vec<_> = ids
            .filter_map(|id| chunker.push(Record { id: &id, packed: &packed }).unwrap())
            .collect();
        chunks.extend(chunker.finish());
        chunks
    }

    #[test]
    fn records_come_back_in_order_with_their_id_forced() {
        let scope = scope("a", "vm");
        let mut ids = (0..2000).map(|n| format!("vm-{n}"));
        for sealed in chunks(&scope, ids.clone()) {
            assert!(sealed.name.records <= 400);
            for record in Chunk::receive(&scope, sealed.name, &sealed.body).unwrap().records() {
                let expected = json!({"resource_id": ids.next().unwrap(), "env": "prod"});
                assert_eq!(Value::Object(record.grains(&scope.rtype)), expected);
            }
        }
        assert_eq!(ids.next(), None);
    }

    #[test]
    fn one_insertion_changes_one_chunk() {
        let scope = scope("a", "vm");
        let ids = |skip| (0..10_000).filter(move |&n| n != skip).map(|n| format!("vm-{n:07}"));
        let before: HashSet<_> = chunks(&scope, ids(5000)).iter().map(|c| c.name).collect();
        assert!((70..140).contains(&before.len()), "{} chunks", before.len());
        let after = chunks(&scope, ids(-1));
        assert_eq!(after.iter().filter(|c| !before.contains(&c.name)).count(), 1);
    }

    #[test]
    fn a_chunk_opens_only_in_its_own_scope_and_unaltered() {
        let own = scope("a", "vm");
        let SealedChunk { name, body } = chunks(&own, ["x".to_owned()].into_iter()).remove(0);
        let refusal = |scope, name, body: &[u8]| Chunk::receive(scope, name, body).unwrap_err();
        let other = scope("b", "vm");
        assert_eq!(refusal(&other, name, &body), ChunkError::WrongHash);
        let miscounted = ChunkRef { records: 2, ..name };
        assert_eq!(
            refusal(&own, miscounted, &body),
            ChunkError::WrongCount { claimed: 2, found: 1 }
        );
        assert_eq!(refusal(&own, name, &[FORMAT, 0, 0, 0, 1]), ChunkError::TooLarge(1 << 24));
        let mut altered = body.clone();
        *altered.last_mut().unwrap() ^= 1;
        assert_eq!(refusal(&own, name, &altered), ChunkError::WrongHash);
    }

    #[test]
    fn a_minion_cannot_register_grains_under_another_id() {
        let scope = scope("a", "minion");
        let sealed = chunks(&scope, ["b".to_owned()].into_iter()).remove(0);
        let refusal = Chunk::receive(&scope, sealed.name, &sealed.body).unwrap_err();
        assert_eq!(refusal, ChunkError::ForeignMinion);
    }
}
