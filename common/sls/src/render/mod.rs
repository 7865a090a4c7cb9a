//! Turns an SLS file into data, by the renderers that its first line names.

mod gpg;
mod guarded;
mod outline;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use brine_wire::limits::DEPTH;
use brine_wire::value::{Value, text};
pub use gpg::Gpg;
pub use guarded::Guarded;
pub use outline::Outline;

use brine_runtime::locked::Locked;
use brine_runtime::yaml::{self, binary};

use crate::pipeline::{Format, Pipeline};
use crate::template::{self, JinjaOptions, RenderError, Scope, Templates};
use crate::tree::{Tree, TreePath};

/// The most template output that is cached per tree, along with its parsed data.
const CACHE_BYTES: usize = 4 << 20;

/// Renders the files of one tree. Keep it as long as the tree, and share it between threads: it
/// compiles each template once, and parses a file without Jinja tags once.
pub struct Renderer {
    templates: Templates,
    gpg: Gpg,
    files: RwLock<HashMap<TreePath, File>>,
    cached_bytes: Mutex<usize>,
}

/// A rendered file.
#[derive(Clone)]
pub struct Document {
    pub data: Arc<Value>,
    /// The values in it that gpg has decrypted.
    pub secrets: Arc<[String]>,
}

#[derive(Clone)]
enum File {
    Absent,
    Data(Document),
    Template(Pipeline, Arc<Mutex<Option<Output>>>),
    Python(Pipeline, Arc<str>),
}

/// A template's last output, cached because the next minion often gets the same.
struct Output {
    text: String,
    data: Document,
}

impl Renderer {
    pub fn new(tree: Arc<dyn Tree>, gpg: Gpg, options: JinjaOptions) -> Self {
        Self {
            templates: Templates::with_options(tree, options),
            gpg,
            files: RwLock::default(),
            cached_bytes: Mutex::default(),
        }
    }

    /// For files that render to text instead of data.
    pub fn templates(&self) -> &Templates {
        &self.templates
    }

    pub fn tree(&self) -> &dyn Tree {
        self.templates.tree()
    }

    /// The file of an SLS name: `a/b.sls` for `a.b`, or else `a/b/init.sls`.
    pub fn locate(&self, sls: &str) -> anyhow::Result<Option<TreePath>> {
        for path in sls_paths(sls)? {
            if self.has_file(&path)? {
                return Ok(Some(path));
            }
        }
        Ok(None)
    }

    pub(crate) fn has_file(&self, path: &TreePath) -> anyhow::Result<bool> {
        let files = || self.files.read().unwrap_or_else(PoisonError::into_inner);
        let is_known = !matches!(files().get(path), None | Some(File::Absent));
        Ok(is_known || self.tree().read(path)?.is_some())
    }

    /// The first unsupported renderer that a file names.
    pub fn unsupported_renderer(&self, path: &TreePath) -> Option<String> {
        Pipeline::unknown_in(&template::source(self.tree(), path).ok()??)
    }

    /// Every SLS name of the tree, in order.
    pub fn names(&self) -> anyhow::Result<Vec<String>> {
        Ok(sls_names(&self.tree().list()?))
    }

    /// The SLS names that a glob matches. A matching file with a dot in its name has no SLS name,
    /// and is an error so that it is not skipped silently.
    pub fn names_matching(&self, glob: &str) -> anyhow::Result<Vec<String>> {
        let (pattern, files) = (brine_matchers::Pattern::glob(glob), self.tree().list()?);
        let is_match = |name: &str| matches!(pattern.matches(name), Ok(true));
        for file in files.iter() {
            let stem = file.as_str().strip_suffix(".sls").filter(|stem| stem.contains('.'));
            let name = stem.map(|stem| format!(".{}", stem.replace('/', ".")));
            // Ignore hidden files, which belong to editors and tools.
            if name.is_some_and(|name| !name.contains("..") && is_match(&name[1..])) {
                anyhow::bail!(
                    "`{glob}` matches {file}, but the name of an SLS file cannot contain a dot"
                );
            }
        }
        Ok(sls_names(&files).into_iter().filter(|name| is_match(name)).collect())
    }

    /// The data of a file, or `None` if there is no such file. `scope` is called only for a template.
    pub fn render(
        &self,
        path: &TreePath,
        scope: impl FnOnce() -> Scope,
    ) -> Result<Option<Arc<Value>>, RenderError> {
        Ok(self.render_document(path, scope)?.map(|document| document.data))
    }

    /// Like [`render`](Self::render), but also returns the values that gpg decrypted.
    pub fn render_document(
        &self,
        path: &TreePath,
        scope: impl FnOnce() -> Scope,
    ) -> Result<Option<Document>, RenderError> {
        match self.file(path)? {
            File::Absent => Ok(None),
            File::Data(data) => Ok(Some(data)),
            File::Python(pipeline, source) => {
                self.run_python(path, pipeline, &source, &scope()).map(Some)
            }
            File::Template(pipeline, last) => {
                let rendered = self.templates.render(path, &scope())?;
                let last = || last.locked();
                if let Some(same) = last().as_ref().filter(|it| it.text == rendered.text) {
                    return Ok(Some(same.data.clone()));
                }
                let origin = |line, column| rendered.origin(line, column);
                let data = self.read(path, pipeline, &rendered.text, origin)?;
                let (mut last, mut total) = (last(), self.cached_bytes.locked());
                *total -= last.take().map_or(0, |old| old.text.len());
                if *total + rendered.text.len() <= CACHE_BYTES {
                    *total += rendered.text.len();
                    *last = Some(Output { text: rendered.text, data: data.clone() });
                }
                Ok(Some(data))
            }
        }
    }

    fn file(&self, path: &TreePath) -> Result<File, RenderError> {
        if let Some(file) = self.files.read().unwrap_or_else(PoisonError::into_inner).get(path) {
            return Ok(file.clone());
        }
        let source = template::source(self.tree(), path);
        let file = match source.map_err(|error| RenderError::new(path, error))? {
            None => File::Absent,
            Some(source) => {
                let pipeline = Pipeline::of(&source)
                    .map_err(|why| RenderError::new(path, why).at(1, self.tree()))?;
                let has_tags = ["{{", "{%", "{#"].iter().any(|tag| source.contains(tag));
                // Options can change the delimiters.
                let has_options =
                    !self.templates.options().are_default() || template::has_header(&source);
                if pipeline.python {
                    File::Python(pipeline, source.into())
                } else if pipeline.jinja && (has_tags || has_options) {
                    File::Template(pipeline, Arc::default())
                } else {
                    File::Data(
                        self.read(path, pipeline, &source, |line, _| Some((path.as_str(), line)))?,
                    )
                }
            }
        };
        self.files
            .write()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(path.clone(), file.clone());
        Ok(file)
    }

    fn run_python(
        &self,
        path: &TreePath,
        pipeline: Pipeline,
        source: &str,
        scope: &Scope,
    ) -> Result<Document, RenderError> {
        let whole_file = |error: anyhow::Error| RenderError::new(path, error);
        if !matches!(pipeline.format, Format::Python) {
            let text = scope.run_python_to_text(path.as_str(), source).map_err(whole_file)?;
            return self.read(path, pipeline, &text, |_, _| Some((path.as_str(), 1)));
        }
        let mut value = scope.run_python(path.as_str(), source).map_err(whole_file)?;
        let mut secrets = Vec::new();
        if pipeline.decrypts_data {
            self.gpg.decrypt_data(&mut value, &mut secrets).map_err(whole_file)?;
        }
        Ok(Document { data: Arc::new(value), secrets: secrets.into() })
    }

    /// Runs the stages after Jinja. `origin` maps a position in `text` to its source file and line.
    fn read<'a>(
        &self,
        path: &TreePath,
        pipeline: Pipeline,
        text: &str,
        origin: impl Fn(usize, usize) -> Option<(&'a str, usize)>,
    ) -> Result<Document, RenderError> {
        let whole_file = |error: anyhow::Error| RenderError::new(path, error);
        let at = |line, column, problem: String| {
            let (file, line) = origin(line, column).unwrap_or((path.as_str(), line));
            let file = TreePath::new(file).unwrap_or_else(|_| path.clone());
            RenderError::new(&file, problem).at(line, self.tree())
        };
        let mut text = text.get(pipeline.shebang_bytes..).unwrap_or_default();
        let mut secrets = Vec::new();
        let decrypted;
        if pipeline.decrypts_text {
            decrypted = self.gpg.decrypt_text(text, &mut secrets).map_err(whole_file)?;
            secrets = secrets.into_iter().flat_map(gpg::values_in).collect();
            text = &decrypted;
            // A secret under this tag reaches the data decoded.
            if text.contains("!!binary") {
                let decoded = secrets.iter().filter_map(|it| binary::decode_base64(it));
                secrets.extend(Vec::from_iter(
                    decoded.map(binary::to_text).filter(|it| it.len() >= 4),
                ));
            }
        }
        let mut value = match pipeline.format {
            Format::Yaml => yaml::load(text).map_err(|error| {
                at(error.line, error.column, format!("bad YAML: {}", error.problem))
            })?,
            Format::Python => text.into(),
            Format::Json if text.trim().is_empty() => Value::Null,
            Format::Json => match text::parse(text) {
                Ok(value) if value.depth() <= DEPTH => value,
                Ok(_) => {
                    return Err(at(
                        1,
                        1,
                        format!("nested deeper than the limit of {DEPTH} levels"),
                    ));
                }
                Err(error) => {
                    return Err(at(
                        error.line,
                        error.column,
                        format!("bad JSON: {}", error.problem),
                    ));
                }
            },
        };
        if pipeline.decrypts_data {
            self.gpg.decrypt_data(&mut value, &mut secrets).map_err(whole_file)?;
        }
        Ok(Document { data: Arc::new(value), secrets: secrets.into() })
    }
}

/// The sorted SLS names of these files.
pub fn sls_names(files: &[TreePath]) -> Vec<String> {
    let name = |path: &TreePath| {
        let stem = path.as_str().strip_suffix(".sls").filter(|stem| !stem.contains('.'))?;
        Some(stem.strip_suffix("/init").unwrap_or(stem).replace('/', "."))
    };
    let mut names = Vec::from_iter(files.iter().filter_map(name));
    names.sort();
    names.dedup();
    names
}

/// The candidate files for an SLS name. The first that exists is used.
pub fn sls_paths(sls: &str) -> anyhow::Result<[TreePath; 2]> {
    let stem = sls.replace('.', "/");
    Ok([TreePath::new(&format!("{stem}.sls"))?, TreePath::new(&format!("{stem}/init.sls"))?])
}

/// Adds an SLS file's location variables (`sls`, `slspath`, `tpldir` and so on) to a copy of
/// `scope`.
pub fn sls_scope(scope: &Scope, environment: &str, sls: &str, path: &TreePath) -> Scope {
    let mut scope = base_scope(scope, environment, path);
    location(sls, path).into_iter().for_each(|(name, value)| scope.set(name, &value.into()));
    scope
}

/// Like [`sls_scope`], for a state's template. Salt gives it no location variables.
pub fn template_scope(scope: &Scope, environment: &str, sls: &str, path: &TreePath) -> Scope {
    let mut scope = base_scope(scope, environment, path);
    location(sls, path).iter().for_each(|(name, value)| scope.set_extra(name, value));
    scope
}

fn base_scope(scope: &Scope, environment: &str, path: &TreePath) -> Scope {
    let mut scope = scope.clone();
    scope.set("saltenv", &environment.into());
    scope.set_extra("tplroot", path.dir().split('/').next().unwrap_or_default());
    scope
}

fn location(sls: &str, path: &TreePath) -> [(&'static str, String); 8] {
    let dir = path.dir();
    [
        ("sls", sls.into()),
        ("slspath", dir.into()),
        ("sls_path", dir.replace('/', "_")),
        ("slsdotpath", dir.replace('/', ".")),
        ("slscolonpath", dir.replace('/', ":")),
        ("tplfile", path.as_str().into()),
        ("tpldir", if dir.is_empty() { "." } else { dir }.into()),
        ("tpldot", dir.replace('/', ".")),
    ]
}

/// Resolves `name` in an `include` of the file at `path`. One leading dot means that file's
/// directory, and each further dot its parent.
pub fn included_name(name: &str, path: &TreePath) -> anyhow::Result<String> {
    let rest = name.trim_start_matches('.');
    let Some(above) = (name.len() - rest.len()).checked_sub(1) else { return Ok(name.into()) };
    let relative = TreePath::new(&format!("{}/{}{rest}", path.dir(), "../".repeat(above)));
    let relative = relative.map_err(|_| anyhow::anyhow!("`{name}` leads out of the root"))?;
    Ok(relative.as_str().replace('/', "."))
}
