//! Takes a plan step by step.
//!
//! A step's requisites give a `verdict` on whether it runs. If it does, the arguments that all
//! states have `shared` are taken off, its `guards` are asked, and its function is called.

mod call;
mod guards;
mod shared;
mod verdict;

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

use anyhow::Result;
use brine_common::clock::Timestamp;
use brine_common::terminal::neutralise;
use brine_common::{pillar, python};
use brine_wire::events::tag_part;
use brine_wire::jobs::Jid;
use brine_wire::value::{Map, Value, json};
pub(super) use shared::{Bound, unsupported};

use self::call::Purpose;
use self::verdict::{Record, Verdict};
use super::compile::{Chunk, Kind, Plan, Step};
use super::library::Library;
use super::{Context, Outcome};
use crate::functions::Url;

/// The most bytes of a name, which may be a whole script, that go into a tag.
const NAME_IN_TAG: usize = 200;

/// What has been done that a run does once.
pub(super) type Marks = RefCell<BTreeSet<&'static str>>;

struct Run<'a> {
    plan: &'a Plan,
    library: &'a Library,
    marks: Marks,
    records: HashMap<Step, Record>,
    /// What is reported, in the order in which it ran.
    results: Map,
    revision: Option<Value>,
}

/// The result of each state, by its tag. It is an error only if the job is stopped.
pub(super) fn apply(plan: &Plan, library: &Library, failhard: bool) -> Result<Map> {
    let sources =
        Vec::from_iter(plan.steps.iter().flat_map(|step| sources(&plan.chunks[step.chunk])));
    let environments = plan.chunks.iter().map(|chunk| chunk.environment.as_str());
    let environments =
        BTreeSet::from_iter(environments.chain(sources.iter().map(|url| &*url.environment)));
    let revision = library.revision(environments);
    // A run that loses its master then still has its small files.
    library.prefetch(sources);

    let (marks, records, results) = Default::default();
    let mut run = Run { plan, library, marks, records, results, revision };
    for &step in &plan.steps {
        library.work.waiter.go_on()?;
        let has_failed = run.take(step);
        let own_choice = plan.chunks[step.chunk].arguments.get("failhard");
        if has_failed && !library.test && own_choice.map_or(failhard, python::is_true) {
            break;
        }
    }
    run.tell_listeners()?;
    Ok(run.results)
}

impl Run<'_> {
    /// Returns whether a failure was reported.
    fn take(&mut self, step: Step) -> bool {
        if self.records.contains_key(&step) {
            return false;
        }
        let (chunk, needs, began) =
            (&self.plan.chunks[step.chunk], self.plan.needs(step), Began::now());
        let chunks = |wanted: &dyn Fn(Kind, &Step) -> bool| {
            let found = needs.iter().filter(|(kind, step)| wanted(*kind, step));
            Vec::from_iter(found.map(|(_, step)| &self.plan.chunks[step.chunk]))
        };
        let required = chunks(&|kind, _| matches!(kind, Kind::Require | Kind::Watch));
        let changed = chunks(&|kind, step| {
            matches!(kind, Kind::Watch | Kind::WatchAny) && self.records[step].outcome.has_changes()
        });
        let mut context = Context { required: &required, changed: &changed, ..self.context(chunk) };
        context.test |= step.is_trial;

        let judged = needs.iter().map(|(kind, step)| (*kind, &self.records[step]));
        let record = match verdict::judge(&Vec::from_iter(judged)) {
            Verdict::Apply => Record::ran(call::call(context, Purpose::Apply)),
            Verdict::React if step.is_trial => Record::ran(call::call(context, Purpose::Apply)),
            Verdict::React => Record::ran(call::call(context, Purpose::ApplyThenReact)),
            Verdict::Skip(why) => Record::skipped(Outcome::unchanged(why)),
            Verdict::Fail => {
                let failed = chunks(&|_, step| self.records[step].outcome.has_failed());
                let names =
                    BTreeSet::from_iter(failed.iter().map(|it| format!("{}.{}", it.sls, it.id)));
                let names = Vec::from_iter(names).join(", ");
                Record::skipped(Outcome::failed(format!("One or more requisite failed: {names}")))
            }
        };
        if step.is_trial && record.has_run {
            self.records.insert(step, record);
            return false;
        }
        // As in Salt, a state that is held back after its trial reports what that found. Unless that
        // was nothing to do, those that need it still see a failure.
        let mut reported = record.clone();
        if let Some(trial) = self.records.get(&Step { is_trial: true, ..step })
            && !record.has_run
            && record.outcome.has_failed()
        {
            reported.outcome.result = trial.outcome.result;
        }
        self.report(chunk, &reported, &began);
        let has_failed = reported.outcome.has_failed();
        let record = match reported.outcome.result {
            Some(_) => reported,
            // In a real run, a state with `test: True` has neither changed anything nor failed.
            None if record.has_run && !self.library.test => Record::ran(Outcome::unchanged("")),
            None => record,
        };
        // A trial that its requisites rule out settles the state itself.
        self.records.insert(Step { is_trial: false, ..step }, record.clone());
        self.records.insert(step, record);
        has_failed
    }

    /// After all else, each state reacts once if any that it listens to has changed.
    fn tell_listeners(&mut self) -> Result<()> {
        let plan = self.plan;
        let has_changed = |chunk| {
            let record = self.records.get(&Step { chunk, is_trial: false });
            record.is_some_and(|record| record.outcome.has_changes())
        };
        for (listener, heard) in plan.listeners(has_changed) {
            let changed = Vec::from_iter(heard.into_iter().map(|chunk| &plan.chunks[chunk]));
            self.library.work.waiter.go_on()?;
            let (chunk, began) = (&plan.chunks[listener], Began::now());
            let outcome =
                call::call(Context { changed: &changed, ..self.context(chunk) }, Purpose::React);
            self.report(&chunk.as_listener(), &Record::ran(outcome), &began);
        }
        Ok(())
    }

    fn context<'a>(&'a self, chunk: &'a Chunk) -> Context<'a> {
        let (library, marks) = (self.library, &self.marks);
        Context {
            work: &library.work,
            test: library.test,
            library,
            marks,
            chunk,
            required: &[],
            changed: &[],
        }
    }

    fn report(&mut self, chunk: &Chunk, Record { outcome, has_run }: &Record, began: &Began) {
        let mut result = json!({
            "name": chunk.name, "changes": outcome.changes, "result": outcome.result, "comment": outcome.comment,
            "__sls__": chunk.sls, "__run_num__": self.results.len(),
            "start_time": began.clock, "duration": began.instant.elapsed().as_micros() as f64 / 1000.0,
            "__id__": chunk.id,
        });
        if !has_run {
            result["__state_ran__"] = false.into();
        }
        if let Some(revision) = &self.revision {
            result["__revision__"] = revision.clone();
        }
        if chunk.arguments.get("no_log").is_some_and(python::is_true) {
            ["changes", "comment"].into_iter().for_each(|part| pillar::mask(&mut result[part]));
        }
        let mut warnings = [&*chunk.warnings, &outcome.warnings].concat();
        if let Err(error) = self.fire_event(chunk, &result) {
            warnings.push(format!("`fire_event` sent nothing: {error:#}."));
        }
        if !warnings.is_empty() {
            result["warnings"] = warnings.into();
        }
        self.results.insert(chunk.tag(), result);
    }

    fn fire_event(&self, chunk: &Chunk, result: &Value) -> Result<()> {
        let name = match chunk.arguments.get("fire_event") {
            _ if self.library.test => return Ok(()),
            Some(Value::Bool(true)) => chunk.name.clone(),
            Some(name) if python::is_true(name) => python::text(name),
            _ => return Ok(()),
        };
        let (work, name) = (&self.library.work, &name[..name.floor_char_boundary(NAME_IN_TAG)]);
        anyhow::ensure!(!work.host.is_local(), "--local uses no master");
        let jid = work.host.jid.unwrap_or(Jid(Timestamp::now().0));
        let tag = format!(
            "salt/state_result/{jid}/{}/{}",
            tag_part(&work.host.config.id),
            neutralise(name)
        );
        // An event that no master has yet is in the outbox, which is as good.
        work.call_with("event.fire_master", [json!({"ret": result}), tag.into()], []).map(drop)
    }
}

struct Began {
    instant: Instant,
    /// The local time of day.
    clock: String,
}

impl Began {
    fn now() -> Self {
        Self {
            instant: Instant::now(),
            clock: jiff::ZonedDateTime::now().strftime("%H:%M:%S%.6f").to_string(),
        }
    }
}

/// The `salt://` files that a state may read.
pub(super) fn sources(chunk: &Chunk) -> Vec<Url> {
    let given =
        ["source", "sources", "name"].into_iter().filter_map(|name| chunk.arguments.get(name));
    let each = given.flat_map(|it| it.as_array().map_or(std::slice::from_ref(it), Vec::as_slice));
    let urls = each.filter_map(Value::as_str).filter(|text| text.starts_with("salt://"));
    // The name of a script may go on with its arguments.
    let is_script = chunk.module == "cmd" && !chunk.arguments.contains_key("source");
    let urls = urls.map(|text| text.split_once(' ').filter(|_| is_script).map_or(text, |it| it.0));
    urls.flat_map(|text| Url::parse(text, Some(chunk.environment.clone()))).collect()
}
