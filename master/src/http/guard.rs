//! What happens to every request before and after its route: its address is checked, its body is
//! read, and its response gets the headers that protect browsers.

use std::net::{IpAddr, SocketAddr};

use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use brine_http::Connection;
use ipnet::IpNet;

use super::caller::{self, Address};
use super::error::HttpError;
use super::state::Http;
use super::uploads::Uploads;
use crate::metrics;

/// Every response has these, unless its route has set them.
const DEFAULT_HEADERS: [(&str, &str); 6] = [
    ("cache-control", "no-store"),
    ("content-security-policy", "default-src 'none'; frame-ancestors 'none'"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("x-frame-options", "DENY"),
];

/// What a page of an origin in `cors_origin` may do. It sends a token, and never the cookie.
const CORS_HEADERS: [(&str, &str); 4] = [
    ("access-control-allow-methods", "GET, POST, DELETE"),
    (
        "access-control-allow-headers",
        "Authorization, Cache-Control, Content-Type, Idempotency-Key, Last-Event-ID, X-Auth-Token, \
         X-Requested-With",
    ),
    ("access-control-max-age", "1400"),
    ("vary", "Origin"),
];

pub(super) async fn guard(
    State((http, uploads)): State<(Http, Uploads)>,
    request: Request,
    next: Next,
) -> Response {
    metrics::API_REQUESTS.inc();
    let (mut parts, body) = request.into_parts();
    let peer = parts.extensions.get::<Connection>().expect("the server adds it").address();
    let proxies = &http.settings.trusted_proxies;
    let address = Address(client_address(peer, &parts.headers, proxies));
    parts.extensions.insert(address);
    let is_proxied_tls = contains(proxies, peer)
        && caller::text(&parts.headers, "x-forwarded-proto") == Some("https");
    let is_v1 = parts.uri.path().split('/').nth(1) == Some("v1");
    let cors_origin = parts.headers.get(header::ORIGIN).cloned().filter(|origin| {
        http.settings.cors_origins.iter().any(|it| it == "*" || origin == it.as_str())
    });

    let admitted = &http.settings.authorized_ips;
    let mut response = if !admitted.is_empty() && !contains(admitted, address.0) {
        let why = "this address is not in authorized_ips";
        let error = HttpError::new(StatusCode::FORBIDDEN, "address", why);
        caller::refuse(&http, address, error).into_response()
    } else if cors_origin.is_some() && parts.method == Method::OPTIONS {
        StatusCode::NO_CONTENT.into_response()
    } else {
        match uploads.read(&parts, body, &http).await {
            Ok((bytes, _reservation)) => {
                remove_final_slash(&mut parts);
                next.run(Request::from_parts(parts, bytes.into())).await
            }
            Err(error) => ([(header::CONNECTION, "close")], error).into_response(),
        }
    };

    HttpError::render(&mut response, is_v1);
    let headers = response.headers_mut();
    add_missing(headers, &DEFAULT_HEADERS);
    if let Some(origin) = cors_origin {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        add_missing(headers, &CORS_HEADERS);
    }
    if is_proxied_tls && http.settings.disable_ssl {
        mark_cookies_secure(headers);
    }
    response
}

/// Follows `X-Forwarded-For` from its end, for as long as a trusted proxy wrote the entry. What
/// comes before that is the client's own claim.
fn client_address(peer: IpAddr, headers: &HeaderMap, proxies: &[IpNet]) -> IpAddr {
    let lines = headers.get_all("x-forwarded-for").into_iter().rev();
    let mut entries = lines.flat_map(|line| line.as_bytes().rsplit(|byte| *byte == b','));
    let parse = |entry: &[u8]| {
        let text = str::from_utf8(entry).ok()?.trim();
        text.parse::<IpAddr>().ok().or_else(|| Some(text.parse::<SocketAddr>().ok()?.ip()))
    };
    let mut address = peer;
    while contains(proxies, address)
        && let Some(forwarded) = entries.next().and_then(parse)
    {
        address = forwarded.to_canonical();
    }
    address
}

fn contains(networks: &[IpNet], address: IpAddr) -> bool {
    networks.iter().any(|network| network.contains(&address))
}

/// salt-api takes `/jobs/` for `/jobs`. The console's pages need their slash for relative links.
fn remove_final_slash(parts: &mut Parts) {
    if let Some(path) = parts.uri.path().strip_suffix('/')
        && !path.is_empty()
        && !path.starts_with("/console")
        && let query = parts.uri.query().map(|query| format!("?{query}")).unwrap_or_default()
        && let Ok(uri) = format!("{path}{query}").parse()
    {
        parts.uri = uri;
    }
}

fn add_missing(headers: &mut HeaderMap, defaults: &[(&'static str, &'static str)]) {
    for &(name, value) in defaults {
        headers.entry(name).or_insert(HeaderValue::from_static(value));
    }
}

fn mark_cookies_secure(headers: &mut HeaderMap) {
    for (_, cookie) in headers.iter_mut().filter(|(name, _)| **name == header::SET_COOKIE) {
        if let Ok(secure) = HeaderValue::try_from([cookie.as_bytes(), b"; Secure"].concat()) {
            *cookie = secure;
        }
    }
}
