//! A minion's simulated outbox directory, and one process's system calls on it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::rc::Rc;

use brine_outbox::queue::{QueueIo, SharedFile};
use fastrand::Rng;

#[derive(Clone)]
struct Inode {
    bytes: Vec<u8>,
    synced: usize,
}

type Names = BTreeMap<String, Rc<RefCell<Inode>>>;

#[derive(Default)]
pub(crate) struct SimDir {
    names: RefCell<Names>,
    synced_names: RefCell<Names>,
    sync_lies: bool,
}

impl SimDir {
    pub(crate) fn new(sync_lies: bool) -> Self {
        Self { sync_lies, ..Self::default() }
    }

    /// The contents after a power cut: everything that was synced, and random parts of the rest.
    pub(crate) fn after_power_cut(&self, rng: &mut Rng) -> Self {
        let (names, synced) = (self.names.borrow(), self.synced_names.borrow());
        let mut left = Names::new();
        for (name, inode) in synced.iter().chain(names.iter()) {
            if (synced.contains_key(name) && names.contains_key(name)) || rng.bool() {
                let Inode { mut bytes, synced } = inode.borrow().clone();
                bytes.truncate(rng.usize(synced..=bytes.len()));
                let hole = rng.usize(synced..=bytes.len());
                let hole = hole..rng.usize(hole..=bytes.len());
                bytes[hole].fill(0);
                left.insert(name.clone(), Rc::new(Inode { synced: bytes.len(), bytes }.into()));
            }
        }
        Self { names: left.clone().into(), synced_names: left.into(), sync_lies: self.sync_lies }
    }
}

/// What happens to a process at its next system call.
pub(crate) enum SyscallOutcome {
    Succeeds,
    /// The call fails, possibly after a partial write.
    DiskFull,
    Dies,
}

#[derive(Clone)]
pub(crate) struct SimIo(Rc<Process>);

struct Process {
    dir: Rc<SimDir>,
    rng: RefCell<Rng>,
    /// Decides the outcome of each system call. It may run the rest of the simulation first.
    next_outcome: Box<dyn Fn() -> SyscallOutcome>,
    dead: Cell<bool>,
}

impl SimIo {
    pub(crate) fn new(
        dir: Rc<SimDir>,
        rng: Rng,
        next_outcome: impl Fn() -> SyscallOutcome + 'static,
    ) -> Self {
        Self(Rc::new(Process {
            dir,
            rng: rng.into(),
            next_outcome: Box::new(next_outcome),
            dead: false.into(),
        }))
    }

    pub(crate) fn is_dead(&self) -> bool {
        self.0.dead.get()
    }

    fn syscall(&self) -> io::Result<&SimDir> {
        let outcome = if self.is_dead() { SyscallOutcome::Dies } else { (self.0.next_outcome)() };
        self.0.dead.set(matches!(outcome, SyscallOutcome::Dies));
        match outcome {
            SyscallOutcome::Succeeds => Ok(&self.0.dir),
            SyscallOutcome::DiskFull | SyscallOutcome::Dies => {
                Err(io::ErrorKind::StorageFull.into())
            }
        }
    }
}

impl QueueIo for SimIo {
    type File = File;

    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.syscall()?.names.borrow().keys().cloned().collect())
    }

    fn open(&self, name: &str) -> io::Result<Option<File>> {
        let inode = self.syscall()?.names.borrow().get(name).cloned();
        Ok(inode.map(|inode| File { io: self.clone(), inode }))
    }

    fn create(&self, name: &str, bytes: &[u8]) -> anyhow::Result<()> {
        let inode = Rc::new(Inode { bytes: bytes.to_vec(), synced: bytes.len() }.into());
        self.syscall()?.names.borrow_mut().entry(name.to_owned()).or_insert(inode);
        Ok(self.sync()?)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.syscall()?.names.borrow_mut().remove(name);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let dir = self.syscall()?;
        dir.synced_names.replace(dir.names.borrow().clone());
        Ok(())
    }

    fn random<const N: usize>(&self) -> [u8; N] {
        std::array::from_fn(|_| self.0.rng.borrow_mut().u8(..))
    }
}

pub(crate) struct File {
    io: SimIo,
    inode: Rc<RefCell<Inode>>,
}

impl SharedFile for File {
    fn read(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        self.io.syscall()?;
        let bytes = &self.inode.borrow().bytes;
        let [start, end] = [range.start, range.end].map(|at| at.min(bytes.len() as u64) as usize);
        Ok(bytes[start..end].to_vec())
    }

    fn append(&self, bytes: &[u8]) -> io::Result<()> {
        let was_dead = self.io.is_dead();
        let outcome = self.io.syscall().map(drop);
        let written = match outcome {
            Ok(()) => bytes.len(),
            Err(_) if was_dead => 0,
            Err(_) => self.io.0.rng.borrow_mut().usize(..=bytes.len()),
        };
        self.inode.borrow_mut().bytes.extend(&bytes[..written]);
        outcome
    }

    fn sync(&self) -> io::Result<()> {
        if !self.io.syscall()?.sync_lies {
            let mut inode = self.inode.borrow_mut();
            inode.synced = inode.bytes.len();
        }
        Ok(())
    }
}
