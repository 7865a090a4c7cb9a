//! Loads the SLS files of one pillar environment. By default, each file overrides the files that it
//! includes.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Context, anyhow, bail};
use brine_matchers::KEY_DELIMITER;
use brine_wire::limits::DEPTH;
use brine_wire::value::{Key, Map, Value};
use serde::Deserialize;

use super::layers::{self, Layer};
use super::top::{self, TopEntry};
use super::{PillarError, Rules, Source, Variables};
use crate::render::{Document, Renderer, included_name, sls_scope};
use crate::template::RenderError;
use crate::tree::{MAX_BYTES, TreePath};

const INCLUDE: &str = "include";

/// The most files merged for one pillar. Includes can multiply a few files exponentially.
const MAX_MERGES: usize = 100_000;

/// The approximate memory limit for rendered files. A file that is included again counts once.
const MAX_RENDERED_BYTES: usize = 8 * MAX_BYTES;

/// Data that no later include can reuse is transient. Once a stack holds this many bytes of it, the
/// stack is merged to free that data.
const UNMERGED_BYTES: usize = 32 << 20;

type Result<T> = std::result::Result<T, PillarError>;

pub(super) struct SlsFiles<'a> {
    environment: &'a str,
    renderer: Option<&'a Renderer>,
    scope: Variables<'a>,
    rules: &'a Rules,
    /// A cache of the files included without `defaults`.
    rendered: HashMap<TreePath, File>,
    /// The files merged at the top level of the pillar without `defaults`.
    merged: HashSet<TreePath>,
    /// The files whose includes are being followed, outermost first.
    include_chain: Vec<TreePath>,
    merges: usize,
    rendered_bytes: usize,
    transient_bytes: usize,
    /// The values that gpg has decrypted so far.
    pub(super) secrets: BTreeSet<String>,
}

#[derive(Clone)]
struct File {
    /// The file's data without `include`: a map, or null.
    own: Arc<Value>,
    includes: Option<Arc<Value>>,
}

/// The options that a file inherits from its chain of includes.
#[derive(Clone, Copy)]
struct Inherited<'a> {
    defaults: &'a Map,
    /// The number of keys that its data is nested under.
    levels: usize,
}

/// Layers, with the value of `transient_bytes` at their start and at their last merge.
struct Stack {
    layers: Vec<Layer>,
    start: usize,
    last_merged: usize,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    /// Variables for the included file.
    defaults: Map,
    /// The key path to nest its data under, such as `a:b`.
    key: Option<String>,
}

impl<'a> SlsFiles<'a> {
    pub(super) fn new(
        source: &'a Source,
        environment: &'a str,
        scope: Variables<'a>,
        rules: &'a Rules,
    ) -> Self {
        let renderer = source.environment(environment);
        let (rendered, merged, include_chain, secrets) = Default::default();
        let (merges, rendered_bytes, transient_bytes) = (0, 0, 0);
        Self {
            environment,
            renderer,
            scope,
            rules,
            rendered,
            merged,
            include_chain,
            merges,
            rendered_bytes,
            transient_bytes,
            secrets,
        }
    }

    /// Loads the files that the top files select. A file listed twice counts only the first time.
    pub(super) fn load_all(&mut self, entries: &[TopEntry]) -> Result<Vec<Layer>> {
        let (mut stack, mut seen) = (self.stack(), HashSet::new());
        for TopEntry { name, may_be_missing, named_in } in entries {
            let found = self
                .find(name, *may_be_missing)
                .map_err(|why| top::top_error(named_in, &self.rules.top, why))?;
            for (sls, path) in found {
                if seen.insert(path.clone()) {
                    self.merged.insert(path.clone());
                    let file = self.render(&sls, &path, &Map::new(), false)?;
                    let inherited = Inherited { defaults: &Map::new(), levels: 0 };
                    let layer = self.with_includes(&path, file, inherited)?;
                    self.push(&mut stack, layer)?;
                }
            }
        }
        Ok(stack.layers)
    }

    /// Resolves an SLS name or glob to names and files.
    fn find(&self, name: &str, may_be_missing: bool) -> anyhow::Result<Vec<(String, TreePath)>> {
        let (mut found, environment) = (Vec::new(), self.environment);
        if let Some(renderer) = self.renderer {
            let mut names = vec![name.to_owned()];
            if name.contains(['*', '?', '[']) {
                names = renderer.names_matching(name)?;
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

    /// With `should_cache`, keeps the rendered file for later includes.
    fn render(
        &mut self,
        sls: &str,
        path: &TreePath,
        defaults: &Map,
        should_cache: bool,
    ) -> Result<File> {
        self.merges += 1;
        if self.merges > MAX_MERGES {
            return Err(PillarError::General(format!("the pillar merges over {MAX_MERGES} files")));
        }
        if let Some(file) = self.rendered.get(path).filter(|_| defaults.is_empty()) {
            return Ok(file.clone());
        }
        let scope = || {
            let mut scope = sls_scope(self.scope, self.environment, sls, path);
            defaults.iter().for_each(|(name, value)| scope.set(name, value));
            scope
        };
        let rendered = self.renderer.map_or(Ok(None), |it| it.render_document(path, scope));
        self.renderer.iter().for_each(|it| it.templates().differences().log_new());
        let rendered = rendered.map_err(|error| PillarError::file(self.environment, error))?;
        let Document { data, secrets } =
            rendered.ok_or_else(|| self.file_error(path, anyhow!("the file is gone")))?;
        self.secrets.extend(secrets.iter().cloned());
        let file = match &*data {
            Value::Object(all) if all.contains_key(INCLUDE) => {
                let mut own = all.clone();
                File { includes: own.remove(INCLUDE).map(Arc::new), own: Arc::new(own.into()) }
            }
            Value::Object(_) | Value::Null => File { own: data, includes: None },
            _ => return Err(self.file_error(path, anyhow!("the file does not render to a map"))),
        };
        if should_cache {
            self.rendered_bytes += estimated_bytes(&file.own);
            self.rendered.insert(path.clone(), file.clone());
        } else {
            self.transient_bytes += estimated_bytes(&file.own);
        }
        if self.rendered_bytes + self.transient_bytes > MAX_RENDERED_BYTES {
            return Err(PillarError::too_large());
        }
        Ok(file)
    }

    fn with_includes(&mut self, path: &TreePath, file: File, from: Inherited<'_>) -> Result<Layer> {
        let Some(list) = &file.includes else { return Ok(Layer::Data(file.own)) };
        if self.include_chain.len() >= DEPTH {
            return Err(
                self.file_error(path, anyhow!("includes go deeper than the limit of {DEPTH}"))
            );
        }
        self.include_chain.push(path.clone());
        let mut stack = self.stack();
        let is_overridden = self.rules.merging.pillar_includes_override_sls;
        stack.layers.extend(is_overridden.then(|| Layer::Data(file.own.clone())));
        for (name, options) in includes(list).map_err(|why| self.file_error(path, why))? {
            self.include(&mut stack, (path, from), name, &options)?;
        }
        self.include_chain.pop();
        stack.layers.extend((!is_overridden).then_some(Layer::Data(file.own)));
        Ok(Layer::Stack(stack.layers))
    }

    /// Loads one entry of the `include` list of the file at `path`.
    fn include(
        &mut self,
        stack: &mut Stack,
        (path, from): (&TreePath, Inherited<'_>),
        name: &str,
        Options { defaults, key }: &Options,
    ) -> Result<()> {
        let keys = Vec::from_iter(key.iter().flat_map(|it| it.split(KEY_DELIMITER)).map(Key::from));
        let defaults = if defaults.is_empty() { from.defaults } else { defaults };
        let inherited = Inherited { defaults, levels: from.levels + keys.len() };
        if inherited.levels > DEPTH {
            let why = anyhow!("`key` nests the data deeper than the limit of {DEPTH} levels");
            return Err(self.file_error(path, why));
        }
        let place = |layer: Layer| Layer::Under(keys.clone(), layer.into());
        let is_plain = inherited.levels == 0 && defaults.is_empty();

        let found = included_name(name, path).and_then(|name| self.find(&name, false));
        let found = found.map_err(|why| self.file_error(path, why))?;
        // Salt merges the matches of an absolute glob twice, so each file's own keys override what
        // a later match includes.
        let (merges_twice, mut again) = (found.len() > 1 && !name.starts_with('.'), Vec::new());
        for (sls, included) in found {
            let file = self.render(&sls, &included, defaults, defaults.is_empty())?;
            again.extend(merges_twice.then(|| Layer::Data(file.own.clone())));
            // As in Salt, a file's includes are followed only the first time. This also breaks
            // cycles.
            let is_repeat = is_plain && !self.merged.insert(included.clone());
            let layer = match is_repeat || self.include_chain.contains(&included) {
                true => Layer::Data(file.own),
                false => self.with_includes(&included, file, inherited)?,
            };
            self.push(stack, place(layer))?;
        }
        stack.layers.extend(again.into_iter().map(place));
        Ok(())
    }

    fn stack(&self) -> Stack {
        Stack { layers: Vec::new(), start: self.transient_bytes, last_merged: self.transient_bytes }
    }

    fn push(&mut self, stack: &mut Stack, layer: Layer) -> Result<()> {
        stack.layers.push(layer);
        if stack.layers.len() > 1 && self.transient_bytes - stack.last_merged > UNMERGED_BYTES {
            let merged = Value::from(layers::merge(&stack.layers, self.rules.merging)?.to_map());
            self.transient_bytes = stack.start + estimated_bytes(&merged);
            stack.last_merged = self.transient_bytes;
            stack.layers = vec![Layer::Data(merged.into())];
        }
        Ok(())
    }

    fn file_error(&self, path: &TreePath, why: anyhow::Error) -> PillarError {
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

fn estimated_bytes(value: &Value) -> usize {
    size_of::<Value>()
        + match value {
            Value::String(text) => text.len(),
            Value::Array(members) => members.iter().map(estimated_bytes).sum(),
            Value::Object(entries) => {
                entries.iter().map(|(key, value)| key.len() + estimated_bytes(value)).sum()
            }
            _ => 0,
        }
}
