//! A template, or the source of a part of a file, must not be that file: the first run would
//! overwrite it with its own output.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, ensure};
use brine_common::tree::Content;
use brine_wire::value::Value;

use super::recurse;
use super::source::{Scheme, Source};
use crate::filesystem::{Absolute, Link, Place};
use crate::states::compile::Chunk;

const REFUSAL: &str =
    "the source is the file itself, and would be overwritten by what is made from it";

pub(super) fn ensure_other(
    source: Option<Content>,
    name: &Path,
    replaces_link: bool,
) -> Result<()> {
    let target = if replaces_link { name.symlink_metadata() } else { name.metadata() };
    if let (Some(Content::File(source)), Ok(target)) = (source, target) {
        let source = source.metadata()?;
        ensure!((source.dev(), source.ino()) != (target.dev(), target.ino()), REFUSAL);
    }
    Ok(())
}

/// The same for `state.check`, also where the file is yet to be made. `served` opens a `salt://` file.
pub(in crate::states) fn ensure_other_sources(
    chunk: &Chunk,
    served: impl Fn(&str) -> Option<Content>,
) -> Result<()> {
    let is = |argument: &str, value: Value| chunk.arguments.get(argument) == Some(&value);
    let is_at_risk = match &*chunk.full_function() {
        "file.managed" => is("template", "jinja".into()) && !is("replace", false.into()),
        "file.recurse" if is("template", "jinja".into()) => {
            let mut files = recurse::existing_files(chunk)?.into_iter();
            return files.try_for_each(|(path, url)| ensure_other(served(&url), &path, false));
        }
        other => ["file.append", "file.prepend", "file.blockreplace"].contains(&other),
    };
    let Some(name) = Absolute::try_from(chunk.name.clone()).ok().filter(|_| is_at_risk) else {
        return Ok(());
    };
    let given = ["source", "sources"].into_iter().filter_map(|it| chunk.arguments.get(it));
    let given = given.flat_map(|it| it.as_array().map_or(std::slice::from_ref(it), Vec::as_slice));
    for source in given.flat_map(|it| Source::try_from(it.clone())) {
        let content = match (source.scheme, source.local_path()) {
            (Scheme::Salt, _) => served(&source.address),
            (Scheme::Local, Ok(path)) => {
                ensure!(*path != *name, REFUSAL);
                open(&path).map(Content::File)
            }
            _ => None,
        };
        ensure_other(content, &name, is("follow_symlinks", false.into()))?;
    }
    Ok(())
}

fn open(path: &Path) -> Option<File> {
    Place::find(path, Link::Followed).ok()??.open().ok()
}
