//! Users and groups. They are read through the name service (NSS), and changed with the shadow
//! utilities.

pub mod groups;
pub mod passwords;
pub mod users;

use anyhow::{Result, ensure};

use super::{check_characters, checked_text};
use crate::Exec;
use crate::command::SystemCommand;

checked_text!(
    /// The name of a user or a group.
    AccountName,
    |text| check_characters(text, "the name of a user or group", r"-_.@$\")
);

checked_text!(
    /// A field of `/etc/passwd`.
    Field,
    |text| check_field(text)
);

/// Checks that `text` is valid as one field of `/etc/passwd` or `/etc/shadow`. The error omits the
/// text, which may be a secret.
pub fn check_field(text: &str) -> Result<()> {
    ensure!(
        !text.contains(|it: char| it == ':' || it.is_control()),
        "expected one line without `:`"
    );
    Ok(())
}

/// Lists the names in a name service database, such as `passwd`.
pub fn names(ctx: &dyn Exec, database: &str) -> Result<Vec<String>> {
    let table = ctx.output(SystemCommand::new("getent").arg(database))?;
    let names = table.lines().filter_map(|line| Some(line.split_once(':')?.0.to_owned()));
    let mut names = Vec::from_iter(names);
    names.sort();
    names.dedup();
    Ok(names)
}

/// Runs a shadow utility, such as `usermod`, on an account.
fn run_account_tool(
    ctx: &dyn Exec,
    program: &str,
    flags: &[impl ToString],
    name: &AccountName,
) -> Result<()> {
    let command = SystemCommand::new(program).args(flags.iter().map(ToString::to_string));
    ctx.output(command.args(["--", name])).map(drop)
}

fn join_with_commas(names: &[impl ToString]) -> String {
    Vec::from_iter(names.iter().map(ToString::to_string)).join(",")
}
