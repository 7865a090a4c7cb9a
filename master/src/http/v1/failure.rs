//! The one shape of an error.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::ToSchema;

use crate::api::{ApiError, ErrorKind};
use crate::http::error::HttpError;

pub(super) type Outcome<T = Response> = Result<T, Failure>;

/// Tells a request that breaks the description (400) from one that keeps to it and still cannot be
/// understood, such as one with a malformed target (422).
pub(super) struct Failure(pub(super) HttpError);

#[derive(Serialize, ToSchema)]
#[schema(as = Error)]
pub(super) struct ErrorBody {
    #[schema(inline)]
    error: ErrorDetail,
}

#[derive(Serialize, ToSchema)]
struct ErrorDetail {
    /// For programs: `usage` (400), `stranger` (401), `denied` (403), `not_found` or `no_targets`
    /// (404), `gone` (410), `invalid` or a runner's `failed` (422), `limit` (408, 413 or 429),
    /// `internal` (500) or `unavailable` (503).
    code: String,
    /// For people.
    message: String,
}

impl Failure {
    pub(super) fn usage(message: impl ToString) -> Self {
        Self(HttpError::usage(message.to_string()))
    }

    pub(super) fn invalid(message: impl ToString) -> Self {
        Self(HttpError::new(StatusCode::UNPROCESSABLE_ENTITY, "invalid", message.to_string()))
    }

    /// For a reader of a log, what is not found is the place that its cursor names.
    pub(super) fn of_cursor(error: ApiError) -> Self {
        match error.kind {
            ErrorKind::NotFound => Self(HttpError::new(StatusCode::GONE, "gone", error.message)),
            _ => error.into(),
        }
    }

    /// A runner's own failure is its outcome, and no fault of the server.
    pub(super) fn of_runner(self) -> Self {
        match self.0.status {
            StatusCode::INTERNAL_SERVER_ERROR => {
                Self(HttpError::new(StatusCode::UNPROCESSABLE_ENTITY, "failed", self.0.message))
            }
            _ => self,
        }
    }

    /// For an answer whose status has been sent.
    pub(super) fn body(&self) -> ErrorBody {
        let (code, message) = (self.0.code.into(), self.0.message.clone());
        ErrorBody { error: ErrorDetail { code, message } }
    }
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        match error.kind {
            ErrorKind::Usage => Self::invalid(error.message),
            _ => Self(error.into()),
        }
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        ApiError::from(error).into()
    }
}

impl From<HttpError> for Failure {
    fn from(error: HttpError) -> Self {
        Self(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        self.0.into_response()
    }
}
