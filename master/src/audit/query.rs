//! Lists the audit log a page at a time. Every member has the same order, so a cursor holds on all.

use std::ops::Bound;

use anyhow::Result;
use brine_access::Principal;
use brine_matchers::Pattern;
use brine_runtime::cli::UsageError;
use brine_runtime::clock::Timestamp;
use brine_runtime::daemon::blocking;
use brine_wire::minion::jobs::Jid;
use brine_wire::value::{Value, text};
use serde::{Deserialize, Serialize};

use super::Audit;
use super::entry::{Actor, Entry};
use super::store::Key;

const MAX_PAGE_ENTRIES: usize = 1000;

/// A page ends after this many entries have been examined, whether or not they match.
const MAX_SCANNED: usize = 100_000;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct AuditQuery {
    /// A glob.
    pub(crate) user: Option<String>,
    /// A glob.
    pub(crate) fun: Option<String>,
    pub(crate) since: Option<Timestamp>,
    pub(crate) until: Option<Timestamp>,
    pub(crate) allowed: Option<bool>,
    pub(crate) jid: Option<Jid>,
    /// The `next` of the previous page.
    pub(crate) cursor: Option<String>,
    /// 0 means as many as a page can have.
    pub(crate) limit: usize,
    pub(crate) oldest_first: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct AuditPage {
    pub(crate) entries: Vec<ListedEntry>,
    /// It may be set even if the page is short or empty.
    pub(crate) next: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, utoipa::ToSchema)]
pub(crate) struct ListedEntry {
    pub(crate) time: String,
    pub(crate) user: String,
    pub(crate) via: String,
    pub(crate) fun: String,
    pub(crate) tgt: Option<String>,
    pub(crate) arg: Vec<Value>,
    pub(crate) allowed: bool,
    pub(crate) jid: Option<String>,
    pub(crate) kind: String,
    pub(crate) from: Option<String>,
    pub(crate) eauth: Option<String>,
    /// The user with their source, or a token's creator. Empty for a stranger.
    pub(crate) account: String,
    pub(crate) reason: Option<String>,
    pub(crate) detail: Option<String>,
    /// How many attempts the entry stands for.
    pub(crate) count: u64,
    pub(crate) master: String,
    pub(crate) id: String,
}

impl Audit {
    /// With `only_of`, lists only what that user and their tokens did, or that token alone.
    pub(crate) async fn page(
        &self,
        query: AuditQuery,
        only_of: Option<&Principal>,
    ) -> Result<AuditPage> {
        let (store, reader) = (self.0.store.clone(), only_of.map(Actor::from));
        let first = (query.since.map_or(0, |it| it.0), 0);
        let last = (query.until.map_or(u64::MAX, |it| it.0), u64::MAX);
        let cursor = query.cursor.as_deref().map(parse_cursor).transpose()?;
        let range = match cursor {
            _ if first > last => return Ok(AuditPage::default()),
            Some(cursor) if cursor < first || cursor > last => return Ok(AuditPage::default()),
            Some(cursor) if query.oldest_first => (Bound::Excluded(cursor), Bound::Included(last)),
            Some(cursor) => (Bound::Included(first), Bound::Excluded(cursor)),
            None => (Bound::Included(first), Bound::Included(last)),
        };
        blocking(move || {
            let [user, fun] = [&query.user, &query.fun].map(|it| it.as_deref().map(Pattern::glob));
            let matches = |glob: &Option<Pattern>, text: &str| {
                glob.as_ref().is_none_or(|glob| glob.matches(text).unwrap_or(false))
            };
            let is_wanted = |entry: &Entry| {
                reader.as_ref().is_none_or(|reader| is_of(&entry.actor, reader))
                    && query.allowed.is_none_or(|allowed| allowed == entry.refusal.is_none())
                    && query.jid.is_none_or(|jid| entry.jid == Some(jid))
                    && matches(&user, &entry.actor.user)
                    && matches(&fun, &entry.fun)
            };
            let limit = if query.limit == 0 { usize::MAX } else { query.limit };
            let (mut page, mut scanned, mut last_key) = (AuditPage::default(), 0, (0, 0));
            store.scan(range, !query.oldest_first, |entry| {
                let is_wanted = is_wanted(&entry);
                let is_full = page.entries.len() >= limit.min(MAX_PAGE_ENTRIES);
                if (is_wanted && is_full) || scanned == MAX_SCANNED {
                    page.next = Some(format_key(last_key));
                    return Ok(false);
                }
                (scanned, last_key) = (scanned + 1, entry.key());
                page.entries.extend(is_wanted.then(|| ListedEntry::from(entry)));
                Ok(true)
            })?;
            Ok(page)
        })
        .await
    }
}

fn is_of(actor: &Actor, reader: &Actor) -> bool {
    !actor.account.is_empty()
        && actor.account == reader.account
        && (reader.token.is_none() || actor.token == reader.token)
}

fn format_key((time, id): Key) -> String {
    format!("{time:016x}{id:016x}")
}

fn parse_cursor(text: &str) -> Result<Key, UsageError> {
    let number = u128::from_str_radix(text, 16).ok().filter(|_| text.len() == 32);
    let key = number.map(|number| ((number >> 64) as u64, number as u64));
    key.ok_or_else(|| UsageError("the cursor is not one of the audit log".into()))
}

impl From<Entry> for ListedEntry {
    fn from(entry: Entry) -> Self {
        let id = format_key(entry.key());
        let Actor { user, via, eauth, from, account, .. } = entry.actor;
        let arg = match entry.arg.map(text::decode) {
            Some(Ok(Value::Array(arguments))) => arguments,
            _ => Vec::new(),
        };
        Self {
            time: Jid(entry.time).format("%Y-%m-%dT%H:%M:%S.%6fZ"),
            user,
            via,
            fun: entry.fun,
            tgt: entry.tgt,
            arg,
            allowed: entry.refusal.is_none(),
            jid: entry.jid.map(|jid| jid.to_string()),
            kind: entry.kind,
            from,
            eauth,
            account,
            reason: entry.refusal,
            detail: entry.detail,
            count: entry.count,
            master: entry.master,
            id,
        }
    }
}
