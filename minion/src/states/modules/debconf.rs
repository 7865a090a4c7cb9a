//! The `debconf.set` and `debconf.set_file` states.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context as _, Result, ensure};
use brine_runtime::python;
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::filesystem::TemporaryDirectory;
use brine_system::packages::boolean;
use brine_system::packages::debconf::{self, Selection};
use brine_wire::value::{Map, Value};
use serde::Deserialize;

use super::pkg::fetch;
use crate::exec::BlockingContext;
use crate::states::table::{Context, states};

states!(Set, SetFile);

/// The current answers. In test mode there are none if debconf-utils is missing, because an earlier
/// state would install it.
fn current(context: &Context<'_>) -> Result<Vec<Selection>> {
    if context.test && !debconf::is_readable() {
        return Ok(Vec::new());
    }
    debconf::selections(context.host)
}

#[derive(Deserialize)]
struct Set {
    name: String,
    data: BTreeMap<String, Answer>,
}

#[derive(Deserialize)]
struct Answer {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    value: Value,
}

impl Set {
    fn selections(&self) -> Result<Vec<Selection>> {
        let selection = |(question, Answer { kind, value }): (&String, &Answer)| {
            let text = match value {
                _ if kind == "boolean" || kind == "seen" => boolean(value)
                    .with_context(|| format!("the value of {question} must be true or false"))?
                    .to_string(),
                Value::Null => String::new(),
                Value::Array(choices) => {
                    Vec::from_iter(choices.iter().map(python::text)).join(", ")
                }
                _ => python::text(value),
            };
            Selection::new(&self.name, question, kind, &text)
        };
        self.data.iter().map(selection).collect()
    }
}

impl State<BlockingContext> for Set {
    const NAME: &str = "debconf.set";
    const HELP: &str = "Answers the questions of the package `name`. `data` has a `type` and a \
        `value` for each.";
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredExcept(&[]);

    fn check(&self) -> Result<()> {
        self.selections().map(drop)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (mut pending, current) = (self.selections()?, current(context)?);
        pending.retain(|it| !current.contains(it));
        if pending.is_empty() {
            return Ok(Outcome::unchanged("The questions already have these answers"));
        }
        let mut changes = Map::new();
        let result = pending.iter().try_for_each(|it| {
            let mut shown =
                if it.kind == "password" { "(password hidden)" } else { &it.value }.to_owned();
            match context.test {
                true => shown.insert_str(0, "New value: "),
                false => it.set(context.host)?,
            }
            changes.insert(&it.question, shown.into());
            Ok(())
        });
        Ok(match context.test {
            true => Outcome::would_change("The answers would be set", changes),
            false => Outcome::from_result(result, "Set the answers".into(), changes),
        })
    }
}

#[derive(Deserialize)]
struct SetFile {
    #[serde(rename = "name")]
    _name: String,
    source: String,
    template: Option<String>,
    #[serde(default)]
    context: BTreeMap<String, Value>,
    #[serde(default)]
    defaults: BTreeMap<String, Value>,
}

impl State<BlockingContext> for SetFile {
    const NAME: &str = "debconf.set_file";
    const HELP: &str = "Sets the answers in the file `source`, whose lines are `PACKAGE QUESTION \
        TYPE VALUE`. Further arguments are variables of the template.";
    const EXTRA: ExtraArguments = ExtraArguments::PassedExcept(&[]);

    fn check(&self) -> Result<()> {
        ensure!(self.template.as_ref().is_none_or(|it| it == "jinja"), "`template` must be jinja");
        Ok(())
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let directory = TemporaryDirectory::new()?;
        let file = directory.path().join("selections");
        fetch(context, &self.source, &file)?;
        let mut text = String::from_utf8_lossy(&fs::read(&file)?).into_owned();
        if self.template.is_some() {
            let variables = context.extra.iter().cloned().chain(self.defaults).chain(self.context);
            let variables = Map::from_iter(variables);
            text = match self.source.starts_with("salt://") {
                true => context.render(&self.source, &variables)?.context("the source is gone")?,
                false => context.render_text("source", &text, &variables)?,
            };
        }
        // debconf would read a byte order mark as part of the first package's name.
        let plain = text.trim_start_matches('\u{feff}');
        if self.template.is_some() || plain != text {
            fs::write(&file, plain)?;
        }
        let (wanted, current) = (Selection::parse_all(plain), current(context)?);
        if !wanted.is_empty() && wanted.iter().all(|it| current.contains(it)) {
            return Ok(Outcome::unchanged("The questions already have these answers"));
        } else if context.test {
            return Ok(Outcome::would_change("The answers would be set", Map::new()));
        }
        debconf::set_file(context.host, &file)?;
        Ok(Outcome::changed("Set the answers", Map::new()))
    }
}
