//! Evaluates a target on one segment.
//!
//! Each term gives bounds: the docs that surely match, and those that may. The operators combine
//! bounds, and the plain matcher then checks what still lies between the two.

use std::fmt;
use std::ops::Bound::Included;
use std::ops::Range;

use anyhow::Result;
use brine_common::target::{Entity, GrainTest, Pattern, Reach, Subnet, Target, Test};
use brine_wire::{MinionId, ResourceType};
use roaring::RoaringBitmap;

use super::columns::Texts;
use super::grain_plan::{self, Certainty, Look};
use super::postings::Gather;
use super::segment::{Mark, ROOT, Segment};
use super::snapshot::Part;

/// How an answer was found. It is shown by the dearest means that it took.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Effort {
    /// Whether a whole run of sorted values was taken.
    pub(crate) ranged: bool,
    /// Distinct values or ids that were searched through.
    pub(crate) scanned: u64,
    /// Records that were read from their chunks for the plain matcher.
    pub(crate) checked: u64,
}

impl fmt::Display for Effort {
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

pub(super) fn select(part: &Part, target: &Target, effort: &mut Effort) -> Result<RoaringBitmap> {
    let Bounds { mut sure, possible } = bounds(&part.segment, target, &part.live, effort);
    let candidates = possible - &sure;
    effort.checked += candidates.len();
    for (first_doc, pick) in part.picks(&candidates) {
        let scope = pick.chunk.scope();
        pick.read(|ordinal, record| {
            let (rtype, minion, grains) =
                (&scope.rtype, &scope.minion, record.grains(&scope.rtype));
            let entity = Entity::new(record.id, rtype, minion, Some(&grains));
            if target.matches(&entity)? == Some(true) {
                sure.insert(first_doc + ordinal);
            }
            Ok(())
        })?;
    }
    Ok(sure)
}

/// `possible` includes `sure`.
#[derive(Default)]
struct Bounds {
    sure: RoaringBitmap,
    possible: RoaringBitmap,
}

/// The bounds of a target among the docs `within`.
fn bounds(
    segment: &Segment,
    target: &Target,
    within: &RoaringBitmap,
    effort: &mut Effort,
) -> Bounds {
    if within.is_empty() {
        return Bounds::default();
    }
    match target {
        Target::Term(term) => {
            let mut search = Search::new(segment, within, effort);
            search.test(&term.test);
            search.finish()
        }
        Target::Not(inner) => {
            let inner = bounds(segment, inner, within, effort);
            Bounds { sure: within - inner.possible, possible: within - inner.sure }
        }
        Target::And(parts) => {
            let all = Bounds { sure: within.clone(), possible: within.clone() };
            parts.iter().fold(all, |so_far, part| {
                let next = bounds(segment, part, &so_far.possible, effort);
                Bounds { sure: so_far.sure & next.sure, possible: next.possible }
            })
        }
        Target::Or(parts) => parts.iter().fold(Bounds::default(), |so_far, part| {
            let next = bounds(segment, part, within, effort);
            Bounds { sure: so_far.sure | next.sure, possible: so_far.possible | next.possible }
        }),
    }
}

/// The look-ups of one term.
struct Search<'a> {
    segment: &'a Segment,
    within: &'a RoaringBitmap,
    /// So few docs are of interest that it pays to ask before a pattern is tried.
    is_narrow: bool,
    effort: &'a mut Effort,
    /// The docs found, for each [`Certainty`].
    gathered: [Gather; 2],
    found: [RoaringBitmap; 2],
}

impl<'a> Search<'a> {
    fn new(segment: &'a Segment, within: &'a RoaringBitmap, effort: &'a mut Effort) -> Self {
        let is_narrow = within.len() < u64::from(segment.docs() / 4);
        let gathered = [(); 2].map(|()| Gather::new(segment.docs()));
        Self { segment, within, is_narrow, effort, gathered, found: Default::default() }
    }

    fn finish(self) -> Bounds {
        let [candidates, matches] = self.gathered.map(Gather::finish);
        let [more_candidates, more_matches] = self.found;
        let sure = (matches | more_matches) & self.within;
        Bounds { possible: (candidates | more_candidates) & self.within | &sure, sure }
    }

    fn test(&mut self, test: &Test) {
        let segment = self.segment;
        let (gathered, found) = (
            &mut self.gathered[Certainty::Match as usize],
            &mut self.found[Certainty::Match as usize],
        );
        let type_of = |doc| -> &ResourceType { &segment.slots()[segment.slot_of(doc)].scope.rtype };
        match test {
            Test::Ids(ids) => {
                let (first, last) =
                    (segment.ids().text(0), segment.ids().text(segment.docs() as usize - 1));
                let bounds = (Included(first), Included(last));
                for (id, &reach) in ids.range::<str, _>(bounds) {
                    let reached = |&doc: &u32| reach == Reach::Any || reach.includes(type_of(doc));
                    segment.docs_with_id(id).filter(reached).for_each(|doc| gathered.add(doc));
                }
            }
            Test::Type(rtype, Some(id)) => {
                found.extend(segment.docs_with_id(id).filter(|&doc| type_of(doc) == rtype));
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
            Test::Id(pattern) => self.found = self.ids(pattern, Certainty::Match),
            Test::Grain(test) => self.grain(test),
            Test::Subnet(subnet) => self.subnet(subnet),
            Test::Pillar(_) => self.minions(|_| None),
            Test::Judged(verdicts, place) => self.minions(|minion| verdicts.of(minion, *place)),
        }
    }

    /// A minion without an answer is a candidate, so that a `not` does not select it either.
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

    fn grain(&mut self, test: &GrainTest) {
        let plan = grain_plan::plan(self.segment, test);
        for ((path, look), certainty) in plan.looks {
            match look {
                Look::Anything => {
                    self.effort.ranged = true;
                    self.take(self.segment.terms_at(path), certainty);
                }
                Look::Mark(mark) => self.take(self.segment.mark_at(path, mark), certainty),
                Look::Scalars(pattern) => self.scalars(path, plan.patterns[&pattern], certainty),
            }
        }
        self.take(self.segment.mark_at(ROOT, Mark::Unfinished), Certainty::Candidate);
    }

    fn subnet(&mut self, subnet: &Subnet) {
        let (segment, terms) = (self.segment, self.segment.terms());
        let grain = segment.child(ROOT, subnet.grain().as_bytes());
        for path in grain.into_iter().chain(grain.and_then(|lists| segment.members(lists))) {
            let range = terms.starting_with(segment.scalars_at(path), subnet.prefix().as_bytes());
            self.effort.scanned += range.len() as u64;
            for term in range.filter(|&term| subnet.holds(terms.text(term))) {
                self.take(term..term + 1, Certainty::Match);
            }
        }
        self.take(segment.mark_at(ROOT, Mark::Unfinished), Certainty::Candidate);
    }

    fn scalars(&mut self, path: u32, pattern: &Pattern, certainty: Certainty) {
        let Self { segment, within, is_narrow, .. } = *self;
        let matters =
            |term| !is_narrow || segment.only_doc(term).is_none_or(|doc| within.contains(doc));
        let (terms, range) = (segment.terms(), segment.scalars_at(path));
        matching(terms, range, pattern, self.effort, matters, |terms, outcome| {
            segment.gather(terms, &mut self.gathered[certainty.min(outcome) as usize]);
        });
        let mark = segment.mark_at(path, Mark::SameAsId);
        if !mark.is_empty() {
            let mut marked = Gather::new(segment.docs());
            segment.gather(mark, &mut marked);
            let (marked, by_id) = (marked.finish(), self.ids(pattern, certainty));
            self.found.iter_mut().zip(by_id).for_each(|(found, docs)| *found |= docs & &marked);
        }
    }

    /// The docs whose ids match, for each [`Certainty`].
    fn ids(&mut self, pattern: &Pattern, certainty: Certainty) -> [RoaringBitmap; 2] {
        let Self { segment, within, is_narrow, .. } = *self;
        let (all, doc_of_rank) = (0..segment.docs() as usize, segment.doc_of_rank());
        let matters = |rank| !is_narrow || within.contains(doc_of_rank.get(rank));
        let mut docs = [(); 2].map(|()| Gather::new(segment.docs()));
        matching(segment.ids(), all, pattern, self.effort, matters, |ranks, outcome| {
            let docs = &mut docs[certainty.min(outcome) as usize];
            ranks.for_each(|rank| docs.add(doc_of_rank.get(rank)));
        });
        docs.map(Gather::finish)
    }

    fn take(&mut self, terms: Range<usize>, certainty: Certainty) {
        self.segment.gather(terms, &mut self.gathered[certainty as usize]);
    }
}

/// Gives `found` the entries of a sorted range that match, but may pass over those that do not
/// `matter`. An entry on which a regex gives up is a candidate: the check then reports that, if
/// the answer depends on it.
fn matching(
    texts: Texts<'_>,
    range: Range<usize>,
    pattern: &Pattern,
    effort: &mut Effort,
    matters: impl Fn(usize) -> bool,
    mut found: impl FnMut(Range<usize>, Certainty),
) {
    if let Some(literal) = pattern.literal() {
        return found(texts.equal_to(range, literal.as_bytes()), Certainty::Match);
    }
    let range = texts.starting_with(range, pattern.prefix().as_bytes());
    effort.ranged = true;
    if pattern.is_prefix() {
        return found(range, Certainty::Match);
    }
    effort.scanned += range.len() as u64;
    for entry in texts.holding(range, pattern.needle()).filter(|&entry| matters(entry)) {
        match pattern.matches(texts.text(entry)) {
            Ok(true) => found(entry..entry + 1, Certainty::Match),
            Ok(false) => {}
            Err(_) => found(entry..entry + 1, Certainty::Candidate),
        }
    }
}
