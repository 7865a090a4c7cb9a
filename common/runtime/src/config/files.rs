//! Finds and merges configuration files by Salt's rules: included files are deep-merged
//! with each other, and their keys then replace those of the including file.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow, bail};
use serde::de::DeserializeOwned;

use super::{Declared, OneOrMany, paths};
use crate::text;
use crate::yaml::{self, Content, MapEntry, Node, Position};

const INCLUDE: &str = "include";
const DEFAULT_INCLUDE: &str = "default_include";

pub(super) const DECLARED: [Declared; 2] = [
    Declared {
        name: INCLUDE,
        help: " Further files of settings, as one glob or a list.",
        default: || "[]".into(),
    },
    Declared {
        name: DEFAULT_INCLUDE,
        help: " Globs that replace master.d/*.conf or minion.d/*.conf.",
        default: || "null".into(),
    },
];

#[derive(Clone, Default)]
pub(super) struct ConfigFiles {
    /// Indexed by [`Position::file`].
    paths: Vec<PathBuf>,
    /// Deferred, because logging starts only after the settings are read.
    pub(super) warnings: Vec<String>,
}

impl ConfigFiles {
    /// Reads `main`, if it exists, and every file that it includes.
    pub(super) fn read_all(&mut self, main: &Path) -> anyhow::Result<Vec<MapEntry>> {
        let mut entries = match main.symlink_metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            _ => self.read(main)?,
        };
        let name = main.file_name().unwrap_or_default().display();
        let patterns = self.get(&entries, DEFAULT_INCLUDE)?;
        let OneOrMany(patterns) = patterns.unwrap_or(OneOrMany(vec![format!("{name}.d/*.conf")]));
        let mut drop_ins = Vec::new();
        for pattern in patterns {
            drop_ins.extend(expand(&pattern, main)?);
        }
        let included = self.included_by(&entries, main)?;
        for group in [drop_ins, included] {
            replace(&mut entries, self.read_group(group)?);
        }
        Ok(entries)
    }

    /// The value of `key`, unless it is absent or null.
    pub(super) fn get<T: DeserializeOwned>(
        &self,
        entries: &[MapEntry],
        key: &str,
    ) -> anyhow::Result<Option<T>> {
        let entry = entries.iter().find(|entry| entry.name == key && !entry.value.is_null());
        let read = |entry: &MapEntry| {
            T::deserialize(&entry.value).map_err(|why| {
                anyhow!(
                    "{}: {key}{}: {why}",
                    self.location(why.at.unwrap_or(entry.key.at)),
                    why.path
                )
            })
        };
        entry.map(read).transpose()
    }

    pub(super) fn location(&self, at: Position) -> String {
        match at.line {
            0 => "the command line".into(),
            line => format!("{}, line {line}", self.paths[at.file].display()),
        }
    }

    fn included_by(&mut self, entries: &[MapEntry], file: &Path) -> anyhow::Result<Vec<PathBuf>> {
        let mut included = Vec::new();
        for pattern in self.get::<OneOrMany<String>>(entries, INCLUDE)?.unwrap_or_default().0 {
            let found = expand(&pattern, file)?;
            if found.is_empty() {
                self.warnings
                    .push(format!("{}: include: no file matches {pattern}", file.display()));
            }
            included.extend(found);
        }
        Ok(included)
    }

    fn read_group(&mut self, group: Vec<PathBuf>) -> anyhow::Result<Vec<MapEntry>> {
        let mut merged = Vec::new();
        for path in group {
            // Reading each file only once breaks include cycles.
            let real = path.canonicalize().ok();
            if real.is_some() && self.paths.iter().any(|read| read.canonicalize().ok() == real) {
                continue;
            }
            let mut entries = self.read(&path)?;
            let included = self.included_by(&entries, &path)?;
            replace(&mut entries, self.read_group(included)?);
            merge(&mut merged, entries);
        }
        Ok(merged)
    }

    fn read(&mut self, path: &Path) -> anyhow::Result<Vec<MapEntry>> {
        let name = path.display();
        let text =
            std::fs::read(path).map_err(anyhow::Error::from).and_then(|it| Ok(text::decode(&it)?));
        let text = text.with_context(|| format!("cannot read {name}"))?;
        let root =
            yaml::compose(&text, self.paths.len()).map_err(|why| anyhow!("{name}, {why}"))?;
        self.paths.push(path.to_owned());
        match root.content {
            Content::Map(entries) => Ok(Arc::unwrap_or_clone(entries)),
            _ if root.is_null() => Ok(Vec::new()),
            _ => bail!("{}: expected lines of `name: value`", self.location(root.at)),
        }
    }
}

/// The position of the key at a dotted `path`, or of its nearest ancestor that exists.
pub(super) fn locate(entries: &[MapEntry], path: &str) -> Option<Position> {
    if let Some(entry) = entries.iter().find(|entry| entry.name == path) {
        return Some(entry.key.at);
    }
    entries.iter().find_map(|entry| {
        let rest = path.strip_prefix(entry.name.as_str())?.strip_prefix(['.', '['])?;
        locate_within(&entry.value, rest).or(Some(entry.key.at))
    })
}

/// A list of maps counts as one map.
fn locate_within(node: &Node, path: &str) -> Option<Position> {
    match &node.content {
        Content::Map(entries) => locate(entries, path),
        Content::List(members) => members.iter().find_map(|member| locate_within(member, path)),
        Content::Scalar(_) => None,
    }
}

/// Expands `pattern` relative to the directory of `file`, in name order.
fn expand(pattern: &str, file: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let context = || format!("{}: cannot include {pattern}", file.display());
    let (base, rest) = match pattern.strip_prefix("~/") {
        Some(rest) => (paths::home()?, rest),
        None => (file.parent().unwrap_or(file).to_owned(), pattern),
    };
    let base = base.to_str().context("the directory's name is not UTF-8").with_context(context)?;
    let whole = Path::new(&glob::Pattern::escape(base)).join(rest);
    let hidden =
        |path: &Path| path.file_name().is_some_and(|name| name.as_encoded_bytes()[0] == b'.');
    let mut found = Vec::new();
    for path in glob::glob(&whole.to_string_lossy()).with_context(context)? {
        let path = path.with_context(context)?;
        // Skip hidden files, such as editors' swap files.
        if !path.is_dir() && (!hidden(&path) || hidden(&whole)) {
            found.push(path);
        }
    }
    Ok(found)
}

fn replace(entries: &mut Vec<MapEntry>, later: Vec<MapEntry>) {
    entries.retain(|entry| later.iter().all(|other| other.name != entry.name));
    entries.extend(later);
}

/// Merges maps recursively, appends new list members, and replaces everything else.
fn merge(entries: &mut Vec<MapEntry>, later: Vec<MapEntry>) {
    for new in later {
        let Some(old) = entries.iter_mut().find(|old| old.name == new.name) else {
            entries.push(new);
            continue;
        };
        match (&mut old.value.content, &new.value.content) {
            (Content::Map(old), Content::Map(new)) => merge(Arc::make_mut(old), new.to_vec()),
            (Content::List(old), Content::List(new)) => {
                let present: Vec<_> = old.iter().map(Node::to_value).collect();
                let missing = new.iter().filter(|member| !present.contains(&member.to_value()));
                Arc::make_mut(old).extend(missing.cloned());
            }
            _ => *old = new,
        }
    }
}
