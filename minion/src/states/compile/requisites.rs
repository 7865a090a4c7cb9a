//! Requisites: their kinds, how they are written, and which chunks they name.

use std::collections::{BTreeSet, HashMap};
use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use brine_common::python;
use brine_common::target::Pattern;
use brine_wire::value::Value;

use super::Chunk;
use super::sls::only_entry;

/// Their order is Salt's, and has a part in the order of a run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(in crate::states) enum Kind {
    Onfail,
    OnfailAny,
    OnfailAll,
    Require,
    RequireAny,
    Onchanges,
    OnchangesAny,
    Watch,
    WatchAny,
    Prereq,
    Listen,
    /// `listen`, where the other state has written `listen_in`.
    ToldBy,
}

pub(super) const TOLD_BY: &str = "__told_by__";

pub(super) const KINDS: &[(&str, Kind)] = &[
    ("require", Kind::Require),
    ("require_any", Kind::RequireAny),
    ("watch", Kind::Watch),
    ("watch_any", Kind::WatchAny),
    ("prereq", Kind::Prereq),
    ("onfail", Kind::Onfail),
    ("onfail_any", Kind::OnfailAny),
    ("onfail_all", Kind::OnfailAll),
    ("onchanges", Kind::Onchanges),
    ("onchanges_any", Kind::OnchangesAny),
    ("listen", Kind::Listen),
    (TOLD_BY, Kind::ToldBy),
];

/// Whether an argument names other states.
pub(in crate::states) fn is_requisite(argument: &str) -> bool {
    match argument.strip_suffix("_in") {
        Some(plain) => !plain.contains('_') && is_requisite(plain),
        None => argument == "use" || KINDS.iter().any(|(name, _)| *name == argument),
    }
}

/// Checks the value of a requisite, and makes it a list. Any other argument passes unchanged.
pub(super) fn normalise(argument: &str, value: &Value) -> Result<Value> {
    if !is_requisite(argument) {
        return Ok(value.clone());
    }
    let lines = match value {
        Value::Array(lines) => lines.clone(),
        Value::Null if argument.ends_with("_in") => Vec::new(),
        Value::Object(all) if argument.ends_with("_in") => {
            all.iter().map(|(module, name)| Value::from_iter([(module, name.clone())])).collect()
        }
        _ => bail!("a requisite takes a list, of lines such as `- pkg: nginx`"),
    };
    for line in &lines {
        Reference::read(line)?;
    }
    Ok(lines.into())
}

/// A line of a requisite. The module may also be `id`, which is any, or `sls`.
pub(super) struct Reference {
    pub(super) module: String,
    pub(super) name: String,
}

impl Reference {
    /// The lines of a requisite that has been normalised.
    pub(super) fn all(listed: Option<&Value>) -> Vec<Self> {
        let lines = listed.and_then(Value::as_array).into_iter().flatten();
        lines.flat_map(Self::read).flatten().collect()
    }

    /// `None` for a line that names nothing.
    fn read(line: &Value) -> Result<Option<Self>> {
        let (module, name) = match line {
            Value::String(_) | Value::Number(_) => ("id", line),
            _ => only_entry(line).context("a requisite's line is `MODULE: NAME`, or an id")?,
        };
        if let Some((plain, _)) = module.split_once('.') {
            bail!("a requisite names a module and no function: write `{plain}` for `{module}`");
        }
        ensure!(!name.is_array() && !name.is_object(), "`{module}` takes one id or name");
        Ok((!name.is_null()).then(|| Self { module: module.into(), name: python::text(name) }))
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}: {}`", self.module, self.name)
    }
}

/// The chunks that each module and name stands for.
pub(super) struct Directory<'a>(HashMap<(&'a str, &'a str), BTreeSet<usize>>);

impl<'a> Directory<'a> {
    /// `files` are all the SLS names of the run, with those that have no state.
    pub(super) fn new(chunks: &'a [Chunk], files: impl Iterator<Item = &'a str>) -> Self {
        let mut all =
            HashMap::<_, BTreeSet<_>>::from_iter(files.map(|sls| (("sls", sls), BTreeSet::new())));
        for (index, Chunk { module, id, name, sls, included_from, .. }) in chunks.iter().enumerate()
        {
            let own = [(&**module, &**id), (module, name), ("id", id), ("id", name), ("sls", sls)];
            for key in own.into_iter().chain(included_from.iter().map(|sls| ("sls", &**sls))) {
                all.entry(key).or_default().insert(index);
            }
        }
        Self(all)
    }

    /// `None` if it names nothing that is in the run.
    pub(super) fn find(&self, Reference { module, name }: &Reference) -> Option<BTreeSet<usize>> {
        let glob = name.contains(['*', '?', '[']).then(|| Pattern::glob(name));
        let Some(glob) = glob else { return self.0.get(&(&**module, &**name)).cloned() };
        let fits = |its: &str| its == name || matches!(glob.matches(its), Ok(true));
        let found =
            self.0.iter().filter(|((its_module, its), _)| its_module == module && fits(its));
        found.map(|(_, chunks)| chunks.clone()).reduce(|all, more| &all | &more)
    }
}
