//! One version of a tree's Python files, and the index of the functions that they may provide.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::function::Kind;
use crate::store::{Files, Lease};

/// Hashes of contents, by path.
pub(crate) type Hashes = BTreeMap<String, String>;

/// Summaries by the path of their module.
pub(crate) type Index = BTreeMap<String, Summary>;

/// What a module's source shows without being run.
#[derive(Debug, Default, Deserialize)]
pub(crate) struct Summary {
    /// The names that it may take, besides that of its file.
    names: Vec<String>,
    has_computed_name: bool,
    /// `None` if it may have any.
    functions: Option<BTreeSet<String>>,
}

/// An immutable set of files on disk. The default has none.
#[derive(Debug, Clone, Default)]
pub struct Code(Option<Arc<Stored>>);

#[derive(Debug)]
struct Stored {
    id: String,
    lease: Arc<Lease>,
    hashes: Hashes,
    index: Index,
}

impl Code {
    /// A module that is not in `index` is known only by the name of its file.
    pub(crate) fn new(id: &str, lease: Arc<Lease>, hashes: Hashes, mut index: Index) -> Self {
        let modules = hashes.keys().filter(|path| {
            // A package hides a file of the same name.
            let package = format!("{}/__init__.py", path.trim_end_matches(".py"));
            stem(path).is_some() && !hashes.contains_key(&package)
        });
        let index = modules.map(|it| (it.clone(), index.remove(it).unwrap_or_default())).collect();
        Self(Some(Arc::new(Stored { id: id.to_owned(), lease, hashes, index })))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// The hash of all the files, or `""` if there are none.
    pub fn id(&self) -> &str {
        self.0.as_ref().map_or("", |stored| &stored.id)
    }

    /// Whether there is a module of this kind.
    pub fn has(&self, kind: Kind) -> bool {
        self.modules(kind).next().is_some()
    }

    /// The hash of each file, by its path.
    pub fn hashes(&self) -> &BTreeMap<String, String> {
        static NONE: Hashes = Hashes::new();
        self.0.as_ref().map_or(&NONE, |stored| &stored.hashes)
    }

    pub fn read(&self) -> Result<Files> {
        let Some(root) = self.root() else { return Ok(Files::new()) };
        let read = |name: &String| {
            let path = root.join(name);
            let content =
                fs::read(&path).with_context(|| format!("cannot read {}", path.display()));
            Ok((name.clone(), content?))
        };
        self.hashes().keys().map(read).collect()
    }

    /// Whether a module might have the function `name`, such as `test.ping`. Only running it can
    /// tell for sure.
    pub fn may_provide(&self, kind: Kind, name: &str, is_builtin: bool) -> bool {
        !self.candidates(kind, name, is_builtin).is_empty()
    }

    /// The names that the module at `path` may take, unless it computes one.
    pub fn names(&self, path: &str) -> Vec<&str> {
        let found = self.0.as_ref().and_then(|stored| stored.index.get_key_value(path));
        let Some((path, summary)) = found else { return Vec::new() };
        stem(path).into_iter().chain(summary.names.iter().map(String::as_str)).collect()
    }

    /// The directory that holds `_modules` and the like.
    pub fn root(&self) -> Option<&Path> {
        self.0.as_ref().map(|stored| stored.lease.path.as_path())
    }

    pub(crate) fn is_intact(&self) -> bool {
        self.0.as_ref().is_none_or(|stored| stored.lease.is_intact())
    }

    /// The paths of the modules of all kinds.
    pub(crate) fn all_paths(&self) -> impl Iterator<Item = &str> {
        self.0.iter().flat_map(|stored| stored.index.keys()).map(String::as_str)
    }

    /// The paths of the modules of one kind, or of those that may take the name `module`.
    pub(crate) fn paths(&self, kind: Kind, module: Option<&str>) -> Vec<&str> {
        let matching = self.modules(kind).filter(|(path, summary)| {
            module.is_none_or(|name| summary.has_computed_name || summary.is_named(path, name))
        });
        matching.map(|(path, _)| path).collect()
    }

    /// The paths of the modules to try for a function, in order.
    pub(crate) fn candidates(&self, kind: Kind, name: &str, is_builtin: bool) -> Vec<&str> {
        let Some((module, function)) = name.split_once('.') else { return Vec::new() };
        let ranked = self.modules(kind).filter_map(|(path, summary)| {
            let may_define = summary.functions.as_ref().is_none_or(|all| all.contains(function));
            let rank = match summary.is_named(path, module) {
                true if may_define => u8::from(stem(path) != Some(module)),
                false if may_define && summary.has_computed_name && !is_builtin => 2,
                // The index misses a function that other code adds to the module.
                true if !is_builtin => 3,
                _ => return None,
            };
            Some((rank, path))
        });
        BTreeSet::from_iter(ranked).into_iter().map(|(_, path)| path).collect()
    }

    fn modules(&self, kind: Kind) -> impl Iterator<Item = (&str, &Summary)> {
        let all = self.0.iter().flat_map(|stored| &stored.index);
        all.map(|(path, summary)| (path.as_str(), summary))
            .filter(move |(path, _)| path.split('/').next() == Some(kind.directory()))
    }
}

impl Summary {
    fn is_named(&self, path: &str, name: &str) -> bool {
        stem(path) == Some(name) || self.names.iter().any(|own| own == name)
    }
}

/// The `x` of `_modules/x.py` and of `_modules/x/__init__.py`. Other files are not modules.
fn stem(path: &str) -> Option<&str> {
    let (_, name) = path.split_once('/')?;
    let stem = name.strip_suffix("/__init__.py").or_else(|| name.strip_suffix(".py"))?;
    (!stem.is_empty() && !stem.starts_with(['_', '.']) && !stem.contains('/')).then_some(stem)
}
