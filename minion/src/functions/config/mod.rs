//! `config.*`: a name in the settings, the grains and the pillar.

mod settings;

use std::sync::Arc;

use anyhow::Result;
use brine_common::data::{self, Fallback, find};
use brine_common::function::Function;
use brine_common::pillar::mask;
use brine_common::target::{KEY_DELIMITER, Pattern};
use brine_wire::value::{Map, Value};
use serde::Deserialize;
pub(super) use settings::settings;

use super::pillar::Supplied;
use super::{Host, HostFunction, Return, grains, pillar};

pub(super) const FUNCTIONS: &[HostFunction] =
    &[HostFunction::of::<Get>(), HostFunction::of::<Merge>(), HostFunction::of::<Setting>()];

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Settings,
    Grains,
    Pillar,
    /// The pillar's key `master`. A minion is told none of its master's own settings.
    Master,
}

/// The sources that are not omitted, in the order given.
fn unless_omitted<const N: usize>(sources: [(Source, bool); N]) -> impl Iterator<Item = Source> {
    sources.into_iter().filter(|(_, is_omitted)| !is_omitted).map(|(source, _)| source)
}

/// Fetches the pillar at most once, and only if it is read.
struct Reader<'a> {
    host: &'a Host,
    unmask: Option<bool>,
    pillar: Option<Arc<Supplied>>,
}

impl<'a> Reader<'a> {
    fn new(host: &'a Host, unmask: Option<bool>) -> Self {
        Self { host, unmask, pillar: None }
    }

    /// The entries whose names are wanted. Those of the pillar are masked as `pillar.get` masks them.
    async fn read(&mut self, source: Source, is_wanted: impl Fn(&str) -> bool) -> Result<Map> {
        let pick = move |all: &Map| {
            let wanted = all.iter().filter(|(name, _)| is_wanted(name));
            Map::from_iter(wanted.map(|(name, value)| (name, value.clone())))
        };
        let pillar = match (source, &self.host.pinned, &self.pillar) {
            (Source::Settings, Some(run), _) => return Ok(pick(&run.settings)),
            (Source::Settings, None, _) => return Ok(pick(&settings(self.host))),
            (Source::Grains, ..) => return Ok(pick(&grains::current(self.host).await?)),
            (.., Some(known)) => known,
            (.., None) => self.pillar.insert(pillar::current(self.host, None).await?),
        };
        let mut found = match source {
            Source::Master => pillar.values["master"].as_object().map(pick).unwrap_or_default(),
            _ => pick(&pillar.values),
        };
        if pillar::is_masked(self.host, self.unmask) {
            found.values_mut().for_each(mask);
        }
        Ok(found)
    }

    /// All of a source under one name, as Salt's settings have the grains and the pillar.
    async fn whole(&mut self, name: &str, source: Source) -> Result<Map> {
        Ok(Map::from_iter([(name, self.read(source, |_| true).await?.into())]))
    }
}

#[derive(Deserialize)]
struct Get {
    key: String,
    #[serde(default)]
    default: Fallback,
    delimiter: Option<String>,
    merge: Option<Strategy>,
    #[serde(default)]
    omit_opts: bool,
    #[serde(default)]
    omit_pillar: bool,
    #[serde(default)]
    omit_master: bool,
    #[serde(default)]
    omit_grains: bool,
    unmask: Option<bool>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Strategy {
    /// Maps are merged at every depth.
    Recurse,
    /// A key at the top hides the same key of a later source whole.
    Overwrite,
}

impl Function<Host, Return> for Get {
    const NAME: &str = "config.get";
    const HELP: &str = "Answers with a setting, or else a grain, or else a key of the pillar, or a \
        part of one such as `a:b`. merge=recurse lays the three over one another.";

    async fn run(self, host: Host) -> Result<Return> {
        let delimiter = self.delimiter.as_deref();
        let top = self.key.split(delimiter.unwrap_or(KEY_DELIMITER)).next().unwrap_or_default();
        let find = |values: &Map| find(values, &self.key, delimiter).cloned();
        let mut reader = Reader::new(&host, self.unmask);
        let mut merged = Map::new();
        for source in unless_omitted([
            (Source::Settings, self.omit_opts),
            (Source::Grains, self.omit_grains),
            (Source::Pillar, self.omit_pillar),
            (Source::Master, self.omit_master || self.omit_pillar),
        ]) {
            let mut found = match (source, top) {
                (Source::Settings, "grains") => reader.whole(top, Source::Grains).await?,
                (Source::Settings, "pillar") => reader.whole(top, Source::Pillar).await?,
                _ => reader.read(source, |name| name == top).await?,
            };
            match self.merge {
                None if let Some(value) = find(&found) => return Ok(Return::ok(value)),
                Some(Strategy::Overwrite) if merged.is_empty() => merged = found,
                Some(Strategy::Recurse) if let Some(under) = found.get_mut(top) => {
                    merged.remove(top).into_iter().for_each(|over| data::merge(under, over));
                    merged = found;
                }
                _ => {}
            }
        }
        let last = || Map::from_iter(settings::last_resort(&host, top).map(|value| (top, value)));
        Ok(Return::ok(find(&merged).or_else(|| find(&last())).unwrap_or(self.default.0)))
    }
}

#[derive(Deserialize)]
struct Setting {
    value: String,
    default: Option<Value>,
    #[serde(default)]
    omit_opts: bool,
    #[serde(default)]
    omit_grains: bool,
    #[serde(default)]
    omit_pillar: bool,
    #[serde(default)]
    omit_master: bool,
    #[serde(default)]
    omit_all: bool,
    #[serde(default)]
    wildcard: bool,
    unmask: Option<bool>,
}

impl Function<Host, Return> for Setting {
    const NAME: &str = "config.option";
    const HELP: &str = "As config.get, for a name that is not split at its colons. With \
        wildcard=True it is a glob, and the answer is a map.";

    async fn run(self, host: Host) -> Result<Return> {
        let glob = self.wildcard.then(|| Pattern::glob(&self.value));
        let is_wanted = |name: &str| match &glob {
            Some(glob) => matches!(glob.matches(name), Ok(true)),
            None => name == self.value,
        };
        let (mut reader, mut all) = (Reader::new(&host, self.unmask), Map::new());
        let sources = unless_omitted([
            (Source::Settings, self.omit_opts),
            (Source::Grains, self.omit_grains),
            (Source::Pillar, self.omit_pillar),
            (Source::Master, self.omit_master || self.omit_pillar),
        ]);
        for source in sources.filter(|_| !self.omit_all) {
            for (name, value) in reader.read(source, is_wanted).await? {
                if !self.wildcard {
                    return Ok(Return::ok(value));
                }
                all.entry(name).or_insert(value);
            }
        }
        Ok(Return::ok(match self.wildcard {
            true => self.default.filter(|_| all.is_empty()).unwrap_or(all.into()),
            false => {
                settings::last_resort(&host, &self.value).or(self.default).unwrap_or("".into())
            }
        }))
    }
}

#[derive(Deserialize)]
struct Merge {
    value: String,
    #[serde(default)]
    default: Fallback,
    #[serde(default)]
    omit_opts: bool,
    #[serde(default)]
    omit_master: bool,
    #[serde(default)]
    omit_pillar: bool,
    unmask: Option<bool>,
}

impl Function<Host, Return> for Merge {
    const NAME: &str = "config.merge";
    const HELP: &str = "Answers with a setting and the key of the pillar that has its name: lists are \
        joined, maps are joined at their top, and else the setting counts.";

    async fn run(self, host: Host) -> Result<Return> {
        let (mut reader, mut merged) = (Reader::new(&host, self.unmask), Value::Null);
        for source in unless_omitted([
            (Source::Settings, self.omit_opts),
            (Source::Master, self.omit_master || self.omit_pillar),
            (Source::Pillar, self.omit_pillar),
        ]) {
            let found = reader.read(source, |name| name == self.value).await?.remove(&self.value);
            merged = match (merged, found.unwrap_or_default()) {
                (Value::Null, found) => found,
                (Value::Array(first), Value::Array(then)) => [first, then].concat().into(),
                (Value::Object(over), Value::Object(under)) => {
                    under.into_iter().chain(over).collect()
                }
                (kept, _) => kept,
            };
        }
        let found = Some(merged).filter(|value| !value.is_null());
        let found = found.or_else(|| settings::last_resort(&host, &self.value));
        Ok(Return::ok(found.unwrap_or(self.default.0)))
    }
}
