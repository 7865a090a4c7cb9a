//! Readers for the two kinds of segment column: numbers and texts.

use std::ops::Range;

use memchr::memmem::Finder;

use super::checked_file::Reader;
use super::error::Result;

/// A scan reads at most this many entries at a time, and fewer if they exceed `SCAN_BYTES`.
const SCAN_ENTRIES: usize = 8 << 10;
const SCAN_BYTES: usize = 128 << 10;

/// A column of little-endian `u32`s.
pub(super) struct Numbers<'a>(pub(super) Reader<'a>);

impl Numbers<'_> {
    #[inline]
    pub(super) fn get(&mut self, index: usize) -> Result<u32> {
        Ok(u32::from_le_bytes(self.slice(index..index + 1)?[0]))
    }

    /// In a column of offsets, returns the range from entry `index` to the next one.
    #[inline]
    pub(super) fn span(&mut self, index: usize) -> Result<Range<usize>> {
        let pair = self.slice(index..index + 2)?;
        Ok(offset(pair[0])..offset(pair[1]))
    }

    #[inline]
    fn slice(&mut self, range: Range<usize>) -> Result<&[[u8; 4]]> {
        Ok(self.0.get(4 * range.start..4 * range.end)?.as_chunks().0)
    }
}

/// A column of concatenated byte strings, so that `memmem` can search many in one pass. Each
/// searched range is sorted.
pub(super) struct Texts<'a> {
    pub(super) starts: Numbers<'a>,
    pub(super) bytes: Reader<'a>,
}

impl Texts<'_> {
    /// See [`Reader::caching`].
    pub(super) fn caching(self) -> Self {
        Self { starts: Numbers(self.starts.0.caching()), bytes: self.bytes.caching() }
    }

    pub(super) fn heap_bytes(&self) -> usize {
        self.starts.0.heap_bytes() + self.bytes.heap_bytes()
    }

    #[inline]
    pub(super) fn get(&mut self, index: usize) -> Result<&[u8]> {
        self.bytes.get(self.starts.span(index)?)
    }

    /// Reads an entry as UTF-8. The entry must not be a marker.
    #[inline]
    pub(super) fn text(&mut self, index: usize) -> Result<&str> {
        Ok(str::from_utf8(self.get(index)?)?)
    }

    pub(super) fn equal_to(&mut self, range: Range<usize>, wanted: &[u8]) -> Result<Range<usize>> {
        let start = partition_point(range.clone(), |index| Ok(self.get(index)? < wanted))?;
        Ok(start..gallop(start..range.end, |index| Ok(self.get(index)? == wanted))?)
    }

    /// Like [`equal_to`](Self::equal_to), but faster if `wanted` is near the start of the range.
    pub(super) fn equal_to_nearby(
        &mut self,
        range: Range<usize>,
        wanted: &[u8],
    ) -> Result<Range<usize>> {
        let start = gallop(range.clone(), |index| Ok(self.get(index)? < wanted))?;
        Ok(start..gallop(start..range.end, |index| Ok(self.get(index)? == wanted))?)
    }

    pub(super) fn starting_with(
        &mut self,
        range: Range<usize>,
        prefix: &[u8],
    ) -> Result<Range<usize>> {
        if prefix.is_empty() {
            return Ok(range);
        }
        let start = partition_point(range.clone(), |index| Ok(self.get(index)? < prefix))?;
        let has_prefix = |index| Ok(self.get(index)?.starts_with(prefix));
        Ok(start..gallop(start..range.end, has_prefix)?)
    }

    /// Visits every entry that contains `needle`, plus false positives where a match spans two
    /// entries. The range must contain no markers.
    pub(super) fn scan(
        &mut self,
        mut range: Range<usize>,
        needle: &str,
        mut visit: impl FnMut(usize, &str) -> Result<()>,
    ) -> Result<()> {
        let finder = Finder::new(needle);
        while !range.is_empty() {
            let max_entries = range.len().min(SCAN_ENTRIES);
            let starts = self.starts.slice(range.start..range.start + max_entries + 1)?;
            let first = offset(starts[0]);
            let count =
                starts[1..].partition_point(|&end| offset(end) - first <= SCAN_BYTES).max(1);
            let start = |entry: usize| offset(starts[entry]) - first;
            let bytes = self.bytes.get(first..first + start(count))?;
            let mut entry = 0;
            while entry < count {
                if !needle.is_empty() {
                    let Some(found) = finder.find(&bytes[start(entry)..]) else { break };
                    let hit = start(entry) + found;
                    entry = gallop(entry..count, |entry| Ok(start(entry + 1) <= hit))?;
                }
                visit(
                    range.start + entry,
                    str::from_utf8(&bytes[start(entry)..start(entry + 1)])?,
                )?;
                entry += 1;
            }
            range.start += count;
        }
        Ok(())
    }
}

#[inline]
fn offset(bytes: [u8; 4]) -> usize {
    u32::from_le_bytes(bytes) as usize
}

/// Binary search for the first index in the range for which `predicate` is false.
pub(super) fn partition_point(
    Range { mut start, mut end }: Range<usize>,
    mut predicate: impl FnMut(usize) -> Result<bool>,
) -> Result<usize> {
    while start < end {
        let middle = start.midpoint(end);
        if predicate(middle)? { start = middle + 1 } else { end = middle }
    }
    Ok(start)
}

/// Like [`partition_point`], but by galloping search, so the time depends only on the distance from
/// the start.
fn gallop(
    mut range: Range<usize>,
    mut predicate: impl FnMut(usize) -> Result<bool>,
) -> Result<usize> {
    let mut stride = 1;
    while stride <= range.len() && predicate(range.start + stride - 1)? {
        range.start += stride;
        stride *= 2;
    }
    partition_point(range.start..range.end.min(range.start + stride - 1), predicate)
}
