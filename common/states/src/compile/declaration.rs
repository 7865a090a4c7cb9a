//! The declarations under one state id: a function and its arguments for each module.

use std::fmt;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use brine_sls::tree::TreePath;
use brine_wire::value::{Map, Value};

use super::requisites::{self, AbsentListen};

/// The SLS file that a declaration comes from.
#[derive(Debug)]
pub(crate) struct Origin {
    pub(crate) environment: String,
    pub(crate) sls: String,
    pub(crate) file: TreePath,
}

#[derive(Debug, Clone)]
pub(crate) struct IdDeclaration {
    pub(crate) origin: Rc<Origin>,
    /// The chain of SLS names by which it was first included, nearest first.
    pub(super) included_from: Vec<String>,
    pub(crate) declarations: Vec<Declaration>,
}

#[derive(Debug, Clone)]
pub(crate) struct Declaration {
    /// The key as written: the module, with or without the function.
    pub(crate) key: String,
    pub(crate) module: String,
    /// `None` only in an `extend`.
    pub(crate) function: Option<String>,
    pub(crate) arguments: Map,
    /// Problems that do not stop the run.
    pub(super) warnings: Vec<String>,
    pub(super) absent_listens: Vec<AbsentListen>,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.environment, self.file)
    }
}

impl IdDeclaration {
    pub(super) fn parse(body: &Value, origin: &Rc<Origin>) -> Result<Self> {
        let mut declarations = match body {
            Value::String(key) if key.contains('.') => {
                vec![Declaration::parse(key, &Vec::<Value>::new().into())?]
            }
            Value::Object(modules) => {
                let declared = modules.iter().filter(|(key, _)| !key.starts_with("__"));
                declared
                    .map(|(key, lines)| Declaration::parse(key, lines))
                    .collect::<Result<_>>()?
            }
            _ => bail!("expected a state function under it, such as `file.managed:`"),
        };
        for (index, Declaration { module, .. }) in declarations.iter().enumerate() {
            let is_repeated = declarations[..index].iter().any(|other| other.module == *module);
            ensure!(!is_repeated, "it has two states of the module {module}; give each an id");
        }
        // Salt first runs the declarations that name the module without the function.
        declarations.sort_by_key(|declaration| declaration.key.contains('.'));
        Ok(Self { origin: origin.clone(), included_from: Vec::new(), declarations })
    }

    pub(super) fn position_of_module(&self, module: &str) -> Option<usize> {
        self.declarations.iter().position(|declaration| declaration.module == module)
    }
}

impl Declaration {
    fn parse(key: &str, lines: &Value) -> Result<Self> {
        let (module, function) =
            key.split_once('.').map_or((key, None), |(a, b)| (a, Some(b.into())));
        let (arguments, warnings, absent_listens) = Default::default();
        let mut declaration = Self {
            key: key.into(),
            module: module.into(),
            function,
            arguments,
            warnings,
            absent_listens,
        };
        let lines = match lines {
            Value::Array(lines) => lines,
            Value::Null => bail!("nothing follows `{key}:`; leave out the colon, or add `[]`"),
            _ => bail!("the arguments of `{key}` are not a list; begin each with `- `"),
        };
        lines.iter().try_for_each(|line| declaration.add(line))?;
        Ok(declaration)
    }

    fn add(&mut self, line: &Value) -> Result<()> {
        let key = &self.key;
        match line {
            Value::String(word) if word.trim().contains(' ') => {
                bail!("a line of `{key}` is not `NAME: VALUE`; a colon may be missing")
            }
            Value::String(word) if self.function.is_some() => {
                bail!("`{key}` has a second function, `{word}`; an argument needs a colon")
            }
            Value::String(function) => self.function = Some(function.clone()),
            Value::Object(arguments) => {
                for (name, value) in arguments {
                    let value = requisites::normalise(name, value)
                        .with_context(|| format!("in `{name}`"))?;
                    ensure!(name != "names" || value.is_array(), "`names` takes a list");
                    // Salt keeps the last of two arguments with the same name, but merges `_in`
                    // requisites.
                    match name.ends_with("_in") && requisites::is_requisite(name) {
                        true => self.append(name, value),
                        false => drop(self.arguments.insert(name.clone(), value)),
                    }
                }
            }
            // A template's loop or condition often leaves an empty line in the list.
            Value::Null => {}
            _ => bail!("a line of `{key}` is not `NAME: VALUE`"),
        }
        Ok(())
    }

    /// Appends a list to a requisite.
    pub(super) fn append(&mut self, requisite: &str, extra: Value) {
        match (self.arguments.get_mut(requisite), extra) {
            (Some(Value::Array(existing)), Value::Array(extra)) => existing.extend(extra),
            (_, extra) => drop(self.arguments.insert(requisite, extra)),
        }
    }
}
