//! The functions that change the text of a file.

use std::marker::PhantomData;

use anyhow::{Result, ensure};
use brine_common::arguments::{self, Keywords, Rest};
use brine_common::{data, python};
use brine_wire::Call;
use brine_wire::value::Value;
use serde::Deserialize;

use crate::filesystem::edits::{self, Block, Edit, Line, Otherwise, Replace};
use crate::filesystem::{Absolute, Backup, Link, Mode, PathLock, TextFile, write_whole};
use crate::functions::{Blocking, HostFunction, Return, Task, Work};

pub(in crate::functions) const SHARED_WITH_STATES: &[HostFunction] = &[
    HostFunction::of::<Blocking<Editing<Line>>>(),
    HostFunction::of::<Blocking<Editing<Replace>>>(),
];

pub(in crate::functions) const FUNCTIONS: &[HostFunction] = functions! {
    /// Makes its further arguments the lines of a file.
    fn write(path: Absolute, args: Rest, kwargs: Keywords) with work {
        let lines = lines(args, kwargs)?;
        let _lock = PathLock::acquire(work, &path, Link::Followed)?;
        write_whole(&path, edits::prepended("", &lines).as_bytes(), Mode::of_new_file().0)?;
        format!("Wrote {} lines to \"{path}\"", lines.len())
    }

    /// Adds its further arguments as lines at the end of a file.
    fn append(path: Absolute, args: Rest, kwargs: Keywords) with work {
        let lines = lines(args, kwargs)?;
        TextFile::open(work, &path)?.append(&lines, false)?;
        format!("Wrote {} lines to \"{path}\"", lines.len())
    }

    /// Adds its further arguments as lines at the start of a file.
    fn prepend(path: Absolute, args: Rest, kwargs: Keywords) with work {
        let (file, lines) = (TextFile::open_or_new(work, &path)?, lines(args, kwargs)?);
        file.save(&edits::prepended(file.text(), &lines), &Backup::NONE, false)?;
        format!("Prepended {} lines to \"{path}\"", lines.len())
    }

    /// Replaces the lines between two markers, and answers with the diff.
    fn blockreplace(
        path: Absolute,
        marker_start: Option<String>,
        marker_end: Option<String>,
        #[serde(default)] content: String,
        #[serde(default)] append_if_not_found: bool,
        #[serde(default)] prepend_if_not_found: bool,
        #[serde(default)] backup: Backup,
        #[serde(default)] dry_run: bool,
        show_changes: Option<bool>,
        #[serde(default)] append_newline: bool,
        insert_before_match: Option<String>,
        insert_after_match: Option<String>,
    ) with work {
        let (before, after) = (insert_before_match.as_deref(), insert_after_match.as_deref());
        let block = Block {
            marker_start: marker_start.as_deref(),
            marker_end: marker_end.as_deref(),
            content: &content,
            append_newline: Some(append_newline),
            otherwise: Otherwise::new(append_if_not_found, prepend_if_not_found, before, after)?,
        };
        let file = TextFile::open(work, &path)?;
        let diff = file.save(&block.applied(file.text())?, &backup, dry_run)?;
        answer(diff.map(|diff| edits::shown(diff, show_changes)))
    }
};

/// Takes the arguments of the state of the same name, with `path` for `name`.
#[derive(Deserialize)]
#[serde(bound = "")]
struct Editing<E> {
    path: String,
    args: Rest,
    #[serde(default)]
    dry_run: bool,
    kwargs: Keywords,
    #[serde(skip)]
    edit: PhantomData<fn() -> E>,
}

impl<E: Edit> Task for Editing<E> {
    const NAME: &'static str = E::NAME;
    const HELP: &'static str = E::HELP;

    fn run(self, work: &Work) -> Result<Return> {
        let args = [Value::from(self.path).into()].into_iter().chain(self.args.0).collect();
        let edit: E =
            arguments::bind(&Call { function: E::NAME.into(), args, kwargs: self.kwargs.0 })?;
        edit.check()?;
        Ok(Return::ok(answer(edit.edit(work, self.dry_run)?)))
    }
}

fn answer(change: Option<Value>) -> Value {
    change.unwrap_or_else(|| "".into())
}

/// The lines are the positional arguments, or a keyword `args`.
fn lines(args: Rest, kwargs: Keywords) -> Result<Vec<String>> {
    let mut lines = Vec::from_iter(args.0.iter().map(data::text));
    for (name, argument) in kwargs.0 {
        ensure!(name == "args", "unknown argument `{name}`; give a line that has `=` in `args`");
        match &argument.value {
            Value::Array(members) => lines.extend(members.iter().map(python::text)),
            _ => lines.push(data::text(&argument)),
        }
    }
    Ok(lines)
}
