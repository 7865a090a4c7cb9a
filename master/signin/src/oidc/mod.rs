//! Users of an OpenID Connect provider, who present a token that it has signed.

mod discovery;
mod flow;

use std::path::PathBuf;

use anyhow::Result;
use brine_http::Trust;
use brine_runtime::clock::Timestamp;
use brine_runtime::config::{OneOrMany, Secret, Settings};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{AlgorithmFamily, Header, Validation};
use serde_json::Value;

use self::discovery::{Discovery, Published, is_secure};
pub use self::flow::{Callback, Redirect};
use crate::outcome::{Identity, Refusal, check_name};
use crate::section::section;

const MAX_TOKEN_BYTES: usize = 32 << 10;

section! {
    "auth.oidc.", struct OidcSettings {
        /// The URL of the OpenID Connect provider for `eauth: oidc`, as its tokens have it in `iss`.
        issuer: String = String::new(),
        /// The master's id at the provider. A token must have it as an audience.
        client_id: String = String::new(),
        /// The master's secret at the provider, for browsers' sign-ins. A public client has none.
        client_secret: Option<Secret> = None,
        /// Further audiences that a token may have instead of client_id.
        audiences: Vec<String> = Vec::new(),
        /// The URL of /login/oidc/callback as browsers reach it. With it, they can sign in at
        /// /login/oidc.
        redirect_uri: Option<String> = None,
        /// The scopes that a browser's sign-in asks for, besides openid.
        scopes: OneOrMany<String> = OneOrMany(vec![String::from("profile"), String::from("email")]),
        /// The claim that has the user's name. Choose one that users cannot change themselves.
        user_claim: String = String::from("sub"),
        /// The claim that has the user's groups. A nested one is written `realm_access.roles`.
        groups_claim: String = String::from("groups"),
        /// A PEM file of the authorities that may sign the provider's certificate, instead of the
        /// host's.
        ca_file: Option<PathBuf> = None,
    }
}

pub(crate) fn declare(settings: &Settings) -> Result<()> {
    settings.section::<OidcSettings>().map(drop)
}

/// Whether `token` has the form of a signed JWT. Brine's own tokens never have.
pub fn is_provider_token(token: &str) -> bool {
    token.split('.').count() == 3
}

/// Its methods block.
pub(crate) struct Provider {
    settings: OidcSettings,
    discovery: Discovery,
}

impl Provider {
    pub(crate) fn read(settings: &Settings) -> Result<Self> {
        let oidc: OidcSettings = settings.section()?;
        let invalid = |key: &str, why: &str| settings.invalid(&format!("auth.oidc.{key}"), why);
        let not_secure = "it must be a URL with https, or with http on loopback";
        if !is_secure(&oidc.issuer) {
            return Err(invalid("issuer", not_secure));
        }
        if oidc.client_id.is_empty() {
            return Err(invalid("client_id", "it must be set"));
        }
        if !oidc.redirect_uri.as_deref().is_none_or(is_secure) {
            return Err(invalid("redirect_uri", not_secure));
        }
        let ca_file = oidc.ca_file.as_ref().map(|path| settings.dir().join(path));
        let trust = ca_file.as_deref().map_or(Trust::System, Trust::CaFile);
        let discovery = Discovery::new(&oidc.issuer, trust);
        let discovery = discovery.map_err(|why| invalid("ca_file", &format!("{why:#}")))?;
        Ok(Self { settings: oidc, discovery })
    }

    pub(crate) fn check_token(&self, token: &str) -> Result<Identity, Refusal> {
        let audiences = self.settings.audiences.iter().chain([&self.settings.client_id]);
        self.identity(&self.verify(token, &Vec::from_iter(audiences))?)
    }

    /// Returns the claims of a token that the provider has signed for one of `audiences`.
    fn verify(&self, token: &str, audiences: &[&String]) -> Result<Value, Refusal> {
        let header = (token.len() <= MAX_TOKEN_BYTES).then(|| jsonwebtoken::decode_header(token));
        let header = header.and_then(Result::ok).filter(|header| header.crit.is_none());
        let header = header.ok_or_else(|| Refusal::denied("the token is not a signed JWT"))?;
        if header.alg.family() == AlgorithmFamily::Hmac {
            return Err(Refusal::denied("the token is signed with a shared secret"));
        }
        let mut validation = Validation::new(header.alg);
        validation.set_required_spec_claims(&["exp", "iss", "aud"]);
        validation.set_issuer(&[&self.settings.issuer]);
        validation.set_audience(audiences);
        validation.validate_nbf = true;

        let mut claims = decode(token, &header, &validation, &*self.discovery.current()?)?;
        if claims.is_none() {
            // The provider may have a new key.
            claims = decode(token, &header, &validation, &*self.discovery.refreshed()?)?;
        }
        claims.ok_or_else(|| Refusal::denied("no key of the provider has signed the token"))
    }

    fn identity(&self, claims: &Value) -> Result<Identity, Refusal> {
        let OidcSettings { user_claim, groups_claim, .. } = &self.settings;
        let expires = Timestamp((claims["exp"].as_f64().unwrap_or_default() * 1e6) as u64);
        if expires <= Timestamp::now() {
            return Err(Refusal::denied("the token has expired"));
        }
        // A provider signs such a token to report a sign-out.
        if !claims["events"].is_null() {
            return Err(Refusal::denied("the token reports an event"));
        }
        let missing = || Refusal::Denied(format!("the token has no claim {user_claim}"));
        let user = claim(claims, user_claim).as_str().ok_or_else(missing)?;
        check_name(user)?;
        let verified = &claims["email_verified"];
        if user_claim == "email"
            && !(verified.is_null() || *verified == true || *verified == "true")
        {
            return Err(Refusal::denied("the provider has not verified the email address"));
        }
        let groups = match claim(claims, groups_claim) {
            Value::Array(groups) => groups.as_slice(),
            one => std::slice::from_ref(one),
        };
        let groups = groups.iter().filter_map(Value::as_str).map(String::from).collect();
        Ok(Identity { user: user.into(), groups, expires: Some(expires) })
    }
}

/// `None` if no published key has signed the token. A key in the token's own header is never used.
fn decode(
    token: &str,
    header: &Header,
    validation: &Validation,
    published: &Published,
) -> Result<Option<Value>, Refusal> {
    for key in published.keys_for(header) {
        let why = match jsonwebtoken::decode::<Value>(token, key, validation) {
            Ok(token) => return Ok(Some(token.claims)),
            Err(error) => match error.kind() {
                ErrorKind::ExpiredSignature => "the token has expired",
                ErrorKind::ImmatureSignature => "the token is not valid yet",
                ErrorKind::InvalidIssuer => "the token has another issuer",
                ErrorKind::InvalidAudience => "the token is for another audience",
                ErrorKind::MissingRequiredClaim(_) => "the token lacks exp, iss or aud",
                _ => continue,
            },
        };
        return Err(Refusal::denied(why));
    }
    Ok(None)
}

/// A claim's own name may have dots, as a URL has.
fn claim<'a>(claims: &'a Value, name: &str) -> &'a Value {
    claims.get(name).unwrap_or_else(|| name.split('.').fold(claims, |outer, key| &outer[key]))
}
