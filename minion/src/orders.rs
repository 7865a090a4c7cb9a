//! Standing orders: the named entries under `beacons` or `schedule`, which come from the minion's
//! settings and from its pillar.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use brine_common::config::Settings;
use brine_common::output::yaml_text;
use brine_common::yaml::{self, Misfit};
use brine_wire::value::{Map, Value, json};

/// Beside the entries, this key turns them all off.
const ENABLED: &str = "enabled";

/// One kind of entry.
pub(crate) trait Order: Sized {
    /// The key in the settings and in pillar.
    const KEY: &str;

    fn parse(name: &str, written: &Value) -> Result<Self, Misfit>;

    /// If `key` names no entry but a default for all of them, checks its value.
    fn check_default(_key: &str, _value: &Value) -> Option<Result<(), Misfit>> {
        None
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Source {
    Settings,
    Pillar,
}

struct Entry<T> {
    /// With the defaults that it takes.
    written: Value,
    source: Source,
    /// The same `Arc` for as long as the entry does not change.
    order: Result<Arc<T>, Misfit>,
}

pub(crate) struct Orders<T> {
    settings: Map,
    pillar: Map,
    /// What is wrong with the pillar's part as a whole.
    fault: Option<Misfit>,
    /// The keys that are no entries.
    shared: BTreeMap<String, (Value, Source)>,
    entries: BTreeMap<String, Entry<T>>,
}

impl<T: Order> Orders<T> {
    /// Those of the settings alone, among which none may be wrong.
    pub(crate) fn configured(settings: &Settings, written: Map) -> Result<Self> {
        let orders = Self::new(written);
        for (name, entry) in &orders.entries {
            if let Err(Misfit { path, problem }) = &entry.order {
                return Err(settings.invalid(&format!("{}.{name}{path}", T::KEY), problem));
            }
        }
        Ok(orders)
    }

    /// The same settings, with no pillar.
    pub(crate) fn afresh(&self) -> Self {
        Self::new(self.settings.clone())
    }

    fn new(settings: Map) -> Self {
        let (pillar, shared, entries) = Default::default();
        let mut orders = Self { settings, pillar, fault: None, shared, entries };
        orders.combine();
        orders
    }

    /// Takes the pillar's part, and logs what is newly wrong in it. No pillar changes nothing.
    pub(crate) fn follow(&mut self, part: Option<Value>) {
        let Some(part) = part else { return };
        match yaml::fit::<Option<Map>>(&part) {
            Ok(pillar) => (self.pillar, self.fault) = (pillar.unwrap_or_default(), None),
            Err(fault) if self.fault.is_none() => {
                tracing::warn!("`{}` in pillar is not a map, so it changes nothing", T::KEY);
                self.fault = Some(fault);
            }
            Err(_) => {}
        }
        self.combine();
    }

    pub(crate) fn is_enabled(&self) -> bool {
        self.shared.get(ENABLED).is_none_or(|(value, _)| *value != false)
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Result<Arc<T>, Misfit>> {
        self.entries.get(name).map(|entry| &entry.order)
    }

    /// The entries that are in order.
    pub(crate) fn sound(&self) -> impl Iterator<Item = (&String, &Arc<T>)> {
        self.entries.iter().filter_map(|(name, entry)| Some((name, entry.order.as_ref().ok()?)))
    }

    /// The way to each fault, such as `schedule.backup.when`, and the problem.
    pub(crate) fn faults(&self) -> impl Iterator<Item = (String, &str)> {
        let own = self.entries.iter().filter_map(|(name, entry)| {
            let Misfit { path, problem } = entry.order.as_ref().err()?;
            Some((format!("{}.{name}{path}", T::KEY), problem.as_str()))
        });
        self.fault.iter().map(|fault| (T::KEY.to_owned(), fault.problem.as_str())).chain(own)
    }

    /// The answer of a `list` function. `show` is given what was written, with a place to add to it,
    /// and says whether to keep the entry.
    pub(crate) fn list(
        &self,
        sources: &[Source],
        as_yaml: bool,
        show: impl Fn(&str, &T, &mut Map) -> bool,
    ) -> Value {
        let shared = self.shared.iter().filter(|(_, (_, source))| sources.contains(source));
        let mut all = Map::from_iter(shared.map(|(key, (value, _))| (key.clone(), value.clone())));
        if let Some(fault) = self.fault.as_ref().filter(|_| sources.contains(&Source::Pillar)) {
            all.insert("_error", format!("in pillar: {}", fault.problem).into());
        }
        for (name, entry) in self.entries.iter().filter(|(_, it)| sources.contains(&it.source)) {
            let mut added = Map::new();
            match &entry.order {
                Ok(order) if show(name, order, &mut added) => {}
                Ok(_) => continue,
                Err(Misfit { path, problem }) => {
                    added.insert("_error", format!("{name}{path}: {problem}").into());
                }
            }
            let mut shown = entry.written.clone();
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

    /// A name in the settings hides the same name in pillar.
    fn combine(&mut self) {
        let sources = [(&self.pillar, Source::Pillar), (&self.settings, Source::Settings)];
        let mut all = BTreeMap::new();
        for (written, source) in sources {
            all.extend(
                written.iter().map(|(key, value)| (key.to_string(), (value.clone(), source))),
            );
        }
        let check = |key: &str, value: &Value| match key {
            ENABLED => Some(yaml::fit::<bool>(value).map(drop)),
            _ => T::check_default(key, value),
        };
        self.shared =
            all.extract_if(.., |key, (value, _)| check(key, value) == Some(Ok(()))).collect();
        let mut before = std::mem::take(&mut self.entries);
        for (name, (mut written, source)) in all {
            let fault = check(&name, &written).and_then(Result::err);
            if let (Value::Object(fields), None) = (&mut written, &fault) {
                for (key, (value, _)) in self.shared.iter().filter(|(key, _)| *key != ENABLED) {
                    fields.entry(key).or_insert_with(|| value.clone());
                }
            }
            let kept = before.remove(&name).filter(|old| old.written == written);
            let order = kept.map(|old| old.order).unwrap_or_else(|| {
                let order = fault.map_or_else(|| T::parse(&name, &written), Err);
                // The problem may quote a value, so it is left to the list.
                if let (Err(Misfit { path, .. }), Source::Pillar) = (&order, source) {
                    let key = T::KEY;
                    tracing::warn!(
                        "`{key}.{name}{path}` in pillar is wrong, so that entry does not run; \
                         {key}.list says why"
                    );
                }
                order.map(Arc::new)
            });
            self.entries.insert(name, Entry { written, source, order });
        }
    }
}
