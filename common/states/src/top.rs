//! Evaluates top files to select this minion's SLS files in each environment.

use anyhow::{Context, Result, anyhow, bail, ensure};
use brine_runtime::python;
pub(crate) use brine_sls::top::path;
use brine_sls::top::{self, DEFAULT_MATCHER, sls_name};
use brine_wire::value::{Map, Value};
use indexmap::IndexMap;

use crate::context::RunInputs;
use crate::error::StateError;
use crate::loader::SlsLoader;
use crate::url::Url;

type Selected = IndexMap<String, Vec<String>>;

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
        let Some(top) = top.map_err(StateError::TopFile)? else { continue };
        let applies_to = |name: &str| match runtime.saltenv() {
            Some(only) => name == only,
            None => owner == "base" || owner == name || only_top.is_some(),
        };
        let read: Vec<_> = top::sections(&top)
            .and_then(Iterator::collect)
            .with_context(|| format!("{owner}: top.sls"))
            .map_err(StateError::TopFile)?;
        for section in read.into_iter().filter(|section| applies_to(section.environment)) {
            let targets = section.targets.into_iter().map(|(key, lines)| (key, lines.clone()));
            sections.entry(section.environment.to_owned()).or_insert_with(|| targets.collect());
        }
    }
    Ok(sections)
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
    if !matches(loader, matcher.as_deref().unwrap_or(DEFAULT_MATCHER), target)? {
        return Ok(());
    }
    let mut choose = |environment: &str, name: &Value| {
        sls_name(name).map(|name| selected.entry(environment.into()).or_default().push(name))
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
