//! A package as `pip install` takes it: a name with versions, a URL or a path.

use anyhow::{Result, ensure};
use brine_runtime::python::text;
use brine_runtime::url::without_credentials;
use brine_wire::value::Value;
use serde::Deserialize;

use super::Packages;
use super::version::satisfies;

const OPERATOR_START: [char; 5] = ['<', '>', '=', '!', '~'];

#[derive(Clone)]
pub struct Requirement {
    pub(super) text: String,
    /// The normalized name. It is `None` if only fetching the package would show it.
    pub name: Option<String>,
    clauses: Vec<String>,
}

/// Normalizes a package's name, so that `Zope.Interface` is `zope-interface`.
pub fn normalize(name: &str) -> String {
    let parts = name.split(['-', '_', '.']).filter(|part| !part.is_empty());
    Vec::from_iter(parts).join("-").to_lowercase()
}

impl Requirement {
    pub fn parse(text: &str) -> Result<Self> {
        // Salt lets `;` stand for the comma between versions. Before anything else it is a marker's.
        let mut parts = text.trim().split(';');
        let first = parts.next().unwrap_or_default().to_owned();
        let text = parts.fold(first, |text, part| {
            text + if part.trim_start().starts_with(OPERATOR_START) { "," } else { ";" } + part
        });
        let shown = without_credentials(&text);
        ensure!(
            !text.is_empty() && !text.starts_with('-') && !text.contains(char::is_control),
            "{shown:?} is not a package: that is one line, with no `-` in front"
        );
        let is_in_name = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        let leading_name =
            |text: &str| text.split(|c| !is_in_name(c)).next().unwrap_or_default().to_owned();
        let body = text.split(';').next().unwrap_or_default().trim();
        let (mut name, mut clauses) = (leading_name(body), Vec::new());
        let rest = body[name.len()..].trim_start();
        let rest =
            rest.strip_prefix('[').and_then(|it| it.split_once(']')).map_or(rest, |it| it.1).trim();
        if let Some(wheel) = body.split(['#', '?']).next().and_then(|it| it.strip_suffix(".whl")) {
            let mut parts = wheel.rsplit('/').next().unwrap_or_default().split('-');
            name = parts.next().unwrap_or_default().into();
            clauses
                .extend(parts.next().map(|version| format!("=={}", version.replace("%2B", "+"))));
        } else if let Some((_, egg)) = body.split_once("#egg=").or_else(|| body.split_once("&egg="))
        {
            name = leading_name(egg);
        } else if rest.starts_with('@') && rest.contains("://") {
            // `NAME @ URL` has no version.
        } else if body.contains('/')
            || body.starts_with('.')
            || body.ends_with(".tar.gz")
            || body.ends_with(".zip")
        {
            name.clear();
        } else if !rest.is_empty() {
            let versions = rest.trim_matches(['(', ')']).split(',').map(|it| it.replace(' ', ""));
            clauses.extend(versions.filter(|clause| !clause.is_empty()));
            ensure!(
                clauses.iter().all(|clause| satisfies("0", clause).is_some()),
                "{shown:?} is not a package with versions, such as `name==1.2` or `name>=1,<2`"
            );
        }
        let name = Some(normalize(&name)).filter(|name| !name.is_empty());
        Ok(Self { text, name, clauses })
    }

    pub fn allows(&self, version: &str) -> bool {
        self.clauses.iter().all(|clause| satisfies(version, clause) == Some(true))
    }

    /// The version of this package among `packages`, whether or not it is allowed.
    pub fn version_in<'a>(&self, packages: &'a Packages) -> Option<&'a String> {
        packages.get(self.name.as_ref()?)
    }

    pub fn is_met_by(&self, packages: &Packages) -> bool {
        self.version_in(packages).is_some_and(|version| self.allows(version))
    }

    /// The text without anything that may be a password or a token.
    pub fn redacted(&self) -> String {
        without_credentials(&self.text)
    }
}

/// A list of packages, or one string with commas between them. A member of the list may also map a
/// name to its versions.
#[derive(Clone, Default, Deserialize)]
#[serde(try_from = "Value")]
pub struct Requirements(pub Vec<Requirement>);

impl TryFrom<Value> for Requirements {
    type Error = anyhow::Error;

    fn try_from(value: Value) -> Result<Self> {
        let mut texts = Vec::<String>::new();
        match value {
            Value::Null => {}
            Value::Array(members) => {
                for member in &members {
                    match member.as_object() {
                        Some(map) => texts.extend(map.iter().map(|(name, versions)| {
                            format!(
                                "{name}{}",
                                if versions.is_null() { String::new() } else { text(versions) }
                            )
                        })),
                        None => texts.push(text(member)),
                    }
                }
            }
            one => {
                for part in text(&one).split(',').map(str::trim).filter(|part| !part.is_empty()) {
                    let is_open = |last: &str| last.contains('[') && !last.contains(']');
                    match texts.last_mut() {
                        Some(last) if part.starts_with(OPERATOR_START) || is_open(last) => {
                            last.extend([",", part])
                        }
                        _ => texts.push(part.into()),
                    }
                }
            }
        }
        texts.iter().map(|text| Requirement::parse(text)).collect::<Result<_>>().map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_and_versions_are_found_in_every_form() {
        for (text, name, allows_one) in [
            ("Zope.Interface", Some("zope-interface"), true),
            ("a[x,y] >= 2, < 3; python_version > '3'", Some("a"), false),
            ("a>=1;<2", Some("a"), true),
            ("a @ git+https://host/b.git@v2", Some("a"), true),
            ("git+https://host/b.git@v2#egg=a&subdirectory=c", Some("a"), true),
            ("/srv/a_b-2.0-py3-none-any.whl", Some("a-b"), false),
            ("git+ssh://git@host/b.git", None, true),
            (".", None, true),
        ] {
            let parsed = Requirement::parse(text).unwrap();
            assert_eq!((parsed.name.as_deref(), parsed.allows("1")), (name, allows_one), "{text}");
        }
        assert!(
            ["a=1", "a b", "--pre", "a\nb", ""].iter().all(|it| Requirement::parse(it).is_err())
        );
        assert_eq!(Requirements::try_from(Value::from("a>1,<2, b[x,y],c")).unwrap().0.len(), 3);
    }
}
