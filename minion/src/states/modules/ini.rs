//! The `ini` states.

use std::path::Path;

use anyhow::Result;
use brine_runtime::python;
use brine_states::{Outcome, State};
use brine_system::argument_types::Utf8Only;
use brine_system::filesystem::AbsolutePath;
use brine_system::ini::{Ini, Separator};
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use crate::exec::BlockingContext;
use crate::states::table::{Context, states};

states!(OptionsPresent, OptionsAbsent, SectionsPresent, SectionsAbsent);

#[derive(Deserialize)]
struct OptionsPresent {
    name: AbsolutePath,
    #[serde(default)]
    sections: Map,
    #[serde(default)]
    separator: Separator,
    #[serde(default)]
    strict: bool,
    #[serde(rename = "encoding")]
    _encoding: Option<Utf8Only>,
    #[serde(default)]
    no_spaces: bool,
}

impl State<BlockingContext> for OptionsPresent {
    const NAME: &str = "ini.options_present";
    const HELP: &str = "Sets options in an INI file. `sections` maps each section to its options. \
        `strict` removes every other option and section.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        edit(&self.name, &self.separator, context, &|ini| {
            let mut changes = json!({});
            // As in Salt, `strict` without any section does not empty the file.
            let existing =
                if self.strict && !self.sections.is_empty() { ini.to_map() } else { Map::new() };
            let removal = |before: &Value| json!({"before": before.clone(), "after": null});
            let (mut removals, empty) = (Vec::new(), Map::new());
            for (name, old) in &existing {
                let wanted = self.sections.get(name);
                let wanted = wanted.map(|it| it.as_object().or(it.is_null().then_some(&empty)));
                match (old.as_object(), wanted) {
                    (Some(options), Some(Some(wanted))) => {
                        for (option, old) in options.iter().filter(|it| !wanted.contains_key(it.0))
                        {
                            ini.remove_option(name, option);
                            removals.push((name, option, removal(old)));
                        }
                    }
                    (None, Some(None)) => {}
                    (Some(_), _) => changes[&**name] = removal(&ini.remove_section(name).into()),
                    (None, _) => changes[&**name] = removal(&ini.remove_option("", name).into()),
                }
            }
            for (name, change) in ini.update(&self.sections, self.no_spaces)? {
                changes[&*name] = change;
            }
            for (section, option, change) in removals {
                changes[&**section][&**option] = change;
            }
            Ok(changes)
        })
    }
}

/// The arguments of the other states.
#[derive(Deserialize)]
struct Arguments {
    name: AbsolutePath,
    #[serde(default)]
    sections: Value,
    #[serde(default)]
    separator: Separator,
    #[serde(rename = "encoding")]
    _encoding: Option<Utf8Only>,
}

#[derive(Deserialize)]
#[serde(transparent)]
struct OptionsAbsent(Arguments);

impl State<BlockingContext> for OptionsAbsent {
    const NAME: &str = "ini.options_absent";
    const HELP: &str = "Removes options from an INI file. `sections` maps each section to a list of \
        options. Any other key is an option that is in no section.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let Arguments { name, sections, separator, .. } = &self.0;
        edit(name, separator, context, &|ini| {
            let mut changes = json!({});
            for section in names(sections) {
                let options = &sections[&*section];
                if options.is_array() || ini.has_section(&section) {
                    for option in names(options) {
                        if let Some(old) = ini.remove_option(&section, &option) {
                            changes[&*section][&*option] = old.into();
                        }
                    }
                } else if let Some(old) = ini.remove_option("", &section) {
                    changes[&*section] = old.into();
                }
            }
            Ok(changes)
        })
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct SectionsPresent(Arguments);

impl State<BlockingContext> for SectionsPresent {
    const NAME: &str = "ini.sections_present";
    const HELP: &str = "Adds the `sections` that an INI file lacks.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let Arguments { name, sections, separator, .. } = &self.0;
        let wanted = Map::from_iter(names(sections).into_iter().map(|name| (name, json!({}))));
        edit(name, separator, context, &|ini| ini.update(&wanted, false).map(Value::from))
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct SectionsAbsent(Arguments);

impl State<BlockingContext> for SectionsAbsent {
    const NAME: &str = "ini.sections_absent";
    const HELP: &str = "Removes `sections` from an INI file, with their options.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let Arguments { name, sections, separator, .. } = &self.0;
        edit(name, separator, context, &|ini| {
            let removed = names(sections)
                .into_iter()
                .filter_map(|it| Some((it.clone(), ini.remove_section(&it)?)));
            Ok(removed.collect())
        })
    }
}

/// The members of a list, the keys of a map, or a single name.
fn names(value: &Value) -> Vec<String> {
    match value {
        Value::Null => Vec::new(),
        Value::Array(members) => members.iter().map(python::text).collect(),
        Value::Object(map) => map.keys().map(ToString::to_string).collect(),
        one => vec![python::text(one)],
    }
}

/// Applies `change`, which returns the map of its changes. As in Salt, test mode reports none.
fn edit(
    path: &Path,
    separator: &Separator,
    context: &Context<'_>,
    change: &dyn Fn(&mut Ini) -> Result<Value>,
) -> Result<Outcome> {
    let mut ini = Ini::open(context.host, path, separator)?;
    let changes = change(&mut ini)?;
    ini.save(context.test)?;
    let (path, changed) = (path.display(), names(&changes).join(", "));
    Ok(match context.test {
        _ if changes == json!({}) => Outcome::unchanged(format!("{path} is in the correct state")),
        true => Outcome::would_change(format!("These would be changed in {path}: {changed}"), ()),
        false => Outcome::changed(format!("{path} was changed"), changes),
    })
}
