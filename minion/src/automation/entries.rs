//! The named entries under `beacons` or `schedule`, merged from the minion's settings and its
//! pillar.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use brine_runtime::config::Settings;
use brine_runtime::output::yaml_text;
use brine_runtime::yaml::{self, TypeError};
use brine_wire::value::{Map, Value, json};

use crate::exec::{CallContext, Catalog, pillar};

/// A key next to the entries that can disable them all.
pub(crate) const ENABLED: &str = "enabled";

/// A kind of entry: a beacon or a scheduled job.
pub(crate) trait ConfigEntry: Sized {
    /// The key in the settings and in pillar.
    const KEY: &str;

    /// Reads the value of [`KEY`](Self::KEY) from the settings.
    fn section(settings: &Settings) -> Result<Map>;

    fn parse(name: &str, raw: &Value, functions: &Catalog<'_>) -> Result<Self, TypeError>;

    /// Validates `value` if `key` is a default for all entries. Returns `None` if `key` names an
    /// entry.
    fn check_default(_key: &str, _value: &Value) -> Option<Result<(), TypeError>> {
        None
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Source {
    Settings,
    Pillar,
}

struct ParsedEntry<T> {
    /// The definition as written, with the shared defaults applied.
    raw: Value,
    source: Source,
    /// Stays the same `Arc` until the entry changes.
    parsed: Result<Arc<T>, TypeError>,
}

pub(crate) struct ConfigEntries<T> {
    settings: Map,
    pillar: Map,
    /// Set if the pillar's section as a whole is invalid.
    error: Option<TypeError>,
    /// Keys that are not entries: `enabled` and the shared defaults.
    shared: BTreeMap<String, (Value, Source)>,
    entries: BTreeMap<String, ParsedEntry<T>>,
}

impl<T: ConfigEntry> ConfigEntries<T> {
    /// Parses the entries in the settings. Any invalid entry is an error.
    pub(crate) fn read(settings: &Settings, functions: &Catalog<'_>) -> Result<Self> {
        let config_entries = Self::new(T::section(settings)?, functions);
        for (name, entry) in &config_entries.entries {
            if let Err(TypeError { path, problem }) = &entry.parsed {
                return Err(settings.invalid(&format!("{}.{name}{path}", T::KEY), problem));
            }
        }
        Ok(config_entries)
    }

    /// Returns the entries that a daemon would use if it started now: the configured ones plus the
    /// pillar's.
    pub(crate) async fn current(ctx: &CallContext) -> Result<Self> {
        Ok(Self::configured(ctx)?.with_current_pillar(ctx).await)
    }

    pub(crate) async fn with_current_pillar(mut self, ctx: &CallContext) -> Self {
        match pillar::current(ctx, None).await {
            Ok(pillar) => {
                self.update_from_pillar(pillar.values.get(T::KEY).cloned(), &ctx.catalog())
            }
            Err(error) => tracing::warn!("only the settings are used, since {error:#}"),
        }
        self
    }

    /// Returns only the entries from the settings.
    pub(crate) fn configured(ctx: &CallContext) -> Result<Self> {
        Ok(Self::new(T::section(&ctx.settings.raw)?, &ctx.catalog()))
    }

    pub(crate) fn new(settings: Map, functions: &Catalog<'_>) -> Self {
        let (pillar, shared, entries) = Default::default();
        let mut config_entries = Self { settings, pillar, error: None, shared, entries };
        config_entries.rebuild(functions);
        config_entries
    }

    /// Applies the pillar's section, and logs any new errors in it. `None` (no pillar) changes
    /// nothing.
    pub(crate) fn update_from_pillar(&mut self, section: Option<Value>, functions: &Catalog<'_>) {
        let Some(section) = section else { return };
        match yaml::convert_with_path::<Option<Map>>(&section) {
            Ok(pillar) => (self.pillar, self.error) = (pillar.unwrap_or_default(), None),
            Err(error) if self.error.is_none() => {
                tracing::warn!("`{}` in pillar is not a map, so it changes nothing", T::KEY);
                self.error = Some(error);
            }
            Err(_) => {}
        }
        self.rebuild(functions);
    }

    /// The section as the settings have it, with the changes made since by functions.
    pub(crate) fn settings(&self) -> &Map {
        &self.settings
    }

    pub(crate) fn pillar(&self) -> &Map {
        &self.pillar
    }

    pub(crate) fn replace_settings(&mut self, settings: Map, functions: &Catalog<'_>) {
        self.settings = settings;
        self.rebuild(functions);
    }

    pub(crate) fn is_enabled(&self) -> bool {
        self.shared.get(ENABLED).is_none_or(|(value, _)| *value != false)
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Result<Arc<T>, TypeError>> {
        self.entries.get(name).map(|entry| &entry.parsed)
    }

    pub(crate) fn valid(&self) -> impl Iterator<Item = (&String, &Arc<T>)> {
        self.entries.iter().filter_map(|(name, entry)| Some((name, entry.parsed.as_ref().ok()?)))
    }

    /// Returns the path (such as `schedule.backup.when`) and message of each error.
    pub(crate) fn errors(&self) -> impl Iterator<Item = (String, &str)> {
        let entry_errors = self.entries.iter().filter_map(|(name, entry)| {
            let TypeError { path, problem } = entry.parsed.as_ref().err()?;
            Some((format!("{}.{name}{path}", T::KEY), problem.as_str()))
        });
        self.error
            .iter()
            .map(|error| (T::KEY.to_owned(), error.problem.as_str()))
            .chain(entry_errors)
    }

    /// Builds the return of a `list` function. `show` receives each valid entry and a map for extra
    /// fields, and returns whether to include the entry.
    pub(crate) fn list(
        &self,
        sources: &[Source],
        as_yaml: bool,
        show: impl Fn(&str, &T, &mut Map) -> bool,
    ) -> Value {
        let shared = self.shared.iter().filter(|(_, (_, source))| sources.contains(source));
        let mut all = Map::from_iter(shared.map(|(key, (value, _))| (key.clone(), value.clone())));
        if let Some(error) = self.error.as_ref().filter(|_| sources.contains(&Source::Pillar)) {
            all.insert("_error", format!("in pillar: {}", error.problem).into());
        }
        for (name, entry) in self.entries.iter().filter(|(_, it)| sources.contains(&it.source)) {
            let mut added = Map::new();
            match &entry.parsed {
                Ok(parsed) if show(name, parsed, &mut added) => {}
                Ok(_) => continue,
                Err(TypeError { path, problem }) => {
                    added.insert("_error", format!("{name}{path}: {problem}").into());
                }
            }
            let mut shown = entry.raw.clone();
            match &mut shown {
                _ if added.is_empty() => {}
                Value::Array(members) => members.push(added.into()),
                Value::Object(fields) => fields.extend(added),
                other => *other = added.into(),
            }
            all.insert(name.clone(), shown);
        }
        if as_yaml { yaml_text(&json!({(T::KEY): all}), 2).into() } else { all.into() }
    }

    /// Merges the two sources. An entry in the settings hides a pillar entry of the same name.
    fn rebuild(&mut self, functions: &Catalog<'_>) {
        let sources = [(&self.pillar, Source::Pillar), (&self.settings, Source::Settings)];
        let mut all = BTreeMap::new();
        for (raw, source) in sources {
            all.extend(raw.iter().map(|(key, value)| (key.to_string(), (value.clone(), source))));
        }
        let check = |key: &str, value: &Value| match key {
            ENABLED => Some(yaml::convert_with_path::<bool>(value).map(drop)),
            _ => T::check_default(key, value),
        };
        self.shared =
            all.extract_if(.., |key, (value, _)| check(key, value) == Some(Ok(()))).collect();
        let mut before = std::mem::take(&mut self.entries);
        for (name, (mut raw, source)) in all {
            let error = check(&name, &raw).and_then(Result::err);
            if let (Value::Object(fields), None) = (&mut raw, &error) {
                for (key, (value, _)) in self.shared.iter().filter(|(key, _)| *key != ENABLED) {
                    fields.entry(key).or_insert_with(|| value.clone());
                }
            }
            let unchanged = before.remove(&name).filter(|old| old.raw == raw).map(|old| old.parsed);
            let is_new = unchanged.is_none();
            // An invalid entry is parsed again, since a sync may have provided what it names.
            let parsed = unchanged.filter(Result::is_ok).unwrap_or_else(|| {
                let parsed = error.map_or_else(|| T::parse(&name, &raw, functions), Err);
                // The error may quote a pillar value, so only `list` shows it.
                if let (Err(TypeError { path, .. }), Source::Pillar, true) =
                    (&parsed, source, is_new)
                {
                    let key = T::KEY;
                    tracing::warn!(
                        "`{key}.{name}{path}` in pillar is invalid, so that entry does not run; \
                         {key}.list says why"
                    );
                }
                parsed.map(Arc::new)
            });
            self.entries.insert(name, ParsedEntry { raw, source, parsed });
        }
    }
}
