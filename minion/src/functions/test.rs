//! `test.*`

use anyhow::Result;
use brine_common::function::Function;
use serde::Deserialize;

use super::{Host, HostFunction, Return};

pub(super) const FUNCTIONS: &[HostFunction] = &[HostFunction::of::<Ping>()];

#[derive(Deserialize)]
struct Ping {}

impl Function<Host, Return> for Ping {
    const NAME: &str = "test.ping";
    const HELP: &str = "Answers True, to show that the minion is there.";

    async fn run(self, _: Host) -> Result<Return> {
        Ok(Return::ok(true))
    }
}
