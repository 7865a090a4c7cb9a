//! The saved result of the tree's `_grains`. The daemon and one-shot calls share it.

use std::path::Path;

use anyhow::{Context, Result};
use brine_runtime::storage;
use brine_wire::value::{Map, json, text};

const FILE: &str = "custom-grains.json";

#[derive(Clone, Default, PartialEq)]
pub(crate) struct CustomGrains {
    /// The id of the code that gave them.
    pub(crate) code: String,
    pub(crate) values: Map,
    /// One message for each module or function that failed.
    pub(crate) failures: Vec<String>,
}

impl CustomGrains {
    pub(super) fn load(data_dir: &Path) -> Result<Self> {
        let file = &data_dir.join(FILE);
        // A user who cannot enter the data directory has no synced code either.
        let bytes = if file.exists() { storage::read(file)? } else { None };
        let Some(bytes) = bytes else { return Ok(Self::default()) };
        let parse = |saved: Map| {
            let failures = saved["failures"].as_array()?.iter().filter_map(|it| it.as_str());
            Some(Self {
                code: saved["code"].as_str()?.into(),
                values: saved["values"].as_object()?.clone(),
                failures: failures.map(str::to_owned).collect(),
            })
        };
        let advice = "remove it, and run saltutil.refresh_grains";
        let saved = text::decode_map(bytes).and_then(parse);
        saved.with_context(|| format!("{} is damaged; {advice}", file.display()))
    }

    pub(super) fn save(&self, data_dir: &Path) -> Result<()> {
        let file = &data_dir.join(FILE);
        if *self == Self::default() {
            return storage::remove(file);
        }
        let saved = json!({"code": self.code, "values": self.values, "failures": self.failures});
        storage::replace(file, text::encode(&saved).as_bytes())
    }
}
