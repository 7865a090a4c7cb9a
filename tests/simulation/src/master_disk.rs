//! A master's simulated disk, which loses and tears the writes that were not synced.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use fastrand::Rng;
use redb::{BackendError, StorageBackend};

const SECTOR_BYTES: usize = 512;

#[derive(Debug, Clone, Default)]
pub(crate) struct Volume(Arc<Mutex<State>>);

#[derive(Debug, Default)]
pub(crate) struct State {
    bytes: Vec<u8>,
    /// The offset and previous contents of each sector written since the last sync, in order.
    undo: Vec<(usize, Vec<u8>)>,
    /// The process dies after this many more writes and syncs, and all later ones fail.
    pub(crate) dies_in: Option<u32>,
    pub(crate) sync_lies: bool,
}

impl Volume {
    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    /// Randomly reverts unsynced sectors to earlier contents. With `sync_lies` it reverts them all,
    /// which leaves a consistent but stale file.
    pub(crate) fn cut_power(&self, rng: &mut Rng) {
        let State { bytes, undo, sync_lies, .. } = &mut *self.state();
        let share = if *sync_lies { 1.0 } else { rng.f32() * 1.5 };
        for (offset, before) in undo.drain(..).rev().filter(|_| rng.f32() < share) {
            bytes.resize(bytes.len().max(offset + before.len()), 0);
            bytes[offset..][..before.len()].copy_from_slice(&before);
        }
    }

    fn begin_write(&self) -> io::Result<MutexGuard<'_, State>> {
        let mut state = self.state();
        if let Some(left) = &mut state.dies_in {
            *left = left.checked_sub(1).ok_or_else(|| io::Error::other("the process is dead"))?;
        }
        Ok(state)
    }
}

impl StorageBackend for Volume {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.state().bytes.len() as u64)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        out.copy_from_slice(&self.state().bytes[offset as usize..][..out.len()]);
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        let (State { bytes, undo, .. }, len) = (&mut *self.begin_write()?, len as usize);
        match len.checked_sub(bytes.len()) {
            Some(added) => bytes.extend_from_slice(&vec![0; added]),
            None => undo.push((len, bytes.split_off(len))),
        }
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        let mut state = self.begin_write()?;
        if !state.sync_lies {
            state.undo.clear();
        }
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        let State { bytes, undo, .. } = &mut *self.begin_write()?;
        for (index, sector) in data.chunks(SECTOR_BYTES).enumerate() {
            let offset = offset as usize + index * SECTOR_BYTES;
            let target = &mut bytes[offset..][..sector.len()];
            undo.push((offset, target.to_vec()));
            target.copy_from_slice(sector);
        }
        Ok(())
    }
}
