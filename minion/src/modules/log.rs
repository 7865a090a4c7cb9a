//! `log.*`: writes to the minion's log, usually from a template.

use anyhow::Result;
use brine_runtime::function::Function;
use brine_runtime::python;
use brine_wire::value::Value;
use serde::Deserialize;

use super::{CallContext, HostFunction, Return};

macro_rules! levels {
    ($($type:ident $name:literal $level:ident),*) => {
        pub(super) const FUNCTIONS: &[HostFunction] = &[$(HostFunction::of::<$type>()),*];

        $(
            #[derive(Deserialize)]
            struct $type {
                message: Value,
            }

            impl Function<CallContext, Return> for $type {
                const NAME: &str = $name;
                const HELP: &str = concat!("Logs a message at the level ", stringify!($level), ".");

                async fn run(self, _: CallContext) -> Result<Return> {
                    tracing::$level!("{}", python::text(&self.message));
                    Ok(Return::ok(true))
                }
            }
        )*
    };
}

levels!(
    Critical "log.critical" error,
    Debug "log.debug" debug,
    Error "log.error" error,
    Exception "log.exception" error,
    Info "log.info" info,
    Warning "log.warning" warn
);
