//! Lists what `brine-cp` sends, and where each file goes.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::cli::UsageError;

/// A file to copy, or a directory to create.
pub(super) struct Item {
    /// A path on the minion. If it is a directory there, or ends with a slash, a file goes into it.
    pub(super) dest: String,
    pub(super) file: Option<SourceFile>,
    /// Without the set-id bits, since the copy has another owner.
    pub(super) mode: u32,
}

pub(super) struct SourceFile {
    pub(super) path: PathBuf,
    pub(super) name: String,
}

impl Item {
    /// The path on the minion, as far as it is known here.
    pub(super) fn label(&self) -> String {
        match &self.file {
            Some(file) if self.dest.ends_with('/') => format!("{}{}", self.dest, file.name),
            _ => self.dest.clone(),
        }
    }
}

/// Fails if any source cannot be read, so that nothing is sent then.
pub(super) fn list(sources: &[String], dest: &str, takes_directories: bool) -> Result<Vec<Item>> {
    if !dest.starts_with('/') {
        bail!(UsageError(format!("the destination {dest:?} must be an absolute path")));
    }
    let (mut items, directory) = (Vec::new(), format!("{}/", dest.trim_end_matches('/')));
    for source in sources {
        let path = Path::new(source);
        if !path.is_dir() {
            items.push(file(path, if sources.len() > 1 { &directory } else { dest })?);
        } else if takes_directories {
            // As with rsync, `dir/` stands for the contents of `dir`.
            let below = match source.rsplit('/').next().unwrap_or_default() {
                "" | "." | ".." => directory.clone(),
                name => format!("{directory}{name}/"),
            };
            walk(path, &below, &mut items)?;
        } else {
            bail!(UsageError(format!("{source} is a directory; copy it with --chunked")));
        }
    }
    let mut seen = BTreeSet::new();
    let mut files = items.iter().filter(|item| item.file.is_some()).map(Item::label);
    if let Some(label) = files.find(|label| !seen.insert(label.clone())) {
        bail!(UsageError(format!("two of the sources would both be copied to {label}")));
    }
    Ok(items)
}

/// Follows symlinks. A loop of them ends at the kernel's limit, with an error.
fn walk(directory: &Path, dest: &str, items: &mut Vec<Item>) -> Result<()> {
    let entries = fs::read_dir(directory).and_then(|all| all.map(|it| Ok(it?.path())).collect());
    let failed = || format!("cannot list {}", directory.display());
    let paths: BTreeSet<PathBuf> = entries.with_context(failed)?;
    let mode = directory.metadata().with_context(failed)?.permissions().mode() & 0o777;
    // A directory with the usual mode needs no job of its own, since its contents create it.
    if paths.is_empty() || mode != 0o755 {
        items.push(Item { dest: dest.into(), file: None, mode });
    }
    for path in paths {
        if path.is_dir() {
            walk(&path, &format!("{dest}{}/", name_of(&path)?), items)?;
        } else {
            items.push(file(&path, dest)?);
        }
    }
    Ok(())
}

fn file(path: &Path, dest: &str) -> Result<Item> {
    let failed = || format!("cannot read {}", path.display());
    let metadata = path.metadata().with_context(failed)?;
    ensure!(metadata.is_file(), "{} is not a regular file", path.display());
    fs::File::open(path).with_context(failed)?;
    let (name, mode) = (name_of(path)?.into(), metadata.permissions().mode() & 0o777);
    Ok(Item { dest: dest.into(), file: Some(SourceFile { path: path.into(), name }), mode })
}

fn name_of(path: &Path) -> Result<&str> {
    let name = path.file_name().and_then(|name| name.to_str());
    name.with_context(|| format!("the name of {} is not UTF-8", path.display()))
}
