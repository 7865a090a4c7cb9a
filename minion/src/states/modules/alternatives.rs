//! The `alternatives` states.

use anyhow::{Result, ensure};
use brine_states::{Outcome, State};
use brine_system::alternatives::{Group, Location};
use brine_wire::value::json;
use serde::Deserialize;

use super::outcome::change;
use crate::exec::BlockingContext;
use crate::states::table::{Context, states};

states!(Install, Remove, Auto, Set);

#[derive(Deserialize)]
struct Install {
    name: Group,
    link: Location,
    path: Location,
    priority: i32,
}

impl State<BlockingContext> for Install {
    const NAME: &str = "alternatives.install";
    const HELP: &str = "Adds `path` to a group of alternatives.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let Self { name, link, path, priority } = self;
        if name.has_choice(context.host, &path)? {
            return Ok(Outcome::unchanged(format!(
                "{} is already registered",
                subject(&name, &path)
            )));
        }
        change(context, &subject(&name, &path), "registered", &|| {
            name.install(context.host, &link, &path, priority)?;
            Ok(json!({"name": &*name, "link": &*link, "path": &*path, "priority": priority}))
        })
    }
}

#[derive(Deserialize)]
struct Remove {
    name: Group,
    path: Location,
}

impl State<BlockingContext> for Remove {
    const NAME: &str = "alternatives.remove";
    const HELP: &str = "Removes `path` from a group of alternatives.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let Self { name, path } = self;
        // dpkg does not display a choice whose file is gone, even if the link still leads to it.
        if !name.has_choice(context.host, &path)? && name.current().as_deref() != Some(&*path) {
            return Ok(Outcome::unchanged(format!("{} is already absent", subject(&name, &path))));
        }
        change(context, &subject(&name, &path), "removed", &|| {
            name.remove(context.host, &path).map(|_| json!({"path": name.current()}))
        })
    }
}

#[derive(Deserialize)]
struct Auto {
    name: Group,
}

impl State<BlockingContext> for Auto {
    const NAME: &str = "alternatives.auto";
    const HELP: &str = "Makes a group of alternatives use the choice with the highest priority.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let name = &self.name;
        if name.is_automatic(context.host)? {
            return Ok(Outcome::unchanged(format!("{name} is already in auto mode")));
        }
        change(context, name, "put in auto mode", &|| {
            name.set_automatic(context.host).map(|output| json!({"result": output}))
        })
    }
}

#[derive(Deserialize)]
struct Set {
    name: Group,
    path: Location,
}

impl State<BlockingContext> for Set {
    const NAME: &str = "alternatives.set";
    const HELP: &str = "Makes a group of alternatives use `path`.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let Self { name, path } = self;
        let subject = subject(&name, &path);
        if name.current().as_deref() == Some(&*path) {
            return Ok(Outcome::unchanged(format!("{subject} is already selected")));
        }
        change(context, &subject, "selected", &|| {
            ensure!(name.has_choice(context.host, &path)?, "{subject} is not registered");
            name.set(context.host, &path).map(|_| json!({"path": &*path}))
        })
    }
}

fn subject(name: &Group, path: &Location) -> String {
    format!("Alternative {path} for {name}")
}
