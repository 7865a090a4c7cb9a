//! Turns a grain test into look-ups in one segment.
//!
//! This is the plain matcher's `search`, `judge` and `inside`, run on the tree of paths instead of
//! on one record. Those rules only ever ask whether *some* member or key passes, so the union of
//! the look-ups is their exact answer. Two things are not in the tree: which member of a list is
//! which, and the text of a whole map or list. What rests on those is only a candidate.

use std::collections::{HashMap, HashSet};

use brine_common::target::{GrainTest, KEY_DELIMITER, Pattern, Tail, list_index};

use super::segment::{Mark, ROOT, Segment};

/// Whether the docs that a look-up finds are matches, or need a check.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Certainty {
    Candidate,
    Match,
}

/// What to look for at a path.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Look {
    Anything,
    Mark(Mark),
    /// The scalars that match the pattern with this key in [`Plan::patterns`].
    Scalars(usize),
}

#[derive(Default)]
pub(super) struct Plan<'a> {
    pub(super) looks: HashMap<(u32, Look), Certainty>,
    pub(super) patterns: HashMap<usize, &'a Pattern>,
}

pub(super) fn plan<'a>(segment: &Segment, test: &'a GrainTest) -> Plan<'a> {
    let mut planner = Planner { segment, plan: Plan::default(), tried: HashSet::new() };
    let root = Place { path: ROOT, certainty: Certainty::Match, empty_maps: true };
    planner.search(root, test.whole(), test.delimiter());
    planner.plan
}

/// The values at a path, as the rules have reached them.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Place {
    path: u32,
    certainty: Certainty,
    /// An empty map counts everywhere but at the end of a walk.
    empty_maps: bool,
}

impl Place {
    fn to(self, path: u32) -> Self {
        Self { path, empty_maps: true, ..self }
    }

    fn doubted(self) -> Self {
        Self { certainty: Certainty::Candidate, ..self }
    }
}

struct Planner<'s, 'a> {
    segment: &'s Segment,
    plan: Plan<'a>,
    tried: HashSet<(Place, usize)>,
}

impl<'a> Planner<'_, 'a> {
    fn search(&mut self, maps: Place, whole: Tail<'a>, delimiter: &str) {
        let Some((first, mut tail)) = whole.cut(delimiter) else { return };
        let mut found = Vec::from_iter(self.child(maps, first));
        if first == "*" {
            self.inside(maps, whole);
        } else {
            found.iter().for_each(|&place| self.judge(place, tail));
        }
        while let Some((segment, rest)) = tail.cut(delimiter) {
            found =
                found.into_iter().flat_map(|place| self.walk(place, segment)).flatten().collect();
            tail = rest;
            found.iter().for_each(|&place| self.judge(place, tail));
        }
    }

    /// Where one step leads from the maps at a place, and from the lists.
    fn walk(&self, from: Place, segment: &str) -> [Option<Place>; 2] {
        let in_lists = self.members(from.doubted()).and_then(|members| match list_index(segment) {
            Some(_) => Some(members),
            None => self.child(members, segment),
        });
        [self.child(from, segment), in_lists]
    }

    fn judge(&mut self, found: Place, tail: Tail<'a>) {
        self.compare_scalars(found, tail);
        self.inside(Place { empty_maps: false, ..found }, tail);
        if let Some(members) = self.members(found) {
            self.compare(members, tail);
            self.inside(members, tail);
        }
    }

    fn inside(&mut self, maps: Place, whole: Tail<'a>) {
        if !self.tried.insert((maps, whole.offset())) {
            return;
        }
        let wild = whole.after_wildcard();
        let tail = wild.unwrap_or(whole);
        if tail.text() == "*" {
            self.look(maps, Look::Mark(Mark::FilledMap));
            if maps.empty_maps {
                self.look(maps, Look::Mark(Mark::EmptyMap));
            }
            return;
        }
        self.search(maps, tail, KEY_DELIMITER);
        for (key, path) in self.segment.children(maps.path) {
            let values = maps.to(path);
            match tail.names_key(key) {
                Ok(true) => self.look(values, Look::Anything),
                Ok(false) => {}
                // The check reports it, if a doc that matters has this key.
                Err(_) => self.look(values.doubted(), Look::Anything),
            }
            if wild.is_some() {
                self.compare_scalars(values, tail);
                self.inside(values, tail);
                if let Some(members) = self.members(values) {
                    self.compare(members, tail);
                }
            }
        }
    }

    /// Compares values of any kind, maps and lists by their text.
    fn compare(&mut self, values: Place, tail: Tail<'a>) {
        let Some(pattern) = tail.pattern() else { return };
        if pattern.is_prefix() && pattern.prefix().is_empty() {
            return self.look(values, Look::Anything);
        }
        self.compare_scalars(values, tail);
        for (mark, open, close) in
            [(Mark::List, '[', ']'), (Mark::FilledMap, '{', '}'), (Mark::EmptyMap, '{', '}')]
        {
            if pattern.may_match_between(open, close) {
                self.look(values.doubted(), Look::Mark(mark));
            }
        }
    }

    fn compare_scalars(&mut self, values: Place, tail: Tail<'a>) {
        if let Some(pattern) = tail.pattern() {
            self.plan.patterns.insert(tail.offset(), pattern);
            self.look(values, Look::Scalars(tail.offset()));
        }
    }

    fn look(&mut self, place: Place, look: Look) {
        let known = self.plan.looks.entry((place.path, look)).or_insert(place.certainty);
        *known = place.certainty.max(*known);
    }

    fn child(&self, maps: Place, key: &str) -> Option<Place> {
        self.segment.child(maps.path, key.as_bytes()).map(|path| maps.to(path))
    }

    fn members(&self, lists: Place) -> Option<Place> {
        self.segment.members(lists.path).map(|path| lists.to(path))
    }
}
