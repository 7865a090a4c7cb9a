//! The files that a host may read: those that its states and calls name, and those that their
//! templates name.

use std::collections::BTreeSet;

use brine_runtime::{python, text};
use brine_sls::references::possible_files;
use brine_sls::tree::TreePath;
use brine_states::Url;
use brine_wire::value::Value;

use crate::client::FileServer;

/// Bounds what a host can make the minion ask of the master, and remember.
const MAX_PATH_BYTES: usize = 1024;

#[derive(Default)]
pub(super) struct Grants {
    files: BTreeSet<Url>,
    directories: BTreeSet<Url>,
    /// The templates that are not searched for other files yet, each with the SLS that uses it.
    templates: Vec<(Url, TreePath)>,
    searched: BTreeSet<(Url, TreePath)>,
}

/// What a state or a call says about the files among its arguments.
pub(super) struct Use<'a> {
    pub(super) environment: &'a str,
    /// The SLS file, or an empty path.
    pub(super) sls: &'a TreePath,
    pub(super) takes_directories: bool,
}

impl Grants {
    pub(super) fn add(
        &mut self,
        arguments: &Value,
        Use { environment, sls, takes_directories }: Use<'_>,
    ) {
        let is_template = has_template(arguments);
        for text in texts(arguments) {
            if let Ok(url) = Url::parse(text, Some(environment.into())) {
                self.directories.extend(takes_directories.then(|| url.clone()));
                self.templates.extend(is_template.then(|| (url.clone(), sls.clone())));
                self.files.insert(url);
            } else if is_template {
                self.add_named_in(text, environment, [sls, sls]);
            }
        }
    }

    /// Templates are searched only once a host asks for a file that no state names.
    pub(super) fn allows(&mut self, url: &Url, files: &FileServer) -> bool {
        while !self.has(url) && !self.templates.is_empty() {
            self.search_templates(files);
        }
        self.has(url)
    }

    pub(super) fn has(&self, url: &Url) -> bool {
        let is_in_directory = || self.directories.iter().any(|it| is_below(url, it));
        self.files.contains(url) || url.path.as_str().len() <= MAX_PATH_BYTES && is_in_directory()
    }

    fn search_templates(&mut self, files: &FileServer) {
        let mut templates = std::mem::take(&mut self.templates);
        templates.retain(|template| self.searched.insert(template.clone()));
        files.prefetch(templates.iter().map(|(url, _)| url.clone()));
        for (url, sls) in templates {
            let Ok(tree) = files.tree(&url.environment) else { continue };
            if self.directories.contains(&url) {
                let all = tree.list().unwrap_or_default();
                let all = all.iter().map(|path| Url { path: path.clone(), ..url.clone() });
                self.templates
                    .extend(all.filter(|it| is_below(it, &url)).map(|it| (it, sls.clone())));
            }
            if let Ok(Some(bytes)) = tree.read(&url.path)
                && let Ok(source) = text::decode(&bytes)
            {
                self.add_named_in(&source, &url.environment, [&url.path, &sls]);
            }
        }
    }

    fn add_named_in(&mut self, source: &str, environment: &str, [file, sls]: [&TreePath; 2]) {
        for path in possible_files(source, &[file, sls]) {
            let url = Url { environment: environment.into(), path };
            self.templates.push((url.clone(), sls.clone()));
            self.files.insert(url);
        }
    }
}

/// Whether a value that a host has chosen could name a file once a template has put it in an SLS,
/// either directly or through YAML's escapes and lines.
pub(super) fn could_name_a_file(value: &Value) -> bool {
    texts(value).iter().any(|text| {
        text.contains(['\\', '\n', '\r'])
            || ["salt:/", "{%", "{{"].iter().any(|it| text.contains(it))
    })
}

fn is_below(url: &Url, directory: &Url) -> bool {
    url.environment == directory.environment && url.path.relative_to(&directory.path).is_some()
}

/// Whether there is a `template` argument at any depth, as `module.run` has it.
fn has_template(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_template),
        Value::Object(map) => python::is_true(&map["template"]) || map.values().any(has_template),
        _ => false,
    }
}

/// Every text in a value, including the keys of its maps.
pub(super) fn texts(value: &Value) -> Vec<&str> {
    match value {
        Value::String(text) => vec![text.as_str()],
        Value::Array(items) => items.iter().flat_map(texts).collect(),
        Value::Object(map) => {
            map.keys().map(|key| key.as_str()).chain(map.values().flat_map(texts)).collect()
        }
        _ => Vec::new(),
    }
}
