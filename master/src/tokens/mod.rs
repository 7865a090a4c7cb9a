//! The API's tokens: sign-in sessions, programs' tokens, and one-time codes.
//!
//! A token is 256 random bits, of which only a hash is kept. Every member has every record in its
//! memory (`table`) and on its disk (`store`).

mod codes;
mod replication;
mod settings;
mod store;
mod table;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use brine_access::{Perms, Principal, TokenRef};
use brine_runtime::cli::UsageError;
use brine_runtime::clock::Timestamp;
use brine_runtime::daemon::blocking;
use brine_runtime::ipc::{OverLimit, TooLarge};
use brine_runtime::locked::Locked;
use brine_runtime::reloadable::Reloadable;
use brine_wire::peer::tokens::{TokenHash, TokenRecord};
use brine_wire::{StoreId, codec, random};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

pub(crate) use self::codes::CODE_LIFETIME;
pub(crate) use self::settings::TokenSettings;
use self::store::Store;
pub(crate) use self::store::keep_revocations;
use self::table::{MAX_SESSIONS, Table};
use crate::cluster::membership::Cluster;

/// The longest life of any token.
pub(crate) const MAX_LIFETIME: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);

/// The most programs' tokens of one account.
const MAX_PROGRAM_TOKENS: usize = 1000;

/// The same, with the revoked ones that have yet to expire.
const MAX_PROGRAM_RECORDS: usize = 10_000;

/// The most memory that the patterns of one account's tokens take, on every member.
const MAX_COMPILED_BYTES: usize = 64 << 20;

/// The largest grant, which holds a user's groups and a token's `perms`.
const MAX_GRANT_BYTES: usize = 64 << 10;

/// The most revocations in one message to a peer.
const REVOCATIONS_PER_MESSAGE: usize = 5000;

#[derive(Clone)]
pub(crate) struct Tokens(Arc<TokensInner>);

struct TokensInner {
    table: watch::Sender<Table>,
    /// Held during a write, so that whatever changes meanwhile shares the next.
    store: Mutex<Store>,
    codes: Mutex<codes::Codes>,
    settings: Reloadable<TokenSettings>,
    cluster: Cluster,
    /// The peers whose records have been read to the end since startup.
    synced: watch::Sender<BTreeSet<StoreId>>,
    is_current: AtomicBool,
    /// Held from checking that a program's token may be created until it is in the table.
    creating: tokio::sync::Mutex<()>,
}

/// What a token stands for.
#[derive(Serialize, Deserialize)]
pub(crate) struct Grant {
    /// Its `token` is this token. Its `via` and `from` are those of the token's creation.
    pub(crate) principal: Principal,
    pub(crate) created: Timestamp,
}

/// A token that is valid.
#[derive(Clone)]
pub(crate) struct Token {
    pub(crate) hash: TokenHash,
    pub(crate) grant: Arc<Grant>,
    pub(crate) expires: Timestamp,
}

impl Token {
    /// `None` for a sign-in session.
    pub(crate) fn name(&self) -> Option<&str> {
        self.grant.principal.token.as_ref()?.name.as_deref()
    }
}

impl Tokens {
    pub(crate) fn open(data: &Path, settings: TokenSettings, cluster: &Cluster) -> Result<Self> {
        let (mut store, mut table) = (Store::new(data), Table::default());
        let advice = "move it away to go on with only the tokens that other members have";
        table.merge(store.load().context(advice)?, Timestamp(0));
        table.unsaved.clear();
        Ok(Self(Arc::new(TokensInner {
            table: watch::Sender::new(table),
            store: Mutex::new(store),
            codes: Mutex::default(),
            settings: Reloadable::new(settings),
            cluster: cluster.clone(),
            synced: watch::Sender::default(),
            is_current: AtomicBool::new(false),
            creating: tokio::sync::Mutex::default(),
        })))
    }

    pub(crate) fn settings(&self) -> &Reloadable<TokenSettings> {
        &self.0.settings
    }

    /// Looks up a token that a client has sent.
    pub(crate) fn find(&self, secret: &str) -> Option<Token> {
        self.0.table.borrow().valid(TokenHash::of(secret), Timestamp::now())
    }

    /// Looks up the token of a principal.
    pub(crate) fn get(&self, token: &TokenRef) -> Option<Token> {
        self.0.table.borrow().valid(TokenHash::from_hex(&token.id)?, Timestamp::now())
    }

    /// The valid tokens, in order of expiry.
    pub(crate) fn list(&self) -> Vec<Token> {
        self.0.table.borrow().all_valid(Timestamp::now()).collect()
    }

    /// Waits until a token is revoked. It does not notice an expiry.
    pub(crate) async fn wait_revoked(&self, token: &TokenRef) {
        let Some(hash) = TokenHash::from_hex(&token.id) else { return };
        let is_revoked = |table: &Table| table.record(hash).is_none_or(|it| it.grant.is_none());
        drop(self.0.table.subscribe().wait_for(is_revoked).await);
    }

    /// Creates a session, or with a `name` a program's token. Returns its secret once every
    /// reachable member has it.
    pub(crate) async fn create(
        &self,
        mut principal: Principal,
        name: Option<String>,
        expires: Timestamp,
    ) -> Result<(String, Token)> {
        self.check_current().await?;
        let (secret, account) = (new_secret(), principal.who.account());
        let hash = TokenHash::of(&secret);
        principal.token = Some(TokenRef { id: hash.to_string(), name: name.clone() });
        let bytes = compiled_bytes(&principal);
        let grant = codec::encode(&Grant { principal, created: Timestamp::now() });
        ensure!(
            grant.len() <= MAX_GRANT_BYTES,
            TooLarge("a token's perms and groups may take 64 KiB at most".into())
        );
        let _creating = match &name {
            Some(name) => {
                let creating = self.0.creating.lock().await;
                self.check_room_for(name, &account, bytes)?;
                Some(creating)
            }
            None => None,
        };
        let (session_of, created_by) =
            if name.is_none() { (Some(account), None) } else { (None, Some(account)) };
        let record = TokenRecord {
            hash,
            session_of,
            created_by,
            expires: expires.0,
            grant: Some(grant.into()),
        };
        if let Err(error) = self.publish(vec![record]).await {
            // Nobody has the secret, but the token would keep its name taken.
            let _ = self.revoke(&[hash]).await;
            return Err(error);
        }
        match self.find(&secret) {
            Some(token) => Ok((secret, token)),
            None if expires <= Timestamp::now() => {
                bail!(UsageError("it has expired already".into()))
            }
            None => {
                bail!(OverLimit(format!("the user has {MAX_SESSIONS} sessions that last longer")))
            }
        }
    }

    /// Revokes tokens. Returns the comma-separated ids of the members that did not confirm it, and
    /// learn of it when they are back.
    pub(crate) async fn revoke(&self, hashes: &[TokenHash]) -> Result<String> {
        let mut absent = String::new();
        for hashes in hashes.chunks(REVOCATIONS_PER_MESSAGE) {
            let records = {
                let table = self.0.table.borrow();
                let known = hashes.iter().filter_map(|&hash| table.record(hash).cloned());
                Vec::from_iter(known.map(|record| TokenRecord { grant: None, ..record }))
            };
            absent =
                self.publish(records).await.context("the revocation may not outlast a restart")?;
        }
        Ok(absent)
    }

    /// Puts records into effect at once, and returns when they are durable.
    pub(crate) async fn merge(&self, records: Vec<TokenRecord>) -> Result<()> {
        self.0.table.send_modify(|table| table.merge(records, Timestamp::now()));
        let tokens = self.clone();
        blocking(move || tokens.save()).await
    }

    fn save(&self) -> Result<()> {
        let (mut store, mut changes) = (self.0.store.locked(), Vec::new());
        self.0.table.send_if_modified(|table| {
            let unsaved = std::mem::take(&mut table.unsaved);
            changes.extend(unsaved.into_iter().map(|hash| (hash, table.record(hash).cloned())));
            false
        });
        store.save(&changes).inspect_err(|_| {
            self.0.table.send_modify(|table| table.unsaved.extend(changes.iter().map(|it| it.0)));
        })
    }

    fn check_room_for(&self, name: &str, account: &str, bytes: usize) -> Result<()> {
        let programs = Vec::from_iter(self.list().into_iter().filter(|it| it.name().is_some()));
        ensure!(
            programs.iter().all(|token| token.name() != Some(name)),
            "there is a token named {name} already; revoke it, or choose another name"
        );
        let owners = programs.iter().map(|token| &token.grant.principal);
        let own =
            Vec::from_iter(owners.filter(|it| it.who.account() == account).map(compiled_bytes));
        ensure!(
            own.len() < MAX_PROGRAM_TOKENS,
            OverLimit(format!("one user may have {MAX_PROGRAM_TOKENS} tokens; revoke some"))
        );
        ensure!(
            own.iter().sum::<usize>() + bytes <= MAX_COMPILED_BYTES,
            OverLimit(
                "the patterns of one user's tokens may compile to 64 MiB; revoke some".into()
            )
        );
        ensure!(
            self.0.table.borrow().created_by(account) < MAX_PROGRAM_RECORDS,
            OverLimit(format!(
                "{MAX_PROGRAM_RECORDS} of your tokens, revoked or not, have yet to expire"
            ))
        );
        Ok(())
    }
}

fn compiled_bytes(principal: &Principal) -> usize {
    principal.limits.iter().map(Perms::compiled_bytes).sum()
}

/// When a token that is created now expires.
pub(crate) fn expiry_after(lifetime: Duration) -> Timestamp {
    Timestamp(Timestamp::now().0 + lifetime.min(MAX_LIFETIME).as_micros() as u64)
}

/// 256 random bits, in hexadecimal.
fn new_secret() -> String {
    random::<32>().iter().map(|byte| format!("{byte:02x}")).collect()
}
