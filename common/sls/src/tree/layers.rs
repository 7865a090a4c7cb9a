//! An overlay of several trees.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;

use super::{Content, Entries, Tree, TreePath};

/// Trees with their mount points. A file in an earlier tree shadows the same path in a later one.
#[derive(Default)]
pub struct Layers(pub Vec<(TreePath, Arc<dyn Tree>)>);

impl Layers {
    fn first<T>(
        &self,
        path: &TreePath,
        find: impl Fn(&dyn Tree, &TreePath) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        for (TreePath(at), tree) in &self.0 {
            let below = match path.0.strip_prefix(at.as_str()) {
                whole if at.is_empty() => whole,
                rest => rest.and_then(|rest| rest.strip_prefix('/')),
            };
            if let Some(below) = below
                && let Some(found) = find(&**tree, &TreePath(below.to_owned()))?
            {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }
}

impl Tree for Layers {
    fn read(&self, path: &TreePath) -> Result<Option<Arc<[u8]>>> {
        self.first(path, |tree, path| tree.read(path))
    }

    fn content(&self, path: &TreePath) -> Result<Option<Content>> {
        self.first(path, |tree, path| tree.content(path))
    }

    fn list(&self) -> Result<Arc<[TreePath]>> {
        let mut all = BTreeSet::new();
        for (at, tree) in &self.0 {
            for path in tree.list()?.iter() {
                all.insert(TreePath::new(&format!("{at}/{path}"))?);
            }
        }
        Ok(all.into_iter().collect())
    }

    fn entries(&self, path: &TreePath) -> Result<Entries> {
        let mut all = Entries::new();
        for (at, tree) in &self.0 {
            let Some(below) = path.relative_to(at).or(at.relative_to(path).map(|_| "")) else {
                continue;
            };
            for (path, entry) in tree.entries(&TreePath(below.into()))? {
                all.entry(TreePath::new(&format!("{at}/{path}"))?).or_insert(entry);
            }
        }
        Ok(all)
    }
}
