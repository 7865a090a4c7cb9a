//! Decides whether an archive must be extracted, clears the way, extracts it and sets the owners.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use brine_runtime::storage;
use brine_states::Outcome;
use brine_system::Exec;
use brine_system::archive::{Destination, Format, Listing, Survey};
use brine_system::filesystem::{Access, Kind, PathAt, SymlinkMode};
use brine_wire::value::{Map, json};

use super::source::{Chosen, cannot_extract};
use super::{Extracted, record};
use crate::states::modules::file::source::Scheme;
use crate::states::table::Context;

/// The most paths that an error names.
const MAX_NAMED: usize = 20;

pub(super) struct Steps<'a> {
    pub(super) state: &'a Extracted,
    pub(super) context: &'a Context<'a>,
    pub(super) owners: Access,
    /// The file that marks an extraction as unfinished.
    pub(super) marker: PathBuf,
    pub(super) is_unfinished: bool,
}

impl Steps<'_> {
    /// Adds to `changes` as it makes them, so that they are reported after an error too.
    pub(super) fn run(&self, mut chosen: Chosen<'_>, changes: &mut Map) -> Result<Outcome> {
        let (state, test, source) = (self.state, self.context.test, chosen.source.redacted());
        let listing = &chosen.record.listing;
        let compares_hash = state.skip_files_list_verify || state.source_hash_update;
        let has_same_hash = chosen.digest().filter(|_| compares_hash).map(|digest| {
            let is_other = |path| std::fs::read_to_string(path).is_ok_and(|it| it != digest);
            digest == chosen.record.extracted
                && !self.latest_hash_files(listing).into_iter().any(is_other)
        });
        let is_settled = has_same_hash == Some(true) && !chosen.is_new && !self.is_unfinished;
        if state.skip_files_list_verify && is_settled {
            return Ok(Outcome::unchanged(format!(
                "{source} was extracted with this `source_hash`"
            )));
        }
        ensure!(
            !listing.is_scattered || state.enforce_toplevel == Some(false),
            "{source} does not have a single top-level directory; `enforce_toplevel: False` extracts it anyway"
        );
        let destination = Destination::find(&state.name)?;
        let survey = match &destination {
            Some(destination) => destination.survey(listing)?,
            None => Survey { lacks_entries: true, ..Survey::default() },
        };
        let named = survey.conflicts.iter().take(MAX_NAMED).map(|it| it.to_string_lossy());
        ensure!(
            survey.conflicts.is_empty() || state.force || state.clean || state.clean_parent,
            "these paths in {} are of another type than in the archive, such as a symlink in place \
             of a directory; `force: True` removes them: {}",
            state.name,
            Vec::from_iter(named).join(", ")
        );
        let reasons = [
            (self.is_unfinished, "an earlier extraction did not finish"),
            (survey.lacks_entries, "some of its members were missing"),
            (!survey.conflicts.is_empty(), "some paths were of another type"),
            (state.source_hash_update && has_same_hash == Some(false), "`source_hash` has changed"),
            (state.overwrite, "`overwrite` is set"),
        ];
        let Some((_, reason)) = reasons.into_iter().find(|(applies, _)| *applies) else {
            if chosen.is_new && !test {
                chosen.record.save(&chosen.record_path)?;
            }
            destination.iter().try_for_each(|it| self.set_owners(it, listing, changes))?;
            let comment = "All files in archive are already present";
            return Ok(match test && !changes.is_empty() {
                true => Outcome::would_change(format!("{comment}, but would get new owners"), ()),
                false => Outcome::unchanged(comment),
            });
        };
        let doomed = destination.as_ref().map(|it| self.in_the_way(it, &chosen, &survey));
        let doomed = doomed.transpose()?.unwrap_or_default();
        if test {
            let comment = format!("{source} would be extracted to {}: {reason}", state.name);
            return Ok(Outcome::would_change(comment, ()));
        }
        self.extract(&chosen, destination, &doomed, changes)?;
        chosen.record.extracted = chosen.digest().unwrap_or_default().into();
        chosen.record.save(&chosen.record_path)?;
        let latest = self.latest_hash_files(&chosen.record.listing);
        latest.iter().try_for_each(|it| record::write(it, chosen.record.extracted.as_bytes()))?;
        storage::remove(&self.marker)?;
        let trimmed =
            state.trim_output.0.map(|count| format!(". Output was trimmed to {count} lines"));
        let trimmed = trimmed.unwrap_or_default();
        Ok(Outcome::unchanged(format!("{source} extracted to {}: {reason}{trimmed}", state.name)))
    }

    /// The files that hold the `source_hash` last extracted to the destination by this state, and
    /// with these members. They show that another source has replaced this one, as before a rollback.
    fn latest_hash_files(&self, listing: &Listing) -> [PathBuf; 2] {
        let (name, members) = (self.state.name.to_string(), blake3::hash(&listing.to_bytes()));
        let path = |kind: &str, key: &str| {
            record::path(self.context.host.data_dir(), &[kind, name.as_str(), key])
        };
        [path("state", &self.context.chunk.id), path("members", &members.to_hex())]
    }

    /// The paths that `clean`, `clean_parent` or `force` removes.
    fn in_the_way(
        &self,
        destination: &Destination,
        chosen: &Chosen<'_>,
        survey: &Survey<'_>,
    ) -> Result<Vec<PathAt>> {
        let locate = |path: &Path| destination.locate(path, SymlinkMode::NoFollow);
        let paths = if self.state.clean_parent {
            ensure!(
                destination.path_at().path().parent().is_some(),
                "`clean_parent` cannot empty /"
            );
            destination.path_at().children()?
        } else if self.state.clean {
            chosen.record.listing.top_level().map(locate).collect::<Result<_>>()?
        } else {
            survey.conflicts.iter().copied().map(locate).collect::<Result<_>>()?
        };
        if chosen.source.scheme == Scheme::Local {
            let source = PathAt::resolve(&chosen.source.local_path()?, SymlinkMode::Follow)?;
            let removes_source = paths.iter().any(|it| source.path().starts_with(it.path()));
            ensure!(
                !removes_source,
                "clearing {} would remove the archive {source}",
                self.state.name
            );
        }
        Ok(paths)
    }

    fn extract(
        &self,
        chosen: &Chosen<'_>,
        destination: Option<Destination>,
        doomed: &[PathAt],
        changes: &mut Map,
    ) -> Result<()> {
        let (state, archive) = (self.state, chosen.open(self.context)?);
        let directory = format!("{}/", state.name.to_string().trim_end_matches('/'));
        record::write(&self.marker, b"")?;
        let mut removed = Vec::new();
        for path_at in doomed {
            if path_at.status()?.is_some() {
                removed.push(path_at.to_string());
                changes.insert("removed", json!(removed));
                path_at.remove()?;
            }
        }
        let destination = match destination {
            Some(existing) if state.clean_parent => {
                self.owners.apply(existing.path_at()).map(|()| existing)?
            }
            Some(existing) => existing,
            None => {
                let created = Destination::create(&state.name, &self.owners)?;
                changes.insert("directories_created", json!([directory]));
                created
            }
        };
        let mut names = Vec::new();
        let extracted = destination.extract(&archive, &Access::default(), &mut names);
        names.truncate(state.trim_output.0.unwrap_or(usize::MAX));
        // Salt lists the directories of a tar archive with a slash only when it runs tar.
        let has_slashes = chosen.options.format == Format::Zip || !state.options.is_empty();
        let names = names.iter().map(|it| if has_slashes { it } else { it.trim_end_matches('/') });
        changes.extend((names.len() > 0).then(|| ("extracted_files", names.collect())));
        extracted.with_context(|| cannot_extract(chosen.source))?;
        self.set_owners(&destination, &chosen.record.listing, changes)
    }

    fn set_owners(
        &self,
        destination: &Destination,
        listing: &Listing,
        changes: &mut Map,
    ) -> Result<()> {
        if self.owners.user.is_none() && self.owners.group.is_none() {
            return Ok(());
        }
        let Some(path) = &self.state.enforce_ownership_on else {
            return listing.top_level().try_for_each(|path| {
                self.set_owners_below(&destination.locate(path, SymlinkMode::NoFollow)?, changes)
            });
        };
        let path_at =
            destination.locate(path.strip_prefix(&*self.state.name)?, SymlinkMode::Follow)?;
        ensure!(
            path_at.status()?.is_some(),
            "{path}, which `enforce_ownership_on` names, does not exist"
        );
        self.set_owners_below(&path_at, changes)
    }

    fn set_owners_below(&self, path_at: &PathAt, changes: &mut Map) -> Result<()> {
        let Some(status) = path_at.status()? else { return Ok(()) };
        if !self.owners.changes(&status).is_empty() {
            if !self.context.test {
                self.owners.apply(path_at)?;
            }
            changes.insert("updated ownership", true.into());
        }
        let children =
            if status.kind == Kind::Directory { path_at.children()? } else { Vec::new() };
        children.iter().try_for_each(|child| self.set_owners_below(child, changes))
    }
}
