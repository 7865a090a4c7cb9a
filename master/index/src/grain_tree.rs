//! Reads the grains of a segment.
//!
//! The grains of all docs are merged into one tree of *paths*, in which all members of a list share
//! a path. A path has *terms*: the lower-cased scalars found there, and [markers](Marker) for other
//! values. Each term has [postings](super::postings).

use std::ops::Range;

use super::columns::{Numbers, Texts};
use super::error::Result;
use super::segment::{Column, Marker, ROOT, Segment};

/// Reads the tree's edges: the keys that lead from a path to its children.
pub(super) struct Paths<'a> {
    keys_of_path: Numbers<'a>,
    keys: Texts<'a>,
    path_of_key: Numbers<'a>,
}

impl<'a> Paths<'a> {
    pub(super) fn of(segment: &'a Segment) -> Self {
        Self {
            keys_of_path: segment.numbers(Column::KeysOfPath),
            keys: segment.texts(Column::KeyStarts, Column::KeyBytes),
            path_of_key: segment.numbers(Column::PathOfKey),
        }
    }

    pub(super) fn child(&mut self, path: u32, key: &[u8]) -> Result<Option<u32>> {
        let found = self.keys.equal_to(self.keys_of_path.span(path as usize)?, key)?.next();
        found.map(|key| self.path_of_key.get(key)).transpose()
    }

    /// The index of a key among the root's keys.
    pub(super) fn root_key(&mut self, key: &str) -> Result<Option<usize>> {
        Ok(self.keys.equal_to(self.keys_of_path.span(ROOT as usize)?, key.as_bytes())?.next())
    }

    /// The path whose children are the keys of the [pairs](brine_matchers::pair) in the lists at
    /// `path`.
    pub(super) fn pairs(&mut self, path: u32) -> Result<Option<u32>> {
        self.child(path, &[Marker::Pair as u8])
    }

    /// The path of the members of the lists at `path`.
    pub(super) fn members(&mut self, path: u32) -> Result<Option<u32>> {
        self.child(path, &[Marker::Member as u8])
    }

    /// The keys of the maps at `path`, each with the path that it leads to.
    pub(super) fn children(&mut self, path: u32) -> Result<Vec<(String, u32)>> {
        let keys = without_markers(&mut self.keys, self.keys_of_path.span(path as usize)?)?;
        keys.map(|key| Ok((self.keys.text(key)?.to_owned(), self.path_of_key.get(key)?))).collect()
    }
}

/// Reads the terms of each path.
pub(super) struct Terms<'a> {
    terms_of_path: Numbers<'a>,
    pub(super) texts: Texts<'a>,
}

impl<'a> Terms<'a> {
    pub(super) fn of(segment: &'a Segment) -> Self {
        Self {
            terms_of_path: segment.numbers(Column::TermsOfPath),
            texts: segment.texts(Column::TermStarts, Column::TermBytes),
        }
    }

    /// All terms of a path.
    pub(super) fn at(&mut self, path: u32) -> Result<Range<usize>> {
        self.terms_of_path.span(path as usize)
    }

    pub(super) fn scalars_at(&mut self, path: u32) -> Result<Range<usize>> {
        let all = self.at(path)?;
        without_markers(&mut self.texts, all)
    }

    /// Returns the range of the marker's term, which is empty if the path does not have it.
    pub(super) fn marker_at(&mut self, path: u32, marker: Marker) -> Result<Range<usize>> {
        let markers = self.scalars_at(path)?.end..self.at(path)?.end;
        self.texts.equal_to(markers, &[marker as u8])
    }
}

fn without_markers(texts: &mut Texts<'_>, mut range: Range<usize>) -> Result<Range<usize>> {
    while !range.is_empty() && matches!(texts.get(range.end - 1)?, [0xf8..=0xff]) {
        range.end -= 1;
    }
    Ok(range)
}
