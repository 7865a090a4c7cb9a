//! `extmod_whitelist` and `extmod_blacklist`, which choose the modules to take from a tree.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use brine_runtime::config::{OneOrMany, Settings};
use brine_runtime::yaml;
use brine_wire::value::{Map, Value};

/// The kinds that Salt syncs, which its settings may name although Brine loads only some.
const SALT_KINDS: &str = "auth beacons cache clouds engines executors fileserver grains \
    log_handlers matchers modules output pillar proxy proxymodules queues renderers resources \
    returners roster runners sdb serializers states thorium tokens tops utils wheel wrapper";

brine_runtime::settings! {
    struct Options {
        /// The only custom modules to take from the state tree, by kind, such as `{modules: [a, b]}`.
        extmod_whitelist: Map = Map::new(),
        /// The custom modules not to take from the state tree, by kind.
        extmod_blacklist: Map = Map::new(),
    }
}

/// Module names by kind.
#[derive(Clone)]
pub struct NameLists {
    pub whitelist: BTreeMap<String, Vec<String>>,
    pub blacklist: BTreeMap<String, Vec<String>>,
}

impl NameLists {
    pub fn read(settings: &Settings) -> Result<Self> {
        let Options { extmod_whitelist, extmod_blacklist } = settings.section()?;
        let list = |key: &str, list: Map| {
            Self::parse(&list.into()).map_err(|why| settings.invalid(key, why.to_string()))
        };
        Ok(Self {
            whitelist: list("extmod_whitelist", extmod_whitelist)?,
            blacklist: list("extmod_blacklist", extmod_blacklist)?,
        })
    }

    /// Reads one list: a map by kind, or names for every kind with commas between them.
    pub fn parse(list: &Value) -> Result<BTreeMap<String, Vec<String>>> {
        let entry = |kind: &str, names: &Value| -> Result<(String, Vec<String>)> {
            // A mistyped kind would restrict nothing.
            ensure!(
                SALT_KINDS.split_whitespace().any(|it| it == kind),
                "`{kind}` is not a kind of module, such as `modules`, `states` or `grains`"
            );
            let OneOrMany::<String>(names) =
                yaml::convert(names).ok().context("expected the names of modules")?;
            let names = names.iter().flat_map(|it| it.split(','));
            Ok((kind.to_owned(), names.map(|it| it.trim().to_owned()).collect()))
        };
        match list {
            Value::Object(kinds) => {
                kinds.iter().map(|(kind, it)| entry(kind.as_str(), it)).collect()
            }
            all => SALT_KINDS.split_whitespace().map(|kind| entry(kind, all)).collect(),
        }
    }

    /// Whether the lists allow a file such as `_utils/a/b.py`, which they can name as `a.b` or by its
    /// package `a`.
    pub fn allows(&self, path: &str) -> bool {
        let name = module_name(path);
        let (kind, name) = name.split_once('.').unwrap_or_default();
        let package = name.split('.').next().unwrap_or_default();
        let has_name = |names: &Vec<String>| names.iter().any(|it| it == name || it == package);
        self.whitelist.get(kind).is_none_or(has_name)
            && !self.blacklist.get(kind).is_some_and(has_name)
    }
}

/// A file's name in the return of a sync: `utils.a.b` for `_utils/a/b.py`.
pub fn module_name(path: &str) -> String {
    let stem = path.rsplit_once('.').map_or(path, |(stem, _)| stem);
    stem.strip_prefix('_').unwrap_or(stem).replace('/', ".")
}
