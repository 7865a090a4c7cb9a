//! Top files: which SLS files of which environments a minion gets.

use anyhow::{Context, Result, anyhow, bail};
use brine_wire::value::Value;
use indexmap::IndexMap;

use super::functions::PillarContext;
use super::rules::Strategy;
use super::{PillarError, Rules, Source, Variables};
use crate::malformed::could_hold;
use crate::render::sls_scope;
use crate::template::RenderError;
use crate::top::{DEFAULT_MATCHER, Section, sections, sls_name};
use crate::top_resources;
use crate::tree::TreePath;

/// An SLS name or glob that a top file assigns to the minion.
pub(super) struct TopEntry {
    pub(super) name: String,
    pub(super) may_be_missing: bool,
    /// The environment whose top file names it.
    pub(super) named_in: String,
}

/// The options and SLS names under one target.
#[derive(Default)]
struct Rule {
    matcher: Option<String>,
    order: i64,
    ignore_missing: bool,
    names: Vec<String>,
    named_in: String,
}

/// The rule of each target in each environment.
type Sections = IndexMap<String, IndexMap<String, Rule>>;

/// The matching entries of each environment, in order. If two top files have the same target in the
/// same environment, the later one wins.
pub(super) fn select(
    source: &Source,
    context: &PillarContext,
    scope: Variables<'_>,
    Rules { top: path, env_order, merging, .. }: &Rules,
) -> Result<Vec<(String, Vec<TopEntry>)>, PillarError> {
    let only = context.subject.environment.as_deref();
    let is_used = |name: &str| only.is_none_or(|only| only == name);
    // Each git remote is a source with one environment, so the strategy does not restrict it.
    let reads_only_base = merging.pillar_source_merging_strategy == Strategy::None
        && only.is_none()
        && source.origin.is_none();
    let is_read = |name: &str| is_used(name) && (!reads_only_base || name == "base");
    let mut rules = Sections::new();
    for (environment, renderer) in source.environments.iter().filter(|(name, _)| is_read(name)) {
        let top = renderer.render(path, || sls_scope(scope, environment, "", path));
        let Some(top) = top.map_err(|error| PillarError::file(environment, error))? else {
            continue;
        };
        read(&top, environment, &mut rules).map_err(|why| top_error(environment, path, why))?;
    }
    if let (Some(wanted), Some(other)) = (only, rules.keys().next())
        && !rules.contains_key(wanted)
    {
        let why =
            anyhow!("it names `{other}` and not `{wanted}`; write `{{{{ saltenv }}}}:` there");
        return Err(top_error(wanted, path, why));
    }
    let rank = |name: &String| env_order.iter().position(|it| it == name).unwrap_or(usize::MAX);
    rules.sort_by(|a, _, b, _| rank(a).cmp(&rank(b)));
    let mut selected = Vec::new();
    for (environment, mut targets) in rules.into_iter().filter(|(name, _)| is_used(name)) {
        targets.sort_by(|_, a, _, b| a.order.cmp(&b.order));
        let mut entries = Vec::new();
        for (target, Rule { matcher, ignore_missing, names, named_in, .. }) in targets {
            let matches = matches(context, matcher.as_deref().unwrap_or(DEFAULT_MATCHER), &target);
            if matches.map_err(|why| top_error(&named_in, path, why))? {
                let entry = |name| TopEntry {
                    name,
                    may_be_missing: ignore_missing,
                    named_in: named_in.clone(),
                };
                entries.extend(names.into_iter().map(entry));
            }
        }
        selected.push((environment, entries));
    }
    Ok(selected)
}

/// A malformed target is an error only for a minion that it could select.
fn matches(context: &PillarContext, matcher: &str, target: &str) -> Result<bool> {
    if let Some(resource) = context.resource() {
        return top_resources::selects(matcher, target, &context.nodegroups, &resource);
    }
    let term = |word: &str| context.matches(matcher, word, None).ok();
    match context.matches(matcher, target, None) {
        Err(_) if matcher == DEFAULT_MATCHER && !could_hold(target, &term) => Ok(false),
        outcome => outcome,
    }
}

/// Fails if there are SLS files but no top file: it was probably lost, and the pillar would be
/// empty.
pub(super) fn ensure_top_exists(
    sources: &[Source],
    only: Option<&str>,
    path: &TreePath,
) -> Result<(), PillarError> {
    let all = sources.iter().flat_map(|source| &source.environments);
    let mut used = all.filter(|(name, _)| only.is_none_or(|only| only == name));
    if used.clone().any(|(_, it)| !matches!(it.has_file(path), Ok(false))) {
        return Ok(());
    }
    match used.find(|(_, it)| !it.names().is_ok_and(|names| names.is_empty())) {
        Some((name, _)) => Err(PillarError::General(format!(
            "the pillar environment {name} has SLS files, and there is no {path}"
        ))),
        None => Ok(()),
    }
}

pub(super) fn top_error(environment: &str, path: &TreePath, why: anyhow::Error) -> PillarError {
    PillarError::file(environment, RenderError::new(path, why))
}

fn read(top: &Value, named_in: &str, rules: &mut Sections) -> Result<()> {
    for section in sections(top)? {
        let Section { environment, targets } = section?;
        let rules = rules.entry(environment.to_owned()).or_default();
        for (target, lines) in targets {
            let rule = rule(lines).with_context(|| format!("under `{target}`"))?;
            rules.insert(target.to_string(), Rule { named_in: named_in.to_owned(), ..rule });
        }
    }
    Ok(())
}

fn rule(lines: &Value) -> Result<Rule> {
    let mut rule = Rule::default();
    let lines = match lines {
        Value::Null => &[],
        Value::Array(lines) => lines.as_slice(),
        _ => bail!("expected a list of SLS names"),
    };
    for line in lines {
        let Value::Object(options) = line else {
            rule.names.push(sls_name(line)?);
            continue;
        };
        for (option, value) in options {
            match (option.as_str(), value) {
                ("match", Value::String(matcher)) => rule.matcher = Some(matcher.clone()),
                ("order", _) => {
                    rule.order = value.as_i64().context("`order` takes a whole number")?
                }
                ("ignore_missing", Value::Bool(ignore)) => rule.ignore_missing = *ignore,
                _ => bail!(
                    "`{option}` is not `match: NAME`, `order: NUMBER` or `ignore_missing: True`"
                ),
            }
        }
    }
    Ok(rule)
}
