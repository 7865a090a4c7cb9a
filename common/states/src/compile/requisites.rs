//! Requisites: their kinds, their syntax, and how they resolve to chunks.

use std::collections::{BTreeSet, HashMap};
use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use brine_matchers::Pattern;
use brine_runtime::python;
use brine_wire::value::Value;

use super::Chunk;
use super::sls::only_entry;

/// The variants are in Salt's order, which affects the order of a run.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
pub(crate) enum RequisiteKind {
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
    /// A `listen` that was declared by the other state's `listen_in`.
    ListenIn,
}

pub(super) const LISTEN_IN_KEY: &str = "__told_by__";

pub(super) const KINDS: &[(&str, RequisiteKind)] = &[
    ("require", RequisiteKind::Require),
    ("require_any", RequisiteKind::RequireAny),
    ("watch", RequisiteKind::Watch),
    ("watch_any", RequisiteKind::WatchAny),
    ("prereq", RequisiteKind::Prereq),
    ("onfail", RequisiteKind::Onfail),
    ("onfail_any", RequisiteKind::OnfailAny),
    ("onfail_all", RequisiteKind::OnfailAll),
    ("onchanges", RequisiteKind::Onchanges),
    ("onchanges_any", RequisiteKind::OnchangesAny),
    ("listen", RequisiteKind::Listen),
    (LISTEN_IN_KEY, RequisiteKind::ListenIn),
];

/// Whether an argument is a requisite, which names other states.
pub(crate) fn is_requisite(argument: &str) -> bool {
    match argument.strip_suffix("_in") {
        Some(plain) => !plain.contains('_') && is_requisite(plain),
        None => argument == "use" || KINDS.iter().any(|(name, _)| *name == argument),
    }
}

/// Validates a requisite's value and converts it to a list. Other arguments are returned unchanged.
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
        Reference::parse(line)?;
    }
    Ok(lines.into())
}

/// One item of a requisite. `module` may also be `id`, which matches any module, or `sls`.
pub(super) struct Reference {
    pub(super) module: String,
    pub(super) name: String,
}

/// A state that `listen` or `listen_in` names, and that is not in the run.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct AbsentListen {
    pub(crate) module: String,
    pub(crate) name: String,
    /// True for `listen_in`, where it is the absent state that would react.
    pub(crate) is_listener: bool,
}

impl Reference {
    /// Parses the items of a normalised requisite.
    pub(super) fn all(listed: Option<&Value>) -> Vec<Self> {
        let lines = listed.and_then(Value::as_array).into_iter().flatten();
        lines.flat_map(Self::parse).flatten().collect()
    }

    /// Returns `None` for an item whose name is null.
    fn parse(line: &Value) -> Result<Option<Self>> {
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

/// Maps each module and name to the chunks that they refer to.
pub(super) struct ChunkIndex<'a>(HashMap<(&'a str, &'a str), BTreeSet<usize>>);

impl<'a> ChunkIndex<'a> {
    /// `files` lists every SLS name in the run, including those without states.
    pub(super) fn new(chunks: &'a [Chunk], files: impl Iterator<Item = &'a str>) -> Self {
        let mut all =
            HashMap::<_, BTreeSet<_>>::from_iter(files.map(|sls| (("sls", sls), BTreeSet::new())));
        for (index, Chunk { module, id, name, sls, included_from, .. }) in chunks.iter().enumerate()
        {
            let keys = [(&**module, &**id), (module, name), ("id", id), ("id", name), ("sls", sls)];
            for key in keys.into_iter().chain(included_from.iter().map(|sls| ("sls", &**sls))) {
                all.entry(key).or_default().insert(index);
            }
        }
        Self(all)
    }

    /// Returns `None` if the reference matches nothing in the run.
    pub(super) fn find(&self, Reference { module, name }: &Reference) -> Option<BTreeSet<usize>> {
        let glob = name.contains(['*', '?', '[']).then(|| Pattern::glob(name));
        let Some(glob) = glob else { return self.0.get(&(&**module, &**name)).cloned() };
        let is_match =
            |candidate: &str| candidate == name || matches!(glob.matches(candidate), Ok(true));
        let found = self.0.iter().filter(|((candidate_module, candidate), _)| {
            candidate_module == module && is_match(candidate)
        });
        found.map(|(_, chunks)| chunks.clone()).reduce(|all, more| &all | &more)
    }
}
