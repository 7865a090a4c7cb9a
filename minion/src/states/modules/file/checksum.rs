//! Checksums that verify file sources.

use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use brine_sls::tree::Content;
use brine_system::filesystem::Algorithm;
use brine_wire::value::Value;

use super::signature::Signing;
use super::source::{self, Source};
use crate::states::table::Context;

pub(in crate::states::modules) struct Checksum {
    algorithm: Algorithm,
    pub(in crate::states::modules) digest: String,
}

impl Checksum {
    /// Parses `source_hash`: a digest, `TYPE=DIGEST`, or the URL of a checksum file. From a file it
    /// takes the line that names `source_hash_name`, the managed file or its source, or else the
    /// only line.
    pub(in crate::states::modules) fn find(
        source_hash: &str,
        source_hash_name: Option<&str>,
        name: &Path,
        source: &Source,
        verify_ssl: bool,
        signing: &Signing<'_>,
        context: &Context<'_>,
    ) -> Result<Self> {
        let Ok(list) = Source::try_from(Value::from(source_hash)) else {
            let digest = source_hash.rsplit(['=', ':']).next().unwrap_or_default().trim();
            return Self::new(digest).context("`source_hash` is neither a digest nor an address");
        };
        let content = list.open(verify_ssl, context)?;
        let content = content.with_context(|| format!("there is no file {}", list.redacted()))?;
        let content = signing.verify_checksums(content, &list, verify_ssl, context)?;
        let text = source::text(&content, &list)?;
        let words = |line| str::split(line, |c: char| c.is_whitespace() || "*()=".contains(c));
        let sums = text.lines().filter_map(|line| Some((words(line).find_map(Self::new)?, line)));
        let mut sums = Vec::from_iter(sums);

        let address = source.address.split(['?', '#']).next().unwrap_or_default();
        let (name, source) = (name.to_string_lossy(), source.redacted());
        let names = source_hash_name.into_iter().chain([basename(&name), basename(address)]);
        // An empty name would match the gap between any digest and its file.
        let names = names.filter(|name| !name.is_empty());
        let mentions = |line, name| words(line).any(|word| word == name || basename(word) == name);
        let mut named = names.filter_map(|name| sums.iter().position(|it| mentions(it.1, name)));
        let index = named.next().or((sums.len() == 1).then_some(0)).with_context(|| {
            format!("{} has no digest for {source}; set `source_hash_name`", list.redacted())
        })?;
        Ok(sums.swap_remove(index).0)
    }

    fn new(digest: &str) -> Option<Self> {
        Some(Self { algorithm: Algorithm::from_digest(digest)?, digest: digest.to_lowercase() })
    }

    pub(super) fn matches(&self, content: &Content) -> Result<bool> {
        Ok(self.algorithm.digest(content)? == self.digest)
    }

    pub(in crate::states::modules) fn verify(
        &self,
        content: &Content,
        source: &Source,
    ) -> Result<()> {
        let (found, wanted) = (self.algorithm.digest(content)?, &self.digest);
        ensure!(found == *wanted, "{} has the digest {found}, and not {wanted}", source.redacted());
        Ok(())
    }
}

fn basename(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}
