//! Maps each key of an SLS file to its source line, for diagnostics.

use std::collections::HashMap;
use std::sync::Arc;

use brine_runtime::yaml::{self, Content, Node};
use brine_wire::value::Value;

use super::{Document, File, Renderer};
use crate::template::{self, RenderError, Scope};
use crate::tree::TreePath;

/// Deep enough for an argument under `extend`, or under an entry of `names`.
const MAX_DEPTH: usize = 6;

/// A rendered file with key locations. A key is identified by its path of keys, ignoring lists.
pub struct Outline {
    pub data: Arc<Value>,
    /// The values in it that gpg has decrypted.
    pub secrets: Arc<[String]>,
    path: TreePath,
    locations: HashMap<Vec<String>, (String, usize)>,
}

impl Outline {
    /// The file and line of a key, or of its nearest ancestor that appears in the source.
    pub fn location(&self, keys: &[&str]) -> (&str, usize) {
        let keys = Vec::from_iter(keys.iter().map(|&key| key.to_owned()));
        let found = (1..=keys.len()).rev().find_map(|length| self.locations.get(&keys[..length]));
        found.map_or((self.path.as_str(), 1), |(file, line)| (file, *line))
    }
}

impl Renderer {
    /// Like [`render`](Self::render), but slower, since it also records key locations.
    pub fn outline(&self, path: &TreePath, scope: &Scope) -> Result<Option<Outline>, RenderError> {
        let (Document { data, secrets }, rendered) = match self.file(path)? {
            File::Absent => return Ok(None),
            File::Data(data) => (data, None),
            File::Python(pipeline, source) => {
                (self.run_python(path, pipeline, &source, scope)?, None)
            }
            File::Template(pipeline, _) => {
                let rendered = self.templates.render(path, scope)?;
                let origin = |line, column| rendered.origin(line, column);
                (self.read(path, pipeline, &rendered.text, origin)?, Some(rendered))
            }
        };
        let text = match &rendered {
            Some(rendered) => rendered.text.clone(),
            None => template::source(self.tree(), path).ok().flatten().unwrap_or_default(),
        };
        let mut locations = HashMap::new();
        if let Ok(node) = yaml::compose(&text, 0) {
            visit(&node, &mut Vec::new(), &mut |keys, key| {
                let (line, column) = (key.at.line, key.at.column);
                let origin = rendered.as_ref().and_then(|rendered| rendered.origin(line, column));
                let (file, line) = origin.unwrap_or((path.as_str(), line));
                locations.insert(keys.to_vec(), (file.to_owned(), line));
            });
        }
        Ok(Some(Outline { data, secrets, path: path.clone(), locations }))
    }
}

fn visit(node: &Node, keys: &mut Vec<String>, note: &mut impl FnMut(&[String], &Node)) {
    match &node.content {
        Content::List(members) => members.iter().for_each(|member| visit(member, keys, note)),
        Content::Map(entries) if keys.len() < MAX_DEPTH => {
            for entry in entries.iter() {
                keys.push(entry.name.to_string());
                note(keys, &entry.key);
                visit(&entry.value, keys, note);
                keys.pop();
            }
        }
        _ => {}
    }
}
