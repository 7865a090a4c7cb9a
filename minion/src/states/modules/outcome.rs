//! The outcome of a state that has found one change to make.

use anyhow::Result;
use brine_states::Outcome;
use brine_wire::value::{Map, Value};

use crate::states::table::Context;

/// Makes the change, except in test mode. `apply` returns the state's changes, and the comment is
/// `subject`, a form of "to be" and `done`.
pub(super) fn change(
    context: &Context<'_>,
    subject: &str,
    done: &str,
    apply: &dyn Fn() -> Result<Value>,
) -> Result<Outcome> {
    Ok(match context.test {
        true => Outcome::would_change(format!("{subject} would be {done}"), Map::new()),
        false => Outcome::changed(format!("{subject} was {done}"), apply()?),
    })
}
