//! Tracks the current master under `master_type: failover`.
//!
//! The daemon and one-shot calls must agree on it, or they would deliver the same events to
//! different masters. So the selection is stored on disk. A running daemon holds a lock on the
//! directory, and calls then only read the selection.

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use brine_runtime::storage::{self, Format};
use brine_transport::Address;
use serde::{Deserialize, Serialize};

use super::Masters;

const FORMAT: Format = Format::CURRENT_MASTER;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Failover {
    pub(crate) shuffled: bool,
    /// How often to try the first master while another is in use.
    pub(crate) failback: Option<Duration>,
}

#[derive(Default, Serialize, Deserialize)]
struct StoredSelection {
    /// Seeds the shuffle of the masters, together with the minion's id.
    seed: u64,
    current: Option<String>,
}

/// The masters in order of preference, and the file that records the current one.
#[derive(Clone)]
pub(crate) struct MasterSelection {
    order: Vec<Address>,
    seed: u64,
    path: PathBuf,
}

/// The order in which a one-shot call tries the masters.
pub(crate) struct MasterOrder {
    pub(crate) order: Vec<Address>,
    /// Set if this call is responsible for recording a change of master.
    pub(crate) selection: Option<MasterSelection>,
}

impl Failover {
    /// Resets the selection, and reserves it for the daemon while the returned file is open.
    pub(crate) fn acquire(self, masters: &Masters) -> Result<(MasterSelection, File)> {
        let dir = failover_dir(masters);
        storage::private_dir(&dir)?;
        let lock =
            storage::lock_dir(&dir).with_context(|| format!("cannot lock {}", dir.display()))?;
        let selection = self.selection(masters, fastrand::u64(..));
        selection.save(None);
        Ok((selection, lock))
    }

    /// Starts with the current master. With failback and no daemon to perform it, starts with the
    /// first master instead.
    pub(crate) fn order_for_call(self, masters: &Masters) -> Result<MasterOrder> {
        let dir = failover_dir(masters);
        storage::private_dir(&dir)?;
        let daemon_holds_lock = File::open(&dir).is_ok_and(|file| file.try_lock_shared().is_err());
        let record = FORMAT.load(&dir.join("current")).inspect_err(|error| {
            tracing::warn!("starting from the first master: {error:#}");
        });
        let StoredSelection { seed, current } = record.ok().flatten().unwrap_or_default();
        let selection = self.selection(masters, seed);
        let current = selection.order.iter().position(|it| Some(it.to_string()) == current);
        let is_sticky = daemon_holds_lock || self.failback.is_none();
        let order = selection.starting_at(current.filter(|_| is_sticky).unwrap_or(0));
        Ok(MasterOrder { order, selection: (is_sticky && !daemon_holds_lock).then_some(selection) })
    }

    fn selection(self, masters: &Masters, seed: u64) -> MasterSelection {
        let mut order = masters.addresses.clone();
        if self.shuffled {
            let sort_key = |address: &Address| format!("{seed} {address} {}", masters.minion);
            order.sort_by_cached_key(|address| {
                *blake3::hash(sort_key(address).as_bytes()).as_bytes()
            });
        }
        MasterSelection { order, seed, path: failover_dir(masters).join("current") }
    }
}

impl MasterSelection {
    /// All the masters, the preferred one first.
    pub(crate) fn order(&self) -> &[Address] {
        &self.order
    }

    /// All the masters, starting after `lost` and ending with it.
    pub(crate) fn order_after(&self, lost: &Address) -> Vec<Address> {
        self.starting_at(self.order.iter().position(|it| it == lost).map_or(0, |index| index + 1))
    }

    /// Records the current master. A failure is only logged, since a full disk must not prevent
    /// connecting.
    pub(crate) fn save(&self, current: Option<&Address>) {
        let record = StoredSelection { seed: self.seed, current: current.map(Address::to_string) };
        if let Err(error) = FORMAT.save(&self.path, &record) {
            tracing::warn!("calls may not find the master that is in use: {error:#}");
        }
    }

    fn starting_at(&self, index: usize) -> Vec<Address> {
        let mut order = self.order.clone();
        order.rotate_left(index);
        order
    }
}

fn failover_dir(masters: &Masters) -> PathBuf {
    masters.paths.data.join("failover")
}
