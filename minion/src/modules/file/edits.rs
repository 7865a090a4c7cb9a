//! `file.*` functions that edit a file's text.

use std::marker::PhantomData;

use anyhow::{Result, ensure};
use brine_runtime::arguments::{self, Keywords, Rest};
use brine_runtime::function::{Function, Return};
use brine_runtime::python;
use brine_sls::data;
use brine_system::filesystem::edits::{self, Block, Edit, IfMissing, Line, Replace};
use brine_system::filesystem::{
    AbsolutePath, Backup, Mode, PathLock, SymlinkMode, TextFile, write_atomically,
};
use brine_wire::Call;
use brine_wire::value::Value;
use serde::Deserialize;

use crate::exec::{CallContext, functions};

functions! {
    impl Editing<Line>, Editing<Replace>;

    /// Writes its remaining arguments as the lines of a file.
    "file.write"(ctx, path: AbsolutePath, args: Rest, kwargs: Keywords) {
        let lines = lines(args, kwargs)?;
        let _lock = PathLock::acquire(ctx, &path, SymlinkMode::Follow)?;
        write_atomically(&path, edits::prepended("", &lines).as_bytes(), Mode::for_new_file().0)?;
        Ok(format!("Wrote {} lines to \"{path}\"", lines.len()))
    }

    /// Appends its remaining arguments to a file, as lines.
    "file.append"(ctx, path: AbsolutePath, args: Rest, kwargs: Keywords) {
        let lines = lines(args, kwargs)?;
        TextFile::open(ctx, &path)?.append(&lines, false)?;
        Ok(format!("Wrote {} lines to \"{path}\"", lines.len()))
    }

    /// Prepends its remaining arguments to a file, as lines.
    "file.prepend"(ctx, path: AbsolutePath, args: Rest, kwargs: Keywords) {
        let (file, lines) = (TextFile::open_or_new(ctx, &path)?, lines(args, kwargs)?);
        file.save(&edits::prepended(file.text(), &lines), &Backup::NONE, false)?;
        Ok(format!("Prepended {} lines to \"{path}\"", lines.len()))
    }

    /// Replaces the lines between two markers, and returns the diff.
    "file.blockreplace"(
        ctx,
        path: AbsolutePath,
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
    ) {
        let (before, after) = (insert_before_match.as_deref(), insert_after_match.as_deref());
        let block = Block {
            marker_start: marker_start.as_deref(),
            marker_end: marker_end.as_deref(),
            content: &content,
            append_newline: Some(append_newline),
            if_missing: IfMissing::new(append_if_not_found, prepend_if_not_found, before, after)?,
        };
        let file = TextFile::open(ctx, &path)?;
        let diff = file.save(&block.apply_to(file.text())?, &backup, dry_run)?;
        Ok(change_or_empty(diff.map(|diff| edits::reported_diff(diff, show_changes))))
    }
}

/// Exposes an editing state as a function. It takes the state's arguments, with `path` instead of
/// `name`.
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

impl<E: Edit> Function<CallContext, Return> for Editing<E> {
    const NAME: &'static str = E::NAME;
    const HELP: &'static str = E::HELP;

    async fn run(self, ctx: CallContext) -> Result<Return> {
        ctx.blocking(move |ctx| {
            let args = [Value::from(self.path).into()].into_iter().chain(self.args.0).collect();
            let edit: E =
                arguments::bind(&Call { function: E::NAME.into(), args, kwargs: self.kwargs.0 })?;
            edit.check()?;
            Ok(Return::ok(change_or_empty(edit.edit(ctx, self.dry_run)?)))
        })
        .await
    }
}

fn change_or_empty(change: Option<Value>) -> Value {
    change.unwrap_or_else(|| "".into())
}

/// Collects the lines from the positional arguments and the `args` keyword.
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
