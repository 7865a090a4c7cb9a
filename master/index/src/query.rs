//! Evaluates a target on one segment.
//!
//! Each term yields bounds: the docs that definitely match, and those that possibly do. The
//! operators combine bounds, and the per-record matcher then checks the docs that are still
//! uncertain.

use std::fmt;
use std::ops::Range;

use brine_matchers::{Entity, GrainTest, IdScope, Names, Pattern, Subnet, Target, Test};
use brine_wire::{MinionId, Record, ResourceType, Scope};
use roaring::RoaringBitmap;

use super::columns::Texts;
use super::error::Result;
use super::grain_plan::{self, Certainty, Probe};
use super::grain_tree::{Paths, Terms};
use super::ids::{IdLookup, SortedIds};
use super::postings::{BitmapBuilder, Postings};
use super::segment::{Column, Marker, ROOT, Segment};
use super::segment_rows::SegmentRows;
use crate::view::SegmentView;

/// The work that a query took. `Display` shows the most expensive method used.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct QueryCost {
    /// Whether a range of sorted values was read.
    pub ranged: bool,
    /// Number of distinct values or ids scanned.
    pub scanned: u64,
    /// Number of records read from their chunks for the per-record matcher.
    pub checked: u64,
}

impl fmt::Display for QueryCost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = |count| if count == 1 { "" } else { "s" };
        match *self {
            Self { checked: n @ 1.., .. } => write!(f, "checked {n} candidate{}", plural(n)),
            Self { scanned: n @ 1.., .. } => write!(f, "scan of {n} value{}", plural(n)),
            Self { ranged: true, .. } => f.write_str("range"),
            _ => f.write_str("probe"),
        }
    }
}

pub(super) fn select(
    view: &SegmentView,
    target: &Target,
    cost: &mut QueryCost,
) -> Result<RoaringBitmap> {
    // A damaged segment should fail only the targets that need it.
    let is_needed = |scope: &_| target.matches_scope(scope) != Some(false);
    let needed = view.segment.file().is_damaged().then(|| view.live_in(is_needed));
    let within = needed.as_ref().unwrap_or(&view.live);
    let Bounds { mut definite, possible } = bounds(&view.segment, target, within, cost)?;
    let candidates = possible - &definite;
    cost.checked += candidates.len();
    let mut check = |doc, scope: &Scope, record: Record<'_>| {
        let grains = record.grains(&scope.rtype);
        let entity = Entity::new(record.id, &scope.rtype, &scope.minion, Some(&grains));
        if target.matches(&entity)? == Some(true) {
            definite.insert(doc);
        }
        Result::<()>::Ok(())
    };
    if view.is_scratch {
        let (segment, mut rows) = (&view.segment, SegmentRows::new(&view.segment, 0));
        for doc in candidates {
            check(doc, &segment.slots()[segment.slot_of(doc)].scope, rows.scratch_record(doc)?)?;
        }
    } else {
        for (first_doc, pick) in view.picks(&candidates) {
            pick.read(|ordinal, record| check(first_doc + ordinal, pick.chunk.scope(), record))?;
        }
    }
    Ok(definite)
}

/// `possible` is a superset of `definite`.
#[derive(Default)]
struct Bounds {
    definite: RoaringBitmap,
    possible: RoaringBitmap,
}

/// Computes the bounds of `target`, restricted to the docs in `within`.
fn bounds(
    segment: &Segment,
    target: &Target,
    within: &RoaringBitmap,
    cost: &mut QueryCost,
) -> Result<Bounds> {
    if within.is_empty() {
        return Ok(Bounds::default());
    }
    match target {
        Target::Term(term) => {
            let mut search = Search::new(segment, within, cost);
            search.test(&term.test)?;
            Ok(search.finish())
        }
        Target::Not(inner) => {
            let inner = bounds(segment, inner, within, cost)?;
            Ok(Bounds { definite: within - inner.possible, possible: within - inner.definite })
        }
        Target::And(operands) => {
            let all = Bounds { definite: within.clone(), possible: within.clone() };
            operands.iter().try_fold(all, |acc, operand| {
                let next = bounds(segment, operand, &acc.possible, cost)?;
                Ok(Bounds { definite: acc.definite & next.definite, possible: next.possible })
            })
        }
        Target::Or(operands) => operands.iter().try_fold(Bounds::default(), |acc, operand| {
            let next = bounds(segment, operand, within, cost)?;
            Ok(Bounds {
                definite: acc.definite | next.definite,
                possible: acc.possible | next.possible,
            })
        }),
    }
}

/// Runs the lookups for one target term.
struct Search<'a> {
    segment: &'a Segment,
    terms: Terms<'a>,
    postings: Postings<'a>,
    within: &'a RoaringBitmap,
    /// Whether `within` is so small that testing membership before matching a pattern pays off.
    is_narrow: bool,
    cost: &'a mut QueryCost,
    /// The docs found, for each [`Certainty`].
    builders: [BitmapBuilder; 2],
    found: [RoaringBitmap; 2],
}

impl<'a> Search<'a> {
    fn new(segment: &'a Segment, within: &'a RoaringBitmap, cost: &'a mut QueryCost) -> Self {
        let is_narrow = within.len() < u64::from(segment.docs() / 4);
        let builders = [(); 2].map(|()| BitmapBuilder::new(segment.docs()));
        let (terms, postings, found) = (Terms::of(segment), Postings::of(segment), <_>::default());
        Self { segment, terms, postings, within, is_narrow, cost, builders, found }
    }

    fn finish(self) -> Bounds {
        let [candidates, matches] = self.builders.map(BitmapBuilder::finish);
        let [more_candidates, more_matches] = self.found;
        let definite = (matches | more_matches) & self.within;
        Bounds { possible: (candidates | more_candidates) & self.within | &definite, definite }
    }

    fn test(&mut self, test: &Test) -> Result<()> {
        let segment = self.segment;
        let (builder, found) = (
            &mut self.builders[Certainty::Match as usize],
            &mut self.found[Certainty::Match as usize],
        );
        let type_of = |doc| -> &ResourceType { &segment.slots()[segment.slot_of(doc)].scope.rtype };
        match test {
            Test::Ids(ids) => {
                let mut lookup = IdLookup::new(segment);
                for (id, &id_scope) in ids {
                    let is_in_scope =
                        |&doc: &u32| id_scope == IdScope::Any || id_scope.includes(type_of(doc));
                    let docs = lookup.docs_with(id)?.into_iter();
                    docs.filter(is_in_scope).for_each(|doc| builder.add(doc));
                }
            }
            Test::Type(rtype, Some(id)) => {
                let docs = IdLookup::new(segment).docs_with(id)?.into_iter();
                found.extend(docs.filter(|&doc| type_of(doc) == rtype));
            }
            Test::Type(rtype, None) => {
                *found = segment.by_type().get(rtype).cloned().unwrap_or_default()
            }
            Test::Manager(glob) => {
                for slot in segment.slots() {
                    if glob.matches(slot.scope.minion.as_str()) == Ok(true) {
                        found.insert_range(slot.docs());
                    }
                }
            }
            Test::Names(names) => self.names(names)?,
            Test::Id(pattern) => self.found = self.ids(pattern, Certainty::Match)?,
            Test::Grain(test) => self.grain(test)?,
            Test::Subnet(subnet) => self.subnet(subnet)?,
            Test::Pillar(_) => self.minions(|_| None),
            Test::PillarResult(pillar_matches, term_index) => {
                self.minions(|minion| pillar_matches.get(minion, *term_index))
            }
        }
        Ok(())
    }

    /// Looks up each name, or scans a type's ids if the names are many in comparison.
    fn names(&mut self, names: &Names) -> Result<()> {
        let found = &mut self.builders[Certainty::Match as usize];
        for (rtype, docs) in self.segment.by_type() {
            let Some(ids) = names.ids(rtype) else { continue };
            if ids.len() as u64 > docs.len() / 4 {
                let mut sorted = SortedIds::new(self.segment, docs)?;
                while let Some((doc, id)) = sorted.next()? {
                    if ids.contains(id) {
                        found.add(doc);
                    }
                }
            } else {
                let mut lookup = IdLookup::new(self.segment);
                for id in ids {
                    let with_id = lookup.docs_with(id)?.into_iter();
                    with_id.filter(|&doc| docs.contains(doc)).for_each(|doc| found.add(doc));
                }
            }
        }
        Ok(())
    }

    /// Selects minions by `answer`. One without an answer is a candidate, so that `not` does not
    /// select it either.
    fn minions(&mut self, answer: impl Fn(&MinionId) -> Option<bool>) {
        for slot in self.segment.slots().iter().filter(|slot| slot.scope.rtype.is_minion()) {
            let certainty = match answer(&slot.scope.minion) {
                Some(true) => Certainty::Match,
                Some(false) => continue,
                None => Certainty::Candidate,
            };
            self.found[certainty as usize].insert_range(slot.docs());
        }
    }

    fn grain(&mut self, test: &GrainTest) -> Result<()> {
        let plan = grain_plan::plan(self.segment, test)?;
        for ((path, probe), certainty) in plan.probes {
            match probe {
                Probe::Any => {
                    self.cost.ranged = true;
                    let docs = &mut self.builders[certainty as usize];
                    self.postings.collect_into(self.terms.at(path)?, docs)?;
                }
                Probe::Marker(marker) => self.add_marked(path, marker, certainty)?,
                Probe::Scalars(pattern) => {
                    self.scalars(path, plan.patterns[&pattern], certainty)?
                }
            }
        }
        self.add_marked(ROOT, Marker::Unfinished, Certainty::Candidate)
    }

    fn subnet(&mut self, subnet: &Subnet) -> Result<()> {
        let mut paths = Paths::of(self.segment);
        let grain = paths.child(ROOT, subnet.grain().as_bytes())?;
        let members = grain.map(|lists| paths.members(lists)).transpose()?.flatten();
        for path in grain.into_iter().chain(members) {
            let scalars = self.terms.scalars_at(path)?;
            let range = self.terms.texts.starting_with(scalars, subnet.prefix().as_bytes())?;
            self.cost.scanned += range.len() as u64;
            let docs = &mut self.builders[Certainty::Match as usize];
            self.terms.texts.scan(range, "", |term, text| match subnet.contains(text) {
                true => self.postings.collect_into(term..term + 1, docs),
                false => Ok(()),
            })?;
        }
        self.add_marked(ROOT, Marker::Unfinished, Certainty::Candidate)
    }

    fn scalars(&mut self, path: u32, pattern: &Pattern, certainty: Certainty) -> Result<()> {
        let Self { segment, within, is_narrow, .. } = *self;
        let mut postings = Postings::of(segment);
        let is_relevant = |term| {
            Ok(!is_narrow || postings.only_doc(term)?.is_none_or(|doc| within.contains(doc)))
        };
        let range = self.terms.scalars_at(path)?;
        find_matches(
            &mut self.terms.texts,
            range,
            pattern,
            self.cost,
            is_relevant,
            |terms, outcome| {
                self.postings
                    .collect_into(terms, &mut self.builders[certainty.min(outcome) as usize])
            },
        )?;
        let marker = self.terms.marker_at(path, Marker::SameAsId)?;
        if !marker.is_empty() {
            let mut marked = BitmapBuilder::new(segment.docs());
            self.postings.collect_into(marker, &mut marked)?;
            let (marked, by_id) = (marked.finish(), self.ids(pattern, certainty)?);
            self.found.iter_mut().zip(by_id).for_each(|(found, docs)| *found |= docs & &marked);
        }
        Ok(())
    }

    /// The docs whose ids match, for each [`Certainty`].
    fn ids(&mut self, pattern: &Pattern, certainty: Certainty) -> Result<[RoaringBitmap; 2]> {
        let Self { segment, within, is_narrow, .. } = *self;
        let [mut doc_of_rank, mut doc_of_match] =
            [Column::DocOfRank; 2].map(|it| segment.numbers(it));
        let is_relevant = |rank| Ok(!is_narrow || within.contains(doc_of_rank.get(rank)?));
        let (all, mut docs) =
            (0..segment.docs() as usize, [segment.docs(); 2].map(BitmapBuilder::new));
        find_matches(
            &mut segment.ids(),
            all,
            pattern,
            self.cost,
            is_relevant,
            |mut ranks, outcome| {
                let docs = &mut docs[certainty.min(outcome) as usize];
                ranks.try_for_each(|rank| doc_of_match.get(rank).map(|doc| docs.add(doc)))
            },
        )?;
        Ok(docs.map(BitmapBuilder::finish))
    }

    fn add_marked(&mut self, path: u32, marker: Marker, certainty: Certainty) -> Result<()> {
        let docs = &mut self.builders[certainty as usize];
        self.postings.collect_into(self.terms.marker_at(path, marker)?, docs)
    }
}

/// Calls `found` with the matching entries of a sorted range. May skip entries that `is_relevant`
/// rejects. An entry on which a regex hits its limit is a candidate: the per-record check then
/// reports the error if the result depends on it.
fn find_matches(
    texts: &mut Texts<'_>,
    range: Range<usize>,
    pattern: &Pattern,
    cost: &mut QueryCost,
    mut is_relevant: impl FnMut(usize) -> Result<bool>,
    mut found: impl FnMut(Range<usize>, Certainty) -> Result<()>,
) -> Result<()> {
    if let Some(literal) = pattern.literal() {
        return found(texts.equal_to(range, literal.as_bytes())?, Certainty::Match);
    }
    let range = texts.starting_with(range, pattern.prefix().as_bytes())?;
    cost.ranged = true;
    if pattern.is_prefix() {
        return found(range, Certainty::Match);
    }
    cost.scanned += range.len() as u64;
    texts.scan(range, pattern.needle(), |entry, text| {
        match is_relevant(entry)?.then(|| pattern.matches(text)) {
            Some(Ok(true)) => found(entry..entry + 1, Certainty::Match),
            Some(Ok(false)) | None => Ok(()),
            Some(Err(_)) => found(entry..entry + 1, Certainty::Candidate),
        }
    })
}
