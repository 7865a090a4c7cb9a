//! What a pillar's templates may ask about files.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use brine_runtime::arguments::bind;
use brine_wire::Call;
use brine_wire::value::Value;
use serde::Deserialize;

use super::Source;
use crate::tree::{Tree, TreePath};

#[derive(Deserialize)]
struct InTree {
    path: String,
    saltenv: Option<String>,
}

#[derive(Deserialize)]
struct OnHost {
    path: String,
}

/// The trees of one environment, or of all.
fn trees<'a>(sources: &'a [Source], only: Option<&'a str>) -> impl Iterator<Item = &'a dyn Tree> {
    let all = sources.iter().flat_map(|source| &source.environments);
    all.filter(move |(name, _)| only.is_none_or(|only| only == name)).map(|(_, it)| it.tree())
}

/// Reads a file by its path in a pillar tree, or by its absolute path inside `pillar_roots`.
fn find(sources: &[Source], path: &str, only: Option<&str>) -> Result<Option<Arc<[u8]>>> {
    for tree in trees(sources, only) {
        let found = match path.starts_with('/') {
            true => tree.read_absolute(Path::new(path))?,
            false => tree.read(&TreePath::new(path)?)?,
        };
        if found.is_some() {
            return Ok(found);
        }
    }
    Ok(None)
}

fn text(bytes: &[u8]) -> Result<Value> {
    str::from_utf8(bytes).map(Value::from).map_err(|_| anyhow!("the file is not UTF-8"))
}

/// `pillar.file_exists`
pub(super) fn is_in_tree(sources: &[Source], call: &Call) -> Result<Value> {
    let InTree { path, saltenv } = bind(call)?;
    Ok(find(sources, &path, saltenv.as_deref())?.is_some().into())
}

/// `cp.get_file_str`
pub(super) fn read_url(sources: &[Source], call: &Call) -> Result<Value> {
    let InTree { path, saltenv } = bind(call)?;
    let path = path.strip_prefix("salt://").context("the path must begin with salt://")?;
    let found = find(sources, path.trim_start_matches('/'), saltenv.as_deref())?;
    found.map_or(Ok(false.into()), |bytes| text(&bytes))
}

/// `file.read`
pub(super) fn read_path(sources: &[Source], call: &Call) -> Result<Value> {
    let found = find(sources, &absolute(call)?, None)?;
    text(&found.context("a pillar's templates can read only a file that is inside pillar_roots")?)
}

/// Tests a path on the host that compiles the pillar.
pub(super) fn test_path(call: &Call, test: fn(&Path) -> bool) -> Result<Value> {
    Ok(test(Path::new(&absolute(call)?)).into())
}

fn absolute(call: &Call) -> Result<String> {
    let OnHost { path } = bind(call)?;
    ensure!(path.starts_with('/'), "{} needs an absolute path in a pillar", call.function);
    Ok(path)
}
