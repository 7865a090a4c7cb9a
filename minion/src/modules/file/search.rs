//! `file.*` functions that search the text of files.

use anyhow::ensure;
use brine_matchers::Pattern;
use brine_matchers::python_regex::Regex;
use brine_runtime::arguments::Rest;
use brine_runtime::function::Return;
use brine_sls::data;
use brine_system::Exec;
use brine_system::command::{SystemCommand, split_words};
use brine_system::filesystem::edits::Flags;
use brine_system::filesystem::{ExpandedPath, expand_glob};
use brine_wire::value::Value;

use super::text;
use crate::exec::functions;

functions! {
    /// Returns whether a Python regex matches anywhere in a file.
    "file.search"(
        _,
        path: ExpandedPath,
        pattern: String,
        #[serde(default)] flags: Flags,
        #[serde(rename = "bufsize")] _bufsize: Option<Value>,
        #[serde(default)] ignore_if_missing: bool,
        #[serde(default)] multiline: bool,
    ) {
        let regex = flags.or_multiline(multiline).compile(&pattern)?;
        Ok((path.exists() || !ignore_if_missing) && regex.is_match(&text(&path)?)?)
    }

    /// Returns whether a file exists and contains a string.
    "file.contains"(_, path: ExpandedPath, #[serde(rename = "text")] wanted: String) {
        Ok(path.exists() && text(&path)?.contains(wanted.trim()))
    }

    /// Returns whether a Python regex matches in a line of a file, after any of the characters in
    /// `lchar` at its start.
    "file.contains_regex"(_, path: ExpandedPath, regex: String, lchar: Option<String>) {
        let (regex, skipped) = (Regex::new(&regex)?, lchar.unwrap_or_default());
        let text = if path.is_file() { text(&path)? } else { String::new() };
        for line in text.split_inclusive('\n') {
            if regex.is_match(line.trim_start_matches(|c| skipped.contains(c)))? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Returns whether a glob matches the whole text of a file.
    "file.contains_glob"(_, path: ExpandedPath, glob_expr: String) {
        Ok(path.is_file() && Pattern::glob(&glob_expr).matches(&text(&path)?)?)
    }

    /// Runs grep on the files that a glob matches, with the remaining arguments as its options. It
    /// returns what cmd.run_all does.
    "file.grep"(ctx, path: ExpandedPath, pattern: String, args: Rest) -> Return {
        let mut grep = SystemCommand::new("grep").arg(format!("--regexp={pattern}"));
        for option in args.0.iter().map(data::text) {
            let words = split_words(&option)?;
            ensure!(words.len() < 2, "give each word of {option:?} as an argument of its own");
            grep = grep.args(words);
        }
        let mut paths = expand_glob(&path)?;
        if paths.is_empty() {
            paths.push(path.to_path_buf());
        }
        let output = ctx.run(grep.arg("--").args(paths.iter().map(|it| it.to_string_lossy())))?;
        Ok(Return { value: output.report(), retcode: output.function_retcode })
    }
}
