//! The docs of a snapshot, singly and in sets.

use std::ops::{BitAnd, BitOrAssign, SubAssign};

use roaring::RoaringBitmap;

/// One record. Valid only for the snapshot that produced it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Doc {
    view: u32,
    pub(super) doc: u32,
}

impl Doc {
    #[inline]
    pub(super) fn new(view: usize, doc: u32) -> Self {
        Self { view: view as u32, doc }
    }

    /// Unique within the snapshot.
    #[inline]
    pub fn number(self) -> u64 {
        u64::from(self.view) << 32 | u64::from(self.doc)
    }

    #[inline]
    pub(super) fn view(self) -> usize {
        self.view as usize
    }
}

/// A set of live docs, as one bitmap per segment. Valid only for the snapshot that produced it.
#[derive(Clone)]
pub struct Selection(pub(super) Vec<RoaringBitmap>);

impl Selection {
    pub fn len(&self) -> u64 {
        self.0.iter().map(RoaringBitmap::len).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(RoaringBitmap::is_empty)
    }

    pub fn has(&self, doc: Doc) -> bool {
        self.0[doc.view()].contains(doc.doc)
    }

    pub fn insert(&mut self, doc: Doc) {
        self.0[doc.view()].insert(doc.doc);
    }

    /// Iterates in storage order, which differs between masters.
    pub fn docs(&self) -> impl Iterator<Item = Doc> {
        let views = self.0.iter().enumerate();
        views.flat_map(|(view, docs)| docs.iter().map(move |doc| Doc::new(view, doc)))
    }

    /// Like [`docs`](Self::docs), without a borrow.
    pub fn into_docs(self) -> Docs {
        let docs = RoaringBitmap::new().into_iter();
        Docs { views: self.0.into_iter().enumerate(), view: 0, docs }
    }
}

/// See [`Selection::into_docs`].
pub struct Docs {
    views: std::iter::Enumerate<std::vec::IntoIter<RoaringBitmap>>,
    view: usize,
    docs: roaring::bitmap::IntoIter,
}

impl Iterator for Docs {
    type Item = Doc;

    #[inline]
    fn next(&mut self) -> Option<Doc> {
        loop {
            if let Some(doc) = self.docs.next() {
                return Some(Doc::new(self.view, doc));
            }
            let (view, docs) = self.views.next()?;
            (self.view, self.docs) = (view, docs.into_iter());
        }
    }
}

impl BitAnd for &Selection {
    type Output = Selection;

    fn bitand(self, other: Self) -> Selection {
        Selection(self.0.iter().zip(&other.0).map(|(docs, other)| docs & other).collect())
    }
}

impl BitOrAssign<&Self> for Selection {
    fn bitor_assign(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(docs, other)| *docs |= other);
    }
}

impl SubAssign<&Self> for Selection {
    fn sub_assign(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(docs, other)| *docs -= other);
    }
}
