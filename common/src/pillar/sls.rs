//! The SLS files of one environment, each laid over those that it includes.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Context, anyhow, bail};
use brine_wire::limits::DEPTH;
use brine_wire::value::{Map, Value};
use serde::Deserialize;

use super::layers::merge;
use super::top::{self, Entry};
use super::{PillarError, Source, Variables};
use crate::render::{Document, Renderer, included_name, sls_scope};
use crate::target::KEY_DELIMITER;
use crate::template::RenderError;
use crate::tree::{LARGEST_BYTES, TreePath};

const INCLUDE: &str = "include";

/// Includes can multiply a few files without end, so there is a bound on how many are merged for
/// one pillar, and on about how many bytes.
const MOST_MERGES: usize = 100_000;
const MOST_MERGED_BYTES: usize = 8 * LARGEST_BYTES;

type Result<T> = std::result::Result<T, PillarError>;

pub(super) struct Files<'a> {
    environment: &'a str,
    renderer: Option<&'a Renderer>,
    scope: Variables<'a>,
    /// Those that were rendered without `defaults`. Each is a map, or null.
    done: HashMap<TreePath, Arc<Value>>,
    /// The chain of includes that is being followed.
    open: Vec<TreePath>,
    merges: usize,
    merged_bytes: usize,
    /// What gpg has decrypted in the files so far.
    pub(super) secrets: BTreeSet<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    /// Variables for the included file.
    defaults: Map,
    /// Where its data goes, such as `a:b`.
    key: Option<String>,
}

impl<'a> Files<'a> {
    pub(super) fn new(source: &'a Source, environment: &'a str, scope: Variables<'a>) -> Self {
        let renderer = source.environment(environment);
        let (done, open, merges, merged_bytes, secrets) = Default::default();
        Self { environment, renderer, scope, done, open, merges, merged_bytes, secrets }
    }

    /// A file that is named twice counts once, at its first place.
    pub(super) fn load_all(&mut self, entries: &[Entry]) -> Result<Vec<Arc<Value>>> {
        let (mut all, mut seen) = (Vec::new(), HashSet::new());
        for Entry { name, may_be_missing, named_in } in entries {
            let found =
                self.find(name, *may_be_missing).map_err(|why| top::fault(named_in, why))?;
            for (sls, path) in found {
                if seen.insert(path.clone()) {
                    let data = self.load(&sls, &path, &Map::new())?;
                    self.count(&data)?;
                    all.push(data);
                }
            }
        }
        Ok(all)
    }

    /// The names and files that a name or a glob stands for.
    fn find(&self, name: &str, may_be_missing: bool) -> anyhow::Result<Vec<(String, TreePath)>> {
        let (mut found, environment) = (Vec::new(), self.environment);
        if let Some(renderer) = self.renderer {
            let mut names = vec![name.to_owned()];
            if name.contains(['*', '?', '[']) {
                names = renderer.names_like(name)?;
            }
            for name in names {
                found.extend(renderer.locate(&name)?.map(|path| (name, path)));
            }
        }
        if found.is_empty() && !may_be_missing {
            bail!("there is no SLS `{name}` in the environment `{environment}`");
        }
        Ok(found)
    }

    fn load(&mut self, sls: &str, path: &TreePath, defaults: &Map) -> Result<Arc<Value>> {
        if let Some(data) = self.done.get(path).filter(|_| defaults.is_empty()) {
            return Ok(data.clone());
        }
        let scope = || {
            let mut scope = sls_scope(self.scope, self.environment, sls, path);
            defaults.iter().for_each(|(name, value)| scope.set(name, value));
            scope
        };
        let rendered = self.renderer.map_or(Ok(None), |it| it.render_document(path, scope));
        let rendered = rendered.map_err(|error| PillarError::file(self.environment, error))?;
        let Document { mut data, secrets } =
            rendered.ok_or_else(|| self.fault(path, anyhow!("the file is gone")))?;
        self.secrets.extend(secrets.iter().cloned());
        match &*data {
            Value::Object(own) if own.contains_key(INCLUDE) => {
                self.open.push(path.clone());
                let mut merged = self.included(path, &own[INCLUDE], defaults)?;
                self.open.pop();
                self.lay(&mut merged, &data)?;
                merged.remove(INCLUDE);
                data = Arc::new(merged.into());
            }
            Value::Object(_) | Value::Null => {}
            _ => return Err(self.fault(path, anyhow!("the file does not render to a map"))),
        }
        if defaults.is_empty() {
            self.done.insert(path.clone(), data.clone());
        }
        Ok(data)
    }

    /// A file that is already on the way here adds nothing, which ends a loop.
    fn included(&mut self, path: &TreePath, list: &Value, inherited: &Map) -> Result<Map> {
        if self.open.len() > DEPTH {
            return Err(self.fault(path, anyhow!("includes go deeper than the limit of {DEPTH}")));
        }
        let mut merged = Map::new();
        for (name, Options { defaults, key }) in
            includes(list).map_err(|why| self.fault(path, why))?
        {
            let found = included_name(name, path).and_then(|name| self.find(&name, false));
            for (sls, file) in found.map_err(|why| self.fault(path, why))? {
                if self.open.contains(&file) {
                    continue;
                }
                let defaults = if defaults.is_empty() { inherited } else { &defaults };
                let mut data = self.load(&sls, &file, defaults)?;
                if let Some(key) =
                    key.as_ref().filter(|_| data.as_object().is_some_and(|own| !own.is_empty()))
                {
                    data = Arc::new(
                        nest(key, Arc::unwrap_or_clone(data))
                            .map_err(|why| self.fault(path, why))?,
                    );
                }
                self.lay(&mut merged, &data)?;
            }
        }
        Ok(merged)
    }

    fn lay(&mut self, base: &mut Map, over: &Value) -> Result<()> {
        self.count(over)?;
        over.as_object().into_iter().for_each(|over| merge(base, over));
        Ok(())
    }

    fn count(&mut self, merged: &Value) -> Result<()> {
        self.merges += 1;
        self.merged_bytes += weight(merged);
        if self.merges > MOST_MERGES {
            return Err(PillarError::Whole(format!("the pillar merges over {MOST_MERGES} files")));
        }
        if self.merged_bytes > MOST_MERGED_BYTES {
            return Err(PillarError::too_large());
        }
        Ok(())
    }

    fn fault(&self, path: &TreePath, why: anyhow::Error) -> PillarError {
        PillarError::file(self.environment, RenderError::new(path, why))
    }
}

fn includes(list: &Value) -> anyhow::Result<Vec<(&str, Options)>> {
    let lines = list.as_array().context("`include` takes a list")?.iter();
    let lines = lines.map(|line| match line {
        Value::String(name) => Some((name.as_str(), Options::default())),
        Value::Object(one) if one.len() == 1 => {
            let (name, options) = one.iter().next()?;
            Some((name.as_str(), Option::deserialize(options.clone()).ok()?.unwrap_or_default()))
        }
        _ => None,
    });
    lines
        .collect::<Option<_>>()
        .context("an include is a name, or a name with `defaults` and `key`")
}

fn nest(key: &str, data: Value) -> anyhow::Result<Value> {
    if key.split(KEY_DELIMITER).count() + crate::data::depth(&data) > DEPTH {
        bail!("`key` nests the data deeper than the limit of {DEPTH} levels");
    }
    Ok(key.rsplit(KEY_DELIMITER).fold(data, |data, key| Value::from_iter([(key, data)])))
}

/// About the bytes that a value takes in memory.
fn weight(value: &Value) -> usize {
    size_of::<Value>()
        + match value {
            Value::String(text) => text.len(),
            Value::Array(members) => members.iter().map(weight).sum(),
            Value::Object(entries) => {
                entries.iter().map(|(key, value)| key.len() + weight(value)).sum()
            }
            _ => 0,
        }
}
