//! What `netapi_enable_clients` means under `/v1`.

use axum::http::StatusCode;

use super::error::HttpError;
use super::settings::{ApiSettings, ClientKind};
use crate::api::request::{Request, RunRequest};
use crate::automation::runs::Control;

/// If the setting lists any client, then jobs, runners and keys each need one of their own there.
/// Otherwise `/v1` would open what an operator had kept from HTTP.
pub(super) fn check(settings: &ApiSettings, request: &Request) -> Result<(), HttpError> {
    use ClientKind::{
        Local, LocalAsync, LocalBatch, LocalSubset, Runner, RunnerAsync, Wheel, WheelAsync,
    };
    let (name, kinds): (_, &[ClientKind]) = match request {
        Request::Job { .. } | Request::Rollout { .. } => {
            ("local", &[Local, LocalAsync, LocalBatch, LocalSubset])
        }
        Request::Run { .. }
        | Request::RunAsync(_)
        | Request::StartRun(_)
        | Request::Runs(RunRequest::Control(_, Control::Resume)) => {
            ("runner", &[Runner, RunnerAsync])
        }
        Request::ChangeKeys(..) | Request::ConfirmKeys => ("wheel", &[Wheel, WheelAsync]),
        _ => return Ok(()),
    };
    if settings.clients.is_empty() || kinds.iter().any(|kind| settings.clients.contains(kind)) {
        return Ok(());
    }
    let why = format!("the master's netapi_enable_clients does not have {name}");
    Err(HttpError::new(StatusCode::FORBIDDEN, "denied", why))
}
