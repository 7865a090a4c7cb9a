//! Sorts the records of chunks by id, in bounded memory.

use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result};
use brine_wire::{Chunk, ChunkRef, Record};

/// Where, and from what size, a sort uses the disk.
#[derive(Debug, Clone, Copy)]
pub struct Spill<'a> {
    pub dir: &'a Path,
    /// The most memory that chunks take before they are written as one sorted run.
    pub run_bytes: usize,
}

impl<'a> Spill<'a> {
    pub fn to(dir: &'a Path) -> Self {
        Self { dir, run_bytes: 8 << 20 }
    }
}

/// Records in order of id, merged from sorted runs.
pub(crate) struct Sorted(BinaryHeap<Run>);

impl Sorted {
    pub(crate) fn new(
        names: &[ChunkRef],
        read: &dyn Fn(ChunkRef) -> Result<Chunk>,
        spill: Spill<'_>,
    ) -> Result<Self> {
        let (mut runs, mut chunks, mut bytes) = (Vec::<Box<dyn BufRead>>::new(), Vec::new(), 0);
        for &name in names {
            if bytes >= spill.run_bytes {
                let run = spill_run(&std::mem::take(&mut chunks), spill.dir);
                runs.push(run.with_context(|| format!("cannot write in {}", spill.dir.display()))?);
                bytes = 0;
            }
            let chunk = read(name)?;
            bytes += chunk.unpacked_len() + name.records as usize * size_of::<Record<'_>>();
            chunks.push(chunk);
        }
        let mut last = Vec::new();
        write_run(&chunks, &mut last)?;
        runs.push(Box::new(io::Cursor::new(last)));

        let mut heap = BinaryHeap::new();
        for rest in runs {
            let mut run = Run { id: String::new(), packed: Vec::new(), rest };
            if run.advance()? {
                heap.push(run);
            }
        }
        Ok(Self(heap))
    }

    pub(crate) fn peek(&self) -> Option<Record<'_>> {
        self.0.peek().map(|run| Record { id: &run.id, packed: &run.packed })
    }

    pub(crate) fn advance(&mut self) -> Result<()> {
        if let Some(mut run) = self.0.peek_mut()
            && !run.advance()?
        {
            PeekMut::pop(run);
        }
        Ok(())
    }
}

fn spill_run(chunks: &[Chunk], dir: &Path) -> io::Result<Box<dyn BufRead>> {
    let mut writer = BufWriter::with_capacity(64 << 10, tempfile::tempfile_in(dir)?);
    write_run(chunks, &mut writer)?;
    let mut file = writer.into_inner()?;
    file.rewind()?;
    Ok(Box::new(BufReader::new(file)))
}

fn write_run(chunks: &[Chunk], to: &mut impl Write) -> io::Result<()> {
    let mut records = Vec::from_iter(chunks.iter().flat_map(Chunk::records));
    records.sort_unstable_by_key(|record| record.id);
    for field in records.iter().flat_map(|record| [record.id.as_bytes(), record.packed]) {
        to.write_all(&(field.len() as u32).to_le_bytes())?;
        to.write_all(field)?;
    }
    Ok(())
}

/// A run's current record, and the others. A lower id is greater, since the heap is a max-heap.
struct Run {
    id: String,
    packed: Vec<u8>,
    rest: Box<dyn BufRead>,
}

impl Run {
    /// Returns false at the end.
    fn advance(&mut self) -> Result<bool> {
        if self.rest.fill_buf()?.is_empty() {
            return Ok(false);
        }
        let mut id = std::mem::take(&mut self.id).into_bytes();
        for field in [&mut id, &mut self.packed] {
            let mut len = [0; 4];
            self.rest.read_exact(&mut len)?;
            field.resize(u32::from_le_bytes(len) as usize, 0);
            self.rest.read_exact(field)?;
        }
        self.id = String::from_utf8(id)?;
        Ok(true)
    }
}

impl Ord for Run {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        other.id.cmp(&self.id)
    }
}

impl PartialOrd for Run {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Run {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for Run {}
