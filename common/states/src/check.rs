//! `state.check`: reports what a state tree uses that Brine does not support.

mod python;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use brine_runtime::function::Return;
use brine_runtime::locked::Locked;
use brine_sls::render::{Outline, Renderer};
use brine_sls::template::{self, Difference, TemplateLint};
use brine_sls::tree::TreePath;
use brine_wire::value::{Value, json};

use crate::compile::{AbsentListen, Chunk, HighState, Sls};
use crate::context::{RunInputs, template_context};
use crate::error::{CompileErrors, StateError};
use crate::loader::{AllFunctions, SlsLoader};
use crate::options::Options;
use crate::read_only::ReadOnlyFunctions;
use crate::run::{self, BoundChunk};
use crate::top;
use crate::url::Url;
use crate::verdict::conclude_check;

const NOTE: &str = "States and arguments are seen only in the branches that this host's grains and \
    pillar take. Functions that might change the host were not run, and gave empty text. Nor \
    may the tree's Python write files, start programs or connect, except with trust_python=True.";

/// Each finding, with the files and lines that it is in.
type Locations = BTreeMap<String, BTreeSet<(String, usize)>>;

#[derive(Default)]
struct Findings {
    unsupported: Locations,
    /// Findings that do not keep the tree from running.
    warnings: Locations,
    /// Errors that kept a file from being fully checked.
    unchecked: BTreeSet<String>,
    /// The states and functions that run through Salt's loader.
    salt_loader: Locations,
    files: usize,
}

/// Checks one environment.
struct Checker<'a> {
    loader: &'a SlsLoader,
    environment: &'a str,
    renderer: &'a Renderer,
    findings: &'a mut Findings,
    functions: &'a ReadOnlyFunctions,
    /// The SLS files that were rendered while something was withheld from Python.
    incomplete: BTreeSet<String>,
    /// The files that have been checked so far.
    checked: BTreeSet<TreePath>,
    /// The templates that have not been scanned yet.
    templates: Vec<TreePath>,
    /// The templates to render, each with its state. They wait until `accumulators` is complete.
    to_render: Vec<(Chunk, TreePath)>,
    /// What `file.accumulated` states collect, by file and then by name.
    accumulators: BTreeMap<PathBuf, BTreeMap<String, Vec<Value>>>,
}

pub(crate) fn scan(loader: &mut SlsLoader, options: &Options) -> Result<Return> {
    let read_only = Arc::new(ReadOnlyFunctions::new(loader.runtime.clone(), options.trust_python));
    loader.set_functions(read_only.clone());
    let (environment, mut findings) = (loader.environment(), Findings::default());
    let renderer = loader.renderer(&environment)?;
    let names = renderer.names()?;
    ensure!(
        !names.is_empty(),
        "the environment {environment} has no SLS file, so nothing was checked; see `file_roots`, \
         which with --local are this host's own"
    );
    crate::compile::SlsSource::prefetch_sls(loader, &environment, &names);

    let mut checker = Checker {
        loader,
        environment: &environment,
        renderer: &renderer,
        findings: &mut findings,
        functions: &read_only,
        incomplete: BTreeSet::new(),
        checked: BTreeSet::new(),
        templates: Vec::new(),
        to_render: Vec::new(),
        accumulators: BTreeMap::new(),
    };
    for sls in names {
        loader.runtime.check_cancelled()?;
        checker.run_check(&sls, &|checker| checker.check_sls(&sls));
    }
    for (chunk, path) in std::mem::take(&mut checker.to_render) {
        loader.runtime.check_cancelled()?;
        checker.run_check(&chunk.sls, &|checker| checker.render(&chunk, &path));
    }
    checker.scan_templates();
    checker.check_python_files()?;
    if checker.findings.unsupported.is_empty() && checker.findings.unchecked.is_empty() {
        checker.run_check("", &|checker| {
            checker.check_highstate();
            Ok(())
        });
    }

    let Findings { unsupported, warnings, unchecked, salt_loader, files } = findings;
    let mut differences = Locations::new();
    for Difference { file, line, what } in renderer.templates().differences().all() {
        differences.entry(what.into()).or_default().insert((file, line));
    }
    let not_run = read_only.withheld.names.locked().clone();
    let value = json!({
        "environment": environment, "files": files, "lacking": to_value(unsupported),
        "differences": to_value(differences), "unchecked": unchecked, "not_run": not_run, "note": NOTE,
        "warnings": to_value(warnings),
    });
    let mut report = Return::ok(value);
    if !salt_loader.is_empty() {
        report.value["salt_loader"] = to_value(salt_loader);
    }
    conclude_check(&mut report);
    Ok(report)
}

fn to_value(locations: Locations) -> Value {
    Value::from_iter(locations.into_iter().map(|(what, places)| {
        (what, Value::from_iter(places.into_iter().map(|(file, line)| format!("{file}:{line}"))))
    }))
}

impl Checker<'_> {
    fn check_sls(&mut self, sls: &str) -> Result<()> {
        let Some(path) = self.renderer.locate(sls)? else { return Ok(()) };
        if let Some(name) = self.renderer.unsupported_renderer(&path) {
            self.findings.files += 1;
            self.add_unsupported(format!("renderer {name}"), (path.as_str(), 1));
            return Ok(());
        }
        self.checked.insert(path.clone());
        if path == self.loader.tree.top_path()? {
            return self.check_top(&path);
        }
        let scope = self.loader.scope(self.environment, sls, &path)?;
        let Some(outline) = self.renderer.outline(&path, &scope)? else { return Ok(()) };
        brine_runtime::secrets::register(outline.secrets.iter().cloned());
        let mut errors = CompileErrors::default();
        let Sls { entries, extends, .. } =
            Sls::parse(&outline.data, (self.environment, sls, path), &mut errors);
        self.findings.unchecked.extend(errors.0);
        let declared = entries.iter().map(|(id, entry)| (vec![id.as_str()], entry));
        for (keys, entry) in
            declared.chain(extends.iter().map(|(id, entry)| (vec!["extend", id], entry)))
        {
            for declaration in entry.declarations.iter().filter(|it| it.function.is_some()) {
                let (id, is_complete) = (keys[keys.len() - 1], keys.len() == 1);
                let keys = [&keys[..], &[declaration.key.as_str()]].concat();
                for chunk in Chunk::expand(id, entry, declaration)? {
                    self.check_chunk(chunk, is_complete, &keys, &outline);
                }
            }
        }
        Ok(())
    }

    fn check_top(&mut self, path: &TreePath) -> Result<()> {
        let malformed = top::evaluate(self.loader)?.malformed;
        if malformed.is_empty() {
            return Ok(());
        }
        let scope = self.loader.scope(self.environment, "", path)?;
        let Some(outline) = self.renderer.outline(path, &scope)? else { return Ok(()) };
        for (environment, target) in malformed {
            let what =
                format!("target `{target}` is malformed, and fails the hosts it could select");
            self.add_warning(what, outline.location(&[&environment, &target]));
        }
        Ok(())
    }

    /// `is_complete` is false for a chunk that comes from an `extend`.
    fn check_chunk(
        &mut self,
        mut chunk: Chunk,
        is_complete: bool,
        keys: &[&str],
        outline: &Outline,
    ) {
        let name = chunk.full_function();
        let Ok(function) = self.loader.runtime.find_state(&name) else {
            return self.add_unsupported(format!("state {name}"), outline.location(keys));
        };
        if function.is_salts() {
            self.add_salts(format!("state {name}"), outline.location(keys));
        }
        if let Some(why) = function.why_unavailable() {
            let what = format!("state {name} does not load on this host yet: {why}");
            self.add_warning(what, outline.location(keys));
        }
        if let Some(warning) = self.loader.runtime.bypass_warning(&chunk) {
            self.add_warning(warning, outline.location(keys));
        }
        chunk.arguments.retain(|argument, _| {
            !(argument.ends_with("_in") || argument == "use")
                || !crate::compile::is_requisite(argument)
        });
        for argument in
            Vec::from_iter(run::unsupported(&chunk, &*function).into_iter().map(str::to_owned))
        {
            self.add_unsupported(
                format!("argument {argument} of {name}"),
                outline.location(&[keys, &[&argument]].concat()),
            );
            chunk.arguments.remove(&argument);
        }
        for (argument, why) in run::ignored(&chunk, &*function) {
            let location = outline.location(&[keys, &[argument]].concat());
            self.add_warning(format!("argument {argument} of {name} {why}"), location);
        }
        let mut called = self.loader.runtime.functions_called_by(&chunk);
        match self.bind(&chunk) {
            Ok(bound) => called.extend([bound.guards.functions, bound.slot_functions].concat()),
            Err(error) if is_complete => self.add_unsupported(
                format!("use of {name}: {error:#}").replacen(&format!(": {name}:"), ":", 1),
                outline.location(keys),
            ),
            Err(_) => {}
        }
        for function in called {
            if !self.loader.runtime.has_function(&function) {
                self.add_unsupported(format!("function {function}"), outline.location(keys));
            }
            self.note_function(&function, outline.location(keys));
        }
        if name == "file.accumulated" {
            self.accumulate(&chunk);
        }
        let by_default = ["file.append", "file.prepend", "file.blockreplace"].contains(&&*name);
        let engine = chunk.arguments.get("template").filter(|engine| !engine.is_null());
        if engine.map_or(by_default, |engine| engine == "jinja") {
            self.check_inline_template(&chunk, outline.location(keys));
            self.check_served_templates(&chunk, is_complete);
        } else if engine.is_some_and(|engine| engine == "py") {
            let scanned = self.templates.len();
            self.check_served_templates(&chunk, is_complete);
            self.templates.truncate(scanned);
        }
    }

    fn accumulate(&mut self, chunk: &Chunk) {
        let Some(file) = chunk.arguments["filename"].as_str() else { return };
        let of_file = self.accumulators.entry(file.into()).or_default();
        let (list, text) =
            (of_file.entry(chunk.name.clone()).or_default(), &chunk.arguments["text"]);
        for item in text.as_array().map_or(std::slice::from_ref(text), |items| &items[..]) {
            if !list.contains(item) {
                list.push(item.clone());
            }
        }
    }

    /// Queues a state's `salt://` templates for scanning. Those of the first existing source are
    /// also rendered, as in a real run.
    fn check_served_templates(&mut self, chunk: &Chunk, mut is_used: bool) {
        let (environment, files) =
            (self.environment, self.renderer.tree().list().unwrap_or_default());
        for url in run::sources(chunk).iter().filter(|url| url.environment == environment) {
            let is_within =
                |file: &&TreePath| Path::new(file.as_str()).starts_with(url.path.as_str());
            let within = Vec::from_iter(files.iter().filter(is_within).cloned());
            for path in within.iter().filter(|_| is_used) {
                self.to_render.push((chunk.clone(), path.clone()));
            }
            is_used &= within.is_empty();
            self.templates.extend(within);
        }
    }

    fn render(&self, chunk: &Chunk, path: &TreePath) -> Result<()> {
        let mut scope = self.loader.file_scope(self.environment, &chunk.sls, path)?;
        for name in ["name", "source", "user", "group", "mode", "attrs"] {
            scope.set(name, &chunk.arguments[name]);
        }
        if let Some(all) = self.accumulators.get(Path::new(&chunk.name)) {
            let lists = all
                .iter()
                .map(|(name, list)| (name.clone(), Value::from_iter(list.iter().cloned())));
            scope.set("accumulator", &Value::from_iter(lists));
        }
        if let Ok(bound) = BoundChunk::new(chunk, &*self.loader.runtime) {
            bound.extra.iter().for_each(|(name, value)| scope.set(name, value));
        }
        let given =
            ["defaults", "context"].into_iter().filter_map(|it| chunk.arguments[it].as_object());
        given.flatten().for_each(|(name, value)| scope.set(name, value));
        if chunk.arguments["template"] == "py" {
            let source = template::source(self.renderer.tree(), path)?.unwrap_or_default();
            scope.set("context", &template_context(chunk));
            return scope.run_python_to_text(path.as_str(), &source).map(drop);
        }
        Ok(self.renderer.templates().render(path, &scope).map(drop)?)
    }

    fn check_inline_template(&mut self, chunk: &Chunk, location: (&str, usize)) {
        let Some(text) = chunk.arguments["contents"].as_str() else { return };
        let scan = self.renderer.templates().lint_text(
            text,
            &chunk.file,
            &AllFunctions(self.loader.runtime.clone()),
        );
        let scan =
            scan.with_context(|| format!("{}, line {}: in `contents`", location.0, location.1));
        let TemplateLint { unsupported, imports, functions } =
            self.record_error(scan).unwrap_or_default();
        functions.iter().for_each(|(name, _)| self.note_function(name, location));
        unsupported.into_iter().for_each(|missing| {
            self.add_unsupported(format!("{} {}", missing.kind, missing.name), location)
        });
        self.templates.extend(imports);
    }

    /// Binds a chunk's arguments. Fails with the error that a real run would give for the state.
    fn bind(&self, chunk: &Chunk) -> Result<BoundChunk> {
        let bound = BoundChunk::new(chunk, &*self.loader.runtime)?;
        let served = |url: &str| {
            let url = Url::parse(url, Some(chunk.environment.clone())).ok()?;
            self.loader.renderer(&url.environment).ok()?.tree().content(&url.path).ok()?
        };
        self.loader.runtime.check_sources(chunk, &served).map(|()| bound)
    }

    /// Scans every template seen so far, and the templates that they import.
    fn scan_templates(&mut self) {
        let mut seen = BTreeSet::new();
        self.templates.extend(self.renderer.templates().loaded());
        while let Some(path) = self.templates.pop() {
            if !seen.insert(path.clone()) {
                continue;
            }
            let scan =
                self.renderer.templates().lint(&path, &AllFunctions(self.loader.runtime.clone()));
            let scan = self.record_error(scan).unwrap_or_default();
            for (name, line) in &scan.functions {
                self.note_function(name, (path.as_str(), *line));
            }
            for missing in scan.unsupported {
                self.add_unsupported(
                    format!("{} {}", missing.kind, missing.name),
                    (path.as_str(), missing.line),
                );
            }
            self.templates.extend(scan.imports);
        }
        self.findings.files += seen.union(&self.checked).count();
    }

    /// Compiles the highstate to find errors that span files. It would repeat the findings of
    /// single files.
    fn check_highstate(&mut self) {
        let Ok(selected) = top::select(self.loader) else { return };
        match HighState::collect(self.loader, &selected).and_then(|high| self.loader.compile(high))
        {
            Ok(plan) => {
                for chunk in &plan.chunks {
                    self.record_error(self.bind(chunk).with_context(|| chunk.location()));
                    for AbsentListen { module, name, is_listener } in &chunk.absent_listens {
                        let requisite = if *is_listener { "listen_in" } else { "listen" };
                        self.findings.unchecked.insert(format!(
                            "{}: `{requisite}` names `{module}: {name}`, which is not in this run",
                            chunk.location()
                        ));
                    }
                }
            }
            Err(StateError::Compile(errors)) => self.findings.unchecked.extend(errors),
            Err(error) => drop(self.record_error::<()>(Err(error.into()))),
        }
    }

    fn add_unsupported(&mut self, what: String, (file, line): (&str, usize)) {
        self.findings.unsupported.entry(what).or_default().insert((file.into(), line));
    }

    fn add_warning(&mut self, what: String, (file, line): (&str, usize)) {
        self.findings.warnings.entry(what).or_default().insert((file.into(), line));
    }

    /// Records an error's first line, without the source excerpt that may follow.
    fn record_error<T>(&mut self, outcome: Result<T>) -> Option<T> {
        let first_line =
            |error: anyhow::Error| format!("{error:#}").lines().next().map(str::to_owned);
        outcome.map_err(|error| self.findings.unchecked.extend(first_line(error))).ok()
    }
}
