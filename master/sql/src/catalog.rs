//! The tables of a snapshot, and the names of their columns.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use brine_index::{Selection, Snapshot};
use brine_matchers::value_at;
use brine_runtime::spelling::nearest;
use brine_wire::ResourceType;
use serde::{Deserialize, Serialize};

use crate::error::{Result, refuse};

/// An error lists at most this many names.
const LISTED_NAMES: usize = 20;

/// The columns that every table has.
const FIXED: [(&str, Field); 4] =
    [("id", Field::Id), ("srn", Field::Srn), ("minion", Field::Minion), ("grains", Field::Grains)];

/// What a query may read.
pub struct Tables {
    pub snapshot: Arc<Snapshot>,
    /// Docs that are not rows.
    pub hidden: Option<Selection>,
    /// The tables that exist even without rows, besides `minion`.
    pub types: Vec<ResourceType>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TableSchema {
    pub name: String,
    pub rows: u64,
    pub columns: Vec<ColumnSchema>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ColumnSchema {
    pub name: String,
    pub kinds: Vec<String>,
    /// The number of rows that have it.
    pub rows: u64,
}

/// What a column holds.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Field {
    Id,
    Srn,
    Minion,
    Grains,
    /// A grain, or what a path such as `owner:team` leads to inside it.
    Grain {
        key: String,
        path: Option<String>,
    },
}

pub(crate) struct Table {
    pub(crate) rtype: ResourceType,
    pub(crate) rows: Selection,
    pub(crate) keys: Arc<BTreeSet<String>>,
}

/// Describes every table, in the order of their names.
pub fn schema(tables: &Tables) -> Result<Vec<TableSchema>> {
    let describe = |rtype: ResourceType| {
        let table = tables.open(rtype)?;
        let (rows, mut columns) = (table.rows.len(), Vec::new());
        for (name, field) in
            FIXED.map(|(name, field)| (name.into(), field)).into_iter().chain(table.grains())
        {
            let kinds = match &field {
                Field::Grain { key, .. } => tables.snapshot.kinds(&table.rows, key)?,
                Field::Grains => BTreeMap::from([(brine_index::Kind::Map, rows)]),
                _ => BTreeMap::from([(brine_index::Kind::Text, rows)]),
            };
            let (rows, kinds) = (kinds.values().sum(), kinds.keys().map(|it| it.name().into()));
            columns.push(ColumnSchema { name, kinds: kinds.collect(), rows });
        }
        Ok(TableSchema { name: table.rtype.to_string(), rows, columns })
    };
    tables.types().into_iter().map(describe).collect()
}

impl Tables {
    pub fn new(snapshot: Arc<Snapshot>) -> Self {
        Self { snapshot, hidden: None, types: Vec::new() }
    }

    /// Finds a type by name. `others` are the statement's own tables, for the hint.
    pub(crate) fn find(&self, name: &str, others: &[&str]) -> Result<ResourceType> {
        let types = self.types();
        let names = types.iter().map(ResourceType::as_str);
        if let Some(found) = spelled(name, names.clone())? {
            return Ok(types.iter().find(|it| it.as_str() == found).expect("it is listed").clone());
        }
        // A type that is lost to damage has no docs, and must not be reported as a typo.
        if let Ok(rtype) = name.parse() {
            self.snapshot.of_type(&rtype)?;
        }
        refuse!(
            "no such table: {name}; {}",
            hint(name, &Vec::from_iter(names.chain(others.iter().copied())))
        )
    }

    pub(crate) fn open(&self, rtype: ResourceType) -> Result<Table> {
        let mut rows = self.snapshot.of_type(&rtype)?;
        if let Some(hidden) = &self.hidden {
            rows -= hidden;
        }
        Ok(Table { keys: self.snapshot.keys(&rows)?.into(), rtype, rows })
    }

    fn types(&self) -> BTreeSet<ResourceType> {
        let with_rows = self.snapshot.count_by_type(&self.snapshot.of_types(|_| true)).into_keys();
        with_rows.chain(self.types.iter().cloned()).chain([ResourceType::minion()]).collect()
    }
}

impl Table {
    /// The columns of `*`, which leaves out `grains` because it repeats the others.
    pub(crate) fn columns(&self) -> Vec<(String, Field)> {
        let fixed = FIXED.into_iter().filter(|(_, field)| *field != Field::Grains);
        fixed.map(|(name, field)| (name.into(), field)).chain(self.grains()).collect()
    }

    /// An exact name wins, then a fixed column in any case, then a grain in any case, then a path.
    pub(crate) fn field(&self, name: &str) -> Result<Option<Field>> {
        let fixed = FIXED.into_iter().find(|(fixed, _)| fixed.eq_ignore_ascii_case(name));
        if let Some((_, field)) = fixed.filter(|it| it.0 == name || !self.keys.contains(name)) {
            return Ok(Some(field));
        }
        let inner =
            name.get(..7).filter(|it| it.eq_ignore_ascii_case("grains:")).map(|_| &name[7..]);
        for name in [name].into_iter().chain(inner) {
            let splits =
                name.rmatch_indices(':').map(|(at, _)| (&name[..at], Some(&name[at + 1..])));
            for (key, path) in [(name, None)].into_iter().chain(splits) {
                match self.key(key)? {
                    Some(key) if key == self.rtype.id_grain() && path.is_none() => {
                        return Ok(Some(Field::Id));
                    }
                    Some(key) => {
                        return Ok(Some(Field::Grain {
                            key: key.into(),
                            path: path.map(Into::into),
                        }));
                    }
                    None => {}
                }
            }
        }
        Ok(None)
    }

    /// The grains whose names differ from `key` only in letter case.
    pub(crate) fn other_spellings<'a>(&'a self, key: &'a str) -> impl Iterator<Item = &'a String> {
        self.keys.iter().filter(move |other| *other != key && same_name(other, key))
    }

    /// Fails if no row has the path, since it is then mistyped.
    pub(crate) fn check_path(&self, snapshot: &Snapshot, key: &str, path: &str) -> Result<()> {
        let mut exists = false;
        snapshot.count_values(&self.rows, key, &mut |cell, _| {
            exists = exists || cell.is_some_and(|it| value_at(&it.value(), Some(path)).is_some());
            Ok(())
        })?;
        if exists {
            return Ok(());
        }
        let keys = Vec::from_iter([key].into_iter().chain(path.split(':')).map(String::from));
        let search = snapshot.search_keys(&keys, |rtype| *rtype == self.rtype)?;
        let Some(nearest) = search.nearest else { refuse!("no such column: {key}:{path}") };
        let nearest = [&keys[..search.depth], &[nearest]].concat().join(":");
        refuse!("no such column: {key}:{path}; did you mean `{nearest}`?")
    }

    fn key(&self, name: &str) -> Result<Option<&str>> {
        match self.keys.get(name) {
            Some(key) => Ok(Some(key)),
            None => spelled(name, self.keys.iter().map(String::as_str)),
        }
    }

    /// A grain that has the name of a fixed column is named as a path.
    fn grains(&self) -> impl Iterator<Item = (String, Field)> {
        self.keys.iter().filter(|key| *key != self.rtype.id_grain()).map(|key| {
            let is_taken = FIXED.iter().any(|(name, _)| name == key);
            let name = if is_taken { format!("grains:{key}") } else { key.clone() };
            (name, Field::Grain { key: key.clone(), path: None })
        })
    }
}

pub(crate) fn same_name(one: &str, other: &str) -> bool {
    one.eq_ignore_ascii_case(other)
        || (!one.is_ascii() && one.to_lowercase() == other.to_lowercase())
}

/// Finds `name` as it is written, or else in the one other letter case that there is.
pub(crate) fn spelled<'a>(
    name: &str,
    known: impl Iterator<Item = &'a str>,
) -> Result<Option<&'a str>> {
    let found = BTreeSet::from_iter(known.filter(|known| same_name(known, name)));
    if found.len() > 1 && !found.contains(name) {
        refuse!(
            "{name} could be `{}`; write it in the same letter case",
            Vec::from_iter(found).join("` or `")
        )
    }
    Ok(found.get(name).or(found.first()).copied())
}

/// The nearest name, or else the first few.
pub(crate) fn hint(name: &str, known: &[&str]) -> String {
    if let Some(nearest) = nearest(name, known.iter().copied()) {
        let is_plain = nearest.chars().all(|it| it.is_alphanumeric() || it == '_');
        return format!(
            "did you mean `{nearest}`{}?",
            if is_plain { "" } else { ", in double quotes" }
        );
    }
    match known.len() {
        0 => "there are none".into(),
        1..=LISTED_NAMES => format!("there are `{}`", known.join("`, `")),
        _ => "resource.schema lists them".into(),
    }
}
