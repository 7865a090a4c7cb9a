//! The `pkgrepo` states on a host with apt.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use brine_runtime::url::without_credentials;
use brine_states::Outcome;
use brine_system::filesystem::write_atomically;
use brine_system::packages::sources::{AptSources, RepoEntry, is_read_by_apt};
use brine_system::packages::{Apt, Options, boolean};
use brine_wire::value::{Map, json};

use super::super::pkg::{REFRESHED, refresh, with_ignored};
use super::arguments::{Absent, Managed};
use super::entry::parse;
use super::key::{check_key_id, keyrings_with_only};
use super::ppa::{Ppa, ubuntu_codename};
use super::undo::Undo;
use crate::states::table::Context;

/// The arguments with which Salt edits a `.sources` file.
const STANZA_ARGUMENTS: [&str; 4] = ["suites", "types", "uris", "Trusted"];

impl Managed {
    pub(super) fn check_for_apt(&self) -> Result<()> {
        ensure!(!self.consolidate, "the argument `consolidate` is not supported");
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
        self.key(&self.entry(|| Ok("any".into()))?).map(drop)
    }

    pub(super) fn apply_to_apt(&self, context: &Context<'_>) -> Result<Outcome> {
        let mut ignored = Vec::from_iter(context.extra.iter().map(|(name, _)| name.as_str()));
        if let Some(name) = ignored.iter().find(|name| STANZA_ARGUMENTS.contains(name)) {
            bail!("the argument `{name}` is not supported");
        }
        ignored.extend(
            self.gpgcheck.as_ref().filter(|it| boolean(it) != Some(true)).map(|_| "gpgcheck"),
        );
        ignored.extend(self.unused_key_arguments()?);
        let mut wanted = self.entry(ubuntu_codename)?;
        let Some(ppa) = self.ppa()? else {
            return Ok(with_ignored(self.put(context, &wanted, self.file.as_deref())?, &ignored));
        };
        let file = self.file.clone().unwrap_or_else(|| ppa.list_file(&wanted.suite));
        // An entry that another program wrote has its key somewhere else, and maybe another URI.
        let sources = AptSources::read(context.host, &[])?;
        let mut enabled = Vec::from_iter(sources.entries().map(|it| it.1).filter(|it| {
            (!it.disabled && ppa.is_source_of(it))
                && (&it.kind, &it.suite) == (&wanted.kind, &wanted.suite)
        }));
        drop(sources);
        // `signedby` replaces that key, and the URI stays so that no second entry is added.
        if self.signedby.is_some() && !wanted.disabled {
            let keeps_uri = self.uri.is_none() && self.ppa_auth.is_none();
            if let Some(entry) = enabled.first().filter(|_| keeps_uri) {
                wanted.uri.clone_from(&entry.uri);
            }
            enabled.clear();
        }
        let foreign = enabled
            .into_iter()
            .find(|it| it.options.get("signed-by") != wanted.options.get("signed-by"));
        let mut outcome = match foreign {
            Some(entry) if wanted.disabled => {
                // A key embedded in a stanza cannot be written in a one-line entry.
                let entry = match entry
                    .options
                    .get("signed-by")
                    .is_some_and(|it| it.starts_with("-----"))
                {
                    true => RepoEntry { uri: entry.uri, ..wanted },
                    false => RepoEntry { disabled: true, ..entry },
                };
                self.put(context, &entry, Some(&file))?
            }
            Some(_) => Outcome::unchanged(format!("Package repo '{ppa}' already configured")),
            None => self.put(context, &wanted, Some(&file))?,
        };
        if let Some(repo) = outcome.changes.get_mut("repo") {
            *repo = ppa.to_string().into();
        }
        Ok(with_ignored(outcome, &ignored))
    }

    fn put(
        &self,
        context: &Context<'_>,
        wanted: &RepoEntry,
        file: Option<&Path>,
    ) -> Result<Outcome> {
        // A PPA's entry that is being disabled may be another program's, with a shared keyring.
        let key = if wanted.disabled && self.ppa()?.is_some() { None } else { self.key(wanted)? };
        let written = file.into_iter().chain(key.iter().map(|key| &*key.keyring));
        let mut sources = AptSources::read(context.host, &Vec::from_iter(written))?;
        let file = file.map(|file| sources.locate(file)).transpose()?;
        let old = match file.as_deref() {
            Some(file) if self.clean_file => sources.put_exclusive(wanted, file)?,
            file => sources.put(wanted, file)?,
        };
        let updated_siblings = sources.share_key_and_login(wanted, file.as_deref());
        sources.check_login(wanted)?;
        let remaining_error = sources.check(context.host, wanted)?;
        let (redacted, mut files) = (redacted(wanted), sources.changes());
        let mut changes = Map::new();
        match old.filter(|old| old != wanted) {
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
            None => self.fetch_lists(context, &sources.standalone(wanted)),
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

    /// Refreshes the package lists. The outer error means that apt rejects `wanted`, and the inner
    /// one is any other failure.
    fn fetch_lists(&self, context: &Context<'_>, wanted: &RepoEntry) -> Result<Result<()>> {
        let fetched = refresh(context, self.wants_refresh()?, &Options::default());
        // A bad signature is only a warning while apt has older lists of the repository.
        let is_rejection = |line: &&str| line.contains("The repository is not updated");
        let is_clean =
            fetched.as_ref().is_ok_and(|it| !it.warnings.lines().any(|it| is_rejection(&it)));
        // Fetch this repository alone, to find out whether it is the cause.
        if !is_clean && !wanted.disabled {
            let warnings = Apt::new(context.host).refresh_only(wanted);
            let warnings = warnings.context("apt rejects the repository")?;
            if let Some(warning) = warnings.lines().find(is_rejection) {
                bail!("apt rejects the repository:\n{warning}");
            }
        }
        Ok(fetched.map(drop))
    }
}

impl Absent {
    pub(super) fn check_for_apt(&self) -> Result<()> {
        self.keyid.as_deref().map(check_key_id).transpose()?;
        let ppa = Ppa::of(&self.name, self.ppa.as_deref())?;
        ensure!(ppa.is_some() || !self.keyid_ppa, "`keyid_ppa` needs a `ppa`");
        if ppa.is_some() { Ok(()) } else { parse(&self.name).map(drop) }
    }

    pub(super) fn apply_to_apt(&self, context: &Context<'_>) -> Result<Outcome> {
        let mut sources = AptSources::read(context.host, &[])?;
        let ppa = Ppa::of(&self.name, self.ppa.as_deref())?;
        let (unwanted, redacted) = match &ppa {
            Some(ppa) => {
                let entries = sources.entries().map(|it| it.1).filter(|it| ppa.is_source_of(it));
                (Vec::from_iter(entries), ppa.to_string())
            }
            None => parse(&self.name).map(|entry| (vec![entry.clone()], redacted(&entry)))?,
        };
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
        let result = result.and_then(|()| {
            for keyring in self.keyrings(context, &sources, ppa.as_ref())? {
                fs::remove_file(&keyring)
                    .with_context(|| format!("cannot remove {}", keyring.display()))?;
                changes.insert("keyid", json!(self.keyid.as_deref().unwrap_or(&redacted)));
            }
            Ok(())
        });
        Ok(Outcome::from_result(result, format!("Removed package repo '{redacted}'"), changes))
    }

    /// The keyrings that `keyid` and `keyid_ppa` name, except those that an entry still uses.
    fn keyrings(
        &self,
        context: &Context<'_>,
        sources: &AptSources,
        ppa: Option<&Ppa<'_>>,
    ) -> Result<Vec<PathBuf>> {
        let mut paths = match &self.keyid {
            Some(id) => keyrings_with_only(context.host, id)?,
            None => Vec::new(),
        };
        let own = ppa.filter(|_| self.keyid_ppa).map(|ppa| PathBuf::from(ppa.keyring()));
        paths.extend(own.filter(|path| path.exists() && !paths.contains(path)));
        for (_, entry) in sources.entries() {
            let used = entry.options.get("signed-by").map_or("", String::as_str);
            paths.retain(|path| used.split(',').all(|it| Path::new(it) != path));
        }
        Ok(paths)
    }
}

fn redacted(entry: &RepoEntry) -> String {
    without_credentials(&entry.to_string())
}
