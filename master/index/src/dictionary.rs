//! The segment builder's in-memory tables: strings that are numbered on insertion and sorted once.

use std::hash::{BuildHasher, Hasher};

use foldhash::fast::RandomState;
use hashbrown::HashTable;

/// A list of byte strings in one buffer.
pub(super) struct TextList {
    starts: Vec<u32>,
    bytes: Vec<u8>,
}

impl Default for TextList {
    fn default() -> Self {
        Self { starts: vec![0], bytes: Vec::new() }
    }
}

impl TextList {
    pub(super) fn len(&self) -> usize {
        self.starts.len() - 1
    }

    #[inline]
    pub(super) fn get(&self, number: u32) -> &[u8] {
        &self.bytes
            [self.starts[number as usize] as usize..self.starts[number as usize + 1] as usize]
    }

    pub(super) fn push(&mut self, text: &[u8]) {
        self.bytes.extend_from_slice(text);
        self.starts.push(self.bytes.len() as u32);
    }

    /// Sorts `numbers` by their texts, seven bytes at a time. The bytes are cached beside each
    /// number, so comparisons follow no pointers and a long common prefix is read only once.
    pub(super) fn sort(&self, numbers: &mut [u32]) {
        if numbers.len() < 2 {
            return;
        }
        let mut keyed: Vec<(u64, u32)> = numbers.iter().map(|&number| (0, number)).collect();
        let mut unsorted = vec![(keyed.as_mut_slice(), 0)];
        while let Some((run, depth)) = unsorted.pop() {
            run.iter_mut().for_each(|(key, number)| *key = sort_key(&self.get(*number)[depth..]));
            run.sort_unstable_by_key(|&(key, _)| key);
            let ties = run.chunk_by_mut(|a, b| a.0 == b.0);
            let unfinished = ties.filter(|tie| tie.len() > 1 && tie[0].0 as u8 > 7);
            unsorted.extend(unfinished.map(|tie| (tie, depth + 7)));
        }
        numbers.iter_mut().zip(keyed).for_each(|(number, (_, sorted))| *number = sorted);
    }
}

/// Packs the first seven bytes, then the length capped at eight.
#[inline]
fn sort_key(text: &[u8]) -> u64 {
    if let Some(first) = text.first_chunk() {
        return u64::from_be_bytes(*first) & !0xff | 8;
    }
    let shifted =
        text.iter().zip((1..8).rev()).map(|(&byte, position)| u64::from(byte) << (8 * position));
    shifted.sum::<u64>() | text.len() as u64
}

/// Interns (owner, text) pairs, numbering them from zero.
#[derive(Default)]
pub(super) struct Dictionary {
    /// Each entry's number and hash. Storing the hash avoids reading the texts on resize.
    table: HashTable<(u32, u32)>,
    hasher: RandomState,
    owners: Vec<u32>,
    texts: TextList,
}

/// A dictionary sorted by owner, then by text.
pub(super) struct SortedDictionary {
    pub(super) texts: TextList,
    pub(super) order: Vec<u32>,
    /// Where each owner's entries start in `order`, and then the end.
    pub(super) starts: Vec<u32>,
}

impl Dictionary {
    pub(super) fn len(&self) -> usize {
        self.owners.len()
    }

    /// Returns the entry's number, and whether it is new.
    #[inline]
    pub(super) fn intern(&mut self, owner: u32, text: &[u8]) -> (u32, bool) {
        let mut hasher = self.hasher.build_hasher();
        hasher.write_u32(owner);
        hasher.write(text);
        let hash = hasher.finish() as u32;
        let widened = |hash: u32| u64::from(hash) << 32 | u64::from(hash);
        let is_match = |&(number, entry_hash): &(u32, u32)| {
            entry_hash == hash
                && self.owners[number as usize] == owner
                && self.texts.get(number) == text
        };
        if let Some(&(number, _)) = self.table.find(widened(hash), is_match) {
            return (number, false);
        }
        let number = self.len() as u32;
        self.table.insert_unique(widened(hash), (number, hash), |&(_, hash)| widened(hash));
        self.owners.push(owner);
        self.texts.push(text);
        (number, true)
    }

    pub(super) fn into_texts(self) -> TextList {
        self.texts
    }

    pub(super) fn into_sorted(self, owner_count: usize) -> SortedDictionary {
        let Self { owners, texts, table, .. } = self;
        drop(table);
        let (starts, mut order) = counting_sort(owner_count, owners.iter().copied().zip(0..));
        for run in starts.windows(2) {
            texts.sort(&mut order[run[0] as usize..run[1] as usize]);
        }
        SortedDictionary { texts, order, starts }
    }
}

/// A stable counting sort of pairs of a key and a value. Returns where each key's values start,
/// followed by the end, and the values.
pub(super) fn counting_sort(
    key_count: usize,
    pairs: impl Iterator<Item = (u32, u32)> + Clone,
) -> (Vec<u32>, Vec<u32>) {
    let mut starts = vec![0; key_count + 1];
    pairs.clone().for_each(|(key, _)| starts[key as usize + 1] += 1);
    // Store each key's start one slot to the right. Filling advances it to the key's end, which is
    // the next key's start.
    let mut total = 0;
    for start in &mut starts {
        total += std::mem::replace(start, total);
    }
    let mut values = vec![0; total as usize];
    pairs.for_each(|(key, value)| {
        let next = &mut starts[key as usize + 1];
        values[*next as usize] = value;
        *next += 1;
    });
    (starts, values)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn texts_sort_bytewise_despite_common_prefixes() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut list = TextList::default();
        for _ in 0..3000 {
            let mut text = vec![0; random.usize(..24)];
            text.extend((0..random.usize(..4)).map(|_| [0, 1, 255][random.usize(..3)]));
            list.push(&text);
        }
        let mut numbers: Vec<u32> = (0..3000).collect();
        list.sort(&mut numbers);
        assert!(numbers.is_sorted_by_key(|&number| list.get(number)));
        numbers.sort_unstable();
        assert!(numbers.into_iter().eq(0..3000));
    }
}
