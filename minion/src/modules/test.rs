//! `test.*`

use std::time::Duration;

use anyhow::{Context, Result};
use brine_runtime::arguments::{Keywords, Rest};
use brine_runtime::function::{Function, Return};
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use crate::exec::{CallContext, functions};

functions! {
    impl Arg, Echo, False, Ping, Sleep, True, Version;
}

#[derive(Deserialize)]
struct Ping {}

impl Function<CallContext, Return> for Ping {
    const NAME: &str = "test.ping";
    const HELP: &str = "Returns True, to show that the minion responds.";

    async fn run(self, _: CallContext) -> Result<Return> {
        Ok(Return::ok(true))
    }
}

#[derive(Deserialize)]
struct Echo {
    text: Value,
}

impl Function<CallContext, Return> for Echo {
    const NAME: &str = "test.echo";
    const HELP: &str = "Returns its argument.";

    async fn run(self, _: CallContext) -> Result<Return> {
        Ok(Return::ok(self.text))
    }
}

#[derive(Deserialize)]
struct Arg {
    args: Rest,
    kwargs: Keywords,
}

impl Function<CallContext, Return> for Arg {
    const NAME: &str = "test.arg";
    const HELP: &str = "Returns its arguments as they were parsed.";

    async fn run(self, _: CallContext) -> Result<Return> {
        let args = Vec::from_iter(self.args.0.into_iter().map(|argument| argument.value));
        let kwargs = self.kwargs.0.into_iter().map(|(name, argument)| (name, argument.value));
        Ok(Return::ok(json!({"args": args, "kwargs": Map::from_iter(kwargs)})))
    }
}

#[derive(Deserialize)]
struct Sleep {
    length: f64,
}

impl Function<CallContext, Return> for Sleep {
    const NAME: &str = "test.sleep";
    const HELP: &str = "Waits for a number of seconds, then returns True.";

    async fn run(self, _: CallContext) -> Result<Return> {
        let length = Duration::try_from_secs_f64(self.length).ok();
        tokio::time::sleep(length.context("`length` must be a number of seconds, 0 or more")?)
            .await;
        Ok(Return::ok(true))
    }
}

#[derive(Deserialize)]
struct Version {}

impl Function<CallContext, Return> for Version {
    const NAME: &str = "test.version";
    const HELP: &str = "Returns the minion's release of Brine.";

    async fn run(self, _: CallContext) -> Result<Return> {
        Ok(Return::ok(brine_runtime::RELEASE))
    }
}

#[derive(Deserialize)]
struct True {}

impl Function<CallContext, Return> for True {
    const NAME: &str = "test.true";
    const HELP: &str = "Returns True.";

    async fn run(self, _: CallContext) -> Result<Return> {
        Ok(Return::ok(true))
    }
}

#[derive(Deserialize)]
struct False {}

impl Function<CallContext, Return> for False {
    const NAME: &str = "test.false";
    const HELP: &str = "Returns False.";

    async fn run(self, _: CallContext) -> Result<Return> {
        Ok(Return::ok(false))
    }
}
