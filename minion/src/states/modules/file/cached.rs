//! The `file.cached` and `file.not_cached` states.

use std::fs::File;
use std::path::Path;

use anyhow::{Context as _, Result};
use brine_sls::tree::Content;
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::download::{self, Verify};
use brine_system::filesystem::{Algorithm, PathAt, SymlinkMode};
use brine_wire::value::json;
use serde::Deserialize;

use super::checksum::Checksum;
use super::report;
use super::signature::Signing;
use super::source::{Fetch, Scheme, Source};
use crate::exec::BlockingContext;
use crate::states::table::Context;

#[derive(Deserialize)]
pub(super) struct Cached {
    name: Source,
    source_hash: Option<String>,
    source_hash_name: Option<String>,
    #[serde(default)]
    skip_verify: bool,
    #[serde(default)]
    use_etag: bool,
}

impl State<BlockingContext> for Cached {
    const NAME: &str = "file.cached";
    const HELP: &str = "Downloads a URL into the minion's cache, where cp.is_cached finds it.";
    const EXTRA: ExtraArguments =
        ExtraArguments::IgnoredOnly(&["gnupghome", "keyring", "sig_backend"]);

    fn check(&self) -> Result<()> {
        let Self { skip_verify, use_etag, .. } = *self;
        let source_hash = self.source_hash.as_deref();
        Fetch { source_hash, skip_verify, use_etag, ..Fetch::default() }
            .check(std::slice::from_ref(&self.name))
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (source, label) = (&self.name, format!("File {}", self.name.redacted()));
        let find = |hash| {
            Checksum::find(
                hash,
                self.source_hash_name.as_deref(),
                Path::new("-"),
                source,
                true,
                &Signing::default(),
                context,
            )
        };
        let hash = self.source_hash.as_deref().filter(|it| !it.is_empty() && !self.skip_verify);
        let checksum = hash.map(find).transpose()?;
        let verify =
            |content: &Content| checksum.iter().try_for_each(|it| it.verify(content, source));
        let served = match source.scheme {
            Scheme::Web => None,
            _ => Some(
                source.open(true, context)?.with_context(|| format!("{label} does not exist"))?,
            ),
        };
        served.as_ref().map(verify).transpose()?;
        if source.scheme == Scheme::Local {
            return Ok(Outcome::unchanged(format!("{label} is on this host")));
        }

        let environment = Some(context.chunk.environment.clone());
        let path = context.host.cache_path(&source.address, environment.clone())?;
        let open = || File::open(&path).ok().map(Content::File);
        let digest =
            |content: Option<Content>| content.map(|it| Algorithm::Sha256.digest(&it)).transpose();
        let old = digest(open())?;
        let new = match served {
            Some(content) if context.test => digest(Some(content))?,
            // Without a checksum, only a download would tell.
            None if context.test => {
                digest(open().filter(|it| checksum.is_some() && verify(it).is_ok()))?
            }
            Some(_) => {
                context.host.cache_file(&source.address, environment)?;
                digest(open())?
            }
            None => {
                let verify = checksum.is_some().then_some(&verify as Verify<'_>);
                download::cache(context.host, &source.address, true, self.use_etag, verify)?;
                digest(open())?
            }
        };
        let action = format!("cached at {}", path.display());
        Ok(match context.test {
            _ if new.is_some() && new == old => Outcome::unchanged(format!("{label} is {action}")),
            true => report(context, &label, &action, json!({})),
            false => report(context, &label, &action, json!({"hash": {"old": old, "new": new}})),
        })
    }
}

#[derive(Deserialize)]
pub(super) struct NotCached {
    name: Source,
}

impl State<BlockingContext> for NotCached {
    const NAME: &str = "file.not_cached";
    const HELP: &str = "Removes a URL's file from the minion's cache.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let label = format!("File {}", self.name.redacted());
        let environment = Some(context.chunk.environment.clone());
        let path = context.host.cache_path(&self.name.address, environment)?;
        if self.name.scheme == Scheme::Local || !path.is_file() {
            return Ok(Outcome::unchanged(format!("{label} is not cached")));
        }
        if !context.test {
            PathAt::resolve(&path, SymlinkMode::NoFollow)?.remove()?;
        }
        Ok(report(context, &label, "removed from the cache", json!({"deleted": true})))
    }
}
