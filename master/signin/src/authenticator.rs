//! Checks credentials with the source that they name, within the limits on guessing and on CPU.

use std::net::IpAddr;
use std::sync::Arc;
use std::thread::available_parallelism;
use std::time::Duration;

use brine_runtime::clock::Timestamp;
use brine_runtime::reloadable::Reloadable;

use crate::digest::digest;
use crate::oidc::{Callback, Provider, Redirect};
use crate::outcome::{Identity, Refusal, check_name};
use crate::recent::Recent;
use crate::slots::{Network, Slots};
use crate::sources::{PasswordSource, Sources};
use crate::throttle::Throttle;

const MAX_PASSWORD_BYTES: usize = 1024;
/// How long accepted credentials are not checked again. salt-api's clients send a password with
/// every call.
const ACCEPTED_FOR: Duration = Duration::from_secs(5);

pub struct Authenticator {
    current: Reloadable<Current>,
    throttle: Throttle,
    /// Users on their usual networks have slots that other attempts cannot take.
    usual_slots: PasswordSlots,
    other_slots: PasswordSlots,
    token_slots: Slots,
    /// For the browser flow, which waits for the provider.
    provider_slots: Slots,
}

struct Current {
    sources: Sources,
    accepted: Recent<Identity>,
}

impl Current {
    fn new(sources: Sources) -> Self {
        Self { sources, accepted: Recent::new() }
    }

    fn provider(&self) -> Result<Arc<Provider>, Refusal> {
        self.sources.provider.clone().ok_or_else(|| Refusal::denied(NO_SOURCE))
    }
}

const NO_SOURCE: &str = "external_auth has no such source";

struct PasswordSlots {
    file: Slots,
    pam: Slots,
    ldap: Slots,
}

impl PasswordSlots {
    fn new(cores: usize) -> Self {
        Self { file: Slots::new(cores), pam: Slots::new(cores.max(2)), ldap: Slots::new(8) }
    }

    fn of(&self, source: &PasswordSource) -> &Slots {
        match source {
            PasswordSource::File(_) => &self.file,
            PasswordSource::Pam(_) => &self.pam,
            PasswordSource::Ldap(_) => &self.ldap,
        }
    }
}

impl Authenticator {
    pub fn new(sources: Sources) -> Self {
        let cores = available_parallelism().map_or(1, |cores| cores.get().div_ceil(4));
        Self {
            current: Reloadable::new(Current::new(sources)),
            throttle: Throttle::new(),
            usual_slots: PasswordSlots::new(cores),
            other_slots: PasswordSlots::new(cores),
            token_slots: Slots::new(cores.max(2)),
            provider_slots: Slots::new(8),
        }
    }

    pub fn reload(&self, sources: Sources) {
        self.current.replace(Current::new(sources));
    }

    /// For the source `oidc`, the password is the provider's token, which alone names the user.
    pub async fn check(
        &self,
        eauth: &str,
        user: &str,
        password: &str,
        from: IpAddr,
    ) -> Result<Identity, Refusal> {
        if eauth == "oidc" {
            return self.check_token(password, from).await;
        }
        check_name(user)?;
        // An LDAP bind with an empty password succeeds, as an anonymous one.
        if password.is_empty() || password.len() > MAX_PASSWORD_BYTES || password.contains('\0') {
            let why =
                format!("the password is empty, has a NUL, or is over {MAX_PASSWORD_BYTES} bytes");
            return Err(Refusal::Denied(why));
        }
        if !self.current.get().sources.passwords.contains_key(eauth) {
            return Err(Refusal::denied(NO_SOURCE));
        }
        // Even an accepted password waits its turn. Otherwise a guesser could tell it from the
        // others by its quick answer, at any rate.
        let turn = self.throttle.wait_for_turn(eauth, user, Network::of(from)).await?;
        let slots = if turn.is_usual { &self.usual_slots } else { &self.other_slots };
        let outcome = self.check_password(slots, eauth, user, password, from).await;
        match outcome {
            Ok(_) => turn.succeed(),
            Err(_) => turn.fail().await,
        }
        outcome
    }

    async fn check_password(
        &self,
        slots: &PasswordSlots,
        eauth: &str,
        user: &str,
        password: &str,
        from: IpAddr,
    ) -> Result<Identity, Refusal> {
        let current = self.current.get();
        let source = current.sources.passwords.get(eauth).cloned();
        let source = source.ok_or_else(|| Refusal::denied(NO_SOURCE))?;
        let key = digest(&[eauth, user, password, &from.to_string(), &source.version(user)]);
        if let Some(identity) = current.accepted.get(&key) {
            return Ok(identity);
        }
        let (slots, user, password) = (slots.of(&source), user.to_owned(), password.to_owned());
        let check = move || source.check(&user, &password, from);
        let identity = slots.run(Network::of(from), check).await?;
        check_name(&identity.user)?;
        current.accepted.insert(key, identity.clone(), ACCEPTED_FOR);
        Ok(identity)
    }

    /// A signature cannot be guessed, so failures delay nobody.
    async fn check_token(&self, token: &str, from: IpAddr) -> Result<Identity, Refusal> {
        let (current, key) = (self.current.get(), digest(&["oidc", token]));
        let is_valid = |identity: &Identity| identity.expires > Some(Timestamp::now());
        if let Some(identity) = current.accepted.get(&key).filter(is_valid) {
            return Ok(identity);
        }
        let (provider, token) = (current.provider()?, token.to_owned());
        let check = move || provider.check_token(&token);
        let identity = self.token_slots.run(Network::of(from), check).await?;
        current.accepted.insert(key, identity.clone(), ACCEPTED_FOR);
        Ok(identity)
    }

    /// False if the source is no longer configured, or if its file no longer has the user. Other
    /// sources cannot be asked without credentials.
    pub fn still_exists(&self, eauth: &str, user: &str) -> bool {
        let current = self.current.get();
        match current.sources.passwords.get(eauth) {
            Some(PasswordSource::File(file)) => file.has_user(user),
            Some(_) => true,
            None => eauth == "oidc" && current.sources.provider.is_some(),
        }
    }

    /// Where the provider sends browsers back to. `None` if they cannot sign in with it.
    pub fn callback_url(&self) -> Option<String> {
        self.current.get().provider().ok()?.redirect_uri().ok().map(String::from)
    }

    pub async fn start_browser_flow(&self, from: IpAddr) -> Result<Redirect, Refusal> {
        let provider = self.current.get().provider()?;
        self.provider_slots.run(Network::of(from), move || provider.start_flow()).await
    }

    pub async fn finish_browser_flow(
        &self,
        callback: Callback,
        from: IpAddr,
    ) -> Result<Identity, Refusal> {
        let provider = self.current.get().provider()?;
        self.provider_slots.run(Network::of(from), move || provider.finish_flow(&callback)).await
    }
}
