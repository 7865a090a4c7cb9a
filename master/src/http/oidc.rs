//! The two routes through which a browser signs in at an OpenID Connect provider.

use axum::Router;
use axum::extract::{RawQuery, State};
use axum::http::{HeaderMap, header};
use axum::response::{Html, IntoResponse, Redirect, Response};
use axum::routing::get;
use brine_signin::Callback;
use serde::Deserialize;

use super::caller::{Address, cookie_value, session_cookie};
use super::error::HttpError;
use super::state::Http;

/// How long a user may take at the provider.
const FLOW_SECONDS: u32 = 15 * 60;

/// A redirect would continue the provider's navigation, in which the browser withholds the
/// session's cookie. A page begins a navigation of this site.
const SIGNED_IN: &str = "<!DOCTYPE html>\n<html lang=en><meta http-equiv=refresh content='0; url=/'>\
                         <title>Brine</title><p>You are signed in. <a href='/'>Continue</a>\n";

pub(super) fn routes() -> Router<Http> {
    Router::new().route("/login/oidc", get(start)).route("/login/oidc/callback", get(finish))
}

/// The cookie that ties the callback to the browser that began the flow.
struct FlowCookie {
    name: &'static str,
    secure: &'static str,
}

impl FlowCookie {
    fn of(http: &Http) -> Result<Self, HttpError> {
        let why = "browsers cannot sign in with OpenID Connect; see auth.oidc.redirect_uri";
        let url = http.client.oidc_callback_url().ok_or_else(|| HttpError::not_found(why))?;
        Ok(match url.starts_with("https:") {
            // The prefix keeps a sibling domain from planting its own flow's cookie.
            true => Self { name: "__Host-oidc_flow", secure: "; Secure" },
            false => Self { name: "oidc_flow", secure: "" },
        })
    }

    /// `Lax`, since the browser comes back from another site.
    fn set(&self, secret: &str, seconds: u32) -> String {
        let Self { name, secure } = self;
        format!("{name}={secret}; Max-Age={seconds}; Path=/; HttpOnly; SameSite=Lax{secure}")
    }
}

async fn start(State(http): State<Http>, Address(from): Address) -> Result<Response, HttpError> {
    let cookie = FlowCookie::of(&http)?;
    let flow = http.client.start_oidc(from).await.map_err(HttpError::of_credentials)?;
    let headers = [(header::SET_COOKIE, cookie.set(&flow.secret, FLOW_SECONDS))];
    Ok((headers, Redirect::to(&flow.url)).into_response())
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Parameters {
    state: String,
    code: String,
}

async fn finish(
    State(http): State<Http>,
    Address(from): Address,
    RawQuery(query): RawQuery,
    headers: HeaderMap,
) -> Result<Response, HttpError> {
    let cookie = FlowCookie::of(&http)?;
    let Parameters { state, code } =
        serde_urlencoded::from_str(&query.unwrap_or_default()).unwrap_or_default();
    let secret = cookie_value(&headers, cookie.name).unwrap_or_default().to_owned();
    let signed_in = http.client.finish_oidc(Callback { secret, state, code }, from).await;
    let (token, session) = signed_in.map_err(HttpError::of_credentials)?;
    let headers = [(header::SET_COOKIE, cookie.set("", 0))];
    let mut response = (headers, Html(SIGNED_IN)).into_response();
    response.headers_mut().append(header::SET_COOKIE, session_cookie(&http, &token, &session));
    Ok(response)
}
