//! `/login`, `/logout` and `/token`.

use axum::body::Bytes;
use axum::extract::State;
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use brine_access::Via;
use brine_runtime::clock::Timestamp;
use brine_wire::value::{Value, json};

use super::answer::Accept;
use super::lowstate::Lowstate;
use crate::api::{Session, SignIn};
use crate::http::caller::{self, Address, Caller, TOKEN_HEADER};
use crate::http::error::HttpError;
use crate::http::state::Http;
use crate::http::uploads::SMALL_BYTES;

pub(super) async fn prompt(headers: HeaderMap) -> Result<Response, HttpError> {
    let answer = Accept::of(&headers)?.respond(&json!({"status": null, "return": "Please log in"}));
    Ok(([(header::WWW_AUTHENTICATE, "Session")], answer).into_response())
}

pub(super) async fn login(
    State(http): State<Http>,
    parts: Parts,
    body: Bytes,
) -> Result<Response, HttpError> {
    let accept = Accept::of(&parts.headers)?;
    let first = read_credentials(&parts, body).await?.into_iter().next().flatten();
    let credentials = first.ok_or_else(|| {
        caller::refuse(&http, Address::of(&parts), HttpError::stranger(NO_CREDENTIALS))
    })?;
    let (token, session) = sign_in(&http, credentials, &parts).await?;
    let mut response = accept.respond(&json!({"return": [{
        "token": token, "expire": seconds(session.expire), "start": seconds(session.start),
        "user": session.user, "eauth": session.eauth, "perms": session.perms,
    }]}));
    let headers = response.headers_mut();
    headers.insert(TOKEN_HEADER, HeaderValue::try_from(&token).map_err(anyhow::Error::from)?);
    // Otherwise another site could sign a browser in to an account of its choice.
    if caller::is_same_origin(&parts, &http) {
        headers.insert(header::SET_COOKIE, caller::session_cookie(&http, &token, &session));
    }
    Ok(response)
}

pub(super) async fn logout(
    State(http): State<Http>,
    caller: Caller,
    headers: HeaderMap,
) -> Result<Response, HttpError> {
    let accept = Accept::of(&headers)?;
    http.client.sign_out(&caller.session).await?;
    let answer = accept.respond(&json!({"return": "Your token has been cleared"}));
    Ok(([(header::SET_COOKIE, caller::expired_cookie(&http))], answer).into_response())
}

pub(super) async fn token(
    State(http): State<Http>,
    parts: Parts,
    body: Bytes,
) -> Result<Response, HttpError> {
    let (accept, mut tokens) = (Accept::of(&parts.headers)?, Vec::new());
    for credentials in read_credentials(&parts, body).await? {
        let credentials = credentials.ok_or_else(|| HttpError::usage(NO_CREDENTIALS))?;
        let (token, session) = sign_in(&http, credentials, &parts).await?;
        tokens.push(json!({
            "start": seconds(session.start), "expire": seconds(session.expire),
            "name": session.user, "eauth": session.eauth, "token": token,
        }));
    }
    Ok(accept.respond(&Value::Array(tokens)))
}

const NO_CREDENTIALS: &str = "signing in needs `username`, `password` and `eauth`";

async fn read_credentials(parts: &Parts, body: Bytes) -> Result<Vec<Option<SignIn>>, HttpError> {
    if body.len() > SMALL_BYTES {
        let why = format!("credentials have at most {SMALL_BYTES} bytes");
        return Err(HttpError::new(StatusCode::PAYLOAD_TOO_LARGE, "limit", why));
    }
    if body.is_empty() {
        return Ok(vec![None]);
    }
    let mut lowstates = Lowstate::read_all(&parts.headers, body).await?;
    lowstates.iter_mut().map(Lowstate::take_credentials).collect()
}

async fn sign_in(
    http: &Http,
    credentials: SignIn,
    parts: &Parts,
) -> Result<(String, Session), HttpError> {
    let signed_in = http.client.sign_in(credentials, Via::Http, Address::of(parts).0).await;
    signed_in.map_err(HttpError::of_credentials)
}

fn seconds(time: Timestamp) -> f64 {
    time.0 as f64 / 1e6
}
