//! `config.*`: looks up a key in the settings, the grains and the pillar.

use std::sync::Arc;

use anyhow::Result;
use brine_matchers::{KEY_DELIMITER, Pattern};
use brine_runtime::function::{Function, Return};
use brine_sls::data::{self, Fallback, find};
use brine_sls::pillar::mask;
use brine_wire::value::{Map, Value};
use serde::Deserialize;

use crate::client::CompiledPillar;
use crate::exec::{CallContext, functions, grains, opts, pillar};

functions! {
    impl Get, Merge, ConfigOption;

    /// Returns every setting.
    async "config.items"(ctx) {
        Reader::new(&ctx, None).read(Source::Settings, |_| true).await
    }

    /// Returns the settings whose names start with `value` and a dot.
    async "config.dot_vals"(ctx, value: String) {
        let prefix = format!("{value}.");
        Reader::new(&ctx, None).read(Source::Settings, |name| name.starts_with(&prefix)).await
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Settings,
    Grains,
    Pillar,
    /// The pillar's `master` key. A minion never receives the master's own settings.
    Master,
}

/// The sources that are not omitted, in the order given.
fn unless_omitted<const N: usize>(sources: [(Source, bool); N]) -> impl Iterator<Item = Source> {
    sources.into_iter().filter(|(_, is_omitted)| !is_omitted).map(|(source, _)| source)
}

/// Reads the sources. Fetches the pillar lazily, at most once.
struct Reader<'a> {
    ctx: &'a CallContext,
    unmask: Option<bool>,
    pillar: Option<Arc<CompiledPillar>>,
}

impl<'a> Reader<'a> {
    fn new(ctx: &'a CallContext, unmask: Option<bool>) -> Self {
        Self { ctx, unmask, pillar: None }
    }

    /// Returns the entries whose names pass `is_wanted`. Pillar values are masked as in
    /// `pillar.get`.
    async fn read(&mut self, source: Source, is_wanted: impl Fn(&str) -> bool) -> Result<Map> {
        let pick = move |all: &Map| {
            let wanted = all.iter().filter(|(name, _)| is_wanted(name));
            Map::from_iter(wanted.map(|(name, value)| (name, value.clone())))
        };
        let pillar = match (source, &self.ctx.snapshot, &self.pillar) {
            (Source::Settings, Some(run), _) => return Ok(pick(&run.settings)),
            (Source::Settings, None, _) => return Ok(pick(&opts::settings(self.ctx))),
            (Source::Grains, ..) => return Ok(pick(&grains::current(self.ctx).await?)),
            (.., Some(cached)) => cached,
            (.., None) => self.pillar.insert(pillar::current(self.ctx, None).await?),
        };
        let mut found = match source {
            Source::Master => pillar.values["master"].as_object().map(pick).unwrap_or_default(),
            _ => pick(&pillar.values),
        };
        if pillar::is_masked(self.ctx, self.unmask) {
            found.values_mut().for_each(mask);
        }
        Ok(found)
    }

    /// Returns a whole source nested under `name`, as Salt's opts contain the grains and the
    /// pillar.
    async fn read_nested(&mut self, name: &str, source: Source) -> Result<Map> {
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
    /// A top-level key completely hides the same key in later sources.
    Overwrite,
}

impl Function<CallContext, Return> for Get {
    const NAME: &str = "config.get";
    const HELP: &str = "Returns a setting, or else a grain, or else a key of the pillar, or a \
        nested key such as `a:b`. merge=recurse merges all three.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let delimiter = self.delimiter.as_deref();
        let top = self.key.split(delimiter.unwrap_or(KEY_DELIMITER)).next().unwrap_or_default();
        let find = |values: &Map| find(values, &self.key, delimiter).cloned();
        let mut reader = Reader::new(&ctx, self.unmask);
        let mut merged = Map::new();
        for source in unless_omitted([
            (Source::Settings, self.omit_opts),
            (Source::Grains, self.omit_grains),
            (Source::Pillar, self.omit_pillar),
            (Source::Master, self.omit_master || self.omit_pillar),
        ]) {
            let mut found = match (source, top) {
                (Source::Settings, "grains") => reader.read_nested(top, Source::Grains).await?,
                (Source::Settings, "pillar") => reader.read_nested(top, Source::Pillar).await?,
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
        let fallback = || Map::from_iter(opts::fallback(&ctx, top).map(|value| (top, value)));
        Ok(Return::ok(find(&merged).or_else(|| find(&fallback())).unwrap_or(self.default.0)))
    }
}

#[derive(Deserialize)]
struct ConfigOption {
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

impl Function<CallContext, Return> for ConfigOption {
    const NAME: &str = "config.option";
    const HELP: &str = "Like config.get, for a name that is not split at its colons. With \
        wildcard=True it is a glob, and the result is a map.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let glob = self.wildcard.then(|| Pattern::glob(&self.value));
        let is_wanted = |name: &str| match &glob {
            Some(glob) => matches!(glob.matches(name), Ok(true)),
            None => name == self.value,
        };
        let (mut reader, mut all) = (Reader::new(&ctx, self.unmask), Map::new());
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
            false => opts::fallback(&ctx, &self.value).or(self.default).unwrap_or("".into()),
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

impl Function<CallContext, Return> for Merge {
    const NAME: &str = "config.merge";
    const HELP: &str = "Returns a setting and the key of the pillar that has its name: lists are \
        joined, maps are merged at the top level, and otherwise the setting wins.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let (mut reader, mut merged) = (Reader::new(&ctx, self.unmask), Value::Null);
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
        let found = found.or_else(|| opts::fallback(&ctx, &self.value));
        Ok(Return::ok(found.unwrap_or(self.default.0)))
    }
}
