//! The calls that the master treats differently from others.

use brine_runtime::arguments::compound;
use brine_wire::Call;
use brine_wire::value::Value;

use super::job_events::TRIMMED;

/// The function that `brine-cp` calls.
pub(crate) const RECEIVE_PIECE: &str = "cp.recv_piece";

/// Whether no resource can run the call, so that it need not be sent to a driver.
pub(super) fn is_only_for_minions(call: &Call) -> bool {
    call.function == RECEIVE_PIECE || compound::split(call).is_some()
}

/// The arguments for events and listings. They omit a piece of a file, which every minion's return
/// event would repeat.
pub(crate) fn shown_arguments(call: &Call) -> Vec<Value> {
    let mut arguments = call.as_list();
    if call.function == RECEIVE_PIECE
        && let Some(piece) = arguments.last_mut().and_then(|keywords| keywords.get_mut("base64"))
    {
        *piece = TRIMMED.into();
    }
    arguments
}
