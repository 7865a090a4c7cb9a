//! `pkgrepo.managed` and `absent`

mod key;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use brine_common::config::OneOrMany;
use brine_wire::value::{Map, Value, json};
use key::{Key, Origin};
use serde::Deserialize;

use super::pkg::{REFRESHED, refresh};
use crate::states::{Context, Outcome, State, StateFunction};
use crate::system::packages::packages;
use crate::system::packages::sources_list::{Entry, Lists, MAIN_LIST, find_in_stanzas};
use crate::system::{checked_text, without_credentials};

pub(super) const STATES: &[StateFunction] =
    &[StateFunction::of::<Managed>(), StateFunction::of::<Absent>()];

checked_text!(
    /// A part of an entry.
    Part,
    |text| {
        let is_odd = |it: char| it.is_control() || "#[]".contains(it);
        ensure!(!text.contains(is_odd), "expected one line without `#`, `[` and `]`");
        Ok(())
    }
);

#[derive(Deserialize)]
struct Managed {
    name: String,
    file: Option<PathBuf>,
    #[serde(default)]
    clean_file: bool,
    dist: Option<Part>,
    comps: Option<OneOrMany<Part>>,
    architectures: Option<OneOrMany<Part>>,
    signedby: Option<Part>,
    comments: Option<OneOrMany<Part>>,
    enabled: Option<bool>,
    disabled: Option<bool>,
    key_url: Option<String>,
    key_text: Option<String>,
    keyid: Option<OneOrMany<String>>,
    keyserver: Option<String>,
    allow_insecure_key: Option<bool>,
    aptkey: Option<bool>,
    refresh: Option<bool>,
    refresh_db: Option<bool>,
    /// A title, for which apt has no place.
    #[serde(rename = "humanname")]
    _humanname: Option<String>,
    /// apt checks signatures unless the entry says `trusted=yes`.
    gpgcheck: Option<Value>,
}

impl State for Managed {
    const NAME: &str = "pkgrepo.managed";
    const HELP: &str = "Has apt know a repository, and the key that it is signed with.";

    fn check(&self) -> Result<()> {
        ensure!(self.file.is_some() || !self.clean_file, "`clean_file` needs `file`");
        let is_list = self.file().is_absolute() && self.file().extension() == Some("list".as_ref());
        ensure!(is_list, "`file` must be an absolute path that ends in .list");
        ensure!(
            self.gpgcheck.as_ref().is_none_or(|it| *it == 1 || *it == true),
            "`gpgcheck` cannot be turned off; for that, write `[trusted=yes]` in the name"
        );
        self.key(&self.entry()?).map(drop)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        packages(context.work)?;
        let wanted = self.entry()?;
        let mut lists = Lists::read(self.file())?;
        let agrees =
            |entry: &Entry, option: &str| entry.options.get(option) == wanted.options.get(option);
        let old = match find_in_stanzas(&wanted)? {
            Some((path, _)) if wanted.disabled => return Err(not_edited(&path)),
            Some((_, entry))
                if entry.covers(&wanted) && wanted.options.keys().all(|it| agrees(&entry, it)) =>
            {
                Some(entry)
            }
            // apt refuses to do anything while one repository has two keys.
            Some((path, entry))
                if wanted.options.contains_key("signed-by") && !agrees(&entry, "signed-by") =>
            {
                return Err(not_edited(&path));
            }
            _ if self.clean_file => lists.put_alone(&wanted, self.file()),
            _ => lists.put(&wanted, self.file()),
        };
        let shown = shown(&wanted);
        let mut changes = Map::new();
        match old.filter(|old| *old != wanted) {
            _ if !lists.is_changed() => None,
            Some(old) => changes.insert("line", json!({"old": self::shown(&old), "new": shown})),
            None => changes.insert("repo", json!(shown)),
        };
        // The key comes first, so that apt never has an entry that it cannot verify.
        if let Some(key) = self.key(&wanted)?
            && key.install(context, lists.is_changed())?
        {
            changes.insert("key", key.keyring.to_string_lossy().into());
        }
        if changes.is_empty() {
            return Ok(Outcome::unchanged(format!("Package repo '{shown}' already configured")));
        } else if context.test {
            return Ok(Outcome::would(
                format!("Package repo '{shown}' would be configured"),
                changes,
            ));
        }
        context.unmark(REFRESHED);
        let wanted = self.refresh.or(self.refresh_db);
        let ended = lists.write().and_then(|()| refresh(context, wanted, Duration::ZERO));
        Ok(Outcome::after(ended, format!("Configured package repo '{shown}'"), changes))
    }
}

impl Managed {
    fn file(&self) -> &Path {
        self.file.as_deref().unwrap_or(Path::new(MAIN_LIST))
    }

    fn entry(&self) -> Result<Entry> {
        let words = |OneOrMany(parts): &OneOrMany<Part>| {
            let words = parts.iter().flat_map(|part| part.split([',', ' ']));
            Vec::from_iter(words.filter(|word| !word.is_empty()).map(str::to_owned))
        };
        let mut entry = parse(&self.name)?;
        if let Some(suite) = &self.dist {
            ensure!(!suite.is_empty() && !suite.contains(' '), "`dist` must be one word");
            entry.suite = suite.to_string();
        }
        if let Some(components) = &self.comps {
            entry.components = words(components);
        }
        if let Some(architectures) = &self.architectures {
            entry.options.insert("arch".into(), words(architectures).join(","));
        }
        if let Some(path) = &self.signedby {
            ensure!(!path.contains(' '), "`signedby` cannot hold a space");
            entry.options.insert("signed-by".into(), path.to_string());
        }
        if let Some(OneOrMany(comments)) = &self.comments {
            entry.comment = Vec::from_iter(comments.iter().map(|it| it.trim())).join(" ");
        }
        entry.disabled = match (self.enabled, self.disabled) {
            (Some(_), Some(_)) => bail!("only one of `enabled` and `disabled` can be given"),
            (enabled, disabled) => disabled.or(enabled.map(|it| !it)).unwrap_or(entry.disabled),
        };
        // apt refuses to do anything while one entry is malformed.
        ensure!(
            entry.components.is_empty() == entry.suite.ends_with('/'),
            "a suite needs a component, such as `main`, unless it ends in `/`, when it takes none"
        );
        Ok(entry)
    }

    fn key(&self, entry: &Entry) -> Result<Option<Key<'_>>> {
        let origin = match (&self.key_url, &self.key_text, &self.keyid, &self.keyserver) {
            (None, None, None, None) => return Ok(None),
            (Some(url), None, None, None) => {
                let is_refused = url.starts_with("http:") && self.allow_insecure_key == Some(false);
                ensure!(!is_refused, "`key_url` is http, and `allow_insecure_key` is false");
                Origin::Url(url.trim())
            }
            (None, Some(text), None, None) => Origin::Text(text),
            (None, None, Some(OneOrMany(ids)), Some(server)) => Origin::server(server, ids)?,
            _ => bail!("give one of `key_url`, `key_text`, and `keyid` with `keyserver`"),
        };
        let signed_by = entry.options.get("signed-by").map(String::as_str);
        ensure!(
            signed_by.is_some() || self.aptkey != Some(false),
            "`aptkey: False` needs `signed-by`, to say where the key goes"
        );
        Key::new(origin, signed_by, &entry.uri).map(Some)
    }
}

#[derive(Deserialize)]
struct Absent {
    name: String,
}

impl State for Absent {
    const NAME: &str = "pkgrepo.absent";
    const HELP: &str = "Removes a repository from apt's lists. Its key stays.";

    fn check(&self) -> Result<()> {
        parse(&self.name).map(drop)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        packages(context.work)?;
        let unwanted = parse(&self.name)?;
        if let Some((path, _)) = find_in_stanzas(&unwanted)? {
            return Err(not_edited(&path));
        }
        let (mut lists, shown) = (Lists::read(Path::new(MAIN_LIST))?, shown(&unwanted));
        lists.remove(&unwanted);
        if !lists.is_changed() {
            return Ok(Outcome::unchanged(format!("Package repo '{shown}' is absent")));
        } else if context.test {
            return Ok(Outcome::would(
                format!("Package repo '{shown}' would be removed"),
                Map::new(),
            ));
        }
        lists.write()?;
        context.unmark(REFRESHED);
        Ok(Outcome::changed(format!("Removed package repo '{shown}'"), json!({"repo": shown})))
    }
}

fn parse(name: &str) -> Result<Entry> {
    ensure!(!name.starts_with("ppa:"), "`ppa:` is not supported; give the `deb` line and its key");
    Entry::parse(name).context("the name is not an entry of a sources list")
}

fn shown(entry: &Entry) -> String {
    without_credentials(&entry.to_string())
}

fn not_edited(path: &Path) -> anyhow::Error {
    anyhow::anyhow!("the repository is in {}, and Brine edits only .list files", path.display())
}
