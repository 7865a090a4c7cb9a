//! The `group.present` and `group.absent` states.

use std::collections::BTreeSet;

use anyhow::{Context as _, Result, ensure};
use brine_states::{Outcome, State};
use brine_system::accounts::{AccountName, groups};
use brine_system::argument_types::Unsupported;
use brine_wire::value::{Map, json};
use serde::Deserialize;

use crate::exec::BlockingContext;
use crate::states::table::{Context, states};

states!(Present, Absent);

#[derive(Deserialize)]
struct Present {
    name: AccountName,
    gid: Option<u32>,
    #[serde(default)]
    system: bool,
    #[serde(default)]
    non_unique: bool,
    #[serde(default)]
    addusers: Vec<AccountName>,
    #[serde(default)]
    delusers: Vec<AccountName>,
    members: Option<Vec<AccountName>>,
    #[serde(default, rename = "local")]
    _local: Unsupported,
}

enum Change<'a> {
    Gid(u32),
    Members(&'a [AccountName]),
    /// Adds the user if true, and removes it if false.
    Member(&'a AccountName, bool),
}

impl State<BlockingContext> for Present {
    const NAME: &str = "group.present";
    const HELP: &str = "Adds a group, or sets its gid and members.";

    fn check(&self) -> Result<()> {
        ensure!(
            self.members.is_none() || (self.addusers.is_empty() && self.delusers.is_empty()),
            "`members` cannot be combined with `addusers` or `delusers`"
        );
        let in_both = self.addusers.iter().any(|user| self.delusers.contains(user));
        ensure!(!in_both, "a user cannot be in both `addusers` and `delusers`");
        Ok(())
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (name, ctx) = (&self.name, context.host);
        let is_new = groups::find(name)?.is_none();
        if is_new && context.test {
            return Ok(Outcome::would_change(format!("Group {name} set to be added"), Map::new()));
        } else if is_new {
            groups::add(ctx, name, self.gid, self.system, self.non_unique)?;
        }
        let changes = self.changes()?;
        let listed = Vec::from_iter(changes.iter().map(Change::describe)).join(", ");
        if changes.is_empty() && !is_new {
            return Ok(Outcome::unchanged(format!("Group {name} is present and up to date")));
        } else if context.test {
            return Ok(Outcome::would_change(
                format!("Group {name} would change: {listed}"),
                Map::new(),
            ));
        }
        let before = groups::info(name)?;
        let result = changes.iter().try_for_each(|change| match *change {
            Change::Gid(gid) => groups::set_gid(ctx, name, gid, self.non_unique),
            Change::Members(members) => groups::set_members(ctx, name, members),
            Change::Member(user, is_member) => groups::set_member(ctx, name, user, is_member),
        });
        let after = groups::info(name)?;
        Ok(match result {
            Ok(()) if is_new => Outcome::changed(format!("New group {name} created"), after),
            Ok(()) => Outcome::changed(
                format!("Updated group {name}: {listed}"),
                json!({"Final": "All changes applied successfully"}),
            ),
            Err(error) if !is_new && after == before => return Err(error),
            Err(error) => Outcome::failed(format!("{error:#}")).with_changes(after),
        })
    }
}

impl Present {
    fn changes(&self) -> Result<Vec<Change<'_>>> {
        let group =
            groups::find(&self.name)?.context("the name service does not show the group")?;
        let current = BTreeSet::from_iter(group.mem.iter().map(String::as_str));
        let gid = self.gid.filter(|gid| *gid != group.gid.as_raw());
        let differ = |members: &&[AccountName]| current != members.iter().map(|it| &**it).collect();
        let members = self.members.as_deref().filter(differ);
        let added = self.addusers.iter().map(|user| (user, true));
        let single = added.chain(self.delusers.iter().map(|user| (user, false)));
        let single = single.filter(|(user, is_member)| current.contains(&***user) != *is_member);
        let single = single.map(|(user, is_member)| Change::Member(user, is_member));
        let whole = gid.map(Change::Gid).into_iter().chain(members.map(Change::Members));
        Ok(whole.chain(single).collect())
    }
}

impl Change<'_> {
    fn describe(&self) -> String {
        match self {
            Self::Gid(gid) => format!("gid {gid}"),
            Self::Members(all) => {
                format!("members {:?}", Vec::from_iter(all.iter().map(|it| &**it)))
            }
            Self::Member(user, true) => format!("with {user}"),
            Self::Member(user, false) => format!("without {user}"),
        }
    }
}

#[derive(Deserialize)]
struct Absent {
    name: AccountName,
    #[serde(default, rename = "local")]
    _local: Unsupported,
}

impl State<BlockingContext> for Absent {
    const NAME: &str = "group.absent";
    const HELP: &str = "Removes a group.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let name = &self.name;
        if groups::find(name)?.is_none() {
            return Ok(Outcome::unchanged(format!("Group {name} is not present")));
        } else if context.test {
            return Ok(Outcome::would_change(
                format!("Group {name} is set for removal"),
                Map::new(),
            ));
        }
        groups::delete(context.host, name)?;
        Ok(Outcome::changed(format!("Removed group {name}"), json!({(&**name): ""})))
    }
}
