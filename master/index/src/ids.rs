//! Reads the ids of one segment: lists the ids of a set of docs, or finds the docs with a given id.

use roaring::RoaringBitmap;

use super::columns::{Numbers, Texts};
use super::error::Result;
use super::postings::BitmapBuilder;
use super::segment::{Column, Segment};

/// Up to this many docs are sorted in a list, which saves one read per doc.
const MAX_LISTED_DOCS: u64 = 2048;

/// Iterates over a set of docs in id order. Uses about one bit per doc of the segment.
pub(super) struct SortedIds<'a> {
    ids: Texts<'a>,
    order: Order<'a>,
}

enum Order<'a> {
    /// Pairs of rank and doc.
    Listed(std::vec::IntoIter<(u32, u32)>),
    Ranks {
        ranks: Box<roaring::bitmap::IntoIter>,
        doc_of_rank: Numbers<'a>,
    },
}

impl<'a> SortedIds<'a> {
    pub(super) fn new(segment: &'a Segment, docs: &RoaringBitmap) -> Result<Self> {
        let mut rank_of_doc = segment.numbers(Column::RankOfDoc);
        let order = if docs.len() <= MAX_LISTED_DOCS {
            let ranked = docs.iter().map(|doc| Ok((rank_of_doc.get(doc as usize)?, doc)));
            let mut ranked = ranked.collect::<Result<Vec<_>>>()?;
            ranked.sort_unstable();
            Order::Listed(ranked.into_iter())
        } else {
            let mut ranks = BitmapBuilder::new(segment.docs());
            docs.iter()
                .try_for_each(|doc| rank_of_doc.get(doc as usize).map(|it| ranks.add(it)))?;
            let ranks = Box::new(ranks.finish().into_iter());
            Order::Ranks { ranks, doc_of_rank: segment.numbers(Column::DocOfRank) }
        };
        Ok(Self { ids: segment.ids(), order })
    }

    /// The next doc, with its id.
    #[inline]
    pub(super) fn next(&mut self) -> Result<Option<(u32, &str)>> {
        let next = match &mut self.order {
            Order::Listed(ranked) => ranked.next(),
            Order::Ranks { ranks, doc_of_rank } => match ranks.next() {
                Some(rank) => Some((rank, doc_of_rank.get(rank as usize)?)),
                None => None,
            },
        };
        let Some((rank, doc)) = next else { return Ok(None) };
        Ok(Some((doc, self.ids.text(rank as usize)?)))
    }
}

/// Returns the ids of `docs`, in doc order.
pub(super) fn in_doc_order(segment: &Segment, docs: &RoaringBitmap) -> Result<Vec<String>> {
    let (mut sorted, mut ids) = (SortedIds::new(segment, docs)?, Vec::new());
    while let Some((doc, id)) = sorted.next()? {
        ids.push((doc, id.to_owned()));
    }
    ids.sort_unstable_by_key(|&(doc, _)| doc);
    Ok(ids.into_iter().map(|(_, id)| id).collect())
}

/// Looks up docs by id. Fastest when ids are looked up in ascending order.
pub(super) struct IdLookup<'a> {
    ids: Texts<'a>,
    doc_of_rank: Numbers<'a>,
    docs: usize,
    last_id: String,
    /// The rank, or insertion point, of the previous id.
    last_rank: Option<usize>,
}

impl<'a> IdLookup<'a> {
    pub(super) fn new(segment: &'a Segment) -> Self {
        let (ids, doc_of_rank) = (segment.ids(), segment.numbers(Column::DocOfRank));
        let docs = segment.docs() as usize;
        Self { ids, doc_of_rank, docs, last_id: String::new(), last_rank: None }
    }

    pub(super) fn docs_with(&mut self, id: &str) -> Result<Vec<u32>> {
        let ranks = match self.last_rank.filter(|_| *self.last_id <= *id) {
            Some(rank) => self.ids.equal_to_nearby(rank..self.docs, id.as_bytes())?,
            None => self.ids.equal_to(0..self.docs, id.as_bytes())?,
        };
        id.clone_into(&mut self.last_id);
        self.last_rank = Some(ranks.start);
        ranks.map(|rank| self.doc_of_rank.get(rank)).collect()
    }
}
