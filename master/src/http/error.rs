//! A request's failure, and its form on salt-api's routes and under `/v1`.

use axum::body::Body;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use brine_wire::value::json;

use crate::api::{ApiError, ErrorKind};

#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub(super) struct HttpError {
    pub(super) status: StatusCode,
    /// The kind of failure, for programs.
    pub(super) code: &'static str,
    pub(super) message: String,
}

impl HttpError {
    pub(super) fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into() }
    }

    pub(super) fn usage(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "usage", message)
    }

    pub(super) fn not_found(message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, "not_found", message)
    }

    /// The request has no credentials, or none that hold.
    pub(super) fn stranger(message: impl Into<String>) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, "stranger", message)
    }

    /// Converts a failure to sign in or to authenticate, for which a denial means a stranger.
    pub(super) fn of_credentials(error: ApiError) -> Self {
        match error.kind {
            ErrorKind::Denied => Self::stranger(error.message),
            _ => error.into(),
        }
    }

    /// Writes the body of a response that was made from an error.
    pub(super) fn render(response: &mut Response, is_v1: bool) {
        let Some(Self { mut status, code, message }) = response.extensions_mut().remove::<Self>()
        else {
            return;
        };
        if code == "denied" && !is_v1 {
            status = StatusCode::UNAUTHORIZED;
        }
        let body = match is_v1 {
            true => json!({"error": {"code": code, "message": message}}),
            false => json!({"status": status.as_u16(), "return": message}),
        };
        *response.status_mut() = status;
        *response.body_mut() = Body::from(body.to_string());
        let headers = response.headers_mut();
        headers.remove(header::CONTENT_LENGTH);
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        let (name, value) = match status {
            StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer"),
            StatusCode::TOO_MANY_REQUESTS => (header::RETRY_AFTER, "5"),
            _ => return,
        };
        headers.entry(name).or_insert(HeaderValue::from_static(value));
    }
}

impl From<ApiError> for HttpError {
    fn from(error: ApiError) -> Self {
        let (status, code) = match error.kind {
            ErrorKind::Denied => (StatusCode::FORBIDDEN, "denied"),
            ErrorKind::Usage => (StatusCode::BAD_REQUEST, "usage"),
            ErrorKind::NotFound => (StatusCode::NOT_FOUND, "not_found"),
            ErrorKind::NoTargets => (StatusCode::NOT_FOUND, "no_targets"),
            ErrorKind::Limit => (StatusCode::TOO_MANY_REQUESTS, "limit"),
            ErrorKind::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "limit"),
            ErrorKind::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
            ErrorKind::Other => (StatusCode::INTERNAL_SERVER_ERROR, "internal"),
        };
        Self::new(status, code, error.message)
    }
}

impl From<anyhow::Error> for HttpError {
    fn from(error: anyhow::Error) -> Self {
        ApiError::from(error).into()
    }
}

/// The body depends on the route, so [`HttpError::render`] adds it later.
impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        let mut response = self.status.into_response();
        response.extensions_mut().insert(self);
        response
    }
}
