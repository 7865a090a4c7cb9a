//! Checks the names in the schedule, the beacons and the mine, without running Python.

use anyhow::Result;
use brine_python::Kind;
use brine_runtime::spelling;

use super::{Extensions, Python};
use crate::exec::{CallContext, HostRegistry};

pub(crate) struct Catalog<'a> {
    functions: &'a HostRegistry,
    /// `None` if only built-in names are known.
    extensions: Option<&'a Extensions>,
    python: Option<&'a Python>,
    /// Whether to accept a name that a later sync may provide, unless it looks like a typo.
    awaits_sync: bool,
}

impl CallContext {
    pub(crate) fn catalog(&self) -> Catalog<'_> {
        Catalog {
            functions: &self.functions,
            extensions: Some(&self.settings.extensions),
            python: self.python.as_ref(),
            awaits_sync: false,
        }
    }
}

impl<'a> Catalog<'a> {
    /// For the settings, with which a new minion must start before its first sync.
    pub(crate) fn at_startup(
        functions: &'a HostRegistry,
        extensions: Option<&'a Extensions>,
    ) -> Self {
        Self { functions, extensions, python: None, awaits_sync: true }
    }

    /// Fails if no function can have this name. The error suggests a similar one.
    pub(crate) fn ensure_contains(&self, name: &str) -> Result<()> {
        let Err(error) = self.functions.ensure_contains(name) else { return Ok(()) };
        let builtin = self.functions.names();
        let module = name.split('.').next();
        let siblings =
            builtin.iter().map(String::as_str).filter(|it| it.split('.').next() == module);
        let is_typo = spelling::nearest(name, siblings).is_some();
        let is_possible = name.contains('.')
            && (self.awaits_sync && !is_typo || self.may_provide(Kind::Modules, name, false));
        if is_possible { Ok(()) } else { Err(error) }
    }

    /// Whether a beacon is Python's, given the names of the built-in ones.
    pub(crate) fn is_python_beacon(&self, module: &str, builtin: &[&str]) -> bool {
        let is_typo = spelling::nearest(module, builtin.iter().copied()).is_some();
        let name = format!("{module}.beacon");
        self.awaits_sync && !is_typo
            || self.may_provide(Kind::Beacons, &name, builtin.contains(&module))
    }

    fn may_provide(&self, kind: Kind, name: &str, is_builtin: bool) -> bool {
        let session = self.python.map(|python| python.session.clone());
        let session = session.or_else(|| self.extensions.map(|it| it.pool.session(it.current())));
        session.is_some_and(|session| session.may_provide(kind, name, is_builtin))
    }
}
