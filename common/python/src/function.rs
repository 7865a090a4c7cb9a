//! The kinds of Python modules, and the descriptions of their functions.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Modules,
    States,
    Grains,
    Utils,
    Beacons,
    Runners,
    Pillar,
}

impl Kind {
    /// The directory of a file tree that holds this kind, such as `_modules`.
    pub fn directory(self) -> &'static str {
        match self {
            Self::Modules => "_modules",
            Self::States => "_states",
            Self::Grains => "_grains",
            Self::Utils => "_utils",
            Self::Beacons => "_beacons",
            Self::Runners => "_runners",
            Self::Pillar => "_pillar",
        }
    }

    /// The kind's name in Salt, such as `modules`.
    pub fn name(self) -> &'static str {
        &self.directory()[1..]
    }
}

/// Where a Python function comes from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    /// The file tree.
    Custom,
    /// The Salt that is installed in the worker's Python.
    Salt,
}

#[derive(Debug, Clone, Deserialize)]
pub struct Function {
    /// Such as `postgres.user_list`.
    pub name: String,
    pub origin: Origin,
    /// The docstring, as it is written. It may be empty.
    pub doc: String,
    /// Without `*args` and `**kwargs`.
    pub parameters: Vec<Parameter>,
    /// The name of its `*args`.
    pub varargs: Option<String>,
    /// The name of its `**kwargs`.
    pub kwargs: Option<String>,
    /// Which of `mod_watch`, `mod_init`, `mod_aggregate` and `mod_beacon` a state's module has, or
    /// which of `validate` and `close` a beacon's has.
    pub hooks: Vec<String>,
    /// The output format that its module's `__outputter__` names.
    pub outputter: Option<String>,
    /// Why it cannot run on this host. Only
    /// [`describe_declared`](crate::Session::describe_declared) sets it.
    #[serde(default)]
    pub unavailable: Option<String>,
}

#[derive(Debug, Clone, Deserialize)]
pub struct Parameter {
    pub name: String,
    pub is_required: bool,
    /// Null if it is required. A default that is not data is its `repr`.
    pub default: brine_wire::value::Value,
}
