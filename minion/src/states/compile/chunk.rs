//! One call of one state function.

use anyhow::{Context, Result, ensure};
use brine_common::python;
use brine_common::tree::TreePath;
use brine_wire::value::{Map, Value};

use super::declaration::{Declaration, Entry};
use super::requisites::normalise;
use super::sls::only_entry;

#[derive(Debug, Clone)]
pub(in crate::states) struct Chunk {
    pub(in crate::states) id: String,
    pub(in crate::states) module: String,
    pub(in crate::states) function: String,
    pub(in crate::states) name: String,
    /// Where its `salt://` files come from.
    pub(in crate::states) environment: String,
    pub(in crate::states) sls: String,
    pub(in crate::states) file: TreePath,
    /// All of them, with `name`, the requisites and the others that states share.
    pub(in crate::states) arguments: Map,
    pub(in crate::states) warnings: Vec<String>,
    pub(super) included_from: Vec<String>,
    /// Its place among the `names` of its declaration, from 1, or else 0.
    pub(super) among_names: usize,
}

impl Chunk {
    /// One for each of a declaration's `names`, or else one.
    pub(in crate::states) fn all_of(
        id: &str,
        entry: &Entry,
        declaration: &Declaration,
    ) -> Result<Vec<Self>> {
        let mut shared = declaration.arguments.clone();
        let names = shared.remove("names");
        let chunk = |among_names, mut arguments: Map| {
            let name = arguments.get("name").filter(|name| !name.is_null());
            ensure!(
                !name.is_some_and(|it| it.is_array() || it.is_object()),
                "a name must be text; for several, use `names`"
            );
            let name = name.map_or_else(|| id.into(), python::text);
            arguments.insert("name", name.clone().into());
            let environment = arguments.remove("saltenv").filter(|it| !it.is_null());
            Ok(Self {
                id: id.into(),
                module: declaration.module.clone(),
                function: declaration.function.clone().unwrap_or_default(),
                name,
                environment: environment
                    .map_or_else(|| entry.origin.environment.clone(), |it| python::text(&it)),
                sls: entry.origin.sls.clone(),
                file: entry.origin.file.clone(),
                arguments,
                warnings: declaration.warnings.clone(),
                included_from: entry.included_from.clone(),
                among_names,
            })
        };
        let Some(names) = names.as_ref().and_then(Value::as_array).filter(|all| !all.is_empty())
        else {
            return Ok(vec![chunk(0, shared)?]);
        };
        let mut chunks = Vec::<Self>::new();
        for line in names {
            let next =
                chunk(chunks.len() + 1, with_name(shared.clone(), line).context("in `names`")?)?;
            if chunks.iter().all(|other| other.name != next.name) {
                chunks.push(next);
            }
        }
        Ok(chunks)
    }

    /// Such as `file.managed`.
    pub(in crate::states) fn full_function(&self) -> String {
        format!("{}.{}", self.module, self.function)
    }

    /// The key of its result.
    pub(in crate::states) fn tag(&self) -> String {
        [&*self.module, &self.id, &self.name, &self.function].join("_|-")
    }

    /// What its reaction to `listen` is reported as.
    pub(in crate::states) fn as_listener(&self) -> Self {
        Self { id: format!("listener_{}", self.id), function: "mod_watch".into(), ..self.clone() }
    }

    /// For an error.
    pub(in crate::states) fn place(&self) -> String {
        format!("{}: {}: `{}`", self.environment, self.file, self.id)
    }

    pub(super) fn show(&self) -> Value {
        let own = [
            ("state", &self.module),
            ("fun", &self.function),
            ("__id__", &self.id),
            ("__sls__", &self.sls),
            ("__env__", &self.environment),
        ];
        let own = own.map(|(key, text)| (key.into(), Value::from(text.as_str())));
        own.into_iter().chain(self.arguments.clone()).collect()
    }
}

/// A line of `names` is a name, or a name with arguments of its own.
fn with_name(mut arguments: Map, line: &Value) -> Result<Map> {
    let Some((name, lines)) = only_entry(line) else {
        arguments.insert("name", line.clone());
        return Ok(arguments);
    };
    arguments.insert("name", name.into());
    for line in lines.as_array().context("the arguments of a name are not a list")? {
        for (name, value) in line.as_object().context("an argument is not `NAME: VALUE`")? {
            arguments.insert(name.clone(), normalise(name, value)?);
        }
    }
    Ok(arguments)
}
