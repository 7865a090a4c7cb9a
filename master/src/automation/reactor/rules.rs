//! The `reactor` setting: which files react to which tags, and each rule's statistics.

use std::fmt;
use std::num::{NonZeroU8, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use brine_access::Principal;
use brine_matchers::{Nodegroups, Pattern, TargetKind, TargetSpec};
use brine_runtime::clock::Timestamp;
use brine_runtime::config::{OneOrMany, Seconds, Settings};
use brine_runtime::daemon::{WarnOnce, blocking};
use brine_runtime::locked::Locked;
use brine_runtime::terminal::sanitize;
use brine_runtime::{settings, yaml};
use brine_sls::tree::{Directory, Layers, Tree, TreePath};
use brine_wire::value::{Map, Value, json};
use serde::{Deserialize, Serialize};

use super::RunnerExists;
use super::breaker::Breaker;
use super::changes::{Watch, is_changes_tag};
use super::reaction::{self, Reaction};
use super::trigger::Trigger;
use crate::content::files::Files;
use crate::events::EventLog;
use crate::query::change_filter::ChangeFilter;

/// The tag prefix of the events that the reactor itself publishes.
pub(super) const REPORT_TAG_PREFIX: &str = "brine/reactor/";

const MAX_ERROR_BYTES: usize = 4096;

settings! {
    struct ReactorSettings {
        /// Tag globs, each with the SLS files that react to matching events.
        reactor: OneOrMany<Map> = OneOrMany(Vec::new()),
        /// How many seconds a reaction waits for a disconnected minion.
        reactor_queue: Seconds = Seconds::new(120),
        /// How long a chain of reactions may be before it is treated as a loop.
        reactor_max_depth: NonZeroU8 = NonZeroU8::new(8).expect("it is not 0"),
        /// How many reactions a rule may start for the events of one minion in ten minutes.
        reactor_storm_limit: NonZeroUsize = NonZeroUsize::new(10_000).expect("it is not 0"),
    }
}

/// All of the reactor's settings, as one value that can be replaced.
#[derive(Default)]
pub(crate) struct Rules {
    pub(crate) all: Vec<Arc<Rule>>,
    /// The targets of the rules that react to changes of inventories.
    pub(super) watches: Vec<Watch>,
    pub(super) queue: Duration,
    pub(super) max_depth: u8,
    pub(super) storm_limit: usize,
}

/// One tag glob paired with one of its files.
pub(crate) struct Rule {
    glob: String,
    pattern: Pattern,
    /// The target, if the rule reacts to changes of inventories.
    tgt: Option<String>,
    /// The file as written in the setting.
    pub(crate) file: String,
    source: RuleSource,
    state: Mutex<RuleState>,
}

/// The form of a rule that reacts only to the changes that match a compound target.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Targeted {
    tgt: String,
    files: OneOrMany<String>,
}

#[derive(Clone)]
enum RuleSource {
    FileServer {
        environment: String,
        path: TreePath,
    },
    /// A local file. `name` may be a glob.
    Local {
        dir: PathBuf,
        name: String,
    },
}

#[derive(Default)]
pub(super) struct RuleState {
    pub(super) stats: RuleStats,
    pub(super) breaker: Breaker,
    pub(super) loop_reported: Option<Instant>,
    warning: WarnOnce,
}

#[derive(Default, Serialize)]
pub(super) struct RuleStats {
    pub(super) events: u64,
    pub(super) reactions: u64,
    pub(super) cut_off: u64,
    errors: u64,
    last_error: Option<Value>,
}

/// The event that a report is about.
#[derive(Clone)]
pub(super) struct Cause {
    tag: String,
    pub(super) id: String,
    depth: u8,
    /// `None` if the key's timestamp is outside the range in which reactions are allowed.
    key: Option<String>,
}

impl From<&Trigger> for Cause {
    fn from(trigger: &Trigger) -> Self {
        let key = trigger.check_time().ok().map(|()| trigger.key.to_string());
        Self { tag: trigger.tag.clone(), id: trigger.id.to_string(), depth: trigger.depth, key }
    }
}

impl Rules {
    pub(crate) fn read(settings: &Settings, nodegroups: &Nodegroups) -> Result<Self> {
        let ReactorSettings { reactor, reactor_queue, reactor_max_depth, reactor_storm_limit } =
            settings.section()?;
        let (mut all, mut watches) = (Vec::new(), Vec::new());
        for (glob, files) in reactor.0.into_iter().flatten() {
            let invalid = |why| settings.invalid("reactor", format!("`{glob}`: {why:#}"));
            let (tgt, OneOrMany(files)) = parse_files(&glob, &files).map_err(invalid)?;
            if let Some(tgt) = &tgt {
                add_watch(&mut watches, &glob, tgt, nodegroups).map_err(invalid)?;
            }
            for file in files {
                let (source, pattern) =
                    (RuleSource::parse(&file).map_err(invalid)?, Pattern::glob(&glob));
                let (glob, tgt, state) = (glob.clone(), tgt.clone(), Mutex::default());
                all.push(Arc::new(Rule { glob: glob.into(), pattern, tgt, file, source, state }));
            }
        }
        Ok(Self {
            all,
            watches,
            queue: reactor_queue.0,
            max_depth: reactor_max_depth.get(),
            storm_limit: reactor_storm_limit.get(),
        })
    }

    /// Carries over the statistics and circuit breaker of each rule that existed before a reload.
    pub(super) fn inherit(&mut self, before: &Self) {
        let mut old = before.all.clone();
        for rule in &mut self.all {
            if let Some(index) = old
                .iter()
                .position(|it| (&it.glob, &it.tgt, &it.file) == (&rule.glob, &rule.tgt, &rule.file))
            {
                *rule = old.remove(index);
            }
        }
    }

    /// The rules that react to an event. A batch of changes is for the rules with its target, and
    /// one that `reactor.test` is given without a target is for all.
    pub(crate) fn applying(&self, tag: &str, data: &Value) -> Vec<&Arc<Rule>> {
        let mut rules = self.matching(tag);
        if let Some(tgt) = data["tgt"].as_str() {
            rules.retain(|rule| rule.tgt.as_ref().is_none_or(|own| own == tgt));
        }
        rules
    }

    pub(super) fn matching(&self, tag: &str) -> Vec<&Arc<Rule>> {
        self.all.iter().filter(|rule| rule.pattern.matches(tag).unwrap_or(false)).collect()
    }
}

impl Rule {
    /// Renders the rule's reactions to an event. The files are reread each time, and an error
    /// affects as few reactions as possible.
    pub(crate) async fn reactions(
        &self,
        tag: &str,
        data: &Value,
        files: &Files,
        runner_exists: RunnerExists,
    ) -> Vec<Result<Reaction>> {
        let (source, tag, data) = (self.source.clone(), tag.to_owned(), data.clone());
        let found = match source {
            RuleSource::FileServer { environment, path } => {
                let open = |tree: &Layers| Ok(Arc::new(Layers(tree.0.clone())) as Arc<dyn Tree>);
                files.with_tree(environment, None, open).await.map(|tree| vec![(tree, path)])
            }
            RuleSource::Local { dir, name } => blocking(move || local_files(&dir, &name)).await,
        };
        let render = move |(tree, path)| reaction::render(&tree, &path, &tag, &data, runner_exists);
        match found {
            Ok(found) => blocking(move || found.into_iter().flat_map(render).collect()).await,
            Err(error) => vec![Err(error)],
        }
    }

    /// Whose rights the rule's reactions to an event have.
    pub(super) fn principal(&self, trigger: &Trigger) -> Principal {
        let principal =
            trigger.hook_principal.clone().unwrap_or_else(|| Principal::reactor(self.file.clone()));
        Principal { reaction_depth: Some(trigger.depth.saturating_add(1)), ..principal }
    }

    /// A row of `reactor.list`.
    pub(crate) fn summary(&self) -> Value {
        let mut summary = json!({"tag": self.glob, "file": self.file});
        if let Some(tgt) = &self.tgt {
            summary["tgt"] = tgt.as_str().into();
        }
        brine_sls::data::merge(&mut summary, json!(self.state().stats));
        summary
    }

    pub(super) fn fail(&self, cause: &Cause, error: impl fmt::Display, events: &EventLog) {
        let mut error = format!("{error:#}");
        error.truncate(error.floor_char_boundary(MAX_ERROR_BYTES));
        let time = format!("{:.0}", jiff::Timestamp::now());
        let RuleState { stats, warning, .. } = &mut *self.state();
        let headline = sanitize(error.lines().next().unwrap_or_default());
        warning.warn(format!("the reactor's rule {} failed: {headline}", self.file));
        stats.errors += 1;
        stats.last_error = Some(json!({"time": time, "tag": cause.tag, "error": error}));
        // Publish no error about a reactor report, or a rule that fails on those would loop
        // forever.
        if !cause.tag.starts_with(REPORT_TAG_PREFIX) {
            let body = json!({"error": error, "reaction_depth": cause.depth.saturating_add(1)});
            self.publish("error", cause, body, events);
        }
    }

    pub(super) fn publish(&self, kind: &str, cause: &Cause, fields: Value, events: &EventLog) {
        let mut body = json!({"file": self.file, "event_tag": cause.tag, "event": cause.id});
        body["reaction_key"] = cause.key.clone().into();
        brine_sls::data::merge(&mut body, fields);
        events.publish(format!("{REPORT_TAG_PREFIX}{kind}"), body);
    }

    pub(super) fn state(&self) -> MutexGuard<'_, RuleState> {
        self.state.locked()
    }
}

impl RuleSource {
    fn parse(file: &str) -> Result<Self> {
        if let Some(url) = file.strip_prefix("salt://") {
            let (path, environment) = url.split_once("?saltenv=").unwrap_or((url, "base"));
            return Ok(Self::FileServer {
                environment: environment.into(),
                path: TreePath::new(path)?,
            });
        }
        match file.rsplit_once('/').filter(|(_, name)| file.starts_with('/') && !name.is_empty()) {
            Some((dir, name)) => {
                Ok(Self::Local { dir: format!("{dir}/").into(), name: name.into() })
            }
            None => bail!("{file:?} is neither the absolute path of a file nor a salt:// address"),
        }
    }
}

/// Reads what follows a glob. Returns the target too, if the rule is for changes of inventories.
fn parse_files(glob: &str, value: &Value) -> Result<(Option<String>, OneOrMany<String>)> {
    if !value.is_object() {
        return Ok((is_changes_tag(glob).then(|| "*".into()), yaml::convert(value)?));
    }
    ensure!(is_changes_tag(glob), "only a rule for brine/resource/MINION/TYPE/changes takes a tgt");
    let Targeted { tgt, files } = yaml::convert(value)?;
    Ok((Some(tgt), files))
}

fn add_watch(
    watches: &mut Vec<Watch>,
    glob: &str,
    tgt: &str,
    nodegroups: &Nodegroups,
) -> Result<()> {
    match watches.iter_mut().find(|watch| watch.tgt == tgt) {
        Some(watch) => watch.tags.push(Pattern::glob(glob)),
        None => watches.push(Watch {
            tgt: tgt.into(),
            filter: ChangeFilter::new(&TargetSpec::new(TargetKind::Compound, tgt), nodegroups)?,
            tags: vec![Pattern::glob(glob)],
            since: Timestamp::now(),
        }),
    }
    Ok(())
}

/// Finds the matching files. Each comes with its real directory as a tree, and can include only
/// from there.
fn local_files(dir: &Path, name: &str) -> Result<Vec<(Arc<dyn Tree>, TreePath)>> {
    let (pattern, mut names) = (Pattern::glob(name), Vec::new());
    if pattern.literal().is_some() {
        names.push(name.to_owned());
    } else {
        let entries = dir.read_dir().with_context(|| format!("cannot list {dir:?}"))?;
        let all = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        names.extend(all.filter(|it| !it.starts_with('.') && pattern.matches(it).unwrap_or(false)));
        ensure!(!names.is_empty(), "no file in {dir:?} matches {name}");
        names.sort();
    }
    let open = |name: String| {
        let path = dir.join(name);
        let real = path.canonicalize().with_context(|| format!("cannot read {path:?}"))?;
        let (dir, name) = real.parent().zip(real.file_name()).context("it is not a file")?;
        let tree: Arc<dyn Tree> = Arc::new(Directory::open(&[dir.to_owned()])?);
        Ok((tree, TreePath::new(&name.to_string_lossy())?))
    };
    names.into_iter().map(open).collect()
}
