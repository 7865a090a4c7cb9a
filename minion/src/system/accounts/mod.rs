//! Users and groups: read through the name service, and changed by the tools of `shadow`.

pub(crate) mod groups;
pub(crate) mod passwords;
pub(crate) mod users;

use anyhow::{Result, ensure};

use super::{checked_text, spelled};
use crate::functions::{Tool, Work};

checked_text!(
    /// Of a user or a group.
    AccountName,
    |text| spelled(text, "the name of a user or group", r"-_.@$\")
);

checked_text!(
    /// A field of `/etc/passwd`.
    Field,
    |text| one_field(text)
);

/// It does not quote the text, which may be a secret.
pub(crate) fn one_field(text: &str) -> Result<()> {
    ensure!(
        !text.contains(|it: char| it == ':' || it.is_control()),
        "expected one line without `:`"
    );
    Ok(())
}

/// The names in a database of the name service, such as `passwd`.
pub(crate) fn names(work: &Work, database: &str) -> Result<Vec<String>> {
    let table = work.output(Tool::new("getent").arg(database))?;
    let names = table.lines().filter_map(|line| Some(line.split_once(':')?.0.to_owned()));
    let mut names = Vec::from_iter(names);
    names.sort();
    names.dedup();
    Ok(names)
}

/// Runs one of the tools on an account.
fn change(work: &Work, program: &str, flags: &[impl ToString], name: &AccountName) -> Result<()> {
    let tool = Tool::new(program).args(flags.iter().map(ToString::to_string));
    work.output(tool.args(["--", name])).map(drop)
}

fn with_commas(names: &[impl ToString]) -> String {
    Vec::from_iter(names.iter().map(ToString::to_string)).join(",")
}
