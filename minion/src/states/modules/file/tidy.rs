//! The `file.tidied` and `file.pruned` states.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use brine_matchers::python_regex::Regex;
use brine_runtime::config::OneOrMany;
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::filesystem::{AbsolutePath, Kind, PathAt, Pruned, Pruning, SymlinkMode};
use brine_wire::value::json;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Deserialize;

use super::{already_correct, existing_directory, report};
use crate::exec::BlockingContext;
use crate::states::table::Context;

#[derive(Deserialize)]
pub(super) struct Tidied {
    name: AbsolutePath,
    /// In calendar days.
    age: Option<u32>,
    matches: Option<Regexes>,
    #[serde(default)]
    rmdirs: bool,
    size: Option<Size>,
    exclude: Option<Regexes>,
    #[serde(default)]
    full_path_match: bool,
    #[serde(default)]
    followlinks: bool,
    time_comparison: Option<Time>,
    age_size_logical_operator: Option<Operator>,
    age_size_only: Option<Criterion>,
    rmlinks: Option<bool>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Time {
    Atime,
    Ctime,
    Mtime,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum Operator {
    And,
    Or,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Criterion {
    Age,
    Size,
}

/// Regexes that match at the start of a name.
#[derive(Deserialize)]
#[serde(try_from = "OneOrMany<String>")]
struct Regexes(Vec<Regex>);

impl TryFrom<OneOrMany<String>> for Regexes {
    type Error = anyhow::Error;

    fn try_from(OneOrMany(all): OneOrMany<String>) -> Result<Self> {
        all.iter().map(|it| Regex::new(it)).collect::<Result<_>>().map(Self)
    }
}

impl Regexes {
    fn matches(&self, name: &str) -> Result<bool> {
        self.0.iter().try_fold(false, |found, regex| Ok(found || regex.matches_at_start(name)?))
    }
}

/// A number of bytes. `1k` and `1KiB` are 1024, and `1kB` is 1000.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
struct Size(u64);

impl TryFrom<String> for Size {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let lower = text.trim().to_lowercase();
        let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
        let factor = match unit.as_bytes() {
            [] | [b'b'] => Some(1.0),
            [prefix, rest @ ..] => {
                let power = (1..).zip(b"kmgtpe").find(|it| it.1 == prefix).map(|it| it.0);
                let base = [(&b""[..], 1024.0), (b"ib", 1024.0), (b"b", 1000.0)];
                let base = base.iter().find(|it| it.0 == rest).map(|it| it.1);
                base.zip(power).map(|(base, power)| f64::powi(base, power))
            }
        };
        let number = number.trim().parse::<f64>().ok().filter(|it| *it >= 0.0);
        let (number, factor) = number.zip(factor).context("expected a size such as 500M")?;
        Ok(Self((number * factor) as u64))
    }
}

impl State<BlockingContext> for Tidied {
    const NAME: &str = "file.tidied";
    const HELP: &str = "Removes the files below a directory that are too old or too large.";
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredExcept(&[]);

    fn check(&self) -> Result<()> {
        ensure!(!self.followlinks, "`followlinks` is not supported: removal follows no links");
        Ok(())
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let mut removed = Vec::new();
        self.tidy(&existing_directory(&self.name)?, &self.name, &mut removed, context)?;
        let label = format!("Directory {}", self.name);
        Ok(match removed.is_empty() {
            true => already_correct(&label),
            false => report(context, &label, "tidied", json!({"removed": removed})),
        })
    }
}

impl Tidied {
    /// Returns whether the directory holds an excluded entry, which protects it from `rmdirs`.
    fn tidy(
        &self,
        directory: &PathAt,
        path: &Path,
        removed: &mut Vec<String>,
        context: &Context<'_>,
    ) -> Result<bool> {
        let mut has_excluded = false;
        for child in directory.children()? {
            context.host.cancellation.check()?;
            let found = match child.metadata() {
                Err(_) if child.status()?.is_none() => continue,
                found => found?,
            };
            let name = child.path().file_name().unwrap_or_default();
            let path = path.join(name);
            let subject =
                if self.full_path_match { path.as_os_str() } else { name }.to_string_lossy();
            let mut is_excluded =
                self.exclude.as_ref().map_or(Ok(false), |it| it.matches(&subject))?;
            if found.is_dir() && !is_excluded {
                is_excluded = self.tidy(&child, &path, removed, context)?;
            }
            has_excluded |= is_excluded;
            let may_remove = if found.is_dir() {
                self.rmdirs
            } else {
                !found.is_symlink() || self.rmlinks != Some(false)
            };
            if may_remove
                && !is_excluded
                && self.is_over_limit(&found)?
                && self.matches.as_ref().map_or(Ok(true), |it| it.matches(&subject))?
            {
                (!context.test).then(|| child.remove()).transpose()?;
                removed.push(path.to_string_lossy().into_owned());
            }
        }
        Ok(has_excluded)
    }

    /// A limit that is 0 or not given does not count. In Salt, every file reaches it.
    fn is_over_limit(&self, found: &std::fs::Metadata) -> Result<bool> {
        let time = match self.time_comparison.unwrap_or(Time::Atime) {
            Time::Atime => found.atime(),
            Time::Ctime => found.ctime(),
            Time::Mtime => found.mtime(),
        };
        let zone = TimeZone::system();
        let [today, day] =
            [Timestamp::now(), Timestamp::from_second(time)?].map(|it| zone.to_datetime(it).date());
        let days = today.duration_since(day).as_secs() / 86_400;
        let size = if found.is_symlink() || found.is_dir() { 0 } else { found.size() };
        let is_old = self.age.filter(|age| *age > 0).map(|age| days >= i64::from(age));
        let is_large = self.size.filter(|it| it.0 > 0).map(|Size(limit)| size >= limit);
        let is_over =
            match (self.age_size_only, is_old.zip(is_large), self.age_size_logical_operator) {
                (Some(Criterion::Age), ..) => is_old,
                (Some(Criterion::Size), ..) => is_large,
                (_, Some((is_old, is_large)), Some(Operator::And)) => Some(is_old && is_large),
                (_, Some((is_old, is_large)), _) => Some(is_old || is_large),
                (_, None, _) => is_old.or(is_large),
            };
        Ok(is_over.unwrap_or(true))
    }
}

#[derive(Deserialize)]
pub(super) struct Prune {
    name: AbsolutePath,
    #[serde(default)]
    recurse: bool,
    /// Implies `recurse`.
    #[serde(default)]
    ignore_errors: bool,
    older_than: Option<u32>,
}

impl State<BlockingContext> for Prune {
    const NAME: &str = "file.pruned";
    const HELP: &str = "Removes a directory if it is empty, and with `recurse` those below it.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let label = format!("Directory {}", self.name);
        let found = PathAt::existing(&self.name, SymlinkMode::NoFollow)?;
        let Some((directory, _)) = found.filter(|it| it.1.kind == Kind::Directory) else {
            return Ok(Outcome::unchanged(format!("{label} is not present")));
        };
        let recurse = self.recurse || self.ignore_errors;
        let pruning = Pruning { recurse, older_than: self.older_than, dry_run: context.test };
        let Pruned { mut deleted, errors } = pruning.run(&directory)?;
        deleted.sort();
        let changes = match &deleted[..] {
            [] => json!({}),
            [only] if !recurse => json!({"deleted": only}),
            _ => json!({"deleted": deleted}),
        };
        Ok(match errors.first().filter(|_| !self.ignore_errors) {
            Some((path, why)) => {
                Outcome::failed(format!("cannot remove {path}: {why}")).with_changes(changes)
            }
            None if deleted.is_empty() => already_correct(&label),
            None => report(context, &label, "pruned", changes),
        })
    }
}
