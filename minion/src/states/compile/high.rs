//! The declarations of some SLS files and of all that they include, by id.

use std::collections::HashSet;

use anyhow::{Context, Result, anyhow, ensure};
use brine_common::target::Pattern;
use brine_common::tree::TreePath;
use brine_wire::limits::DEPTH;
use brine_wire::value::{Key, Map, Value};
use indexmap::IndexMap;

use super::declaration::Entry;
use super::sls::{Exclusion, Sls};
use super::{Faults, Sources};

/// A state without an `order` gets one from here upwards.
const FIRST_ORDER: u64 = 10_000;

#[derive(Default)]
pub(in crate::states) struct High {
    /// A file's own come before those that it includes.
    pub(super) entries: IndexMap<String, Entry>,
    pub(super) extends: Vec<(String, Entry)>,
    pub(super) excludes: Vec<Exclusion>,
    /// The environment and name of each SLS that was read.
    pub(super) files: HashSet<(String, String)>,
    ordered: u64,
}

struct Gatherer<'a, S> {
    sources: &'a S,
    high: High,
    faults: Faults,
    /// The chain of includes that is being followed.
    open: Vec<String>,
}

impl High {
    /// `wanted` has SLS names, or globs of them, for each environment.
    pub(in crate::states) fn gather(
        sources: &impl Sources,
        wanted: &[(String, Vec<String>)],
    ) -> Result<Self> {
        let mut gatherer = Gatherer {
            sources,
            high: Self::default(),
            faults: Faults::default(),
            open: Vec::new(),
        };
        for (environment, names) in wanted {
            sources.expect(environment, names);
            for name in names {
                let outcome = gatherer.take(environment, name);
                gatherer.faults.note(outcome);
            }
        }
        gatherer.faults.or(gatherer.high)
    }

    /// Of data that is in no file.
    pub(in crate::states) fn of(data: &Value, environment: &str) -> Result<Self> {
        let mut faults = Faults::default();
        let Sls { entries, .. } =
            Sls::read(data, (environment, "", TreePath::new("the call")?), &mut faults);
        faults.or(Self { entries, ..Self::default() })
    }

    /// Leaves out what a call names, as SLS names with commas or as an SLS's `exclude` would.
    pub(in crate::states) fn exclude(&mut self, lines: &[Value]) -> Result<()> {
        for line in lines {
            match line.as_str() {
                Some(names) => self
                    .excludes
                    .extend(names.split(',').map(|it| Exclusion::Sls(it.trim().into()))),
                None => self.excludes.push(Exclusion::read(line)?),
            }
        }
        Ok(())
    }

    pub(in crate::states) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// In Salt's form, and as there before any `extend` or `exclude` has been carried out.
    pub(in crate::states) fn show(&self) -> Value {
        let mut shown =
            Map::from_iter(self.entries.iter().map(|(id, entry)| (id.clone(), show(entry))));
        let extends = self.extends.iter().map(|(id, entry)| Value::from_iter([(id, show(entry))]));
        let excludes = self.excludes.iter().map(|exclusion| match exclusion {
            Exclusion::Id(id) => Value::from_iter([("id", id.as_str())]),
            Exclusion::Sls(sls) => Value::from_iter([("sls", sls.as_str())]),
        });
        for (key, list) in
            [("__extend__", Vec::from_iter(extends)), ("__exclude__", excludes.collect())]
        {
            if !list.is_empty() {
                shown.insert(key, list.into());
            }
        }
        shown.into()
    }
}

impl<S: Sources> Gatherer<'_, S> {
    fn take(&mut self, environment: &str, name: &str) -> Result<()> {
        let mut names = vec![name.to_owned()];
        if name.contains(['*', '?', '[']) {
            let glob = Pattern::glob(name);
            names = self.sources.names(environment)?;
            names.retain(|name| matches!(glob.matches(name), Ok(true)));
            ensure!(!names.is_empty(), "no SLS matches `{name}` in the environment {environment}");
            self.sources.expect(environment, &names);
        }
        names.iter().try_for_each(|sls| self.load(environment, sls))
    }

    fn load(&mut self, environment: &str, sls: &str) -> Result<()> {
        if !self.high.files.insert((environment.into(), sls.into())) {
            return Ok(());
        }
        ensure!(self.open.len() < DEPTH, "includes go deeper than the limit of {DEPTH}");
        let rendered = self.sources.render(environment, sls)?;
        let (file, data) = rendered
            .with_context(|| format!("there is no SLS `{sls}` in the environment {environment}"))?;
        let Sls { entries, extends, includes, excludes } =
            Sls::read(&data, (environment, sls, file.clone()), &mut self.faults);
        self.high.extends.extend(extends);
        self.high.excludes.extend(excludes);

        let first = self.high.entries.len();
        entries.into_iter().for_each(|(id, entry)| self.admit(id, entry));
        let own = first..self.high.entries.len();

        let near = includes.iter().filter(|(its, _)| its == environment);
        self.sources.expect(environment, &Vec::from_iter(near.map(|(_, name)| name.clone())));
        self.open.push(sls.into());
        for (its_environment, name) in &includes {
            let outcome = self.take(its_environment, name);
            self.faults.note(outcome.with_context(|| format!("{environment}: {file}: `include`")));
        }
        self.open.pop();

        // What a file includes runs before its own states.
        for declaration in
            self.high.entries[own].values_mut().flat_map(|entry| &mut entry.declarations)
        {
            if !declaration.arguments.contains_key("order") {
                declaration.arguments.insert("order", (FIRST_ORDER + self.high.ordered).into());
                self.high.ordered += 1;
            }
        }
        Ok(())
    }

    fn admit(&mut self, id: String, mut entry: Entry) {
        entry.included_from = self.open.iter().rev().cloned().collect();
        match self.high.entries.get(&id) {
            None => drop(self.high.entries.insert(id, entry)),
            Some(first) => {
                let clash =
                    anyhow!("the id `{id}` is both in {} and in {}", first.origin, entry.origin);
                self.faults.note::<()>(Err(clash));
            }
        }
    }
}

fn show(entry: &Entry) -> Value {
    let mut shown = Map::new();
    for declaration in &entry.declarations {
        let line = |(name, value): (&Key, &Value)| Value::from_iter([(name, value.clone())]);
        let (order, rest): (Vec<_>, Vec<_>) =
            declaration.arguments.iter().partition(|it| it.0 == "order");
        let function = declaration.function.clone().map(Value::from);
        let lines = rest.into_iter().map(line).chain(function).chain(order.into_iter().map(line));
        shown.insert(declaration.module.clone(), lines.collect());
    }
    shown.insert("__sls__", entry.origin.sls.as_str().into());
    shown.insert("__env__", entry.origin.environment.as_str().into());
    if !entry.included_from.is_empty() {
        shown.insert("__sls_included_from__", entry.included_from.clone().into());
    }
    shown.into()
}
