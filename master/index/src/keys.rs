//! Checks whether any record has a grain key and, if none does, finds the most similar key.

use brine_matchers::list_index;
use brine_runtime::spelling::nearest;
use brine_wire::ResourceType;
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::error::Result;
use super::grain_tree::{Paths, Terms};
use super::postings::{BitmapBuilder, Postings};
use super::segment::{ROOT, Segment};
use super::snapshot::Snapshot;

/// Number of terms read at a time when searching for a doc that uses a path.
const TERM_BATCH: usize = 1024;

/// How much of a key path, such as `owner`, `team`, exists in a set of records.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct KeySearch {
    /// The number of leading keys that some record has.
    pub depth: usize,
    /// Whether some record has other keys at the level of the first missing key.
    pub has_others: bool,
    pub nearest: Option<String>,
}

impl KeySearch {
    /// Merges in the result of the same search over other records.
    pub fn merge(&mut self, other: Self, keys: &[String]) {
        if other.depth > self.depth {
            *self = other;
        } else if other.depth == self.depth && self.depth < keys.len() {
            self.has_others |= other.has_others;
            let both = self.nearest.iter().chain(&other.nearest).map(String::as_str);
            self.nearest = nearest(&keys[self.depth], both).map(str::to_owned);
        }
    }
}

impl Snapshot {
    /// Searches the records of the types that `among` accepts. Stops at the first segment that has
    /// all the keys.
    pub fn search_keys(
        &self,
        keys: &[String],
        among: impl Fn(&ResourceType) -> bool,
    ) -> Result<KeySearch> {
        let mut search = KeySearch::default();
        for (view, docs) in self.views.iter().zip(&self.of_types(among).0) {
            if search.depth < keys.len() && !docs.is_empty() {
                search.merge(Searcher::new(&view.segment, docs).search(keys)?, keys);
            }
        }
        Ok(search)
    }
}

struct Searcher<'a> {
    segment: &'a Segment,
    docs: &'a RoaringBitmap,
    paths: Paths<'a>,
    terms: Terms<'a>,
    postings: Postings<'a>,
}

impl<'a> Searcher<'a> {
    fn new(segment: &'a Segment, docs: &'a RoaringBitmap) -> Self {
        let (paths, terms) = (Paths::of(segment), Terms::of(segment));
        Self { segment, docs, paths, terms, postings: Postings::of(segment) }
    }

    fn search(mut self, keys: &[String]) -> Result<KeySearch> {
        let mut reached = vec![ROOT];
        for (depth, key) in keys.iter().enumerate() {
            let (mut maps, mut next) = (Vec::new(), Vec::new());
            for path in std::mem::take(&mut reached) {
                let members = self.paths.members(path)?;
                maps.extend([path].into_iter().chain(members));
                maps.extend(self.paths.pairs(path)?);
                next.extend(members.filter(|_| list_index(key).is_some()));
            }
            for &path in &maps {
                next.extend(self.paths.child(path, key.as_bytes())?);
            }
            next.sort_unstable();
            next.dedup();
            for path in next {
                reached.extend(self.is_used(path)?.then_some(path));
            }
            if reached.is_empty() {
                return self.other_keys(&maps, keys, depth);
            }
        }
        Ok(KeySearch { depth: keys.len(), ..KeySearch::default() })
    }

    fn other_keys(&mut self, maps: &[u32], keys: &[String], depth: usize) -> Result<KeySearch> {
        let mut search = KeySearch { depth, ..KeySearch::default() };
        for &map in maps {
            for (other, path) in self.paths.children(map)? {
                let is_near = nearest(&keys[depth], [other.as_str()]).is_some();
                if (is_near || !search.has_others) && self.is_used(path)? {
                    let nearest = is_near.then_some(other);
                    search.merge(KeySearch { depth, has_others: true, nearest }, keys);
                }
            }
        }
        Ok(search)
    }

    /// Whether one of the searched docs has the path. A segment also holds the paths of replaced
    /// records and of other types.
    fn is_used(&mut self, path: u32) -> Result<bool> {
        let terms = self.terms.at(path)?;
        for start in terms.clone().step_by(TERM_BATCH) {
            let mut docs = BitmapBuilder::new(self.segment.docs());
            self.postings.collect_into(start..terms.end.min(start + TERM_BATCH), &mut docs)?;
            if !docs.finish().is_disjoint(self.docs) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
