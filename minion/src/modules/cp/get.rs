//! `cp.*` functions that copy files to a given place on this host.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use brine_runtime::arguments::Keywords;
use brine_runtime::url::redact;
use brine_sls::render::template_scope;
use brine_sls::template::{Scope, Templates};
use brine_sls::tree::Content;
use brine_states::Url;
use brine_system::download;
use brine_system::filesystem::{Access, PathAt, PathLock, SymlinkMode};
use brine_wire::value::Value;
use serde::Deserialize;

use super::cache::cache_download;
use super::{empty_directories, files_under, text_of};
use crate::exec::{BlockingContext, functions};

functions! {
    /// Atomically writes a salt:// file to `dest`, and returns that path. With `template=jinja`,
    /// both paths are templates. `gzip` has no effect.
    "cp.get_file"(
        ctx,
        path: String,
        dest: String,
        saltenv: Option<String>,
        #[serde(default)] makedirs: bool,
        template: Option<Language>,
        #[serde(rename = "gzip")] _gzip: Option<Value>,
    ) {
        let [path, dest] = render_paths(ctx, [path, dest], template, &saltenv)?;
        ctx.url(&path, None)?;
        install_cached(ctx, &ctx.cache_file(&path, saltenv)?, dest.into(), makedirs)
    }

    /// Copies a salt:// directory into the directory `dest`, and returns the paths. `template` and
    /// `gzip` are as for cp.get_file.
    "cp.get_dir"(
        ctx,
        path: String,
        dest: String,
        saltenv: Option<String>,
        template: Option<Language>,
        #[serde(rename = "gzip")] _gzip: Option<Value>,
    ) {
        let [path, dest] = render_paths(ctx, [path, dest], template, &saltenv)?;
        get_directory(ctx, &ctx.url(&path, saltenv)?, dest.as_ref())
    }

    /// Atomically writes a URL's file to `dest`, or without it to the cache, and returns that path.
    /// With `dest=None` it returns the text.
    "cp.get_url"(
        ctx,
        path: String,
        #[serde(default = "to_cache")] dest: Option<String>,
        saltenv: Option<String>,
        #[serde(default)] makedirs: bool,
        source_hash: Option<String>,
    ) {
        let Some(dest) = dest else { return text_of(&existing(ctx, &path, saltenv)?, &path) };
        let cached = match download::is_http_url(&path) {
            true if dest.is_empty() || source_hash.is_some() => {
                cache_download(ctx, &path, source_hash, true, false)?
            }
            true => {
                let name = download::cache_path(ctx, &path);
                return install(ctx, &existing(ctx, &path, None)?, &name, dest.into(), makedirs);
            }
            false => ctx.cache_file(&path, saltenv)?,
        };
        match dest.is_empty() {
            true => Ok(cached.display().to_string()),
            false => install_cached(ctx, &cached, dest.into(), makedirs),
        }
    }

    /// Renders a URL's Jinja template, atomically writes the result to `dest`, and returns that
    /// path. Other keywords are variables.
    "cp.get_template"(
        ctx,
        path: String,
        dest: PathBuf,
        #[serde(rename = "template")] _template: Option<Language>,
        saltenv: Option<String>,
        #[serde(default)] makedirs: bool,
        kwargs: Keywords,
    ) {
        let text = text_of(&existing(ctx, &path, saltenv.clone())?, &path)?;
        let url = ctx.url(if path.starts_with("salt://") { &path } else { "salt://" }, saltenv)?;
        let (templates, mut scope) = open_templates(ctx, &url)?;
        kwargs.0.iter().for_each(|(name, argument)| scope.set(name, &argument.value));
        let rendered = match url.path.as_str() {
            "" => templates.render_text(&redact(&path), &text, &scope)?,
            _ => templates.render(&url.path, &scope)?.text,
        };
        let name = ctx.cache_path(&path, Some(url.environment))?;
        install(ctx, &Content::Bytes(rendered.into_bytes().into()), &name, dest, makedirs)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Language {
    Jinja,
}

fn to_cache() -> Option<String> {
    Some(String::new())
}

fn existing(ctx: &BlockingContext, url: &str, saltenv: Option<String>) -> Result<Content> {
    ctx.open_url(url, saltenv)?.with_context(|| format!("there is no file {}", redact(url)))
}

fn get_directory(ctx: &BlockingContext, directory: &Url, dest: &Path) -> Result<Vec<String>> {
    ensure!(dest.is_absolute(), "dest must be an absolute path");
    let root = dest.join(directory.path.as_str().rsplit('/').next().unwrap_or_default());
    ctx.with_files(|files| {
        let (below, empty) = (files_under(files, directory)?, empty_directories(files, directory)?);
        ensure!(!below.is_empty() || !empty.is_empty(), "there are no files in {directory}");
        let mut written = Vec::new();
        for (url, relative) in below {
            written.push(write(ctx, &files.content(&url)?, &root.join(relative), true)?);
        }
        for path in empty.iter().map(|relative| root.join(relative)) {
            PathAt::create_parents(&path.join("*"), &Access::default())?;
            written.push(path.display().to_string());
        }
        written.sort();
        Ok(written)
    })
}

fn install_cached(
    ctx: &BlockingContext,
    cached: &Path,
    dest: PathBuf,
    makedirs: bool,
) -> Result<String> {
    let file = PathAt::resolve(cached, SymlinkMode::Follow)?.open()?;
    install(ctx, &Content::File(file), cached, dest, makedirs)
}

/// Writes to `dest`, or if that is a directory to the file in it that is named like `source`.
fn install(
    ctx: &BlockingContext,
    content: &Content,
    source: &Path,
    mut dest: PathBuf,
    makedirs: bool,
) -> Result<String> {
    ensure!(dest.is_absolute(), "dest must be an absolute path");
    if dest.is_dir() || dest.as_os_str().as_encoded_bytes().ends_with(b"/") {
        dest.extend(source.file_name());
    }
    write(ctx, content, &dest, makedirs)
}

/// An existing file keeps its owner and mode, and a symlink is followed, not replaced.
fn write(ctx: &BlockingContext, content: &Content, dest: &Path, makedirs: bool) -> Result<String> {
    let _lock = PathLock::acquire(ctx, dest, SymlinkMode::Follow)?;
    if makedirs {
        PathAt::create_parents(dest, &Access::default())?;
    }
    let advice =
        || format!("the directory of {} does not exist; pass makedirs=True", dest.display());
    PathAt::find(dest, SymlinkMode::Follow)?
        .with_context(advice)?
        .write(content, &Access::default())?;
    Ok(dest.display().to_string())
}

fn render_paths(
    ctx: &BlockingContext,
    paths: [String; 2],
    template: Option<Language>,
    saltenv: &Option<String>,
) -> Result<[String; 2]> {
    if template.is_none() {
        return Ok(paths);
    }
    let (templates, scope) = open_templates(ctx, &ctx.url("salt://", saltenv.clone())?)?;
    let [path, dest] = paths;
    Ok([
        templates.render_text("path", &path, &scope)?,
        templates.render_text("dest", &dest, &scope)?,
    ])
}

/// The templates of a URL's environment, and the variables that a state's template would have.
fn open_templates(
    ctx: &BlockingContext,
    Url { environment, path }: &Url,
) -> Result<(Templates, Scope)> {
    let (templates, scope) = ctx.open_templates(environment)?;
    Ok((templates, template_scope(&scope, environment, "", path)))
}
