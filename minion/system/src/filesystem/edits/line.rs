//! The `file.line` edit.

use anyhow::{Context, Result, bail, ensure};
use brine_matchers::python_regex::Regex;
use brine_runtime::python;
use brine_sls::tree::Content;
use brine_wire::value::Value;
use serde::Deserialize;

use super::{Edit, reported_diff};
use crate::Exec;
use crate::filesystem::{AbsolutePath, Access, Backup, Mode, PathAt, SymlinkMode, TextFile};

#[derive(Deserialize)]
pub struct Line {
    name: AbsolutePath,
    content: Option<String>,
    #[serde(rename = "match")]
    pattern: Option<String>,
    mode: Action,
    location: Option<Location>,
    before: Option<String>,
    after: Option<String>,
    show_changes: Option<bool>,
    #[serde(default)]
    backup: Value,
    #[serde(default)]
    quiet: bool,
    indent: Option<bool>,
    #[serde(default)]
    create: bool,
    user: Option<String>,
    group: Option<String>,
    file_mode: Option<Mode>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Action {
    Ensure,
    Insert,
    Replace,
    Delete,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Location {
    Start,
    End,
}

impl Edit for Line {
    const NAME: &str = "file.line";
    const HELP: &str = "Ensures, inserts, replaces or deletes one line of a file.";

    fn name(&self) -> &AbsolutePath {
        &self.name
    }

    fn check(&self) -> Result<()> {
        ensure!(self.content.is_some() || self.mode == Action::Delete, "`content` is missing");
        for (argument, pattern) in [("before", &self.before), ("after", &self.after)] {
            let is_used = self.location.is_none() || self.mode == Action::Ensure;
            if is_used && matches!(self.mode, Action::Ensure | Action::Insert) {
                anchor(&[], argument, pattern.as_deref())?;
            }
        }
        if matches!(self.mode, Action::Replace | Action::Delete) {
            matching(&[], self.pattern.as_deref()).context("argument `match`")?;
        }
        let has_anchor = self.before.is_some() || self.after.is_some();
        match self.mode {
            Action::Ensure if !has_anchor => bail!("`mode: ensure` needs `before` or `after`"),
            Action::Insert if !has_anchor && self.location.is_none() => {
                bail!("`mode: insert` needs `location`, `before` or `after`")
            }
            _ => Ok(()),
        }
    }

    fn edit(&self, ctx: &dyn Exec, dry_run: bool) -> Result<Option<Value>> {
        let file = TextFile::open_or_new(ctx, &self.name)?;
        if !file.exists() && !self.create {
            ensure!(self.quiet, "{} does not exist", self.name);
            return Ok(None);
        }
        let text = self.apply_to(file.text())?;
        let access = Access::new(self.user.as_deref(), self.group.as_deref(), self.file_mode)?;
        let access_change = match PathAt::existing(&self.name, SymlinkMode::Follow)? {
            Some((_, status)) if access.changes(&status).is_empty() => None,
            Some((path_at, _)) => {
                (!dry_run).then(|| access.apply(&path_at)).transpose()?;
                Some("New owner or mode")
            }
            None => {
                let empty = Content::Bytes([].into());
                let create =
                    || PathAt::resolve(&self.name, SymlinkMode::Follow)?.write(&empty, &access);
                (!dry_run).then(create).transpose()?;
                Some("New file")
            }
        };
        let stamp = || jiff::Timestamp::now().strftime(".%Y-%m-%d-%H-%M-%S").to_string();
        let diff = file.save(&text, &Backup(python::is_true(&self.backup).then(stamp)), dry_run)?;
        Ok(diff
            .or(access_change.map(String::from))
            .map(|diff| reported_diff(diff, self.show_changes)))
    }
}

impl Line {
    fn apply_to(&self, text: &str) -> Result<String> {
        // As in Salt, a final newline is followed by an empty line.
        let mut lines = Vec::from_iter(text.split_inclusive('\n').map(String::from));
        lines.extend(text.ends_with('\n').then(String::new));

        match (self.mode, self.location) {
            (Action::Delete | Action::Replace, _) => {
                let has_anchor = self.before.is_some() || self.after.is_some();
                let content = self.content.as_deref().filter(|_| !has_anchor);
                let pattern = self.pattern.as_deref().filter(|it| !it.is_empty()).or(content);
                if let Some(&first) = matching(&lines, pattern)?.first() {
                    let found = lines[first].clone();
                    match self.mode {
                        Action::Delete => lines.retain(|line| *line != found),
                        _ => lines[first] = self.indented_like(&found),
                    }
                }
            }
            (Action::Insert, Some(Location::Start)) => {
                lines.insert(0, self.content().trim_end().to_owned() + "\n");
            }
            (Action::Insert, Some(Location::End)) => {
                lines.pop_if(|last| last.is_empty());
                lines.push(lines.last().map_or(self.content().into(), |it| self.indented_like(it)));
            }
            _ => self.insert_at_anchors(&mut lines)?,
        }
        let last = lines.pop().unwrap_or_default();
        let terminated = |line: String| match line.ends_with('\n') {
            true => line,
            false => line.trim_end().to_owned() + "\n",
        };
        let mut new = String::from_iter(lines.into_iter().map(terminated).chain([last]));
        let had_no_final_newline = !text.is_empty() && !text.ends_with('\n');
        if !had_no_final_newline && !new.is_empty() && !new.ends_with('\n') {
            new.push('\n');
        }
        Ok(new)
    }

    fn insert_at_anchors(&self, lines: &mut Vec<String>) -> Result<()> {
        let after = anchor(lines, "after", self.after.as_deref())?;
        let before = anchor(lines, "before", self.before.as_deref())?;
        let wanted = Vec::from_iter(self.content().trim().split('\n').map(str::trim));
        let is_at = |start: usize| {
            let there = lines.iter().skip(start).take(wanted.len());
            there.map(|line| line.trim()).eq(wanted.iter().copied())
        };
        let (at, indent_source) = match (after, before, self.mode) {
            (Some(_), Some(before), Action::Insert) => (before, before),
            (Some(after), Some(before), _) => match before.checked_sub(after + 1) {
                _ if (after + 1..before).any(is_at) => return Ok(()),
                Some(0) => (before, after),
                Some(1) => {
                    lines.remove(after + 1);
                    (after + 1, after)
                }
                _ => bail!("`after` and `before` must be in order, with at most one line between"),
            },
            (Some(after), None, _) if is_at(after + 1) => return Ok(()),
            (Some(after), None, _) => (after + 1, after),
            (None, Some(at), _) if at.checked_sub(wanted.len()).is_some_and(is_at) => return Ok(()),
            (None, Some(before), Action::Insert) => (before, before),
            (None, Some(before), _) => (before, before.saturating_sub(1)),
            (None, None, _) => bail!("no line matches `before` or `after`"),
        };
        lines.insert(at, self.indented_like(&lines[indent_source]));
        Ok(())
    }

    fn content(&self) -> &str {
        self.content.as_deref().unwrap_or_default()
    }

    fn indented_like(&self, indent_source: &str) -> String {
        if self.indent == Some(false) {
            return self.content().into();
        }
        let depth = indent_source.len() - indent_source.trim_start_matches([' ', '\t']).len();
        [&indent_source[..depth], self.content().trim_start()].concat()
    }
}

/// Returns the indexes of the lines that contain `pattern`, as a regex or literally.
fn matching(lines: &[String], pattern: Option<&str>) -> Result<Vec<usize>> {
    let Some(pattern) = pattern.filter(|it| !it.is_empty()) else { return Ok(Vec::new()) };
    let regex = Regex::new(&format!("(?s){pattern}"))?;
    let mut found = Vec::new();
    for (index, line) in lines.iter().enumerate() {
        found.extend((line.contains(pattern) || regex.is_match(line)?).then_some(index));
    }
    Ok(found)
}

fn anchor(lines: &[String], argument: &str, pattern: Option<&str>) -> Result<Option<usize>> {
    let found = matching(lines, pattern).with_context(|| format!("argument `{argument}`"))?;
    ensure!(found.len() < 2, "`{argument}` must match one line, and matches {}", found.len());
    Ok(found.first().copied())
}
