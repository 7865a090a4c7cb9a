//! Evaluates top files to select this minion's SLS files in each environment.

use anyhow::{Context, Result, anyhow, bail, ensure};
use brine_runtime::python;
use brine_sls::tree::TreePath;
use brine_wire::value::{Key, Map, Value};
use indexmap::IndexMap;

use crate::context::RunInputs;
use crate::error::StateError;
use crate::loader::SlsLoader;
use crate::url::Url;

type Selected = IndexMap<String, Vec<String>>;

pub(crate) fn path() -> TreePath {
    TreePath::new("top.sls").expect("a fixed path")
}

/// Returns the selected SLS names of each environment, in order.
pub(crate) fn select(loader: &SlsLoader) -> Result<Vec<(String, Vec<String>)>, StateError> {
    let mut selected = Selected::new();
    for (environment, targets) in sections(loader)? {
        for (target, lines) in &targets {
            let location = || format!("under `{target}` of the environment {environment}");
            add(loader, (&environment, target, lines), &mut selected)
                .with_context(location)
                .map_err(StateError::TopFile)?;
        }
    }
    Ok(selected.into_iter().collect())
}

/// Returns the targets of each environment. The top file in base covers all environments. Another
/// environment's top file covers only that environment, and only if base has no section for it.
fn sections(loader: &SlsLoader) -> Result<IndexMap<String, Map>, StateError> {
    let runtime = &loader.runtime;
    let only_top = runtime.saltenv().or(loader.top_saltenv.as_deref());
    let mut owners = only_top.map_or_else(|| runtime.environments(), |only| vec![only]);
    owners.sort_by_key(|name| *name != "base");
    loader.prefetch(
        owners.iter().map(|&name| Url { environment: name.into(), path: path() }).collect(),
    );

    let mut sections = IndexMap::new();
    for owner in owners {
        let (renderer, scope) = (loader.renderer(owner)?, loader.scope(owner, "", &path())?);
        let top = renderer.render(&path(), || scope).map_err(|error| anyhow!("{owner}: {error}"));
        let Some(top) = top.map_err(StateError::TopFile)?.filter(|top| !top.is_null()) else {
            continue;
        };
        let applies_to = |name: &str| match runtime.saltenv() {
            Some(only) => name == only,
            None => owner == "base" || owner == name || only_top.is_some(),
        };
        let read =
            read(&top).with_context(|| format!("{owner}: top.sls")).map_err(StateError::TopFile)?;
        for (name, targets) in read.into_iter().filter(|(name, _)| applies_to(name)) {
            sections.entry(name).or_insert(targets);
        }
    }
    Ok(sections)
}

fn read(top: &Value) -> Result<Vec<(String, Map)>> {
    let section = |(name, targets): (&Key, &Value)| {
        ensure!(name != "include", "`include` is not supported in a top file; use Jinja's");
        let targets = targets.as_object().cloned().or(targets.is_null().then(Map::new));
        Ok((
            name.to_string(),
            targets.with_context(|| format!("expected a map of targets under `{name}`"))?,
        ))
    };
    top.as_object().context("expected a map of environments")?.iter().map(section).collect()
}

fn add(
    loader: &SlsLoader,
    (environment, target, lines): (&str, &str, &Value),
    selected: &mut Selected,
) -> Result<()> {
    let lines = match lines {
        Value::Null => &[],
        Value::Array(lines) => lines.as_slice(),
        one => std::slice::from_ref(one),
    };
    let matcher = lines.iter().find_map(|line| line.get("match")).map(python::text);
    if !matches(loader, matcher.as_deref().unwrap_or("compound"), target)? {
        return Ok(());
    }
    let mut choose = |environment: &str, name: &Value| {
        ensure!(name.is_string() || name.is_number(), "expected the name of an SLS");
        selected.entry(environment.into()).or_default().push(python::text(name));
        Ok(())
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
