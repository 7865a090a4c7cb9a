//! `cp.*`: files from the master's file server, or from the local `file_roots` when masterless, and
//! from other URLs.

mod cache;
mod get;
mod queries;

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use brine_runtime::url::redact;
use brine_sls::tree::{Content, MAX_BYTES, TreePath};
use brine_states::Url;
use brine_system::filesystem::read_all;

use crate::client::FileServer;

/// Lists the files below a `salt://` directory, and fetches the small ones together. Each comes
/// with its path within the directory.
fn files_under(files: &FileServer, directory: &Url) -> Result<Vec<(Url, String)>> {
    let environment = &directory.environment;
    let all = files.tree(environment)?.list()?;
    let below = Vec::from_iter(all.iter().filter_map(|path| {
        let relative = path.relative_to(&directory.path).filter(|it| !it.is_empty())?;
        Some((Url { environment: environment.clone(), path: path.clone() }, relative.to_owned()))
    }));
    files.prefetch(below.iter().map(|(url, _)| url.clone()));
    Ok(below)
}

/// Lists the empty directories below a `salt://` directory, as paths within it.
fn empty_directories(files: &FileServer, directory: &Url) -> Result<Vec<String>> {
    let entries = files.tree(&directory.environment)?.entries(&directory.path)?;
    let parents = BTreeSet::from_iter(entries.keys().map(TreePath::dir));
    let empty =
        entries.iter().filter(|(path, it)| it.is_directory && !parents.contains(path.as_str()));
    let relative = empty.filter_map(|(path, _)| path.relative_to(&directory.path));
    Ok(relative.filter(|it| !it.is_empty()).map(String::from).collect())
}

fn text_of(content: &Content, url: &str) -> Result<String> {
    ensure!(
        content.size()? <= MAX_BYTES as u64,
        "{} is larger than {} MiB",
        redact(url),
        MAX_BYTES >> 20
    );
    String::from_utf8(read_all(content)?)
        .ok()
        .with_context(|| format!("{} is not UTF-8", redact(url)))
}
