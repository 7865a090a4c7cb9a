//! Parses the rendered data of one SLS file.

use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use brine_runtime::python;
use brine_sls::render::included_name;
use brine_sls::tree::TreePath;
use brine_wire::value::Value;
use indexmap::IndexMap;

use super::declaration::{IdDeclaration, Origin};
use crate::error::CompileErrors;

#[derive(Default)]
pub(crate) struct Sls {
    pub(crate) entries: IndexMap<String, IdDeclaration>,
    pub(crate) extends: Vec<(String, IdDeclaration)>,
    /// Pairs of an environment and an SLS name or glob.
    pub(super) includes: Vec<(String, String)>,
    pub(super) excludes: Vec<Exclusion>,
}

#[derive(Debug)]
pub(super) enum Exclusion {
    Id(String),
    /// A glob.
    Sls(String),
}

impl Sls {
    /// Parses as much as possible, and adds what is invalid to `errors`.
    pub(crate) fn parse(
        data: &Value,
        (environment, sls, file): (&str, &str, TreePath),
        errors: &mut CompileErrors,
    ) -> Self {
        let origin = Rc::new(Origin { environment: environment.into(), sls: sls.into(), file });
        let mut read = Self::default();
        let Some(data) = data.as_object() else {
            let is_invalid = python::is_true(data);
            errors.0.extend(
                is_invalid.then(|| format!("{origin}: the file does not render to a map of ids")),
            );
            return read;
        };
        for (key, value) in data.iter().filter(|(key, _)| !key.starts_with("__")) {
            let outcome = read.add(key, value, &origin);
            errors.record(outcome.with_context(|| format!("{origin}: `{key}`")));
        }
        read
    }

    fn add(&mut self, key: &str, value: &Value, origin: &Rc<Origin>) -> Result<()> {
        let list = || value.as_array().context("it takes a list");
        match key {
            "include" => {
                self.includes =
                    list()?.iter().map(|it| include(it, origin)).collect::<Result<_>>()?
            }
            "exclude" => {
                self.excludes = list()?.iter().map(Exclusion::parse).collect::<Result<_>>()?
            }
            "extend" => {
                for (id, body) in value.as_object().context("it takes a map of ids")? {
                    let entry =
                        IdDeclaration::parse(body, origin).with_context(|| format!("`{id}`"))?;
                    self.extends.push((id.to_string(), entry));
                }
            }
            id => {
                let entry = IdDeclaration::parse(value, origin)?;
                if let Some(bare) = entry.declarations.iter().find(|it| it.function.is_none()) {
                    bail!("`{0}` has no function, such as `{0}.managed`", bare.module);
                }
                self.entries.insert(id.into(), entry);
            }
        }
        Ok(())
    }
}

impl Exclusion {
    pub(super) fn parse(line: &Value) -> Result<Self> {
        match (line, only_entry(line)) {
            (Value::String(sls), _) => Ok(Self::Sls(sls.clone())),
            (_, Some(("sls", sls))) => Ok(Self::Sls(python::text(sls))),
            (_, Some(("id", id))) => Ok(Self::Id(python::text(id))),
            _ => Err(anyhow!("what is excluded must be `sls: NAME` or `id: ID`")),
        }
    }
}

fn include(line: &Value, origin: &Origin) -> Result<(String, String)> {
    let (environment, name) = only_entry(line).unwrap_or((&origin.environment, line));
    ensure!(name.is_string() || name.is_number(), "an include is `NAME` or `ENVIRONMENT: NAME`");
    Ok((environment.into(), included_name(&python::text(name), &origin.file)?))
}

/// Returns the entry of a single-entry map.
pub(super) fn only_entry(value: &Value) -> Option<(&str, &Value)> {
    let (key, value) = value.as_object().filter(|map| map.len() == 1)?.iter().next()?;
    Some((key, value))
}
