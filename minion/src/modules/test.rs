//! `test.*`

use std::time::Duration;

use anyhow::{Context, Result, bail};
use brine_runtime::arguments::{Keywords, Rest};
use brine_runtime::function::{Function, Return};
use brine_sls::tree::Content;
use brine_system::filesystem::Algorithm;
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use crate::exec::{CallContext, functions};

functions! {
    impl Arg, Echo, False, Ping, Sleep, True, Version;

    /// Returns its keyword arguments.
    async "test.kwarg"(_, kwargs: Keywords) {
        Ok(Map::from_iter(kwargs.0.into_iter().map(|(name, argument)| (name, argument.value))))
    }

    /// Returns its argument, to try an output format.
    async "test.outputter"(_, data: Value) {
        Ok(data)
    }

    /// Returns True with the retcode `code`, which is 42 by default.
    async "test.retcode"(_, code: Option<i32>) -> Return {
        Ok(Return { value: true.into(), retcode: code.unwrap_or(42) })
    }

    /// Fails with `message`.
    async "test.exception"(_, message: Option<String>) -> Return {
        bail!(message.unwrap_or_else(|| "Test Exception".into()))
    }

    /// Waits for up to `max` seconds, which is 60 by default, then returns True.
    async "test.rand_sleep"(_, max: Option<u32>) {
        tokio::time::sleep(Duration::from_secs(fastrand::u32(..=max.unwrap_or(60)).into())).await;
        Ok(true)
    }

    /// Returns the hash of a random number up to `size`. It is not fit to be a secret.
    async "test.random_hash"(_, size: Option<u64>, hash_type: Option<Algorithm>) {
        let number = fastrand::u64(..=size.unwrap_or(9_999_999_999)).to_string();
        hash_type.unwrap_or(Algorithm::Sha256).digest(&Content::Bytes(number.into_bytes().into()))
    }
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
