//! The context of a call that is for a resource, and not for the minion itself.
//!
//! On the managing minion, such a call runs only the built-in functions that read the resource's
//! grains, its pillar and the state tree. Every other function goes to the resource.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use brine_runtime::function::Return;
use brine_sls::template::PortableFunction;
use brine_states::CompiledRun;
use brine_wire::Call;
use brine_wire::minion::resource_states::{ResourceName, StateCall};
use brine_wire::value::Map;

use super::{BlockingContext, CallContext};
use crate::resources::Backend;
use crate::resources::agent::Manager;
use crate::resources::resource::Resource;

/// The built-in functions that neither read nor change the host that they run on.
const DATA_FUNCTIONS: &str = "config.dot_vals config.get config.items config.merge config.option \
    cp.envs cp.list_master cp.list_master_dirs cp.list_master_symlinks cp.list_states \
    grains.equals grains.fetch grains.filter_by grains.get grains.has_value grains.item \
    grains.items grains.ls log.critical log.debug log.error log.exception log.info log.warning \
    match.compound match.glob match.grain match.grain_pcre match.ipcidr match.list match.pcre \
    match.pillar match.pillar_pcre pillar.revision slsutil.dir_exists slsutil.file_exists \
    slsutil.findup slsutil.path_exists";

/// The same is true of these, if their first argument is a `salt://` URL.
const TREE_FUNCTIONS: [&str; 3] = ["cp.get_file_str", "cp.hash_file", "cp.stat_file"];

pub(crate) enum ResourceSide {
    /// This process is the minion that manages the resource.
    Managed(Managed),
    /// This process is the agent on the resource.
    Agent(OnHost),
}

pub(crate) struct Managed {
    pub(crate) name: ResourceName,
    pub(crate) record: Resource,
    /// Those of its inventory, with `id` and `resource_type`.
    pub(crate) grains: Map,
    /// Whether the job's target names it by id or with `T@`.
    pub(crate) is_named: bool,
    pub(crate) backend: Arc<Backend>,
    /// Set once the call may touch the resource.
    pub(crate) remote: OnceLock<Box<dyn Remote>>,
}

pub(crate) struct OnHost {
    pub(crate) name: ResourceName,
    pub(crate) manager: Arc<Manager>,
    /// A private directory, which is removed when the agent exits.
    pub(crate) scratch: PathBuf,
}

/// Acts on a resource.
pub(crate) trait Remote: Send + Sync {
    fn has_function(&self, ctx: &CallContext, name: &str) -> bool;

    fn call(&self, ctx: &BlockingContext, call: &Call) -> Result<Return>;

    /// Applies a whole run on the resource, or returns `None` if the minion applies each state.
    fn apply(&self, _ctx: &BlockingContext, _run: &CompiledRun) -> Option<Result<Return>> {
        None
    }
}

impl CallContext {
    pub(crate) fn managed(&self) -> Option<&Managed> {
        if let ResourceSide::Managed(it) = self.resource.as_deref()? { Some(it) } else { None }
    }

    pub(crate) fn on_host(&self) -> Option<&OnHost> {
        if let ResourceSide::Agent(it) = self.resource.as_deref()? { Some(it) } else { None }
    }

    pub(crate) fn resource_name(&self) -> Option<&ResourceName> {
        self.managed().map(|it| &it.name).or(self.on_host().map(|it| &it.name))
    }
}

impl Managed {
    pub(super) fn has_function(&self, ctx: &CallContext, name: &str) -> bool {
        TREE_FUNCTIONS.contains(&name)
            || runs_on_minion(&Call { function: name.into(), ..Call::default() })
            || self.remote.get().is_none_or(|remote| remote.has_function(ctx, name))
    }

    pub(super) fn call(&self, ctx: &BlockingContext, call: &Call) -> Result<Return> {
        if runs_on_minion(call) {
            return ctx.wait(ctx.call_ctx.start_builtin(call)?);
        }
        let remote = self.remote.get().with_context(|| {
            format!(
                "a top file cannot call {} for a resource, which it may not name",
                call.function
            )
        })?;
        remote.call(ctx, call)
    }
}

/// Whether the managing minion runs this call for a resource.
pub(super) fn runs_on_minion(call: &Call) -> bool {
    let name = call.function.as_str();
    let url = call.args.first().and_then(|argument| argument.value.as_str());
    DATA_FUNCTIONS.split_whitespace().any(|known| known == name)
        || StateCall::of(call).is_some()
        || PortableFunction::all().any(|function| function.name == name)
        || TREE_FUNCTIONS.contains(&name) && url.is_some_and(|url| url.starts_with("salt://"))
}
