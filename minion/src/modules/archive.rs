//! `archive.*`

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use brine_runtime::config::Secret;
use brine_runtime::url::redact;
use brine_sls::tree::Content;
use brine_system::Exec;
use brine_system::archive::{Archive, Destination, EntryKind, Format, Options, TrimOutput};
use brine_system::argument_types::{CommaList, Unsupported};
use brine_system::command::{SystemCommand, split_words};
use brine_system::filesystem::{
    AbsolutePath, Access, PathAt, PathLock, SymlinkMode, expand_glob, has_digest,
};
use brine_wire::value::{Value, json};

use crate::exec::{BlockingContext, functions};

functions! {
    /// Lists a tar or zip archive, which is a path or a URL. `options` is a command that
    /// decompresses it.
    "archive.list"(
        ctx,
        name: String,
        archive_format: Option<Format>,
        #[serde(default)] options: String,
        strip_components: Option<usize>,
        #[serde(default, rename = "clean")] _clean: bool,
        #[serde(default)] verbose: bool,
        saltenv: Option<String>,
        source_hash: Option<String>,
        #[serde(default, rename = "use_etag")] _use_etag: bool,
    ) {
        let decompressor = split_words(&options)?;
        let mut options = Options::parse(archive_format.map_or_else(|| Format::guess(&name), Ok)?, "")?;
        (options.strip, options.decompressor) = (strip_components.unwrap_or(0), decompressor);
        let archive = Archive::new(ctx, open(ctx, &name, saltenv, source_hash)?, &options)?;
        let listing = archive.list(false).with_context(|| format!("cannot list {}", redact(&name)))?;
        let names = |is_wanted: &dyn Fn(&Path, EntryKind) -> bool| {
            let wanted = listing.entries.iter().filter(|(path, kind)| is_wanted(path, *kind));
            let slash = |kind: &EntryKind| if kind.is_directory() { "/" } else { "" };
            let mut names = Vec::from_iter(wanted.map(|(path, kind)| format!("{}{}", path.display(), slash(kind))));
            names.sort();
            Value::from(names)
        };
        if !verbose {
            return Ok(names(&|_, kind| kind != EntryKind::Parent || options.format == Format::Zip));
        }
        let mut lists = json!({});
        for (key, wanted) in [("dirs", EntryKind::Directory), ("files", EntryKind::File), ("links", EntryKind::Symlink)] {
            let is_kind = |kind: EntryKind| kind == wanted || kind.is_directory() && wanted.is_directory();
            lists[key] = names(&|_, kind| is_kind(kind));
            lists[&*format!("top_level_{key}")] = names(&|path, kind| is_kind(kind) && path.iter().count() == 1);
        }
        Ok(lists)
    }

    /// Returns whether a zip archive needs a password.
    "archive.is_encrypted"(
        ctx,
        name: String,
        #[serde(default, rename = "clean")] _clean: bool,
        saltenv: Option<String>,
        source_hash: Option<String>,
        #[serde(default, rename = "use_etag")] _use_etag: bool,
    ) {
        let options = Options::parse(Format::Zip, "")?;
        Archive::new(ctx, open(ctx, &name, saltenv, source_hash)?, &options)?.is_encrypted()
    }

    /// Extracts a zip archive, and returns the names of its members. `runas` gets the files.
    "archive.unzip"(
        ctx,
        zip_file: AbsolutePath,
        dest: AbsolutePath,
        #[serde(default)] excludes: CommaList,
        #[serde(default)] options: String,
        #[serde(default, rename = "template")] _template: Unsupported,
        runas: Option<String>,
        #[serde(default)] trim_output: TrimOutput,
        password: Option<Secret>,
        extract_perms: Option<bool>,
    ) {
        let mut options = Options::parse(Format::Zip, &options)?;
        (options.password, options.uses_modes) = (password, extract_perms != Some(false));
        excludes.0.iter().for_each(|pattern| options.exclude(pattern));
        let unzipped = unzip(ctx, &zip_file, &dest, &options, runas.as_deref());
        let mut names = unzipped.with_context(|| format!("cannot extract {zip_file}"))?;
        if let Some(count) = trim_output.0.filter(|count| names.len() > *count) {
            names.truncate(count);
            names.push(format!("List trimmed after {count} files."));
        }
        Ok(names)
    }

    /// Runs tar, as in `archive.tar czf /tmp/a.tgz /etc/a,/etc/b*`, and returns its output.
    "archive.tar"(
        ctx,
        options: String,
        tarfile: String,
        #[serde(default)] sources: CommaList,
        dest: Option<String>,
        cwd: Option<PathBuf>,
        #[serde(default, rename = "template")] _template: Unsupported,
        runas: Option<String>,
    ) {
        ensure!(!options.trim().is_empty(), "`options` is empty");
        let tar = SystemCommand::new("tar").args(options.split_whitespace()).arg(operand(&tarfile));
        let tar = tar.args(dest.map(|dest| format!("--directory={dest}"))).arg("--");
        lines(ctx, tar.args(expand(sources, cwd.as_deref())?), cwd, runas)
    }

    /// Creates or updates a zip archive with the zip program, and returns its output.
    "archive.cmd_zip"(
        ctx,
        zip_file: String,
        sources: CommaList,
        #[serde(default, rename = "template")] _template: Unsupported,
        cwd: Option<PathBuf>,
        runas: Option<String>,
    ) {
        let zip = SystemCommand::new("zip").args(["-r", &operand(&zip_file), "--"]);
        lines(ctx, zip.args(expand(sources, cwd.as_deref())?), cwd, runas)
    }

    /// Replaces a file with its compressed form.
    "archive.gzip"(
        ctx,
        sourcefile: String,
        #[serde(default, rename = "template")] _template: Unsupported,
        runas: Option<String>,
        #[serde(default)] options: String,
    ) {
        let gzip = SystemCommand::new("gzip").args(split_words(&options)?);
        lines(ctx, gzip.arg(operand(&sourcefile)), None, runas)
    }

    /// Replaces a compressed file with its content.
    "archive.gunzip"(
        ctx,
        gzipfile: String,
        #[serde(default, rename = "template")] _template: Unsupported,
        runas: Option<String>,
        #[serde(default)] options: String,
    ) {
        let gunzip = SystemCommand::new("gunzip").args(split_words(&options)?);
        lines(ctx, gunzip.arg(operand(&gzipfile)), None, runas)
    }
}

fn open(
    ctx: &BlockingContext,
    name: &str,
    saltenv: Option<String>,
    hash: Option<String>,
) -> Result<Content> {
    let content = ctx.open_url(name, saltenv)?;
    let content = content.with_context(|| format!("there is no file {}", redact(name)))?;
    if let Some(hash) = hash {
        ensure!(has_digest(&content, &hash)?, "{} does not have the digest {hash}", redact(name));
    }
    Ok(content)
}

fn unzip(
    ctx: &BlockingContext,
    file: &Path,
    dest: &Path,
    options: &Options,
    user: Option<&str>,
) -> Result<Vec<String>> {
    let owners = Access::new(user, None, None)?;
    let owners = if owners.user.is_some() { owners.or_current_user() } else { owners };
    owners.verify()?;
    let archive = Archive::new(
        ctx,
        Content::File(PathAt::resolve(file, SymlinkMode::Follow)?.open()?),
        options,
    )?;
    archive.list(true)?;
    let _lock = PathLock::acquire(ctx, dest, SymlinkMode::Follow)?;
    let destination =
        Destination::find(dest)?.map_or_else(|| Destination::create(dest, &owners), Ok)?;
    let mut names = Vec::new();
    destination.extract(&archive, &owners, &mut names).map(|()| names)
}

/// Keeps a relative path from being read as an option, or by tar as `HOST:PATH`.
fn operand(path: &str) -> String {
    if path.starts_with('/') { path.into() } else { format!("./{path}") }
}

/// Expands the globs among `sources`. Relative ones are matched in `cwd`.
fn expand(sources: CommaList, cwd: Option<&Path>) -> Result<Vec<String>> {
    let mut paths = Vec::new();
    for source in sources.0 {
        let base = cwd.filter(|_| !source.starts_with('/')).unwrap_or("".as_ref());
        if !source.contains(['*', '?', '[']) {
            paths.push(source);
            continue;
        }
        let pattern = Path::new(&glob::Pattern::escape(&base.to_string_lossy())).join(&source);
        let before = paths.len();
        for path in expand_glob(&pattern)? {
            paths.push(path.strip_prefix(base)?.to_string_lossy().into_owned());
        }
        ensure!(paths.len() > before, "no file matches {source}");
    }
    Ok(paths)
}

fn lines(
    ctx: &BlockingContext,
    command: SystemCommand,
    cwd: Option<PathBuf>,
    runas: Option<String>,
) -> Result<Vec<String>> {
    let output = ctx.output(command.cwd(cwd.unwrap_or_default()).runas(runas.as_deref()))?;
    Ok(output.lines().map(Into::into).collect())
}
