//! Chooses the source of an archive, and lists it or recalls its listing.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context as _, Result, anyhow, ensure};
use brine_sls::tree::Content;
use brine_system::archive::{Archive, Options};
use brine_system::filesystem::Algorithm;

use super::Extracted;
use super::record::Record;
use crate::states::modules::file::checksum::Checksum;
use crate::states::modules::file::signature::Signing;
use crate::states::modules::file::source::{Scheme, Source};
use crate::states::table::Context;

/// The first source that exists.
pub(super) struct Chosen<'a> {
    pub(super) source: &'a Source,
    pub(super) options: Options,
    pub(super) record: Record,
    pub(super) record_path: PathBuf,
    /// The record is not the one on disk.
    pub(super) is_new: bool,
    checksum: Option<Checksum>,
    signing: Signing<'a>,
    /// Verified content. It is `None` if the record made it unnecessary to fetch any.
    content: Option<Content>,
}

impl<'a> Chosen<'a> {
    /// Returns `None` in test mode if it would take a download to know more.
    pub(super) fn find(state: &'a Extracted, context: &Context<'_>) -> Result<Option<Self>> {
        let (mut failure, signing) = (None, state.signing());
        for source in &state.source.0 {
            let find = |hash| {
                let name = state.source_hash_name.as_deref();
                Checksum::find(hash, name, "".as_ref(), source, true, &signing, context)
            };
            let checksum = state.hash_of(source).map(find).transpose()?;
            let record_path = state.record_path(source, context);
            let old = Record::load(&record_path);
            let digest = checksum.as_ref().map(|it| it.digest.clone());
            let is_known = old.as_ref().is_some_and(|it| Some(&it.fingerprint) == digest.as_ref());
            let opened = match source.scheme {
                Scheme::Web if is_known => None,
                Scheme::Salt if is_known && state.source.0.len() == 1 => None,
                Scheme::Web if context.test => return Ok(None),
                _ => match source.open(true, context) {
                    Ok(None) => continue,
                    Err(error) if source.scheme == Scheme::Web => {
                        failure = Some(error);
                        continue;
                    }
                    opened => opened?,
                },
            };
            let fingerprint = match (&digest, &opened) {
                (None, Some(content)) => fingerprint(content, source.scheme)?,
                _ => digest.clone().unwrap_or_default(),
            };
            let (options, content) = (state.options(source)?, opened.filter(|_| !is_known));
            let is_new = old.as_ref().is_none_or(|it| it.fingerprint != fingerprint);
            let record = match (old, &content) {
                (Some(old), _) if !is_new => old,
                (old, content) => {
                    let content = content.as_ref().context("the archive was not fetched")?;
                    checksum.iter().try_for_each(|it| it.verify(content, source))?;
                    signing.verify_source(content, source, true, context)?;
                    let archive = Archive::new(context.host, duplicate(content)?, &options)?;
                    let listing = archive.list(true).with_context(|| cannot_extract(source))?;
                    let extracted = old.map(|it| it.extracted).unwrap_or_default();
                    Record { fingerprint, extracted, listing }
                }
            };
            ensure!(
                !record.listing.entries.is_empty(),
                "{} has nothing to extract",
                source.redacted()
            );
            return Ok(Some(Self {
                source,
                options,
                record,
                record_path,
                is_new,
                checksum,
                signing,
                content,
            }));
        }
        let tried = Vec::from_iter(state.source.0.iter().map(Source::redacted)).join(" or ");
        Err(failure.unwrap_or_else(|| anyhow!("there is no source file {tried}")))
    }

    /// The digest that `source_hash` gives.
    pub(super) fn digest(&self) -> Option<&str> {
        self.checksum.as_ref().map(|it| &*it.digest)
    }

    /// Fetches the archive if need be, and checks it.
    pub(super) fn open<'s>(&'s self, context: &'s Context<'_>) -> Result<Archive<'s>> {
        let content = match &self.content {
            Some(content) => duplicate(content)?,
            None => {
                let content = self.source.open(true, context)?;
                let missing = || format!("there is no source file {}", self.source.redacted());
                let content = content.with_context(missing)?;
                self.checksum.iter().try_for_each(|it| it.verify(&content, self.source))?;
                content
            }
        };
        if !self.is_new {
            self.signing.verify_source(&content, self.source, true, context)?;
        }
        let archive = Archive::new(context.host, content, &self.options)?;
        if !self.is_new {
            archive.list(true).with_context(|| cannot_extract(self.source))?;
        }
        Ok(archive)
    }
}

pub(super) fn cannot_extract(source: &Source) -> String {
    format!("cannot extract {}", source.redacted())
}

fn duplicate(content: &Content) -> Result<Content> {
    Ok(match content {
        Content::Bytes(bytes) => Content::Bytes(bytes.clone()),
        Content::File(file) => Content::File(file.try_clone()?),
    })
}

/// Identifies content that has no checksum. A file that stays on disk need not be read for that.
fn fingerprint(content: &Content, scheme: Scheme) -> Result<String> {
    match content {
        Content::File(file) if scheme != Scheme::Web => {
            let it = file.metadata()?;
            Ok(format!("{} {} {} {}.{}", it.dev(), it.ino(), it.len(), it.ctime(), it.ctime_nsec()))
        }
        _ => Algorithm::Sha256.digest(content),
    }
}
