//! Top files: which SLS files of which environments this minion gets.

use anyhow::{Context, Result, anyhow, bail, ensure};
use brine_common::python;
use brine_common::tree::TreePath;
use brine_wire::value::{Key, Map, Value};
use indexmap::IndexMap;

use super::library::Library;
use crate::functions::Url;

/// Marks an error as a top file's.
#[derive(Debug, thiserror::Error)]
#[error("the top file cannot be used")]
pub(super) struct BadTop;

type Selected = IndexMap<String, Vec<String>>;

pub(super) fn path() -> TreePath {
    TreePath::new("top.sls").expect("a fixed path")
}

/// The SLS names of each environment, in order.
pub(super) fn select(library: &Library) -> Result<Vec<(String, Vec<String>)>> {
    let mut selected = Selected::new();
    for (environment, targets) in sections(library)? {
        for (target, lines) in &targets {
            let under = || format!("under `{target}` of the environment {environment}");
            add(library, (&environment, target, lines), &mut selected)
                .with_context(under)
                .context(BadTop)?;
        }
    }
    Ok(selected.into_iter().collect())
}

/// The targets of each environment. The top file of base speaks for all, and that of another only
/// for itself, where base is silent.
fn sections(library: &Library) -> Result<IndexMap<String, Map>> {
    let (pinned, settings) = (library.pinned(), &library.work.host.config.states);
    let only_top = pinned.saltenv.as_deref().or(settings.state_top_saltenv.as_deref());
    let mut owners =
        only_top.map_or_else(|| pinned.files.environments().collect(), |only| vec![only]);
    owners.sort_by_key(|name| *name != "base");
    library.prefetch(owners.iter().map(|&name| Url { environment: name.into(), path: path() }));

    let mut sections = IndexMap::new();
    for owner in owners {
        let (renderer, scope) = (library.renderer(owner)?, library.scope(owner, "", &path())?);
        let top = renderer.render(&path(), || scope).map_err(|error| anyhow!("{owner}: {error}"));
        let Some(top) = top.context(BadTop)?.filter(|top| !top.is_null()) else { continue };
        let speaks_for = |name: &str| match &pinned.saltenv {
            Some(only) => name == only,
            None => owner == "base" || owner == name || only_top.is_some(),
        };
        let read = read(&top).with_context(|| format!("{owner}: top.sls")).context(BadTop)?;
        for (name, targets) in read.into_iter().filter(|(name, _)| speaks_for(name)) {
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
    library: &Library,
    (environment, target, lines): (&str, &str, &Value),
    selected: &mut Selected,
) -> Result<()> {
    let lines = match lines {
        Value::Null => &[],
        Value::Array(lines) => lines.as_slice(),
        one => std::slice::from_ref(one),
    };
    let matcher = lines.iter().find_map(|line| line.get("match")).map(python::text);
    if !matches(library, matcher.as_deref().unwrap_or("compound"), target)? {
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
                other if library.pinned().files.revision(other).is_some() => choose(other, value)?,
                other => bail!("`{other}` is neither `match` nor an environment"),
            }
        }
    }
    Ok(())
}

fn matches(library: &Library, matcher: &str, target: &str) -> Result<bool> {
    let (function, target) = match matcher {
        "nodegroup" => ("match.compound".into(), format!("N@{target}")),
        _ => (format!("match.{matcher}"), target.to_owned()),
    };
    ensure!(crate::functions::find(&function).is_ok(), "the matcher `{matcher}` is not supported");
    Ok(library.work.call_with(&function, [target.into()], [])?.value == true)
}
