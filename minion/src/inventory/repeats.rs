//! Finds an id that a source gives twice, without holding the ids in memory.
//!
//! Masters check this too. Finding it here names the lines, and keeps a bad inventory from
//! replacing the good one that an absent master is still owed.

use std::fs::{self, File};
use std::hash::BuildHasher;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use brine_common::stored;
use foldhash::quality::RandomState;

/// Marks are spread over this many parts, and one part at a time is read back and sorted.
const PARTS: usize = 64;

/// A part's marks go to disk in runs of this many.
const RUN: usize = 1024;

/// 96 bits of an id's hash above 32 bits of its line. Of twenty million ids, two share a hash once
/// in 10^14 readings, and the next reading draws other seeds.
type Mark = u128;

/// Two places that have the same id.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Repeat {
    hash: u128,
    pub(super) lines: [u32; 2],
}

pub(super) struct Repeats {
    seeds: [RandomState; 2],
    parts: Vec<Part>,
    scratch: File,
    runs: u64,
}

#[derive(Clone, Default)]
struct Part {
    marks: Vec<Mark>,
    /// Which runs of the scratch file are this part's.
    runs: Vec<u64>,
}

impl Repeats {
    pub(super) fn new(dir: &Path) -> io::Result<Self> {
        let path = dir.join(format!("{:016x}.ids", fastrand::u64(..)));
        let scratch = stored::private_file().create_new(true).open(&path)?;
        fs::remove_file(path)?;
        Ok(Self {
            seeds: Default::default(),
            parts: vec![Part::default(); PARTS],
            scratch,
            runs: 0,
        })
    }

    /// Notes an id. A repeat that is near its first place may be found at once.
    pub(super) fn add(&mut self, id: &str, line: u64) -> io::Result<Option<Repeat>> {
        let hash = self.hash(id);
        let part = &mut self.parts[hash as usize % PARTS];
        part.marks.push(hash << 32 | u128::from(u32::try_from(line).unwrap_or(u32::MAX)));
        if part.marks.len() < RUN {
            return Ok(None);
        }
        // Looking now keeps one id, given without end, from making one part too large to sort.
        let repeat = find(&mut part.marks);
        let bytes: Vec<u8> = part.marks.drain(..).flat_map(Mark::to_le_bytes).collect();
        self.scratch.write_all_at(&bytes, self.runs * bytes.len() as u64)?;
        part.runs.push(self.runs);
        self.runs += 1;
        Ok(repeat)
    }

    /// Of all repeats, the one whose second place comes first.
    pub(super) fn finish(&mut self) -> io::Result<Option<Repeat>> {
        let (mut repeats, mut bytes) = (Vec::new(), vec![0; RUN * size_of::<Mark>()]);
        for Part { mut marks, runs } in self.parts.drain(..) {
            for run in runs {
                let offset = run * bytes.len() as u64;
                self.scratch.read_exact_at(&mut bytes, offset)?;
                marks.extend(bytes.as_chunks().0.iter().map(|mark| Mark::from_le_bytes(*mark)));
            }
            repeats.extend(find(&mut marks));
        }
        Ok(repeats.into_iter().min_by_key(|repeat| repeat.lines[1]))
    }

    pub(super) fn is_of(&self, repeat: Repeat, id: &str) -> bool {
        self.hash(id) == repeat.hash
    }

    fn hash(&self, id: &str) -> u128 {
        u128::from(self.seeds[0].hash_one(id)) << 32 | u128::from(self.seeds[1].hash_one(id) as u32)
    }
}

fn find(marks: &mut [Mark]) -> Option<Repeat> {
    marks.sort_unstable();
    let same = marks.windows(2).filter(|pair| pair[0] >> 32 == pair[1] >> 32);
    same.map(|pair| Repeat { hash: pair[0] >> 32, lines: [pair[0] as u32, pair[1] as u32] })
        .min_by_key(|repeat| repeat.lines[1])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeat_is_found_however_far_apart_its_places_are() {
        let dir = tempfile::tempdir().unwrap();
        for (last, expected) in [("new", None), ("vm-7", Some([7, 100_000]))] {
            let mut repeats = Repeats::new(dir.path()).unwrap();
            for line in 1..100_000 {
                assert_eq!(repeats.add(&format!("vm-{line}"), line).unwrap(), None);
            }
            assert!(repeats.runs > 0);
            let found = repeats.add(last, 100_000).unwrap().or(repeats.finish().unwrap());
            assert_eq!(found.map(|repeat| repeat.lines), expected);
            assert!(found.is_none_or(
                |repeat| repeats.is_of(repeat, "vm-7") && !repeats.is_of(repeat, "vm-8")
            ));
        }
    }
}
