//! The segment file format, with its reader and writer.
//!
//! The format header is followed by the [columns](Column) in order, the [`Footer`], the footer's
//! length, and the checksum of a [`CheckedFile`]. Segments are never fsynced, because one that
//! fails verification is rebuilt from the chunks.

use std::collections::HashMap;
use std::fs;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use brine_runtime::storage::Format;
use brine_wire::{ChunkRef, ResourceType, Scope, codec};
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::checked_file::{BUFFER_BYTES, CheckedFile, Reader, Writer};
use super::columns::{Numbers, Texts};
use crate::chunks::recreate_dir;

const FORMAT: Format = Format::SEGMENT;

/// Upper bound on the header length of any format version.
const HEADER_BYTES: usize = 80;

pub(super) const EXTENSION: &str = "segment";

/// The root path of a record's grains.
pub(super) const ROOT: u32 = 0;

/// The columns, in file order. A *rank* is a doc's position when sorted by id.
#[derive(Clone, Copy)]
pub(super) enum Column {
    IdStarts,
    IdBytes,
    DocOfRank,
    RankOfDoc,
    KeysOfPath,
    KeyStarts,
    KeyBytes,
    PathOfKey,
    TermsOfPath,
    TermStarts,
    TermBytes,
    PostingsOfTerm,
    Lists,
    /// The [value columns](super::value_column), one for each key of the root.
    Values,
    ValueHeaders,
    /// The packed grains of the docs that are not [indexed](Segment::indexed_docs).
    RecordStarts,
    RecordBytes,
}

/// A one-byte term or key that is not valid UTF-8, and so sorts after all text.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Marker {
    /// The key that leads from a list to its members.
    Member = 0xf8,
    List,
    NonEmptyMap,
    EmptyMap,
    /// The value equals the doc's id, so it is looked up in the id column instead.
    SameAsId,
    /// Set at the root: the builder hit its memory limit before it had indexed all of this doc's
    /// grains.
    Unfinished,
    /// The key that leads from a list to the keys of its [pairs](brine_matchers::pair). Below each
    /// of those are its scalars, and [`List`](Self::List) for any other value.
    Pair,
}

/// The range of docs that one chunk occupies.
#[derive(Serialize, Deserialize)]
pub(super) struct Slot {
    pub(super) scope: Scope,
    pub(super) chunk: ChunkRef,
    pub(super) first_doc: u32,
    /// The chunk's size, as a fraction of a [full](super::builder::FULL) segment.
    pub(super) share: u64,
}

impl Slot {
    pub(super) fn docs(&self) -> Range<u32> {
        self.first_doc..self.first_doc + self.chunk.records
    }
}

#[derive(Serialize, Deserialize)]
struct Footer {
    slots: Vec<Slot>,
    fill: u64,
    /// Where each column starts in the file, and then where the last one ends.
    bounds: Vec<usize>,
}

pub(super) struct Segment {
    file: CheckedFile,
    footer: Footer,
    by_type: HashMap<ResourceType, RoaringBitmap>,
}

impl Segment {
    /// Opens an existing segment and verifies all of it.
    pub(super) fn open(path: &Path) -> Result<Self> {
        let file = CheckedFile::open(path)?;
        let mut reader = file.reader(0..file.len());
        let header = reader.get(0..file.len().min(HEADER_BYTES))?;
        let without_columns = Format { version: 1, ..FORMAT }.header();
        ensure!(!header.starts_with(without_columns.as_bytes()), "an earlier release wrote it");
        FORMAT.strip(header)?;
        let end = file.len().checked_sub(4).context("it is damaged")?;
        let len = u32::from_le_bytes(reader.get(end..end + 4)?.try_into()?);
        let start = end.checked_sub(len as usize).context("it is damaged")?;
        let footer = codec::decode(reader.get(start..end)?)?;
        Ok(Self::new(file, footer))
    }

    pub(super) fn file(&self) -> &CheckedFile {
        &self.file
    }

    pub(super) fn slots(&self) -> &[Slot] {
        &self.footer.slots
    }

    /// The segment's size, as a fraction of a [full](super::builder::FULL) one.
    pub(super) fn fill(&self) -> u64 {
        self.footer.fill
    }

    pub(super) fn docs(&self) -> u32 {
        self.slots().last().map_or(0, |slot| slot.docs().end)
    }

    /// False for a segment of remote ids.
    pub(super) fn has_grains(&self) -> bool {
        self.footer.bounds.len() > Column::RecordBytes as usize + 1
    }

    /// The docs from this one on are [unfinished](Marker::Unfinished), and are stored whole.
    pub(super) fn indexed_docs(&self) -> u32 {
        match self.has_grains() {
            true => self.docs() + 1 - (self.bytes(Column::RecordStarts).len() / 4) as u32,
            false => 0,
        }
    }

    #[inline]
    pub(super) fn slot_of(&self, doc: u32) -> usize {
        self.slots().partition_point(|slot| slot.first_doc <= doc) - 1
    }

    pub(super) fn by_type(&self) -> &HashMap<ResourceType, RoaringBitmap> {
        &self.by_type
    }

    /// The ids, by rank.
    pub(super) fn ids(&self) -> Texts<'_> {
        self.texts(Column::IdStarts, Column::IdBytes)
    }

    pub(super) fn bytes(&self, column: Column) -> Reader<'_> {
        let bounds = &self.footer.bounds;
        self.file.reader(bounds[column as usize]..bounds[column as usize + 1])
    }

    pub(super) fn numbers(&self, column: Column) -> Numbers<'_> {
        Numbers(self.bytes(column))
    }

    pub(super) fn texts(&self, starts: Column, bytes: Column) -> Texts<'_> {
        Texts { starts: self.numbers(starts), bytes: self.bytes(bytes) }
    }

    fn new(file: CheckedFile, footer: Footer) -> Self {
        let mut by_type = HashMap::<_, RoaringBitmap>::new();
        for slot in &footer.slots {
            by_type.entry(slot.scope.rtype.clone()).or_default().insert_range(slot.docs());
        }
        Self { file, footer, by_type }
    }
}

/// Writes the columns of a new segment file, in [`Column`] order.
pub(super) struct SegmentWriter {
    file: BufWriter<Writer>,
    bounds: Vec<usize>,
    len: usize,
}

impl SegmentWriter {
    /// Creates a segment in `dir` from the columns that `columns` writes. Leaves no file on
    /// failure.
    pub(super) fn write(
        dir: &Path,
        slots: Vec<Slot>,
        fill: u64,
        columns: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> Result<Segment> {
        let name = u128::from_le_bytes(brine_wire::random());
        let path = dir.join(format!("{name:032x}.{EXTENSION}"));
        recreate_dir(dir);
        let written = Writer::create(&path).and_then(|file| {
            let file = BufWriter::with_capacity(BUFFER_BYTES, file);
            let mut writer = Self { file, bounds: Vec::new(), len: 0 };
            writer.column([FORMAT.header()])?;
            columns(&mut writer)?;
            let Self { mut file, bounds, .. } = writer;
            let footer = Footer { slots, fill, bounds };
            let encoded = codec::encode(&footer);
            file.write_all(&encoded)?;
            file.write_all(&(encoded.len() as u32).to_le_bytes())?;
            Ok(Segment::new(file.into_inner()?.finish()?, footer))
        });
        written
            .inspect_err(|_| drop(fs::remove_file(&path)))
            .with_context(|| format!("cannot write {}", path.display()))
    }

    pub(super) fn column(
        &mut self,
        pieces: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> io::Result<()> {
        for piece in pieces {
            self.file.write_all(piece.as_ref())?;
            self.len += piece.as_ref().len();
        }
        self.bounds.push(self.len);
        Ok(())
    }

    pub(super) fn numbers(&mut self, numbers: impl IntoIterator<Item = u32>) -> io::Result<()> {
        self.column(numbers.into_iter().map(u32::to_le_bytes))
    }

    /// Writes two columns: the starts, and the bytes.
    pub(super) fn texts<'a>(
        &mut self,
        texts: impl Iterator<Item = &'a [u8]> + Clone,
    ) -> io::Result<()> {
        let ends = texts.clone().scan(0, |end, text| {
            *end += text.len() as u32;
            Some(*end)
        });
        self.numbers([0].into_iter().chain(ends))?;
        self.column(texts)
    }
}
