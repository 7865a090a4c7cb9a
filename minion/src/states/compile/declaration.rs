//! What stands under one id: a function with its arguments, for each of some modules.

use std::fmt;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use brine_common::tree::TreePath;
use brine_wire::value::{Map, Value};

use super::requisites;

/// The SLS that something was written in.
#[derive(Debug)]
pub(in crate::states) struct Origin {
    pub(in crate::states) environment: String,
    pub(in crate::states) sls: String,
    pub(in crate::states) file: TreePath,
}

#[derive(Debug, Clone)]
pub(in crate::states) struct Entry {
    pub(in crate::states) origin: Rc<Origin>,
    /// The chain of SLS names by which it was first included, nearest first.
    pub(super) included_from: Vec<String>,
    pub(in crate::states) declarations: Vec<Declaration>,
}

#[derive(Debug, Clone)]
pub(in crate::states) struct Declaration {
    /// As it was written: the module, with or without the function.
    pub(in crate::states) key: String,
    pub(in crate::states) module: String,
    /// Only an `extend` may leave it out.
    pub(in crate::states) function: Option<String>,
    pub(in crate::states) arguments: Map,
    /// What is amiss with it, and does not stop the run.
    pub(super) warnings: Vec<String>,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.environment, self.file)
    }
}

impl Entry {
    pub(super) fn read(body: &Value, origin: &Rc<Origin>) -> Result<Self> {
        let mut declarations = match body {
            Value::String(key) if key.contains('.') => {
                vec![Declaration::read(key, &Vec::<Value>::new().into())?]
            }
            Value::Object(modules) => {
                let own = modules.iter().filter(|(key, _)| !key.starts_with("__"));
                own.map(|(key, lines)| Declaration::read(key, lines)).collect::<Result<_>>()?
            }
            _ => bail!("expected a state function under it, such as `file.managed:`"),
        };
        for (place, Declaration { module, .. }) in declarations.iter().enumerate() {
            let is_repeated = declarations[..place].iter().any(|other| other.module == *module);
            ensure!(!is_repeated, "it has two states of the module {module}; give each an id");
        }
        // Salt runs those in the older form first.
        declarations.sort_by_key(|declaration| declaration.key.contains('.'));
        Ok(Self { origin: origin.clone(), included_from: Vec::new(), declarations })
    }

    pub(super) fn of_module(&self, module: &str) -> Option<usize> {
        self.declarations.iter().position(|declaration| declaration.module == module)
    }
}

impl Declaration {
    fn read(key: &str, lines: &Value) -> Result<Self> {
        let (module, function) =
            key.split_once('.').map_or((key, None), |(a, b)| (a, Some(b.into())));
        let (arguments, warnings) = Default::default();
        let mut declaration =
            Self { key: key.into(), module: module.into(), function, arguments, warnings };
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
                bail!("a line of `{key}` is not `NAME: VALUE`; it may lack a colon")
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
                    // Of two arguments with one name Salt takes the later, except for these.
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

    /// Adds the members of a list to those of a requisite.
    pub(super) fn append(&mut self, requisite: &str, more: Value) {
        match (self.arguments.get_mut(requisite), more) {
            (Some(Value::Array(own)), Value::Array(more)) => own.extend(more),
            (_, more) => drop(self.arguments.insert(requisite, more)),
        }
    }
}
