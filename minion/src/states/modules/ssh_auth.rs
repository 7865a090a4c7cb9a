//! The `ssh_auth` states, which edit a user's `authorized_keys`.

use anyhow::{Result, ensure};
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::filesystem::Algorithm;
use brine_system::line_file::{Change, Line};
use brine_system::ssh::authorized_keys::{AuthorizedKeys, Entry, Options, blob_of};
use brine_system::ssh::key::KeyType;
use brine_wire::value::{Map, json};
use serde::Deserialize;

use super::outcome::change;
use crate::exec::BlockingContext;
use crate::states::table::{Context, states};

states!(Present, Absent, Manage);

#[derive(Deserialize)]
struct Key {
    name: String,
    user: String,
    enc: Option<KeyType>,
    comment: Option<Line>,
    #[serde(default)]
    source: String,
    #[serde(default)]
    options: Options,
    config: Option<String>,
    /// No fingerprint is compared or reported, in Salt either.
    #[serde(rename = "fingerprint_hash_type")]
    _fingerprint_hash_type: Option<Algorithm>,
}

impl Key {
    fn entry(&self) -> Result<Entry> {
        Entry::new(&self.name, self.enc.as_ref(), self.comment.as_ref(), &self.options)
    }

    /// The key as the changes name it, and as the comment does.
    fn label_and_subject(&self) -> (String, String) {
        let label = if self.source.is_empty() { blob_of(&self.name) } else { self.name.clone() };
        let subject = format!("The authorized key {label} of {}", self.user);
        (label, subject)
    }
}

/// The keys in `source`, or none if it is empty.
fn keys_in(context: &Context<'_>, source: &str, options: &Options) -> Result<Vec<Entry>> {
    match source {
        "" => Ok(Vec::new()),
        _ => Entry::all_in(context.host, source, Some(&context.chunk.environment), options),
    }
}

fn reported(change: Change) -> Option<&'static str> {
    match change {
        Change::None => None,
        Change::Add => Some("New"),
        Change::Update => Some("Updated"),
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Present(Key);

impl State<BlockingContext> for Present {
    const NAME: &str = "ssh_auth.present";
    const HELP: &str = "Lets a public key, or those in `source`, log in as `user`.";
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredExcept(&[]);

    fn check(&self) -> Result<()> {
        if self.0.source.is_empty() { self.0.entry().map(drop) } else { Ok(()) }
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let Self(key) = self;
        let wanted = match key.source.as_str() {
            "" => vec![key.entry()?],
            source => keys_in(context, source, &key.options)?,
        };
        let mut keys = AuthorizedKeys::open(context.host, &key.user, key.config.as_deref())?;
        let largest = keys.set_all(&wanted).into_iter().map(|(_, change)| change).max();
        let (label, subject) = key.label_and_subject();
        let Some(word) = largest.and_then(reported) else {
            return Ok(Outcome::unchanged(format!("{subject} is already present")));
        };
        let done = if largest == Some(Change::Add) { "added" } else { "updated" };
        change(context, &subject, done, &|| {
            keys.save(context.host).map(|()| json!({(&label): word}))
        })
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Absent(Key);

impl State<BlockingContext> for Absent {
    const NAME: &str = "ssh_auth.absent";
    const HELP: &str = "Removes a public key, or those in `source`, from the keys of `user`.";

    fn check(&self) -> Result<()> {
        let has_one_key = !self.0.source.is_empty() || !self.0.name.trim().contains('\n');
        ensure!(has_one_key, "`name` has several lines; give one key, or a `source`");
        Ok(())
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let Self(key) = self;
        let mut blobs = match key.source.as_str() {
            "" => vec![blob_of(&key.name)],
            source => {
                keys_in(context, source, &key.options)?.into_iter().map(|it| it.key.blob).collect()
            }
        };
        let mut keys = AuthorizedKeys::open(context.host, &key.user, key.config.as_deref())?;
        blobs.retain(|blob| keys.remove(blob));
        let (label, subject) = key.label_and_subject();
        if blobs.is_empty() {
            return Ok(Outcome::unchanged(format!("{subject} is already absent")));
        }
        change(context, &subject, "removed", &|| {
            keys.save(context.host).map(|()| json!({(&label): "Removed"}))
        })
    }
}

#[derive(Deserialize)]
struct Manage {
    #[serde(rename = "name")]
    _name: String,
    ssh_keys: Vec<String>,
    user: String,
    enc: Option<KeyType>,
    comment: Option<Line>,
    #[serde(default)]
    source: String,
    #[serde(default)]
    options: Options,
    config: Option<String>,
    #[serde(rename = "fingerprint_hash_type")]
    _fingerprint_hash_type: Option<Algorithm>,
}

impl State<BlockingContext> for Manage {
    const NAME: &str = "ssh_auth.manage";
    const HELP: &str = "Lets only the public keys in `ssh_keys` and `source` log in as `user`.";
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredExcept(&[]);

    fn check(&self) -> Result<()> {
        self.listed().map(drop)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let wanted = [self.listed()?, keys_in(context, &self.source, &self.options)?].concat();
        let mut keys = AuthorizedKeys::open(context.host, &self.user, self.config.as_deref())?;
        let mut changes = Map::new();
        for blob in keys.entries().into_iter().map(|entry| entry.key.blob) {
            if wanted.iter().all(|entry| entry.key.blob != blob) && keys.remove(&blob) {
                changes.insert(blob, "Key removed".into());
            }
        }
        for (blob, change) in keys.set_all(&wanted) {
            changes.extend(reported(change).map(|word| (blob, word.into())));
        }
        let subject = format!("The list of the authorized keys of {}", self.user);
        if changes.is_empty() {
            return Ok(Outcome::unchanged(format!("{subject} is already correct")));
        }
        let details = String::from_iter(
            changes
                .iter()
                .map(|(blob, word)| format!("\n{}: {blob}", word.as_str().unwrap_or_default())),
        );
        change(context, &subject, &format!("changed:{details}"), &|| {
            keys.save(context.host).map(|()| changes.clone().into())
        })
    }
}

impl Manage {
    fn listed(&self) -> Result<Vec<Entry>> {
        let entry = |(index, text): (usize, &String)| {
            Entry::new(text, self.enc.as_ref(), self.comment.as_ref(), &self.options)
                .map_err(|error| error.context(format!("argument `ssh_keys[{index}]`")))
        };
        self.ssh_keys.iter().enumerate().map(entry).collect()
    }
}
