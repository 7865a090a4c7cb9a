//! `environ.*`

use anyhow::Result;
use brine_runtime::function::{Function, Return};
use brine_wire::value::Value;
use serde::Deserialize;

use crate::exec::{CallContext, functions};

functions! {
    impl Get;
}

#[derive(Deserialize)]
struct Get {
    key: String,
    default: Option<Value>,
}

impl Function<CallContext, Return> for Get {
    const NAME: &str = "environ.get";
    const HELP: &str = "Returns a variable of the minion's environment, or the default.";

    async fn run(self, _: CallContext) -> Result<Return> {
        let found = std::env::var_os(self.key).map(|text| text.to_string_lossy().into());
        Ok(Return::ok(found.or(self.default).unwrap_or("".into())))
    }
}
