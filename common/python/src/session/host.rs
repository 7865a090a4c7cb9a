//! What Python can ask of the program that runs it.

use std::ffi::OsString;

use anyhow::{Result, bail};
use brine_runtime::function::Return;
use brine_wire::Call;
use brine_wire::value::{Map, Value};

use super::Session;
use crate::function::Kind;

/// The minion or the master, for the length of one request. Its methods are called on the thread
/// that made the request, and may block. Python sees an error as a `CommandExecutionError`.
pub trait Host {
    /// Fails if the job was cancelled or has timed out. It is polled while Python runs, and a
    /// failure kills the worker.
    fn check_cancelled(&self) -> Result<()>;

    /// Whether Brine itself implements the function. It must not use Python.
    fn has_builtin(&self, kind: Kind, name: &str) -> bool;

    fn builtin_names(&self, kind: Kind) -> Vec<String>;

    /// Whether the settings forbid the function, whoever implements it.
    fn is_disabled(&self, _kind: Kind, _name: &str) -> bool {
        false
    }

    /// Whether Python is refused writing files, starting programs and opening connections. It makes
    /// the [`request`](Self::request) `withhold` for each. This must not change within a session.
    fn is_read_only(&self) -> bool {
        false
    }

    /// Calls Brine's own execution function or runner, even if a custom one overrides it.
    ///
    /// Any Python that the function needs must run in `nested`, which uses the calling worker and
    /// so has its `__context__`.
    fn call(&self, nested: &Session, kind: Kind, call: &Call) -> Result<Return>;

    /// Calls Brine's own state function, and returns its `name`, `result`, `changes` and `comment`.
    /// `test` is the caller's `__opts__['test']`, which it may have changed.
    fn call_state(&self, _nested: &Session, call: &Call, _test: bool) -> Result<Value> {
        bail!("the state {} cannot be called here", call.function)
    }

    fn grains(&self) -> Result<Map>;

    fn pillar(&self) -> Result<Map>;

    fn opts(&self) -> Result<Map>;

    /// A number that changes whenever the grains, the pillar or the options do. Python fetches each
    /// at its first use, and again only after a change. This is called for every message.
    fn data_version(&self) -> u64 {
        0
    }

    /// The value of `__running__` or `__lowstate__`, which are too large to send with every state.
    fn variable(&self, _name: &str) -> Option<Value> {
        None
    }

    /// The environment variables that differ from this process's. `None` unsets one.
    fn environment(&self) -> Vec<(OsString, Option<OsString>)> {
        Vec::new()
    }

    /// Answers `brine_worker.host.request`, for needs that only one program has.
    fn request(&self, _nested: &Session, name: &str, _argument: Value) -> Result<Value> {
        bail!("{name} is not available here")
    }
}
