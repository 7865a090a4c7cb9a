//! The authorization-code flow, for browsers.
//!
//! The master stores nothing between its two steps. The browser keeps one random secret in a cookie,
//! and the state, the nonce and the PKCE verifier are all derived from it. So any member of a cluster
//! can take the callback, and only in the browser that began the flow.

use anyhow::{Context, anyhow};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use ring::digest::SHA256;

use super::Provider;
use super::discovery::read_json;
use crate::digest::{digest, random};
use crate::outcome::{Identity, Refusal};

pub struct Redirect {
    pub url: String,
    /// For a cookie that scripts and other sites cannot read or set.
    pub secret: String,
}

/// What the browser brings back.
#[derive(Default)]
pub struct Callback {
    /// From the cookie.
    pub secret: String,
    pub state: String,
    /// Empty if the provider refused.
    pub code: String,
}

fn sha256(text: &str) -> String {
    URL_SAFE_NO_PAD.encode(ring::digest::digest(&SHA256, text.as_bytes()))
}

fn derive(purpose: &str, secret: &str) -> String {
    sha256(&format!("{purpose} {secret}"))
}

fn form(pairs: &[(&str, &str)]) -> String {
    serde_urlencoded::to_string(pairs).expect("any text can be encoded")
}

impl Provider {
    pub(crate) fn redirect_uri(&self) -> Result<&str, Refusal> {
        let uri = self.settings.redirect_uri.as_deref();
        uri.ok_or_else(|| Refusal::denied("auth.oidc.redirect_uri is not set"))
    }

    pub(crate) fn start_flow(&self) -> Result<Redirect, Refusal> {
        let (redirect_uri, published) = (self.redirect_uri()?, self.discovery.current()?);
        let endpoint = published.metadata.authorization_endpoint.as_deref();
        let endpoint = endpoint.context("the provider has no authorization_endpoint")?;
        let secret = URL_SAFE_NO_PAD.encode(random());
        let mut scopes = vec!["openid"];
        scopes
            .extend(self.settings.scopes.0.iter().map(String::as_str).filter(|it| *it != "openid"));
        let query = form(&[
            ("response_type", "code"),
            ("client_id", &self.settings.client_id),
            ("redirect_uri", redirect_uri),
            ("scope", &scopes.join(" ")),
            ("state", &derive("state", &secret)),
            ("nonce", &derive("nonce", &secret)),
            ("code_challenge", &sha256(&derive("verifier", &secret))),
            ("code_challenge_method", "S256"),
        ]);
        let separator = if endpoint.contains('?') { '&' } else { '?' };
        Ok(Redirect { url: format!("{endpoint}{separator}{query}"), secret })
    }

    pub(crate) fn finish_flow(&self, callback: &Callback) -> Result<Identity, Refusal> {
        let Callback { secret, state, code } = callback;
        if secret.is_empty() || digest(&[state]) != digest(&[&derive("state", secret)]) {
            return Err(Refusal::denied(
                "this browser did not begin the sign-in, or took too long",
            ));
        }
        if code.is_empty() {
            return Err(Refusal::denied("the provider refused the sign-in"));
        }
        let client_id = &self.settings.client_id;
        let claims = self.verify(&self.redeem(code, &derive("verifier", secret))?, &[client_id])?;
        let is_for_this_client = claims.get("azp").is_none_or(|party| party == client_id);
        if claims["nonce"] != derive("nonce", secret) || !is_for_this_client {
            return Err(Refusal::denied("the token is from another sign-in"));
        }
        // An ID token often lasts minutes. It proves the sign-in, and does not limit the session.
        Ok(Identity { expires: None, ..self.identity(&claims)? })
    }

    /// Exchanges a code for an ID token.
    fn redeem(&self, code: &str, verifier: &str) -> Result<String, Refusal> {
        let (published, client_id) = (self.discovery.current()?, self.settings.client_id.as_str());
        let endpoint = published.metadata.token_endpoint.as_deref();
        let endpoint = endpoint.context("the provider has no token_endpoint")?;
        let mut fields = vec![
            ("grant_type", "authorization_code"),
            ("code", code),
            ("redirect_uri", self.redirect_uri()?),
            ("code_verifier", verifier),
        ];
        let mut request = self.discovery.agent.post(endpoint).header("Accept", "application/json");
        let methods = published.metadata.token_endpoint_auth_methods_supported.as_ref();
        let takes_basic =
            methods.is_none_or(|all| all.iter().any(|it| it == "client_secret_basic"));
        match self.settings.client_secret.as_ref().map(|secret| secret.expose()) {
            Some(secret) if takes_basic => {
                // OAuth encodes both as in a form, and then joins them with a colon.
                let joined = form(&[(client_id, secret)]).replace('=', ":");
                request =
                    request.header("Authorization", format!("Basic {}", STANDARD.encode(joined)));
            }
            Some(secret) => fields.extend([("client_id", client_id), ("client_secret", secret)]),
            None => fields.push(("client_id", client_id)),
        }
        let response =
            request.content_type("application/x-www-form-urlencoded").send(form(&fields));
        let answer = response.map_err(anyhow::Error::from).and_then(read_json);
        let answer = answer.with_context(|| format!("cannot redeem a code at {endpoint}"))?;
        match (answer["id_token"].as_str(), answer["error"].as_str()) {
            (Some(token), _) => Ok(token.into()),
            (None, Some("invalid_grant")) => Err(Refusal::denied("the provider refused the code")),
            (None, error) => {
                Err(anyhow!("{endpoint} gave no ID token: {:?}", error.unwrap_or("no error"))
                    .into())
            }
        }
    }
}
