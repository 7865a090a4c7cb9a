//! Fetches a source as text, for a state of another module.

use std::path::Path;

use anyhow::{Context as _, Result};
use brine_wire::value::{Map, Value};

use super::source::{Fetch, Source, text};
use crate::states::table::Context;

/// The fields mean what the arguments of `file.managed` do.
pub(crate) struct TextSource<'a> {
    pub(crate) source: &'a str,
    pub(crate) source_hash: Option<&'a str>,
    pub(crate) source_hash_name: Option<&'a str>,
    /// `None` if the source is not a template.
    pub(crate) variables: Option<Map>,
}

impl<'a> TextSource<'a> {
    pub(crate) fn check(self) -> Result<()> {
        let (source, fetch) = self.parts()?;
        fetch.check(&[source])
    }

    /// `target` is the name to look for in a file of checksums, after the source's own.
    pub(crate) fn read(self, target: &Path, context: &Context<'_>) -> Result<String> {
        let (source, fetch) = self.parts()?;
        let sources = [source];
        let (source, content) = fetch.first_existing(&sources, target, |_| Ok(true), context)?;
        text(&content.context("the source was not fetched")?, source)
    }

    fn parts(self) -> Result<(Source, Fetch<'a>)> {
        let Self { source, source_hash, source_hash_name, variables } = self;
        let fetch = Fetch { source_hash, source_hash_name, variables, ..Fetch::default() };
        Ok((Value::from(source).try_into()?, fetch))
    }
}
