//! The tree's own Python, and Salt's loader: which code a call uses, and how calls go both ways.

mod calls;
mod catalog;
mod extensions;
pub(crate) mod grains;
mod host;

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use brine_python::{Code, Function, Kind, Session};
use brine_runtime::locked::Locked;
use brine_states::Withheld;
use brine_wire::value::Map;

pub(crate) use calls::NotAvailable;
pub(crate) use catalog::Catalog;
pub(crate) use extensions::{Extensions, KINDS};
pub(crate) use host::RunningState;

type FunctionsByName = HashMap<(Kind, String), Arc<Function>>;

/// One job's or state run's use of Python. Clones share `__context__`.
#[derive(Clone)]
pub(crate) struct Python {
    session: Session,
    mode: Mode,
    /// The functions that were found so far.
    described: Arc<Mutex<FunctionsByName>>,
    /// Changes with the grains or the pillar, outside a state run.
    version: Arc<DataVersion>,
}

#[derive(Clone)]
enum Mode {
    Normal,
    /// In `state.check`.
    ReadOnly(Arc<Withheld>),
    /// While `_grains` run, with these `__opts__`. There is no pillar yet.
    Grains(Arc<Map>),
}

/// Tells Python when to fetch the grains, the pillar and the options again. No two have the same
/// number.
pub(crate) struct DataVersion(AtomicU64);

impl DataVersion {
    pub(crate) fn new() -> Self {
        Self(Self::next().into())
    }

    pub(crate) fn change(&self) {
        self.0.store(Self::next(), Ordering::Relaxed);
    }

    fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    fn next() -> u64 {
        static LAST: AtomicU64 = AtomicU64::new(0);
        LAST.fetch_add(1, Ordering::Relaxed)
    }
}

impl Python {
    pub(crate) fn new(session: Session) -> Self {
        let version = Arc::new(DataVersion::new());
        Self { session, mode: Mode::Normal, described: Arc::default(), version }
    }

    /// Python that may call only the functions that `withheld` allows.
    pub(crate) fn read_only(session: Session, withheld: Arc<Withheld>) -> Self {
        Self { mode: Mode::ReadOnly(withheld), ..Self::new(session) }
    }

    pub(crate) fn code(&self) -> &Code {
        self.session.code()
    }

    /// Keeps `__context__` if the code is the same.
    pub(crate) fn with_code(&self, code: Code) -> Self {
        if code.id() == self.code().id() {
            return self.clone();
        }
        Self { mode: self.mode.clone(), ..Self::new(self.session.with_code(code)) }
    }

    /// Whether a custom module may replace this built-in function or state.
    pub(crate) fn may_override(&self, kind: Kind, name: &str) -> bool {
        self.code().may_provide(kind, name, true)
    }

    pub(crate) fn reload(&self) {
        self.described.locked().clear();
        self.session.reload();
    }

    /// Makes Python fetch the grains and the pillar again.
    pub(crate) fn forget_data(&self) {
        self.version.change();
    }

    pub(crate) fn withheld(&self) -> Option<&Withheld> {
        if let Mode::ReadOnly(withheld) = &self.mode { Some(withheld) } else { None }
    }

    pub(crate) fn is_collecting_grains(&self) -> bool {
        matches!(self.mode, Mode::Grains(_))
    }
}
