//! The `file.decode` state.

use anyhow::{Context as _, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use brine_runtime::python;
use brine_sls::tree::Content;
use brine_states::{Outcome, State};
use brine_system::filesystem::{AbsolutePath, Access, Algorithm, PathAt, PathLock, SymlinkMode};
use brine_wire::value::json;
use serde::Deserialize;

use super::writer::Target;
use super::{already_correct, report};
use crate::exec::BlockingContext;
use crate::states::table::Context;

#[derive(Deserialize)]
pub(super) struct Decode {
    name: AbsolutePath,
    encoded_data: Option<String>,
    contents_pillar: Option<String>,
    encoding_type: Option<String>,
    /// The digest that `changes` shows.
    checksum: Option<Algorithm>,
}

impl State<BlockingContext> for Decode {
    const NAME: &str = "file.decode";
    const HELP: &str = "Atomically writes a file whose content is given in Base64.";

    fn check(&self) -> Result<()> {
        let has_one = self.encoded_data.is_some() != self.contents_pillar.is_some();
        ensure!(has_one, "give one of `encoded_data` and `contents_pillar`");
        let is_base64 = self.encoding_type.as_ref().is_none_or(|it| it == "base64");
        ensure!(is_base64, "the only `encoding_type` is base64");
        Ok(())
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let mut encoded = match &self.contents_pillar {
            Some(key) => {
                let found = context.pillar_at(key, None)?.filter(|it| !it.is_null());
                python::text(&found.with_context(|| format!("there is no {key} in the pillar"))?)
            }
            None => self.encoded_data.unwrap_or_default(),
        };
        encoded.retain(|c| !c.is_ascii_whitespace());
        // The decoder's error would quote a part of the data.
        let content =
            Content::Bytes(STANDARD.decode(encoded).ok().context("the data is not Base64")?.into());

        let _lock = PathLock::acquire(context.host, &self.name, SymlinkMode::Follow)?;
        let (algorithm, label) =
            (self.checksum.unwrap_or(Algorithm::Md5), format!("File {}", self.name));
        let old = Target::new(&self.name, SymlinkMode::Follow)?.content()?;
        let (old, new) =
            (old.map(|it| algorithm.digest(&it)).transpose()?, algorithm.digest(&content)?);
        if old.as_ref() == Some(&new) {
            return Ok(already_correct(&label));
        }
        if !context.test {
            PathAt::resolve(&self.name, SymlinkMode::Follow)?
                .write(&content, &Access::default())?;
        }
        Ok(report(context, &label, "updated", json!({"old": old, "new": new})))
    }
}
