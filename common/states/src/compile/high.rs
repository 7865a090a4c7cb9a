//! The high data: the declarations of a set of SLS files and their includes, by id.

use std::collections::HashSet;

use anyhow::{Context, Result, anyhow, ensure};
use brine_matchers::Pattern;
use brine_sls::tree::TreePath;
use brine_wire::limits::DEPTH;
use brine_wire::value::{Key, Map, Value, json};
use indexmap::IndexMap;

use super::SlsSource;
use super::declaration::IdDeclaration;
use super::sls::{Exclusion, Sls};
use crate::error::{CompileErrors, StateError};

/// States without an `order` are numbered from this value up.
const FIRST_ORDER: u64 = 10_000;

#[derive(Default)]
pub(crate) struct HighState {
    /// A file's own declarations come before those of its includes.
    pub(super) entries: IndexMap<String, IdDeclaration>,
    pub(super) extends: Vec<(String, IdDeclaration)>,
    pub(super) excludes: Vec<Exclusion>,
    /// The environment and name of each SLS that was read.
    pub(crate) files: HashSet<(String, String)>,
    auto_ordered: u64,
}

struct Collector<'a, S> {
    sources: &'a S,
    high: HighState,
    errors: CompileErrors,
    /// The chain of includes that is being followed.
    include_stack: Vec<String>,
}

impl HighState {
    /// Loads SLS files and their includes. `wanted` lists SLS names or globs for each environment.
    pub(crate) fn collect(
        sources: &impl SlsSource,
        wanted: &[(String, Vec<String>)],
    ) -> Result<Self, StateError> {
        let mut collector = Collector::new(sources);
        for (environment, names) in wanted {
            sources.prefetch_sls(environment, names);
            for name in names {
                let outcome = collector.load_matching(environment, name);
                collector.errors.record(outcome);
            }
        }
        collector.errors.into_result(collector.high)
    }

    /// Builds the high data of one rendered file and its includes.
    pub(crate) fn from_document(
        sources: &impl SlsSource,
        environment: &str,
        file: TreePath,
        data: &Value,
    ) -> Result<Self, StateError> {
        let mut collector = Collector::new(sources);
        collector.add((environment, "", file), data);
        collector.errors.into_result(collector.high)
    }

    /// Builds the high data from data that was passed in a call, which may be what
    /// [`show`](Self::show) returns.
    pub(crate) fn from_data(data: &Value, environment: &str) -> Result<Self, StateError> {
        let (mut high, mut errors) = (Self::default(), CompileErrors::default());
        let (file, mut parts) = (TreePath::new("the call")?, Vec::new());
        for (key, value) in data.as_object().context("the high data must be a map of ids")? {
            match key.as_str() {
                "__exclude__" => parts.push((json!({"exclude": value}), value)),
                "__extend__" => {
                    let extends = value.as_array().context("`__extend__` takes a list")?;
                    parts.extend(extends.iter().map(|ids| (json!({"extend": ids}), ids)));
                }
                _ => parts.push((Value::from_iter([(key, value.clone())]), value)),
            }
        }
        for (part, body) in parts {
            let environment = body["__env__"].as_str().unwrap_or(environment);
            let sls = body["__sls__"].as_str().unwrap_or_default();
            let Sls { entries, extends, includes, excludes } =
                Sls::parse(&part, (environment, sls, file.clone()), &mut errors);
            if !includes.is_empty() {
                errors.0.push("high data cannot have `include`; use state.template_str".into());
            }
            high.entries.extend(entries);
            high.extends.extend(extends);
            high.excludes.extend(excludes);
        }
        errors.into_result(high)
    }

    /// Adds a call's `exclude` argument: comma-separated SLS names, or items as in an SLS's
    /// `exclude`.
    pub(crate) fn exclude(&mut self, lines: &[Value]) -> Result<()> {
        for line in lines {
            match line.as_str() {
                Some(names) => self
                    .excludes
                    .extend(names.split(',').map(|it| Exclusion::Sls(it.trim().into()))),
                None => self.excludes.push(Exclusion::parse(line)?),
            }
        }
        Ok(())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Returns the high data in Salt's format. As in Salt, `extend` and `exclude` are not yet
    /// applied.
    pub(crate) fn show(&self) -> Value {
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

impl<'a, S: SlsSource> Collector<'a, S> {
    fn new(sources: &'a S) -> Self {
        let (high, errors, include_stack) = Default::default();
        Self { sources, high, errors, include_stack }
    }

    fn load_matching(&mut self, environment: &str, name: &str) -> Result<()> {
        let mut names = vec![name.to_owned()];
        if name.contains(['*', '?', '[']) {
            let glob = Pattern::glob(name);
            names = self.sources.names(environment)?;
            names.retain(|name| matches!(glob.matches(name), Ok(true)));
            ensure!(!names.is_empty(), "no SLS matches `{name}` in the environment {environment}");
            self.sources.prefetch_sls(environment, &names);
        }
        names.iter().try_for_each(|sls| self.load(environment, sls))
    }

    fn load(&mut self, environment: &str, sls: &str) -> Result<()> {
        if !self.high.files.insert((environment.into(), sls.into())) {
            return Ok(());
        }
        ensure!(self.include_stack.len() < DEPTH, "includes go deeper than the limit of {DEPTH}");
        let rendered = self.sources.render(environment, sls)?;
        let (file, data) = rendered
            .with_context(|| format!("there is no SLS `{sls}` in the environment {environment}"))?;
        self.add((environment, sls, file), &data);
        Ok(())
    }

    /// Adds a rendered file, and loads its includes.
    fn add(&mut self, (environment, sls, file): (&str, &str, TreePath), data: &Value) {
        let Sls { entries, extends, includes, excludes } =
            Sls::parse(data, (environment, sls, file.clone()), &mut self.errors);
        self.high.extends.extend(extends);
        self.high.excludes.extend(excludes);

        let first = self.high.entries.len();
        entries.into_iter().for_each(|(id, entry)| self.insert(id, entry));
        let declared_here = first..self.high.entries.len();

        let same_environment = includes.iter().filter(|(other, _)| other == environment);
        self.sources.prefetch_sls(
            environment,
            &Vec::from_iter(same_environment.map(|(_, name)| name.clone())),
        );
        self.include_stack.push(sls.into());
        for (include_environment, name) in &includes {
            let outcome = self.load_matching(include_environment, name);
            self.errors
                .record(outcome.with_context(|| format!("{environment}: {file}: `include`")));
        }
        self.include_stack.pop();

        // A file's includes run before its own states.
        for declaration in
            self.high.entries[declared_here].values_mut().flat_map(|entry| &mut entry.declarations)
        {
            if !declaration.arguments.contains_key("order") {
                declaration
                    .arguments
                    .insert("order", (FIRST_ORDER + self.high.auto_ordered).into());
                self.high.auto_ordered += 1;
            }
        }
    }

    fn insert(&mut self, id: String, mut entry: IdDeclaration) {
        entry.included_from = self.include_stack.iter().rev().cloned().collect();
        match self.high.entries.get(&id) {
            None => drop(self.high.entries.insert(id, entry)),
            Some(first) => {
                let clash =
                    anyhow!("the id `{id}` is both in {} and in {}", first.origin, entry.origin);
                self.errors.record::<()>(Err(clash));
            }
        }
    }
}

fn show(entry: &IdDeclaration) -> Value {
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
