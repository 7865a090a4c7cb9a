//! The two kinds of column that a segment is made of, read in place.

use std::ops::Range;

use memchr::memmem::Finder;

/// Little-endian `u32`s.
#[derive(Clone, Copy)]
pub(super) struct Numbers<'a>(&'a [[u8; 4]]);

impl<'a> Numbers<'a> {
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        Self(bytes.as_chunks().0)
    }

    #[inline]
    pub(super) fn get(self, index: usize) -> u32 {
        u32::from_le_bytes(self.0[index])
    }

    /// From one number to the next, in a column of starts that closes with the last end.
    #[inline]
    pub(super) fn span(self, index: usize) -> Range<usize> {
        self.get(index) as usize..self.get(index + 1) as usize
    }
}

/// Byte strings end to end, so that one pass of `memmem` searches them all. They are sorted within
/// each range that is searched.
#[derive(Clone, Copy)]
pub(super) struct Texts<'a> {
    pub(super) starts: Numbers<'a>,
    pub(super) bytes: &'a [u8],
}

impl<'a> Texts<'a> {
    #[inline]
    pub(super) fn get(self, index: usize) -> &'a [u8] {
        &self.bytes[self.starts.span(index)]
    }

    /// For an entry that is no mark. All others were text when they were written.
    #[inline]
    pub(super) fn text(self, index: usize) -> &'a str {
        str::from_utf8(self.get(index)).unwrap_or_default()
    }

    pub(super) fn equal_to(self, range: Range<usize>, wanted: &[u8]) -> Range<usize> {
        let start = first_not(range.clone(), |index| self.get(index) < wanted);
        start..first_not_nearby(start..range.end, |index| self.get(index) == wanted)
    }

    pub(super) fn starting_with(self, range: Range<usize>, prefix: &[u8]) -> Range<usize> {
        let start = first_not(range.clone(), |index| self.get(index) < prefix);
        start..first_not_nearby(start..range.end, |index| self.get(index).starts_with(prefix))
    }

    /// Every entry that holds `needle`, and some where it only runs on into the next.
    pub(super) fn holding(
        self,
        mut range: Range<usize>,
        needle: &'a str,
    ) -> impl Iterator<Item = usize> {
        let (finder, start) = (Finder::new(needle), move |index| self.starts.get(index) as usize);
        std::iter::from_fn(move || {
            if !needle.is_empty() {
                let from = start(range.start);
                let hit = from + finder.find(&self.bytes[from..start(range.end)])?;
                range.start = first_not_nearby(range.clone(), |index| start(index + 1) <= hit);
            }
            range.next()
        })
    }
}

/// The end of the run at the start of `range` for which `holds` is true.
fn first_not(Range { mut start, mut end }: Range<usize>, holds: impl Fn(usize) -> bool) -> usize {
    while start < end {
        let middle = start.midpoint(end);
        if holds(middle) { start = middle + 1 } else { end = middle }
    }
    start
}

/// As [`first_not`], in a time that depends on the length of the run alone.
fn first_not_nearby(mut range: Range<usize>, holds: impl Fn(usize) -> bool) -> usize {
    let mut stride = 1;
    while stride <= range.len() && holds(range.start + stride - 1) {
        range.start += stride;
        stride *= 2;
    }
    first_not(range.start..range.end.min(range.start + stride - 1), holds)
}
