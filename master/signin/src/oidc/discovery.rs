//! Fetches and caches what a provider publishes: its endpoints and its keys.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use brine_http::Trust;
use brine_runtime::locked::Locked;
use brine_runtime::url::Url;
use jsonwebtoken::{AlgorithmFamily, DecodingKey, Header};
use serde::Deserialize;
use serde_json::Value;
use ureq::http::Response;
use ureq::{Agent, Body};

use crate::loopback::is_loopback;

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_BYTES: u64 = 1 << 20;
/// A key that the provider withdraws is accepted for this long.
const REFRESH_AFTER: Duration = Duration::from_secs(5 * 60);
/// While the provider cannot be reached, its keys are used for this long.
const MAX_AGE: Duration = Duration::from_secs(60 * 60);
/// Anyone can cause a fetch, with a token that has a wrong signature.
const MIN_INTERVAL: Duration = Duration::from_secs(2);

/// Also false for a URL that a header cannot have.
pub(super) fn is_secure(url: &str) -> bool {
    Url::split(url).filter(|_| url.bytes().all(|byte| byte.is_ascii_graphic())).is_some_and(|url| {
        url.credentials.is_none()
            && (url.scheme == "https" || url.scheme == "http" && is_loopback(&url))
    })
}

pub(super) struct Discovery {
    pub(super) agent: Agent,
    issuer: String,
    published: Mutex<Option<Arc<Published>>>,
    /// The end and the outcome of the last fetch. It is locked during a fetch.
    last_fetch: Mutex<Option<Fetch>>,
}

type Fetch = (Instant, Result<Arc<Published>, String>);

pub(super) struct Published {
    pub(super) metadata: Metadata,
    keys: Vec<Key>,
    fetched: Instant,
}

/// A provider that only issues tokens to programs has no endpoints for browsers.
#[derive(Deserialize)]
pub(super) struct Metadata {
    issuer: String,
    jwks_uri: String,
    pub(super) authorization_endpoint: Option<String>,
    pub(super) token_endpoint: Option<String>,
    pub(super) token_endpoint_auth_methods_supported: Option<Vec<String>>,
}

struct Key {
    id: Option<String>,
    algorithm: Option<String>,
    key: DecodingKey,
}

impl Discovery {
    pub(super) fn new(issuer: &str, trust: Trust<'_>) -> Result<Self> {
        let (agent, issuer) = (brine_http::agent(trust, Some(TIMEOUT))?, issuer.into());
        Ok(Self { agent, issuer, published: Mutex::default(), last_fetch: Mutex::default() })
    }

    pub(super) fn current(&self) -> Result<Arc<Published>> {
        let cached = self.published.locked().clone();
        let Some(cached) = cached.filter(|cached| cached.fetched.elapsed() < MAX_AGE) else {
            return self.refreshed();
        };
        let is_being_fetched = || self.last_fetch.try_lock().is_err();
        if cached.fetched.elapsed() < REFRESH_AFTER || is_being_fetched() {
            return Ok(cached);
        }
        Ok(self.refreshed().unwrap_or(cached))
    }

    pub(super) fn refreshed(&self) -> Result<Arc<Published>> {
        let mut last_fetch = self.last_fetch.locked();
        let recent = last_fetch.take().filter(|(ended, _)| ended.elapsed() < MIN_INTERVAL);
        let (_, outcome) = last_fetch.insert(recent.unwrap_or_else(|| {
            let outcome = self.fetch().map(Arc::new).map_err(|why| format!("{why:#}"));
            if let Ok(published) = &outcome {
                *self.published.locked() = Some(published.clone());
            }
            (Instant::now(), outcome)
        }));
        outcome.clone().map_err(|why| anyhow!(why))
    }

    fn fetch(&self) -> Result<Published> {
        let url = format!("{}/.well-known/openid-configuration", self.issuer.trim_end_matches('/'));
        let metadata: Metadata =
            serde_json::from_value(self.get(&url)?).with_context(|| format!("cannot use {url}"))?;
        ensure!(
            metadata.issuer == self.issuer,
            "the provider calls itself {:?}, which is not auth.oidc.issuer",
            metadata.issuer
        );
        let endpoints = metadata.authorization_endpoint.iter().chain(&metadata.token_endpoint);
        for endpoint in endpoints.chain([&metadata.jwks_uri]) {
            ensure!(is_secure(endpoint), "the provider's endpoint {endpoint:?} lacks https");
        }
        let set = self.get(&metadata.jwks_uri)?;
        let keys = set["keys"].as_array().context("the provider's key set has no `keys`")?;
        let keys = keys.iter().filter_map(Key::for_signatures).collect();
        Ok(Published { metadata, keys, fetched: Instant::now() })
    }

    fn get(&self, url: &str) -> Result<Value> {
        let get = || -> Result<Value> {
            let response = self.agent.get(url).header("Accept", "application/json").call()?;
            ensure!(response.status().is_success(), "the status is {}", response.status());
            read_json(response)
        };
        get().with_context(|| format!("cannot fetch {url}"))
    }
}

pub(super) fn read_json(mut response: Response<Body>) -> Result<Value> {
    let bytes = response.body_mut().with_config().limit(MAX_BYTES).read_to_vec()?;
    serde_json::from_slice(&bytes).context("the answer is not JSON")
}

impl Key {
    /// `None` for a key of another use or of an unknown kind, which a set may also have.
    fn for_signatures(jwk: &Value) -> Option<Self> {
        let text = |name: &str| jwk[name].as_str().map(String::from);
        let key = DecodingKey::from_jwk(&serde_json::from_value(jwk.clone()).ok()?).ok()?;
        (key.family() != AlgorithmFamily::Hmac && text("use").is_none_or(|it| it == "sig"))
            .then(|| Self { id: text("kid"), algorithm: text("alg"), key })
    }
}

impl Published {
    /// The keys that may have signed a token with this header.
    pub(super) fn keys_for(&self, header: &Header) -> Vec<&DecodingKey> {
        let algorithm = format!("{:?}", header.alg);
        let fits = |key: &&Key| {
            key.key.family() == header.alg.family()
                && key.algorithm.as_ref().is_none_or(|own| *own == algorithm)
                && (header.kid.is_none() || key.id == header.kid)
        };
        self.keys.iter().filter(fits).map(|key| &key.key).collect()
    }
}
