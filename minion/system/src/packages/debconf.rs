//! debconf's database, which has the answers to the questions that Debian's packages ask.

use std::path::Path;

use anyhow::{Result, ensure};
use brine_runtime::process::which;

use crate::command::SystemCommand;
use crate::{Exec, check_characters};

/// The types of question, and `seen`, which sets a question's flag. debconf skips any other type
/// with only a warning.
const TYPES: [&str; 9] =
    ["boolean", "multiselect", "note", "password", "seen", "select", "string", "text", "title"];

const READER: &str = "debconf-get-selections";

/// One line of a selections file.
#[derive(PartialEq)]
pub struct Selection {
    pub package: String,
    pub question: String,
    pub kind: String,
    pub value: String,
}

impl Selection {
    /// The errors do not quote `value`, which may be a password.
    pub fn new(package: &str, question: &str, kind: &str, value: &str) -> Result<Self> {
        check_characters(package, "the name of a package", "+-._:")?;
        check_characters(question, "the name of a question", "+-._:/@")?;
        ensure!(
            TYPES.contains(&kind),
            "the type of {question} must be one of {}",
            TYPES.join(", ")
        );
        ensure!(!value.contains(['\n', '\r', '\0']), "the value of {question} must be one line");
        let [package, question, kind, value] = [package, question, kind, value].map(str::to_owned);
        Ok(Self { package, question, kind, value })
    }

    /// Skips comments. The value begins after one separator, so it can begin with a space.
    pub fn parse_all(text: &str) -> Vec<Self> {
        let selection = |line: &str| {
            let (package, rest) = line.trim_start().split_once([' ', '\t'])?;
            let (question, rest) = rest.trim_start().split_once([' ', '\t'])?;
            let rest = rest.trim_start();
            let (kind, value) = rest.split_once([' ', '\t']).unwrap_or((rest, ""));
            let [package, question, kind, value] =
                [package, question, kind, value].map(str::to_owned);
            (!package.starts_with('#')).then_some(Self { package, question, kind, value })
        };
        text.lines().filter_map(selection).collect()
    }

    /// Each selection gets its own process, because a value that ends in `\` would continue on the
    /// next line.
    pub fn set(&self, ctx: &dyn Exec) -> Result<()> {
        let Self { package, question, kind, value } = self;
        let line = format!("{package} {question} {kind} {value}\n");
        ctx.output(SystemCommand::new("debconf-set-selections").stdin(line)).map(drop)
    }
}

/// Whether [`selections`] has the program that it needs.
pub fn is_readable() -> bool {
    which(READER.as_ref()).is_some()
}

pub fn selections(ctx: &dyn Exec) -> Result<Vec<Selection>> {
    ensure!(is_readable(), "{READER} is not installed; it is in the package debconf-utils");
    Ok(Selection::parse_all(&ctx.output(SystemCommand::new(READER).untrimmed())?))
}

/// Sets the selections in a file, or none of them if a line is malformed.
pub fn set_file(ctx: &dyn Exec, path: &Path) -> Result<()> {
    let command = || SystemCommand::new("debconf-set-selections");
    let checked = ctx.run(command().args(["--checkonly", "--"]).arg(path.to_string_lossy()))?;
    // The message quotes the line, or one of its words, which may be part of a password.
    let fault =
        checked.stderr.lines().find(|it| it.starts_with("error:") || it.starts_with("warning:"));
    let line = fault
        .and_then(|it| it.split(" line ").nth(1)?.split(|it: char| !it.is_ascii_digit()).next());
    ensure!(
        line.is_none(),
        "line {} is not `PACKAGE QUESTION TYPE VALUE`",
        line.unwrap_or_default()
    );
    ctx.output(command().arg("--").arg(path.to_string_lossy())).map(drop)
}
