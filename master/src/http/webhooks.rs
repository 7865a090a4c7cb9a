//! The option `webhooks` of `api`: paths under `/hook` whose senders prove a shared secret.

use std::collections::BTreeMap;

use axum::http::HeaderMap;
use brine_access::Perms;
use brine_matchers::Nodegroups;
use brine_runtime::config::Secret;
use brine_wire::peer::tokens::TokenHash;
use ring::hmac;
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};

use super::caller;

/// By path, without slashes at either end.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(transparent)]
pub(super) struct Webhooks(BTreeMap<String, Webhook>);

#[derive(Debug, Clone, Deserialize)]
pub(super) struct Webhook {
    #[serde(default, deserialize_with = "present")]
    github_secret: Option<Secret>,
    #[serde(default, deserialize_with = "present")]
    gitlab_token: Option<Secret>,
    /// The rights of its reactions. Without it they have the reactor's.
    #[serde(default, deserialize_with = "present")]
    pub(super) perms: Option<Perms>,
    /// With this the hook is read as a map, whose null values reach [`present`]. A struct's would be
    /// skipped.
    #[serde(flatten)]
    unknown: BTreeMap<String, IgnoredAny>,
}

impl Webhooks {
    /// Returns the path of a hook that cannot be used, and why.
    pub(super) fn check(
        &self,
        may_lack_secret: bool,
        nodegroups: &Nodegroups,
    ) -> Result<(), (&str, String)> {
        for (path, webhook) in &self.0 {
            let checked = match path.split('/').any(str::is_empty) {
                true => Err("write what follows /hook/, with no slash at either end".into()),
                false => webhook.check(may_lack_secret, nodegroups),
            };
            checked.map_err(|why| (path.as_str(), why))?;
        }
        Ok(())
    }

    /// The hook with the longest path that is `path` or a parent of it.
    pub(super) fn find(&self, path: &str) -> Option<(&str, &Webhook)> {
        let parents = path.rmatch_indices('/').map(|(end, _)| &path[..end]);
        let found = [path].into_iter().chain(parents).find_map(|it| self.0.get_key_value(it));
        found.map(|(path, webhook)| (path.as_str(), webhook))
    }
}

impl Webhook {
    pub(super) fn has_secret(&self) -> bool {
        self.github_secret.is_some() || self.gitlab_token.is_some()
    }

    pub(super) fn verify(&self, headers: &HeaderMap, body: &[u8]) -> Result<(), &'static str> {
        let is_same = |header: &str, expected: &str| {
            // Hashes are compared, so the time that this takes says nothing about the secret.
            caller::text(headers, header).map(TokenHash::of) == Some(TokenHash::of(expected))
        };
        if let Some(secret) = &self.github_secret {
            let key = hmac::Key::new(hmac::HMAC_SHA256, secret.expose().as_bytes());
            let tag = hmac::sign(&key, body);
            let hex: String = tag.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
            if !is_same("x-hub-signature-256", &format!("sha256={hex}")) {
                return Err("X-Hub-Signature-256 is missing or does not match the body");
            }
        }
        match &self.gitlab_token {
            Some(token) if !is_same("x-gitlab-token", token.expose()) => {
                Err("X-Gitlab-Token is missing or wrong")
            }
            _ => Ok(()),
        }
    }

    fn check(&self, may_lack_secret: bool, nodegroups: &Nodegroups) -> Result<(), String> {
        if let Some(name) = self.unknown.keys().next() {
            return Err(format!("a hook takes github_secret, gitlab_token and perms, not {name}"));
        }
        let secrets = Vec::from_iter(self.github_secret.iter().chain(&self.gitlab_token));
        match secrets[..] {
            [] if !may_lack_secret => {
                Err("it needs github_secret or gitlab_token, unless webhook_disable_auth is true"
                    .into())
            }
            [secret] if secret.expose().trim().is_empty() => Err("its secret is empty".into()),
            [_, _] => Err("it takes github_secret or gitlab_token, not both".into()),
            _ => match &self.perms {
                Some(perms) if perms.to_value().as_array().is_some_and(Vec::is_empty) => {
                    Err("perms is empty, so the hook would be refused".into())
                }
                Some(perms) => perms.check(nodegroups).map_err(|why| format!("{why:#}")),
                None => Ok(()),
            },
        }
    }
}

/// A key with nothing after it must not mean full rights, or no secret.
fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(from: D) -> Result<Option<T>, D::Error> {
    let value = Option::<T>::deserialize(from)?;
    value.map(Some).ok_or_else(|| serde::de::Error::custom("it has no value"))
}
