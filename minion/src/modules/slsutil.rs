//! The `slsutil.*` functions that search the state tree. The others are `portable`.

use std::path::Path;

use anyhow::Context;
use brine_runtime::config::OneOrMany;
use brine_sls::tree::TreePath;

use crate::exec::functions;

functions! {
    /// Returns whether the state tree has a file.
    "slsutil.file_exists"(ctx, path: String, saltenv: Option<String>) {
        Ok(ctx.list_files(saltenv)?.iter().any(|file| file.as_str() == path))
    }

    /// Returns whether the state tree has a directory with a file in it.
    "slsutil.dir_exists"(ctx, path: String, saltenv: Option<String>) {
        let prefix = format!("{}/", path.trim_end_matches('/'));
        Ok(ctx.list_files(saltenv)?.iter().any(|file| file.as_str().starts_with(&prefix)))
    }

    /// Returns whether the state tree has a file or a directory.
    "slsutil.path_exists"(ctx, path: String, saltenv: Option<String>) {
        Ok(has_path(&ctx.list_files(saltenv)?, Path::new(&path)))
    }

    /// Returns the path of the nearest file or directory with one of these names, in a directory of
    /// the state tree or above it.
    "slsutil.findup"(ctx, startpath: Option<String>, filenames: OneOrMany<String>, saltenv: Option<String>) {
        let (files, OneOrMany(names)) = (ctx.list_files(saltenv)?, filenames);
        let start = TreePath::new(&startpath.unwrap_or_default())?;
        let dirs = Path::new(start.as_str()).ancestors();
        let mut paths = dirs.flat_map(|dir| names.iter().map(|name| dir.join(name)));
        let found = paths.find(|path| has_path(&files, path)).map(|it| it.to_string_lossy().into_owned());
        found.with_context(|| format!("none of {names:?} is in or above {:?}", start.as_str()))
    }
}

fn has_path(files: &[TreePath], path: &Path) -> bool {
    files.iter().any(|file| Path::new(file.as_str()).starts_with(path))
}
