//! `environ.*`

use anyhow::Result;
use brine_common::function::Function;
use brine_wire::value::Value;
use serde::Deserialize;

use super::{Host, HostFunction, Return};

pub(super) const FUNCTIONS: &[HostFunction] = &[HostFunction::of::<Get>()];

#[derive(Deserialize)]
struct Get {
    key: String,
    default: Option<Value>,
}

impl Function<Host, Return> for Get {
    const NAME: &str = "environ.get";
    const HELP: &str = "Answers with a variable of the minion's environment, or the default.";

    async fn run(self, _: Host) -> Result<Return> {
        let found = std::env::var_os(self.key).map(|text| text.to_string_lossy().into());
        Ok(Return::ok(found.or(self.default).unwrap_or("".into())))
    }
}
