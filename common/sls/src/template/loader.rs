//! Finds and compiles the files of a render.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, PoisonError, RwLock};

use brine_jinja::{
    Arguments, Error, Host, Result, Syntax, Template, Value, Variables, note_difference,
};

use super::salt::RENDERER;
use super::scope::WeakScope;
use super::{Differences, JinjaOptions, Scope, Templates, header, renderer, source};
use crate::tree::{Tree, TreePath};

const BOM: &[u8] = "\u{feff}".as_bytes();

#[derive(Clone)]
pub(super) struct Compiled {
    pub(super) template: Arc<Template>,
    pub(super) syntax: Arc<Syntax>,
    pub(super) ends_line: bool,
    pub(super) last_line: u32,
    pub(super) digest: blake3::Hash,
}

impl Compiled {
    /// Compiles the top-level template of a render. Only its `#jinja2:` header applies.
    pub(super) fn outermost(path: &TreePath, source: &str, defaults: &Arc<Syntax>) -> Result<Self> {
        match header::split(source, defaults).map_err(|error| error.at(&path.as_str().into(), 1))? {
            Some((syntax, rest)) => Self::new(path, source, &rest, syntax.into()),
            None => Self::new(path, source, source, defaults.clone()),
        }
    }

    fn new(
        path: &TreePath,
        source: &str,
        without_header: &str,
        syntax: Arc<Syntax>,
    ) -> Result<Self> {
        let first_line = 1 + u32::from(without_header.len() < source.len());
        Ok(Self {
            template: Template::compile(path.as_str(), without_header, &syntax, first_line)?.into(),
            syntax,
            ends_line: source.ends_with('\n'),
            last_line: source.lines().count() as u32,
            digest: blake3::hash(source.as_bytes()),
        })
    }
}

/// How a file is part of a render.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Role {
    Outermost {
        is_sls: bool,
    },
    /// Imported or included by a render with this syntax.
    Loaded(Arc<Syntax>),
}

type Key = (TreePath, Role);

pub(super) struct TemplateCache {
    pub(super) tree: Arc<dyn Tree>,
    pub(super) differences: Differences,
    pub(super) options: JinjaOptions,
    compiled: RwLock<HashMap<Key, Compiled>>,
}

impl TemplateCache {
    pub(super) fn new(tree: Arc<dyn Tree>, options: JinjaOptions) -> Self {
        Self { tree, options, differences: Differences::default(), compiled: RwLock::default() }
    }

    pub(super) fn outermost(&self, path: &TreePath, scope: &Scope) -> Result<Compiled> {
        let role = Role::Outermost { is_sls: scope.is_of_sls() };
        self.get(path, role)?.ok_or_else(|| Error::new("there is no such file"))
    }

    pub(super) fn get(&self, path: &TreePath, role: Role) -> Result<Option<Compiled>> {
        let key = (path.clone(), role);
        if let Some(known) = self.compiled.read().unwrap_or_else(PoisonError::into_inner).get(&key)
        {
            return Ok(Some(known.clone()));
        }
        let Some(source) =
            source(&*self.tree, path).map_err(|why| Error::new(format!("{why:#}")))?
        else {
            return Ok(None);
        };
        let compiled = match &key.1 {
            Role::Loaded(syntax) => Compiled::new(path, &source, &source, syntax.clone())?,
            Role::Outermost { is_sls } => {
                Compiled::outermost(path, &source, self.options.get(*is_sls))?
            }
        };
        self.compiled.write().unwrap_or_else(PoisonError::into_inner).insert(key, compiled.clone());
        Ok(Some(compiled))
    }

    /// Reports a byte order mark at the start of a file whose text goes to the output.
    pub(super) fn check_byte_order_mark(&self, path: &TreePath) {
        if self.tree.read(path).is_ok_and(|bytes| bytes.is_some_and(|it| it.starts_with(BOM))) {
            self.differences.add("a byte order mark, which Salt writes out", path.as_str(), 1);
        }
    }

    /// The cached compilation of the file, in any syntax.
    pub(super) fn cached(&self, path: &TreePath) -> Option<Compiled> {
        let compiled = self.compiled.read().unwrap_or_else(PoisonError::into_inner);
        compiled.iter().find(|((known, _), _)| known == path).map(|(_, found)| found.clone())
    }

    pub(super) fn paths(&self) -> Vec<TreePath> {
        self.compiled
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .keys()
            .map(|(path, _)| path.clone())
            .collect()
    }
}

pub(super) fn is_relative(name: &str) -> bool {
    name.starts_with("./") || name.starts_with("../")
}

/// Loads the imports and includes of one render.
pub(super) struct Loader {
    files: Arc<TemplateCache>,
    syntax: Arc<Syntax>,
    /// The variables of a file imported without context. Salt updates `tplfile`, `tpldir` and
    /// `tpldot` here each time it first loads a name.
    globals: RefCell<Variables>,
    extras: Variables,
    scope: WeakScope,
    loaded: RefCell<HashSet<String>>,
}

impl Loader {
    pub(super) fn new(files: Arc<TemplateCache>, outermost: &Compiled, scope: &Scope) -> Self {
        let (syntax, globals) = (outermost.syntax.clone(), scope.variables().into());
        let (extras, scope) = (scope.extras(), scope.downgrade());
        Self { files, syntax, globals, extras, scope, loaded: RefCell::default() }
    }

    /// Finds a template. A relative name is tried beside its importer, and then, as in Salt, in
    /// `tpldir`.
    pub(super) fn find(&self, name: &str, importer: &str) -> Result<Option<Compiled>> {
        let get = |directory: &str| {
            let path = TreePath::new(&format!("{directory}/{name}"));
            let path = path.map_err(|why| Error::new(format!("{why:#}")))?;
            self.files.get(&path, Role::Loaded(self.syntax.clone()))
        };
        let directory_of =
            |file| str::rsplit_once(file, '/').map_or("", |(directory, _)| directory).to_owned();
        let (found, directory) = if is_relative(name) {
            let current = self.globals.borrow().get("tpldir").cloned();
            let is_defined_in_salt = current.is_some();
            let current = current.or_else(|| self.extras.get("tpldir").cloned());
            let current = current.as_ref().and_then(Value::as_str).unwrap_or(".").to_owned();
            let found = match get(&directory_of(importer)) {
                Ok(Some(beside)) => Some(beside),
                other => get(&current).ok().flatten().map_or(other, |found| Ok(Some(found)))?,
            };
            let in_salt =
                TreePath::new(&format!("{current}/{name}")).ok().filter(|_| is_defined_in_salt);
            if let Some(found) = &found
                && in_salt.is_none_or(|path| path.as_str() != &*found.template.name)
            {
                note_difference("a relative path, which Salt does not look for beside this file");
            }
            (found, current)
        } else {
            (get("")?, directory_of(name))
        };
        if found.is_some() && self.loaded.borrow_mut().insert(name.to_owned()) {
            let shown = if directory.is_empty() { "." } else { &directory };
            let place =
                [("tplfile", name), ("tpldir", shown), ("tpldot", &directory.replace('/', "."))];
            self.globals.borrow_mut().extend(place.map(|(name, text)| (name.into(), text.into())));
        }
        Ok(found)
    }
}

impl Host for Loader {
    fn load(&self, name: &str, importer: &str) -> Result<Option<Arc<Template>>> {
        Ok(self.find(name, importer)?.map(|found| found.template))
    }

    fn globals(&self) -> Variables {
        self.globals.borrow().clone()
    }

    fn fallback(&self, name: &str) -> Option<Value> {
        let found = self.extras.get(name)?;
        note_difference("a variable such as `sls` or `tplroot`, which Salt leaves undefined here");
        Some(found.clone())
    }

    fn differs(&self, what: &'static str, file: &str, line: u32) {
        self.files.differences.add(what, file, line);
    }

    fn call(&self, function: &str, arguments: Arguments) -> Result {
        match function {
            RENDERER => {
                renderer::render(&Templates(self.files.clone()), self.scope.inner()?, arguments)
            }
            _ => self.scope.salt()?.call(function, arguments),
        }
    }

    fn newline(&self) -> &str {
        &self.syntax.newline_sequence
    }

    fn included(&self, template: &Template) {
        if let Ok(path) = TreePath::new(&template.name) {
            self.files.check_byte_order_mark(&path);
        }
    }
}
