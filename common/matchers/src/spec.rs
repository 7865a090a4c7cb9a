//! Unparsed targets and nodegroups.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use brine_runtime::config::{Settings, Shown};
use brine_wire::value::Value;
use serde::de::{Error, IntoDeserializer};
use serde::{Deserialize, Deserializer, Serialize};

use super::{Target, compound_words};

/// The language that a target is written in, under Salt's `tgt_type` names.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TargetKind {
    #[default]
    Glob,
    Pcre,
    List,
    Grain,
    GrainPcre,
    Pillar,
    PillarPcre,
    Ipcidr,
    Nodegroup,
    Compound,
    /// An SQL statement, whose first column names the targets. Salt does not have this one.
    Query,
}

impl FromStr for TargetKind {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::deserialize(name.into_deserializer())
    }
}

impl fmt::Display for TargetKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// An unparsed target. Clients send this form, since the master has the nodegroups.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TargetSpec {
    pub text: String,
    pub kind: TargetKind,
    /// Replaces `:` in a target on grains or pillar that is not a compound.
    #[serde(default)]
    pub delimiter: Option<String>,
}

impl TargetSpec {
    pub fn new(kind: TargetKind, text: impl Into<String>) -> Self {
        Self { text: text.into(), kind, delimiter: None }
    }
}

/// The `nodegroups` setting. A definition is parsed when a target uses it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Nodegroups(BTreeMap<String, Words>);

impl Shown for Nodegroups {
    fn shown(&self) -> String {
        self.0.shown()
    }
}

impl Nodegroups {
    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// Parses every definition.
    pub fn check(&self, settings: &Settings) -> anyhow::Result<()> {
        self.0.keys().try_for_each(|name| {
            let parsed = Target::parse(&TargetSpec::new(TargetKind::Nodegroup, name), self);
            parsed.map(drop).map_err(|why| settings.invalid(&format!("nodegroups.{name}"), why))
        })
    }

    pub(super) fn words(&self, name: &str) -> Option<&[String]> {
        self.0.get(name).map(|words| words.0.as_slice())
    }
}

#[derive(Debug, Clone, Serialize)]
struct Words(Vec<String>);

impl<'de> Deserialize<'de> for Words {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let word = |value| match value {
            Value::String(word) => Ok(word),
            Value::Number(id) if !id.is_f64() => Ok(id.to_string()),
            _ => Err(D::Error::custom("a nodegroup is a text or a list of words")),
        };
        Ok(Self(match Value::deserialize(from)? {
            Value::Array(words) => words.into_iter().map(word).collect::<Result<_, _>>()?,
            text => compound_words(&word(text)?).map(str::to_owned).collect(),
        }))
    }
}

#[cfg(test)]
mod tests {
    use brine_wire::value::json;

    use super::*;

    #[test]
    fn kinds_have_salts_names() {
        assert_eq!("grain_pcre".parse(), Ok(TargetKind::GrainPcre));
        assert_eq!(TargetKind::GrainPcre.to_string(), "grain_pcre");
        assert!("range".parse::<TargetKind>().unwrap_err().to_string().contains("`compound`"));
    }

    #[test]
    fn a_listed_word_stays_whole_and_may_be_a_number() {
        let read = brine_wire::value::from_value::<Nodegroups>;
        let groups = read(json!({"g": ["G@city:São Paulo", "or", 2024]})).unwrap();
        assert_eq!(groups.words("g").unwrap(), ["G@city:São Paulo", "or", "2024"]);
        assert!(read(json!({"g": {"a": 1}})).is_err());
    }
}
