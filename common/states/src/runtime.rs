//! The trait through which the engine reads its inputs and acts on its target.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use brine_runtime::function::Return;
use brine_sls::render::Gpg;
use brine_sls::settings::TreeSettings;
use brine_sls::template::{Functions, PythonSource};
use brine_sls::tree::{Content, Tree};
use brine_wire::Call;
use brine_wire::minion::pillar::Revision;
use brine_wire::value::{Map, Value};

use crate::compile::Chunk;
use crate::compiled_run::CompiledRun;
use crate::state::{Outcome, StateFunction};
use crate::url::Url;
use crate::withheld::Withheld;

/// A value that only has an effect when it is dropped.
pub trait ThreadGuard {}

impl<T> ThreadGuard for T {}

/// Who implements a function or a state.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Origin {
    BuiltIn,
    /// The tree's own Python.
    Custom,
    /// Salt's loader.
    Salt,
}

/// The target of one run, with the run's inputs. The files must not change while the run lasts, and
/// the pillar only when it is reloaded. Every method may block.
pub trait Runtime: Send + Sync {
    /// Whether the run is in test mode.
    fn is_test(&self) -> bool;

    /// Fails if the run was cancelled.
    fn check_cancelled(&self) -> Result<()>;

    /// Sleeps, and fails as soon as the run is cancelled.
    fn sleep(&self, length: Duration) -> Result<()>;

    /// Lets a thread that the engine has started use the runtime, until the guard is dropped.
    fn enter_thread(&self) -> Box<dyn ThreadGuard + '_>;

    /// The variable `opts` of templates.
    fn opts(&self) -> &Map;

    fn pillar(&self) -> Arc<dyn AsRef<Map>>;

    /// Compiles the pillar again, from the same commits. On failure the pillar is unchanged.
    fn reload_pillar(&self) -> Result<()>;

    /// The git commits that the pillar was compiled from.
    fn pillar_revision(&self) -> &Revision;

    /// Must return the same `Arc` until the grains change, because templates' variables are cached
    /// with it.
    fn grains(&self) -> Result<Arc<Map>>;

    /// Makes [`grains`](Self::grains) read them again, for `reload_grains`.
    fn invalidate_grains(&self);

    /// The file environment that the run is restricted to, if any.
    fn saltenv(&self) -> Option<&str>;

    fn tree_settings(&self) -> TreeSettings;

    /// The file environments, in top file order.
    fn environments(&self) -> Vec<&str>;

    /// The git commits that an environment is served from, or `None` if it does not exist.
    fn revision(&self, environment: &str) -> Option<&Revision>;

    fn files(&self, environment: &str) -> Result<Arc<dyn Tree>>;

    /// Hints that these files will be read soon.
    fn prefetch(&self, urls: Vec<Url>);

    /// Decrypts the files that use the gpg renderer.
    fn gpg(&self) -> Gpg;

    /// `None` if there is no such execution function.
    fn function_origin(&self, name: &str) -> Option<Origin>;

    /// See [`Functions::may_override`].
    fn may_override(&self, name: &str) -> bool;

    /// The `py` renderer.
    fn run_python(&self, source: &PythonSource<'_>) -> Result<Value>;

    /// Loads Python's modules again at their next use, for `reload_modules`.
    fn reload_modules(&self);

    /// For `state.check`: runs the tree's Python without letting it change the host. `withheld`
    /// records what it was refused.
    fn read_only_python(&self, withheld: Arc<Withheld>) -> Arc<dyn Functions>;

    /// For `state.check`: the custom modules that do not load.
    fn import_failures(&self) -> Result<Vec<ImportFailure>>;

    /// A warning if the chunk's built-in state may bypass a custom execution function that Salt's
    /// state would call.
    fn bypass_warning(&self, chunk: &Chunk) -> Option<String>;

    /// Calls an execution function.
    fn call(&self, call: &Call) -> Result<Return>;

    /// Like [`call`](Self::call), for `onlyif` and `unless`. Fails if the function runs a command
    /// that does not finish.
    fn call_as_condition(&self, call: &Call) -> Result<Return>;

    /// Runs a command line in a shell, and returns whether it succeeded. Fails if it does not
    /// finish. `options` are keyword arguments of `cmd.run_all`.
    fn command_succeeds(&self, command: &str, options: &Map) -> Result<bool>;

    /// Rejects command options that would be invalid on any host.
    fn check_command_options(&self, options: &Map) -> Result<()>;

    /// Whether the directory, shell and user that these options name exist.
    fn can_satisfy_command_options(&self, options: &Map) -> bool;

    /// Whether a path given to `creates` exists on the target.
    fn path_exists(&self, path: &str) -> Result<bool>;

    /// Sends the result of a state that has `fire_event`. `name` ends the event's tag.
    fn fire_event(&self, name: &str, result: &Value) -> Result<()>;

    /// Looks up a state function. The error suggests a similar name.
    fn find_state(&self, name: &str) -> Result<Box<dyn StateFunction>>;

    /// Whether a top file's target selects the target of the run, or `None` if `match.*` decides.
    fn matches_in_top(&self, _matcher: &str, _target: &str) -> Option<Result<bool>> {
        None
    }

    /// Has another process apply the run, or returns `None` if this one applies it.
    fn apply_elsewhere(&self, _run: &CompiledRun) -> Option<Result<Return>> {
        None
    }

    /// The result of a state that has ended in an interrupted execution of this run. The state is
    /// not called again.
    fn earlier_result(&self, _tag: &str) -> Option<Value> {
        None
    }

    /// Announces a state that is about to be called, and may return another runtime for its guards,
    /// slots, function and retries. `key` is its tag, followed by `|probe` for a `prereq`'s test.
    fn for_state(&self, _key: &str) -> Result<Option<Arc<dyn Runtime>>> {
        Ok(None)
    }

    /// Sees each state's result, and may add to it.
    fn complete_result(&self, _tag: &str, _result: &mut Value) {}

    /// Calls `apply`, which runs the chunk's state function, and adds any changes and warnings that
    /// the runtime saw meanwhile to its outcome.
    fn track_effects(&self, _chunk: &Chunk, apply: &dyn Fn() -> Outcome) -> Outcome {
        apply()
    }

    /// For `state.check`: the execution functions that the chunk's state function would call.
    fn functions_called_by(&self, _chunk: &Chunk) -> Vec<String> {
        Vec::new()
    }

    /// For `state.check`: finds errors in the chunk's use of its source files. `open` opens a
    /// `salt://` URL.
    fn check_sources(&self, _chunk: &Chunk, _open: &dyn Fn(&str) -> Option<Content>) -> Result<()> {
        Ok(())
    }
}

impl dyn Runtime + '_ {
    pub(crate) fn has_function(&self, name: &str) -> bool {
        self.function_origin(name).is_some()
    }

    /// Calls a function with one positional argument, and returns its value.
    pub(crate) fn call_with(&self, function: &str, argument: &str) -> Result<Value> {
        let args = vec![Value::from(argument).into()];
        Ok(self.call(&Call { function: function.into(), args, kwargs: Vec::new() })?.value)
    }
}

/// A custom module that does not load.
pub struct ImportFailure {
    /// Such as `_modules/x.py`.
    pub file: String,
    /// The names that it might have taken.
    pub names: Vec<String>,
    pub error: String,
}
