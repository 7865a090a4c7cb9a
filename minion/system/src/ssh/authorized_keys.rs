//! A user's `authorized_keys`.

use std::fmt;
use std::fs::File;

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::yaml::OneOrMany;
use brine_runtime::{accounts, text, url};
use brine_sls::tree::Content;
use brine_wire::value::{Map, json};
use serde::Deserialize;

use super::key::{KeyType, PublicKey, first_word};
use super::{KeyFile, expand_tokens};
use crate::filesystem::{Algorithm, PathAt, SymlinkMode, read_all};
use crate::line_file::{Change, Line, check_line, has_open_quote, split_unquoted};
use crate::{Exec, download};

/// The options of a key, joined with commas.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(try_from = "OneOrMany<Line>")]
pub struct Options(String);

impl TryFrom<OneOrMany<Line>> for Options {
    type Error = anyhow::Error;

    fn try_from(OneOrMany(options): OneOrMany<Line>) -> Result<Self> {
        let options =
            Vec::from_iter(options.iter().map(|it| it.trim()).filter(|it| !it.is_empty()));
        let text = options.join(",");
        ensure!(!has_open_quote(&text), "an option is missing a closing quote");
        ensure!(
            split_unquoted(&text, char::is_whitespace).len() == 1 && !text.starts_with('#'),
            "an option can have a space or begin with `#` only inside double quotes"
        );
        Ok(Self(text))
    }
}

/// One line of the file.
#[derive(Clone, PartialEq)]
pub struct Entry {
    options: Options,
    pub key: PublicKey,
    comment: String,
}

impl Entry {
    /// `text` is a whole line, or a blob with an optional comment. The other arguments supply what
    /// it leaves out.
    pub fn new(
        text: &str,
        kind: Option<&KeyType>,
        comment: Option<&Line>,
        options: &Options,
    ) -> Result<Self> {
        check_line(text.trim()).context("the public key is not valid")?;
        let mut entry = match Self::parse(text) {
            Some(entry) => entry,
            None => {
                let (blob, comment) = first_word(text);
                let key = PublicKey::new(blob, kind)?;
                Self { options: Options::default(), key, comment: comment.into() }
            }
        };
        ensure!(entry.key.is_valid(), "the public key is not valid base64");
        if entry.options.0.is_empty() {
            entry.options = options.clone();
        }
        if entry.comment.is_empty() {
            entry.comment = comment.map_or("", |comment| comment.trim()).into();
        }
        Ok(entry)
    }

    /// Like sshd, this takes the first field for options only if no key begins there.
    fn parse(line: &str) -> Option<Self> {
        let line = Some(line.trim()).filter(|line| !line.starts_with('#'))?;
        let options = match PublicKey::parse(line) {
            Some(_) => "",
            None => split_unquoted(line, |it| it == ' ' || it == '\t')[0],
        };
        let (key, comment) = PublicKey::parse(&line[options.len()..])?;
        Some(Self { options: Options(options.into()), key, comment: comment.into() })
    }

    /// The keys in a `salt://`, HTTP or local file. Any `options` replace their own.
    pub fn all_in(
        ctx: &dyn Exec,
        source: &str,
        environment: Option<&str>,
        options: &Options,
    ) -> Result<Vec<Self>> {
        let read = || {
            let text = text::decode(&read_all(&fetch(ctx, source, environment)?)?)?;
            let lines =
                text.lines().filter(|it| Self::parse(it).is_some_and(|it| it.key.is_valid()));
            let entries = lines.map(|line| Self::new(line, None, None, options));
            let mut entries = entries.collect::<Result<Vec<_>>>()?;
            ensure!(!entries.is_empty(), "it has no public key");
            if !options.0.is_empty() {
                entries.iter_mut().for_each(|entry| entry.options = options.clone());
            }
            Ok(entries)
        };
        read().with_context(|| format!("cannot read keys from {}", url::redact(source)))
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { options, key, comment } = self;
        f.write_str(format!("{} {} {} {comment}", options.0, key.kind, key.blob).trim())
    }
}

fn fetch(ctx: &dyn Exec, source: &str, environment: Option<&str>) -> Result<Content> {
    let path = source.strip_prefix("file://").unwrap_or(source);
    if path.starts_with('/') {
        return PathAt::resolve(path.as_ref(), SymlinkMode::Follow)?.open().map(Content::File);
    } else if download::is_http_url(source) {
        return download::fetch(ctx, source, true);
    } else if !source.starts_with("salt://") {
        bail!("expected a salt://, file://, http:// or https:// URL, or an absolute path");
    }
    let url = match environment.filter(|_| !source.contains('?')) {
        Some(environment) => format!("{source}?saltenv={environment}"),
        None => source.into(),
    };
    Ok(Content::File(File::open(ctx.fetch(&url)?)?))
}

/// The blob of a key that is given in any of the forms of [`Entry::new`], even an invalid one.
pub fn blob_of(text: &str) -> String {
    Entry::parse(text).map_or_else(|| first_word(text).0.into(), |entry| entry.key.blob)
}

pub struct AuthorizedKeys {
    user: String,
    /// `None` if the user does not exist, and so has no keys.
    keys: Option<KeyFile>,
}

impl AuthorizedKeys {
    pub fn open(ctx: &dyn Exec, user: &str, config: Option<&str>) -> Result<Self> {
        let keys = accounts::user(user)?.map(|user| {
            let path = expand_tokens(config.unwrap_or(".ssh/authorized_keys"), &user)?;
            KeyFile::open(ctx, Some(user), &path)
        });
        Ok(Self { user: user.into(), keys: keys.transpose()? })
    }

    pub fn entries(&self) -> Vec<Entry> {
        let lines = self.keys.iter().flat_map(|keys| &keys.file.lines);
        lines.filter_map(|line| Entry::parse(line)).collect()
    }

    pub fn exists(&self) -> bool {
        self.keys.as_ref().is_some_and(|keys| keys.file.exists())
    }

    /// Each blob with the rest of its line, and its fingerprint.
    pub fn describe(&self, hash: Option<Algorithm>) -> Map {
        let describe = |Entry { options, key, comment }| {
            let mut options = split_unquoted(&options.0, |it| it == ',');
            options.retain(|option| !option.is_empty());
            let fingerprint = key.fingerprint(hash)?;
            let entry = json!({
                "enc": key.kind, "comment": comment, "options": options, "fingerprint": fingerprint
            });
            Some((key.blob, entry))
        };
        self.entries().into_iter().filter_map(describe).collect()
    }

    /// Makes `wanted` the only line with its key.
    pub fn set(&mut self, wanted: &Entry) -> Change {
        let mut same_key = self.entries();
        same_key.retain(|entry| entry.key.blob == wanted.key.blob);
        match &mut self.keys {
            None => Change::Add,
            Some(_) if !same_key.is_empty() && same_key.iter().all(|it| it == wanted) => {
                Change::None
            }
            Some(keys) => {
                keys.file.set(&|line| has_key(line, &wanted.key.blob), wanted.to_string())
            }
        }
    }

    /// Sets each entry, and returns its change. Of those with the same key, the last one counts.
    pub fn set_all<'a>(&mut self, wanted: &'a [Entry]) -> Vec<(&'a str, Change)> {
        let is_last = |(index, entry): &(usize, &Entry)| {
            wanted[index + 1..].iter().all(|later| later.key.blob != entry.key.blob)
        };
        let entries = wanted.iter().enumerate().filter(is_last);
        entries.map(|(_, entry)| (entry.key.blob.as_str(), self.set(entry))).collect()
    }

    /// Returns whether the file had the key.
    pub fn remove(&mut self, blob: &str) -> bool {
        self.keys.as_mut().is_some_and(|keys| keys.file.remove(&|line| has_key(line, blob)))
    }

    pub fn save(&self, ctx: &dyn Exec) -> Result<()> {
        self.keys.as_ref().with_context(|| format!("there is no user {}", self.user))?.save(ctx)
    }
}

fn has_key(line: &str, blob: &str) -> bool {
    line.contains(blob) && Entry::parse(line).is_some_and(|entry| entry.key.blob == blob)
}
