//! `state.check`: what a tree uses that Brine lacks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use brine_common::locked::Locked;
use brine_common::render::{Outline, Renderer};
use brine_common::target::Pattern;
use brine_common::template::{Functions, Survey};
use brine_common::tree::TreePath;
use brine_wire::Call;
use brine_wire::value::{Value, json};

use super::compile::{Chunk, Faults, High, Plan, Sls};
use super::library::Library;
use super::run::{self, Bound};
use super::{modules, top};
use crate::functions::{self, Return, Url, Work};

const NOTE: &str = "States and arguments are seen only in the branches that this host's grains and \
    pillar take. Functions that might change the host were not run, and gave empty text.";

/// The functions that only look. A check renders files that were meant for other hosts.
const HARMLESS: &str = "cmd.has_exec cmd.which config.* cp.get_file_str cp.list_* disk.* environ.get \
    file.*exists file.*name file.contains* file.get_* file.is_* file.join file.normpath file.read* \
    file.search file.stats grains.filter_by grains.get grains.has_value grains.item* grains.ls group.info \
    match.* mine.get network.* pillar.* pkg.list_pkgs pkg.*version* plan.* service.available \
    service.enabled service.status slsutil.* status.* sys.* test.version user.info user.list_*";

/// The minion's functions as a check's templates get them.
struct Cautious {
    work: Work,
    not_run: Mutex<BTreeSet<String>>,
}

#[derive(Default)]
struct Findings {
    /// Each thing that is lacking, with the files and lines that use it.
    lacking: BTreeMap<String, BTreeSet<(String, usize)>>,
    /// Why a file could not be read to its end.
    unchecked: BTreeSet<String>,
    files: usize,
}

/// The check of one environment.
struct Check<'a> {
    library: &'a Library,
    environment: &'a str,
    renderer: &'a Renderer,
    findings: &'a mut Findings,
    /// The files that have been checked.
    read: BTreeSet<TreePath>,
    /// The templates that are still to be surveyed.
    templates: Vec<TreePath>,
}

pub(super) fn survey(library: &mut Library) -> Result<Return> {
    let cautious = Arc::new(Cautious { work: library.work.clone(), not_run: Mutex::default() });
    library.use_functions(cautious.clone());
    let (environment, mut findings) = (library.environment(), Findings::default());
    let renderer = library.renderer(&environment)?;
    let names = renderer.names()?;
    ensure!(
        !names.is_empty(),
        "the environment {environment} has no SLS file, so nothing was checked; see `file_roots`, \
         which with --local are this host's own"
    );
    super::compile::Sources::expect(library, &environment, &names);

    let mut check = Check {
        library,
        environment: &environment,
        renderer: &renderer,
        findings: &mut findings,
        read: BTreeSet::new(),
        templates: Vec::new(),
    };
    for sls in names {
        library.work.waiter.go_on()?;
        let outcome = check.sls(&sls);
        check.note(outcome);
    }
    check.templates();
    check.python()?;
    check.highstate();

    let Findings { lacking, unchecked, files } = findings;
    let retcode = (!lacking.is_empty() || !unchecked.is_empty()).into();
    let lacking = lacking.into_iter().map(|(what, places)| {
        (what, Value::from_iter(places.into_iter().map(|(file, line)| format!("{file}:{line}"))))
    });
    let not_run = cautious.not_run.locked().clone();
    let value = json!({
        "environment": environment, "files": files, "lacking": Value::from_iter(lacking),
        "unchecked": unchecked, "not_run": not_run, "note": NOTE,
    });
    Ok(Return { value, retcode })
}

impl Check<'_> {
    fn sls(&mut self, sls: &str) -> Result<()> {
        let Some(path) = self.renderer.locate(sls)? else { return Ok(()) };
        if let Some(name) = self.renderer.lacking_renderer(&path) {
            self.findings.files += 1;
            self.lack(format!("renderer {name}"), (path.as_str(), 1));
            return Ok(());
        }
        self.read.insert(path.clone());
        if path == top::path() {
            return top::select(self.library).map(drop);
        }
        let scope = self.library.scope(self.environment, sls, &path)?;
        let Some(outline) = self.renderer.outline(&path, &scope)? else { return Ok(()) };
        crate::secrets::learn(outline.secrets.iter().cloned());
        let mut faults = Faults::default();
        let Sls { entries, extends, .. } =
            Sls::read(&outline.data, (self.environment, sls, path), &mut faults);
        self.findings.unchecked.extend(faults.0);
        let own = entries.iter().map(|(id, entry)| (vec![id.as_str()], entry));
        for (keys, entry) in
            own.chain(extends.iter().map(|(id, entry)| (vec!["extend", id], entry)))
        {
            for declaration in entry.declarations.iter().filter(|it| it.function.is_some()) {
                let (id, is_whole) = (keys[keys.len() - 1], keys.len() == 1);
                let keys = [&keys[..], &[declaration.key.as_str()]].concat();
                for chunk in Chunk::all_of(id, entry, declaration)? {
                    self.chunk(chunk, is_whole, &keys, &outline);
                }
            }
        }
        Ok(())
    }

    /// A chunk that is not whole is part of an `extend`.
    fn chunk(&mut self, mut chunk: Chunk, is_whole: bool, keys: &[&str], outline: &Outline) {
        let name = chunk.full_function();
        let Ok(function) = modules::find(&name) else {
            return self.lack(format!("state {name}"), outline.place(keys));
        };
        chunk.arguments.retain(|argument, _| {
            !(argument.ends_with("_in") || argument == "use")
                || !super::compile::is_requisite(argument)
        });
        for argument in
            Vec::from_iter(run::unsupported(&chunk, function).into_iter().map(str::to_owned))
        {
            self.lack(
                format!("argument {argument} of {name}"),
                outline.place(&[keys, &[&argument]].concat()),
            );
            chunk.arguments.remove(&argument);
        }
        let mut called = modules::called_functions(&chunk);
        match self.bind(&chunk) {
            Ok(bound) => called.extend(bound.guards.functions().map(str::to_owned)),
            Err(error) if is_whole => self.lack(
                format!("use of {name}: {error:#}").replacen(&format!(": {name}:"), ":", 1),
                outline.place(keys),
            ),
            Err(_) => {}
        }
        for function in called.into_iter().filter(|name| functions::find(name).is_err()) {
            self.lack(format!("function {function}"), outline.place(keys));
        }
        let by_default = ["file.append", "file.prepend", "file.blockreplace"].contains(&&*name);
        let engine = chunk.arguments.get("template").filter(|engine| !engine.is_null());
        if engine.map_or(by_default, |engine| engine == "jinja") {
            self.inline_template(&chunk, outline.place(keys));
            self.served_templates(&chunk, is_whole);
        }
    }

    /// Those of the first source that exists are rendered too, as a run would.
    fn served_templates(&mut self, chunk: &Chunk, mut is_used: bool) {
        let (environment, files) =
            (self.environment, self.renderer.tree().list().unwrap_or_default());
        for url in run::sources(chunk).iter().filter(|url| url.environment == environment) {
            let is_within = |file: &&TreePath| {
                std::path::Path::new(file.as_str()).starts_with(url.path.as_str())
            };
            let within = Vec::from_iter(files.iter().filter(is_within).cloned());
            for path in within.iter().filter(|_| is_used) {
                let rendered = self.render(chunk, path);
                self.note(rendered);
            }
            is_used &= within.is_empty();
            self.templates.extend(within);
        }
    }

    fn render(&self, chunk: &Chunk, path: &TreePath) -> Result<()> {
        let mut scope = self.library.file_scope(self.environment, &chunk.sls, path)?;
        for name in ["name", "source", "user", "group", "mode"] {
            scope.set(name, &chunk.arguments[name]);
        }
        let given =
            ["defaults", "context"].into_iter().filter_map(|it| chunk.arguments[it].as_object());
        given.flatten().for_each(|(name, value)| scope.set(name, value));
        Ok(self.renderer.templates().render(path, &scope).map(drop)?)
    }

    fn inline_template(&mut self, chunk: &Chunk, place: (&str, usize)) {
        let Some(text) = chunk.arguments["contents"].as_str() else { return };
        let survey = Survey::of_text(text, &chunk.file, &self.library.work);
        let survey =
            survey.with_context(|| format!("{}, line {}: in `contents`", place.0, place.1));
        let Survey { lacks, imports } = self.note(survey).unwrap_or_default();
        lacks.into_iter().for_each(|lack| self.lack(format!("{} {}", lack.kind, lack.name), place));
        self.templates.extend(imports);
    }

    /// An error is what a run would refuse the state for.
    fn bind(&self, chunk: &Chunk) -> Result<Bound> {
        let bound = Bound::new(chunk)?;
        let served = |url: &str| {
            let url = Url::parse(url, Some(chunk.environment.clone())).ok()?;
            self.library.renderer(&url.environment).ok()?.tree().content(&url.path).ok()?
        };
        modules::ensure_other_sources(chunk, served).map(|()| bound)
    }

    /// Surveys every template that was met, and those that they import.
    fn templates(&mut self) {
        let mut seen = BTreeSet::new();
        self.templates.extend(self.renderer.templates().loaded());
        while let Some(path) = self.templates.pop() {
            if !seen.insert(path.clone()) {
                continue;
            }
            let survey = self.renderer.templates().survey(&path, &self.library.work);
            let survey = self.note(survey).unwrap_or_default();
            for lack in survey.lacks {
                self.lack(format!("{} {}", lack.kind, lack.name), (path.as_str(), lack.line));
            }
            self.templates.extend(survey.imports);
        }
        self.findings.files += seen.union(&self.read).count();
    }

    /// Salt loads `_modules`, `_grains` and their like.
    fn python(&mut self) -> Result<()> {
        for file in self.renderer.tree().list()?.iter().filter(|it| it.as_str().ends_with(".py")) {
            if let Some(folder) = file.folder().split('/').next().filter(|it| it.starts_with('_')) {
                self.lack(format!("Python in {folder}"), (file.as_str(), 1));
            }
        }
        Ok(())
    }

    /// Finds what lies between files, once no file has a fault of its own to repeat.
    fn highstate(&mut self) {
        if !self.findings.lacking.is_empty() || !self.findings.unchecked.is_empty() {
            return;
        }
        let Ok(selected) = top::select(self.library) else { return };
        match High::gather(self.library, &selected).and_then(Plan::of).map_err(|it| it.downcast()) {
            Ok(plan) => {
                for chunk in &plan.chunks {
                    self.note(self.bind(chunk).with_context(|| chunk.place()));
                }
            }
            Err(Ok(Faults(faults))) => self.findings.unchecked.extend(faults),
            Err(Err(error)) => drop(self.note::<()>(Err(error))),
        }
    }

    fn lack(&mut self, what: String, (file, line): (&str, usize)) {
        self.findings.lacking.entry(what).or_default().insert((file.into(), line));
    }

    /// Keeps an error's first line, without the excerpt that may follow.
    fn note<T>(&mut self, outcome: Result<T>) -> Option<T> {
        let first_line =
            |error: anyhow::Error| format!("{error:#}").lines().next().map(str::to_owned);
        outcome.map_err(|error| self.findings.unchecked.extend(first_line(error))).ok()
    }
}

impl Functions for Cautious {
    /// So that a render goes on past a function that is lacking.
    fn has(&self, _: &str) -> bool {
        true
    }

    fn call(&self, call: &Call) -> Result<Value> {
        let name = &call.function;
        let is_harmless = HARMLESS
            .split_whitespace()
            .any(|glob| matches!(Pattern::glob(glob).matches(name), Ok(true)));
        if is_harmless && self.work.has(name) {
            return Functions::call(&self.work, call);
        }
        if !name.starts_with("log.") {
            self.not_run.locked().insert(name.clone());
        }
        Ok("".into())
    }
}
