//! The `kmod` states, for kernel modules.

use std::collections::BTreeSet;

use anyhow::Result;
use brine_states::{Outcome, State};
use brine_system::kmod::Module;
use brine_wire::value::Map;
use serde::Deserialize;

use crate::exec::BlockingContext;
use crate::states::table::{Context, states};

states!(Present, Absent);

#[derive(Deserialize)]
struct Present {
    name: String,
    #[serde(default)]
    persist: bool,
    mods: Option<Vec<Module>>,
}

impl State<BlockingContext> for Present {
    const NAME: &str = "kmod.present";
    const HELP: &str =
        "Loads a kernel module, or those in `mods`, and with `persist` also at boot.";

    fn check(&self) -> Result<()> {
        modules(&self.name, &self.mods).map(drop)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let load = |module: &Module| module.load(context.host, self.persist, context.test);
        Ok(for_each(context, &modules(&self.name, &self.mods)?, "loaded", &load))
    }
}

#[derive(Deserialize)]
struct Absent {
    name: String,
    #[serde(default)]
    persist: bool,
    comment: Option<bool>,
    mods: Option<Vec<Module>>,
}

impl State<BlockingContext> for Absent {
    const NAME: &str = "kmod.absent";
    const HELP: &str =
        "Unloads a kernel module, or those in `mods`, and with `persist` also at boot.";

    fn check(&self) -> Result<()> {
        modules(&self.name, &self.mods).map(drop)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let comment = self.comment.unwrap_or(true);
        let remove =
            |module: &Module| module.remove(context.host, self.persist, comment, context.test);
        Ok(for_each(context, &modules(&self.name, &self.mods)?, "removed", &remove))
    }
}

fn modules(name: &str, mods: &Option<Vec<Module>>) -> Result<Vec<Module>> {
    mods.clone().map_or_else(|| Module::try_from(name.to_owned()).map(|module| vec![module]), Ok)
}

/// `apply` returns the modules that it changed. One failure does not stop the others.
fn for_each(
    context: &Context<'_>,
    modules: &[Module],
    done: &str,
    apply: &dyn Fn(&Module) -> Result<BTreeSet<String>>,
) -> Outcome {
    let (mut result, mut comments, mut changes) = (Some(true), Vec::new(), Map::new());
    for module in modules {
        let status = match apply(module) {
            Ok(changed) if changed.is_empty() => format!("is already {done}"),
            Ok(_) if context.test => {
                result = result.filter(|has_succeeded| !has_succeeded);
                format!("would be {done}")
            }
            Ok(changed) => {
                changes.extend(changed.into_iter().map(|name| (name, done.into())));
                format!("was {done}")
            }
            Err(error) => {
                result = Some(false);
                format!("cannot be {done}: {error:#}")
            }
        };
        comments.push(format!("Kernel module {module} {status}"));
    }
    Outcome { result, ..Outcome::changed(comments.join("\n"), changes) }
}
