//! A segment's file: how it is laid out, written, verified and read.
//!
//! After the format's header come the [columns](Column) in order, the [`Contents`], their length,
//! and a CRC-32 of all before it. A file is never synced, since one that fails its check is built
//! again from the chunks.
//!
//! The grains of all docs are laid over each other as one tree of *paths*, in which the members of
//! a list share one path. A path has *terms*: the lower-cased scalars that were found there, and
//! [marks](Mark) for what else was. Each term has [postings](super::postings).

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use brine_common::stored::{self, Format};
use brine_wire::{ChunkRef, ResourceType, Scope, codec};
use memmap2::Mmap;
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::columns::{Numbers, Texts};
use super::postings::{self, Gather};

const FORMAT: Format = Format::SEGMENT;
const BUFFER_BYTES: usize = 128 << 10;

pub(super) const EXTENSION: &str = "segment";

/// The path of a record's grains themselves.
pub(super) const ROOT: u32 = 0;

/// The columns, in the order of the file. A *rank* is a doc's place in the order of ids.
#[derive(Clone, Copy)]
enum Column {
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
}

/// A term or a key that is one byte which no text has, and so sorts after all texts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Mark {
    /// The key that leads from a list to its members.
    Member = 0xf8,
    List,
    FilledMap,
    EmptyMap,
    /// The value is the doc's id, so the column of ids stands in for it.
    SameAsId,
    /// At the root: the builder had no room for all of this doc's grains.
    Unfinished,
}

/// One chunk's run of docs.
#[derive(Serialize, Deserialize)]
pub(super) struct Slot {
    pub(super) scope: Scope,
    pub(super) chunk: ChunkRef,
    pub(super) first_doc: u32,
    /// How much of a [full](super::builder::FULL) segment the chunk takes.
    pub(super) share: u64,
}

impl Slot {
    pub(super) fn docs(&self) -> Range<u32> {
        self.first_doc..self.first_doc + self.chunk.records
    }
}

#[derive(Serialize, Deserialize)]
struct Contents {
    slots: Vec<Slot>,
    fill: u64,
    /// Where each column starts in the file, and then where the last one ends.
    bounds: Vec<usize>,
}

pub(super) struct Segment {
    path: PathBuf,
    map: Mmap,
    contents: Contents,
    by_type: HashMap<ResourceType, RoaringBitmap>,
}

impl Segment {
    /// Opens a file of an earlier run, and checks all of it.
    pub(super) fn open(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        // Read, and not mapped: a bad disk block is then an error instead of a signal.
        let mut body = (&file).take(file.metadata()?.len().saturating_sub(4));
        let (mut buffer, mut hasher) = (vec![0; BUFFER_BYTES], crc32fast::Hasher::new());
        let mut len = body.read(&mut buffer)?;
        FORMAT.strip(&buffer[..len])?;
        while len > 0 {
            hasher.update(&buffer[..len]);
            len = body.read(&mut buffer)?;
        }
        let mut checksum = [0; 4];
        (&file).read_exact(&mut checksum)?;
        ensure!(hasher.finalize().to_le_bytes() == checksum, "it is damaged");
        let map = map(&file)?;
        let contents = map[..map.len() - 4].split_last_chunk().and_then(|(rest, len)| {
            rest.get(rest.len().checked_sub(u32::from_le_bytes(*len) as usize)?..)
        });
        let contents = codec::decode(contents.context("it is damaged")?)?;
        Ok(Self::new(path.to_owned(), map, contents))
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn slots(&self) -> &[Slot] {
        &self.contents.slots
    }

    /// How much of a [full](super::builder::FULL) segment this one is.
    pub(super) fn fill(&self) -> u64 {
        self.contents.fill
    }

    pub(super) fn docs(&self) -> u32 {
        self.slots().last().map_or(0, |slot| slot.docs().end)
    }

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

    pub(super) fn doc_of_rank(&self) -> Numbers<'_> {
        self.numbers(Column::DocOfRank)
    }

    pub(super) fn id_of(&self, doc: u32) -> &str {
        self.ids().text(self.numbers(Column::RankOfDoc).get(doc as usize) as usize)
    }

    pub(super) fn ranks(&self, docs: &RoaringBitmap) -> RoaringBitmap {
        let (mut ranks, rank_of_doc) = (Gather::new(self.docs()), self.numbers(Column::RankOfDoc));
        docs.iter().for_each(|doc| ranks.add(rank_of_doc.get(doc as usize)));
        ranks.finish()
    }

    pub(super) fn docs_with_id(&self, id: &str) -> impl Iterator<Item = u32> {
        let ranks = self.ids().equal_to(0..self.docs() as usize, id.as_bytes());
        ranks.map(|rank| self.doc_of_rank().get(rank))
    }

    pub(super) fn child(&self, path: u32, key: &[u8]) -> Option<u32> {
        let keys = self.numbers(Column::KeysOfPath).span(path as usize);
        let found = self.texts(Column::KeyStarts, Column::KeyBytes).equal_to(keys, key).next()?;
        Some(self.numbers(Column::PathOfKey).get(found))
    }

    /// The path of the members of the lists at `path`.
    pub(super) fn members(&self, path: u32) -> Option<u32> {
        self.child(path, &[Mark::Member as u8])
    }

    /// The keys of the maps at `path`, each with the path that it leads to.
    pub(super) fn children(&self, path: u32) -> impl Iterator<Item = (&str, u32)> {
        let keys = self.texts(Column::KeyStarts, Column::KeyBytes);
        let range = without_marks(keys, self.numbers(Column::KeysOfPath).span(path as usize));
        range.map(move |key| (keys.text(key), self.numbers(Column::PathOfKey).get(key)))
    }

    pub(super) fn terms(&self) -> Texts<'_> {
        self.texts(Column::TermStarts, Column::TermBytes)
    }

    /// All terms of a path.
    pub(super) fn terms_at(&self, path: u32) -> Range<usize> {
        self.numbers(Column::TermsOfPath).span(path as usize)
    }

    pub(super) fn scalars_at(&self, path: u32) -> Range<usize> {
        without_marks(self.terms(), self.terms_at(path))
    }

    /// The mark's term, or no term.
    pub(super) fn mark_at(&self, path: u32, mark: Mark) -> Range<usize> {
        self.terms().equal_to(self.scalars_at(path).end..self.terms_at(path).end, &[mark as u8])
    }

    pub(super) fn only_doc(&self, term: usize) -> Option<u32> {
        postings::only_doc(self.numbers(Column::PostingsOfTerm).get(term))
    }

    pub(super) fn gather(&self, terms: Range<usize>, docs: &mut Gather) {
        let (postings, lists) = (self.numbers(Column::PostingsOfTerm), self.bytes(Column::Lists));
        terms.for_each(|term| docs.add_postings(postings.get(term), lists));
    }

    fn new(path: PathBuf, map: Mmap, contents: Contents) -> Self {
        let mut by_type = HashMap::<_, RoaringBitmap>::new();
        for slot in &contents.slots {
            by_type.entry(slot.scope.rtype.clone()).or_default().insert_range(slot.docs());
        }
        Self { path, map, contents, by_type }
    }

    #[inline]
    fn bytes(&self, column: Column) -> &[u8] {
        let bounds = &self.contents.bounds;
        &self.map[bounds[column as usize]..bounds[column as usize + 1]]
    }

    #[inline]
    fn numbers(&self, column: Column) -> Numbers<'_> {
        Numbers::new(self.bytes(column))
    }

    #[inline]
    fn texts(&self, starts: Column, bytes: Column) -> Texts<'_> {
        Texts { starts: self.numbers(starts), bytes: self.bytes(bytes) }
    }
}

/// Takes the columns of a new file, in the order of [`Column`].
pub(super) struct Draft {
    file: BufWriter<Summed>,
    bounds: Vec<usize>,
    len: usize,
}

impl Draft {
    /// Makes a segment in `dir` of what `columns` writes. A failure leaves no file.
    pub(super) fn write(
        dir: &Path,
        slots: Vec<Slot>,
        fill: u64,
        columns: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> Result<Segment> {
        let name = u128::from_le_bytes(brine_wire::random());
        let path = dir.join(format!("{name:032x}.{EXTENSION}"));
        let written = stored::private_file().create_new(true).open(&path).and_then(|file| {
            let file = BufWriter::with_capacity(BUFFER_BYTES, Summed(file, Default::default()));
            let mut draft = Self { file, bounds: Vec::new(), len: 0 };
            draft.column([FORMAT.header()])?;
            columns(&mut draft)?;
            let Self { mut file, bounds, .. } = draft;
            let contents = Contents { slots, fill, bounds };
            let encoded = codec::encode(&contents);
            file.write_all(&encoded)?;
            file.write_all(&(encoded.len() as u32).to_le_bytes())?;
            let Summed(mut file, hasher) = file.into_inner()?;
            file.write_all(&hasher.finalize().to_le_bytes())?;
            Ok(Segment::new(path.clone(), map(&file)?, contents))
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

/// A file, and the checksum of what has been written to it.
struct Summed(File, crc32fast::Hasher);

impl Write for Summed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|&len| self.1.update(&bytes[..len]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

fn without_marks(texts: Texts<'_>, mut range: Range<usize>) -> Range<usize> {
    while !range.is_empty() && matches!(texts.get(range.end - 1), [0xf8..=0xff]) {
        range.end -= 1;
    }
    range
}

#[expect(unsafe_code)]
fn map(file: &File) -> io::Result<Mmap> {
    // SAFETY: the file lies in a private folder that one master has locked, and is never written
    // again. Unlinking it leaves the mapping whole.
    unsafe { Mmap::map(file) }
}
