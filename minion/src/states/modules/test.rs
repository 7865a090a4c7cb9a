//! The `test` states, which the engine has.

use brine_states::{StateDef, test_states};

use crate::exec::BlockingContext;
use crate::states::table::Declared;

const STATES: &[StateDef<BlockingContext>] = &test_states();

inventory::submit!(Declared(STATES));
