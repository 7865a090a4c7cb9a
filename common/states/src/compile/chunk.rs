//! A low-state chunk: one call of one state function.

use anyhow::{Context, Result, ensure};
use brine_runtime::python;
use brine_sls::tree::TreePath;
use brine_wire::value::{Map, Value};

use super::declaration::{Declaration, IdDeclaration};
use super::requisites::{AbsentListen, normalise};
use super::sls::only_entry;

#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct Chunk {
    pub id: String,
    pub module: String,
    pub function: String,
    pub name: String,
    /// The environment that its `salt://` files come from.
    pub environment: String,
    /// Whether the state has a `saltenv` of its own.
    #[serde(default)]
    pub names_environment: bool,
    pub sls: String,
    pub file: TreePath,
    /// All arguments, including `name`, the requisites and those common to all states.
    pub arguments: Map,
    pub warnings: Vec<String>,
    pub(crate) absent_listens: Vec<AbsentListen>,
    pub(super) included_from: Vec<String>,
    /// The 1-based position in the declaration's `names`, or 0 if it has none.
    pub(super) name_index: usize,
}

impl Chunk {
    /// Expands a declaration into one chunk for each of its `names`, or a single chunk if it has
    /// none.
    pub(crate) fn expand(
        id: &str,
        entry: &IdDeclaration,
        declaration: &Declaration,
    ) -> Result<Vec<Self>> {
        let mut shared = declaration.arguments.clone();
        let names = shared.remove("names");
        let chunk = |name_index, mut arguments: Map| {
            let name = arguments.get("name").filter(|name| !name.is_null());
            ensure!(
                !name.is_some_and(|it| it.is_array() || it.is_object()),
                "a name must be text; for several, use `names`"
            );
            let name = name.map_or_else(|| id.into(), python::text);
            arguments.insert("name", name.clone().into());
            let environments = ["saltenv", "__env__"].map(|key| arguments.remove(key));
            let environment = environments.into_iter().flatten().find(|it| !it.is_null());
            Ok(Self {
                id: id.into(),
                module: declaration.module.clone(),
                function: declaration.function.clone().unwrap_or_default(),
                name,
                names_environment: environment.is_some(),
                environment: environment
                    .map_or_else(|| entry.origin.environment.clone(), |it| python::text(&it)),
                sls: entry.origin.sls.clone(),
                file: entry.origin.file.clone(),
                arguments,
                warnings: declaration.warnings.clone(),
                absent_listens: declaration.absent_listens.clone(),
                included_from: entry.included_from.clone(),
                name_index,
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

    /// The function with its module, such as `file.managed`.
    pub fn full_function(&self) -> String {
        format!("{}.{}", self.module, self.function)
    }

    /// Whether an argument is given and true.
    pub fn has_flag(&self, argument: &str) -> bool {
        python::is_true(&self.arguments[argument])
    }

    /// The key of this chunk's result in the run's return.
    pub fn tag(&self) -> String {
        [&*self.module, &self.id, &self.name, &self.function].join("_|-")
    }

    /// The chunk under which a `mod_watch` triggered by `listen` is reported.
    pub(crate) fn as_listener(&self) -> Self {
        Self { id: format!("listener_{}", self.id), function: "mod_watch".into(), ..self.clone() }
    }

    /// The environment, file and id, for error messages.
    pub fn location(&self) -> String {
        format!("{}: {}: `{}`", self.environment, self.file, self.id)
    }

    /// The chunk as `state.show_lowstate` shows it.
    pub fn to_low_data(&self) -> Value {
        let metadata = [
            ("state", &self.module),
            ("fun", &self.function),
            ("__id__", &self.id),
            ("__sls__", &self.sls),
            ("__env__", &self.environment),
        ];
        let metadata = metadata.map(|(key, text)| (key.into(), Value::from(text.as_str())));
        metadata.into_iter().chain(self.arguments.clone()).collect()
    }
}

/// Applies one item of `names`, which is a name, or a name with its own arguments.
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
