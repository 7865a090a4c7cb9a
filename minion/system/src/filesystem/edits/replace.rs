//! The `file.replace` edit.

use anyhow::{Context, Result, bail, ensure};
use brine_matchers::python_regex::{self, Regex};
use brine_wire::value::Value;
use serde::Deserialize;

use super::{Edit, appended, prepended, reported_diff};
use crate::Exec;
use crate::filesystem::{AbsolutePath, Backup, Encoding, TextFile};

#[derive(Deserialize)]
pub struct Replace {
    pub name: AbsolutePath,
    pub pattern: String,
    pub repl: String,
    #[serde(default)]
    pub count: usize,
    #[serde(default)]
    pub flags: Flags,
    /// Ignored: the whole file is always read.
    pub bufsize: Option<Value>,
    #[serde(default)]
    pub append_if_not_found: bool,
    #[serde(default)]
    pub prepend_if_not_found: bool,
    pub not_found_content: Option<String>,
    #[serde(default)]
    pub backup: Backup,
    pub show_changes: Option<bool>,
    #[serde(default)]
    pub ignore_if_missing: bool,
    #[serde(default)]
    pub backslash_literal: bool,
    pub encoding: Option<Encoding>,
}

impl Edit for Replace {
    const NAME: &str = "file.replace";
    const HELP: &str = "Replaces what a Python regex matches in a file.";

    fn name(&self) -> &AbsolutePath {
        &self.name
    }

    fn check(&self) -> Result<()> {
        ensure!(
            !(self.append_if_not_found && self.prepend_if_not_found),
            "give only one of `append_if_not_found` and `prepend_if_not_found`"
        );
        self.flags.compile(&self.pattern).map(drop).context("argument `pattern`")
    }

    fn edit(&self, ctx: &dyn Exec, dry_run: bool) -> Result<Option<Value>> {
        if self.ignore_if_missing && !self.name.try_exists()? {
            return Ok(None);
        }
        let file = self.open(ctx)?;
        let diff = file.save(&self.apply_to(file.text())?, &self.backup, dry_run)?;
        Ok(diff.map(|diff| reported_diff(diff, self.show_changes)))
    }
}

impl Replace {
    /// Whether the pattern matches in the file.
    pub fn search(&self, ctx: &dyn Exec) -> Result<bool> {
        self.flags.compile(&self.pattern)?.is_match(self.open(ctx)?.text())
    }

    fn open(&self, ctx: &dyn Exec) -> Result<TextFile> {
        let file = TextFile::open_encoded(ctx, &self.name, self.encoding.clone())?;
        Ok(file.for_pattern(&self.pattern))
    }

    fn apply_to(&self, text: &str) -> Result<String> {
        let regex = self.flags.compile(&self.pattern)?;
        let repl = self.repl.replace('\\', if self.backslash_literal { r"\\" } else { r"\" });
        if regex.is_match(text)? || !(self.append_if_not_found || self.prepend_if_not_found) {
            return regex.replace(text, &repl, self.count);
        }
        let line = self.not_found_content.as_ref().unwrap_or(&self.repl);
        let present = self.flags.compile(&format!(r"^{}\r?$", python_regex::escape(line)))?;
        Ok(match present.is_match(text)? {
            true => text.into(),
            false if self.append_if_not_found => appended(text, &[line]),
            false => prepended(text, &[line]),
        })
    }
}

/// The flags of Python's `re`, given as their sum, a name or a list of names.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub struct Flags(u64);

const FLAGS: [(&str, char, u64); 6] = [
    ("IGNORECASE", 'i', 2),
    ("MULTILINE", 'm', Flags::MULTILINE.0),
    ("DOTALL", 's', 16),
    ("UNICODE", 'u', 32),
    ("VERBOSE", 'x', 64),
    ("ASCII", 'a', 256),
];

impl Flags {
    const MULTILINE: Self = Self(8);

    pub fn or_multiline(self, wanted: bool) -> Self {
        if wanted { Self(self.0 | Self::MULTILINE.0) } else { self }
    }

    pub fn compile(self, pattern: &str) -> Result<Regex> {
        let set = FLAGS.iter().filter(|(.., bit)| self.0 & bit != 0);
        let inline: String = set.map(|(_, letter, _)| format!("(?{letter})")).collect();
        Regex::new(&(inline + pattern))
    }
}

impl Default for Flags {
    fn default() -> Self {
        Self::MULTILINE
    }
}

impl TryFrom<Value> for Flags {
    type Error = anyhow::Error;

    fn try_from(value: Value) -> Result<Self> {
        let all: u64 = FLAGS.iter().map(|(.., bit)| bit).sum();
        match value {
            Value::Array(members) => members
                .into_iter()
                .try_fold(Self(0), |sum, member| Ok(Self(sum.0 | Self::try_from(member)?.0))),
            Value::String(given) => {
                let is_given = |name: &str| given.eq_ignore_ascii_case(name);
                let flag = FLAGS.iter().find(|it| is_given(it.0) || is_given(&it.1.to_string()));
                Ok(Self(flag.with_context(|| format!("the flag {given} is not supported"))?.2))
            }
            _ => match value.as_u64() {
                Some(sum) if sum & !all == 0 => Ok(Self(sum)),
                _ => bail!("the flags {value} are not supported"),
            },
        }
    }
}
