//! The full name of a unit: `web.service`, the template `web@.service` or its instance `web@a.service`.

use std::fmt;
use std::ops::Deref;
use std::path::Path;

const TYPES: [&str; 11] = [
    "automount",
    "device",
    "mount",
    "path",
    "scope",
    "service",
    "slice",
    "socket",
    "swap",
    "target",
    "timer",
];

#[derive(Clone, PartialEq)]
pub(super) struct UnitName(String);

impl UnitName {
    /// Appends `.service` if the name has no unit type.
    pub(super) fn new(name: &str) -> Self {
        Self::typed(name).unwrap_or_else(|| Self(format!("{name}.service")))
    }

    pub(super) fn of_file(path: &Path) -> Option<Self> {
        Self::typed(path.file_name()?.to_str()?)
    }

    fn typed(name: &str) -> Option<Self> {
        name.rsplit_once('.').filter(|(_, kind)| TYPES.contains(kind)).map(|_| Self(name.into()))
    }

    /// The name without the type.
    pub(super) fn stem(&self) -> &str {
        self.rsplit_once('.').map_or(self, |(stem, _)| stem)
    }

    /// The name without the instance and the type.
    pub(super) fn prefix(&self) -> &str {
        self.split_once('@').map_or(self.stem(), |(prefix, _)| prefix)
    }

    /// The instance, which is empty for a template.
    pub(super) fn instance(&self) -> Option<&str> {
        self.stem().split_once('@').map(|(_, instance)| instance)
    }

    pub(super) fn is_template(&self) -> bool {
        self.instance() == Some("")
    }

    /// Fills in a template's instance. Any other name is returned unchanged.
    pub(super) fn with_instance(&self, instance: &str) -> Self {
        match self.is_template() {
            true => Self(self.replacen('@', &format!("@{instance}"), 1)),
            false => self.clone(),
        }
    }

    /// This name, and then its template's if it is an instance.
    pub(super) fn and_template(&self) -> impl Iterator<Item = Self> + use<> {
        let instance = self.instance().filter(|instance| !instance.is_empty());
        let template = instance.map(|it| Self(self.replacen(&format!("@{it}"), "@", 1)));
        [self.clone()].into_iter().chain(template)
    }
}

impl Deref for UnitName {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for UnitName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self)
    }
}
