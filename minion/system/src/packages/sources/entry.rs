//! One repository entry, as a line of a `.list` file.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use brine_wire::value::{Value, json};

/// `deb [OPTION=VALUE...] URI SUITE [COMPONENT...]`
#[derive(Clone, PartialEq)]
pub struct RepoEntry {
    pub disabled: bool,
    pub kind: String,
    pub options: BTreeMap<String, String>,
    pub uri: String,
    pub suite: String,
    pub components: Vec<String>,
    pub comment: String,
}

impl RepoEntry {
    pub fn parse(line: &str) -> Result<Self> {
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

    /// The entry as `pkg.get_repo` returns it.
    pub fn describe(&self, file: &Path) -> Value {
        json!({
            "file": file.to_string_lossy(),
            "line": self.to_string(),
            "type": self.kind,
            "types": [self.kind],
            "uri": self.uri,
            "uris": [self.uri],
            "dist": self.suite,
            "suites": [self.suite],
            "comps": self.components,
            "architectures": self.option("arch").unwrap_or_default(),
            "signedby": self.options.get("signed-by").map_or("", String::as_str),
            "disabled": self.disabled,
            "enabled": !self.disabled,
        })
    }

    /// Splits the URI into scheme, login and the rest, without the quotes and slashes that apt
    /// ignores.
    fn split_uri(&self) -> (&str, Option<&str>, &str) {
        let (scheme, rest) = self.uri.trim_matches('"').split_once(':').unwrap_or_default();
        let with_login = rest.strip_prefix("//").and_then(|rest| {
            let (login, _) = rest.split('/').next()?.rsplit_once('@')?;
            Some((Some(login), &rest[login.len() + 1..]))
        });
        let (login, rest) = with_login.unwrap_or((None, rest));
        (scheme, login, rest.trim_matches('/'))
    }

    /// The parts of the URI that apt compares.
    pub fn location(&self) -> (&str, &str) {
        let (scheme, _, rest) = self.split_uri();
        (scheme, rest)
    }

    /// The user and password in the URI.
    pub(super) fn login(&self) -> Option<&str> {
        self.split_uri().1
    }

    /// Whether this entry has the login of `wanted`. True if `wanted` has none.
    pub(super) fn has_login_of(&self, wanted: &Self) -> bool {
        wanted.login().is_none() || self.login() == wanted.login()
    }

    /// Whether apt uses one Release file for both entries, which must then have the same key and
    /// trust.
    pub(super) fn shares_a_release(&self, other: &Self) -> bool {
        (self.location().1, &self.suite) == (other.location().1, &other.suite)
    }

    /// Whether both entries name a common component of the same repository. If `other` has no
    /// components, it covers all.
    pub fn shares_a_component(&self, other: &Self) -> bool {
        (&self.kind, self.location(), &self.suite) == (&other.kind, other.location(), &other.suite)
            && (other.components.is_empty()
                || self.components.iter().any(|it| other.components.contains(it)))
    }

    pub(super) fn has_only_components_of(&self, other: &Self) -> bool {
        self.components.iter().all(|it| other.components.contains(it))
    }

    /// The comma-separated values of an option, as a set.
    pub(super) fn option(&self, name: &str) -> Option<BTreeSet<&str>> {
        Some(self.options.get(name)?.split(',').collect())
    }

    pub(super) fn names_architectures(&self) -> bool {
        self.options.keys().any(|name| is_architecture_option(name))
    }

    /// The architectures whose lists apt fetches for this entry, on a host with the `configured`
    /// ones.
    pub(super) fn architectures<'a>(&'a self, configured: &'a [String]) -> BTreeSet<&'a str> {
        let all = self.option("arch");
        let mut all = all.unwrap_or_else(|| configured.iter().map(String::as_str).collect());
        all.extend(self.option("arch+").unwrap_or_default());
        &all - &self.option("arch-").unwrap_or_default()
    }

    /// Whether this entry is equivalent to `wanted`. The comment is compared only if `wanted` has
    /// one.
    pub(super) fn satisfies(&self, wanted: &Self) -> bool {
        let mut options = self.options.keys().chain(wanted.options.keys());
        (self.shares_a_component(wanted) && self.disabled == wanted.disabled)
            && (self.has_only_components_of(wanted) && wanted.has_only_components_of(self))
            && options.all(|name| self.option(name) == wanted.option(name))
            && self.login() == wanted.login()
            && (wanted.comment.is_empty() || self.comment == wanted.comment)
    }
}

pub(super) fn is_architecture_option(option: &str) -> bool {
    option.trim_end_matches(['+', '-']) == "arch"
}

/// Splits text into words. A space within quotes or brackets, as in `cdrom:[Debian 12]/`, does not
/// end a word.
fn words(text: &str) -> impl Iterator<Item = String> {
    let mut closer = None;
    let is_separator = move |it: char| {
        closer = match (closer, it) {
            (None, '"') => Some('"'),
            (None, '[') => Some(']'),
            (open, _) => open.filter(|closer| *closer != it),
        };
        closer.is_none() && it.is_ascii_whitespace()
    };
    text.split(is_separator).filter(|word| !word.is_empty()).map(str::to_owned)
}

impl fmt::Display for RepoEntry {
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
