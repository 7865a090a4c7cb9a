//! Read-only `cp.*` functions.

use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use brine_sls::render;
use brine_sls::tree::{Entries, TreePath};
use brine_system::filesystem::{Algorithm, Mode};
use brine_wire::value::{Map, Value, json};

use super::text_of;
use crate::exec::{BlockingContext, functions};

functions! {
    /// Returns the text at a URL or an absolute path, or False if there is no such file.
    "cp.get_file_str"(ctx, path: String, saltenv: Option<String>) {
        let text = ctx.open_url(&path, saltenv)?.map(|content| text_of(&content, &path));
        Ok(text.transpose()?.map_or(false.into(), Value::from))
    }

    /// Returns the SHA-256 digest of a URL's file, or empty text if there is none.
    "cp.hash_file"(ctx, path: String, saltenv: Option<String>) {
        let Some(content) = ctx.open_url(&path, saltenv)? else { return Ok(json!("")) };
        Ok(json!({"hsum": Algorithm::Sha256.digest(&content)?, "hash_type": "sha256"}))
    }

    /// Returns the mode of a salt:// or local file, or None if there is none.
    "cp.stat_file"(ctx, path: String, saltenv: Option<String>, octal: Option<bool>) {
        const REGULAR_FILE: u32 = 0o100_000;
        let mode = match path.starts_with('/') {
            true => std::fs::metadata(&path).ok().map(|found| found.mode()),
            false => {
                let url = ctx.url(&path, saltenv)?;
                let all = ctx.with_files(|files| files.tree(&url.environment)?.entries(&url.path))?;
                all.get(&url.path).filter(|it| !it.is_directory).map(|it| REGULAR_FILE | it.mode)
            }
        };
        let octal_text = |mode: u32| Value::from(Mode(mode & 0o7777).to_string());
        Ok(mode.map(|mode| if octal == Some(false) { mode.into() } else { octal_text(mode) }))
    }

    /// Lists the environments of the file server.
    "cp.envs"(ctx) {
        ctx.with_files(|files| Ok(Vec::from_iter(files.environments().map(String::from))))
    }

    /// Lists the files of an environment, or those that begin with `prefix`.
    "cp.list_master"(ctx, saltenv: Option<String>, #[serde(default)] prefix: String) {
        let all = ctx.list_files(saltenv)?;
        Ok(Vec::from_iter(all.iter().map(TreePath::to_string).filter(|it| it.starts_with(&prefix))))
    }

    /// Lists the directories of an environment, or those that begin with `prefix`.
    "cp.list_master_dirs"(ctx, saltenv: Option<String>, #[serde(default)] prefix: String) {
        let all = entries(ctx, saltenv, &prefix)?.into_iter();
        Ok(Vec::from_iter(all.filter(|it| it.1.is_directory).map(|(path, _)| path.to_string())))
    }

    /// Returns the targets of an environment's symlinks, or of those that begin with `prefix`.
    "cp.list_master_symlinks"(ctx, saltenv: Option<String>, #[serde(default)] prefix: String) {
        let all = entries(ctx, saltenv, &prefix)?.into_iter();
        Ok(Map::from_iter(all.filter_map(|(path, it)| Some((path.to_string(), it.link?.into())))))
    }

    /// Lists the SLS names of an environment.
    "cp.list_states"(ctx, saltenv: Option<String>) {
        Ok(render::sls_names(&ctx.list_files(saltenv)?))
    }
}

fn entries(ctx: &BlockingContext, saltenv: Option<String>, prefix: &str) -> Result<Entries> {
    let root = ctx.url("salt://", saltenv)?;
    let mut all = ctx.with_files(|files| files.tree(&root.environment)?.entries(&root.path))?;
    all.retain(|path, _| *path != root.path && path.as_str().starts_with(prefix));
    Ok(all)
}
