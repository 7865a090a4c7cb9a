//! Edits a user's crontab, using Salt's markers. Only the lines of the changed job are touched.

mod schedule;
mod variables;

use std::path::Path;

use anyhow::{Result, bail, ensure};
use brine_wire::value::{Map, Value, json};
use nix::unistd::Uid;

use super::accounts::{AccountName, users};
use super::checked_text;
use crate::Exec;
use crate::command::SystemCommand;
use crate::filesystem::{PathLock, SymlinkMode};
use schedule::FIELDS;

pub use schedule::{Schedule, Special, Time};
pub use variables::{VariableName, VariableValue};

const MARKER: &str = "# Lines below here are managed by Salt, do not edit";
const IDENTIFIER: &str = "SALT_CRON_IDENTIFIER";
const NO_IDENTIFIER: &str = "NO ID SET";
const DISABLED: &str = "#DISABLED#";

checked_text!(
    /// A command or an identifier. Surrounding whitespace is ignored.
    Line,
    |text| {
        ensure!(!text.trim().is_empty() && !text.trim().contains('\n'), "expected one line");
        check_text(text)
    }
);

checked_text!(Comment, check_text);

fn check_text(text: &str) -> Result<()> {
    let is_forbidden = |it: char| it.is_control() && !"\t\n".contains(it);
    ensure!(!text.contains(is_forbidden), "expected no control character");
    let is_marker = text.contains(IDENTIFIER) || text.contains(&MARKER[2..]);
    ensure!(!is_marker, "expected none of the words that mark a managed crontab");
    Ok(())
}

/// Identifies a job: by its identifier, or by its command if it has none.
#[derive(Clone, Copy)]
pub struct Identity<'a> {
    pub command: &'a Line,
    pub identifier: Option<&'a Line>,
}

pub struct JobSpec<'a> {
    pub identity: Identity<'a>,
    pub schedule: Schedule,
    /// If `None`, an existing job keeps its comment.
    pub comment: Option<Comment>,
    pub commented: bool,
}

#[derive(Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Edit {
    New,
    Updated,
    Present,
    Removed,
    Absent,
}

#[derive(Default, PartialEq)]
struct Job {
    /// Five fields, or one special time.
    times: Vec<String>,
    command: String,
    identifier: Option<String>,
    comment: Vec<String>,
    commented: bool,
}

impl Job {
    fn lines(&self) -> Vec<String> {
        let mut lines = Vec::from_iter(self.comment.iter().map(|line| format!("# {line}")));
        if let Some(identifier) = &self.identifier {
            let last = lines.pop().unwrap_or("#".into());
            lines.push(format!("{last} {IDENTIFIER}:{identifier}"));
        }
        let off = if self.commented { DISABLED } else { "" };
        lines.push(format!("{off}{} {}", self.times.join(" "), self.command));
        lines
    }
}

/// Splits a job line into its time fields and its command. Returns `None` for any other line.
fn split_job(line: &str) -> Option<(Vec<String>, String)> {
    let count = match line.chars().next()? {
        '@' => 1,
        '*' | '0'..='9' | '~' => FIELDS.len(),
        _ => return None,
    };
    let (mut times, mut rest) = (Vec::new(), line);
    for _ in 0..count {
        let (time, after) = rest.split_once([' ', '\t'])?;
        times.push(time.to_owned());
        rest = after.trim_start();
    }
    Some((times, rest.into()))
}

fn comment_lines(text: &str) -> Vec<String> {
    let lines = text.lines().map(|line| line.trim_start_matches(['#', ' ']).trim_end());
    lines.filter(|line| !line.is_empty()).map(str::to_owned).collect()
}

#[derive(Default)]
pub struct Crontab {
    lines: Vec<String>,
}

impl Crontab {
    pub fn read(ctx: &dyn Exec, user: &AccountName) -> Result<Self> {
        let output = ctx.run(crontab(user)?.arg("-l").untrimmed())?;
        if !output.succeeded() {
            // Any other failure does not prove that the crontab is empty.
            let stderr = output.stderr.trim();
            let is_empty = stderr.contains("no crontab for") || stderr.contains("No such file");
            ensure!(is_empty, "cannot read the crontab of {user}: {stderr}");
        }
        Ok(Self { lines: output.stdout.split_terminator('\n').map(str::to_owned).collect() })
    }

    /// Reads the crontab, applies `edit`, and writes it back if it changed.
    pub fn edit(
        ctx: &dyn Exec,
        user: &AccountName,
        edit: impl FnOnce(&mut Self) -> Edit,
    ) -> Result<Edit> {
        let _lock = lock(ctx, user)?;
        let mut tab = Self::read(ctx, user)?;
        let is_text = !tab.text().contains(char::REPLACEMENT_CHARACTER);
        let edit = edit(&mut tab);
        if !matches!(edit, Edit::Present | Edit::Absent) {
            ensure!(is_text, "the crontab of {user} is not UTF-8, and would be damaged");
            ctx.output(crontab(user)?.arg("-").stdin(tab.text()))?;
        }
        Ok(edit)
    }

    /// Parses a crontab as people save it: with a byte order mark, CRLF, or no final newline.
    pub fn parse(text: &str) -> Self {
        Self { lines: text.trim_start_matches('\u{feff}').lines().map(str::to_owned).collect() }
    }

    /// Replaces the user's whole crontab with this one. Cron checks its syntax first.
    pub fn install(&self, ctx: &dyn Exec, user: &AccountName) -> Result<()> {
        let _lock = lock(ctx, user)?;
        ctx.output(crontab(user)?.arg("-").stdin(self.text())).map(drop)
    }

    pub fn text(&self) -> String {
        self.lines.iter().map(|line| format!("{line}\n")).collect()
    }

    /// The index of the marker line that starts the managed section.
    fn start(&self) -> Option<usize> {
        self.lines.iter().position(|line| line == MARKER)
    }

    fn managed(&self) -> impl Iterator<Item = (usize, &str)> {
        let lines = self.lines.iter().map(|line| line.trim()).enumerate();
        lines.skip(self.start().unwrap_or(usize::MAX)).filter(|(_, line)| *line != MARKER)
    }

    /// Returns each managed job, with the indexes of its comment lines and its own line.
    fn jobs(&self) -> Vec<(Job, Vec<usize>)> {
        let (mut jobs, mut job, mut indexes) = (Vec::new(), Job::default(), Vec::new());
        for (index, line) in self.managed() {
            if let Some((times, command)) = split_job(line.strip_prefix(DISABLED).unwrap_or(line)) {
                indexes.push(index);
                let commented = line.starts_with(DISABLED);
                let job = Job { times, command, commented, ..std::mem::take(&mut job) };
                jobs.push((job, std::mem::take(&mut indexes)));
            } else if line.starts_with('#') {
                indexes.push(index);
                let (comment, identifier) = line.split_once(IDENTIFIER).unwrap_or((line, ""));
                job.comment.extend(comment_lines(comment));
                let identifier = identifier.trim_start_matches(':').trim();
                if !["", NO_IDENTIFIER].contains(&identifier) {
                    job.identifier = Some(identifier.into());
                }
            }
        }
        jobs
    }

    fn find(&self, identity: Identity<'_>) -> Option<(Job, Vec<usize>)> {
        let is_match = |job: &Job| match &job.identifier {
            Some(job_identifier) => {
                identity.identifier.is_some_and(|it| it.trim() == job_identifier)
            }
            None => job.command == identity.command.trim(),
        };
        let jobs = self.jobs().into_iter().filter(|(job, _)| is_match(job));
        jobs.min_by_key(|(job, _)| job.identifier.is_none())
    }

    /// Replaces the last line in `indexes` with `lines`, and removes the others.
    fn replace(&mut self, indexes: &[usize], mut lines: Vec<String>) {
        for &index in indexes.iter().rev() {
            self.lines.splice(index..=index, std::mem::take(&mut lines));
        }
    }

    pub fn set(&mut self, wanted: &JobSpec<'_>) -> Edit {
        let (old, indexes) = self.find(wanted.identity).unwrap_or_default();
        let new = Job {
            times: wanted.schedule.to_fields(&old.times),
            command: wanted.identity.command.trim().into(),
            identifier: wanted.identity.identifier.map(|it| it.trim().into()),
            comment: wanted.comment.as_deref().map_or(old.comment.clone(), comment_lines),
            commented: wanted.commented,
        };
        if new == old {
            return Edit::Present;
        } else if !indexes.is_empty() {
            self.replace(&indexes, new.lines());
            return Edit::Updated;
        }
        if self.start().is_none() {
            self.lines.push(MARKER.into());
        }
        // Insert before trailing comments, which would otherwise attach to the new job.
        let is_comment = |line: &str| line.starts_with('#') && !line.starts_with(DISABLED);
        let last =
            self.lines.iter().rposition(|it| it == MARKER || !(it.is_empty() || is_comment(it)));
        let end = last.map_or(0, |last| last + 1);
        self.lines.splice(end..end, new.lines());
        Edit::New
    }

    /// With `schedule`, only a job that has the times that it names is removed.
    pub fn remove(&mut self, identity: Identity<'_>, schedule: Option<&Schedule>) -> Edit {
        let has_schedule = |job: &Job| schedule.is_none_or(|it| it.matches(&job.times));
        let Some((_, indexes)) = self.find(identity).filter(|(job, _)| has_schedule(job)) else {
            return Edit::Absent;
        };
        self.replace(&indexes, Vec::new());
        Edit::Removed
    }

    /// The result of `cron.list_tab`.
    pub fn describe(&self) -> Value {
        let (mut crons, mut special) = (Vec::new(), Vec::new());
        for (Job { times, command, identifier, comment, commented }, indexes) in self.jobs() {
            let (list, names) = match times.len() {
                1 => (&mut special, &["spec"][..]),
                _ => (&mut crons, &FIELDS[..]),
            };
            let fields = names.iter().copied().zip(times.into_iter().map(Value::from)).chain([
                ("identifier", json!(identifier)),
                ("cmd", json!(command)),
                ("comment", json!((indexes.len() > 1).then(|| comment.join("\n")))),
                ("commented", json!(commented)),
            ]);
            list.push(Map::from_iter(fields.map(|(name, value)| (name.to_owned(), value))));
        }
        let env = self.variables().map(|(_, name, value)| json!({"name": name, "value": value}));
        let env = Vec::from_iter(env);
        let pre = &self.lines[..self.start().unwrap_or(self.lines.len())];
        json!({"pre": pre, "crons": crons, "special": special, "env": env})
    }
}

/// The path only names the lock. The `crontab` program decides where the crontab is stored.
fn lock(ctx: &dyn Exec, user: &AccountName) -> Result<PathLock> {
    PathLock::acquire(ctx, &Path::new("/crontab").join(&**user), SymlinkMode::NoFollow)
}

fn crontab(user: &AccountName) -> Result<SystemCommand> {
    let Some(found) = users::find(user)? else { bail!("there is no user {user}") };
    let command = SystemCommand::new("crontab");
    // Only root may pass `-u`, even for the user's own crontab.
    let is_current_user = found.uid == Uid::effective() && !found.uid.is_root();
    Ok(if is_current_user { command } else { command.args(["-u", user]) })
}
