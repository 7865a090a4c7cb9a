//! How the reactor makes requests of its own master.

use anyhow::Result;
use brine_wire::Call;
use brine_wire::value::Value;
use futures_util::future::BoxFuture;

use super::KeyReaction;
use crate::principal::Principal;

/// Runs runner and wheel reactions, and returns the reply as one value. A reply of more than
/// `max_bytes`, or any reply if that is `None`, is replaced with `VALUE_TRIMMED`.
pub(crate) trait RunnerClient: Send + Sync {
    fn runner(
        &self,
        principal: Principal,
        call: Call,
        max_bytes: Option<usize>,
    ) -> BoxFuture<'_, Result<Value>>;

    fn wheel(
        &self,
        principal: Principal,
        reaction: KeyReaction,
        max_bytes: Option<usize>,
    ) -> BoxFuture<'_, Result<Value>>;
}

/// Says whether there is a runner with this name.
pub(crate) type RunnerExists = fn(&str) -> bool;
