//! Detects duplicate ids in a source without holding the ids in memory.
//!
//! Masters check this too. Checking here gives line numbers, and stops a bad inventory from
//! replacing a good one that an offline master still needs.

use std::fs::{self, File};
use std::hash::BuildHasher;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use brine_runtime::storage;
use foldhash::quality::RandomState;

/// Keys are hashed into this many partitions, which are read back and sorted one at a time.
const PARTITIONS: usize = 64;

/// A partition's keys are spilled to disk in runs of this many.
const RUN_LEN: usize = 1024;

/// An id's 96-bit hash in the high bits, and its line number in the low 32. With twenty million
/// ids, a collision happens once in 10^14 reads, and each read uses new seeds.
type IdKey = u128;

/// Two lines that have the same id.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Duplicate {
    hash: u128,
    pub(super) lines: [u32; 2],
}

pub(super) struct DuplicateFinder {
    seeds: [RandomState; 2],
    partitions: Vec<Partition>,
    scratch: File,
    runs: u64,
}

#[derive(Clone, Default)]
struct Partition {
    keys: Vec<IdKey>,
    /// The indexes of this partition's runs in the scratch file.
    runs: Vec<u64>,
}

impl DuplicateFinder {
    pub(super) fn new(dir: &Path) -> io::Result<Self> {
        let path = dir.join(format!("{:016x}.ids", fastrand::u64(..)));
        let scratch = storage::private_file().create_new(true).open(&path)?;
        fs::remove_file(path)?;
        Ok(Self {
            seeds: Default::default(),
            partitions: vec![Partition::default(); PARTITIONS],
            scratch,
            runs: 0,
        })
    }

    /// Adds an id. May return a duplicate early if both occurrences fall in the same run.
    pub(super) fn add(&mut self, id: &str, line: u64) -> io::Result<Option<Duplicate>> {
        let hash = self.hash(id);
        let partition = &mut self.partitions[hash as usize % PARTITIONS];
        partition.keys.push(hash << 32 | u128::from(u32::try_from(line).unwrap_or(u32::MAX)));
        if partition.keys.len() < RUN_LEN {
            return Ok(None);
        }
        // Check each run now, so that an endlessly repeated id cannot make a partition too large to
        // sort.
        let duplicate = find(&mut partition.keys);
        let bytes: Vec<u8> = partition.keys.drain(..).flat_map(IdKey::to_le_bytes).collect();
        self.scratch.write_all_at(&bytes, self.runs * bytes.len() as u64)?;
        partition.runs.push(self.runs);
        self.runs += 1;
        Ok(duplicate)
    }

    /// Returns the duplicate whose second occurrence is earliest, if there is one.
    pub(super) fn finish(&mut self) -> io::Result<Option<Duplicate>> {
        let (mut duplicates, mut bytes) = (Vec::new(), vec![0; RUN_LEN * size_of::<IdKey>()]);
        for Partition { mut keys, runs } in self.partitions.drain(..) {
            for run in runs {
                let offset = run * bytes.len() as u64;
                self.scratch.read_exact_at(&mut bytes, offset)?;
                keys.extend(bytes.as_chunks().0.iter().map(|key| IdKey::from_le_bytes(*key)));
            }
            duplicates.extend(find(&mut keys));
        }
        Ok(duplicates.into_iter().min_by_key(|duplicate| duplicate.lines[1]))
    }

    pub(super) fn matches(&self, duplicate: Duplicate, id: &str) -> bool {
        self.hash(id) == duplicate.hash
    }

    fn hash(&self, id: &str) -> u128 {
        u128::from(self.seeds[0].hash_one(id)) << 32 | u128::from(self.seeds[1].hash_one(id) as u32)
    }
}

fn find(keys: &mut [IdKey]) -> Option<Duplicate> {
    keys.sort_unstable();
    let same = keys.windows(2).filter(|pair| pair[0] >> 32 == pair[1] >> 32);
    same.map(|pair| Duplicate { hash: pair[0] >> 32, lines: [pair[0] as u32, pair[1] as u32] })
        .min_by_key(|duplicate| duplicate.lines[1])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duplicate_is_found_however_far_apart_its_lines_are() {
        let dir = tempfile::tempdir().unwrap();
        for (last, expected) in [("new", None), ("vm-7", Some([7, 100_000]))] {
            let mut duplicates = DuplicateFinder::new(dir.path()).unwrap();
            for line in 1..100_000 {
                assert_eq!(duplicates.add(&format!("vm-{line}"), line).unwrap(), None);
            }
            assert!(duplicates.runs > 0);
            let found = duplicates.add(last, 100_000).unwrap().or(duplicates.finish().unwrap());
            assert_eq!(found.map(|duplicate| duplicate.lines), expected);
            assert!(found.is_none_or(|duplicate| duplicates.matches(duplicate, "vm-7")
                && !duplicates.matches(duplicate, "vm-8")));
        }
    }
}
