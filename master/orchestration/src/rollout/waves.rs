//! The sizes of waves, and how they are spread over the values of a grain.

use std::collections::BTreeMap;
use std::str::FromStr;

use anyhow::{Context, Result};

/// A number of targets, or a share of them.
#[derive(Debug, Clone, Copy)]
pub(super) enum Size {
    Count(usize),
    Percent(f64),
}

impl FromStr for Size {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let size = match text.trim().strip_suffix('%') {
            Some(share) => {
                share.parse().ok().filter(|it| (0.0..=100.0).contains(it)).map(Self::Percent)
            }
            None => text.trim().parse().ok().map(Self::Count),
        };
        size.with_context(|| {
            format!("{text:?} is neither a number of targets nor a share of them, such as 25%")
        })
    }
}

impl Size {
    /// A share is rounded down.
    pub(super) fn of(self, total: usize) -> usize {
        match self {
            Self::Count(count) => count,
            Self::Percent(percent) => (total as f64 * percent / 100.0) as usize,
        }
    }

    pub(super) fn is_zero(self) -> bool {
        match self {
            Self::Count(count) => count == 0,
            Self::Percent(percent) => percent == 0.0,
        }
    }
}

/// The size of a wave after `grown` waves have succeeded. The last size repeats.
pub(super) fn size_after(sizes: &[Size], grown: usize, total: usize) -> usize {
    sizes[grown.min(sizes.len() - 1)].of(total).clamp(1, total)
}

/// The targets, by their index, in groups that have the same value of a grain.
pub(super) struct Spread {
    group_of: Vec<usize>,
    group_sizes: Vec<usize>,
}

impl Spread {
    pub(super) fn new(values: &[String]) -> Self {
        let (mut groups, mut group_of, mut group_sizes) = (BTreeMap::new(), Vec::new(), Vec::new());
        for value in values {
            let group = *groups.entry(value).or_insert(group_sizes.len());
            if group == group_sizes.len() {
                group_sizes.push(0);
            }
            group_sizes[group] += 1;
            group_of.push(group);
        }
        Self { group_of, group_sizes }
    }

    /// Every target, in an order in which each stretch has about its share of each group.
    pub(super) fn order(&self) -> Vec<usize> {
        let mut seen = vec![0_u32; self.group_sizes.len()];
        let mut placed = Vec::new();
        for (index, &group) in self.group_of.iter().enumerate() {
            placed.push(((f64::from(seen[group]) + 0.5) / self.group_sizes[group] as f64, index));
            seen[group] += 1;
        }
        placed.sort_by(|a, b| a.0.total_cmp(&b.0));
        placed.into_iter().map(|(_, index)| index).collect()
    }

    /// Picks up to `size` of the candidates that `take` accepts. A group's share is rounded up only
    /// to fill the wave, and never to the whole group.
    pub(super) fn pick(
        &self,
        candidates: &[usize],
        size: usize,
        mut take: impl FnMut(usize) -> bool,
    ) -> Vec<usize> {
        let total = self.group_of.len();
        let (mut wave, mut is_picked) = (Vec::new(), vec![false; total]);
        let mut counts = vec![0; self.group_sizes.len()];
        for rounds_up in [false, true] {
            for &index in candidates {
                if wave.len() == size {
                    break;
                }
                let group = self.group_of[index];
                let members = self.group_sizes[group];
                let share = match rounds_up {
                    true => (members * size).div_ceil(total).min(members - 1).max(1),
                    false => members * size / total,
                };
                if !is_picked[index] && counts[group] < share && take(index) {
                    is_picked[index] = true;
                    counts[group] += 1;
                    wave.push(index);
                }
            }
        }
        wave.sort_unstable();
        wave
    }
}
