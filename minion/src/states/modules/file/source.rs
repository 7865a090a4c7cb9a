//! Fetches and renders the sources of a file.

use std::fs::File;
use std::path::Path;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use brine_runtime::url;
use brine_sls::tree::Content;
use brine_system::download;
use brine_system::filesystem::{
    AbsolutePath, Encoding, PathAt, SymlinkMode, Unencodable, read_all,
};
use brine_wire::value::{Map, Value};
use serde::Deserialize;

use super::checksum::Checksum;
use super::self_source;
use super::signature::Signing;
use crate::states::table::Context;

/// A source URL or path. In a list it can also be a map from the URL to its `source_hash`.
#[derive(Clone, Deserialize)]
#[serde(try_from = "Value")]
pub(in crate::states::modules) struct Source {
    pub(in crate::states::modules) address: String,
    pub(in crate::states::modules) hash: Option<String>,
    pub(in crate::states::modules) scheme: Scheme,
}

#[derive(Clone, Copy, PartialEq)]
pub(in crate::states::modules) enum Scheme {
    Salt,
    Local,
    Web,
}

impl TryFrom<Value> for Source {
    type Error = anyhow::Error;

    fn try_from(value: Value) -> Result<Self> {
        let only_entry =
            value.as_object().filter(|map| map.len() == 1).and_then(|it| it.iter().next());
        let (address, hash) = match (value.as_str(), only_entry) {
            (Some(address), _) => (address, None),
            (_, Some((address, hash))) => (address.as_str(), hash.as_str().map(String::from)),
            _ => bail!("expected an address"),
        };
        let scheme = match address.split_once("://").map(|(scheme, _)| scheme) {
            _ if address.starts_with('/') || address.is_empty() => Scheme::Local,
            Some("file") => Scheme::Local,
            Some("salt") => Scheme::Salt,
            Some("http" | "https") => Scheme::Web,
            Some(other) if other.chars().all(char::is_alphanumeric) => {
                bail!("{other}:// is not supported")
            }
            _ => {
                bail!("expected a salt://, file://, http:// or https:// URL, or an absolute path")
            }
        };
        Ok(Self { address: address.into(), hash, scheme })
    }
}

impl Source {
    pub(in crate::states::modules) fn local_path(&self) -> Result<AbsolutePath> {
        self.address.strip_prefix("file://").unwrap_or(&self.address).to_owned().try_into()
    }

    /// The address without anything that may be a password or a token.
    pub(in crate::states::modules) fn redacted(&self) -> String {
        url::redact(&self.address)
    }

    /// `None` if there is no such file.
    pub(in crate::states::modules) fn open(
        &self,
        verify_ssl: bool,
        context: &Context<'_>,
    ) -> Result<Option<Content>> {
        match self.scheme {
            Scheme::Salt => context.file(&self.address),
            Scheme::Local => {
                let found = PathAt::existing(&self.local_path()?, SymlinkMode::Follow)?;
                found.map(|(path_at, _)| path_at.open().map(Content::File)).transpose()
            }
            Scheme::Web => download::fetch(context.host, &self.address, verify_ssl)
                .with_context(|| format!("cannot fetch {}", self.redacted()))
                .map(Some),
        }
    }
}

/// The `template` argument: whether to render. The context chooses the language by it.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(try_from = "Value")]
pub(super) struct Template(pub(super) bool);

impl TryFrom<Value> for Template {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        match value {
            _ if value == "jinja" || value == "py" => Ok(Self(true)),
            _ if value == false || value == "" => Ok(Self(false)),
            other => {
                Err(format!("{other} is not supported; the template languages are jinja and py"))
            }
        }
    }
}

pub(super) type Variables = Map;

impl Template {
    /// The template variables, or `None` if rendering is off. `context` replaces whole keys of
    /// `defaults`.
    pub(super) fn variables(self, defaults: &Variables, context: &Variables) -> Option<Variables> {
        self.0.then(|| defaults.clone().into_iter().chain(context.clone()).collect())
    }
}

#[derive(Default)]
pub(super) struct Fetch<'a> {
    pub(super) source_hash: Option<&'a str>,
    pub(super) source_hash_name: Option<&'a str>,
    pub(super) skip_verify: bool,
    pub(super) skips_ssl_check: bool,
    /// A download needs no checksum, and is cached until its ETag changes.
    pub(super) use_etag: bool,
    pub(super) signing: Signing<'a>,
    /// `None` if the source is not a template.
    pub(super) variables: Option<Variables>,
    /// The source provides only part of the file.
    pub(super) is_fragment: bool,
    /// A symlink at the file's path is replaced, and its target is left alone.
    pub(super) replaces_link: bool,
}

impl Fetch<'_> {
    /// Rejects a download that has neither a checksum nor `skip_verify`.
    pub(super) fn check(&self, sources: &[Source]) -> Result<()> {
        for source in sources.iter().filter(|source| source.scheme == Scheme::Web) {
            let is_verified_or_exempt =
                self.skip_verify || self.use_etag || self.hash_of(source).is_some();
            ensure!(
                is_verified_or_exempt,
                "{} needs a `source_hash`, or `skip_verify`",
                source.redacted()
            );
        }
        Ok(())
    }

    pub(super) fn check_signing(&self, sources: &[Source]) -> Result<()> {
        self.signing.check(&Vec::from_iter(sources.iter().map(|source| self.hash_of(source))))
    }

    fn hash_of<'a>(&'a self, source: &'a Source) -> Option<&'a str> {
        let hash = source.hash.as_deref().or(self.source_hash);
        hash.filter(|hash| !hash.is_empty() && !self.skip_verify)
    }

    /// Fetches the first source that exists for the file `name`. If a download's checksum is known
    /// and `is_needed` returns false, it is skipped and no content is returned.
    pub(super) fn first_existing<'s>(
        &self,
        sources: &'s [Source],
        name: &Path,
        is_needed: impl Fn(&Checksum) -> Result<bool>,
        context: &Context<'_>,
    ) -> Result<(&'s Source, Option<Content>)> {
        let mut failure = None;
        for source in sources {
            let verify_ssl = !self.skips_ssl_check;
            if (self.variables.is_some() || self.is_fragment) && source.scheme != Scheme::Web {
                let content = source.open(verify_ssl, context)?;
                self_source::ensure_not_target(content, name, self.replaces_link)?;
            }
            let find = |hash| {
                let (hash_name, signing) = (self.source_hash_name, &self.signing);
                Checksum::find(hash, hash_name, name, source, verify_ssl, signing, context)
            };
            let checksum = self.hash_of(source).map(find).transpose()?;
            let content = match (source.scheme, &self.variables, &checksum) {
                (Scheme::Salt, Some(variables), None) if !self.signing.signature.is_required() => {
                    match context.render(&source.address, &with_source(variables, source)) {
                        Ok(Some(text)) => return Ok((source, Some(bytes(text)))),
                        Ok(None) => continue,
                        Err(render_error) => Some(
                            source
                                .open(verify_ssl, context)?
                                .filter(is_binary)
                                .ok_or(render_error)?,
                        ),
                    }
                }
                (Scheme::Web, _, None) if !self.skip_verify && !self.use_etag => {
                    bail!("{} needs a `source_hash`, or `skip_verify`", source.redacted())
                }
                (Scheme::Web, None, Some(sum)) if !is_needed(sum)? => {
                    if self.signing.signature.is_required()
                        && let Some((path_at, _)) = PathAt::existing(name, SymlinkMode::Follow)?
                    {
                        let present = Content::File(path_at.open()?);
                        self.signing.verify_source(&present, source, verify_ssl, context)?;
                    }
                    return Ok((source, None));
                }
                (Scheme::Web, ..) => self.download(source, context).unwrap_or_else(|error| {
                    failure = Some(error);
                    None
                }),
                _ => source.open(verify_ssl, context)?,
            };
            let Some(content) = content else { continue };
            checksum.map(|checksum| checksum.verify(&content, source)).transpose()?;
            self.signing.verify_source(&content, source, verify_ssl, context)?;
            return Ok((source, Some(self.rendered(content, source, context)?)));
        }
        let tried = Vec::from_iter(sources.iter().map(Source::redacted)).join(" or ");
        Err(failure.unwrap_or_else(|| anyhow!("there is no source file {tried}")))
    }

    /// Fetches the text of every source, for the states that insert text into a file.
    pub(super) fn texts(
        &self,
        sources: &[Source],
        name: &Path,
        context: &Context<'_>,
    ) -> Result<Vec<String>> {
        let mut texts = Vec::new();
        for source in sources.chunks(1) {
            let (source, content) = self.first_existing(source, name, |_| Ok(true), context)?;
            texts.extend(content.map(|content| text(&content, source)).transpose()?);
        }
        Ok(texts)
    }

    fn download(&self, source: &Source, context: &Context<'_>) -> Result<Option<Content>> {
        let verify_ssl = !self.skips_ssl_check;
        if !self.use_etag || self.hash_of(source).is_some() {
            return source.open(verify_ssl, context);
        }
        let cached = download::cache(context.host, &source.address, verify_ssl, true, None)?;
        Ok(Some(Content::File(File::open(cached)?)))
    }

    fn rendered(&self, raw: Content, source: &Source, context: &Context<'_>) -> Result<Content> {
        let Some(variables) = self.variables.as_ref().filter(|_| !is_binary(&raw)) else {
            return Ok(raw);
        };
        let variables = with_source(variables, source);
        context.render_text(&source.redacted(), &text(&raw, source)?, &variables).map(bytes)
    }
}

/// Whether the first block has a NUL byte. A binary file is copied unrendered, even among
/// templates. Text that is merely in another encoding does not count.
fn is_binary(content: &Content) -> bool {
    content.piece(0).is_ok_and(|start| start.contains(&0))
}

fn with_source(variables: &Variables, source: &Source) -> Variables {
    let mut all = variables.clone();
    all.entry("source").or_insert_with(|| source.address.clone().into());
    all
}

pub(super) fn bytes(text: String) -> Content {
    Content::Bytes(text.into_bytes().into())
}

/// Applies the `encoding` and `encoding_errors` arguments.
pub(super) fn encoded(
    text: String,
    encoding: Option<&Encoding>,
    errors: Unencodable,
) -> Result<Content> {
    match encoding {
        Some(encoding) => Ok(Content::Bytes(encoding.encode(&text, errors)?.into())),
        None => Ok(bytes(text)),
    }
}

pub(super) fn text(content: &Content, source: &Source) -> Result<String> {
    let bytes = read_all(content).with_context(|| format!("cannot read {}", source.redacted()))?;
    String::from_utf8(bytes).ok().with_context(|| format!("{} is not UTF-8", source.redacted()))
}
