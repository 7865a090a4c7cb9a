//! Plans a grain test as a set of lookups in one segment.
//!
//! This mirrors the rules of the per-record grain matcher, but runs them on the tree of paths.
//! Those rules only ask whether *some* list member or key matches, so the union of the lookups is
//! the exact answer. The tree omits three things: the positions of list members, the text of a
//! whole map or list, and what is inside the value of a pair. A result that depends on one of them
//! is only a candidate.

use std::collections::{HashMap, HashSet};

use brine_matchers::{GrainTest, KEY_DELIMITER, Pattern, Tail, list_index};

use super::error::Result;
use super::grain_tree::Paths;
use super::segment::{Marker, ROOT, Segment};

/// Whether the docs that a lookup finds are definite matches or must be checked.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Certainty {
    Candidate,
    Match,
}

/// What to look up at a path.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Probe {
    Any,
    Marker(Marker),
    /// The scalars that match the pattern with this key in [`GrainPlan::patterns`].
    Scalars(usize),
}

#[derive(Default)]
pub(super) struct GrainPlan<'a> {
    pub(super) probes: HashMap<(u32, Probe), Certainty>,
    pub(super) patterns: HashMap<usize, &'a Pattern>,
}

pub(super) fn plan<'a>(segment: &Segment, test: &'a GrainTest) -> Result<GrainPlan<'a>> {
    let mut planner =
        Planner { paths: Paths::of(segment), plan: GrainPlan::default(), visited: HashSet::new() };
    let root = Node { path: ROOT, certainty: Certainty::Match, empty_maps: true };
    planner.search(root, test.whole(), test.delimiter())?;
    Ok(planner.plan)
}

/// A path that the planner has reached, and how it got there.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Node {
    path: u32,
    certainty: Certainty,
    /// Whether an empty map can match here. It can, except at the end of a key path.
    empty_maps: bool,
}

impl Node {
    fn at_path(self, path: u32) -> Self {
        Self { path, empty_maps: true, ..self }
    }

    fn as_candidate(self) -> Self {
        Self { certainty: Certainty::Candidate, ..self }
    }
}

struct Planner<'s, 'a> {
    paths: Paths<'s>,
    plan: GrainPlan<'a>,
    visited: HashSet<(Node, usize)>,
}

impl<'a> Planner<'_, 'a> {
    fn search(&mut self, maps: Node, whole: Tail<'a>, delimiter: &str) -> Result<()> {
        let Some((first, mut tail)) = whole.cut(delimiter) else { return Ok(()) };
        let mut found = Vec::from_iter(self.child(maps, first)?);
        if first == "*" {
            self.match_in_map(maps, whole)?;
        } else {
            found.iter().try_for_each(|&node| self.match_value(node, tail))?;
        }
        while let Some((segment, rest)) = tail.cut(delimiter) {
            for node in std::mem::take(&mut found) {
                self.match_pair(node, segment, rest)?;
                found.extend(self.walk(node, segment)?.into_iter().flatten());
            }
            tail = rest;
            found.iter().try_for_each(|&node| self.match_value(node, tail))?;
        }
        Ok(())
    }

    /// Follows one key: from the maps at `from`, and from the lists there.
    fn walk(&mut self, from: Node, segment: &str) -> Result<[Option<Node>; 2]> {
        let in_lists = match self.members(from.as_candidate())? {
            Some(members) if list_index(segment).is_none() => self.child(members, segment)?,
            members => members,
        };
        Ok([self.child(from, segment)?, in_lists])
    }

    /// Matches `tail` against the values of the pairs with this key, in the lists at `lists`.
    fn match_pair(&mut self, lists: Node, key: &str, tail: Tail<'a>) -> Result<()> {
        if let Some(pairs) = self.paths.pairs(lists.path)?
            && let Some(values) = self.child(lists.at_path(pairs), key)?
        {
            self.compare_scalars(values, tail);
            self.probe(values.as_candidate(), Probe::Marker(Marker::List));
        }
        Ok(())
    }

    fn match_value(&mut self, found: Node, tail: Tail<'a>) -> Result<()> {
        self.compare_scalars(found, tail);
        self.match_in_map(Node { empty_maps: false, ..found }, tail)?;
        if let Some(members) = self.members(found)? {
            self.compare(members, tail);
            self.match_in_map(members, tail)?;
        }
        if let Some(pairs) = self.paths.pairs(found.path)? {
            for (key, path) in self.paths.children(pairs)? {
                self.match_key(&key, found.at_path(path), tail);
                if let Some(rest) = tail.after_key_with_colons(&key) {
                    self.match_pair(found, &key, rest)?;
                }
            }
        }
        Ok(())
    }

    fn match_in_map(&mut self, maps: Node, whole: Tail<'a>) -> Result<()> {
        if !self.visited.insert((maps, whole.offset())) {
            return Ok(());
        }
        let after_wildcard = whole.after_wildcard();
        let tail = after_wildcard.unwrap_or(whole);
        if tail.text() == "*" {
            self.probe(maps, Probe::Marker(Marker::NonEmptyMap));
            if maps.empty_maps {
                self.probe(maps, Probe::Marker(Marker::EmptyMap));
            }
            return Ok(());
        }
        self.search(maps, tail, KEY_DELIMITER)?;
        for (key, path) in self.paths.children(maps.path)? {
            let values = maps.at_path(path);
            self.match_key(&key, values, tail);
            if after_wildcard.is_some() {
                self.compare_scalars(values, tail);
                self.match_in_map(values, tail)?;
                if let Some(members) = self.members(values)? {
                    self.compare(members, tail);
                }
            }
        }
        Ok(())
    }

    /// Selects the docs that have `values`, if the tail names their key.
    fn match_key(&mut self, key: &str, values: Node, tail: Tail<'a>) {
        match tail.names_key(key) {
            Ok(true) => self.probe(values, Probe::Any),
            Ok(false) => {}
            // The per-record check reports the error, if a relevant doc has this key.
            Err(_) => self.probe(values.as_candidate(), Probe::Any),
        }
    }

    /// Compares values of any type. Maps and lists are compared by their text form.
    fn compare(&mut self, values: Node, tail: Tail<'a>) {
        let Some(pattern) = tail.pattern() else { return };
        if pattern.is_prefix() && pattern.prefix().is_empty() {
            return self.probe(values, Probe::Any);
        }
        self.compare_scalars(values, tail);
        for (marker, open, close) in [
            (Marker::List, '[', ']'),
            (Marker::NonEmptyMap, '{', '}'),
            (Marker::EmptyMap, '{', '}'),
        ] {
            if pattern.may_match_between(open, close) {
                self.probe(values.as_candidate(), Probe::Marker(marker));
            }
        }
    }

    fn compare_scalars(&mut self, values: Node, tail: Tail<'a>) {
        if let Some(pattern) = tail.pattern() {
            self.plan.patterns.insert(tail.offset(), pattern);
            self.probe(values, Probe::Scalars(tail.offset()));
        }
    }

    fn probe(&mut self, node: Node, probe: Probe) {
        let known = self.plan.probes.entry((node.path, probe)).or_insert(node.certainty);
        *known = node.certainty.max(*known);
    }

    fn child(&mut self, maps: Node, key: &str) -> Result<Option<Node>> {
        Ok(self.paths.child(maps.path, key.as_bytes())?.map(|path| maps.at_path(path)))
    }

    fn members(&mut self, lists: Node) -> Result<Option<Node>> {
        Ok(self.paths.members(lists.path)?.map(|path| lists.at_path(path)))
    }
}
