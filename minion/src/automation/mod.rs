//! What the minion does by itself: beacons and the schedule, defined in its settings or its pillar.

pub(crate) mod beacons;
mod check;
pub(crate) mod entries;
pub(crate) mod schedule;
