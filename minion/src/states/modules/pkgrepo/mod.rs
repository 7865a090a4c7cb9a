//! The `pkgrepo.managed` and `pkgrepo.absent` states.

mod key;
mod undo;

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use brine_runtime::config::OneOrMany;
use brine_runtime::url::without_credentials;
use brine_states::{Outcome, State};
use brine_system::checked_text;
use brine_system::filesystem::write_atomically;
use brine_system::packages::packages;
use brine_system::packages::sources::{AptSources, RepoEntry, is_read_by_apt};
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use super::pkg::{REFRESHED, refresh};
use crate::exec::BlockingContext;
use crate::states::table::{Context, states};
use key::{Key, KeySource};
use undo::Undo;

states!(Managed, Absent);

checked_text!(
    /// One field of a sources list entry.
    Part,
    |text| {
        let is_forbidden = |it: char| it.is_control() || "#[]".contains(it);
        ensure!(!text.contains(is_forbidden), "expected one line without `#`, `[` and `]`");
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
    /// Ignored: apt has no field for a title.
    #[serde(rename = "humanname")]
    _humanname: Option<String>,
    /// apt checks signatures unless the entry says `trusted=yes`.
    gpgcheck: Option<Value>,
}

impl State<BlockingContext> for Managed {
    const NAME: &str = "pkgrepo.managed";
    const HELP: &str = "Adds an apt repository and its signing key.";

    fn check(&self) -> Result<()> {
        ensure!(self.file.is_some() || !self.clean_file, "`clean_file` needs `file`");
        if let Some(file) = &self.file {
            let is_list = file.is_absolute() && file.extension() == Some("list".as_ref());
            ensure!(is_list, "`file` must be an absolute path that ends in .list");
            ensure!(
                file.file_name().is_some_and(is_read_by_apt),
                "apt would ignore {file:?}: the name of `file` may have only ASCII letters, digits \
                 and `_-:.`, and no `.` in front"
            );
        }
        ensure!(
            self.gpgcheck.as_ref().is_none_or(|it| *it == 1 || *it == true),
            "`gpgcheck` cannot be turned off; for that, write `[trusted=yes]` in the name"
        );
        self.key(&self.entry()?).map(drop)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        packages(context.host)?;
        let wanted = self.entry()?;
        let key = self.key(&wanted)?;
        let written = self.file.as_deref().into_iter().chain(key.iter().map(|key| &*key.keyring));
        let mut sources = AptSources::read(context.host, &Vec::from_iter(written))?;
        let file = self.file.as_deref().map(|file| sources.locate(file)).transpose()?;
        let old = match file.as_deref() {
            Some(file) if self.clean_file => sources.put_exclusive(&wanted, file)?,
            file => sources.put(&wanted, file)?,
        };
        let updated_siblings = sources.share_key_and_login(&wanted, file.as_deref());
        sources.check_login(&wanted)?;
        let remaining_error = sources.check(context.host, &wanted)?;
        let (redacted, mut files) = (redacted(&wanted), sources.changes());
        let mut changes = Map::new();
        match old.filter(|old| *old != wanted) {
            _ if files.is_empty() => None,
            Some(old) => {
                changes.insert("line", json!({"old": self::redacted(&old), "new": redacted}))
            }
            None => changes.insert("repo", json!(redacted)),
        };
        if !updated_siblings.is_empty() {
            changes.insert(
                "other lines",
                json!(Vec::from_iter(updated_siblings.iter().map(self::redacted))),
            );
        }
        // Write the key first, so that apt never has an entry that it cannot verify.
        if let Some(key) = &key
            && let Some(content) = key.new_content(context, !files.is_empty())?
        {
            files.insert(0, (&key.keyring, content));
            changes.insert("key", key.keyring.to_string_lossy().into());
        }
        if changes.is_empty() {
            return Ok(Outcome::unchanged(format!("Package repo '{redacted}' already configured")));
        } else if context.test {
            return Ok(match remaining_error {
                Some(error) => Outcome::failed(format!("{error:#}")).with_changes(changes),
                None => Outcome::would_change(
                    format!("Package repo '{redacted}' would be configured"),
                    changes,
                ),
            });
        }
        context.clear_once(REFRESHED);
        let mut undo = Undo::default();
        let written = files.iter().try_for_each(|(path, content)| undo.write(path, content));
        let accepted = written.and_then(|()| match remaining_error {
            Some(error) => Ok(Err(error)),
            None => self.fetch_lists(context, &sources.standalone(&wanted)),
        });
        Ok(match accepted {
            Ok(result) => Outcome::from_result(
                result,
                format!("Configured package repo '{redacted}'"),
                changes,
            ),
            Err(error) => {
                context.clear_once(REFRESHED);
                match undo.restore() {
                    Ok(()) => Outcome::failed(format!("{error:#}\nThe changes were undone.")),
                    Err(second) => {
                        let why = format!("{error:#}\nThe changes could not be undone: {second:#}");
                        Outcome::failed(why).with_changes(changes)
                    }
                }
            }
        })
    }
}

impl Managed {
    /// Refreshes the package lists. The outer error means that apt rejects `wanted`, and the inner
    /// one is any other failure.
    fn fetch_lists(&self, context: &Context<'_>, wanted: &RepoEntry) -> Result<Result<()>> {
        let fetched = refresh(context, self.refresh.or(self.refresh_db), Duration::ZERO);
        // A bad signature is only a warning while apt has older lists of the repository.
        let is_rejection = |line: &&str| line.contains("The repository is not updated");
        let is_clean =
            fetched.as_ref().is_ok_and(|it| !it.warnings.lines().any(|it| is_rejection(&it)));
        // Fetch this repository alone, to find out whether it is the cause.
        if !is_clean && !wanted.disabled {
            let warnings = packages(context.host)?.refresh_only(wanted);
            let warnings = warnings.context("apt rejects the repository")?;
            if let Some(warning) = warnings.lines().find(is_rejection) {
                bail!("apt rejects the repository:\n{warning}");
            }
        }
        Ok(fetched.map(drop))
    }

    fn entry(&self) -> Result<RepoEntry> {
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

    fn key(&self, entry: &RepoEntry) -> Result<Option<Key<'_>>> {
        let source = match (&self.key_url, &self.key_text, &self.keyid, &self.keyserver) {
            (None, None, None, None) => return Ok(None),
            (Some(url), None, None, None) => {
                let is_refused = url.starts_with("http:") && self.allow_insecure_key == Some(false);
                ensure!(!is_refused, "`key_url` is http, and `allow_insecure_key` is false");
                KeySource::Url(url.trim())
            }
            (None, Some(text), None, None) => KeySource::Text(text),
            (None, None, Some(OneOrMany(ids)), Some(server)) => KeySource::server(server, ids)?,
            _ => bail!("give one of `key_url`, `key_text`, and `keyid` with `keyserver`"),
        };
        let signed_by = entry.options.get("signed-by").map(String::as_str);
        ensure!(
            signed_by.is_some() || self.aptkey != Some(false),
            "`aptkey: False` needs `signed-by`, to say where the key goes"
        );
        Key::new(source, signed_by, &entry.uri).map(Some)
    }
}

#[derive(Deserialize)]
struct Absent {
    name: String,
}

impl State<BlockingContext> for Absent {
    const NAME: &str = "pkgrepo.absent";
    const HELP: &str = "Removes a repository from apt's lists. Its key stays.";

    fn check(&self) -> Result<()> {
        parse(&self.name).map(drop)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        packages(context.host)?;
        let unwanted = parse(&self.name)?;
        let (mut sources, redacted) = (AptSources::read(context.host, &[])?, redacted(&unwanted));
        sources.remove(&unwanted)?;
        let files = sources.changes();
        if files.is_empty() {
            return Ok(Outcome::unchanged(format!("Package repo '{redacted}' is absent")));
        } else if context.test {
            return Ok(Outcome::would_change(
                format!("Package repo '{redacted}' would be removed"),
                Map::new(),
            ));
        }
        context.clear_once(REFRESHED);
        let mut changes = Map::new();
        let result = files.iter().try_for_each(|(path, content)| {
            match content.is_empty() && !sources.is_main_list(path) {
                true => fs::remove_file(path)
                    .with_context(|| format!("cannot remove {}", path.display()))?,
                false => write_atomically(path, content, 0o644)?,
            }
            changes.insert("repo", json!(redacted));
            Ok(())
        });
        Ok(Outcome::from_result(result, format!("Removed package repo '{redacted}'"), changes))
    }
}

fn parse(name: &str) -> Result<RepoEntry> {
    ensure!(!name.starts_with("ppa:"), "`ppa:` is not supported; give the `deb` line and its key");
    let is_forbidden = |it: char| it.is_control() && it != '\t';
    ensure!(!name.trim().contains(is_forbidden), "the name must be one line");
    RepoEntry::parse(name).context("the name is not an entry of a sources list")
}

fn redacted(entry: &RepoEntry) -> String {
    without_credentials(&entry.to_string())
}
