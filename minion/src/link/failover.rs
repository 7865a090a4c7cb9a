//! Which master is in use under `master_type: failover`.
//!
//! The service and one-shot calls must agree on that, or each would hand the same events to a master
//! of its own. So the choice is on disk. While the service runs it holds a lock on the folder, and
//! calls only follow.

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use brine_common::stored::{self, Format};
use brine_common::transport::Address;
use serde::{Deserialize, Serialize};

use crate::config::Config;

const FORMAT: Format = Format::CURRENT_MASTER;

#[derive(Debug, Clone, Copy)]
pub(super) struct Failover {
    pub(super) shuffled: bool,
    /// How often to try the first master while another is in use.
    pub(super) failback: Option<Duration>,
}

#[derive(Default, Serialize, Deserialize)]
struct Record {
    /// Shuffles the masters, together with the minion's id.
    seed: u64,
    current: Option<String>,
}

/// The masters in the order of preference, and the place where the one in use is noted.
#[derive(Clone)]
pub(super) struct Choice {
    order: Vec<Address>,
    seed: u64,
    path: PathBuf,
}

/// Where a one-shot call goes.
pub(super) struct Itinerary {
    pub(super) order: Vec<Address>,
    /// Set if it is for this call to note a change of master.
    pub(super) choice: Option<Choice>,
}

impl Failover {
    /// Starts afresh, and keeps the choice to the service for as long as the file is open.
    pub(super) fn lead(self, config: &Config) -> Result<(Choice, File)> {
        let dir = folder(config);
        stored::private_dir(&dir)?;
        let lock = File::open(&dir).and_then(|folder| folder.lock().map(|()| folder));
        let lock = lock.with_context(|| format!("cannot lock {}", dir.display()))?;
        let choice = self.choice(config, fastrand::u64(..));
        choice.save(None);
        Ok((choice, lock))
    }

    /// Begins with the master in use, or under failback with the first if no service sees to that.
    pub(super) fn follow(self, config: &Config) -> Result<Itinerary> {
        let dir = folder(config);
        stored::private_dir(&dir)?;
        let is_led = File::open(&dir).is_ok_and(|folder| folder.try_lock_shared().is_err());
        let record = FORMAT.load(&dir.join("current")).inspect_err(|error| {
            tracing::warn!("starting from the first master: {error:#}");
        });
        let Record { seed, current } = record.ok().flatten().unwrap_or_default();
        let choice = self.choice(config, seed);
        let current = choice.order.iter().position(|it| Some(it.to_string()) == current);
        let sticks = is_led || self.failback.is_none();
        let order = choice.starting_at(current.filter(|_| sticks).unwrap_or(0));
        Ok(Itinerary { order, choice: (sticks && !is_led).then_some(choice) })
    }

    fn choice(self, config: &Config, seed: u64) -> Choice {
        let mut order = config.masters.addresses.clone();
        if self.shuffled {
            let lot = |address: &Address| format!("{seed} {address} {}", config.id);
            order.sort_by_cached_key(|address| *blake3::hash(lot(address).as_bytes()).as_bytes());
        }
        Choice { order, seed, path: folder(config).join("current") }
    }
}

impl Choice {
    /// All the masters, the preferred one first.
    pub(super) fn order(&self) -> &[Address] {
        &self.order
    }

    /// All the masters, ending with this one.
    pub(super) fn after(&self, lost: &Address) -> Vec<Address> {
        self.starting_at(self.order.iter().position(|it| it == lost).map_or(0, |place| place + 1))
    }

    /// A full disk must not keep the minion from its masters, so a failure is only logged.
    pub(super) fn save(&self, current: Option<&Address>) {
        let record = Record { seed: self.seed, current: current.map(Address::to_string) };
        if let Err(error) = FORMAT.save(&self.path, &record) {
            tracing::warn!("calls may not find the master that is in use: {error:#}");
        }
    }

    fn starting_at(&self, place: usize) -> Vec<Address> {
        let mut order = self.order.clone();
        order.rotate_left(place);
        order
    }
}

fn folder(config: &Config) -> PathBuf {
    config.paths.data.join("failover")
}
