//! Evaluates top files to select this minion's SLS files in each environment.

use anyhow::{Context, Result, anyhow, bail, ensure};
use brine_runtime::python;
use brine_sls::malformed::could_hold;
use brine_sls::settings::TopMerging;
use brine_sls::top::{self, DEFAULT_MATCHER, sls_name};
use brine_wire::value::Value;
use indexmap::IndexMap;

use crate::context::RunInputs;
use crate::error::StateError;
use crate::loader::SlsLoader;
use crate::url::Url;

/// The lines under each target.
type Targets = IndexMap<String, Vec<Value>>;

/// The targets of each environment.
type Sections = IndexMap<String, Targets>;

#[derive(Default)]
pub(crate) struct Selected {
    /// The SLS names of each environment, in order.
    pub(crate) names: IndexMap<String, Vec<String>>,
    /// The malformed targets that cannot select this minion, each with its environment.
    pub(crate) malformed: Vec<(String, String)>,
}

/// Returns the selected SLS names of each environment, in order.
pub(crate) fn select(loader: &SlsLoader) -> Result<Vec<(String, Vec<String>)>, StateError> {
    Ok(evaluate(loader)?.names.into_iter().collect())
}

pub(crate) fn evaluate(loader: &SlsLoader) -> Result<Selected, StateError> {
    let mut selected = Selected::default();
    for (environment, targets) in sections(loader)? {
        for (target, lines) in &targets {
            let location = || format!("under `{target}` of the environment {environment}");
            add(loader, (&environment, target, lines), &mut selected)
                .with_context(location)
                .map_err(StateError::TopFile)?;
        }
    }
    Ok(selected)
}

/// Combines the top files as `top_file_merging_strategy` says.
fn sections(loader: &SlsLoader) -> Result<Sections, StateError> {
    let (settings, saltenv) = (&loader.tree, loader.runtime.saltenv());
    let tops = read_all(loader)?;
    let mut sections = Sections::new();
    for (&owner, top) in &tops {
        let top = match settings.top_file_merging_strategy {
            TopMerging::Same if top.is_empty() => tops.get(&*settings.default_top).unwrap_or(top),
            _ => top,
        };
        let applies_to = |name: &str| match (saltenv, settings.top_file_merging_strategy) {
            (Some(_), _) | (_, TopMerging::Same) => name == owner,
            (_, TopMerging::Merge) => {
                name == owner || owner == "base" || settings.state_top_saltenv.is_some()
            }
            (_, TopMerging::MergeAll) => true,
        };
        for (name, targets) in top.iter().filter(|(name, _)| applies_to(name)) {
            match sections.get_mut(name) {
                None => _ = sections.insert(name.clone(), targets.clone()),
                Some(earlier) if settings.top_file_merging_strategy == TopMerging::MergeAll => {
                    merge_targets(earlier, targets);
                }
                Some(_) => {}
            }
        }
    }
    Ok(sections)
}

/// Renders the top files that count, by the environment that they are in. A missing one is empty.
fn read_all(loader: &SlsLoader) -> Result<IndexMap<&str, Sections>, StateError> {
    let (settings, path) = (&loader.tree, loader.tree.top_path()?);
    let mut owners = loader.runtime.environments();
    if let Some(only) = loader.runtime.saltenv().or(settings.state_top_saltenv.as_deref()) {
        owners = vec![only];
    } else if !settings.env_order.is_empty() {
        let ordered = settings.env_order.iter().map(String::as_str);
        owners = ordered.filter(|name| owners.contains(name)).collect();
    }
    if settings.env_order.is_empty() || settings.top_file_merging_strategy == TopMerging::Merge {
        owners.sort_by_key(|name| *name != "base");
    }
    loader.prefetch(
        owners.iter().map(|&name| Url { environment: name.into(), path: path.clone() }).collect(),
    );

    let mut tops = IndexMap::new();
    for owner in owners {
        let (renderer, scope) = (loader.renderer(owner)?, loader.scope(owner, "", &path)?);
        let top = renderer.render(&path, || scope).map_err(|error| anyhow!("{owner}: {error}"));
        let top = top.map_err(StateError::TopFile)?.unwrap_or_default();
        let sections = parse(&top).with_context(|| format!("{owner}: {path}"));
        tops.insert(owner, sections.map_err(StateError::TopFile)?);
    }
    Ok(tops)
}

fn parse(top: &Value) -> Result<Sections> {
    let mut sections = Sections::new();
    for section in top::sections(top)? {
        let section = section?;
        let targets = section.targets.into_iter().map(|(target, lines)| match lines {
            Value::Null => (target.to_string(), Vec::new()),
            Value::Array(lines) => (target.to_string(), lines.clone()),
            one => (target.to_string(), vec![one.clone()]),
        });
        sections.insert(section.environment.to_owned(), targets.collect());
    }
    Ok(sections)
}

/// A target that is in both gets the lines of both, and the later `match`.
fn merge_targets(earlier: &mut Targets, later: &Targets) {
    let is_matcher = |line: &Value| line.get("match").is_some();
    for (target, lines) in later {
        let merged = earlier.entry(target.clone()).or_default();
        if lines.iter().any(is_matcher) {
            merged.retain(|line| !is_matcher(line));
        }
        let added = Vec::from_iter(lines.iter().filter(|line| !merged.contains(line)).cloned());
        merged.extend(added);
    }
}

fn add(
    loader: &SlsLoader,
    (environment, target, lines): (&str, &str, &[Value]),
    selected: &mut Selected,
) -> Result<()> {
    let matcher = lines.iter().find_map(|line| line.get("match")).map(python::text);
    let matcher = matcher.as_deref().unwrap_or(DEFAULT_MATCHER);
    let term = |word: &str| matches(loader, matcher, word).ok();
    let decided = loader.runtime.matches_in_top(matcher, target).transpose()?;
    match decided.map_or_else(|| matches(loader, matcher, target), Ok) {
        Ok(true) => {}
        Ok(false) => return Ok(()),
        Err(_) if matcher == DEFAULT_MATCHER && !could_hold(target, &term) => {
            selected.malformed.push((environment.into(), target.into()));
            return Ok(());
        }
        Err(error) => return Err(error),
    }
    let mut choose = |environment: &str, name: &Value| {
        sls_name(name).map(|name| selected.names.entry(environment.into()).or_default().push(name))
    };
    for line in lines {
        let Value::Object(options) = line else {
            choose(environment, line)?;
            continue;
        };
        for (key, value) in options {
            match key.as_str() {
                // As in Salt, `order` has a meaning only in a pillar's top file.
                "match" | "order" => {}
                other if loader.runtime.revision(other).is_some() => choose(other, value)?,
                other => bail!("`{other}` is neither `match` nor an environment"),
            }
        }
    }
    Ok(())
}

fn matches(loader: &SlsLoader, matcher: &str, target: &str) -> Result<bool> {
    let (function, target) = match matcher {
        "nodegroup" => ("match.compound".into(), format!("N@{target}")),
        _ => (format!("match.{matcher}"), target.to_owned()),
    };
    ensure!(loader.runtime.has_function(&function), "the matcher `{matcher}` is not supported");
    Ok(loader.runtime.call_with(&function, &target)? == true)
}
