//! Checks that a template, or the source of part of a file, is not the target file itself. The
//! first run would overwrite it with its own output.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, ensure};
use brine_sls::tree::Content;
use brine_states::Chunk;
use brine_system::filesystem::{AbsolutePath, PathAt, SymlinkMode};
use brine_wire::value::Value;

use super::recurse;
use super::source::{Scheme, Source};

const SELF_SOURCE_ERROR: &str =
    "the source is the file itself, and would be overwritten by what is made from it";

pub(super) fn ensure_not_target(
    source: Option<Content>,
    name: &Path,
    replaces_link: bool,
) -> Result<()> {
    let target = if replaces_link { name.symlink_metadata() } else { name.metadata() };
    if let (Some(Content::File(source)), Ok(target)) = (source, target) {
        let source = source.metadata()?;
        ensure!((source.dev(), source.ino()) != (target.dev(), target.ino()), SELF_SOURCE_ERROR);
    }
    Ok(())
}

/// The same check for `state.check`, which also covers a target that does not exist yet.
/// `open_served` opens a `salt://` file.
pub(crate) fn ensure_no_self_source(
    chunk: &Chunk,
    open_served: impl Fn(&str) -> Option<Content>,
) -> Result<()> {
    let is = |argument: &str, value: Value| chunk.arguments.get(argument) == Some(&value);
    let is_template = is("template", "jinja".into()) || is("template", "py".into());
    let is_at_risk = match &*chunk.full_function() {
        "file.managed" => is_template && !is("replace", false.into()),
        "file.recurse" if is_template => {
            let mut files = recurse::existing_files(chunk)?.into_iter();
            return files
                .try_for_each(|(path, url)| ensure_not_target(open_served(&url), &path, false));
        }
        other => ["file.append", "file.prepend", "file.blockreplace"].contains(&other),
    };
    let Some(name) = AbsolutePath::try_from(chunk.name.clone()).ok().filter(|_| is_at_risk) else {
        return Ok(());
    };
    let given = ["source", "sources"].into_iter().filter_map(|it| chunk.arguments.get(it));
    let given = given.flat_map(|it| it.as_array().map_or(std::slice::from_ref(it), Vec::as_slice));
    for source in given.flat_map(|it| Source::try_from(it.clone())) {
        let content = match (source.scheme, source.local_path()) {
            (Scheme::Salt, _) => open_served(&source.address),
            (Scheme::Local, Ok(path)) => {
                ensure!(*path != *name, SELF_SOURCE_ERROR);
                open(&path).map(Content::File)
            }
            _ => None,
        };
        ensure_not_target(content, &name, is("follow_symlinks", false.into()))?;
    }
    Ok(())
}

fn open(path: &Path) -> Option<File> {
    PathAt::find(path, SymlinkMode::Follow).ok()??.open().ok()
}
