//! One repository, in the form of a line of a `.list` file.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use brine_common::git_login::Login;
use brine_common::url::without_credentials;

/// `deb [OPTION=VALUE...] URI SUITE [COMPONENT...]`
#[derive(Clone, PartialEq)]
pub(crate) struct Entry {
    pub(crate) disabled: bool,
    pub(crate) kind: String,
    pub(crate) options: BTreeMap<String, String>,
    pub(crate) uri: String,
    pub(crate) suite: String,
    pub(crate) components: Vec<String>,
    pub(crate) comment: String,
}

impl Entry {
    pub(crate) fn parse(line: &str) -> Result<Self> {
        let line = line.trim_ascii();
        let (disabled, line) = (line.starts_with('#'), line.trim_start_matches(['#', ' ', '\t']));
        let (line, comment) = line.split_once('#').unwrap_or((line, ""));
        let (kind, rest) = line.split_once([' ', '\t']).unwrap_or((line, ""));
        ensure!(["deb", "deb-src"].contains(&kind), "it must begin with `deb` or `deb-src`");
        let (options, rest) = match rest.trim_start().strip_prefix('[') {
            Some(rest) => rest.split_once(']').context("its `[` has no `]`")?,
            None => ("", rest),
        };
        let option = |word: String| {
            let (name, value) = word.split_once('=').context("an option must be NAME=VALUE")?;
            Ok((name.to_owned(), value.to_owned()))
        };
        let options = words(options).map(option).collect::<Result<_>>()?;
        let mut words = words(rest);
        let (Some(uri), Some(suite)) = (words.next().filter(|it| it.contains(':')), words.next())
        else {
            bail!("it needs a URI and a suite");
        };
        let (kind, comment) = (kind.into(), comment.trim().into());
        Ok(Self { disabled, kind, options, uri, suite, components: words.collect(), comment })
    }

    /// The URI's scheme, and the rest without the quotes and slashes that apt ignores.
    fn location(&self) -> (&str, &str) {
        let (scheme, rest) = self.uri.trim_matches('"').split_once(':').unwrap_or_default();
        (scheme, rest.trim_matches('/'))
    }

    /// Whether apt keeps one Release file for both, and so needs the same key and trust for both.
    pub(super) fn shares_a_release(&self, other: &Self) -> bool {
        (self.location().1, &self.suite) == (other.location().1, &other.suite)
    }

    /// Whether both name some component of one repository. With no components, `other` names all.
    pub(super) fn shares_a_component(&self, other: &Self) -> bool {
        (&self.kind, self.location(), &self.suite) == (&other.kind, other.location(), &other.suite)
            && (other.components.is_empty()
                || self.components.iter().any(|it| other.components.contains(it)))
    }

    pub(super) fn has_only_components_of(&self, other: &Self) -> bool {
        self.components.iter().all(|it| other.components.contains(it))
    }

    /// The members of an option, whose order means nothing.
    pub(super) fn option(&self, name: &str) -> Option<BTreeSet<&str>> {
        Some(self.options.get(name)?.split(',').collect())
    }

    pub(super) fn names_architectures(&self) -> bool {
        self.options.keys().any(|name| is_about_architectures(name))
    }

    /// Those for which apt fetches its lists on a host that has `configured`.
    pub(super) fn architectures<'a>(&'a self, configured: &'a [String]) -> BTreeSet<&'a str> {
        let all = self.option("arch");
        let mut all = all.unwrap_or_else(|| configured.iter().map(String::as_str).collect());
        all.extend(self.option("arch+").unwrap_or_default());
        &all - &self.option("arch-").unwrap_or_default()
    }

    /// Whether it says what `wanted` does. A comment counts only if one is wanted.
    pub(super) fn satisfies(&self, wanted: &Self) -> bool {
        let mut options = self.options.keys().chain(wanted.options.keys());
        (self.shares_a_component(wanted) && self.disabled == wanted.disabled)
            && (self.has_only_components_of(wanted) && wanted.has_only_components_of(self))
            && options.all(|name| self.option(name) == wanted.option(name))
            && (wanted.comment.is_empty() || self.comment == wanted.comment)
    }

    /// Whether a message of `apt-get update` is about this repository.
    pub(crate) fn is_named_in(&self, message: &str) -> bool {
        // apt names it without its login.
        let uri = self.uri.trim_matches('"');
        let uri = without_credentials(&Login::split_from(uri).map_or(uri.into(), |(uri, _)| uri));
        let location = uri.split_once(':').unwrap_or_default().1.trim_matches('/');
        let suite = if self.suite == "/" { "" } else { &self.suite };
        let directory = match self.components.is_empty() {
            true => suite.to_owned(),
            false => format!("dists/{suite}/"),
        };
        [format!("/{location} {suite} "), format!("/{location}/{directory}")]
            .iter()
            .any(|form| message.contains(form))
    }
}

pub(super) fn is_about_architectures(option: &str) -> bool {
    option.trim_end_matches(['+', '-']) == "arch"
}

/// A space within quotes or brackets, as in `cdrom:[Debian 12]/`, does not end a word.
fn words(text: &str) -> impl Iterator<Item = String> {
    let mut closer = None;
    let is_gap = move |it: char| {
        closer = match (closer, it) {
            (None, '"') => Some('"'),
            (None, '[') => Some(']'),
            (open, _) => open.filter(|closer| *closer != it),
        };
        closer.is_none() && it.is_ascii_whitespace()
    };
    text.split(is_gap).filter(|word| !word.is_empty()).map(str::to_owned)
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.disabled { "# " } else { "" }, self.kind)?;
        if !self.options.is_empty() {
            let options = self.options.iter().map(|(name, value)| format!("{name}={value}"));
            write!(f, " [{}]", Vec::from_iter(options).join(" "))?;
        }
        let mut words = [&self.uri, &self.suite].into_iter().chain(&self.components);
        words.try_for_each(|word| write!(f, " {word}"))?;
        if self.comment.is_empty() { Ok(()) } else { write!(f, " # {}", self.comment) }
    }
}
