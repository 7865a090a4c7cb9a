//! The `archive.extracted` state.

mod record;
mod source;
mod steps;

use std::path::{Component, Path, PathBuf};

use anyhow::{Result, ensure};
use brine_runtime::config::{OneOrMany, Secret};
use brine_runtime::storage;
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::Exec;
use brine_system::archive::{Format, Options, TrimOutput};
use brine_system::argument_types::CommaList;
use brine_system::command::split_words;
use brine_system::filesystem::{AbsolutePath, Access, PathLock, SymlinkMode};
use brine_wire::value::Map;
use serde::Deserialize;

use super::file::signature::{Signature, Signing};
use super::file::source::{Scheme, Source};
use crate::exec::BlockingContext;
use crate::states::table::{Context, states};
use source::Chosen;
use steps::Steps;

states!(Extracted);

#[derive(Deserialize)]
struct Extracted {
    name: AbsolutePath,
    source: OneOrMany<Source>,
    source_hash: Option<String>,
    source_hash_name: Option<String>,
    #[serde(default)]
    signature: Signature,
    #[serde(default)]
    source_hash_sig: Signature,
    signed_by_any: Option<OneOrMany<String>>,
    signed_by_all: Option<OneOrMany<String>>,
    keyring: Option<String>,
    gnupghome: Option<AbsolutePath>,
    sig_backend: Option<String>,
    #[serde(default)]
    source_hash_update: bool,
    #[serde(default)]
    skip_files_list_verify: bool,
    #[serde(default)]
    skip_verify: bool,
    password: Option<Secret>,
    #[serde(default)]
    options: String,
    #[serde(default)]
    list_options: String,
    #[serde(default)]
    force: bool,
    #[serde(default)]
    overwrite: bool,
    #[serde(default)]
    clean: bool,
    #[serde(default)]
    clean_parent: bool,
    user: Option<String>,
    group: Option<String>,
    if_missing: Option<AbsolutePath>,
    #[serde(default)]
    trim_output: TrimOutput,
    extract_perms: Option<bool>,
    enforce_toplevel: Option<bool>,
    enforce_ownership_on: Option<AbsolutePath>,
    archive_format: Option<Format>,
    #[serde(default)]
    excludes: CommaList,
    #[serde(default)]
    use_etag: bool,
    /// There is only one way to extract a zip archive.
    #[serde(rename = "use_cmd_unzip")]
    _use_cmd_unzip: Option<bool>,
    /// The listing of a download is kept, and the download never is.
    #[serde(rename = "keep_source")]
    _keep_source: Option<bool>,
    #[serde(rename = "keep")]
    _keep: Option<bool>,
}

impl State<BlockingContext> for Extracted {
    const NAME: &str = "archive.extracted";
    const HELP: &str = "Extracts a tar or zip archive into the directory `name`, unless all of its \
        members are there. Nothing is written outside of that directory.";
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredExcept(&["runas"]);

    fn check(&self) -> Result<()> {
        ensure!(!self.source.0.is_empty(), "`source` is empty");
        ensure!(
            !(self.clean && self.clean_parent),
            "`clean` and `clean_parent` cannot both be set"
        );
        ensure!(
            !(self.skip_files_list_verify && self.skip_verify),
            "`skip_files_list_verify` and `skip_verify` cannot both be set"
        );
        let is_plain = |path: &Path| !path.components().any(|part| part == Component::ParentDir);
        ensure!(
            self.enforce_ownership_on
                .as_ref()
                .is_none_or(|it| it.starts_with(&*self.name) && is_plain(it)),
            "`enforce_ownership_on` must be within {}",
            self.name
        );
        for source in &self.source.0 {
            let is_exempt = source.scheme != Scheme::Web || self.skip_verify || self.use_etag;
            ensure!(
                is_exempt || self.hash_of(source).is_some(),
                "{} needs a `source_hash`, or `skip_verify`",
                source.redacted()
            );
            self.options(source)?;
        }
        self.signing().check(&Vec::from_iter(self.source.0.iter().map(|it| self.hash_of(it))))
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let _lock = PathLock::acquire(context.host, &self.name, SymlinkMode::Follow)?;
        // This file exists from the first change until the last is on disk. The files of an
        // unfinished extraction, `if_missing` among them, do not show that it is done.
        let sources = self.source.0.iter().map(|source| &*source.address);
        let name = self.name.to_string();
        let key = Vec::from_iter(["unfinished", &name].into_iter().chain(sources));
        let marker = record::path(context.host.data_dir(), &key);
        let is_unfinished = storage::read(&marker)?.is_some();
        if let Some(path) = self.if_missing.as_ref().filter(|it| it.exists() && !is_unfinished) {
            return Ok(Outcome::unchanged(format!("Path {path} exists")));
        }
        let owners = Access::new(self.user.as_deref(), self.group.as_deref(), None)?;
        if !context.test {
            owners.verify()?;
        }
        let Some(chosen) = Chosen::find(&self, context)? else {
            let comment =
                format!("The archive would be downloaded, and extracted to {name} if need be");
            return Ok(Outcome::would_change(comment, Map::new()));
        };
        let mut changes = Map::new();
        let steps = Steps { state: &self, context, owners, marker, is_unfinished };
        let outcome = steps.run(chosen, &mut changes);
        let mut outcome = outcome.unwrap_or_else(|error| Outcome::failed(format!("{error:#}")));
        if self.source_hash_update && self.source.0.iter().all(|it| self.hash_of(it).is_none()) {
            outcome
                .warnings
                .push("`source_hash_update` has no effect without a `source_hash`.".into());
        }
        Ok(outcome.with_changes(changes))
    }
}

impl Extracted {
    fn hash_of<'a>(&'a self, source: &'a Source) -> Option<&'a str> {
        let hash = source.hash.as_deref().or(self.source_hash.as_deref());
        hash.filter(|hash| !hash.is_empty() && !self.skip_verify)
    }

    fn signing(&self) -> Signing<'_> {
        Signing {
            signature: &self.signature,
            source_hash_sig: &self.source_hash_sig,
            signed_by_any: self.signed_by_any.as_ref(),
            signed_by_all: self.signed_by_all.as_ref(),
            keyring: self.keyring.as_deref(),
            gnupghome: self.gnupghome.as_ref(),
            sig_backend: self.sig_backend.as_deref(),
        }
    }

    fn options(&self, source: &Source) -> Result<Options> {
        let format = self.archive_format.map_or_else(|| Format::guess(&source.address), Ok)?;
        let mut options = Options::parse(format, &self.options)?;
        options.password = self.password.clone().filter(|it| !it.expose().is_empty());
        if format == Format::Zip {
            options.uses_modes = self.extract_perms != Some(false);
            self.excludes.0.iter().for_each(|pattern| options.exclude(pattern));
        } else {
            ensure!(options.password.is_none(), "`password` is only for zip archives");
            ensure!(
                self.excludes.0.is_empty(),
                "`excludes` is only for zip archives; use `--exclude` in `options`"
            );
            if options.decompressor.is_empty() {
                options.decompressor = split_words(&self.list_options)?;
            }
        }
        Ok(options)
    }

    /// The file for a source's record. Its name covers the destination, and everything but the
    /// content that a listing and its verification depend on.
    fn record_path(&self, source: &Source, context: &Context<'_>) -> PathBuf {
        let signing = self.signing();
        let mut key =
            vec!["listing", self.name.to_str().unwrap_or_default(), &source.address, &self.options];
        key.extend(self.excludes.0.iter().map(String::as_str));
        key.extend(signing.source_requirements());
        record::path(context.host.data_dir(), &key)
    }
}
