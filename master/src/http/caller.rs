//! Who sent a request: its address, its token or cookie, and the site that it came from.

use std::net::IpAddr;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri, header};
use brine_access::{Principal, Via};
use brine_http::Connection;
use brine_runtime::clock::Timestamp;

use super::error::HttpError;
use super::state::Http;
use crate::api::Session;

pub(super) const TOKEN_HEADER: &str = "x-auth-token";
const COOKIE: &str = "session_id";

/// The client's address, or the one that a trusted proxy forwarded.
#[derive(Clone, Copy)]
pub(super) struct Address(pub(super) IpAddr);

/// A request's authenticated sender.
#[derive(Clone)]
pub(super) struct Caller {
    pub(super) session: Session,
}

impl Address {
    pub(super) fn of(parts: &Parts) -> Self {
        *parts.extensions.get().expect("the guard has seen the request")
    }
}

impl FromRequestParts<Http> for Address {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, _: &Http) -> Result<Self, HttpError> {
        Ok(Self::of(parts))
    }
}

impl Caller {
    /// `None` if the request has no token and no cookie.
    pub(super) async fn of(parts: &Parts, http: &Http) -> Result<Option<Self>, HttpError> {
        let token = match (header_token(&parts.headers), cookie_value(&parts.headers, COOKIE)) {
            (Some(token), _) => token,
            (None, Some(token)) if is_same_origin(parts, http) => token,
            (None, Some(_)) => {
                let why = "a cookie does not authorise a request from another site";
                let error = HttpError::new(StatusCode::FORBIDDEN, "cross_site", why);
                return Err(refuse(http, Address::of(parts), error));
            }
            (None, None) => return Ok(None),
        };
        Self::with_token(token, parts, http).await.map(Some)
    }

    pub(super) async fn with_token(
        token: &str,
        parts: &Parts,
        http: &Http,
    ) -> Result<Self, HttpError> {
        let session = http.client.authenticate(token, Via::Http, Address::of(parts).0).await;
        let session = session.map_err(HttpError::of_credentials)?;
        protect(parts, &session.principal).map(|()| Self { session })
    }

    pub(super) async fn required(parts: &Parts, http: &Http) -> Result<Self, HttpError> {
        Self::of(parts, http).await?.ok_or_else(|| {
            let why = "there is no token; sign in at /login, and send the token in X-Auth-Token";
            refuse(http, Address::of(parts), HttpError::stranger(why))
        })
    }
}

impl FromRequestParts<Http> for Caller {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, http: &Http) -> Result<Self, HttpError> {
        Self::required(parts, http).await
    }
}

/// Keeps strangers from displacing the request's connection. Fails if the user has too many.
pub(super) fn protect(parts: &Parts, principal: &Principal) -> Result<(), HttpError> {
    let connection = parts.extensions.get::<Connection>();
    match connection.is_none_or(|it| it.protect(principal.who.account())) {
        true => Ok(()),
        false => Err(HttpError::new(
            StatusCode::TOO_MANY_REQUESTS,
            "limit",
            "this user has too many open requests and streams",
        )),
    }
}

/// Audits the refusal of a request that never reaches the master's decision.
pub(super) fn refuse(http: &Http, Address(from): Address, error: HttpError) -> HttpError {
    http.client.record_stranger(&error.message, Via::Http, from);
    error
}

/// The value of `Set-Cookie` for a new session.
pub(super) fn session_cookie(http: &Http, token: &str, session: &Session) -> HeaderValue {
    cookie(http, token, session.expire.since(Timestamp::now()).as_secs())
}

/// The value of `Set-Cookie` that removes the session's cookie.
pub(super) fn expired_cookie(http: &Http) -> HeaderValue {
    cookie(http, "", 0)
}

fn cookie(http: &Http, token: &str, seconds: u64) -> HeaderValue {
    let secure = if http.settings.disable_ssl { "" } else { "; Secure" };
    let text =
        format!("{COOKIE}={token}; Max-Age={seconds}; Path=/; HttpOnly; SameSite=Strict{secure}");
    HeaderValue::try_from(text).expect("a token is hexadecimal")
}

/// False if a browser sent the request for a page of another origin. `SameSite` is not enough,
/// since it takes other ports and sibling domains for the same site.
pub(super) fn is_same_origin(parts: &Parts, http: &Http) -> bool {
    let headers = &parts.headers;
    // Only this header is right behind a proxy that rewrites `Host`, but browsers send it only over
    // TLS or to localhost.
    if let Some(site) = headers.get("sec-fetch-site") {
        return site == "same-origin" || (site == "none" && parts.method.is_safe());
    }
    let Some(source) = headers.get(header::ORIGIN).or(headers.get(header::REFERER)) else {
        return true;
    };
    let Ok(source) = Uri::try_from(source.as_bytes()) else { return false };
    let is_own_scheme = match source.scheme_str() {
        Some("http") => http.settings.disable_ssl,
        scheme => scheme == Some("https"),
    };
    let hosts = source.authority().zip(text(headers, "host"));
    is_own_scheme && hosts.is_some_and(|(from, own)| from.as_str().eq_ignore_ascii_case(own))
}

/// A header's value, if it is ASCII and not empty.
pub(super) fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    Some(headers.get(name)?.to_str().ok()?.trim()).filter(|text| !text.is_empty())
}

/// The token in `X-Auth-Token` or `Authorization`.
pub(super) fn header_token(headers: &HeaderMap) -> Option<&str> {
    text(headers, TOKEN_HEADER).or_else(|| {
        let (scheme, token) = text(headers, "authorization")?.split_once(' ')?;
        scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())
    })
}

pub(super) fn cookie_value<'a>(headers: &'a HeaderMap, wanted: &str) -> Option<&'a str> {
    // Another application's cookie may be in any encoding.
    let lines = headers.get_all(header::COOKIE).into_iter();
    let pairs = lines.flat_map(|line| line.as_bytes().split(|byte| *byte == b';'));
    pairs
        .filter_map(|pair| str::from_utf8(pair).ok()?.trim().split_once('='))
        .find(|(name, value)| *name == wanted && !value.is_empty())
        .map(|(_, value)| value)
}
