//! A user's crontab, with Salt's markers. Only the lines of the job that changes are touched.

mod schedule;

use std::path::Path;

use anyhow::{Result, bail, ensure};
use brine_wire::value::{Map, Value, json};
use nix::unistd::Uid;
use schedule::FIELDS;
pub(crate) use schedule::{Schedule, Special, Time};

use super::accounts::{AccountName, users};
use super::checked_text;
use crate::filesystem::{Link, PathLock};
use crate::functions::{Tool, Work};

const MARKER: &str = "# Lines below here are managed by Salt, do not edit";
const IDENTIFIER: &str = "SALT_CRON_IDENTIFIER";
const NO_IDENTIFIER: &str = "NO ID SET";
const DISABLED: &str = "#DISABLED#";

checked_text!(
    /// A command or an identifier. The whitespace around it does not count.
    Line,
    |text| {
        ensure!(!text.trim().is_empty() && !text.trim().contains('\n'), "expected one line");
        plain(text)
    }
);

checked_text!(Comment, plain);

fn plain(text: &str) -> Result<()> {
    let is_odd = |it: char| it.is_control() && !"\t\n".contains(it);
    ensure!(!text.contains(is_odd), "expected no control character");
    let is_marker = text.contains(IDENTIFIER) || text.contains(&MARKER[2..]);
    ensure!(!is_marker, "expected none of the words that mark a managed crontab");
    Ok(())
}

/// By what a job is known: its identifier, or its command if it has none.
#[derive(Clone, Copy)]
pub(crate) struct Identity<'a> {
    pub(crate) command: &'a Line,
    pub(crate) identifier: Option<&'a Line>,
}

pub(crate) struct Wanted<'a> {
    pub(crate) identity: Identity<'a>,
    pub(crate) schedule: Schedule,
    /// Without one, a job keeps its comment.
    pub(crate) comment: Option<Comment>,
    pub(crate) commented: bool,
}

#[derive(Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Edit {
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

/// The times and the command of a line that is a job.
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
pub(crate) struct Crontab {
    lines: Vec<String>,
}

impl Crontab {
    pub(crate) fn read(work: &Work, user: &AccountName) -> Result<Self> {
        let ran = work.run(crontab(user)?.arg("-l").untrimmed())?;
        if !ran.succeeded() {
            // After any other failure it is not known to be empty.
            let complaint = ran.stderr.trim();
            let is_empty =
                complaint.contains("no crontab for") || complaint.contains("No such file");
            ensure!(is_empty, "cannot read the crontab of {user}: {complaint}");
        }
        Ok(Self { lines: ran.stdout.split_terminator('\n').map(str::to_owned).collect() })
    }

    /// Reads it, and writes it if `edit` has changed it.
    pub(crate) fn edit(
        work: &Work,
        user: &AccountName,
        edit: impl FnOnce(&mut Self) -> Edit,
    ) -> Result<Edit> {
        // The path only names the lock. Where the crontab lies is up to the `crontab` program.
        let _lock = PathLock::acquire(work, &Path::new("/crontab").join(&**user), Link::Itself)?;
        let mut tab = Self::read(work, user)?;
        let is_text = !tab.text().contains(char::REPLACEMENT_CHARACTER);
        let edit = edit(&mut tab);
        if !matches!(edit, Edit::Present | Edit::Absent) {
            ensure!(is_text, "the crontab of {user} is not UTF-8, and would be damaged");
            work.output(crontab(user)?.arg("-").stdin(tab.text()))?;
        }
        Ok(edit)
    }

    pub(crate) fn text(&self) -> String {
        self.lines.iter().map(|line| format!("{line}\n")).collect()
    }

    /// Where the managed lines begin.
    fn start(&self) -> Option<usize> {
        self.lines.iter().position(|line| line == MARKER)
    }

    fn managed(&self) -> impl Iterator<Item = (usize, &str)> {
        let lines = self.lines.iter().map(|line| line.trim()).enumerate();
        lines.skip(self.start().unwrap_or(usize::MAX)).filter(|(_, line)| *line != MARKER)
    }

    /// Each managed job, with the places of its comments and of its own line.
    fn jobs(&self) -> Vec<(Job, Vec<usize>)> {
        let (mut jobs, mut job, mut places) = (Vec::new(), Job::default(), Vec::new());
        for (place, line) in self.managed() {
            if let Some((times, command)) = split_job(line.strip_prefix(DISABLED).unwrap_or(line)) {
                places.push(place);
                let commented = line.starts_with(DISABLED);
                let job = Job { times, command, commented, ..std::mem::take(&mut job) };
                jobs.push((job, std::mem::take(&mut places)));
            } else if line.starts_with('#') {
                places.push(place);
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
        let is_it = |job: &Job| match &job.identifier {
            Some(own) => identity.identifier.is_some_and(|it| it.trim() == own),
            None => job.command == identity.command.trim(),
        };
        let jobs = self.jobs().into_iter().filter(|(job, _)| is_it(job));
        jobs.min_by_key(|(job, _)| job.identifier.is_none())
    }

    /// The last of `places` gets `lines`, and the others go.
    fn replace(&mut self, places: &[usize], mut lines: Vec<String>) {
        for &place in places.iter().rev() {
            self.lines.splice(place..=place, std::mem::take(&mut lines));
        }
    }

    pub(crate) fn set(&mut self, wanted: &Wanted<'_>) -> Edit {
        let (old, places) = self.find(wanted.identity).unwrap_or_default();
        let new = Job {
            times: wanted.schedule.words(&old.times),
            command: wanted.identity.command.trim().into(),
            identifier: wanted.identity.identifier.map(|it| it.trim().into()),
            comment: wanted.comment.as_deref().map_or(old.comment.clone(), comment_lines),
            commented: wanted.commented,
        };
        if new == old {
            return Edit::Present;
        } else if !places.is_empty() {
            self.replace(&places, new.lines());
            return Edit::Updated;
        }
        if self.start().is_none() {
            self.lines.push(MARKER.into());
        }
        // Comments at the end would become the new job's.
        let is_comment = |line: &str| line.starts_with('#') && !line.starts_with(DISABLED);
        let last =
            self.lines.iter().rposition(|it| it == MARKER || !(it.is_empty() || is_comment(it)));
        let end = last.map_or(0, |last| last + 1);
        self.lines.splice(end..end, new.lines());
        Edit::New
    }

    /// With `special`, only a job that has that time is removed.
    pub(crate) fn remove(&mut self, identity: Identity<'_>, special: Option<&Special>) -> Edit {
        let is_meant = |job: &Job| special.is_none_or(|special| job.times == [&**special]);
        let Some((_, places)) = self.find(identity).filter(|(job, _)| is_meant(job)) else {
            return Edit::Absent;
        };
        self.replace(&places, Vec::new());
        Edit::Removed
    }

    /// The answer of `cron.list_tab`.
    pub(crate) fn describe(&self) -> Value {
        let (mut crons, mut special) = (Vec::new(), Vec::new());
        for (Job { times, command, identifier, comment, commented }, places) in self.jobs() {
            let (list, names) = match times.len() {
                1 => (&mut special, &["spec"][..]),
                _ => (&mut crons, &FIELDS[..]),
            };
            let fields = names.iter().copied().zip(times.into_iter().map(Value::from)).chain([
                ("identifier", json!(identifier)),
                ("cmd", json!(command)),
                ("comment", json!((places.len() > 1).then(|| comment.join("\n")))),
                ("commented", json!(commented)),
            ]);
            list.push(Map::from_iter(fields.map(|(name, value)| (name.to_owned(), value))));
        }
        let lines = self.managed().map(|(_, line)| line);
        let settings = lines.filter(|line| !line.starts_with('#') && split_job(line).is_none());
        let env = settings.filter_map(|line| line.split_once('='));
        let env = Vec::from_iter(env.map(|(name, value)| json!({"name": name, "value": value})));
        let pre = &self.lines[..self.start().unwrap_or(self.lines.len())];
        json!({"pre": pre, "crons": crons, "special": special, "env": env})
    }
}

fn crontab(user: &AccountName) -> Result<Tool> {
    let Some(found) = users::find(user)? else { bail!("there is no user {user}") };
    let tool = Tool::new("crontab");
    // Only root may name a user, even itself.
    let is_own = found.uid == Uid::effective() && !found.uid.is_root();
    Ok(if is_own { tool } else { tool.args(["-u", user]) })
}
