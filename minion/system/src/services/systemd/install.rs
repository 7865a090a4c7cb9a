//! A unit's `[Install]` section, which says what enabling it does. `systemctl` cannot show it.

use std::fs;

use anyhow::{Context, Result};

use super::unit_files;
use super::unit_name::UnitName;

#[derive(Default)]
pub(super) struct Install {
    /// `WantedBy`, `RequiredBy` and `UpheldBy`.
    pub(super) dependents: Vec<UnitName>,
    /// The directories in which every version of systemd links the unit, such as
    /// `multi-user.target.wants`.
    pub(super) link_directories: Vec<String>,
    pub(super) aliases: Vec<UnitName>,
    pub(super) also: Vec<UnitName>,
    pub(super) default_instance: Option<String>,
}

impl Install {
    /// Reads the section from the unit's file and its drop-ins.
    pub(super) fn read(name: &UnitName) -> Result<Self> {
        let mut settings = Vec::new();
        let files = unit_files::definition(name).into_iter().chain(unit_files::drop_ins(name));
        for path in files.filter(|path| path.is_file()) {
            let text =
                fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
            settings.extend(install_section(&String::from_utf8_lossy(&text)));
        }
        let words = |key: &str| {
            let mut words = Vec::new();
            for (_, value) in settings.iter().filter(|(it, _)| it == key) {
                if value.is_empty() && key != "Also" {
                    words.clear();
                }
                words.extend(value.split_whitespace().map(|word| word.trim_matches(['"', '\''])));
            }
            words
        };
        let default_instance = words("DefaultInstance").pop().map(str::to_owned);
        let instance = name.with_instance(default_instance.as_deref().unwrap_or_default());
        let units = |keys: &[&str]| -> Vec<UnitName> {
            let all = keys.iter().flat_map(|key| words(key));
            all.map(|word| UnitName::new(&expand(word, &instance))).collect()
        };
        let directories = |(key, ending)| {
            units(&[key]).into_iter().map(move |dependent| format!("{dependent}.{ending}"))
        };
        let kinds = [("WantedBy", "wants"), ("RequiredBy", "requires")];
        Ok(Self {
            link_directories: kinds.into_iter().flat_map(directories).collect(),
            dependents: units(&["WantedBy", "RequiredBy", "UpheldBy"]),
            aliases: units(&["Alias"]),
            also: units(&["Also"]),
            default_instance,
        })
    }

    /// Whether enabling the unit makes any link to the unit itself.
    pub(super) fn makes_links(&self) -> bool {
        !self.dependents.is_empty() || !self.aliases.is_empty()
    }
}

/// Returns the keys and values of the `[Install]` section, in order.
fn install_section(text: &str) -> Vec<(String, String)> {
    let lines = text.lines().map(str::trim).filter(|line| !line.starts_with(['#', ';']));
    let joined = Vec::from_iter(lines).join("\n").replace("\\\n", " ");
    let (mut section, mut settings) = ("", Vec::new());
    for line in joined.lines() {
        if line.starts_with('[') {
            section = line;
        } else if let Some((key, value)) = line.split_once('=').filter(|_| section == "[Install]") {
            settings.push((key.trim().into(), value.trim().into()));
        }
    }
    settings
}

/// Replaces the specifiers that stand for parts of the unit's name.
fn expand(word: &str, name: &UnitName) -> String {
    let specifiers = [
        ("%n", &**name),
        ("%N", name.stem()),
        ("%p", name.prefix()),
        ("%i", name.instance().unwrap_or_default()),
        ("%j", name.prefix().rsplit('-').next().unwrap_or_default()),
    ];
    specifiers
        .iter()
        .fold(word.into(), |word: String, (specifier, value)| word.replace(specifier, value))
}
