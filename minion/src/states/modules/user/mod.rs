//! The `user.present` and `user.absent` states.

mod present;

use anyhow::Result;
use brine_states::{Outcome, State};
use brine_system::accounts::{AccountName, groups, users};
use brine_system::argument_types::Unsupported;
use brine_wire::value::Map;
use serde::Deserialize;

use crate::exec::BlockingContext;
use crate::states::table::{Context, states};

states!(present::Present, Absent);

#[derive(Deserialize)]
struct Absent {
    name: AccountName,
    #[serde(default)]
    purge: bool,
    #[serde(default)]
    force: bool,
    #[serde(default, rename = "local")]
    _local: Unsupported,
}

impl State<BlockingContext> for Absent {
    const NAME: &str = "user.absent";
    const HELP: &str = "Removes a user, and with `purge` its home.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let name = &self.name;
        let Some(user) = users::find(name)? else {
            return Ok(Outcome::unchanged(format!("User {name} is not present")));
        };
        if context.test {
            return Ok(Outcome::would_change(format!("User {name} set for removal"), Map::new()));
        }
        let mut old_groups = users::groups_of(&user)?;
        old_groups.extend(groups::find(name)?.map(|group| group.name));
        let result = users::delete(context.host, name, self.purge, self.force);
        let mut changes = Map::new();
        for group in old_groups {
            if groups::find(&group)?.is_none() {
                changes.insert(format!("{group} group"), "removed".into());
            }
        }
        if users::find(name)?.is_none() {
            changes.insert(name.to_string(), "removed".into());
        }
        Ok(Outcome::from_result(result, format!("Removed user {name}"), changes))
    }
}
