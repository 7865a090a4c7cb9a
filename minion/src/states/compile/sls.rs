//! The data of one SLS file, taken apart.

use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use brine_common::python;
use brine_common::render::included_name;
use brine_common::tree::TreePath;
use brine_wire::value::Value;
use indexmap::IndexMap;

use super::Faults;
use super::declaration::{Entry, Origin};

#[derive(Default)]
pub(in crate::states) struct Sls {
    pub(in crate::states) entries: IndexMap<String, Entry>,
    pub(in crate::states) extends: Vec<(String, Entry)>,
    /// Environments, each with an SLS name or a glob of them.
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
    /// What is wrong goes to `faults`, and the rest is still read.
    pub(in crate::states) fn read(
        data: &Value,
        (environment, sls, file): (&str, &str, TreePath),
        faults: &mut Faults,
    ) -> Self {
        let origin = Rc::new(Origin { environment: environment.into(), sls: sls.into(), file });
        let mut read = Self::default();
        let Some(data) = data.as_object() else {
            let is_wrong = python::is_true(data);
            faults.0.extend(
                is_wrong.then(|| format!("{origin}: the file does not render to a map of ids")),
            );
            return read;
        };
        for (key, value) in data.iter().filter(|(key, _)| !key.starts_with("__")) {
            let outcome = read.add(key, value, &origin);
            faults.note(outcome.with_context(|| format!("{origin}: `{key}`")));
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
                self.excludes = list()?.iter().map(Exclusion::read).collect::<Result<_>>()?
            }
            "extend" => {
                for (id, body) in value.as_object().context("it takes a map of ids")? {
                    let entry = Entry::read(body, origin).with_context(|| format!("`{id}`"))?;
                    self.extends.push((id.to_string(), entry));
                }
            }
            id => {
                let entry = Entry::read(value, origin)?;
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
    pub(super) fn read(line: &Value) -> Result<Self> {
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

/// The entry of a map that has just one.
pub(super) fn only_entry(value: &Value) -> Option<(&str, &Value)> {
    let (key, value) = value.as_object().filter(|map| map.len() == 1)?.iter().next()?;
    Some((key, value))
}
