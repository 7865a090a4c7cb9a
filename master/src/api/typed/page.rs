//! Pages of a list that is ordered by a key. A cursor is the last key of its page, so whatever is
//! added or removed meanwhile, the next page neither repeats an item nor skips one that remains.

use std::collections::BTreeMap;

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use brine_runtime::cli::UsageError;
use serde::{Deserialize, Serialize};

/// A page ends early once its items reach this size.
pub(crate) const PAGE_BYTES: usize = 4 << 20;

const CHECKSUM_BYTES: usize = 4;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Page<Item> {
    pub(crate) items: Vec<Item>,
    /// The cursor of the next page, unless this is the last.
    pub(crate) next: Option<String>,
}

#[derive(Debug)]
pub(crate) struct Paging {
    pub(crate) cursor: Option<String>,
    /// At least 1.
    pub(crate) limit: usize,
}

/// Keeps the items with the lowest keys after a cursor, whatever order they are offered in.
pub(super) struct PageBuilder<Item> {
    pub(super) after: Option<String>,
    pub(super) limit: usize,
    items: BTreeMap<String, (Item, usize)>,
    bytes: usize,
    /// The lowest key that was left for a later page.
    end: Option<String>,
}

impl<Item> PageBuilder<Item> {
    pub(super) fn new(Paging { cursor, limit }: Paging) -> Result<Self, UsageError> {
        let malformed = || UsageError("the cursor is not the `next` of an earlier page".into());
        let after = cursor.map(|cursor| key_of(&cursor).ok_or_else(malformed)).transpose()?;
        Ok(Self { after, limit, items: BTreeMap::new(), bytes: 0, end: None })
    }

    pub(super) fn offer(&mut self, key: String, bytes: usize, item: Item) {
        let is_earlier = self.after.as_ref().is_some_and(|after| key <= *after);
        if is_earlier || self.end.as_ref().is_some_and(|end| key >= *end) {
            return;
        }
        self.bytes += bytes;
        self.items.insert(key, (item, bytes));
        while (self.items.len() > self.limit || self.bytes > PAGE_BYTES)
            && self.items.len() > 1
            && let Some((key, (_, bytes))) = self.items.pop_last()
        {
            self.bytes -= bytes;
            self.end = Some(key);
        }
    }

    /// `convert` gets each item with its key.
    pub(super) fn finish<Shown>(self, convert: fn(String, Item) -> Shown) -> Page<Shown> {
        let last = self.items.last_key_value().filter(|_| self.end.is_some());
        let next = last.map(|(key, _)| cursor_of(key));
        Page {
            items: self.items.into_iter().map(|(key, (item, _))| convert(key, item)).collect(),
            next,
        }
    }
}

/// Without the checksum, a cursor that was cut short would be a valid and earlier one.
fn cursor_of(key: &str) -> String {
    let hash = blake3::hash(key.as_bytes());
    BASE64_URL_SAFE_NO_PAD.encode([&hash.as_bytes()[..CHECKSUM_BYTES], key.as_bytes()].concat())
}

fn key_of(cursor: &str) -> Option<String> {
    let bytes = BASE64_URL_SAFE_NO_PAD.decode(cursor).ok()?;
    let key = str::from_utf8(bytes.get(CHECKSUM_BYTES..)?).ok()?;
    (cursor_of(key) == cursor).then(|| key.to_owned())
}
