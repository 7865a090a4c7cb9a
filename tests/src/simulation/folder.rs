//! A minion's simulated disk, and one process's way to it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::rc::Rc;

use fastrand::Rng;

use super::queue::{Host, SharedFile};

#[derive(Clone)]
struct Inode {
    bytes: Vec<u8>,
    synced: usize,
}

type Names = BTreeMap<String, Rc<RefCell<Inode>>>;

#[derive(Default)]
pub(super) struct Folder {
    names: RefCell<Names>,
    synced_names: RefCell<Names>,
    sync_lies: bool,
}

impl Folder {
    pub(super) fn new(sync_lies: bool) -> Self {
        Self { sync_lies, ..Self::default() }
    }

    /// What would be left after a power cut: all that was synced, and parts of the rest.
    pub(super) fn image(&self, rng: &mut Rng) -> Self {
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

/// What becomes of a process as it is about to make a system call.
pub(super) enum Fate {
    GoesOn,
    /// The call fails, perhaps half done.
    DiskFull,
    Dies,
}

#[derive(Clone)]
pub(super) struct Access(Rc<Process>);

struct Process {
    folder: Rc<Folder>,
    rng: RefCell<Rng>,
    /// It may let the rest of the world run first.
    fate: Box<dyn Fn() -> Fate>,
    dead: Cell<bool>,
}

impl Access {
    pub(super) fn new(folder: Rc<Folder>, rng: Rng, fate: impl Fn() -> Fate + 'static) -> Self {
        Self(Rc::new(Process { folder, rng: rng.into(), fate: Box::new(fate), dead: false.into() }))
    }

    pub(super) fn is_dead(&self) -> bool {
        self.0.dead.get()
    }

    fn call(&self) -> io::Result<&Folder> {
        let fate = if self.is_dead() { Fate::Dies } else { (self.0.fate)() };
        self.0.dead.set(matches!(fate, Fate::Dies));
        match fate {
            Fate::GoesOn => Ok(&self.0.folder),
            Fate::DiskFull | Fate::Dies => Err(io::ErrorKind::StorageFull.into()),
        }
    }
}

impl Host for Access {
    type File = File;

    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.call()?.names.borrow().keys().cloned().collect())
    }

    fn open(&self, name: &str) -> io::Result<Option<File>> {
        let inode = self.call()?.names.borrow().get(name).cloned();
        Ok(inode.map(|inode| File { access: self.clone(), inode }))
    }

    fn create(&self, name: &str, bytes: &[u8]) -> anyhow::Result<()> {
        let inode = Rc::new(Inode { bytes: bytes.to_vec(), synced: bytes.len() }.into());
        self.call()?.names.borrow_mut().entry(name.to_owned()).or_insert(inode);
        Ok(self.sync()?)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.call()?.names.borrow_mut().remove(name);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let folder = self.call()?;
        folder.synced_names.replace(folder.names.borrow().clone());
        Ok(())
    }

    fn random<const N: usize>(&self) -> [u8; N] {
        std::array::from_fn(|_| self.0.rng.borrow_mut().u8(..))
    }
}

pub(super) struct File {
    access: Access,
    inode: Rc<RefCell<Inode>>,
}

impl SharedFile for File {
    fn read(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        self.access.call()?;
        let bytes = &self.inode.borrow().bytes;
        let [start, end] = [range.start, range.end].map(|at| at.min(bytes.len() as u64) as usize);
        Ok(bytes[start..end].to_vec())
    }

    fn append(&self, bytes: &[u8]) -> io::Result<()> {
        let was_dead = self.access.is_dead();
        let outcome = self.access.call().map(drop);
        let written = match outcome {
            Ok(()) => bytes.len(),
            Err(_) if was_dead => 0,
            Err(_) => self.access.0.rng.borrow_mut().usize(..=bytes.len()),
        };
        self.inode.borrow_mut().bytes.extend(&bytes[..written]);
        outcome
    }

    fn sync(&self) -> io::Result<()> {
        if !self.access.call()?.sync_lies {
            let mut inode = self.inode.borrow_mut();
            inode.synced = inode.bytes.len();
        }
        Ok(())
    }
}
