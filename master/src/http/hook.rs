//! `/hook`: turns a request into an event, as salt-api does.

use axum::Router;
use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use brine_access::{Origin, Principal, Via, Who};
use brine_wire::value::{Map, Value};

use super::body::Format;
use super::caller::{self, Address, Caller};
use super::error::HttpError;
use super::settings::ApiSettings;
use super::state::Http;
use crate::api::hook::Hook;
use crate::api::request::Request;

const MAX_BODY_BYTES: usize = 1 << 20;

/// A header with one of these in its name may be a credential, and is left out of the event.
const CREDENTIAL_WORDS: &str = "api-key api_key apikey assertion auth cookie credential hmac jwt password secret signature token";

/// Headers that identify a delivery. They are not chosen for deduplication, and GitLab's is shared
/// by the hooks that one event leads to, so they count only with the same path and body.
const DELIVERY_HEADERS: [&str; 2] = ["x-github-delivery", "x-gitlab-event-uuid"];

/// The name of the sender under `webhook_disable_auth`.
const ANONYMOUS: &str = "*";

pub(super) fn routes(settings: &ApiSettings) -> Router<Http> {
    Router::new()
        .route(&settings.webhook_url, post(hook))
        .route(&format!("{}/{{*path}}", settings.webhook_url), post(hook))
}

async fn hook(
    State(http): State<Http>,
    path: Option<Path<String>>,
    parts: Parts,
    body: Bytes,
) -> Result<Response, HttpError> {
    let path = path.map(|Path(path)| path).unwrap_or_default();
    let path = Vec::from_iter(path.split('/').filter(|segment| !segment.is_empty())).join("/");
    let principal = sender(&path, &parts, &body, &http).await?;
    if body.len() > MAX_BODY_BYTES {
        let why = "a hook's body may have 1 MiB at most";
        return Err(HttpError::new(StatusCode::PAYLOAD_TOO_LARGE, "limit", why));
    }
    let post = match Format::of(&parts.headers)?.parse(body.clone()).await? {
        Value::Null => Map::new().into(),
        post => post,
    };
    let hook = Hook {
        key: key(&parts.headers, &path, &body)?,
        headers: shown_headers(&parts.headers),
        body: String::from_utf8_lossy(&body).into_owned(),
        post,
        path,
    };
    http.client.send::<()>(principal, Request::Hook(hook.into())).only_item().await?;
    Ok(([(header::CONTENT_TYPE, "application/json")], r#"{"success": true}"#).into_response())
}

/// A path that the settings define takes only its own secret, so that a rule can trust its tag.
async fn sender(
    path: &str,
    parts: &Parts,
    body: &[u8],
    http: &Http,
) -> Result<Principal, HttpError> {
    let Address(from) = Address::of(parts);
    let as_hook = |name: &str| {
        Principal::new(Who::Hook { name: name.into() }, Via::Hook, Origin::Address(from))
    };
    match http.settings.webhooks.find(path) {
        Some((name, webhook)) => {
            if let Err(why) = webhook.verify(&parts.headers, body) {
                http.client.record_stranger(&format!("{name}: {why}"), Via::Hook, from);
                return Err(HttpError::stranger(why));
            }
            let principal =
                Principal { limits: Vec::from_iter(webhook.perms.clone()), ..as_hook(name) };
            if webhook.has_secret() {
                caller::protect(parts, &principal)?;
            }
            Ok(principal)
        }
        None if http.settings.webhook_disable_auth => Ok(as_hook(ANONYMOUS)),
        None => {
            let principal = Caller::required(parts, http).await?.session.principal;
            Ok(Principal { via: Via::Hook, ..principal })
        }
    }
}

fn key(headers: &HeaderMap, path: &str, body: &[u8]) -> Result<Option<String>, HttpError> {
    if headers.contains_key("idempotency-key") {
        let key = caller::text(headers, "idempotency-key");
        let key = key.ok_or_else(|| HttpError::usage("Idempotency-Key is empty or not ASCII"))?;
        return Ok(Some(key.into()));
    }
    let delivery = DELIVERY_HEADERS.iter().find_map(|name| caller::text(headers, name));
    Ok(delivery.map(|id| format!("{id}\n{path}\n{}", blake3::hash(body))))
}

/// The headers without credentials, named as salt-api names them: `X-Github-Event`.
fn shown_headers(headers: &HeaderMap) -> Map {
    let is_credential = |name: &str| CREDENTIAL_WORDS.split(' ').any(|word| name.contains(word));
    let capitalize = |word: &str| {
        let (first, rest) = word.split_at(word.len().min(1));
        first.to_ascii_uppercase() + rest
    };
    let names = headers.keys().filter(|name| !is_credential(name.as_str()));
    let shown = names.map(|name| {
        let values = headers.get_all(name).iter().map(|it| String::from_utf8_lossy(it.as_bytes()));
        let mut value = Vec::from_iter(values).join(", ");
        if *name == header::REFERER {
            value = brine_runtime::url::redact(&value);
        }
        (Vec::from_iter(name.as_str().split('-').map(capitalize)).join("-"), value.into())
    });
    shown.collect()
}
