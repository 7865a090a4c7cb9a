//! The `grains` states, which set grains in the grains file.

use anyhow::{Result, bail, ensure};
use brine_runtime::config::OneOrMany;
use brine_runtime::function::Return;
use brine_runtime::python;
use brine_sls::data::find;
use brine_states::{Outcome, State};
use brine_wire::value::{Value, json};
use serde::Deserialize;

use crate::exec::BlockingContext;
use crate::states::table::{Context, states};

states!(Absent, Append, Exists, ListAbsent, ListPresent, Present);

/// A grain, or a key nested in one.
struct Grain<'a> {
    name: &'a str,
    delimiter: Option<&'a str>,
    context: &'a Context<'a>,
}

impl<'a> Grain<'a> {
    fn new(name: &'a str, delimiter: &'a Option<String>, context: &'a Context<'a>) -> Self {
        Self { name, delimiter: delimiter.as_deref(), context }
    }

    fn get(&self) -> Result<Option<Value>> {
        Ok(find(&self.context.grains()?, self.name, self.delimiter).cloned())
    }

    /// A grain that is missing or `None` has no members.
    fn members(&self) -> Result<Vec<Value>> {
        match self.get()? {
            None | Some(Value::Null) => Ok(Vec::new()),
            Some(Value::Array(members)) => Ok(members),
            Some(_) => bail!("the grain {} is not a list", self.name),
        }
    }

    /// Sets the value, or with `None` removes the key. Returns a map with the whole grain.
    fn set(&self, value: Option<Value>, force: bool) -> Result<Value> {
        let destructive = value.is_none();
        let arguments = [
            self.name.into(),
            value.into(),
            force.into(),
            destructive.into(),
            self.delimiter.into(),
        ];
        let Return { mut value, retcode } =
            self.context.host.call_with("grains.set", arguments, [])?;
        // An error in the daemon arrives as text.
        ensure!(retcode == 0, python::text(value.get("comment").unwrap_or(&value)));
        Ok(value["changes"].take())
    }

    /// Like [`set`](Self::set), for a state whose changes are the same in test mode.
    fn change(
        &self,
        value: Option<Value>,
        force: bool,
        done: &str,
        changes: Value,
    ) -> Result<Outcome> {
        if self.context.test {
            return Ok(Outcome::would_change(
                format!("Grain {} would be {done}", self.name),
                changes,
            ));
        }
        self.set(value, force)?;
        Ok(Outcome::changed(format!("Grain {} was {done}", self.name), changes))
    }
}

#[derive(Deserialize)]
struct Present {
    name: String,
    #[serde(default)]
    value: Value,
    delimiter: Option<String>,
    #[serde(default)]
    force: bool,
}

impl State<BlockingContext> for Present {
    const NAME: &str = "grains.present";
    const HELP: &str =
        "Sets a grain, or a nested key such as `a:b`. Replacing a list or a map needs `force`.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let Self { name, value, delimiter, force } = self;
        let grain = Grain::new(&name, &delimiter, context);
        Ok(match grain.get()? {
            Some(old) if old == value => Outcome::unchanged("Grain is already set"),
            Some(_) if context.test => Outcome::would_change(
                format!("Grain {name} is set to be changed"),
                json!({"changed": {(&name): value}}),
            ),
            None if context.test => Outcome::would_change(
                format!("Grain {name} is set to be added"),
                json!({"new": name}),
            ),
            _ => Outcome::changed(format!("Set grain {name}"), grain.set(Some(value), force)?),
        })
    }
}

#[derive(Deserialize)]
struct Absent {
    name: String,
    #[serde(default)]
    destructive: bool,
    delimiter: Option<String>,
    #[serde(default)]
    force: bool,
}

impl State<BlockingContext> for Absent {
    const NAME: &str = "grains.absent";
    const HELP: &str =
        "Sets a grain to None, or with `destructive` removes it. A list or a map needs `force`.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let Self { name, destructive, delimiter, force } = self;
        let grain = Grain::new(&name, &delimiter, context);
        match grain.get()? {
            None => Ok(Outcome::unchanged(format!("Grain {name} does not exist"))),
            Some(_) if destructive => {
                let outcome = grain.change(None, force, "deleted", json!({"deleted": name}))?;
                ensure!(
                    context.test || grain.get()?.is_none(),
                    "the grain {name} comes from the host, and cannot be deleted"
                );
                Ok(outcome)
            }
            Some(Value::Null) => Ok(Outcome::unchanged(format!("Grain {name} is already None"))),
            Some(_) => {
                let changes = json!({"grain": name, "value": null});
                grain.change(Some(Value::Null), force, "set to None", changes)
            }
        }
    }
}

#[derive(Deserialize)]
struct Exists {
    name: String,
    delimiter: Option<String>,
}

impl State<BlockingContext> for Exists {
    const NAME: &str = "grains.exists";
    const HELP: &str = "Fails unless a grain exists.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        Ok(match Grain::new(&self.name, &self.delimiter, context).get()? {
            Some(_) => Outcome::unchanged("Grain exists"),
            None => Outcome::failed("Grain does not exist"),
        })
    }
}

#[derive(Deserialize)]
struct Append {
    name: String,
    value: Value,
    #[serde(default)]
    convert: bool,
    delimiter: Option<String>,
}

impl State<BlockingContext> for Append {
    const NAME: &str = "grains.append";
    const HELP: &str = "Adds a value to an existing grain that is a list. `convert` makes a grain \
        of another kind the first member.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let Self { name, value, convert, delimiter } = self;
        let grain = Grain::new(&name, &delimiter, context);
        let (mut members, was_list) = match grain.get()? {
            None => bail!("the grain {name} does not exist"),
            Some(Value::Array(members)) => (members, true),
            Some(one) if convert => (Vec::from_iter(Some(one).filter(|it| !it.is_null())), false),
            Some(_) => bail!("the grain {name} is not a list; `convert: True` makes it one"),
        };
        let wanted = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
        if !add_missing(&mut members, wanted) && was_list {
            return Ok(Outcome::unchanged(format!("Grain {name} already has the value")));
        }
        grain.change(Some(members.into()), true, "added to", json!({"added": value}))
    }
}

#[derive(Deserialize)]
struct ListPresent {
    name: String,
    value: OneOrMany<Value>,
    delimiter: Option<String>,
}

impl State<BlockingContext> for ListPresent {
    const NAME: &str = "grains.list_present";
    const HELP: &str = "Adds values to a grain that is a list, unless it has them.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let Self { name, value: OneOrMany(wanted), delimiter } = self;
        let grain = Grain::new(&name, &delimiter, context);
        let (old, mut members) = (grain.get()?, grain.members()?);
        Ok(if !add_missing(&mut members, &wanted) && old.is_some() {
            Outcome::unchanged(format!("Grain {name} already has the values"))
        } else if context.test {
            let changes = json!({"new": old.unwrap_or("".into())});
            Outcome::would_change(format!("Grain {name} would be added to"), changes)
        } else {
            let changes = json!({"new": grain.set(Some(members.into()), true)?});
            Outcome::changed(format!("Grain {name} was added to"), changes)
        })
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct ListAbsent(ListPresent);

impl State<BlockingContext> for ListAbsent {
    const NAME: &str = "grains.list_absent";
    const HELP: &str = "Removes values from a grain that is a list.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let ListPresent { name, value: OneOrMany(mut unwanted), delimiter } = self.0;
        let grain = Grain::new(&name, &delimiter, context);
        let mut members = grain.members()?;
        unwanted.retain(|value| members.contains(value));
        if unwanted.is_empty() {
            return Ok(Outcome::unchanged(format!("Grain {name} has none of the values")));
        }
        members.retain(|member| !unwanted.contains(member));
        grain.change(Some(members.into()), true, "shortened", json!({"deleted": unwanted}))
    }
}

/// Returns whether any value was missing.
fn add_missing(members: &mut Vec<Value>, wanted: &[Value]) -> bool {
    let count = members.len();
    for value in wanted {
        if !members.contains(value) {
            members.push(value.clone());
        }
    }
    members.len() > count
}
