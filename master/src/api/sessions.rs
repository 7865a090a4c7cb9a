//! Signing in and out, and authenticating tokens.

use std::future::pending;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use brine_access::{Denied, Origin, Principal, Rights, Via, Who};
use brine_runtime::clock::Timestamp;
use brine_signin::{Identity, Refusal, is_provider_token};
use brine_wire::value::Value;
use tokio::time::sleep;

use super::Master;
use super::client::{ApiError, Client, ErrorKind};
use crate::audit::{Actor, Entry, Kind};
use crate::tokens::{Token, expiry_after};

/// The `eauth` whose password is a one-time code.
const CODE_EAUTH: &str = "code";

/// How often an open stream checks that its user still exists and has rules.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

/// An authenticated client of the API.
#[derive(Clone)]
pub(crate) struct Session {
    pub(crate) principal: Principal,
    /// For a program's token, its name.
    pub(crate) user: String,
    /// For a program's token, `token`.
    pub(crate) eauth: String,
    pub(crate) start: Timestamp,
    pub(crate) expire: Timestamp,
    /// The rules, in Salt's form.
    pub(crate) perms: Value,
}

pub(crate) struct SignIn {
    pub(crate) eauth: String,
    pub(crate) username: String,
    /// Also an OpenID Connect provider's token, or a one-time code.
    pub(crate) password: String,
    /// The seconds that the session should last. See `token_expire_user_override`.
    pub(crate) token_expire: Option<u64>,
}

impl Session {
    fn new(principal: Principal, rights: &Rights, start: Timestamp, expire: Timestamp) -> Self {
        let name = principal.token.as_ref().and_then(|token| token.name.as_deref());
        let (user, eauth) = match (name, &principal.who) {
            (Some(name), _) => (name, "token"),
            (None, Who::User { name, eauth, .. }) => (name.as_str(), eauth.as_str()),
            (None, who) => (who.name(), CODE_EAUTH),
        };
        let (user, eauth) = (user.to_owned(), eauth.to_owned());
        Self { principal, user, eauth, start, expire, perms: rights.shown().into_iter().collect() }
    }
}

impl Master {
    /// Fails if the principal's token has ended, or its user has been removed.
    pub(super) fn check_credentials(&self, principal: &Principal) -> Result<()> {
        if let Some(token) = &principal.token {
            let is_valid = self.tokens.get(token).is_some();
            ensure!(is_valid, Denied("the token has expired or was revoked".into()));
        }
        if let Who::User { name, eauth, .. } = &principal.who {
            let exists = self.authenticator.still_exists(eauth, name);
            ensure!(exists, Denied("the user no longer exists".into()));
        }
        Ok(())
    }

    /// The rights of a principal who may use the API at all.
    fn rights_to_sign_in(&self, principal: &Principal) -> Result<Rights> {
        let rights = self.rights(principal)?;
        ensure!(!rights.is_empty(), Denied("no rule names this user".into()));
        Ok(rights)
    }
}

impl Client {
    /// Returns a new session's token, which is valid on every reachable member.
    pub(crate) async fn sign_in(
        &self,
        credentials: SignIn,
        via: Via,
        from: IpAddr,
    ) -> Result<(String, Session), ApiError> {
        if credentials.eauth == CODE_EAUTH {
            return self.redeem_code(&credentials.password, via, from).await;
        }
        let SignIn { eauth, username, password, token_expire } = &credentials;
        let identity = self.identify(eauth, username, password, via, from).await?;
        self.open_session(eauth, identity, *token_expire, via, from).await
    }

    /// Checks the credentials of a single request, and creates no session.
    pub(crate) async fn check_password(
        &self,
        credentials: SignIn,
        via: Via,
        from: IpAddr,
    ) -> Result<Principal, ApiError> {
        let SignIn { eauth, username, password, .. } = &credentials;
        let identity = self.identify(eauth, username, password, via, from).await?;
        let principal = user_principal(eauth, identity, via, from);
        self.admit(&principal, "auth.login")?;
        let entry = Entry::new(Actor::from(&principal), Kind::SignIn, "auth.login");
        self.master.audit.record_later(entry.detail("for one request").read_only());
        Ok(principal)
    }

    pub(crate) async fn authenticate(
        &self,
        token: &str,
        via: Via,
        from: IpAddr,
    ) -> Result<Session, ApiError> {
        let (principal, start, expire) = if is_provider_token(token) {
            let identity = self.identify("oidc", "", token, via, from).await?;
            let expire = self.session_end("oidc", &identity, None);
            (user_principal("oidc", identity, via, from), Timestamp::now(), expire)
        } else {
            self.master.tokens.check_current().await?;
            let Some(token) = self.master.tokens.find(token) else {
                let why = "the token is unknown, has expired or was revoked";
                self.audit_stranger("", "auth.token", why, via, from);
                return Err(denied(why));
            };
            (presented(&token, via, from), token.grant.created, token.expires)
        };
        let rights = self.admit(&principal, "auth.token")?;
        Ok(Session::new(principal, &rights, start, expire))
    }

    /// Ends a session on every member. Only `token.revoke` ends a program's token, since salt-api's
    /// clients sign out when they are done.
    pub(crate) async fn sign_out(&self, session: &Session) -> Result<(), ApiError> {
        let Master { tokens, audit, .. } = &*self.master;
        let token = session.principal.token.as_ref().and_then(|token| tokens.get(token));
        let Some(token) = token.filter(|token| token.name().is_none()) else { return Ok(()) };
        // A full disk must not keep a session open.
        let entry = Entry::new(Actor::from(&session.principal), Kind::SignOut, "auth.logout");
        let _ = audit.record(entry).await;
        tokens.revoke(&[token.hash]).await?;
        Ok(())
    }

    /// Completes when the session's token is revoked or expires, or its user is removed.
    pub(crate) fn ended(&self, session: &Session) -> impl Future<Output = ()> + Send + use<> {
        let (master, principal, expire) =
            (self.master.clone(), session.principal.clone(), session.expire);
        async move {
            let revoked = async {
                match &principal.token {
                    Some(token) => master.tokens.wait_revoked(token).await,
                    None => pending().await,
                }
            };
            let lapsed = async {
                while Timestamp::now() < expire && master.rights_to_sign_in(&principal).is_ok() {
                    sleep(expire.since(Timestamp::now()).min(RECHECK_INTERVAL)).await;
                }
            };
            tokio::select! {
                () = revoked => {}
                () = lapsed => {}
            }
        }
    }

    /// Exchanges a one-time code for a session of whoever asked for the code.
    pub(crate) async fn redeem_code(
        &self,
        code: &str,
        via: Via,
        from: IpAddr,
    ) -> Result<(String, Session), ApiError> {
        let tokens = &self.master.tokens;
        tokens.check_current().await?;
        let Some(issuer) = tokens.redeem_code(code).await else {
            let why = "the code is unknown, has expired or was used";
            self.audit_stranger("", "auth.login", why, via, from);
            return Err(denied(why));
        };
        // A session must not prolong itself through codes.
        let issuing = issuer.token.as_ref().and_then(|token| tokens.get(token));
        let own_end = expiry_after(tokens.settings().get().token_expire.0);
        let expire = issuing.map_or(own_end, |token| token.expires.min(own_end));
        let principal = Principal { via, from: Origin::Address(from), ..issuer };
        self.create_session(principal, expire).await
    }

    /// Creates a session for a user whom a source has vouched for.
    pub(super) async fn open_session(
        &self,
        eauth: &str,
        identity: Identity,
        token_expire: Option<u64>,
        via: Via,
        from: IpAddr,
    ) -> Result<(String, Session), ApiError> {
        let expire = self.session_end(eauth, &identity, token_expire);
        self.create_session(user_principal(eauth, identity, via, from), expire).await
    }

    /// Audits a source's refusal of `claimed`, and returns what a stranger may learn of it.
    pub(super) fn refuse_sign_in(
        &self,
        claimed: &str,
        refusal: &Refusal,
        via: Via,
        from: IpAddr,
    ) -> ApiError {
        let (kind, why) = match refusal {
            Refusal::Denied(why) => (ErrorKind::Denied, why.as_str()),
            Refusal::Throttled { .. } => (ErrorKind::Limit, "too many attempts"),
            Refusal::Unavailable(why) => (ErrorKind::Unavailable, why.as_str()),
        };
        self.audit_stranger(claimed, "auth.login", why, via, from);
        ApiError { kind, message: refusal.to_string() }
    }

    /// Audits the refusal of a request that has no valid credentials.
    pub(crate) fn record_stranger(&self, why: &str, via: Via, from: IpAddr) {
        let (kind, fun) = match via {
            Via::Hook => (Kind::Hook, "hook"),
            _ => (Kind::Request, "request"),
        };
        let actor = Actor::stranger("", via.as_str(), Some(from));
        self.master.audit.record_later(Entry::new(actor, kind, fun).refused(why));
    }

    fn audit_stranger(&self, claimed: &str, fun: &str, why: &str, via: Via, from: IpAddr) {
        let actor = Actor::stranger(claimed, via.as_str(), Some(from));
        self.master.audit.record_later(Entry::new(actor, Kind::SignIn, fun).refused(why));
    }

    async fn identify(
        &self,
        eauth: &str,
        user: &str,
        password: &str,
        via: Via,
        from: IpAddr,
    ) -> Result<Identity, ApiError> {
        let checked = self.master.authenticator.check(eauth, user, password, from).await;
        checked.map_err(|refusal| self.refuse_sign_in(user, &refusal, via, from))
    }

    /// Refuses a user who has no access. The answer does not reveal that a password was right.
    fn admit(&self, principal: &Principal, fun: &str) -> Result<Rights, ApiError> {
        self.master.rights_to_sign_in(principal).map_err(|why| {
            let entry = Entry::new(Actor::from(principal), Kind::SignIn, fun);
            self.master.audit.record_later(entry.refused(why));
            denied(&Refusal::Denied(String::new()).to_string())
        })
    }

    fn session_end(&self, eauth: &str, identity: &Identity, wanted: Option<u64>) -> Timestamp {
        let lifetime = self.master.tokens.settings().get().lifetime(eauth, &identity.user, wanted);
        let end = expiry_after(lifetime);
        identity.expires.map_or(end, |limit| limit.min(end))
    }

    async fn create_session(
        &self,
        principal: Principal,
        expire: Timestamp,
    ) -> Result<(String, Session), ApiError> {
        let rights = self.admit(&principal, "auth.login")?;
        let entry = Entry::new(Actor::from(&principal), Kind::SignIn, "auth.login");
        self.master.audit.record(entry).await.map_err(anyhow::Error::from)?;
        let (secret, Token { grant, .. }) =
            self.master.tokens.create(principal, None, expire).await?;
        Ok((secret, Session::new(grant.principal.clone(), &rights, grant.created, expire)))
    }
}

fn user_principal(eauth: &str, identity: Identity, via: Via, from: IpAddr) -> Principal {
    let who = Who::User { name: identity.user, eauth: eauth.into(), groups: identity.groups };
    Principal::new(who, via, Origin::Address(from))
}

fn presented(token: &Token, via: Via, from: IpAddr) -> Principal {
    Principal {
        via,
        from: Origin::Address(from),
        reaction_depth: None,
        ..token.grant.principal.clone()
    }
}

fn denied(message: &str) -> ApiError {
    ApiError { kind: ErrorKind::Denied, message: message.into() }
}
