//! `file.*` functions that edit a file's text.

use anyhow::{Result, ensure};
use brine_matchers::python_regex::{Regex, escape};
use brine_runtime::arguments::{self, Keywords, Rest};
use brine_runtime::function::Return;
use brine_runtime::python;
use brine_sls::data;
use brine_system::command::split_words;
use brine_system::filesystem::edits::{self, Block, Edit, Flags, IfMissing, Line, Replace};
use brine_system::filesystem::{
    AbsolutePath, Backup, Encoding, ExpandedPath, Mode, PathLock, SymlinkMode, TextFile, patch,
    write_atomically,
};
use brine_wire::Call;
use brine_wire::value::Value;

use crate::exec::{BlockingContext, functions};

functions! {
    /// Ensures, inserts, replaces or deletes one line of a file, with the arguments of the state.
    "file.line"(ctx, path: String, args: Rest, #[serde(default)] dry_run: bool, kwargs: Keywords) {
        let args = [Value::from(path).into()].into_iter().chain(args.0).collect();
        let call = Call { function: Line::NAME.into(), args, kwargs: kwargs.0 };
        let edit: Line = arguments::bind(&call)?;
        edit.check()?;
        Ok(change_or_none(edit.edit(ctx, dry_run)?, None))
    }

    /// Replaces what a Python regex matches in a file, and returns the diff. With `search_only` it
    /// returns whether the regex matches. `bufsize` and `preserve_inode` have no effect.
    "file.replace"(
        ctx,
        path: AbsolutePath,
        pattern: String,
        repl: String,
        #[serde(default)] count: usize,
        #[serde(default)] flags: Flags,
        bufsize: Option<Value>,
        #[serde(default)] append_if_not_found: bool,
        #[serde(default)] prepend_if_not_found: bool,
        not_found_content: Option<String>,
        #[serde(default)] backup: Backup,
        #[serde(default)] dry_run: bool,
        #[serde(default)] search_only: bool,
        show_changes: Option<bool>,
        #[serde(default)] ignore_if_missing: bool,
        #[serde(rename = "preserve_inode")] _preserve_inode: Option<bool>,
        #[serde(default)] backslash_literal: bool,
        encoding: Option<Encoding>,
    ) {
        let adds = append_if_not_found || prepend_if_not_found;
        ensure!(!(search_only && adds), "`search_only` cannot append or prepend");
        if ignore_if_missing && !path.try_exists()? {
            return Ok(Value::from(false));
        }
        let edit = Replace {
            name: path, pattern, repl, count, flags, bufsize, append_if_not_found,
            prepend_if_not_found, not_found_content, backup, show_changes, ignore_if_missing,
            backslash_literal, encoding,
        };
        edit.check()?;
        match search_only {
            true => edit.search(ctx).map(Value::from),
            false => Ok(change_or_none(edit.edit(ctx, dry_run)?, show_changes)),
        }
    }

    /// Comments out the lines that start with a match of a regex, and returns the diff or False.
    "file.comment"(
        ctx,
        path: AbsolutePath,
        regex: String,
        char: Option<String>,
        #[serde(default)] backup: Backup,
    ) {
        comment_lines(ctx, &path, &regex, char, true, &backup)
    }

    /// Uncomments the lines that match a regex after `char`, and returns the diff or False.
    "file.uncomment"(
        ctx,
        path: AbsolutePath,
        regex: String,
        char: Option<String>,
        #[serde(default)] backup: Backup,
    ) {
        comment_lines(ctx, &path, &regex, char, false, &backup)
    }

    /// Acts as file.comment, or with `cmnt=False` as file.uncomment.
    "file.comment_line"(
        ctx,
        path: AbsolutePath,
        regex: String,
        char: Option<String>,
        cmnt: Option<bool>,
        #[serde(default)] backup: Backup,
    ) {
        comment_lines(ctx, &path, &regex, char, cmnt != Some(false), &backup)
    }

    /// Applies a patch to a file or a directory. It returns what cmd.run_all does.
    "file.patch"(
        ctx,
        originalfile: AbsolutePath,
        patchfile: ExpandedPath,
        options: Option<String>,
        #[serde(default)] dry_run: bool,
    ) -> Return {
        let mut options = split_words(options.as_deref().unwrap_or_default())?;
        options.extend(dry_run.then(|| "--dry-run".to_owned()));
        let _lock = PathLock::acquire(ctx, &originalfile, SymlinkMode::Follow)?;
        let output = patch::run(ctx, &originalfile, &patchfile, &options)?;
        Ok(Return { value: output.report(), retcode: output.function_retcode })
    }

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
        Ok(change_or_none(diff.map(|diff| edits::reported_diff(diff, show_changes)), show_changes))
    }
}

/// Reports an edit: its diff, or whether there is one if `show_changes` is off.
fn change_or_none(change: Option<Value>, show_changes: Option<bool>) -> Value {
    change.unwrap_or_else(|| if show_changes == Some(false) { false.into() } else { "".into() })
}

/// Returns the diff, or false if no line matches.
fn comment_lines(
    ctx: &BlockingContext,
    path: &AbsolutePath,
    regex: &str,
    prefix: Option<String>,
    comments: bool,
    backup: &Backup,
) -> Result<Value> {
    let prefix = prefix.as_deref().unwrap_or("#");
    let regex = Regex::new(&match comments {
        true => regex.to_owned(),
        false => format!(r"{}\s*(?:{})", escape(prefix), regex.trim_start_matches('^')),
    })?;
    let (file, mut text) = (TextFile::open(ctx, path)?, String::new());
    for line in file.text().split_inclusive('\n') {
        match (regex.matches_at_start(line)?, comments) {
            (true, true) => text.extend([prefix, line]),
            (true, false) => text += line.trim_start_matches(prefix),
            (false, _) => text += line,
        }
    }
    Ok(file.save(&text, backup, false)?.map_or(false.into(), Value::from))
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
