//! `cp.*` functions that fill and query the minion's cache of files.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use brine_runtime::config::OneOrMany;
use brine_runtime::storage;
use brine_runtime::url::redact;
use brine_sls::tree::Content;
use brine_system::download::{self, Verify};
use brine_system::filesystem::{Patterns, has_digest};
use brine_wire::value::Value;

use super::{empty_directories, files_under};
use crate::exec::{BlockingContext, functions};

functions! {
    /// Downloads a URL into the minion's cache, unless it is up to date, and returns its path.
    "cp.cache_file"(
        ctx,
        path: String,
        saltenv: Option<String>,
        source_hash: Option<String>,
        verify_ssl: Option<bool>,
        #[serde(default)] use_etag: bool,
    ) {
        let cached = match download::is_http_url(&path) {
            true => cache_download(ctx, &path, source_hash, verify_ssl != Some(false), use_etag)?,
            false => ctx.cache_file(&path, saltenv)?,
        };
        Ok(cached.display().to_string())
    }

    /// Caches a list of URLs, or several separated by commas, and returns their paths.
    "cp.cache_files"(ctx, paths: Value, saltenv: Option<String>) {
        let OneOrMany::<String>(mut urls) = brine_runtime::yaml::convert(&paths)?;
        if let Some(text) = paths.as_str() {
            urls = text.split(',').map(String::from).collect();
        }
        let cache = |url: &String| Ok(ctx.cache_file(url, saltenv.clone())?.display().to_string());
        urls.iter().map(cache).collect::<Result<Vec<_>>>()
    }

    /// Caches the files below a salt:// directory, and returns their paths.
    "cp.cache_dir"(
        ctx,
        path: String,
        saltenv: Option<String>,
        #[serde(default)] include_empty: bool,
        include_pat: Option<Patterns>,
        exclude_pat: Option<Patterns>,
    ) {
        let patterns = [include_pat, exclude_pat].map(Option::unwrap_or_default);
        cache_directory(ctx, &path, saltenv, include_empty, patterns)
    }

    /// Caches every file of an environment, and returns their paths.
    "cp.cache_master"(ctx, saltenv: Option<String>) {
        cache_directory(ctx, "salt://", saltenv, false, Default::default())
    }

    /// Returns the path that a URL has in the cache, whether or not it is there.
    "cp.cache_dest"(ctx, url: String, saltenv: Option<String>) {
        Ok(ctx.cache_path(&url, saltenv)?.display().to_string())
    }

    /// Returns the path of a URL's file in the cache, or empty text if it is not there.
    "cp.is_cached"(ctx, path: String, saltenv: Option<String>) {
        let cached = Some(ctx.cache_path(&path, saltenv)?).filter(|it| it.exists());
        Ok(cached.unwrap_or_default().display().to_string())
    }
}

/// Caches an HTTP URL. A copy that has `source_hash` is not downloaded again.
pub(super) fn cache_download(
    ctx: &BlockingContext,
    url: &str,
    source_hash: Option<String>,
    verify_ssl: bool,
    use_etag: bool,
) -> Result<PathBuf> {
    let hash = source_hash.unwrap_or_default();
    let verify = |content: &Content| {
        ensure!(has_digest(content, &hash)?, "{} does not have the digest {hash}", redact(url));
        Ok(())
    };
    download::cache(
        ctx,
        url,
        verify_ssl,
        use_etag,
        (!hash.is_empty()).then_some(&verify as Verify<'_>),
    )
}

/// The patterns match the whole path on the file server.
fn cache_directory(
    ctx: &BlockingContext,
    url: &str,
    saltenv: Option<String>,
    include_empty: bool,
    [included, excluded]: [Patterns; 2],
) -> Result<Vec<String>> {
    let (directory, mut cached) = (ctx.url(url, saltenv)?, Vec::new());
    ctx.with_files(|files| {
        for (url, _) in files_under(files, &directory)? {
            if included.selects(&excluded, url.path.as_str())? {
                cached.push(files.cache(&url)?);
            }
        }
        if include_empty {
            let root = files.cache_path(&directory)?;
            for relative in empty_directories(files, &directory)? {
                storage::private_dir(&root.join(&relative))?;
                cached.push(root.join(relative));
            }
        }
        Ok(cached.iter().map(|path| path.display().to_string()).collect())
    })
}
